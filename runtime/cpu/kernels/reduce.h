// Sums and running sums along the middle dim of [A, N, B]. Short blocks add in float32 and the
// blocks in double, so the error does not grow with N.
#pragma once

#include "cpu/kernels/reals.h"
#include "cpu/kernels/spread.h"

enum {
  SUM_BLOCK = 16 * LANES, // elements of a row that add in float32
  SUM_ROWS = 16,          // and likewise rows of a column
  STRIP = 256,            // columns that are summed together
  SUM_PARTS = 64,         // a long row is summed in this many parts, which threads can share
  LONG_SUM = 1 << 16,
};

// Columns of one [N, B] slice.
typedef struct strip {
  int64_t slice, column, width;
} strip;

// Items are groups of LANES columns, slice by slice. Returns the widest strip that starts at
// `*item` and ends by `end`, and moves `*item` past it.
static strip next_strip(int64_t *item, int64_t end, int64_t columns) {
  int64_t groups = divide_up(columns, LANES), group = *item % groups;
  int64_t taken = least(least(end - *item, groups - group), STRIP / LANES);
  strip next = {*item / groups, group * LANES, least(taken * LANES, columns - group * LANES)};
  *item += taken;
  return next;
}

static void spread_strips(range_task *task, const zl_launch *launch, int64_t element_cost,
                          zl_team *team) {
  const int64_t *size = launch->views[1].shape.size;
  spread(task, launch, size[0] * divide_up(size[2], LANES),
         (size[1] + 1) * least(size[2], LANES) * element_cost, team);
}

INLINE double sum_row(reals x, int64_t count) {
  double total = 0;
  for (int64_t start = 0; start < count; start += SUM_BLOCK) {
    floats sum = {0};
    int64_t end = least(start + SUM_BLOCK, count);
    for (int64_t i = start; i < end; i += LANES) sum += read_reals(x, i, end - i);
    total += sum_lanes(sum);
  }
  return total;
}

INLINE void add_lanes(double *totals, floats value) {
  for (int half = 0; half < 2; half++, totals += LANES / 2) {
    doubles sum;
    memcpy(&sum, totals, sizeof sum);
    sum += half_as_doubles(value, half);
    memcpy(totals, &sum, sizeof sum);
  }
}

static void sum_strip(float *out, reals x, int64_t rows, int64_t stride, int64_t width) {
  ALIGNED double totals[STRIP];
  memset(totals, 0, (size_t)divide_up(width, LANES) * LANES * sizeof *totals);
  for (int64_t start = 0; start < rows; start += SUM_ROWS) {
    int64_t end = least(start + SUM_ROWS, rows);
    for (int64_t i = 0; i < width; i += LANES) {
      floats sum = {0};
      for (int64_t row = start; row < end; row++) sum += read_reals(x, row * stride + i, width - i);
      add_lanes(totals + i, sum);
    }
  }
  for (int64_t i = 0; i < width; i++) out[i] = (float)totals[i];
}

static void accumulate_floats(float *out, const float *x, int64_t rows, int64_t stride,
                              int64_t width) {
  double totals[STRIP];
  for (int64_t i = 0; i < width; i++) totals[i] = 0;
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t i = 0; i < width; i++) {
      totals[i] += x[row * stride + i];
      out[row * stride + i] = (float)totals[i];
    }
  }
}

// With an `out_stride` of 0, only the last running sum remains.
static void accumulate_integers(uint64_t *out, int64_t out_stride, const uint64_t *x, int64_t rows,
                                int64_t stride, int64_t width) {
  uint64_t totals[STRIP];
  for (int64_t i = 0; i < width; i++) totals[i] = 0;
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t i = 0; i < width; i++) {
      totals[i] += x[row * stride + i];
      out[row * out_stride + i] = totals[i];
    }
  }
}

static void sum_strips(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  const zl_view *out = &launch->views[0], *x = &launch->views[1];
  int64_t rows = x->shape.size[1], columns = x->shape.size[2];
  bool running = launch->kernel == ZL_KERNEL_CUMSUM;
  while (first < end) {
    strip part = next_strip(&first, end, columns);
    int64_t from = part.slice * rows * columns + part.column;
    int64_t to = running ? from : part.slice * columns + part.column;
    if (x->dtype == ZL_INT64) {
      accumulate_integers((uint64_t *)out->data + to, running ? columns : 0,
                          (uint64_t *)x->data + from, rows, columns, part.width);
    } else if (running) {
      accumulate_floats(floats_at(out, to), floats_at(x, from), rows, columns, part.width);
    } else if (columns == 1) {
      *floats_at(out, to) = (float)sum_row(reals_at(x, from), rows);
    } else {
      sum_strip(floats_at(out, to), reals_at(x, from), rows, columns, part.width);
    }
  }
}

typedef struct long_sum {
  reals x;
  int64_t count;
  double *parts;
  float *out;
} long_sum;

static void sum_parts(const void *job, int64_t first, int64_t end) {
  const long_sum *sum = job;
  int64_t size = divide_up(sum->count, SUM_PARTS);
  for (int64_t part = first; part < end; part++) {
    sum->parts[part] =
        sum_row(reals_from(sum->x, part * size), least(size, sum->count - part * size));
  }
}

static void join_parts(const void *job, int64_t first, int64_t end) {
  const long_sum *sum = job;
  double total = 0;
  for (int64_t part = first; part < end; part++) total += sum->parts[part];
  *sum->out = (float)total;
}

static void run_sum(const zl_launch *launch, zl_team *team) {
  const zl_view *out = &launch->views[0], *x = &launch->views[1];
  const int64_t *size = x->shape.size;
  if (size[1] == 0) {
    memset(out->data, 0, (size_t)(count_of(out) * zl_dtype_size(out->dtype)));
  } else if (x->dtype != ZL_INT64 && size[2] == 1 && size[1] >= LONG_SUM) {
    for (int64_t row = 0; row < size[0]; row++) {
      double parts[SUM_PARTS] = {0};
      long_sum sum = {reals_at(x, row * size[1]), size[1], parts, floats_at(out, row)};
      spread(sum_parts, &sum, SUM_PARTS, size[1] / SUM_PARTS, team);
      run_range(join_parts, &sum, 0, SUM_PARTS);
    }
  } else {
    spread_strips(sum_strips, launch, 1, team);
  }
}

static void run_cumsum(const zl_launch *launch, zl_team *team) {
  spread_strips(sum_strips, launch, 8, team);
}
