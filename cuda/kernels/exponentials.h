// Exponentials, and a sum of them that grows piece by piece, for softmax, the loss and attention.
#pragma once

#include "packs.h"
#include "ptx.h"

namespace zl {

DEVICE float exponential(float x, bool rough) {
  return rough ? ptx::fast_exp2(x * 1.44269504F) : expf(x);
}

// The sum of exp(x - maximum). The maximum passes over NaN, which shows in the sum instead.
struct exponentials {
  float maximum, sum;

  // What to subtract from an exponent. Later values may be finite though none has been yet.
  __device__ float shift() const {
    return maximum == -INFINITY ? 0 : maximum;
  }

  // Takes `value` into the maximum, and returns what that multiplies the earlier terms by.
  __device__ float raise(float value, bool rough = false) {
    float earlier = maximum;
    maximum = fmaxf(maximum, value);
    float correction = exponential(earlier - shift(), rough);
    sum *= correction;
    return correction;
  }
};

} // namespace zl
