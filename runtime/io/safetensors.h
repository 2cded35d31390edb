// The safetensors format: a length, a JSON header, then the tensors' bytes end to end.
#pragma once

#include "io/stored.h"
#include "memory/memory.h"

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

// Reads and checks the header, if the budget of `ram` has room for its entries. Failures name the
// file.
zl_status zl_safetensors_open(const char *path, zl_memory *ram, zl_safetensors **result);
// NULL is harmless. Tensors that were loaded from it stay good.
void zl_safetensors_close(zl_safetensors *archive);

// As zl_stored_load. ZL_DTYPE_COUNT keeps the stored dtype.
zl_tensor *zl_safetensors_load(zl_scope *scope, const zl_safetensors *archive, int64_t index,
                               bool transposed, zl_dtype dtype);

// Whether two entries have the same dtype, shape and bytes.
zl_status zl_safetensors_compare(const zl_safetensors *archive, int64_t a,
                                 const zl_safetensors *other, int64_t b, bool *equal);

// Makes a file with the header for these entries, of which it reads the names, dtypes and shapes.
zl_status zl_safetensors_create(const char *path, const zl_safetensors_entry *entries,
                                int64_t count, zl_safetensors **result);

// Writes whole rows, from `first_row` on, of an entry or of its transpose, in the entry's dtype.
void zl_safetensors_write(zl_scope *scope, const zl_safetensors *archive, int64_t index,
                          bool transposed, zl_tensor *rows, int64_t first_row);
