// A few rows times a transposed b, as in generation. Packing would cost more than the product, so b
// is transposed in registers. The sums have the order of matmul.h's patches.
#pragma once

#include "cpu/kernels/product.h"
#include "cpu/kernels/transpose.h"

enum {
  FEW_ROWS = 8,
  MOST_GROUPS = 2, // of LANES columns; a lone row's sums would otherwise wait for each other
};

// sums += column `inner` of a, times that row of b
INLINE void add_step(int rows, floats sums[FEW_ROWS], const float *const a[FEW_ROWS], int64_t inner,
                     floats b) {
#pragma GCC unroll 8
  for (int row = 0; row < rows; row++) sums[row] = multiply_add(splat(a[row][inner]), b, sums[row]);
}

// Fetches LANES steps' worth of columns that follow each other in memory, as a weight's do. A few
// long streams come faster than one, or than a short one for each column.
INLINE void fetch_columns(matrix b, int64_t columns, int64_t inner) {
  enum { STREAMS = 4 };
  const int64_t step = columns / STREAMS * zl_dtype_size(b.dtype), apart = step * b.column_stride;
  const char *from = b.bytes + inner * step;
  for (int64_t at = 0; at < LANES * step; at += CACHE_LINE) {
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

// At most `rows` contiguous rows times `groups` of LANES contiguous columns of b.
INLINE void multiply_groups(zl_dtype dtype, int rows, int groups, const product *whole,
                            int64_t column, int64_t per_block) {
  matrix b = matrix_from(whole->b, 0, column);
  b.dtype = dtype;
  const int64_t size = zl_dtype_size(b.dtype), apart = LANES * b.column_stride * size;
  const int64_t width = (int64_t)groups * LANES;
  const float *a[FEW_ROWS];
  point_at_rows(rows, a, whole);
  const matrix next = matrix_from(b, 0, column + 2 * width <= whole->columns ? width : 0);
  for (int64_t start = 0; start < whole->depth; start += per_block) {
    int64_t end = least(start + per_block, whole->depth), inner = start;
    floats sums[MOST_GROUPS][FEW_ROWS] = {0};
    for (; inner + LANES <= end; inner += LANES) {
      fetch_columns(next, width, inner);
      floats squares[MOST_GROUPS][LANES];
#pragma GCC unroll 4
      for (int group = 0; group < groups; group++)
        load_columns_of(dtype, squares[group], b.bytes + group * apart + inner * size,
                        b.column_stride);
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++) {
#pragma GCC unroll 4
        for (int group = 0; group < groups; group++)
          add_step(rows, sums[group], a, inner + i, squares[group][i]);
      }
    }
#pragma GCC unroll 4
    for (int group = 0; group < groups; group++) {
      if (inner < end) {
        floats edge[LANES];
        load_edge_columns(edge, b.bytes + group * apart + inner * size, b.dtype, b.column_stride,
                          LANES, end - inner);
        for (int i = 0; i < end - inner; i++) add_step(rows, sums[group], a, inner + i, edge[i]);
      }
      store_sums(rows, sums[group], whole, column + (int64_t)group * LANES, start);
    }
  }
}

INLINE int64_t multiply_few_of(int rows, const product *whole, int64_t per_block) {
  const int groups = rows <= 2 && LANES < 16 ? MOST_GROUPS : 1; // wider vectors wait for memory
  int64_t column = 0;
  for (; column + groups * LANES <= whole->columns; column += groups * LANES) {
    if (whole->b.dtype == ZL_BFLOAT16) {
      multiply_groups(ZL_BFLOAT16, rows, groups, whole, column, per_block);
    } else if (whole->b.dtype == ZL_FLOAT32) {
      multiply_groups(ZL_FLOAT32, rows, groups, whole, column, per_block);
    } else {
      multiply_groups(ZL_FLOAT16, rows, groups, whole, column, per_block);
    }
  }
  return column;
}

// Returns how many columns it has done.
static __attribute__((noinline)) int64_t multiply_few(const product *whole, int64_t per_block) {
  return whole->rows == 1   ? multiply_few_of(1, whole, per_block)
         : whole->rows == 2 ? multiply_few_of(2, whole, per_block)
         : whole->rows <= 4 ? multiply_few_of(4, whole, per_block)
                            : multiply_few_of(FEW_ROWS, whole, per_block);
}
