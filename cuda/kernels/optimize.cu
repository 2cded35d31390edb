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

__global__ void __launch_bounds__(BLOCK)
    add_parts(float *total, const float *parts, int64_t count, int64_t part_count, bool accumulate,
              bool divides, float divisor) {
  for (int64_t at = QUAD * thread_number(); at < count; at += QUAD * thread_count()) {
    int64_t left = count - at, part = 0;
    quad earlier = {}, sum = {};
    if (accumulate) earlier = load_pack<QUAD>(total + at, left);
    if (accumulate && !divides) {
      sum = earlier;
    } else if (part++ < part_count) {
      sum = load_pack<QUAD>(parts + at, left);
    }
    for (; part < part_count; part++) {
      quad term = load_pack<QUAD>(parts + part * count + at, left);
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

// A square adds less than 2^46 to a limb, so a thread's limbs hold SQUARES_PER_THREAD uncarried.
constexpr int SQUARE_LIMBS = 18;
constexpr int64_t SQUARES_PER_THREAD = 1 << 16;

// Each thread sums into limbs of its own. Integers add in any order, so blocks then use atomics.
__global__ void __launch_bounds__(BLOCK)
    add_squares(unsigned long long *sum, const uint32_t *x, int64_t count) {
  __shared__ uint64_t limbs[SQUARE_LIMBS][BLOCK];
  for (int limb = 0; limb < SQUARE_LIMBS; limb++) limbs[limb][threadIdx.x] = 0;
  bool finite = true;
  for (int64_t at = QUAD * thread_number(); at < count; at += QUAD * thread_count()) {
    pack<uint32_t, QUAD> bits = load_pack<QUAD>(x + at, count - at);
#pragma unroll
    for (int i = 0; i < QUAD; i++) {
      // The value is digits * 2^(exponent - 150), where a denormal's exponent counts as 1.
      int exponent = (int)(bits.at[i] >> 23 & 0xff);
      uint32_t digits = (bits.at[i] & 0x7fffff) | (exponent ? 0x800000 : 0);
      finite &= exponent != 0xff;
      int place = 2 * ((exponent ? exponent : 1) - 150) - ZL_EXACT_LOWEST;
      uint64_t square = (uint64_t)digits * digits;
      limbs[place / 32][threadIdx.x] += square << place % 32 & 0xffffffff;
      limbs[place / 32 + 1][threadIdx.x] += square >> (32 - place % 32);
    }
  }
  if (!finite) atomicAdd(&sum[ZL_EXACT_NOT_FINITE], 1ULL);
  __syncthreads();
  unsigned limb = threadIdx.x;
  if (limb >= SQUARE_LIMBS) return;
  unsigned long long low = 0, high = 0;
  for (unsigned thread = 0; thread < blockDim.x; thread++) {
    uint64_t word = limbs[limb][thread ^ limb]; // each limb from a bank of its own
    low += word & 0xffffffff;
    high += word >> 32;
  }
  atomicAdd(&sum[limb], low);
  atomicAdd(&sum[limb + 1], high);
}

__global__ void __launch_bounds__(BLOCK) carry_limbs(int64_t *sum) {
  if (threadIdx.x == 0) zl_exact_carry(sum);
}

// State that the rule lacks is null.
struct update {
  float *weight, *mean, *variance;
  const float *gradient;
  int64_t count;
  bool fresh;
  zl_update_factors factors;
};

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
  launch_threads(context, add_parts, divide_up(count, QUAD), floats_of(work, 0), floats_of(work, 1),
                 count, work.views[1].shape.size[0], settings.accumulate, settings.value != 1,
                 (float)settings.value);
}

void run_sum_squares(const zl_cuda_context &context, const zl_launch &work) {
  int64_t count = count_of(work.views[1]);
  // Threads take many values each, to repay the merging of their limbs.
  int64_t threads =
      zl_max(zl_min(divide_up(count, 64), 1 << 18), divide_up(count, SQUARES_PER_THREAD));
  launch_threads(context, add_squares, threads, (unsigned long long *)work.views[0].data,
                 (const uint32_t *)work.views[1].data, count);
  launch_threads(context, carry_limbs, 1, (int64_t *)work.views[0].data);
}

void run_adamw(const zl_cuda_context &context, const zl_launch &work) {
  const zl_update_rule &rule = work.settings.update;
  update job = {floats_of(work, 0),     floats_of(work, 1),      floats_of(work, 2),
                floats_of(work, 3),     count_of(work.views[0]), rule.fresh,
                zl_adamw_factors(&rule)};
  launch_threads(context, step_weights<true>, divide_up(job.count, QUAD), job);
}

void run_sgd(const zl_cuda_context &context, const zl_launch &work) {
  const zl_update_rule &rule = work.settings.update;
  update job = {floats_of(work, 0),   floats_of(work, 1),      nullptr,
                floats_of(work, 2),   count_of(work.views[0]), rule.fresh,
                zl_sgd_factors(&rule)};
  if (!job.mean) job.factors.nesterov = false;
  launch_threads(context, step_weights<false>, divide_up(job.count, QUAD), job);
}

} // namespace zl
