// A sum of exponentials that grows piece by piece, for softmax, the loss and attention.
#pragma once

#include "packs.h"

namespace zl {

// The sum of exp(x - maximum). The maximum passes over NaN, which shows in the sum instead.
struct exponentials {
  float maximum, sum;

  // What to subtract from an exponent. Later values may be finite though none has been yet.
  __device__ float shift() const {
    return maximum == -INFINITY ? 0 : maximum;
  }

  // Takes `value` into the maximum, and returns what that multiplies the earlier terms by.
  __device__ float raise(float value) {
    float earlier = maximum;
    maximum = fmaxf(maximum, value);
    float correction = expf(earlier - shift());
    sum *= correction;
    return correction;
  }
};

} // namespace zl
