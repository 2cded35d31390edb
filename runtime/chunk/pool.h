// The pool: how many chunks may be gathered at once. It is a quota that all ranks share, and owns
// no bytes.
#pragma once

#include <stdbool.h>

#include "backend/dtype.h"
#include "base/allocate.h"

typedef struct zl_private_block {
  int64_t bytes;
  zl_dtype dtype;
  bool taken;
} zl_private_block;

typedef struct zl_pool {
  int64_t references;
  int64_t block_bytes, blocks, blocks_used; // the public ones
  ZL_ARRAY(zl_private_block) private_blocks;
  bool has_group;
} zl_pool;

zl_status zl_pool_create(int64_t block_bytes, int64_t blocks, zl_pool **pool);
zl_status zl_pool_add_private(zl_pool *pool, int64_t bytes, zl_dtype dtype);
void zl_pool_release(zl_pool *pool);

// The smallest free private block that fits, or NULL.
zl_private_block *zl_pool_find_private(const zl_pool *pool, int64_t bytes, zl_dtype dtype);
