// A matrix that bitsandbytes saved in NF4. Its codes are taken as they are, and never requantized.
#pragma once

#include "io/safetensors.h"

typedef struct zl_stored_part {
  const zl_safetensors *archive; // NULL if it is absent
  int64_t index;
} zl_stored_part;

typedef enum zl_nf4_part {
  ZL_NF4_CODES,
  ZL_NF4_LEVEL_MAP,
  ZL_NF4_ABSMAX, // float32; or with the two below, a byte that stands for one
  ZL_NF4_NESTED_MAP,
  ZL_NF4_NESTED_ABSMAX,
  ZL_NF4_PART_COUNT,
} zl_nf4_part;

typedef struct zl_stored_nf4 {
  zl_stored_part parts[ZL_NF4_PART_COUNT];
  zl_shape shape;
  int64_t block, nested_block; // the elements that share an absmax, and the absmaxes that share one
  float nested_offset;
} zl_stored_nf4;

// An encoded meta tensor, which keeps the files open. Refuses parts whose sizes do not fit.
zl_tensor *zl_stored_nf4_load(zl_scope *scope, const zl_stored_nf4 *stored);
