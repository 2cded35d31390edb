// Random numbers per element. Only IEEE + - * / and sqrt touch them, so every back end that
// compiles this without fused multiply-adds draws the same bits. No branch stops vectorizing.
#pragma once

#include <Random123/philox.h>
#include <math.h>
#include <string.h>

#include "backend/kernel.h"
#include "backend/portable.h"

// The words of elements 4 * counter to 4 * counter + 3.
ZL_PORTABLE philox4x32_ctr_t zl_random_words(zl_draw draw, uint64_t counter) {
  philox4x32_ctr_t position = {{(uint32_t)counter, (uint32_t)(counter >> 32), (uint32_t)draw.stream,
                                (uint32_t)(draw.stream >> 32)}};
  philox4x32_key_t key = {{(uint32_t)draw.seed, (uint32_t)(draw.seed >> 32)}};
  return philox4x32_R(10, position, key);
}

// In [0, 1), from the top 24 bits.
ZL_PORTABLE float zl_random_uniform(uint32_t word) {
  return (float)(int32_t)(word >> 8) * 0x1p-24F;
}

// The logarithm of a positive normal number, as e log 2 + 2 atanh((m - 1) / (m + 1)).
ZL_PORTABLE float zl_random_log(float x) {
  const int32_t root_half = 0x3f3504f3; // m is in [sqrt(1/2), sqrt(2))
  int32_t bits;
  memcpy(&bits, &x, sizeof bits);
  int32_t exponent = (bits - root_half) >> 23;
  bits -= exponent * (1 << 23);
  float m;
  memcpy(&m, &bits, sizeof m);
  float s = (m - 1) / (m + 1);
  float s2 = s * s;
  float series = 2 + s2 * (2.0F / 3 + s2 * (2.0F / 5 + s2 * (2.0F / 7 + s2 * (2.0F / 9))));
  return (float)exponent * 0.69314718F + s * series;
}

typedef struct zl_normal_pair {
  float even, odd;
} zl_normal_pair;

// Box-Muller: the normal draws of elements 2 i and 2 i + 1, from those elements' words.
ZL_PORTABLE zl_normal_pair zl_random_normal(uint32_t even, uint32_t odd) {
  float radius = sqrtf(-2 * zl_random_log(((float)(int32_t)(even >> 1) + 0.5F) * 0x1p-31F));
  // The top bits give an angle within an eighth of a turn; the low two add quarter turns.
  float x = (zl_random_uniform(odd) - 0.5F) * 1.57079633F;
  float x2 = x * x;
  float sine =
      x + x * x2 * (-1.0F / 6 + x2 * (1.0F / 120 + x2 * (-1.0F / 5040 + x2 * (1.0F / 362880))));
  float cosine = 1 + x2 * (-0.5F + x2 * (1.0F / 24 + x2 * (-1.0F / 720 + x2 * (1.0F / 40320))));
  radius = odd & 2 ? -radius : radius;
  zl_normal_pair pair = {radius * (odd & 1 ? -sine : cosine), radius * (odd & 1 ? cosine : sine)};
  return pair;
}

// What dropout multiplies an element by, where `kept` is 1 / (1 - dropout).
ZL_PORTABLE float zl_random_dropout(uint32_t word, float dropout, float kept) {
  return zl_random_uniform(word) < dropout ? 0 : kept;
}
