// From gradients to weights: the ordered sum, the exact norm and the optimizer steps.
#pragma once

#include "backend/exact_sum.h"
#include "backend/update.h"
#include "cpu/kernels/pointwise.h"
#include "cpu/kernels/spread.h"

static const float *part_at(const zl_launch *launch, int64_t part, int64_t start) {
  const zl_view *parts = &launch->views[1], *own = &launch->views[2];
  if (own->data && part == launch->settings.first) return floats_at(own, start);
  if (own->data && part > launch->settings.first) part--;
  return floats_at(parts, part * parts->stride[0] + start);
}

static void add_parts(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  const int64_t size = count_of(&launch->views[0]);
  const int64_t part_count = launch->views[1].shape.size[0] + (launch->views[2].data != NULL);
  float divisor = (float)launch->settings.value;
  bool accumulate = launch->settings.accumulate, divides = launch->settings.value != 1;
  static const float zeros[RUN];
  ALIGNED float scratch[RUN];
  for (int64_t start = first * RUN; start < end * RUN; start += RUN) {
    int64_t count = least(RUN, size - start), part = 0;
    float *total = floats_at(&launch->views[0], start), *target = divides ? scratch : total;
    const float *sum = total;
    if (divides || !accumulate) sum = part++ < part_count ? part_at(launch, 0, start) : zeros;
    for (; part < part_count; part++, sum = target) {
      compute_reals(ZL_KERNEL_ADD, float_reals(target), float_reals(sum),
                    float_reals(part_at(launch, part, start)), count);
    }
    if (!divides) {
      if (sum != total) memcpy(total, sum, (size_t)count * sizeof *total);
    } else if (accumulate) {
      for (int64_t i = 0; i < count; i++) total[i] += sum[i] / divisor;
    } else {
      for (int64_t i = 0; i < count; i++) total[i] = sum[i] / divisor;
    }
  }
}

static void run_ordered_sum(const zl_launch *launch, zl_team *team) {
  spread(add_parts, launch, divide_up(count_of(&launch->views[0]), RUN),
         RUN * (launch->views[1].shape.size[0] + 1), team);
}

// sum += units * 2^place
static void add_exactly(int64_t *sum, int64_t units, int place) {
  int limb = (place - ZL_EXACT_LOWEST) / 32;
  int64_t scale = (int64_t)1 << (place - ZL_EXACT_LOWEST) % 32;
  int64_t low = (units & 0xffffffff) * scale, high = (units >> 32) * scale;
  sum[limb] += low & 0xffffffff;
  sum[limb + 1] += (low >> 32) + (high & 0xffffffff);
  sum[limb + 2] += high >> 32;
}

typedef uint64_t double_words __attribute__((vector_size(LANES * 4)));

// How many units were added to `rounder`, given the sum of the bits of the results in each lane.
static int64_t units_in(double_words bits, double rounder, int64_t additions) {
  bits -= (double_words)(rounder + (doubles){0}) * (uint64_t)additions;
  uint64_t units = 0;
  for (int lane = 0; lane < LANES / 2; lane++) units += bits[lane];
  return (int64_t)units;
}

// Adds the squares of those values whose size is at most `top` and within 26 binades of it, and
// returns the largest size below them. `later` is fetched meanwhile.
//
// A float's square is exact in a double. Adding 1.5 * 2^(place + 52) leaves its whole units of
// 2^place in the low bits, where they add as integers. The rest is exact too, and a whole number
// of units of 2^(place - 50).
static float add_squares(int64_t *sum, const float *x, int64_t count, float top,
                         const float *later) {
  int exponent = (int)greatest(bits_of(top) >> 23, 27), place = 2 * (exponent - 126) - 50;
  float bottom = exponent == 27 ? 0 : float_of((uint32_t)(exponent - 26) << 23);
  double coarse = ldexp(1.5, place + 52), fine = coarse * 0x1p-50;
  double_words coarse_bits = {0}, fine_bits = {0};
  floats below = {0};
  for (int64_t i = 0; i < count; i += LANES) {
    __builtin_prefetch(later + i);
    floats size = magnitude(load_left(x + i, count - i));
    below = larger(below, choose(size < bottom, size, splat(0)));
    size = choose((size >= bottom) & (size <= top), size, splat(0));
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
      doubles square = half_as_doubles(size, half);
      square *= square;
      doubles rounded = square + coarse;
      coarse_bits += (double_words)rounded;
      fine_bits += (double_words)(square + (coarse + fine - rounded));
    }
  }
  int64_t additions = 2 * divide_up(count, LANES);
  add_exactly(sum, units_in(coarse_bits, coarse, additions), place);
  add_exactly(sum, units_in(fine_bits, fine, additions), place - 50);
  return largest_lane(below);
}

enum { MOST_SQUARE_SUMS = 256 };

// Each part has its own sum, so the threads need no lock.
typedef struct squares_job {
  int64_t (*sums)[ZL_EXACT_WORDS];
  const float *x;
  int64_t count, parts;
} squares_job;

static void sum_square_part(const squares_job *job, int64_t part) {
  const float *x = job->x;
  const int64_t count = job->count, runs = divide_up(count, RUN);
  const int64_t first = runs * part / job->parts, end = runs * (part + 1) / job->parts;
  int64_t sum[ZL_EXACT_WORDS] = {0};
  for (int64_t start = first * RUN; start < end * RUN; start += RUN) {
    int64_t length = least(RUN, count - start);
    int32_t largest = 0; // as bits, which put NaN above infinity
    for (int64_t i = start; i < start + length; i++) {
      int32_t size = (int32_t)(bits_of(x[i]) & INT32_MAX);
      largest = size > largest ? size : largest;
    }
    float top = float_of((uint32_t)largest);
    if (!isfinite(top)) {
      sum[ZL_EXACT_NOT_FINITE]++;
      continue;
    }
    const float *later = x + least(start + (int64_t)2 * RUN, count - length);
    while (top > 0) top = add_squares(sum, x + start, length, top, later);
  }
  memcpy(job->sums[part], sum, sizeof sum);
}

static void sum_square_parts(const void *job, int64_t first, int64_t end) {
  for (int64_t part = first; part < end; part++) sum_square_part(job, part);
}

static void run_sum_squares(const zl_launch *launch, zl_team *team) {
  int64_t sums[MOST_SQUARE_SUMS][ZL_EXACT_WORDS];
  for (int64_t i = 0; i < launch->views[0].shape.size[0]; i++) {
    const zl_range range = launch->settings.ranges[i];
    const int64_t cost = 2 * range.count;
    const int64_t parts = least(MOST_SQUARE_SUMS, useful_threads(team, (double)cost));
    const squares_job job = {sums, floats_at(&launch->views[1], range.first), range.count, parts};
    spread(sum_square_parts, &job, parts, divide_up(cost, parts), team);
    for (int64_t part = 0; part < parts; part++)
      zl_exact_merge((int64_t *)launch->views[0].data + i * ZL_EXACT_WORDS, sums[part]);
  }
}

// Zeroes a run of fresh state, which the step then finds in cache.
static void clear_fresh(const zl_launch *launch, float *state, int64_t start, int64_t stop) {
  if (launch->settings.update.fresh)
    memset(state + start, 0, (size_t)(stop - start) * sizeof *state);
}

static void round_weights(const zl_launch *launch, int64_t start, int64_t stop) {
  const zl_view *rounded = &launch->views[1];
  if (rounded->data)
    narrow((uint16_t *)rounded->data + start, rounded->dtype, floats_at(&launch->views[0], start),
           stop - start);
}

// The compiler vectorizes these loops. Its scalar tails round as its vectors do, since the steps
// use IEEE operations alone.
static void adamw_runs(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  float *weight = launch->views[0].data, *mean = launch->views[2].data;
  float *variance = launch->views[3].data;
  const float *gradient = launch->views[4].data;
  const zl_update_factors factors = zl_adamw_factors(&launch->settings.update);
  int64_t count = count_of(&launch->views[0]);
  for (int64_t start = first * RUN; start < end * RUN; start += RUN) {
    int64_t stop = least(start + RUN, count);
    clear_fresh(launch, mean, start, stop);
    clear_fresh(launch, variance, start, stop);
    for (int64_t i = start; i < stop; i++) {
      zl_update_element next =
          zl_adamw_step(&factors, weight[i], mean[i], variance[i], gradient[i]);
      weight[i] = next.weight;
      mean[i] = next.mean;
      variance[i] = next.variance;
    }
    round_weights(launch, start, stop);
  }
}

static void run_adamw(const zl_launch *launch, zl_team *team) {
  spread(adamw_runs, launch, divide_up(count_of(&launch->views[0]), RUN), (int64_t)4 * RUN, team);
}

static void sgd_runs(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  float *weight = launch->views[0].data, *momentum = launch->views[2].data;
  const float *gradient = launch->views[3].data;
  zl_update_factors factors = zl_sgd_factors(&launch->settings.update);
  if (!momentum) factors.nesterov = false;
  int64_t count = count_of(&launch->views[0]);
  for (int64_t start = first * RUN; start < end * RUN; start += RUN) {
    int64_t stop = least(start + RUN, count);
    if (momentum) clear_fresh(launch, momentum, start, stop);
    for (int64_t i = start; i < stop; i++) {
      zl_update_element next =
          zl_sgd_step(&factors, weight[i], momentum ? momentum[i] : 0, gradient[i]);
      weight[i] = next.weight;
      if (momentum) momentum[i] = next.mean;
    }
    round_weights(launch, start, stop);
  }
}

static void run_sgd(const zl_launch *launch, zl_team *team) {
  spread(sgd_runs, launch, divide_up(count_of(&launch->views[0]), RUN), (int64_t)2 * RUN, team);
}
