// Making a chunk group, and placing parameters in it. Placing communicates nothing: each rank
// keeps its share of the parameter's values, or runs its initializer for that share alone.
#pragma once

#include "chunk/chunk.h"

zl_status zl_chunk_group_create(zl_runtime *runtime, zl_pool *pool, zl_group *process_group,
                                int stage, zl_chunk_group **group);
void zl_chunk_group_release(zl_chunk_group *group);

enum { ZL_ALL_SLABS = -1 };

typedef struct zl_placement {
  zl_tensor *parameter;
  int64_t slab;
} zl_placement;

// A new chunk with these parameters, of `bytes` or, if that is negative, of a whole block. A
// refusal changes nothing.
zl_chunk *zl_chunk_allocate(zl_scope *scope, zl_chunk_group *group, const zl_placement *placements,
                            int count, int64_t bytes, bool fused);
void zl_chunk_append(zl_scope *scope, zl_chunk *chunk, zl_placement placement);
