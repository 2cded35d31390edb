#include "cpu/kernels.h"

#include <string.h>

// Each is kernels/table.c or pair_table.c, compiled for that instruction set.
extern const zl_cpu_kernels zl_cpu_kernels_amx, zl_cpu_kernels_avx512_bf16, zl_cpu_kernels_avx512,
    zl_cpu_kernels_avx2, zl_cpu_kernels_portable;

#ifdef __x86_64__
int arch_prctl(int code, unsigned long argument); // glibc has it, but in no header

static bool has_avx2(void) {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void) {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}

#ifdef ZL_MODEL_BFLOAT16 // see spec/support/bfloat16/intrinsics.h
#define has_avx512_bf16 has_avx2
#define has_amx has_avx2
#define BESIDE_PAIRS zl_cpu_kernels_avx2
#else
#define BESIDE_PAIRS zl_cpu_kernels_avx512

static bool has_avx512_bf16(void) {
  return has_avx512() && __builtin_cpu_supports("avx512bf16");
}

// Linux lets a process use the tiles only once it has asked, and refuses if there are none.
static bool has_amx(void) {
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return has_avx512_bf16() && arch_prctl(REQUEST_PERMISSION, TILE_DATA) == 0;
}
#endif
#endif

static bool always(void) {
  return true;
}

// The best come first.
static const zl_instruction_set sets[] = {
#ifdef __x86_64__
    {"amx", has_amx, &BESIDE_PAIRS, &zl_cpu_kernels_amx},
    {"avx512-bf16", has_avx512_bf16, &BESIDE_PAIRS, &zl_cpu_kernels_avx512_bf16},
    {"avx512", has_avx512, &zl_cpu_kernels_avx512, NULL},
    {"avx2", has_avx2, &zl_cpu_kernels_avx2, NULL},
#endif
    {"portable", always, &zl_cpu_kernels_portable, NULL},
};

zl_status zl_instruction_set_find(const char *name, const zl_instruction_set **found) {
  for (int i = 0; i < ZL_COUNT(sets); i++) {
    if ((name && strcmp(name, sets[i].name) != 0) || !sets[i].is_present()) continue;
    *found = &sets[i];
    return ZL_OK;
  }
  zl_set_message("this processor has no instruction set '%s'; it has", name);
  for (int i = 0; i < ZL_COUNT(sets) - 1; i++) {
    if (sets[i].is_present()) zl_set_message("%s %s,", zl_message(), sets[i].name);
  }
  return zl_fail(ZL_INVALID, "%s portable", zl_message());
}

zl_cpu_kernel *zl_cpu_kernel_for(const zl_instruction_set *set, const zl_launch *launch) {
  const zl_kernel kernel = launch->kernel;
  const bool is_paired = set->paired && set->paired->run[kernel] &&
                         launch->views[zl_kernels[kernel].leading_view].dtype == ZL_BFLOAT16;
  return (is_paired ? set->paired : set->kernels)->run[kernel];
}
