// Rotary position embedding.
#pragma once

#include "cpu/kernels/reals.h"
#include "cpu/kernels/spread.h"

INLINE void turn_row(reals out, reals x, const float *cosines, const float *sines, int64_t half,
                     float direction) {
  for (int64_t i = 0; i < half; i += LANES) {
    int64_t left = half - i;
    floats cosine = load_left(cosines + i, left), sine = load_left(sines + i, left) * direction;
    floats low = read_reals(x, i, left), high = read_reals(x, half + i, left);
    write_reals(out, i, multiply_add(low, cosine, -high * sine), left);
    write_reals(out, half + i, multiply_add(high, cosine, low * sine), left);
  }
}

// An item is all the heads at one position, which share their angles and, as a rule, lie together.
static void turn_positions(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  const zl_view *out = &launch->views[0], *x = &launch->views[1];
  int64_t heads = x->shape.size[1], positions = x->shape.size[2], half = x->shape.size[3] / 2;
  for (int64_t item = first; item < end; item++) {
    int64_t batch = item / positions, position = item % positions;
    const reals to = reals_at(out, batch * out->stride[0] + position * out->stride[2]);
    const reals from = reals_at(x, batch * x->stride[0] + position * x->stride[2]);
    int64_t angles = (launch->views[2].shape.rank == 3 ? item : position) * half;
    for (int64_t head = 0; head < heads; head++) {
      turn_row(reals_from(to, head * out->stride[1]), reals_from(from, head * x->stride[1]),
               floats_at(&launch->views[2], angles), floats_at(&launch->views[3], angles), half,
               launch->settings.inverse ? -1 : 1);
    }
  }
}

static void run_rope(const zl_launch *launch, zl_team *team) {
  const int64_t *size = launch->views[0].shape.size;
  spread(turn_positions, launch, size[0] * size[2], size[1] * (size[3] + 16), team);
}
