// Tens of rows times a transposed b, as in generating a batch. Each row has a lane, so it is the
// small a that is transposed, and b is only widened. The sums have the order of matmul.h's patches.
#pragma once

#include "cpu/kernels/encoding.h"
#include "cpu/kernels/few_rows.h"

enum { SOME_ROWS = 2 * LANES, STRIP_DEPTH = 64 };

// LANES columns of b, over so few steps that they stay in the first-level cache.
typedef float widened_strip[LANES][STRIP_DEPTH];

INLINE void widen_strip_of(zl_dtype dtype, widened_strip to, matrix b, int64_t depth) {
  for (int column = 0; column < LANES;
       column++, b.bytes += b.column_stride * zl_dtype_size(dtype)) {
    for (int64_t i = 0; i < depth; i += LANES)
      store(to[column] + i, load_widened(b.bytes + i * zl_dtype_size(dtype), dtype, depth - i));
  }
}

INLINE void widen_strip(widened_strip to, matrix b, int64_t depth) {
  if (zl_dtype_is_encoding(b.dtype)) {
    for (int column = 0; column < LANES; column++)
      decode_run(to[column], matrix_from(b, 0, column), depth);
  } else if (b.dtype == ZL_BFLOAT16 && depth == STRIP_DEPTH) {
    widen_strip_of(ZL_BFLOAT16, to, b, STRIP_DEPTH);
  } else {
    widen_strip_of(b.dtype, to, b, depth);
  }
}

// At most LANES rows times LANES columns, over the block of the inner dim from `start` to `end`.
// `a` is [depth, LANES]. Meanwhile it fetches as much of the columns at `next`.
static __attribute__((noinline)) void multiply_strip(const product *whole, const float *a,
                                                     int64_t start, int64_t end, const char *next) {
  const int64_t next_step =
      zl_dtype_is_encoding(whole->b.dtype) ? 0 : LANES * zl_dtype_size(whole->b.dtype);
  floats sums[LANES] = {0};
  for (int64_t first = start; first < end; first += STRIP_DEPTH) {
    ALIGNED widened_strip b;
    const int64_t depth = least(STRIP_DEPTH, end - first);
    widen_strip(b, matrix_from(whole->b, first, 0), depth);
    for (int64_t i = 0; i < depth; i++) {
      __builtin_prefetch(next + (first + i) * next_step, 0, 2);
      const floats rows = load(a + (first + i) * LANES);
#pragma GCC unroll 16
      for (int column = 0; column < LANES; column++)
        sums[column] = multiply_add(rows, splat(b[column][i]), sums[column]);
    }
  }
  transpose_square(sums);
#pragma GCC unroll 16
  for (int row = 0; row < LANES; row++) {
    if (row < whole->rows) store_sum(whole, row, 0, start, sums[row]);
  }
}

// `room` holds a, with its rows rounded up to a vector. Returns how many columns it has done.
static int64_t multiply_some(const product *whole, int64_t per_block, float *room) {
  for (int64_t row = 0; row < whole->rows; row += LANES) {
    const int64_t rows = least(LANES, whole->rows - row);
    float *transposed = room + row * whole->depth;
    if (rows < LANES) memset(transposed, 0, (size_t)whole->depth * LANES * sizeof *room);
    transpose(transposed, LANES, matrix_from(whole->a, row, 0).data, ZL_FLOAT32,
              whole->a.row_stride, rows, whole->depth);
  }
  int64_t column = 0;
  for (; column + LANES <= whole->columns; column += LANES) {
    const int64_t next = column + LANES + LANES <= whole->columns ? column + LANES : column;
    product part = *whole;
    part.b = matrix_from(whole->b, 0, column);
    part.bias = reals_from(whole->bias, column);
    for (int64_t row = 0; row < whole->rows; row += LANES) {
      part.out = matrix_from(whole->out, row, column);
      part.rows = whole->rows - row;
      for (int64_t start = 0; start < whole->depth; start += per_block)
        multiply_strip(&part, room + row * whole->depth, start,
                       least(start + per_block, whole->depth),
                       matrix_from(whole->b, 0, next).bytes);
    }
  }
  return column;
}
