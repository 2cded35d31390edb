// From gradients to weights: the ordered sum, the exact norm and the optimizer steps.
#pragma once

#include "backend/exact_sum.h"
#include "backend/update.h"
#include "cpu/kernels/convert.h"
#include "cpu/kernels/spread.h"

static void add_parts(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  float *total = launch->views[0].data;
  const float *parts = launch->views[1].data;
  int64_t count = count_of(&launch->views[0]), part_count = launch->views[1].shape.size[0];
  int64_t stop = least(end * RUN, count);
  float divisor = (float)launch->settings.value;
  bool accumulate = launch->settings.accumulate, divides = launch->settings.value != 1;
  for (int64_t i = first * RUN; i < stop; i += LANES) {
    int64_t left = stop - i, part = 0;
    floats sum = {0};
    if (accumulate && !divides) {
      sum = load_left(total + i, left);
    } else if (part_count > 0) {
      sum = load_left(parts + i, left);
      part++;
    }
    for (; part < part_count; part++) sum += load_left(parts + part * count + i, left);
    if (divides) sum = accumulate ? load_left(total + i, left) + sum / divisor : sum / divisor;
    store_left(total + i, sum, left);
  }
}

static void run_ordered_sum(const zl_launch *launch, int threads) {
  spread(add_parts, launch, divide_up(count_of(&launch->views[0]), RUN),
         RUN * (launch->views[1].shape.size[0] + 1), threads);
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

INLINE uint64_t double_bits(double value) {
  uint64_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

// A float's square is exact in a double. Adding 1.5 * 2^(place + 52) to it leaves its whole units
// of 2^place in the low bits, where they add as integers, and an exact rest for the next level.
// Two levels finish a run whose values lie within a factor of 2^25 of each other.
static void add_squares(int64_t *sum, const float *x, int64_t count) {
  enum { LEVEL_BITS = 50, LEAST_PLACE = -298 };
  ALIGNED double rests[RUN];
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; i++) {
    uint32_t size = bits_of(x[i]) & INT32_MAX;
    largest = size > largest ? size : largest;
    rests[i] = (double)x[i] * x[i];
  }
  if (largest >= bits_of(INFINITY)) {
    sum[ZL_EXACT_NOT_FINITE]++;
    return;
  }
  int place = 2 * ((int)(largest >> 23) - 126); // every square is below 2^place
  for (uint64_t remains = largest; remains != 0;) {
    place = (int)greatest(place - LEVEL_BITS, LEAST_PLACE);
    double rounder = ldexp(1.5, place + 52);
    uint64_t units = -(uint64_t)count * double_bits(rounder);
    remains = 0;
    for (int64_t i = 0; i < count; i++) {
      double rounded = rests[i] + rounder;
      units += double_bits(rounded);
      rests[i] -= rounded - rounder;
      remains |= double_bits(rests[i]);
    }
    add_exactly(sum, (int64_t)units, place);
  }
}

static void sum_square_runs(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  const float *x = launch->views[1].data;
  int64_t count = count_of(&launch->views[1]), sum[ZL_EXACT_WORDS] = {0};
  for (int64_t start = first * RUN; start < end * RUN; start += RUN) {
    add_squares(sum, x + start, least(RUN, count - start));
  }
#pragma omp critical(zl_sum_squares)
  zl_exact_merge(launch->views[0].data, sum);
}

static void run_sum_squares(const zl_launch *launch, int threads) {
  spread(sum_square_runs, launch, divide_up(count_of(&launch->views[1]), RUN), (int64_t)2 * RUN,
         threads);
}

// Zeroes a run of fresh state, which the step then finds in cache.
static void clear_fresh(const zl_launch *launch, float *state, int64_t start, int64_t stop) {
  if (launch->settings.update.fresh)
    memset(state + start, 0, (size_t)(stop - start) * sizeof *state);
}

// The compiler vectorizes these loops. Its scalar tails round as its vectors do, since the steps
// use IEEE operations alone.
static void adamw_runs(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  float *weight = launch->views[0].data, *mean = launch->views[1].data;
  float *variance = launch->views[2].data;
  const float *gradient = launch->views[3].data;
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
  }
}

static void run_adamw(const zl_launch *launch, int threads) {
  spread(adamw_runs, launch, divide_up(count_of(&launch->views[0]), RUN), (int64_t)4 * RUN,
         threads);
}

static void sgd_runs(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  float *weight = launch->views[0].data, *momentum = launch->views[1].data;
  const float *gradient = launch->views[2].data;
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
  }
}

static void run_sgd(const zl_launch *launch, int threads) {
  spread(sgd_runs, launch, divide_up(count_of(&launch->views[0]), RUN), (int64_t)2 * RUN, threads);
}
