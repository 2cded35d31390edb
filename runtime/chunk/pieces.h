// What an optimizer whose rule is written in Lua works on: float32 copies of parameters' master
// weights and gradients, which it then writes back.
//
// A parameter's *keepers* are the ranks that its optimizer state is divided between, and a keeper's
// *piece* of a slab is what lies in its share of the chunk. A parameter that is not sharded is one
// piece. Under a spec, all this is about the rank's tile. Every call is collective.
#pragma once

#include "tensor/function.h"

typedef enum zl_lent { ZL_LENT_WEIGHTS, ZL_LENT_GRADIENT } zl_lent;

// Refuses a tensor that has no such pieces. The rest take only one that has passed.
bool zl_require_pieces(zl_scope *scope, const zl_tensor *parameter);

// One alone if every rank keeps all the state.
zl_ranks zl_keepers_of(const zl_tensor *parameter);
int64_t zl_piece_count(const zl_tensor *parameter);
// Counted in the parameter's elements.
zl_range zl_piece_of(const zl_tensor *parameter, int64_t slab, int keeper);

zl_tensor *zl_piece_read(zl_scope *scope, zl_tensor *parameter, int64_t slab, zl_lent lent);
void zl_piece_write(zl_scope *scope, zl_tensor *parameter, int64_t slab, zl_tensor *weights);

// A round has a parameter, or NULL, for each keeper. These give a keeper the whole of its
// parameter, as a vector, and take its new weights back.
zl_tensor *zl_round_read(zl_scope *scope, zl_tensor_list round, zl_lent lent);
void zl_round_write(zl_scope *scope, zl_tensor_list round, zl_tensor *weights);
