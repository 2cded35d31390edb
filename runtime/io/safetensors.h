// The safetensors format: a length, a JSON header, then the tensors' bytes end to end.
#pragma once

#include "io/stored.h"

typedef struct zl_safetensors_entry {
  char *name;
  const char *type; // the format's name for the dtype
  zl_dtype dtype;   // ZL_DTYPE_COUNT if we have no such type
  zl_shape shape;
  int64_t offset, bytes; // in the file
} zl_safetensors_entry;

typedef struct zl_safetensors {
  zl_file *file;
  int64_t count;
  zl_safetensors_entry *entries; // in the order of their bytes
} zl_safetensors;

// Reads and checks the header. Failures name the file.
zl_status zl_safetensors_open(const char *path, zl_safetensors **result);
// NULL is harmless. Tensors that were loaded from it stay good.
void zl_safetensors_close(zl_safetensors *archive);

// As zl_stored_load. ZL_DTYPE_COUNT keeps the stored dtype.
zl_tensor *zl_safetensors_load(zl_scope *scope, const zl_safetensors *archive, int64_t index,
                               bool transposed, zl_dtype dtype);

// Whether two entries have the same dtype, shape and bytes.
zl_status zl_safetensors_compare(const zl_safetensors *archive, int64_t a, int64_t b, bool *equal);

typedef struct zl_named_tensor {
  const char *name;
  zl_tensor *tensor;
  bool transposed;
} zl_named_tensor;

// Collective if a tensor is sharded: ranks that do not write pass no path. A failure to write is
// returned, apart from the scope's, and only once this rank has kept step to the end.
zl_status zl_safetensors_save(zl_scope *scope, const char *path, const zl_named_tensor *tensors,
                              int64_t count);
