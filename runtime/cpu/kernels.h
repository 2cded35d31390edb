// The CPU's kernels, built once for each instruction set.
#pragma once

#include "backend/kernel.h"
#include "base/team.h"

typedef void zl_cpu_kernel(const zl_launch *launch, zl_team *team);

typedef struct zl_cpu_kernels {
  const char *instruction_set; // "avx512", "avx2" or "portable"
  zl_cpu_kernel *run[ZL_KERNEL_COUNT];
} zl_cpu_kernels;

// The kernels for an instruction set, or with NULL the best that this processor runs. Returns
// NULL for a set that is unknown or that the processor lacks.
const zl_cpu_kernels *zl_cpu_kernels_find(const char *instruction_set);
