#include "cpu/kernels.h"

#include <string.h>

// Each is kernels/table.c, compiled for that instruction set.
extern const zl_cpu_kernels zl_cpu_kernels_avx512, zl_cpu_kernels_avx2, zl_cpu_kernels_portable;

static bool is_wanted(const zl_cpu_kernels *kernels, const char *instruction_set) {
  return !instruction_set || strcmp(instruction_set, kernels->instruction_set) == 0;
}

const zl_cpu_kernels *zl_cpu_kernels_find(const char *instruction_set) {
#ifdef __x86_64__
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (avx512 && is_wanted(&zl_cpu_kernels_avx512, instruction_set)) return &zl_cpu_kernels_avx512;
  if (avx2 && is_wanted(&zl_cpu_kernels_avx2, instruction_set)) return &zl_cpu_kernels_avx2;
#endif
  return is_wanted(&zl_cpu_kernels_portable, instruction_set) ? &zl_cpu_kernels_portable : NULL;
}
