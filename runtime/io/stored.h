// A tensor's elements in a file, moved a piece at a time so that temporaries stay small.
#pragma once

#include <time.h>

#include "io/file.h"
#include "tensor/tensor.h"

// An open file outlives its name, but it can still be written over.
typedef struct zl_watched_file {
  zl_file *file;
  int64_t size;
  struct timespec modified;
} zl_watched_file;

// Retains the file.
zl_watched_file zl_watch_file(zl_scope *scope, zl_file *file);
void zl_require_unchanged(zl_scope *scope, const zl_watched_file *watched);

typedef struct zl_stored {
  zl_file *file;
  int64_t offset; // in bytes
  zl_dtype dtype;
  zl_shape shape;  // of the tensor in memory
  bool transposed; // the file holds the transpose of a matrix
} zl_stored;

// Reads its elements from `first` on into a vector.
void zl_stored_read(zl_scope *scope, const zl_stored *stored, zl_tensor *vector, int64_t first);

// A tensor of `dtype`. In meta mode nothing is read yet, and the tensor keeps the file open.
// Reading fails if the file has been written since.
zl_tensor *zl_stored_load(zl_scope *scope, const zl_stored *stored, zl_dtype dtype);

// Writes some whole rows of the tensor, from `first_row` on.
void zl_stored_write(zl_scope *scope, const zl_stored *stored, zl_tensor *rows, int64_t first_row);
