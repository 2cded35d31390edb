// A few rows times a transposed b, as in generation. Packing would cost more than the product, so b
// is transposed in registers. The sums have the order of matmul.h's patches.
#pragma once

#include "cpu/kernels/product.h"
#include "cpu/kernels/transpose.h"

enum { FEW_ROWS = 8 };

// sums += the first `steps` columns of a from `inner` on, times as many rows of b
INLINE void add_steps(int rows, floats sums[FEW_ROWS], const float *const a[FEW_ROWS],
                      int64_t inner, const floats b[LANES], int64_t steps) {
#pragma GCC unroll 16
  for (int i = 0; i < LANES; i++) {
    if (i == steps) break;
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) {
      sums[row] = multiply_add(splat(a[row][inner + i]), b[i], sums[row]);
    }
  }
}

// Fetches a square's worth of LANES columns that follow each other in memory, as a weight's do. A
// few long streams come faster than one, or than a short one for each column.
INLINE void fetch_columns(matrix b, int64_t inner) {
  enum { STREAMS = 4, STREAM_COLUMNS = LANES / STREAMS };
  const int64_t size = zl_dtype_size(b.dtype), apart = STREAM_COLUMNS * b.column_stride * size;
  const char *from = b.bytes + inner * STREAM_COLUMNS * size;
  for (int64_t at = 0; at < size * LANES * STREAM_COLUMNS; at += CACHE_LINE) {
#pragma GCC unroll 4
    for (int stream = 0; stream < STREAMS; stream++) {
      __builtin_prefetch(from + stream * apart + at, 0, 2);
    }
  }
}

// Rows past the end repeat the last.
INLINE void point_at_rows(int rows, const float *a[FEW_ROWS], const product *whole) {
#pragma GCC unroll 8
  for (int row = 0; row < rows; row++) {
    a[row] = whole->a.data + least(row, whole->rows - 1) * whole->a.row_stride;
  }
}

// Ends the block of the inner dim that began at `start`, for LANES columns of a row.
INLINE void store_sum(const product *whole, int64_t row, int64_t column, int64_t start,
                      floats sum) {
  float *to = whole->out.data + row * whole->out.row_stride + column;
  if (whole->scale) sum *= *whole->scale;
  if (whole->bias.bytes && start == 0) sum += read_reals(whole->bias, column, LANES);
  if (whole->accumulate || start > 0) sum += load(to);
  store(to, sum);
}

// Likewise for all the rows, and clears the sums for the next block.
INLINE void store_sums(int rows, floats sums[FEW_ROWS], const product *whole, int64_t column,
                       int64_t start) {
#pragma GCC unroll 8
  for (int row = 0; row < rows; row++) {
    if (row < whole->rows) store_sum(whole, row, column, start, sums[row]);
    sums[row] = splat(0);
  }
}

// At most `rows` contiguous rows times LANES contiguous columns of b.
INLINE void multiply_few_of(int rows, const product *whole, int64_t column, int64_t per_block) {
  const matrix b = matrix_from(whole->b, 0, column);
  const int64_t size = zl_dtype_size(b.dtype);
  const float *a[FEW_ROWS];
  point_at_rows(rows, a, whole);
  const matrix next = matrix_from(b, 0, column + LANES + LANES <= whole->columns ? LANES : 0);
  for (int64_t start = 0; start < whole->depth; start += per_block) {
    int64_t end = least(start + per_block, whole->depth), inner = start;
    floats sums[FEW_ROWS] = {0};
    for (; inner + LANES <= end; inner += LANES) {
      fetch_columns(next, inner);
      floats square[LANES];
      load_columns(square, b.bytes + inner * size, b.dtype, b.column_stride);
      add_steps(rows, sums, a, inner, square, LANES);
    }
    if (inner < end) {
      floats edge[LANES];
      load_edge_columns(edge, b.bytes + inner * size, b.dtype, b.column_stride, LANES, end - inner);
      add_steps(rows, sums, a, inner, edge, end - inner);
    }
    store_sums(rows, sums, whole, column, start);
  }
}

static __attribute__((noinline)) void multiply_few(const product *whole, int64_t column,
                                                   int64_t per_block) {
  if (whole->rows == 1) {
    multiply_few_of(1, whole, column, per_block);
  } else if (whole->rows == 2) {
    multiply_few_of(2, whole, column, per_block);
  } else if (whole->rows <= 4) {
    multiply_few_of(4, whole, column, per_block);
  } else {
    multiply_few_of(FEW_ROWS, whole, column, per_block);
  }
}
