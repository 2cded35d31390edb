// An exact sum of squares of float32 values. Sums merge by adding their words, so neither the
// order of the values nor how they were split over shards and threads can show in the result.
#pragma once

#include <math.h>
#include <stdint.h>

enum {
  ZL_EXACT_LIMBS = 20,                  // word i counts units of 2^(32 i + ZL_EXACT_LOWEST)
  ZL_EXACT_LOWEST = -320,               // below the last bit of the least square, 2^-298
  ZL_EXACT_NOT_FINITE = ZL_EXACT_LIMBS, // this word is positive if any value was not finite
  ZL_EXACT_WORDS,
};

// Leaves each limb but the last in [0, 2^32). A device's kernel leaves that to the host's merge.
static inline void zl_exact_carry(int64_t *sum) {
  for (int limb = 0; limb + 1 < ZL_EXACT_LIMBS; limb++) {
    sum[limb + 1] += sum[limb] >> 32;
    sum[limb] &= 0xffffffff;
  }
}

static inline void zl_exact_merge(int64_t *sum, const int64_t *other) {
  for (int word = 0; word < ZL_EXACT_WORDS; word++) sum[word] += other[word];
  zl_exact_carry(sum);
}

static inline double zl_exact_value(const int64_t *sum) {
  double value = 0;
  for (int limb = 0; limb < ZL_EXACT_LIMBS; limb++) {
    value += ldexp((double)sum[limb], 32 * limb + ZL_EXACT_LOWEST);
  }
  return sum[ZL_EXACT_NOT_FINITE] ? INFINITY : value;
}
