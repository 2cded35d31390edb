// SwiGLU: silu(gate) * up.
#pragma once

#include "cpu/kernels/pointwise.h"
#include "cpu/kernels/spread.h"

// Of `count` elements from `first` on.
static void compute_swiglu(const zl_view *views, int64_t first, int64_t count) {
  const reals out = reals_at(&views[0], first), gates = reals_at(&views[1], first);
  const reals ups = reals_at(&views[2], first);
  for (int64_t i = 0; i < count; i += LANES) {
    const floats gate = read_reals(gates, i, count - i);
    write_reals(out, i, gate * sigmoid(gate) * read_reals(ups, i, count - i), count - i);
  }
}

static void compute_swiglu_backward(const zl_view *views, int64_t first, int64_t count) {
  const reals dgate = reals_at(&views[0], first), dup = reals_at(&views[1], first);
  const reals dout = reals_at(&views[2], first), gates = reals_at(&views[3], first);
  const reals ups = reals_at(&views[4], first);
  for (int64_t i = 0; i < count; i += LANES) {
    const int64_t left = count - i;
    const floats gate = read_reals(gates, i, left), open = sigmoid(gate);
    const floats passed = read_reals(dout, i, left) * open, up = read_reals(ups, i, left);
    write_reals(dgate, i, passed * up * multiply_add(gate, 1 - open, splat(1)), left);
    write_reals(dup, i, passed * gate, left);
  }
}

static void swiglu_runs(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  (launch->kernel == ZL_KERNEL_SWIGLU ? compute_swiglu : compute_swiglu_backward)(
      launch->views, first * RUN, least(end * RUN, count_of(launch->views)) - first * RUN);
}

static inline void run_swiglu(const zl_launch *launch, zl_team *team) {
  spread(swiglu_runs, launch, divide_up(count_of(&launch->views[0]), RUN), (int64_t)5 * RUN, team);
}
