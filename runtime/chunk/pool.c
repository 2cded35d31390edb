#include "chunk/pool.h"

zl_status zl_pool_create(int64_t block_bytes, int64_t blocks, zl_pool **pool) {
  *pool = zl_allocate(1, sizeof **pool);
  if (!*pool) return ZL_NO_MEMORY;
  **pool = (zl_pool){.references = 1, .block_bytes = block_bytes, .blocks = blocks};
  return ZL_OK;
}

zl_status zl_pool_add_private(zl_pool *pool, int64_t bytes, zl_dtype dtype) {
  ZL_TRY(ZL_RESERVE(pool->private_blocks, 1));
  ZL_PUSH(pool->private_blocks) = (zl_private_block){.bytes = bytes, .dtype = dtype};
  return ZL_OK;
}

void zl_pool_release(zl_pool *pool) {
  if (--pool->references > 0) return;
  free(pool->private_blocks.items);
  free(pool);
}

zl_private_block *zl_pool_find_private(const zl_pool *pool, int64_t bytes, zl_dtype dtype) {
  zl_private_block *best = NULL;
  for (int64_t i = 0; i < pool->private_blocks.count; i++) {
    zl_private_block *block = &pool->private_blocks.items[i];
    if (!block->taken && block->dtype == dtype && block->bytes >= bytes &&
        (!best || block->bytes < best->bytes))
      best = block;
  }
  return best;
}
