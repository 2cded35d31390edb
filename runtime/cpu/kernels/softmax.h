// Softmax, and cross-entropy over tiles of classes.
#pragma once

#include "cpu/kernels/reduce.h"

// Passes over NaN, which shows in the sum of exponentials instead.
static float row_maximum(reals x, int64_t count) {
  floats even = splat(-INFINITY), odd = even; // two chains hide the latency
  int64_t i = 0;
  for (; count - i >= (int64_t)2 * LANES; i += (int64_t)2 * LANES) {
    even = larger(read_reals(x, i, LANES), even);
    odd = larger(read_reals(x, i + LANES, LANES), odd);
  }
  for (; i < count; i += LANES) {
    even = larger(pad_left(read_reals(x, i, count - i), count - i, -INFINITY), even);
  }
  return largest_lane(larger(even, odd));
}

// The sum of exp(x - shift). The terms go to `terms` unless it is NULL.
INLINE float sum_exponentials(float *terms, reals x, float shift, int64_t count) {
  double total = 0;
  for (int64_t start = 0; start < count; start += SUM_BLOCK) {
    floats sum = {0};
    int64_t end = least(start + SUM_BLOCK, count);
    for (int64_t i = start; i < end; i += LANES) {
      floats term = exponential(read_reals(x, i, end - i) - shift);
      if (terms) store_left(terms + i, term, end - i);
      sum += pad_left(term, end - i, 0);
    }
    total += sum_lanes(sum);
  }
  return (float)total;
}

static void softmax_row(float *out, const float *x, int64_t count, bool logarithm) {
  float maximum = row_maximum(float_reals(x), count);
  if (logarithm) {
    float log_sum = logf(sum_exponentials(NULL, float_reals(x), maximum, count));
    for (int64_t i = 0; i < count; i += LANES) {
      store_left(out + i, load_left(x + i, count - i) - maximum - log_sum, count - i);
    }
  } else {
    float scale = 1 / sum_exponentials(out, float_reals(x), maximum, count);
    for (int64_t i = 0; i < count; i += LANES) {
      store_left(out + i, load_left(out + i, count - i) * scale, count - i);
    }
  }
}

// Down a vector of columns, of which `left` exist.
static void softmax_columns(float *out, const float *x, int64_t rows, int64_t stride, int64_t left,
                            bool logarithm) {
  floats maximum = splat(-INFINITY), sum = {0};
  for (int64_t row = 0; row < rows; row++)
    maximum = larger(load_left(x + row * stride, left), maximum);
  double totals[LANES] = {0};
  for (int64_t row = 0; row < rows; row++) {
    add_lanes(totals, exponential(load_left(x + row * stride, left) - maximum));
  }
  for (int lane = 0; lane < LANES; lane++) sum[lane] = (float)totals[lane];
  floats log_sum = sleef_log(sum), scale = 1 / sum;
  for (int64_t row = 0; row < rows; row++) {
    floats shifted = load_left(x + row * stride, left) - maximum;
    store_left(out + row * stride, logarithm ? shifted - log_sum : exponential(shifted) * scale,
               left);
  }
}

static void softmax_strips(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  float *out = launch->views[0].data;
  const float *x = launch->views[1].data;
  int64_t rows = launch->views[1].shape.size[1], columns = launch->views[1].shape.size[2];
  bool logarithm = launch->kernel == ZL_KERNEL_LOG_SOFTMAX;
  while (first < end) {
    strip part = next_strip(&first, first + 1, columns);
    int64_t at = part.slice * rows * columns + part.column;
    if (columns == 1) {
      softmax_row(out + at, x + at, rows, logarithm);
    } else {
      softmax_columns(out + at, x + at, rows, columns, part.width, logarithm);
    }
  }
}

static void run_softmax(const zl_launch *launch, zl_team *team) {
  spread_strips(softmax_strips, launch, 4, team);
}

typedef struct loss_stats {
  float maximum, sum, label_logit;
} loss_stats;

static void scan_loss_rows(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  const zl_settings *settings = &launch->settings;
  loss_stats *all_stats = launch->views[0].data;
  const int64_t *labels = launch->views[2].data;
  int64_t classes = launch->views[1].shape.size[1];
  for (int64_t row = first; row < end; row++) {
    loss_stats stats = settings->accumulate ? all_stats[row] : (loss_stats){-INFINITY, 0, 0};
    if (labels[row] != settings->ignore && classes > 0) {
      const reals logits = reals_at(&launch->views[1], row * classes);
      float maximum = fmaxf(stats.maximum, row_maximum(logits, classes));
      float shift = maximum == -INFINITY ? 0 : maximum; // later tiles may still be finite
      stats.sum =
          stats.sum * expf(stats.maximum - shift) + sum_exponentials(NULL, logits, shift, classes);
      stats.maximum = maximum;
      int64_t label = labels[row] - settings->first;
      if (label >= 0 && label < classes) stats.label_logit = read_reals(logits, label, 1)[0];
    }
    all_stats[row] = stats;
  }
}

static void run_loss_scan(const zl_launch *launch, zl_team *team) {
  const int64_t *size = launch->views[1].shape.size;
  spread(scan_loss_rows, launch, size[0], 3 * size[1] + 256, team);
}

static void loss_rows(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  float *loss = launch->views[0].data;
  const loss_stats *stats = launch->views[1].data;
  const int64_t *labels = launch->views[2].data;
  for (int64_t row = first; row < end; row++) {
    bool ignored = labels[row] == launch->settings.ignore;
    loss[row] = ignored ? 0 : stats[row].maximum - stats[row].label_logit + logf(stats[row].sum);
  }
}

static void run_loss(const zl_launch *launch, zl_team *team) {
  spread(loss_rows, launch, count_of(&launch->views[0]), 32, team);
}

static void loss_backward_rows(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  const loss_stats *stats = launch->views[2].data;
  const int64_t *labels = launch->views[3].data;
  const float *dloss = launch->views[4].data;
  const float uncap = launch->settings.softcap > 0 ? (float)(1 / launch->settings.softcap) : 0;
  int64_t classes = launch->views[1].shape.size[1];
  for (int64_t row = first; row < end; row++) {
    const reals dlogits = reals_at(&launch->views[0], row * classes);
    const reals logits = reals_at(&launch->views[1], row * classes);
    if (labels[row] == launch->settings.ignore) {
      memset(dlogits.bytes, 0, (size_t)(classes * zl_dtype_size(launch->views[0].dtype)));
      continue;
    }
    float maximum = stats[row].maximum, scale = dloss[row] / stats[row].sum;
    int64_t label = labels[row] - launch->settings.first;
    for (int64_t i = 0; i < classes; i += LANES) {
      floats logit = read_reals(logits, i, classes - i), slope = splat(1);
      floats term = exponential(logit - maximum) * scale;
      if (uncap > 0) {
        slope -= logit * uncap * (logit * uncap);
        term *= slope;
      }
      if (label >= i && label < i + LANES)
        term = choose(lane_numbers() == (float)(label - i), term - dloss[row] * slope, term);
      write_reals(dlogits, i, term, classes - i);
    }
  }
}

static void run_loss_backward(const zl_launch *launch, zl_team *team) {
  const int64_t *size = launch->views[1].shape.size;
  spread(loss_backward_rows, launch, size[0], 3 * size[1] + 64, team);
}
