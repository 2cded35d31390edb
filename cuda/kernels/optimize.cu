// From gradients to weights: the ordered sum, the exact norm and the optimizer steps. They give
// the CPU's bits, provided that the compiler fuses no multiply-adds and keeps denormals.
#include "packs.h"

#include "backend/exact_sum.h"
#include "backend/update.h"

namespace zl {
namespace {

// All views here are float32, so this many fill a load.
constexpr int QUAD = 4;
using quad = pack<float, QUAD>;

struct part_list {
  const float *rows, *own;
  int64_t count, stride, own_place;
};

DEVICE const float *part_at(const part_list &parts, int64_t part) {
  if (part == parts.own_place) return parts.own;
  return parts.rows + (part - (part > parts.own_place)) * parts.stride;
}

__global__ void __launch_bounds__(BLOCK)
    add_parts(float *total, const part_list parts, int64_t count, bool accumulate, bool divides,
              float divisor) {
  for (int64_t at = QUAD * thread_number(); at < count; at += QUAD * thread_count()) {
    int64_t left = count - at, part = 0;
    quad earlier = {}, sum = {};
    if (accumulate) earlier = load_pack<QUAD>(total + at, left);
    if (accumulate && !divides) {
      sum = earlier;
    } else if (part++ < parts.count) {
      sum = load_pack<QUAD>(part_at(parts, 0) + at, left);
    }
    for (; part < parts.count; part++) {
      quad term = load_pack<QUAD>(part_at(parts, part) + at, left);
#pragma unroll
      for (int i = 0; i < QUAD; i++) sum.at[i] += term.at[i];
    }
#pragma unroll
    for (int i = 0; i < QUAD; i++) {
      if (divides) sum.at[i] /= divisor;
      if (divides && accumulate) sum.at[i] += earlier.at[i];
    }
    store_pack(total + at, sum, left);
  }
}

// A square adds less than 2^46 to a limb, so a thread's limbs hold all of its squares uncarried.
constexpr int SQUARE_LIMBS = 18, QUADS_IN_FLIGHT = 4;
constexpr int64_t SQUARES_PER_BLOCK = 64 * BLOCK;

// Range r is cut into blocks, which are numbered up to ends[r].
struct square_ranges {
  zl_range ranges[ZL_MAX_RANGES];
  int64_t ends[ZL_MAX_RANGES];
};

// Each thread sums into limbs of its own. Integers add in any order, so blocks then use atomics.
__global__ void __launch_bounds__(BLOCK)
    add_squares(unsigned long long *sums, const uint32_t *x, const square_ranges job) {
  __shared__ uint64_t limbs[SQUARE_LIMBS][BLOCK];
  int64_t start = 0, count = 0, before = 0;
  unsigned long long *sum = sums;
#pragma unroll
  for (int range = 0; range < ZL_MAX_RANGES; before = job.ends[range++]) {
    if (blockIdx.x < before || blockIdx.x >= job.ends[range]) continue;
    int64_t skipped = (blockIdx.x - before) * SQUARES_PER_BLOCK;
    start = job.ranges[range].first + skipped;
    count = least(job.ranges[range].count - skipped, SQUARES_PER_BLOCK);
    sum = sums + range * ZL_EXACT_WORDS;
  }
  for (int limb = 0; limb < SQUARE_LIMBS; limb++) limbs[limb][threadIdx.x] = 0;
  bool finite = true;
  int step = QUAD * blockDim.x;
  for (int first = QUAD * threadIdx.x; first < count; first += QUADS_IN_FLIGHT * step) {
    pack<uint32_t, QUAD> quads[QUADS_IN_FLIGHT] = {};
#pragma unroll
    for (int q = 0, at = first; q < QUADS_IN_FLIGHT; q++, at += step) {
      if (at < count) quads[q] = load_pack<QUAD>(x + start + at, count - at);
    }
#pragma unroll
    for (int i = 0; i < QUADS_IN_FLIGHT * QUAD; i++) {
      // The value is digits * 2^(exponent - 150), where a denormal's exponent counts as 1.
      uint32_t bits = quads[i / QUAD].at[i % QUAD];
      int exponent = (int)(bits >> 23 & 0xff);
      uint32_t digits = (bits & 0x7fffff) | (exponent ? 0x800000 : 0);
      finite &= exponent != 0xff;
      int place = 2 * ((exponent ? exponent : 1) - 150) - ZL_EXACT_LOWEST;
      uint64_t square = (uint64_t)digits * digits;
      limbs[place / 32][threadIdx.x] += square << place % 32 & 0xffffffff;
      limbs[place / 32 + 1][threadIdx.x] += square >> (32 - place % 32);
    }
  }
  if (!finite) atomicAdd(&sum[ZL_EXACT_NOT_FINITE], 1ULL);
  __syncthreads();
  for (unsigned limb = threadIdx.x / WARP; limb < SQUARE_LIMBS; limb += blockDim.x / WARP) {
    unsigned long long total = 0;
    for (unsigned thread = lane_number(); thread < blockDim.x; thread += WARP) {
      total += limbs[limb][thread];
    }
    total = warp_reduce(total, plus());
    if (total == 0 || lane_number() > 0) continue;
    atomicAdd(&sum[limb], total & 0xffffffff);
    atomicAdd(&sum[limb + 1], total >> 32);
  }
}

// State that the rule lacks is null.
struct update {
  float *weight;
  array rounded;
  float *mean, *variance;
  const float *gradient;
  int64_t count;
  bool fresh;
  zl_update_factors factors;
};

DEVICE void store_rounded(array to, int64_t at, quad weight, int64_t left) {
  uint16_t *halves = (uint16_t *)to.data + at;
  uint64_t word = 0;
#pragma unroll
  for (int i = 0; i < QUAD; i++) word |= (uint64_t)narrow(weight.at[i], to.dtype) << 16 * i;
  if (left >= QUAD && (uintptr_t)halves % sizeof word == 0) {
    *(uint64_t *)halves = word;
  } else {
    for (int i = 0; i < least(left, QUAD); i++) halves[i] = (uint16_t)(word >> 16 * i);
  }
}

template <bool ADAMW>
__global__ void __launch_bounds__(BLOCK) step_weights(const update job) {
  for (int64_t at = QUAD * thread_number(); at < job.count; at += QUAD * thread_count()) {
    int64_t left = job.count - at;
    quad weight = load_pack<QUAD>(job.weight + at, left), mean = {}, variance = {};
    quad gradient = load_pack<QUAD>(job.gradient + at, left);
    if (job.mean && !job.fresh) mean = load_pack<QUAD>(job.mean + at, left);
    if (ADAMW && !job.fresh) variance = load_pack<QUAD>(job.variance + at, left);
#pragma unroll
    for (int i = 0; i < QUAD; i++) {
      zl_update_element next =
          ADAMW ? zl_adamw_step(&job.factors, weight.at[i], mean.at[i], variance.at[i],
                                gradient.at[i])
                : zl_sgd_step(&job.factors, weight.at[i], mean.at[i], gradient.at[i]);
      weight.at[i] = next.weight;
      mean.at[i] = next.mean;
      variance.at[i] = next.variance;
    }
    store_pack(job.weight + at, weight, left);
    if (job.rounded.data) store_rounded(job.rounded, at, weight, left);
    if (job.mean) store_pack(job.mean + at, mean, left);
    if (ADAMW) store_pack(job.variance + at, variance, left);
  }
}

float *floats_of(const zl_launch &work, int view) {
  return (float *)work.views[view].data;
}

} // namespace

void run_ordered_sum(const zl_cuda_context &context, const zl_launch &work) {
  const zl_settings &settings = work.settings;
  int64_t count = count_of(work.views[0]);
  const float *own = floats_of(work, 2);
  const part_list parts = {floats_of(work, 1), own, work.views[1].shape.size[0] + (own != nullptr),
                           work.views[1].stride[0], own ? settings.first : INT64_MAX};
  launch_threads(context, add_parts, divide_up(count, QUAD), floats_of(work, 0), parts, count,
                 settings.accumulate, settings.value != 1, (float)settings.value);
}

void run_sum_squares(const zl_cuda_context &context, const zl_launch &work) {
  square_ranges job = {};
  int64_t blocks = 0, longest = 0;
  for (int range = 0; range < ZL_MAX_RANGES; range++) {
    if (range < work.views[0].shape.size[0]) job.ranges[range] = work.settings.ranges[range];
    job.ends[range] = blocks += divide_up(job.ranges[range].count, SQUARES_PER_BLOCK);
    longest = zl_max(longest, job.ranges[range].count);
  }
  if (blocks == 0) return;
  launch(add_squares, (unsigned)blocks, block_size(longest * BLOCK / SQUARES_PER_BLOCK),
         context.stream, (unsigned long long *)work.views[0].data,
         (const uint32_t *)work.views[1].data, job);
}

void run_adamw(const zl_cuda_context &context, const zl_launch &work) {
  const zl_update_rule &rule = work.settings.update;
  update job = {floats_of(work, 0), array_of(work.views[1]), floats_of(work, 2),
                floats_of(work, 3), floats_of(work, 4),      count_of(work.views[0]),
                rule.fresh,         zl_adamw_factors(&rule)};
  launch_threads(context, step_weights<true>, divide_up(job.count, QUAD), job);
}

void run_sgd(const zl_cuda_context &context, const zl_launch &work) {
  const zl_update_rule &rule = work.settings.update;
  update job = {
      floats_of(work, 0), array_of(work.views[1]), floats_of(work, 2), nullptr,
      floats_of(work, 3), count_of(work.views[0]), rule.fresh,         zl_sgd_factors(&rule)};
  if (!job.mean) job.factors.nesterov = false;
  launch_threads(context, step_weights<false>, divide_up(job.count, QUAD), job);
}

} // namespace zl
