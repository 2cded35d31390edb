// Dropout's masks, which are the CPU's.
#pragma once

#include "packs.h"

#include "backend/random.h"

namespace zl {

struct dropout_mask {
  zl_draw draw;
  float rate, kept;
};

inline dropout_mask mask_of(const zl_settings &settings) {
  return {settings.draw, (float)settings.dropout, (float)(1 / (1 - settings.dropout))};
}

// What dropout multiplies the elements from `first` on by.
DEVICE floats dropout_factors(dropout_mask mask, int64_t first) {
  uint32_t words[PACK + 4] = {};
  int skipped = (int)(first & 3);
#pragma unroll
  for (int i = 0; i < PACK + 4; i += 4) {
    if (i == PACK && skipped == 0) break;
    philox4x32_ctr_t drawn = zl_random_words(mask.draw, (uint64_t)(first + i) / 4);
#pragma unroll
    for (int word = 0; word < 4; word++) words[i + word] = drawn.v[word];
  }
  // Registers cannot be indexed by a variable, so the words move down by two and by one.
#pragma unroll
  for (int i = 0; i <= PACK; i++) words[i] = skipped & 2 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < PACK; i++) words[i] = skipped & 1 ? words[i + 1] : words[i];
  return each([&](int i) { return zl_random_dropout(words[i], mask.rate, mask.kept); });
}

} // namespace zl
