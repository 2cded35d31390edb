// Layer norm, and RMS norm as layer norm about a mean of 0.
#pragma once

#include "cpu/kernels/reduce.h"

typedef struct norm_stats {
  float mean, scale; // scale is 1 / deviation
} norm_stats;

// Two passes, since the mean of squares less the squared mean cancels.
INLINE norm_stats measure_row(reals x, int64_t width, const zl_settings *settings) {
  double share = 1 / (double)width, squares = 0;
  float mean = settings->uncentered ? 0 : (float)(sum_row(x, width) * share);
  for (int64_t start = 0; start < width; start += SUM_BLOCK) {
    floats sum = {0};
    int64_t end = least(start + SUM_BLOCK, width);
    for (int64_t i = start; i < end; i += LANES) {
      floats centered = pad_left(read_reals(x, i, end - i) - mean, end - i, 0);
      sum = multiply_add(centered, centered, sum);
    }
    squares += sum_lanes(sum);
  }
  return (norm_stats){mean, 1 / sqrtf((float)(squares * share + settings->eps))};
}

// Rows are measured a few at a time, so that their long chains of latency overlap.
enum { NORM_ROWS = 4 };

static void normalize_rows(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  norm_stats *stats = launch->views[1].data;
  const reals weight = reals_at(&launch->views[3], 0), bias = reals_at(&launch->views[4], 0);
  int64_t width = launch->views[2].shape.size[1];
  for (int64_t start = first; start < end; start += NORM_ROWS) {
    int64_t stop = least(start + NORM_ROWS, end);
    for (int64_t row = start; row < stop; row++) {
      stats[row] = measure_row(reals_at(&launch->views[2], row * width), width, &launch->settings);
    }
    for (int64_t row = start; row < stop; row++) {
      const reals out = reals_at(&launch->views[0], row * width);
      const reals x = reals_at(&launch->views[2], row * width);
      norm_stats measured = stats[row];
      for (int64_t i = 0; i < width; i += LANES) {
        floats normal = (read_reals(x, i, width - i) - measured.mean) * measured.scale;
        floats result =
            multiply_add(normal, read_or(weight, i, width - i, 1), read_or(bias, i, width - i, 0));
        write_reals(out, i, result, width - i);
      }
    }
  }
}

static void run_layer_norm(const zl_launch *launch, zl_team *team) {
  const int64_t *size = launch->views[2].shape.size;
  spread(normalize_rows, launch, size[0], 2 * size[1] + 64, team);
}

// The views of LAYER_NORM_BACKWARD.
enum { NORM_DX, NORM_DWEIGHT, NORM_DBIAS, NORM_DOUT, NORM_X, NORM_STATS, NORM_WEIGHT };

INLINE void norm_backward_row(reals dx, reals dout, reals x, reals weight, norm_stats stats,
                              int64_t width, const zl_settings *settings) {
  double total = 0, total_along = 0; // of the normalized row's gradient, and its part along the row
  for (int64_t start = 0; start < width; start += SUM_BLOCK) {
    floats sum = {0}, along = {0};
    int64_t end = least(start + SUM_BLOCK, width);
    for (int64_t i = start; i < end; i += LANES) {
      floats gradient = read_reals(dout, i, end - i) * read_or(weight, i, end - i, 1);
      sum += gradient;
      along = multiply_add(gradient, read_reals(x, i, end - i) - stats.mean, along);
    }
    total += sum_lanes(sum);
    total_along += sum_lanes(along);
  }
  double share = 1 / (double)width;
  float mean = settings->uncentered ? 0 : (float)(total * share);
  const bool accumulate = settings->accumulate;
  floats slope = splat((float)(-total_along * share * stats.scale * stats.scale));
  for (int64_t i = 0; i < width; i += LANES) {
    floats gradient = read_reals(dout, i, width - i) * read_or(weight, i, width - i, 1);
    floats centered = read_reals(x, i, width - i) - stats.mean;
    floats result = multiply_add(centered, slope, gradient - mean) * stats.scale;
    write_reals(dx, i, accumulate ? result + read_reals(dx, i, width - i) : result, width - i);
  }
}

static void norm_backward_rows(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  const zl_view *views = launch->views;
  const norm_stats *stats = views[NORM_STATS].data;
  int64_t width = views[NORM_X].shape.size[1];
  for (int64_t row = first; row < end; row++) {
    int64_t at = row * width;
    norm_backward_row(reals_at(&views[NORM_DX], at), reals_at(&views[NORM_DOUT], at),
                      reals_at(&views[NORM_X], at), reals_at(&views[NORM_WEIGHT], 0), stats[row],
                      width, &launch->settings);
  }
}

static void norm_backward_strips(const void *job, int64_t first, int64_t end) {
  const zl_view *views = ((const zl_launch *)job)->views;
  const norm_stats *stats = views[NORM_STATS].data;
  const reals dout = reals_at(&views[NORM_DOUT], 0), x = reals_at(&views[NORM_X], 0);
  float *dweight = views[NORM_DWEIGHT].data, *dbias = views[NORM_DBIAS].data;
  int64_t rows = views[NORM_X].shape.size[0], width = views[NORM_X].shape.size[1];
  while (first < end) {
    strip part = next_strip(&first, end, width);
    ALIGNED double weight_totals[STRIP] = {0}, bias_totals[STRIP] = {0};
    for (int64_t start = 0; start < rows; start += SUM_ROWS) {
      for (int64_t i = 0; i < part.width; i += LANES) {
        floats weight_sum = {0}, bias_sum = {0};
        for (int64_t row = start; row < least(start + SUM_ROWS, rows); row++) {
          int64_t at = row * width + part.column + i;
          floats gradient = read_reals(dout, at, part.width - i);
          floats normal = (read_reals(x, at, part.width - i) - stats[row].mean) * stats[row].scale;
          weight_sum = multiply_add(gradient, normal, weight_sum);
          bias_sum += gradient;
        }
        add_lanes(weight_totals + i, weight_sum);
        add_lanes(bias_totals + i, bias_sum);
      }
    }
    for (int64_t i = 0; i < part.width; i++) {
      if (dweight) dweight[part.column + i] = (float)weight_totals[i];
      if (dbias) dbias[part.column + i] = (float)bias_totals[i];
    }
  }
}

static void run_layer_norm_backward(const zl_launch *launch, zl_team *team) {
  const zl_view *views = launch->views;
  int64_t rows = views[NORM_X].shape.size[0], width = views[NORM_X].shape.size[1];
  if (views[NORM_DWEIGHT].data || views[NORM_DBIAS].data) {
    spread(norm_backward_strips, launch, divide_up(width, LANES), rows * LANES, team);
  }
  if (views[NORM_DX].data) spread(norm_backward_rows, launch, rows, 2 * width + 64, team);
}
