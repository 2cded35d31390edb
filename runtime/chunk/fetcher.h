// The fetcher decides which chunks are gathered: around each op, on a module's hint, ahead of time
// from the trace, or as a user says by hand.
#pragma once

#include "chunk/chunk.h"

// Takes over the scheduler. From then on the group moves states and reduces by itself.
void zl_fetcher_attach(zl_scope *scope, zl_chunk_group *group, zl_scheduler *scheduler);

// A parameter's source, for the dispatcher.
zl_place zl_fetcher_acquire(zl_source *source, zl_scope *scope, int64_t slab, zl_access access);
void zl_fetcher_release(zl_source *source, zl_scope *scope, int64_t slab, zl_access access);

// Gathers a parameter if there is room, and keeps it unless an op needs the block. One of several
// slabs is left to the ops, which need only a slab at a time.
void zl_fetcher_hint(zl_scope *scope, zl_parameter *parameter, bool wanted);
void zl_fetcher_clear_hints(zl_scope *scope, zl_chunk_group *group);

// While a parameter is withheld, its chunks are gathered and loaded only for a use.
void zl_fetcher_withhold(const zl_parameter *parameter, bool withheld);

// Gathers a parameter and keeps it whatever happens, or lets it go.
void zl_fetcher_keep(zl_scope *scope, zl_parameter *parameter, bool kept);

// Drops the gathered copy, because the weights are about to change.
void zl_fetcher_invalidate(zl_scope *scope, zl_chunk *chunk);
// Likewise, when each rank changes only the weights that it keeps optimizer state for.
void zl_fetcher_note_update(zl_scope *scope, zl_chunk *chunk);
// Drops it unless it is in use. Returns whether the chunk is left without one.
bool zl_fetcher_let_go(zl_scope *scope, zl_chunk *chunk);

// Sets where a slab rests. It may be called after a failure.
void zl_fetcher_rest(zl_scope *scope, zl_member *member, zl_state state);

// By hand.
void zl_fetcher_access(zl_scope *scope, zl_chunk *chunk);
void zl_fetcher_transition(zl_scope *scope, zl_parameter *parameter, zl_state to);
// Refuses a chunk with a parameter in compute.
void zl_fetcher_require_idle(zl_scope *scope, const zl_chunk *chunk, const char *verb);
