#pragma once

#include "tensor/tensor.h"

typedef struct zl_tensor_list {
  zl_tensor **items; // any may be NULL
  int count;
} zl_tensor_list;

// Records an op that the user has already run, and replaces each of `outputs` with a view that is
// on the tape. Takes over `backward`, which gets the outputs' gradients followed by the saved
// tensors, and returns a gradient or NULL for each input.
void zl_record_function(zl_scope *scope, const char *name, zl_callback *backward,
                        zl_tensor_list inputs, zl_tensor_list saved, zl_tensor_list outputs);
