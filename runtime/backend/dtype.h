// Element types, in the order in which arithmetic promotes them.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

typedef enum zl_dtype {
  ZL_BOOL, // one byte, 0 or 1
  ZL_INT64,
  ZL_FLOAT16,
  ZL_BFLOAT16,
  ZL_FLOAT32,
  ZL_DTYPE_COUNT,
  // Only a frozen matrix's storage has one of these, and the views of it that kernels decode.
  ZL_NF4,
  ZL_INT8,
  ZL_ENCODINGS_END,
} zl_dtype;

static inline int64_t zl_dtype_size(zl_dtype dtype) {
  return dtype == ZL_FLOAT32 ? 4 : dtype == ZL_INT64 ? 8 : dtype == ZL_BOOL ? 1 : 2;
}

static inline bool zl_dtype_is_floating(zl_dtype dtype) {
  return dtype >= ZL_FLOAT16;
}

static inline bool zl_dtype_is_half(zl_dtype dtype) {
  return dtype == ZL_FLOAT16 || dtype == ZL_BFLOAT16;
}

static inline bool zl_dtype_is_encoding(zl_dtype dtype) {
  return dtype > ZL_DTYPE_COUNT;
}

const char *zl_dtype_name(zl_dtype dtype);
zl_status zl_dtype_parse(const char *name, zl_dtype *dtype);
