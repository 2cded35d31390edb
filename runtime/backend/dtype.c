#include "backend/dtype.h"

#include <string.h>

static const char *const names[ZL_ENCODINGS_END] = {
    [ZL_BOOL] = "bool",         [ZL_INT64] = "int64",     [ZL_FLOAT16] = "float16",
    [ZL_BFLOAT16] = "bfloat16", [ZL_FLOAT32] = "float32", [ZL_NF4] = "nf4",
    [ZL_INT8] = "int8",
};

const char *zl_dtype_name(zl_dtype dtype) {
  return names[dtype];
}

zl_status zl_dtype_parse(const char *name, zl_dtype *dtype) {
  for (zl_dtype known = 0; known < ZL_DTYPE_COUNT; known++) {
    *dtype = known;
    if (!strcmp(name, names[known])) return ZL_OK;
  }
  return zl_fail(ZL_INVALID, "unknown dtype '%s'; use float32, bfloat16, float16, int64 or bool",
                 name);
}
