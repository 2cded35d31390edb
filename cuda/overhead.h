// The bytes of the device that CUDA holds for this process, besides those that we allocate: the
// context, kernels' code, page tables and NCCL's buffers.
#pragma once

#include "nvml.h"

// One that is all zeros stays so.
typedef struct zl_overhead {
  zl_cuda_device *device;
  zl_nvml *nvml; // without it the first measure is an estimate, and there is no other
  int64_t first;
  int64_t bound;     // what a budget sets aside: more than any measure so far
  int64_t unclaimed; // the card's bytes in use, less those that we allocated, when last measured
  double measured_at;
} zl_overhead;

// `allocated` is what we hold from cudaMalloc.

// Takes the first measure. `device` and `nvml`, which may be NULL, are borrowed.
zl_status zl_overhead_start(zl_overhead *overhead, zl_cuda_device *device, zl_nvml *nvml,
                            int64_t allocated);
// Measures again if the last measure is old, or the device `may_have_grown`. It does not wait for
// the device, and a failure stays with that.
void zl_overhead_refresh(zl_overhead *overhead, int64_t allocated);
