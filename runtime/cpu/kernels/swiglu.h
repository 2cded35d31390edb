// SwiGLU: silu(gate) * up.
#pragma once

#include "cpu/kernels/pointwise.h"
#include "cpu/kernels/spread.h"

static void swiglu_runs(const void *job, int64_t first, int64_t end) {
  const zl_view *views = ((const zl_launch *)job)->views;
  float *out = views[0].data;
  const float *gates = views[1].data, *ups = views[2].data;
  int64_t stop = least(end * RUN, count_of(&views[0]));
  for (int64_t i = first * RUN; i < stop; i += LANES) {
    floats gate = load_left(gates + i, stop - i);
    store_left(out + i, gate * sigmoid(gate) * load_left(ups + i, stop - i), stop - i);
  }
}

static void swiglu_backward_runs(const void *job, int64_t first, int64_t end) {
  const zl_view *views = ((const zl_launch *)job)->views;
  float *dgate = views[0].data, *dup = views[1].data;
  const float *dout = views[2].data, *gates = views[3].data, *ups = views[4].data;
  int64_t stop = least(end * RUN, count_of(&views[0]));
  for (int64_t i = first * RUN; i < stop; i += LANES) {
    int64_t left = stop - i;
    floats gate = load_left(gates + i, left), open = sigmoid(gate);
    floats passed = load_left(dout + i, left) * open, up = load_left(ups + i, left);
    store_left(dgate + i, passed * up * multiply_add(gate, 1 - open, splat(1)), left);
    store_left(dup + i, passed * gate, left);
  }
}

static void run_swiglu(const zl_launch *launch, zl_team *team) {
  spread(swiglu_runs, launch, divide_up(count_of(&launch->views[0]), RUN), 4 * RUN, team);
}

static void run_swiglu_backward(const zl_launch *launch, zl_team *team) {
  spread(swiglu_backward_runs, launch, divide_up(count_of(&launch->views[0]), RUN), 6 * RUN, team);
}
