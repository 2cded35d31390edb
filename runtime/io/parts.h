// Reading tensors from a checkpoint's parts: one file for each rank that saved it, with that
// rank's pieces of all the stripes, end to end. docs/checkpoints.md describes the format.
#pragma once

#include "tensor/tensor.h"

// Some of a tensor's elements, which lay `offset` into a vector that was cut into equal shares.
typedef struct zl_stripe {
  zl_range elements;
  int64_t offset, share;
  zl_ranks keepers; // of the shares, in the order of zl_share_of_rank
  int replicas;
  zl_dtype dtype;
} zl_stripe;

typedef struct zl_parts zl_parts;

// Copies both lists. There is a path for each rank.
zl_parts *zl_parts_open(zl_scope *scope, const char *const *paths, int ranks,
                        const zl_stripe *stripes, int64_t count);
// Tensors that were loaded from them stay good.
void zl_parts_release(zl_parts *parts);

// A meta tensor of those stripes' elements, which are in order.
zl_tensor *zl_parts_load(zl_scope *scope, zl_parts *parts, zl_range stripes, zl_dtype dtype,
                         zl_shape shape);
