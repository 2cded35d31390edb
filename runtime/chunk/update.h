// An optimizer's work on one array of weights, with everything about it already fixed, so that it
// can be done at any time before the weights are next used.
#pragma once

#include "tensor/tensor.h"

typedef struct zl_update_piece {
  int64_t first, count;
  zl_update_rule rule;
} zl_update_piece;

typedef struct zl_update {
  zl_kernel kernel;
  zl_tensor *weights, *gradient; // vectors of one length
  zl_tensor *state;              // that many elements for each moment, or NULL
  zl_tensor *rounded;            // if set, `weights` is a master, and this gets its values
  ZL_ARRAY(zl_update_piece) pieces;
  int64_t done; // pieces, in case a failure comes between them
} zl_update;

zl_update *zl_update_create(zl_scope *scope, zl_kernel kernel, zl_tensor *weights,
                            zl_tensor *gradient, zl_tensor *state);
// NULL is harmless.
void zl_update_release(zl_update *update);

// Starts bringing an update that is left owing to where it will be done. NULL is harmless.
void zl_update_prepare(zl_scope *scope, const zl_update *update);

// Does the update, if there is one, and clears it.
void zl_update_settle(zl_scope *scope, zl_update **owed);
