// A CPU's product first packs its weight into panels, and decodes it if it is quantized. The first
// micro-batch of a wave does that once for the others, as far as there is room.
#pragma once

#include "tensor/tensor.h"

// The panels of `b`, for a product into `out` with `a`, which are all [1, rows, columns]. If it
// returns them, that has counted as the product's use of `b`. Otherwise it returns NULL.
zl_tensor *zl_panels_for(zl_scope *scope, const zl_tensor *out, const zl_tensor *a, zl_tensor *b);

// Each micro-batch of a wave calls this before it runs a stretch. A turn that is both the first and
// the last ends the wave.
void zl_runtime_take_turn(zl_runtime *runtime, bool is_first, bool is_last);
