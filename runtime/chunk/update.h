// An optimizer's work on one array of weights, with everything about it already fixed, so that it
// can be done at any time before the weights are next used.
#pragma once

#include "tensor/tensor.h"

typedef struct zl_update_piece {
  zl_range range; // within one page of each array
  zl_update_rule rule;
} zl_update_piece;

typedef struct zl_update {
  zl_kernel kernel;
  zl_tensor *weights, *gradient; // vectors of one length; no gradient stands for zeros
  zl_tensor *state;              // see zl_moment_of; or NULL
  zl_tensor *rounded;            // if set, `weights` is a master, and this gets its values
  bool overwrites;               // all that matters of the buffer of `rounded`
  bool streams;                  // its state through a device, rather than run on the CPU
  ZL_ARRAY(zl_update_piece) pieces;
  int64_t done; // pieces, in case a failure comes between them
} zl_update;

// A state is its moments end to end, as zl_paged lays them out.
zl_tensor *zl_moment_of(zl_scope *scope, const zl_tensor *state, int moment, int moments,
                        zl_range range);

zl_update *zl_update_create(zl_scope *scope, zl_kernel kernel, zl_tensor *weights,
                            zl_tensor *gradient, zl_tensor *state);
// Has it step that range too. Neighbours with one rule become one launch. NULL is harmless.
void zl_update_add(zl_scope *scope, zl_update *update, zl_range range, const zl_update_rule *rule);
// NULL is harmless.
void zl_update_release(zl_update *update);

// Gives an update to the CPU's threads if it is theirs and its state is in RAM. Any other is left
// owing, with no more moves than it needs. NULL is harmless.
void zl_update_start(zl_scope *scope, zl_update **owed);

// Does the update, if there is one, and clears it.
void zl_update_settle(zl_scope *scope, zl_update **owed);
