#pragma once

#include "tensor/tensor.h"

// Runs the tape behind `root` from its newest node to its oldest, adding to every leaf's gradient.
// `gradient` may be NULL if the root has one element. Unless `retain`, saved tensors are freed.
void zl_backward_pass(zl_scope *scope, zl_tensor *root, zl_tensor *gradient, bool retain);
