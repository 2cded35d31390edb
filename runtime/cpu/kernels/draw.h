// Kernels whose values come from an element's number: ranges, random draws and dropout.
#pragma once

#include "backend/random.h"
#include "cpu/kernels/reals.h"
#include "cpu/kernels/spread.h"

// A run's words, widened to whole vectors of Philox counters.
typedef struct drawn_run {
  ALIGNED uint32_t words[RUN + 4 * LANES];
} drawn_run;

// Draws `count` <= RUN elements from `first` on. Returns where in the run's words they begin.
static int64_t draw_run(drawn_run *run, zl_draw draw, int64_t first, int64_t count) {
  int64_t skipped = first % 4;
  uint64_t counter = (uint64_t)first / 4;
  int64_t counters = divide_up(skipped + count, (int64_t)4 * LANES) * LANES;
  for (int64_t i = 0; i < counters; i++) {
    philox4x32_ctr_t drawn = zl_random_words(draw, counter + (uint64_t)i);
    for (int word = 0; word < 4; word++) run->words[4 * i + word] = drawn.v[word];
  }
  return skipped;
}

// What dropout multiplies `count` <= RUN elements by, from element `first` on.
static void draw_dropout(float *factors, const zl_settings *settings, int64_t first,
                         int64_t count) {
  drawn_run run;
  const uint32_t *drawn = run.words + draw_run(&run, settings->draw, first, count);
  float dropout = (float)settings->dropout, kept = (float)(1 / (1 - settings->dropout));
  for (int64_t i = 0; i < count; i++) factors[i] = zl_random_dropout(drawn[i], dropout, kept);
}

static void draw_uniform(float *out, zl_draw draw, int64_t first, int64_t count) {
  drawn_run run;
  const uint32_t *drawn = run.words + draw_run(&run, draw, first, count);
  for (int64_t i = 0; i < count; i++) out[i] = zl_random_uniform(drawn[i]);
}

static void draw_normal(float *out, zl_draw draw, int64_t first, int64_t count) {
  drawn_run run;
  ALIGNED float values[RUN + 4];
  int64_t skipped = draw_run(&run, draw, first, count);
  for (int64_t i = 0; i < divide_up(skipped + count, 2); i++) {
    zl_normal_pair pair = zl_random_normal(run.words[2 * i], run.words[2 * i + 1]);
    values[2 * i] = pair.even;
    values[2 * i + 1] = pair.odd;
  }
  memcpy(out, values + skipped, (size_t)count * sizeof *out);
}

static void drop_out(reals out, reals x, const zl_settings *settings, int64_t first,
                     int64_t count) {
  ALIGNED float factors[RUN];
  draw_dropout(factors, settings, first, count);
  for (int64_t i = 0; i < count; i += LANES) {
    floats factor = load_left(factors + i, count - i);
    write_reals(out, i, choose(factor == 0, factor, factor * read_reals(x, i, count - i)),
                count - i);
  }
}

static void count_up(const zl_view *out, const zl_settings *settings, int64_t start, int64_t end) {
  for (int64_t i = start; i < end; i++) {
    double value = settings->value + (double)(settings->first + i) * settings->step;
    if (out->dtype == ZL_INT64) {
      ((int64_t *)out->data)[i] = to_int64(value);
    } else {
      ((float *)out->data)[i] = (float)value;
    }
  }
}

static void draw_runs(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  const zl_settings *settings = &launch->settings;
  const zl_view *out = &launch->views[0];
  for (int64_t start = first * RUN; start < end * RUN; start += RUN) {
    int64_t count = least(RUN, count_of(out) - start), element = settings->first + start;
    if (launch->kernel == ZL_KERNEL_ARANGE) {
      count_up(out, settings, start, start + count);
    } else if (launch->kernel == ZL_KERNEL_UNIFORM) {
      draw_uniform(floats_at(out, start), settings->draw, element, count);
    } else if (launch->kernel == ZL_KERNEL_NORMAL) {
      draw_normal(floats_at(out, start), settings->draw, element, count);
    } else {
      drop_out(reals_at(out, start), reals_at(&launch->views[1], start), settings, element, count);
    }
  }
}

static inline void run_draw(const zl_launch *launch, zl_team *team) {
  spread(draw_runs, launch, divide_up(count_of(&launch->views[0]), RUN), (int64_t)8 * RUN, team);
}
