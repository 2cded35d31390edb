// Specs: checking them, and which part of a tensor each rank has.
#pragma once

#include "tensor/tensor.h"

zl_text zl_spec_text(const zl_spec *spec);

// Checks what does not depend on a tensor.
zl_status zl_spec_check(const zl_spec *spec);

// The spec as it is on a tensor of that shape, with its dims resolved.
zl_spec zl_spec_fit(zl_scope *scope, zl_spec spec, const zl_shape *whole);

// The following take a spec that has been fitted.
zl_shape zl_tile_shape(const zl_spec *spec, int rank);
zl_shape zl_own_tile_shape(const zl_spec *spec);
// Where a rank's part of the spec's `index`-th dim starts, within a section.
int64_t zl_tile_start(const zl_spec *spec, int index, int rank);

// Some rows of a tensor.
typedef struct zl_window {
  zl_tensor *rows;
  int64_t first_row;
} zl_window;

// Copies what a window on the whole and a window on a rank's tile have in common.
void zl_tile_copy(zl_scope *scope, const zl_spec *spec, int rank, zl_window whole, zl_window tile,
                  bool into_tile);
