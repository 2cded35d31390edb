// Matrix products. An element of the result is a chain of multiply-adds over each block of the
// inner dim, and the blocks add in order. Its bits so depend on the inner size alone, and rows and
// columns may be cut up in whatever way suits the threads.
#pragma once

#include "cpu/kernels/spread.h"

enum {
  PATCH_ROWS = 6, // a patch of the result stays in registers
  PATCH_VECTORS = LANES == 16 ? 4 : 2,
  PANEL = PATCH_VECTORS * LANES, // b is packed in panels of a patch's width
  BLOCK_DEPTH = 384,             // a packed block of b stays in the second-level cache
  BLOCK_COLUMNS = LANES == 16 ? 384 : 192,
  BAND_ROWS = 48, // rows of a that are transposed together
  BAND_STRIDE = BLOCK_DEPTH + 16,
};

// One of the strides is 1.
typedef struct matrix {
  float *data;
  int64_t row_stride, column_stride;
} matrix;

INLINE matrix matrix_from(matrix whole, int64_t row, int64_t column) {
  if (whole.data) whole.data += row * whole.row_stride + column * whole.column_stride;
  return whole;
}

INLINE matrix transposed(matrix whole) {
  return (matrix){whole.data, whole.column_stride, whole.row_stride};
}

// out [rows, columns] <- a [rows, depth] * b [depth, columns] + bias? [columns]
typedef struct product {
  matrix out, a, b; // the rows of out are contiguous
  int64_t rows, columns, depth;
  const float *bias;
  bool accumulate;
} product;

// A product of at most a patch, whose b is a packed panel of `vectors` vectors.
INLINE void multiply_patch_of(int vectors, const product *patch) {
  floats sums[PATCH_ROWS][PATCH_VECTORS];
  const float *a[PATCH_ROWS];
#pragma GCC unroll 8
  for (int row = 0; row < PATCH_ROWS; row++) {
    int64_t present = least(row, patch->rows - 1); // rows past the end repeat the last
    a[row] = patch->a.data + present * patch->a.row_stride;
#pragma GCC unroll 4
    for (int64_t v = 0; v < vectors; v++) {
      sums[row][v] = splat(0);
      __builtin_prefetch(patch->out.data + present * patch->out.row_stride + v * LANES, 1);
    }
  }
  const float *b = patch->b.data;
  int64_t step = patch->a.column_stride, at = 0;
#pragma GCC unroll 2
  for (const float *end = b + patch->depth * PANEL; b < end; b += PANEL, at += step) {
#pragma GCC unroll 8
    for (int row = 0; row < PATCH_ROWS; row++) {
      floats factor = splat(a[row][at]);
#pragma GCC unroll 4
      for (int64_t v = 0; v < vectors; v++) {
        sums[row][v] = multiply_add(factor, load(b + v * LANES), sums[row][v]);
      }
    }
  }
  const product shape = *patch; // the stores below could alias it
#pragma GCC unroll 8
  for (int row = 0; row < PATCH_ROWS; row++) {
    if (row >= shape.rows) break;
#pragma GCC unroll 4
    for (int64_t v = 0; v < vectors; v++) {
      float *out = shape.out.data + row * shape.out.row_stride + v * LANES;
      int64_t left = v + 1 < vectors ? LANES : shape.columns - v * LANES;
      floats sum = sums[row][v];
      if (shape.bias) sum += load_left(shape.bias + v * LANES, left);
      if (shape.accumulate) sum += load_left(out, left);
      store_left(out, sum, left);
    }
  }
}

static __attribute__((noinline)) void multiply_patch(const product *patch) {
  int64_t vectors = divide_up(patch->columns, LANES);
  if (vectors == PATCH_VECTORS) {
    multiply_patch_of(PATCH_VECTORS, patch);
  } else if (vectors == 1) {
    multiply_patch_of(1, patch);
  } else if (vectors == 2) {
    multiply_patch_of(2, patch);
  } else {
    multiply_patch_of(PATCH_VECTORS - 1, patch);
  }
}

// panels [columns / PANEL, depth, PANEL] <- b [depth, columns], padded with zeros to a vector
static void pack_panels(float *panels, matrix b, int64_t depth, int64_t columns) {
  if (b.column_stride == 1) {
    for (int64_t row = 0; row < depth; row++) {
      for (int64_t i = 0; i < columns; i += LANES) {
        store(panels + i / PANEL * PANEL * depth + row * PANEL + i % PANEL,
              load_left(b.data + row * b.row_stride + i, columns - i));
      }
    }
    return;
  }
  for (int64_t column = 0; column < columns; column += PANEL) {
    float *panel = panels + column * depth;
    int64_t width = least(PANEL, columns - column);
    if (width % LANES) memset(panel, 0, (size_t)depth * PANEL * sizeof *panel);
    transpose(panel, PANEL, b.data + column * b.column_stride, b.column_stride, width, depth);
  }
}

// A product whose b is packed.
static void multiply_packed(const product *block) {
  product patch = *block;
  for (int64_t row = 0; row < block->rows; row += PATCH_ROWS) {
    patch.a.data = block->a.data + row * block->a.row_stride;
    patch.rows = least(PATCH_ROWS, block->rows - row);
    for (int64_t column = 0; column < block->columns; column += PANEL) {
      patch.out.data = block->out.data + row * block->out.row_stride + column;
      patch.b.data = block->b.data + column * block->depth;
      patch.columns = least(PANEL, block->columns - column);
      patch.bias = block->bias ? block->bias + column : NULL;
      multiply_patch(&patch);
    }
  }
}

// A product of at most BLOCK_DEPTH by BLOCK_COLUMNS of b.
static void multiply_block(product block) {
  ALIGNED float panels[BLOCK_DEPTH * BLOCK_COLUMNS], band[BAND_ROWS * BAND_STRIDE];
  pack_panels(panels, block.b, block.depth, block.columns);
  block.b.data = panels;
  // Rows of a are read where they lie. So are its columns, if they are close together.
  if (block.a.column_stride <= 64) {
    multiply_packed(&block);
    return;
  }
  for (int64_t row = 0; row < block.rows; row += BAND_ROWS) {
    product part = block;
    part.rows = least(BAND_ROWS, block.rows - row);
    part.out = matrix_from(block.out, row, 0);
    part.a = (matrix){band, BAND_STRIDE, 1};
    transpose(band, BAND_STRIDE, block.a.data + row, block.a.column_stride, block.depth, part.rows);
    multiply_packed(&part);
  }
}

static void multiply_nothing(const product *whole) {
  for (int64_t row = 0; row < whole->rows; row++) {
    for (int64_t column = 0; column < whole->columns; column++) {
      float *out = whole->out.data + row * whole->out.row_stride + column;
      *out = (whole->accumulate ? *out : 0) + (whole->bias ? whole->bias[column] : 0);
    }
  }
}

// The size of the fewest equal pieces of at most `limit`, in multiples of `unit`.
static int64_t piece_size(int64_t size, int64_t limit, int64_t unit) {
  return divide_up(divide_up(size, divide_up(size, limit)), unit) * unit;
}

// On this thread.
static void multiply(product whole) {
  if (whole.depth == 0 || whole.columns == 0) {
    multiply_nothing(&whole);
    return;
  }
  int64_t depth = piece_size(whole.depth, BLOCK_DEPTH, 16);
  int64_t columns = piece_size(whole.columns, BLOCK_COLUMNS, PANEL);
  for (int64_t column = 0; column < whole.columns; column += columns) {
    for (int64_t inner = 0; inner < whole.depth; inner += depth) {
      multiply_block((product){
          .out = matrix_from(whole.out, 0, column),
          .a = matrix_from(whole.a, 0, inner),
          .b = matrix_from(whole.b, inner, column),
          .rows = whole.rows,
          .columns = least(columns, whole.columns - column),
          .depth = least(depth, whole.depth - inner),
          .bias = whole.bias && inner == 0 ? whole.bias + column : NULL,
          .accumulate = whole.accumulate || inner > 0,
      });
    }
  }
}

typedef struct matmul_job {
  const zl_view *views;
  bool accumulate;
  int64_t rows, columns; // of a tile
} matmul_job;

static matrix matrix_of(const zl_view *view, int64_t batch) {
  const int64_t *size = view->shape.size, *stride = view->stride;
  return (matrix){floats_at(view, batch * stride[0]), size[1] == 1 ? 1 : stride[1],
                  size[2] == 1 ? 1 : stride[2]};
}

static void multiply_tiles(const void *job, int64_t first, int64_t end) {
  const matmul_job *tiles = job;
  const zl_view *views = tiles->views;
  int64_t rows = views[0].shape.size[1], columns = views[0].shape.size[2];
  int64_t down = divide_up(rows, tiles->rows), across = divide_up(columns, tiles->columns);
  for (int64_t tile = first; tile < end; tile++) {
    int64_t batch = tile / across / down;
    int64_t row = tile / across % down * tiles->rows, column = tile % across * tiles->columns;
    multiply((product){
        .out = matrix_from(matrix_of(&views[0], batch), row, column),
        .a = matrix_from(matrix_of(&views[1], batch), row, 0),
        .b = matrix_from(matrix_of(&views[2], batch), 0, column),
        .rows = least(tiles->rows, rows - row),
        .columns = least(tiles->columns, columns - column),
        .depth = views[1].shape.size[2],
        .bias = floats_at(&views[3], column),
        .accumulate = tiles->accumulate,
    });
  }
}

static int64_t product_cost(int64_t rows, int64_t columns, int64_t depth) {
  return (rows + 16) * (columns + 16) / 8 * (depth + 4);
}

static void run_matmul(const zl_launch *launch, int threads) {
  const int64_t *size = launch->views[0].shape.size;
  int64_t depth = launch->views[1].shape.size[2];
  int64_t cost = product_cost(size[1], size[2], depth);
  int64_t team = useful_threads(threads, (double)size[0] * (double)cost);
  // Of the grids with about a tile for each thread, take the one that finishes first.
  matmul_job job = {launch->views, launch->settings.accumulate, size[1], size[2]};
  int64_t tiles = size[0], best = INT64_MAX;
  for (int64_t across = 1; across <= team; across++) {
    int64_t down = greatest(1, team / (across * size[0]));
    int64_t rows = divide_up(divide_up(size[1], down), PATCH_ROWS) * PATCH_ROWS;
    int64_t columns = divide_up(divide_up(size[2], across), LANES) * LANES;
    int64_t count = size[0] * divide_up(size[1], rows) * divide_up(size[2], columns);
    int64_t time = divide_up(count, team) * product_cost(rows, columns, depth);
    if (time >= best) continue;
    best = time;
    tiles = count;
    job.rows = rows;
    job.columns = columns;
  }
  spread(multiply_tiles, &job, tiles, product_cost(job.rows, job.columns, depth), threads);
}
