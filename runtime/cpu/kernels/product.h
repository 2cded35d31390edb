// How a matrix product is described, to each of the ways of computing it.
#pragma once

#include "backend/dtype.h"
#include "cpu/kernels/vector.h"

enum { CACHE_LINE = 64 }; // bytes

// One of the strides is 1.
typedef struct matrix {
  union {
    float *data;
    char *bytes;
  };
  int64_t row_stride, column_stride;
  zl_dtype dtype; // only a product's b may be halves
} matrix;

INLINE matrix float_matrix(float *data, int64_t row_stride, int64_t column_stride) {
  return (matrix){{data}, row_stride, column_stride, ZL_FLOAT32};
}

INLINE matrix matrix_from(matrix whole, int64_t row, int64_t column) {
  int64_t offset = row * whole.row_stride + column * whole.column_stride;
  if (whole.bytes) whole.bytes += offset * (whole.dtype == ZL_FLOAT32 ? 4 : 2);
  return whole;
}

INLINE matrix transposed(matrix whole) {
  return (matrix){{.bytes = whole.bytes}, whole.column_stride, whole.row_stride, whole.dtype};
}

// What causal attention lets a product skip, in row r, on one side of column r + `diagonal`.
typedef enum triangle {
  DENSE,
  UPPER_OUT, // out is not needed before it, apart from the rest of its vector
  UPPER_A,   // a is zero before it
  LOWER_A,   // a is zero after it
} triangle;

// out [rows, columns] <- scale? * a [rows, depth] * b [depth, columns] + bias? [columns]
typedef struct product {
  matrix out, a, b; // the rows of out are contiguous
  int64_t rows, columns, depth;
  const float *scale, *bias;
  bool accumulate;
  triangle triangle; // the dim that it cuts must fit one block
  int64_t diagonal;
} product;
