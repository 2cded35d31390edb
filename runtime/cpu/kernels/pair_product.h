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
  CARRIED_SUMS = 66 * 1024,
};

typedef struct packing {
  ALIGNED float panels[PACKED_PAIRS + BLOCK_COLUMNS], bands[2][BAND_ROWS * BAND_STRIDE];
  ALIGNED float carried[CARRIED_SUMS]; // from one block to the next, if out is bfloat16
} packing;

// A product of one block of the inner dim. If it accumulates, it adds to `before` and not to out.
typedef struct pair_block {
  product part;
  matrix before;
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
    if (out.are_halves) { // this rounding is quicker, and flushes subnormals as the sums do
      store_narrow_part(reals_from(out, i).bytes, (narrow_lanes)_mm512_cvtneps_pbh(sum),
                        least(LANES, columns - i));
    } else {
      write_reals(out, i, sum, columns - i);
    }
  }
}

INLINE void finish_patch_of(zl_dtype dtype, const pair_block *block, const patch_sums *sums,
                            int64_t row, int64_t column, int64_t columns) {
  const product part = {.scale = block->part.scale, .accumulate = block->part.accumulate};
  reals out = {reals_from(row_of(block->part.out, row), column).bytes, dtype == ZL_BFLOAT16};
  reals before = reals_from(row_of(block->before, row), column);
  const reals bias = reals_from(block->part.bias, column);
  const int64_t out_stride = block->part.out.row_stride, before_stride = block->before.row_stride;
  const int64_t rows = least(PATCH_ROWS, block->part.rows - row);
  for (int64_t i = 0; i < rows; i++) {
    finish_row(&part, out, before, bias, sums->at[i], columns);
    out = reals_from(out, out_stride);
    before = reals_from(before, before_stride);
  }
}

static void finish_patch(const pair_block *block, const patch_sums *sums, int64_t row,
                         int64_t column, int64_t columns) {
  if (columns < PANEL) {
    finish_patch_of(block->part.out.dtype, block, sums, row, column, columns);
  } else if (block->part.out.dtype == ZL_FLOAT32) {
    finish_patch_of(ZL_FLOAT32, block, sums, row, column, PANEL);
  } else {
    finish_patch_of(ZL_BFLOAT16, block, sums, row, column, PANEL);
  }
}

// The patches of a block from `row` on, whose pairs of a are at `a`.
static void multiply_patch_row(const pair_block *block, int64_t row, const char *a,
                               int64_t a_stride, lookaheads *ahead) {
  const product *part = &block->part;
  const int64_t edge = row + part->diagonal;
  const int64_t first = part->triangle == UPPER_A ? greatest(0, edge) / SQUARE_DEPTH : 0;
  const int64_t end = part->triangle == LOWER_A ? greatest(0, edge + PATCH_ROWS) : part->depth;
  pair_patch patch = {.a = a + first * sizeof(floats),
                      .a_stride = a_stride,
                      .rows = part->rows - row,
                      .squares = divide_up(least(end, part->depth), SQUARE_DEPTH) - first};
  int64_t column = part->triangle == UPPER_OUT ? greatest(0, edge) / LANES * LANES : 0;
  for (int64_t columns = 0; column < part->columns; column += columns) {
    const int64_t within = column % PANEL;
    columns = least(PANEL - within, part->columns - column);
    patch.b = matrix_from(part->b, first * SQUARE_DEPTH, column - within).data + within;
    patch.vectors = divide_up(columns, LANES);
    if (part->triangle == DENSE) { // attention's are in the cache
      const int64_t rows = least(PATCH_ROWS, part->rows - row);
      ahead->out = look_ahead(matrix_from(part->out, row, column), rows, columns);
      if (part->accumulate && block->before.bytes != part->out.bytes)
        ahead->before = look_ahead(matrix_from(block->before, row, column), rows, columns);
    }
    patch_sums sums;
    sum_patch(&sums, &patch, ahead);
    finish_patch(block, &sums, row, column, columns);
  }
  apply_sequel(part, row, least(PATCH_ROWS, part->rows - row), part->columns);
}

static void pack_block(matrix to, matrix b, int64_t depth, int64_t columns) {
  pack_pairs(&(pair_layout){to.data, false, PANEL, PANEL, to.column_stride / 2}, transposed(b),
             columns, depth);
}

// Of the band of a that starts at `row`.
INLINE bool is_read_in_place(const product *part, int64_t row) {
  return part->a.dtype == ZL_BFLOAT16 && part->a.column_stride == 1 &&
         part->depth % SQUARE_DEPTH == 0 && least(BAND_ROWS, part->rows - row) % PATCH_ROWS == 0;
}

// Packs `count` steps of that band from `first` on, with zeros in the rows that fill its last
// patch.
static void pack_band(float *band, const product *part, int64_t row, int64_t first, int64_t count) {
  if (is_read_in_place(part, row)) return;
  const int64_t rows = least(BAND_ROWS, part->rows - row);
  float *to = band + first / 2;
  pack_pairs(&(pair_layout){to, true, BAND_STRIDE, LANES, BAND_STRIDE},
             matrix_from(part->a, row, first), rows, count);
  for (int64_t i = divide_up(rows, LANES) * LANES; i < divide_up(rows, PATCH_ROWS) * PATCH_ROWS;
       i++)
    memset(to + i * BAND_STRIDE, 0, divide_up(count, SQUARE_DEPTH) * sizeof(floats));
}

static void multiply_block(pair_block block, packing *scratch) {
  const product *part = &block.part;
  if (!part->b.is_packed) {
    const matrix panels = {
        {scratch->panels}, PANEL, zl_packed_depth(part->depth), ZL_BFLOAT16, .is_packed = true};
    pack_block(panels, part->b, part->depth, part->columns);
    block.part.b = panels;
  }
  enum { ROWS_TO_FETCH_B = PANEL / 2 * PATCH_ROWS };
  const int64_t share =
      divide_up(part->depth, (int64_t)BAND_ROWS / PATCH_ROWS * SQUARE_DEPTH) * SQUARE_DEPTH;
  lookaheads ahead = {0};
  lookahead next_b = part->next_b;
  pack_band(scratch->bands[0], part, 0, 0, part->depth);
  for (int64_t row = 0; row < part->rows; row += PATCH_ROWS) {
    const int64_t band = row / BAND_ROWS, within = row % BAND_ROWS, next = (band + 1) * BAND_ROWS;
    // As in float_product.h, each row of patches fetches, and then packs, a share of the next band.
    const int64_t first = within / PATCH_ROWS * share, count = least(share, part->depth - first);
    if (part->triangle == DENSE && next < part->rows)
      ahead.a =
          look_ahead(matrix_from(part->a, next, first), least(BAND_ROWS, part->rows - next), count);
    if (next_b.runs && part->rows - row <= ROWS_TO_FETCH_B) {
      ahead.b = next_b;
      next_b.runs = 0;
    }
    if (is_read_in_place(part, row - within)) {
      multiply_patch_row(&block, row, row_of(part->a, row).bytes, 2 * part->a.row_stride, &ahead);
    } else {
      multiply_patch_row(&block, row,
                         (const char *)(scratch->bands[band % 2] + within * BAND_STRIDE),
                         BAND_STRIDE * sizeof(float), &ahead);
    }
    if (next < part->rows && count > 0)
      pack_band(scratch->bands[(band + 1) % 2], part, next, first, count);
  }
}

// A part of a product whose b is one block wide.
static void multiply_blocks(product whole, int64_t depth, packing *scratch) {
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
    if (deeper > 0)
      block.part.next_b =
          look_ahead(matrix_from(whole.b, inner + depth, 0), least(depth, deeper), whole.columns);
    multiply_block(block, scratch);
  }
}

INLINE int64_t block_depth(int64_t depth) {
  return least(depth, piece_size(greatest(1, depth), BLOCK_DEPTH, SQUARE_DEPTH));
}

static int64_t block_width(int64_t columns, int64_t depth) {
  const int64_t pairs = divide_up(greatest(1, block_depth(depth)), SQUARE_DEPTH) * LANES;
  return piece_size(columns, least(BLOCK_COLUMNS, PACKED_PAIRS / pairs / PANEL * PANEL), PANEL);
}

static void multiply(product whole, packing *scratch) {
  if (whole.depth == 0 || whole.columns == 0 || whole.rows == 0) {
    multiply_nothing(&whole);
    return;
  }
  const int64_t depth = block_depth(whole.depth);
  const int64_t columns = block_width(whole.columns, whole.depth);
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
      if (next < whole.columns)
        part.next_b =
            look_ahead(matrix_from(whole.b, 0, next), depth, least(columns, whole.columns - next));
      multiply_blocks(part, depth, scratch);
    }
  }
}
