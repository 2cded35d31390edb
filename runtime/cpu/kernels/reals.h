// Contiguous float32 or bfloat16 elements, which a kernel reads and writes as floats.
#pragma once

#include "backend/view.h"
#include "cpu/kernels/convert.h"

typedef struct reals {
  char *bytes; // NULL if they are absent
  bool are_halves;
} reals;

INLINE reals reals_from(reals all, int64_t offset) {
  if (all.bytes) all.bytes += offset * (all.are_halves ? 2 : 4);
  return all;
}

INLINE reals reals_at(const zl_view *view, int64_t offset) {
  return reals_from((reals){view->data, view->dtype == ZL_BFLOAT16}, offset);
}

INLINE reals float_reals(const float *values) {
  return (reals){(char *)values, false};
}

// The vector from element `i` on. As for load_left, `left` elements remain there.
INLINE floats read_reals(reals from, int64_t i, int64_t left) {
  if (from.are_halves) return load_widened(from.bytes + 2 * i, ZL_BFLOAT16, left);
  return load_left((const float *)from.bytes + i, left);
}

INLINE floats read_or(reals from, int64_t i, int64_t left, float absent) {
  return from.bytes ? read_reals(from, i, left) : splat(absent);
}

INLINE void write_reals(reals to, int64_t i, floats values, int64_t left) {
  if (to.are_halves) {
    store_bfloat16(to.bytes + 2 * i, values, left);
  } else {
    store_left((float *)to.bytes + i, values, left);
  }
}
