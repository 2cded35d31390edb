// Master weights. When ops compute in a half precision, the optimizer updates a float32 copy of
// each rank's share, and the weights are rounded from that.
#pragma once

#include "chunk/chunk.h"

// Makes the master from the weights, unless it exists or they are float32 already.
void zl_master_ensure(zl_scope *scope, zl_chunk *chunk);

// After a write to a member's weights: takes over the elements that the write changed.
void zl_master_follow(zl_scope *scope, const zl_member *member);

// A parameter's `keep_exact`.
void zl_master_assign(zl_source *source, zl_scope *scope, zl_tensor *values);

// The master is about to change.
void zl_master_invalidate(zl_chunk *chunk);

// A read-only float32 tensor of the parameter's master. Using it is collective.
zl_tensor *zl_master_of(zl_scope *scope, zl_parameter *parameter);

// Views what lies in this rank's share of a member, up to date, in one of its chunk's arrays. NULL
// stands for the master, or for the weights if there is none.
zl_tensor *zl_own_piece(zl_scope *scope, const zl_member *member, const zl_tensor *array);
