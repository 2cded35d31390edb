// Products in float32. An element of the result is a chain of multiply-adds over each block of the
// inner dim, and the blocks add in order. Its bits so depend on the inner size alone, and rows and
// columns may be cut up in whatever way suits the threads.
#pragma once

#include "cpu/kernels/few_encoded.h"
#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/sequel.h"
#include "cpu/kernels/some_rows.h"
#include "cpu/kernels/transpose.h"

enum {
  PATCH_ROWS = 6, // a patch of the result stays in registers
  PATCH_VECTORS = LANES == 16 ? 4 : 2,
  PANEL = PATCH_VECTORS * LANES, // b is packed in panels of a patch's width
  BLOCK_DEPTH = 384,             // a packed block of b stays in the second-level cache
  BLOCK_COLUMNS = LANES == 16 ? 384 : 192,
  BAND_ROWS = 48,               // rows of a transposed a that are packed together
  BAND_DEPTH = BLOCK_DEPTH + 8, // which keeps a band's patches out of each other's cache sets
  NEAR_STRIDE = 512,            // operands with no longer stride are read where they lie
  FETCH_DEPTH = 16,             // a patch fetches ahead once in this many steps
};

// A product of at most a patch. Strides are between rows, and steps are along the inner dim.
typedef struct patch_product {
  float *out;
  const float *a, *b, *scale, *bias;
  int64_t out_stride, a_stride, a_step, b_step;
  int64_t rows, columns, depth;
  bool accumulate;
} patch_product;

// b has rows of `vectors` whole vectors.
INLINE void multiply_patch_of(int vectors, const patch_product *patch, lookahead ahead[2]) {
  floats sums[PATCH_ROWS][PATCH_VECTORS];
  const float *a[PATCH_ROWS];
#pragma GCC unroll 8
  for (int row = 0; row < PATCH_ROWS; row++) {
    int64_t present = least(row, patch->rows - 1); // rows past the end repeat the last
    a[row] = patch->a + present * patch->a_stride;
#pragma GCC unroll 4
    for (int64_t v = 0; v < vectors; v++) {
      sums[row][v] = splat(0);
      if (patch->out_stride > NEAR_STRIDE)
        __builtin_prefetch(patch->out + present * patch->out_stride + v * LANES, 1);
    }
  }
  const float *b = patch->b;
  int64_t a_step = patch->a_step, b_step = patch->b_step, at = 0;
  for (int64_t left = patch->depth; left > 0;) {
    int64_t steps = ahead[0].runs || ahead[1].runs ? least(left, FETCH_DEPTH) : left;
    fetch_line(&ahead[0]);
    fetch_line(&ahead[1]);
    left -= steps;
#pragma GCC unroll 2
    for (; steps > 0; steps--, at += a_step, b += b_step) {
#pragma GCC unroll 8
      for (int row = 0; row < PATCH_ROWS; row++) {
        floats factor = splat(a[row][at]);
#pragma GCC unroll 4
        for (int64_t v = 0; v < vectors; v++) {
          sums[row][v] = multiply_add(factor, load(b + v * LANES), sums[row][v]);
        }
      }
    }
  }
  // The stores below could alias the patch, so it is read first.
  const float *scale = patch->scale, *bias = patch->bias;
  const bool accumulate = patch->accumulate;
  float *out = patch->out;
  const int64_t stride = patch->out_stride, rows = patch->rows, columns = patch->columns;
#pragma GCC unroll 8
  for (int row = 0; row < PATCH_ROWS; row++) {
    if (row >= rows) break;
#pragma GCC unroll 4
    for (int64_t v = 0; v < vectors; v++) {
      float *to = out + row * stride + v * LANES;
      int64_t left = v + 1 < vectors ? LANES : columns - v * LANES;
      floats sum = sums[row][v];
      if (scale) sum *= *scale;
      if (bias) sum += load_left(bias + v * LANES, left);
      if (accumulate) sum += load_left(to, left);
      store_left(to, sum, left);
    }
  }
}

static __attribute__((noinline)) void multiply_patch(const patch_product *patch,
                                                     lookahead ahead[2]) {
  int64_t vectors = divide_up(patch->columns, LANES);
  if (vectors == PATCH_VECTORS) {
    multiply_patch_of(PATCH_VECTORS, patch, ahead);
  } else if (vectors == 1) {
    multiply_patch_of(1, patch, ahead);
  } else if (vectors == 2) {
    multiply_patch_of(2, patch, ahead);
  } else {
    multiply_patch_of(PATCH_VECTORS - 1, patch, ahead);
  }
}

// Copies the contiguous rows of `from`, padded with zeros to a vector.
INLINE void pack_rows(matrix to, matrix from, int64_t rows, int64_t columns) {
  const int64_t size = zl_dtype_size(from.dtype);
  for (int64_t row = 0; row < rows; row++) {
    const char *source = from.bytes + row * from.row_stride * size;
    for (int64_t column = 0; column < columns; column += PANEL) {
      float *target = to.data + column * to.column_stride + row * PANEL;
#pragma GCC unroll 12
      for (int64_t i = 0; i < PANEL; i += LANES) {
        int64_t left = columns - column - i;
        if (left > 0)
          store(target + i, load_widened(source + (column + i) * size, from.dtype, left));
      }
    }
  }
}

INLINE float *in_panels(matrix panels, int64_t row, int64_t column) {
  const int64_t within = column & (PANEL - 1);
  return panels.data + (column - within) * panels.column_stride + row * PANEL + within;
}

// By way of a few lines of floats, which stay in the first-level cache.
static void pack_encoded(matrix to, matrix b, int64_t depth, int64_t columns) {
  enum { LINE = BLOCK_DEPTH + LANES };
  ALIGNED float lines[LANES * LINE];
  for (int64_t row = 0; b.column_stride == 1 && row < depth; row++) {
    decode_run(lines, matrix_from(b, row, 0), columns);
    for (int64_t column = 0; column < columns; column += LANES)
      store(in_panels(to, row, column), load_left(lines + column, columns - column));
  }
  for (int64_t column = 0; b.column_stride != 1 && column < columns; column += LANES) {
    for (int64_t line = 0; line < LANES; line++) {
      if (column + line < columns) {
        decode_run(lines + line * LINE, matrix_from(b, 0, column + line), depth);
      } else {
        memset(lines + line * LINE, 0, depth * sizeof *lines);
      }
    }
    transpose(in_panels(to, 0, column), PANEL, lines, ZL_FLOAT32, LINE, LANES, depth);
  }
}

static void pack_block(matrix to, matrix b, int64_t depth, int64_t columns) {
  if (zl_dtype_is_encoding(b.dtype)) {
    pack_encoded(to, b, depth, columns);
    return;
  }
  if (b.column_stride == 1) {
    pack_rows(to, b, depth, columns);
    return;
  }
  for (int64_t column = 0; column < columns; column += PANEL) {
    float *panel = in_panels(to, 0, column);
    int64_t width = least(PANEL, columns - column);
    if (width % LANES) memset(panel, 0, (size_t)depth * PANEL * sizeof *panel);
    transpose(panel, PANEL, matrix_from(b, 0, column).bytes, b.dtype, b.column_stride, width,
              depth);
  }
}

// Copies steps [first, end) of a, whose columns are contiguous, into [rows / PATCH_ROWS,
// BAND_DEPTH, PATCH_ROWS]. What a patch needs of it then stays in the first-level cache while b
// streams through.
static void pack_band(float *band, matrix a, int64_t rows, int64_t first, int64_t end) {
  enum { AT_ONCE = 8 }; // one move; what it takes past a patch is overwritten by the next step
  for (int64_t inner = first; inner < end; inner++) {
    const float *from = a.data + inner * a.column_stride;
    float *to = band + inner * PATCH_ROWS;
    if (rows == BAND_ROWS) {
      const int last = BAND_ROWS - PATCH_ROWS;
      for (int row = 0; row < last; row += PATCH_ROWS)
        memcpy(to + row * BAND_DEPTH, from + row, AT_ONCE * sizeof *to);
      memcpy(to + last * BAND_DEPTH, from + last, PATCH_ROWS * sizeof *to);
    } else {
      for (int row = 0; row < rows; row++)
        to[(row - row % PATCH_ROWS) * BAND_DEPTH + row % PATCH_ROWS] = from[row];
    }
  }
}

// Scratch for products. A task declares it once, since entering so large a frame can be slow.
typedef struct packing {
  ALIGNED float panels[(BLOCK_DEPTH + 1) * BLOCK_COLUMNS], bands[2][BAND_DEPTH * BAND_ROWS];
} packing;

// The `rows` rows of a block from `row` on, which `a` starts at. `b` may have been packed.
INLINE void multiply_patch_row(const product *block, int64_t row, int64_t rows, matrix a, matrix b,
                               lookahead ahead[2]) {
  int64_t edge = row + block->diagonal;
  int64_t column = block->triangle == UPPER_OUT ? greatest(0, edge) / LANES * LANES : 0;
  int64_t inner = block->triangle == UPPER_A ? greatest(0, edge) : 0;
  int64_t end = block->triangle == LOWER_A ? greatest(0, edge + rows) : block->depth;
  patch_product patch = {.a = a.data + inner * a.column_stride,
                         .scale = block->scale,
                         .out_stride = block->out.row_stride,
                         .a_stride = a.row_stride,
                         .a_step = a.column_stride,
                         .b_step = b.row_stride,
                         .rows = rows,
                         .depth = least(end, block->depth) - inner,
                         .accumulate = block->accumulate};
  for (; column < block->columns; column += patch.columns) {
    int64_t within = column & (PANEL - 1);
    patch.out = block->out.data + row * patch.out_stride + column;
    patch.b = b.is_packed ? in_panels(b, inner, column) : b.data + inner * b.row_stride + column;
    patch.columns = least(PANEL - within, block->columns - column);
    patch.bias = block->bias.bytes ? (float *)block->bias.bytes + column : NULL;
    multiply_patch(&patch, ahead);
  }
}

// A product of at most BLOCK_DEPTH by BLOCK_COLUMNS of b. It ends by fetching `next_b`.
static void multiply_block(const product *block, lookahead next_b, packing *scratch) {
  const int64_t rows_to_fetch_b =
      FETCH_DEPTH * PANEL * zl_dtype_size(block->b.dtype) / CACHE_LINE * PATCH_ROWS;
  bool packs_a = block->a.column_stride > NEAR_STRIDE;
  matrix b = block->b;
  if (!b.is_packed &&
      (b.dtype != ZL_FLOAT32 || b.column_stride != 1 || block->columns % LANES != 0 ||
       (b.row_stride > NEAR_STRIDE && block->rows > PATCH_ROWS))) {
    // The spare row keeps the panels out of each other's cache sets.
    b = (matrix){{scratch->panels}, PANEL, block->depth + 1, ZL_FLOAT32, .is_packed = true};
    pack_block(b, block->b, block->depth, block->columns);
  }
  const int64_t depth = block->depth, share = divide_up(depth, BAND_ROWS / PATCH_ROWS);
  if (packs_a) pack_band(scratch->bands[0], block->a, least(BAND_ROWS, block->rows), 0, depth);
  lookahead ahead[2] = {0};
  for (int64_t row = 0; row < block->rows; row += PATCH_ROWS) {
    const int64_t band = row / BAND_ROWS, within = row % BAND_ROWS,
                  later = block->rows - row - PATCH_ROWS;
    // Each row of patches fetches, and then packs, a share of the next band. Its steps lie a stride
    // apart, so a whole band of them would not stay in the cache's few sets that they fall in.
    const int64_t next_rows = packs_a ? least(BAND_ROWS, block->rows - (band + 1) * BAND_ROWS) : 0;
    const int64_t first = least(within / PATCH_ROWS * share, depth),
                  end = least(first + share, depth);
    const matrix next = matrix_from(block->a, next_rows > 0 ? (band + 1) * BAND_ROWS : 0, 0);
    if (next_rows > 0 && first < end) {
      ahead[0] = look_ahead(matrix_from(next, 0, first), next_rows, end - first);
    } else if (!packs_a && block->a.row_stride > NEAR_STRIDE && later > 0) {
      ahead[0] =
          look_ahead(matrix_from(block->a, row + PATCH_ROWS, 0), least(PATCH_ROWS, later), depth);
    }
    if (next_b.runs && later < rows_to_fetch_b) {
      ahead[1] = next_b;
      next_b.runs = 0;
    }
    const matrix a =
        packs_a ? float_matrix(scratch->bands[band % 2] + within * BAND_DEPTH, 1, PATCH_ROWS)
                : matrix_from(block->a, row, 0);
    multiply_patch_row(block, row, least(PATCH_ROWS, block->rows - row), a, b, ahead);
    apply_sequel(block, row, least(PATCH_ROWS, block->rows - row), block->columns);
    if (next_rows > 0) pack_band(scratch->bands[(band + 1) % 2], next, next_rows, first, end);
  }
}

INLINE void begin_products(void) {}
INLINE void end_products(void) {}

INLINE int64_t block_depth(int64_t depth) {
  return least(depth, piece_size(greatest(1, depth), BLOCK_DEPTH, 16));
}

static int64_t block_width(int64_t columns, int64_t depth) {
  (void)depth;
  return piece_size(columns, BLOCK_COLUMNS, PANEL);
}

static void multiply(product whole, packing *scratch) {
  if (whole.depth == 0 || whole.columns == 0) {
    multiply_nothing(&whole);
    return;
  }
  int64_t depth = block_depth(whole.depth);
  int64_t column = 0;
  // A triangle counts its columns from the first, so it cannot be left the rest of them.
  const bool is_linear = whole.triangle == DENSE && whole.a.column_stride == 1 &&
                         whole.b.column_stride != 1 && !whole.b.is_packed;
  if (is_linear && whole.rows <= FEW_ROWS) {
    column = zl_dtype_is_encoding(whole.b.dtype) ? multiply_few_encoded(&whole, depth)
                                                 : multiply_few(&whole, depth);
  } else if (is_linear && whole.rows <= SOME_ROWS &&
             whole.depth * (whole.rows + LANES) <= ZL_COUNT(scratch->panels)) {
    column = multiply_some(&whole, depth, scratch->panels);
  }
  if (column > 0) apply_sequel(&whole, 0, whole.rows, column);
  int64_t columns = block_width(whole.columns, whole.depth);
  for (; column < whole.columns; column += columns) {
    for (int64_t inner = 0; inner < whole.depth; inner += depth) {
      product block = whole;
      block.out = matrix_from(whole.out, 0, column);
      block.a = matrix_from(whole.a, 0, inner);
      block.b = matrix_from(whole.b, inner, column);
      block.columns = least(columns, whole.columns - column);
      block.depth = least(depth, whole.depth - inner);
      block.bias = inner == 0 ? reals_from(whole.bias, column) : (reals){0};
      block.accumulate = whole.accumulate || inner > 0;
      bool deepest = inner + depth >= whole.depth;
      if (!deepest) block.launch = NULL;
      int64_t next_inner = deepest ? 0 : inner + depth,
              next_column = deepest ? column + columns : column;
      lookahead next_b = look_ahead(matrix_from(whole.b, next_inner, next_column),
                                    least(depth, whole.depth - next_inner),
                                    least(columns, whole.columns - next_column));
      multiply_block(&block, next_column < whole.columns ? next_b : whole.next_b, scratch);
    }
  }
}
