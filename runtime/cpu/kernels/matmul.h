// Shares a matrix product out among the threads.
#pragma once

#include "cpu/kernels/multiply.h"
#include "cpu/kernels/spread.h"

typedef struct extent {
  int64_t rows, columns;
} extent;

// The result is cut into about a tile for each thread. A tile is cut into parts where that adds
// next to no packing, so that a thread which is held up can be helped.
typedef struct matmul_job {
  const zl_launch *launch;
  const float *scale;
  extent tile, part;
} matmul_job;

INLINE int64_t cuts_in(extent whole, extent cut) {
  return divide_up(whole.rows, cut.rows) * divide_up(whole.columns, cut.columns);
}

// The row and column at which one of them starts.
INLINE extent start_of_cut(extent whole, extent cut, int64_t number) {
  const int64_t across = divide_up(whole.columns, cut.columns);
  return (extent){number / across * cut.rows, number % across * cut.columns};
}

static matrix panels_of(const zl_view *view) {
  return (matrix){
      {view->data}, PANEL, zl_packed_depth(view->shape.size[1]), view->dtype, .is_packed = true};
}

static matrix matrix_of(const zl_view *view, int64_t batch) {
  const int64_t *size = view->shape.size, *stride = view->stride;
  matrix own = matrix_from(
      (matrix){{view->data}, stride[0], 0, view->dtype, view->blocks, view->first, false}, batch,
      0);
  own.row_stride = size[1] == 1 ? 1 : stride[1];
  own.column_stride = size[2] == 1 ? 1 : stride[2];
  return own;
}

// At the result's edge, or past the last item, it may have no rows or no columns.
static product part_of(const matmul_job *job, int64_t item) {
  const zl_view *views = job->launch->views;
  const extent whole = {views[0].shape.size[1], views[0].shape.size[2]};
  const int64_t tiles = cuts_in(whole, job->tile), parts = cuts_in(job->tile, job->part);
  const int64_t batch = item / parts / tiles;
  const extent tile = start_of_cut(whole, job->tile, item / parts % tiles);
  const extent part = start_of_cut(job->tile, job->part, item % parts);
  const int64_t row = tile.rows + part.rows, column = tile.columns + part.columns;
  if (batch >= views[0].shape.size[0] || row >= whole.rows || column >= whole.columns)
    return (product){0};
  return (product){
      .out = matrix_from(matrix_of(&views[0], batch), row, column),
      .a = matrix_from(matrix_of(&views[1], batch), row, 0),
      .b = matrix_from(
          job->launch->settings.packed ? panels_of(&views[2]) : matrix_of(&views[2], batch), 0,
          column),
      .rows = least(least(job->part.rows, job->tile.rows - part.rows), whole.rows - row),
      .columns =
          least(least(job->part.columns, job->tile.columns - part.columns), whole.columns - column),
      .depth = views[1].shape.size[2],
      .scale = job->scale,
      .bias = reals_at(&views[3], column),
      .accumulate = job->launch->settings.accumulate,
      .launch = job->launch,
  };
}

static void multiply_parts(const void *data, int64_t first, int64_t end) {
  const matmul_job *job = data;
  packing scratch;
  begin_products();
  for (int64_t item = first; item < end; item++) {
    product part = part_of(job, item);
    if ((item + 1) % cuts_in(job->tile, job->part) != 0) {
      const product next = part_of(job, item + 1);
      part.next_b = look_ahead(next.b, block_depth(next.depth), next.columns);
    }
    if (part.rows > 0) multiply(part, &scratch);
  }
  end_products();
}

// Packing makes a product cost as much as a slightly larger one.
static int64_t product_cost(int64_t rows, int64_t columns, int64_t depth) {
  return (rows + 16) * (columns + 16) / 8 * (depth + 4);
}

// Of the grids with about a tile for each thread, the one that finishes first. Its tiles' columns
// are a multiple of `width`.
static extent best_tile(int64_t batches, extent whole, int64_t depth, int64_t threads,
                        int64_t width) {
  extent best = whole;
  int64_t least_time = INT64_MAX;
  for (int64_t across = 1; across <= threads; across++) {
    const int64_t down = greatest(1, threads / (across * batches));
    // Bands start on cache lines.
    const int64_t unit = whole.rows >= 8 * BAND_ROWS * down ? BAND_ROWS : PATCH_ROWS;
    const extent tile = {divide_up(divide_up(whole.rows, down), unit) * unit,
                         divide_up(divide_up(whole.columns, across), width) * width};
    const int64_t time = divide_up(batches * cuts_in(whole, tile), threads) *
                         product_cost(tile.rows, tile.columns, depth);
    if (time >= least_time) continue;
    least_time = time;
    best = tile;
  }
  return best;
}

static void run_matmul(const zl_launch *launch, zl_team *team) {
  enum { PART_ROWS = 768 };
  const int64_t *size = launch->views[0].shape.size, depth = launch->views[1].shape.size[2];
  const extent whole = {size[1], size[2]};
  const int64_t threads =
      useful_threads(team, (double)size[0] * (double)product_cost(size[1], size[2], depth));
  const float scale = (float)launch->settings.scale;
  // A row or two are multiplied by two vectors of columns at a time.
  const int64_t width = launch->settings.packed ? PANEL : whole.rows <= 2 ? 2 * LANES : LANES;
  matmul_job job = {launch, launch->settings.scaled ? &scale : NULL,
                    .tile = best_tile(size[0], whole, depth, threads, width)};
  job.part = job.tile;
  if (threads > 1 && job.tile.rows >= BAND_ROWS * 2) {
    job.part.columns = block_width(job.tile.columns, depth);
    job.part.rows = piece_size(job.tile.rows, PART_ROWS, BAND_ROWS);
  }
  spread(multiply_parts, &job, size[0] * cuts_in(whole, job.tile) * cuts_in(job.tile, job.part),
         product_cost(job.part.rows, job.part.columns, depth), team);
}

enum { PACKED_TOGETHER = 3 * ZL_PACKED_WIDTH }; // columns

static void pack_columns(const void *job, int64_t first, int64_t end) {
  const zl_view *views = ((const zl_launch *)job)->views;
  const int64_t depth = views[1].shape.size[1], step = block_depth(depth);
  for (int64_t column = first * PACKED_TOGETHER; column < end * PACKED_TOGETHER;
       column += PACKED_TOGETHER) {
    for (int64_t inner = 0; inner < depth; inner += step) {
      pack_block(matrix_from(panels_of(&views[0]), inner, column),
                 matrix_from(matrix_of(&views[1], 0), inner, column), least(step, depth - inner),
                 least(PACKED_TOGETHER, views[1].shape.size[2] - column));
    }
  }
}

static void run_pack(const zl_launch *launch, zl_team *team) {
  const int64_t *size = launch->views[1].shape.size;
  spread(pack_columns, launch, divide_up(size[2], PACKED_TOGETHER), 2 * size[1] * PACKED_TOGETHER,
         team);
}
