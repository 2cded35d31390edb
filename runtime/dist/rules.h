#pragma once

#include "tensor/op.h"

// Runs an op that has a tiled input by its rule, or refuses it if it has none.
zl_tensor *zl_apply_to_tiles(zl_scope *scope, const zl_op *op, zl_attributes attributes,
                             zl_tensor *const *inputs, int count);
