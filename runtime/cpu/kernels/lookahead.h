// Memory that a product needs soon. Its patches fetch it a line at a time, behind their arithmetic.
#pragma once

#include "cpu/kernels/product.h"

INLINE lookahead look_ahead(matrix values, int64_t rows, int64_t columns) {
  if (rows <= 0 || columns <= 0 || zl_dtype_is_encoding(values.dtype)) return (lookahead){0};
  int64_t size = zl_dtype_size(values.dtype);
  if (values.is_packed) {
    const int64_t row_bytes = values.row_stride * size;
    return (lookahead){values.bytes, 0, rows * row_bytes, divide_up(columns, values.row_stride),
                       values.column_stride * row_bytes};
  }
  if (values.column_stride == 1)
    return (lookahead){values.bytes, 0, columns * size, rows, values.row_stride * size};
  return (lookahead){values.bytes, 0, rows * size, columns, values.column_stride * size};
}

INLINE void fetch_line(lookahead *ahead) {
  if (ahead->runs == 0) return;
  __builtin_prefetch(ahead->run + ahead->at);
  ahead->at += CACHE_LINE;
  if (ahead->at < ahead->length) return;
  ahead->at = 0;
  ahead->runs--;
  ahead->run += ahead->stride;
}
