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

#if defined(__AVX2__) && !defined(__AVX512F__)
// Of words, in rows that are `stride` bytes apart. Shuffling across the halves of a vector is slow,
// so each half is loaded where it belongs.
INLINE void load_four_columns(floats columns[4], const char *from, int64_t stride) {
  floats rows[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++, from += stride)
    rows[i] = _mm256_loadu2_m128((const float *)(from + 4 * stride), (const float *)from);
  const floats zipped[2][2] = {
      {_mm256_unpacklo_ps(rows[0], rows[2]), _mm256_unpacklo_ps(rows[1], rows[3])},
      {_mm256_unpackhi_ps(rows[0], rows[2]), _mm256_unpackhi_ps(rows[1], rows[3])}};
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++) {
    const floats *pair = zipped[i / 2];
    columns[i] =
        i % 2 ? _mm256_unpackhi_ps(pair[0], pair[1]) : _mm256_unpacklo_ps(pair[0], pair[1]);
  }
}
#endif

// The columns of a whole square, whose rows are a stride apart.
INLINE void load_columns_of(zl_dtype dtype, floats square[LANES], const char *from,
                            int64_t stride) {
  stride *= zl_dtype_size(dtype);
#if defined(__AVX2__) && !defined(__AVX512F__)
  if (dtype == ZL_FLOAT32) {
    load_four_columns(square, from, stride);
    load_four_columns(square + 4, from + 4 * sizeof(float), stride);
    return;
  }
  if (dtype == ZL_BFLOAT16) {
    floats pairs[4];
    load_four_columns(pairs, from, stride);
#pragma GCC unroll 8
    for (int i = 0; i < LANES; i++)
      square[i] = (floats)(i % 2 ? (words)pairs[i / 2] & 0xffff0000 : (words)pairs[i / 2] << 16);
    return;
  }
#endif
#pragma GCC unroll 16
  for (int i = 0; i < LANES; i++, from += stride) square[i] = load_widened(from, dtype, LANES);
  transpose_square(square);
}

INLINE void load_columns(floats square[LANES], const void *from, zl_dtype dtype, int64_t stride) {
  if (dtype == ZL_FLOAT32) {
    load_columns_of(ZL_FLOAT32, square, from, stride);
  } else if (dtype == ZL_BFLOAT16) {
    load_columns_of(ZL_BFLOAT16, square, from, stride);
  } else {
    load_columns_of(ZL_FLOAT16, square, from, stride);
  }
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
