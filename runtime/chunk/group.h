// Making a chunk group, and placing parameters in it. Placing communicates nothing: each rank
// keeps its share of the parameter's values, or runs its initializer for that share alone.
#pragma once

#include "chunk/chunk.h"

typedef struct zl_group_options {
  zl_group *process_group;
  int replicas, stage;
  zl_dtype precision;
  bool ordered, streams_updates;
} zl_group_options;

zl_status zl_chunk_group_create(zl_runtime *runtime, zl_pool *pool, zl_group_options options,
                                zl_chunk_group **group);

enum { ZL_ALL_SLABS = -1 };

// The elements that a slab takes up if another follows it. cuBLAS chooses its order of summation by
// alignment, so on a device each starts at a multiple of 256 bytes, wherever it is packed.
int64_t zl_slab_footprint(const zl_runtime *runtime, int64_t elements);
// How many of a chunk's elements hold the slab.
int64_t zl_slab_length(const zl_tensor *parameter, int64_t slab);

typedef struct zl_placement {
  zl_tensor *parameter;
  int64_t slab;
} zl_placement;

// A new chunk with these parameters, of `bytes` or, if that is negative, of a whole block. A
// refusal changes nothing.
zl_chunk *zl_chunk_allocate(zl_scope *scope, zl_chunk_group *group, const zl_placement *placements,
                            int count, int64_t bytes, bool fused);
void zl_chunk_append(zl_scope *scope, zl_chunk *chunk, zl_placement placement);

// Gives a sharded parameter the values of a meta tensor, of which each rank makes only its share.
void zl_parameter_restore(zl_scope *scope, zl_tensor *tensor, zl_tensor *values);
