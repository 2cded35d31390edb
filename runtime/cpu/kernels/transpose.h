// Transposes, a square of vectors at a time.
#pragma once

#include "cpu/kernels/convert.h"

INLINE void transpose_square(floats square[LANES]) {
#pragma GCC unroll 4
  for (int width = LANES; width > 1; width /= 2) {
    floats zipped[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) {
      floats a = square[i / 2], b = square[i / 2 + LANES / 2];
      zipped[i] = i % 2 ? zip_high(a, b) : zip_low(a, b);
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) square[i] = zipped[i];
  }
}

INLINE void load_square_of(zl_dtype dtype, floats square[LANES], const char *from, int64_t stride) {
#pragma GCC unroll 16
  for (int i = 0; i < LANES; i++, from += stride * zl_dtype_size(dtype)) {
    square[i] = load_widened(from, dtype, LANES);
  }
}

// The columns of a whole square, whose rows are a stride apart.
INLINE void load_columns(floats square[LANES], const void *from, zl_dtype dtype, int64_t stride) {
  if (dtype == ZL_FLOAT32) {
    load_square_of(ZL_FLOAT32, square, from, stride);
  } else if (dtype == ZL_BFLOAT16) {
    load_square_of(ZL_BFLOAT16, square, from, stride);
  } else {
    load_square_of(ZL_FLOAT16, square, from, stride);
  }
  transpose_square(square);
}

// Likewise at an edge, past which it gives zeros.
static void load_edge_columns(floats square[LANES], const char *from, zl_dtype dtype,
                              int64_t stride, int64_t height, int64_t width) {
  for (int i = 0; i < LANES; i++) {
    square[i] = i < height ? load_widened(from + i * stride * zl_dtype_size(dtype), dtype, width)
                           : splat(0);
  }
  transpose_square(square);
}

// to [columns, rows] <- from [rows, columns], each with contiguous rows that are a stride apart.
// `dtype` is that of `from`.
static void transpose(float *to, int64_t to_stride, const void *from, zl_dtype dtype,
                      int64_t from_stride, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += LANES) {
    for (int64_t column = 0; column < columns; column += LANES) {
      const char *source = (const char *)from + (row * from_stride + column) * zl_dtype_size(dtype);
      float *target = to + column * to_stride + row;
      int64_t height = rows - row, width = columns - column;
      if (height >= LANES && width >= LANES) {
        floats square[LANES];
        load_columns(square, source, dtype, from_stride);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) store(target + i * to_stride, square[i]);
      } else {
        floats edge[LANES];
        load_edge_columns(edge, source, dtype, from_stride, height, width);
        for (int i = 0; i < least(width, LANES); i++) {
          store_left(target + i * to_stride, edge[i], height);
        }
      }
    }
  }
}
