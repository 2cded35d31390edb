// A chunk's gradient. Each backward pass completes it in a fresh block. The reduce is an all-to-all
// of the blocks, which are then added to the share one at a time in order of rank: with micro-batch
// j on rank j mod P, that is the order of j, whatever P is. In a wave, a block waits for those of
// the passes before its own.
#pragma once

#include "chunk/chunk.h"

// A parameter's source, for the backward pass.
zl_tensor *zl_reduce_begin(zl_source *source, zl_scope *scope);
void zl_reduce_done(zl_source *source, zl_scope *scope, int64_t slab, bool written);
void zl_reduce_end(zl_source *source, zl_scope *scope);

// Starts reducing the chunk's blocks, up to the first that is not complete.
void zl_chunk_reduce(zl_scope *scope, zl_chunk *chunk);

// Collective. Finishes every reduce, and agrees on which parameters have a gradient. What follows
// needs it to have been called.
void zl_gradients_finish(zl_scope *scope, zl_chunk_group *group);

// Collective. Brings a gradient that is kept whole up to date.
void zl_chunk_refresh_gradient(zl_scope *scope, zl_chunk *chunk);

// The member's row of the chunk's `squares`.
zl_tensor *zl_member_squares(zl_scope *scope, const zl_member *member);

// Collective. A copy of the whole gradient, or NULL if there is none.
zl_tensor *zl_parameter_gradient(zl_scope *scope, zl_parameter *parameter);

// Zeroes or frees the gradients of the chunk's parameters that no longer have `has_gradient`.
void zl_chunk_clear_gradients(zl_scope *scope, zl_chunk *chunk);
bool zl_chunk_has_gradients(const zl_chunk *chunk);
