// Moving a tensor from one spec to another.
#pragma once

#include "dist/spec.h"

// Collective, and recorded on the tape.
zl_tensor *zl_redistribute(zl_scope *scope, zl_tensor *tensor, zl_spec spec);

// This rank's tile as an ordinary tensor, which shares its elements. Recorded.
zl_tensor *zl_tile_of(zl_scope *scope, zl_tensor *tensor);

// The two halves of tensor parallelism, both recorded. The first is the identity, and sums the
// ranks' gradients; the second sums the ranks' values, and passes the gradient on.
zl_tensor *zl_share_with(zl_scope *scope, zl_group *group, zl_tensor *tensor);
zl_tensor *zl_sum_over(zl_scope *scope, zl_group *group, zl_tensor *tensor);

// Marks a new result as this rank's tile under a fitted spec. NULL is harmless.
zl_tensor *zl_as_tile(zl_scope *scope, zl_tensor *tile, const zl_spec *spec);

// A copy of this rank's tile of a whole tensor, under a fitted spec. Not recorded.
zl_tensor *zl_cut_tile(zl_scope *scope, zl_tensor *whole, const zl_spec *spec);
