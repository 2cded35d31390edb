// Products in bfloat16 with float32 sums. Operands of any other dtype are rounded as they are
// packed. As in float_product.h, an element is a chain of steps over each block of the inner dim
// and the blocks add in order, so its bits depend on the inner size alone.
#pragma once

#include "cpu/kernels/pair_pack.h"
#include "cpu/kernels/pair_patch.h"
#include "cpu/kernels/sequel.h"

enum {
  PACKED_PAIRS = 96 * 1024, // a block of b, which stays in the second-level cache
  BLOCK_COLUMNS = MOST_PACKED,
  BAND_STRIDE = BLOCK_DEPTH / 2 + LANES, // keeps a band's rows out of each other's cache sets
  CARRIED_SUMS = 88 * 1024,
};

typedef struct packing {
  ALIGNED float panels[PACKED_PAIRS + BLOCK_COLUMNS], band[BAND_ROWS * BAND_STRIDE];
  ALIGNED float carried[CARRIED_SUMS]; // from one block to the next, if out is bfloat16
} packing;

// A product of one block of the inner dim. If it accumulates, it adds to `before` and not to out.
typedef struct pair_block {
  product part;
  matrix before;
  const float *panels;
  int64_t panel_depth; // a spare row keeps the panels out of each other's cache sets
} pair_block;

INLINE void finish_row(const product *part, reals out, reals before, reals bias, const floats *sums,
                       int64_t columns) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < PANEL; i += LANES) {
    if (i >= columns) break;
    floats sum = sums[i / LANES];
    if (part->scale) sum *= *part->scale;
    if (bias.bytes) sum += read_reals(bias, i, columns - i);
    if (part->accumulate) sum += read_reals(before, i, columns - i);
    write_reals(out, i, sum, columns - i);
  }
}

static void finish_patch(const pair_block *block, const patch_sums *sums, int64_t row,
                         int64_t column, int64_t columns) {
  const product part = block->part;
  const matrix out = matrix_from(part.out, row, column);
  const matrix before = matrix_from(block->before, row, column);
  const reals bias = reals_from(part.bias, column);
  for (int64_t i = 0; i < least(PATCH_ROWS, part.rows - row); i++) {
    if (columns == PANEL) {
      finish_row(&part, row_of(out, i), row_of(before, i), bias, sums->at[i], PANEL);
    } else {
      finish_row(&part, row_of(out, i), row_of(before, i), bias, sums->at[i], columns);
    }
  }
}

INLINE void fetch_patch(matrix sums, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row++) {
    const char *first = row_of(sums, row).bytes,
               *end = reals_from(row_of(sums, row), columns).bytes;
    for (; first < end; first += CACHE_LINE) __builtin_prefetch(first, 1);
  }
}

// The patches of a block from `row` on, whose pairs of a are at `a`.
static void multiply_patch_row(const pair_block *block, int64_t row, const char *a,
                               int64_t a_stride, lookahead ahead[2]) {
  const product *part = &block->part;
  const int64_t edge = row + part->diagonal;
  const int64_t first = part->triangle == UPPER_A ? greatest(0, edge) / SQUARE_DEPTH : 0;
  const int64_t end = part->triangle == LOWER_A ? greatest(0, edge + PATCH_ROWS) : part->depth;
  pair_patch patch = {.a = a + first * sizeof(floats),
                      .a_stride = a_stride,
                      .squares = divide_up(least(end, part->depth), SQUARE_DEPTH) - first};
  int64_t column = part->triangle == UPPER_OUT ? greatest(0, edge) / LANES * LANES : 0;
  for (int64_t columns = 0; column < part->columns; column += columns) {
    const int64_t within = column % PANEL;
    columns = least(PANEL - within, part->columns - column);
    patch.b =
        block->panels + (column - within) * block->panel_depth + first * LANES * PANEL + within;
    patch.vectors = divide_up(columns, LANES);
    if (part->triangle == DENSE)
      fetch_patch(matrix_from(part->out, row, column), least(PATCH_ROWS, part->rows - row),
                  columns);
    patch_sums sums;
    sum_patch(&sums, &patch, ahead);
    finish_patch(block, &sums, row, column, columns);
  }
  apply_sequel(part, row, least(PATCH_ROWS, part->rows - row), part->columns);
}

// It ends by fetching `next_b`.
static void multiply_block(pair_block block, lookahead next_b, packing *scratch) {
  const product *part = &block.part;
  block.panels = scratch->panels;
  block.panel_depth = divide_up(part->depth, SQUARE_DEPTH) * LANES + 1;
  pack_pairs(&(pair_layout){scratch->panels, false, PANEL, PANEL, block.panel_depth},
             transposed(part->b), part->columns, part->depth);
  const bool is_paired =
      part->a.dtype == ZL_BFLOAT16 && part->a.column_stride == 1 && part->depth % SQUARE_DEPTH == 0;
  enum { ROWS_TO_FETCH_B = PANEL / 2 * PATCH_ROWS };
  lookahead ahead[2] = {0};
  for (int64_t band = 0; band < part->rows; band += BAND_ROWS) {
    const int64_t rows = least(BAND_ROWS, part->rows - band), later = part->rows - band - rows;
    const matrix a = matrix_from(part->a, band, 0);
    const bool packs = !is_paired || rows % PATCH_ROWS != 0;
    if (packs) {
      pack_pairs(&(pair_layout){scratch->band, true, BAND_STRIDE, LANES, BAND_STRIDE}, a, rows,
                 part->depth);
      const int64_t written = divide_up(rows, LANES) * LANES; // a patch may read past those
      for (int64_t row = written; row < divide_up(rows, PATCH_ROWS) * PATCH_ROWS; row++)
        memset(scratch->band + row * BAND_STRIDE, 0, (block.panel_depth - 1) * sizeof(float));
    }
    if (later > 0 && part->triangle == DENSE)
      ahead[0] = look_ahead(matrix_from(a, rows, 0), least(BAND_ROWS, later), part->depth);
    if (next_b.runs && later < ROWS_TO_FETCH_B) {
      ahead[1] = next_b;
      next_b.runs = 0;
    }
    const char *pairs = packs ? (const char *)scratch->band : a.bytes;
    const int64_t stride = packs ? BAND_STRIDE * (int64_t)sizeof(float) : 2 * a.row_stride;
    for (int64_t row = 0; row < rows; row += PATCH_ROWS)
      multiply_patch_row(&block, band + row, pairs + row * stride, stride, ahead);
  }
}

// A part of a product whose b is one block wide. `next_b` is the first block of the part after it.
static void multiply_blocks(product whole, int64_t depth, lookahead next_b, packing *scratch) {
  const matrix carried =
      whole.out.dtype == ZL_FLOAT32 ? whole.out : float_matrix(scratch->carried, whole.columns, 1);
  for (int64_t inner = 0; inner < whole.depth; inner += depth) {
    const int64_t deeper = whole.depth - inner - depth;
    pair_block block = {whole, .before = inner > 0 ? carried : whole.out};
    block.part.out = deeper > 0 ? carried : whole.out;
    block.part.a = matrix_from(whole.a, 0, inner);
    block.part.b = matrix_from(whole.b, inner, 0);
    block.part.depth = least(depth, whole.depth - inner);
    if (inner > 0) block.part.bias = (reals){0};
    if (deeper > 0) block.part.launch = NULL;
    block.part.accumulate |= inner > 0;
    multiply_block(block,
                   deeper > 0 ? look_ahead(matrix_from(whole.b, inner + depth, 0),
                                           least(depth, deeper), whole.columns)
                              : next_b,
                   scratch);
  }
}

static void multiply(product whole, packing *scratch) {
  if (whole.depth == 0 || whole.columns == 0 || whole.rows == 0) {
    multiply_nothing(&whole);
    return;
  }
  const int64_t depth = piece_size(whole.depth, BLOCK_DEPTH, SQUARE_DEPTH);
  const int64_t widest = least(BLOCK_COLUMNS, PACKED_PAIRS / (depth / 2) / PANEL * PANEL);
  const int64_t columns = piece_size(whole.columns, widest, PANEL);
  const int64_t rows =
      whole.out.dtype == ZL_FLOAT32 || depth >= whole.depth
          ? whole.rows
          : piece_size(whole.rows, CARRIED_SUMS / columns / PATCH_ROWS * PATCH_ROWS, PATCH_ROWS);
  for (int64_t column = 0; column < whole.columns; column += columns) {
    for (int64_t row = 0; row < whole.rows; row += rows) {
      product part = whole;
      part.out = matrix_from(whole.out, row, column);
      part.a = matrix_from(whole.a, row, 0);
      part.b = matrix_from(whole.b, 0, column);
      part.bias = reals_from(whole.bias, column);
      part.rows = least(rows, whole.rows - row);
      part.columns = least(columns, whole.columns - column);
      const int64_t next = row + rows < whole.rows ? column : column + columns;
      multiply_blocks(part, depth,
                      look_ahead(matrix_from(whole.b, 0, next), least(depth, whole.depth),
                                 least(columns, whole.columns - next)),
                      scratch);
    }
  }
}
