// The CPU's kernels, built once for each instruction set.
#pragma once

#include "backend/kernel.h"
#include "base/status.h"
#include "base/team.h"

typedef void zl_cpu_kernel(const zl_launch *launch, zl_team *team);

typedef struct zl_cpu_kernels {
  zl_cpu_kernel *run[ZL_KERNEL_COUNT];
} zl_cpu_kernels;

typedef struct zl_instruction_set {
  const char *name;
  bool (*is_present)(void);
  const zl_cpu_kernels *kernels;
  const zl_cpu_kernels *paired; // those that multiply in bfloat16, or NULL
} zl_instruction_set;

// The set of that name, or with NULL the best. Fails unless this processor has it.
zl_status zl_instruction_set_find(const char *name, const zl_instruction_set **found);

zl_cpu_kernel *zl_cpu_kernel_for(const zl_instruction_set *set, const zl_launch *launch);
