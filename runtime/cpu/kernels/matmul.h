// Shares a matrix product out among the threads.
#pragma once

#include "cpu/kernels/multiply.h"
#include "cpu/kernels/spread.h"

typedef struct matmul_job {
  const zl_launch *launch;
  const float *scale;
  int64_t rows, columns; // of a tile
} matmul_job;

static matrix matrix_of(const zl_view *view, int64_t batch) {
  const int64_t *size = view->shape.size, *stride = view->stride;
  matrix own = matrix_from(
      (matrix){{view->data}, stride[0], 0, view->dtype, view->blocks, view->first}, batch, 0);
  own.row_stride = size[1] == 1 ? 1 : stride[1];
  own.column_stride = size[2] == 1 ? 1 : stride[2];
  return own;
}

static void multiply_tiles(const void *job, int64_t first, int64_t end) {
  const matmul_job *tiles = job;
  packing scratch;
  const zl_view *views = tiles->launch->views;
  int64_t rows = views[0].shape.size[1], columns = views[0].shape.size[2];
  int64_t down = divide_up(rows, tiles->rows), across = divide_up(columns, tiles->columns);
  begin_products();
  for (int64_t tile = first; tile < end; tile++) {
    int64_t batch = tile / across / down;
    int64_t row = tile / across % down * tiles->rows, column = tile % across * tiles->columns;
    multiply(
        (product){
            .out = matrix_from(matrix_of(&views[0], batch), row, column),
            .a = matrix_from(matrix_of(&views[1], batch), row, 0),
            .b = matrix_from(matrix_of(&views[2], batch), 0, column),
            .rows = least(tiles->rows, rows - row),
            .columns = least(tiles->columns, columns - column),
            .depth = views[1].shape.size[2],
            .scale = tiles->scale,
            .bias = reals_at(&views[3], column),
            .accumulate = tiles->launch->settings.accumulate,
            .launch = tiles->launch,
        },
        &scratch);
  }
  end_products();
}

// Packing makes a product cost as much as a slightly larger one.
static int64_t product_cost(int64_t rows, int64_t columns, int64_t depth) {
  return (rows + 16) * (columns + 16) / 8 * (depth + 4);
}

static void run_matmul(const zl_launch *launch, zl_team *team) {
  const int64_t *size = launch->views[0].shape.size;
  int64_t depth = launch->views[1].shape.size[2];
  int64_t cost = product_cost(size[1], size[2], depth);
  int64_t threads = useful_threads(team, (double)size[0] * (double)cost);
  // Of the grids with about a tile for each thread, take the one that finishes first.
  const float scale = (float)launch->settings.scale;
  matmul_job job = {launch, launch->settings.scaled ? &scale : NULL, size[1], size[2]};
  int64_t tiles = size[0], best = INT64_MAX;
  for (int64_t across = 1; across <= threads; across++) {
    int64_t down = greatest(1, threads / (across * size[0]));
    int64_t unit =
        size[1] >= 8 * BAND_ROWS * down ? BAND_ROWS : PATCH_ROWS; // bands start on cache lines
    int64_t rows = divide_up(divide_up(size[1], down), unit) * unit;
    int64_t columns = divide_up(divide_up(size[2], across), LANES) * LANES;
    int64_t count = size[0] * divide_up(size[1], rows) * divide_up(size[2], columns);
    int64_t time = divide_up(count, threads) * product_cost(rows, columns, depth);
    if (time >= best) continue;
    best = time;
    tiles = count;
    job.rows = rows;
    job.columns = columns;
  }
  spread(multiply_tiles, &job, tiles, product_cost(job.rows, job.columns, depth), team);
}
