// How a matrix product is described, to each of the ways of computing it.
#pragma once

#include "backend/kernel.h"
#include "cpu/kernels/reals.h"

enum { CACHE_LINE = 64 }; // bytes

// One of the strides is 1.
typedef struct matrix {
  union {
    float *data;
    char *bytes;
  };
  int64_t row_stride, column_stride;
  zl_dtype dtype;   // only a product's b may be float16, or encoded
  zl_blocks blocks; // with `first`, as in an encoded view
  int64_t first;
  // Then it is a b in panels of `row_stride` columns, and the strides reach only their corners.
  bool is_packed;
} matrix;

INLINE matrix float_matrix(float *data, int64_t row_stride, int64_t column_stride) {
  return (matrix){{data}, row_stride, column_stride, .dtype = ZL_FLOAT32};
}

INLINE matrix matrix_from(matrix whole, int64_t row, int64_t column) {
  int64_t offset = row * whole.row_stride + column * whole.column_stride;
  if (zl_dtype_is_encoding(whole.dtype)) {
    whole.first += offset;
  } else if (whole.bytes) {
    whole.bytes += offset * (whole.dtype == ZL_FLOAT32 ? 4 : 2);
  }
  return whole;
}

// Of a matrix whose rows are contiguous.
INLINE reals row_of(matrix whole, int64_t row) {
  return reals_from((reals){whole.bytes, whole.dtype == ZL_BFLOAT16}, row * whole.row_stride);
}

// The one that holds an encoded matrix's first element.
INLINE const uint32_t *block_of(matrix whole) {
  return (const uint32_t *)whole.bytes + whole.first / whole.blocks.elements * whole.blocks.words;
}

INLINE matrix transposed(matrix whole) {
  const int64_t row_stride = whole.row_stride;
  whole.row_stride = whole.column_stride;
  whole.column_stride = row_stride;
  return whole;
}

// Memory that is needed soon: see lookahead.h.
typedef struct lookahead {
  const char *run; // of contiguous bytes
  int64_t at, length, runs, stride;
} lookahead;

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
  const float *scale;
  reals bias;
  bool accumulate;
  triangle triangle; // the dim that it cuts must fit one block
  int64_t diagonal;
  lookahead next_b;        // what the product after it will pack first
  const zl_launch *launch; // if this completes a part of its result, and else NULL
} product;

// One whose depth is 0.
static void multiply_nothing(const product *whole) {
  for (int64_t row = 0; row < whole->rows; row++) {
    const reals out = row_of(whole->out, row);
    for (int64_t i = 0; i < whole->columns; i += LANES) {
      const int64_t left = whole->columns - i;
      const floats before = whole->accumulate ? read_reals(out, i, left) : splat(0);
      write_reals(out, i, before + read_or(whole->bias, i, left, 0), left);
    }
  }
}

// The size of the fewest equal pieces of at most `limit`, in multiples of `unit`.
INLINE int64_t piece_size(int64_t size, int64_t limit, int64_t unit) {
  return divide_up(divide_up(size, divide_up(size, limit)), unit) * unit;
}
