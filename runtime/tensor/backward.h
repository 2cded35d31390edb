#pragma once

#include "tensor/tensor.h"

// Where a backward pass starts, and the context in which it calls the user's code.
typedef struct zl_root {
  zl_tensor *tensor;
  zl_tensor *gradient; // may be NULL if the tensor has one element
  zl_context *context;
} zl_root;

// Runs the tape behind each root from its newest node to its oldest, adding to every leaf's
// gradient. The passes take turns where their forward passes did, and a leaf gets their gradients
// in the order of the roots. Unless `retain`, saved tensors are freed.
void zl_backward_passes(zl_scope *scope, const zl_root *roots, int count, bool retain);
