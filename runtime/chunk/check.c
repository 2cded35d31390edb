// Asserts what chunk.h says of every state.
#include <assert.h>

#include "base/checked.h"
#include "chunk/chunk.h"

static void check_pool(const zl_chunk_group *group) {
  enum { MOST_CHUNKS = 256 }; // or the checks would take time quadratic in a model's size
  if (group->chunks.count > MOST_CHUNKS) return;
  int64_t blocks = 0;
  for (int64_t i = 0; i < group->chunks.count; i++)
    blocks += group->chunks.items[i]->whole && zl_chunk_takes_public_block(group->chunks.items[i]);
  assert(blocks == group->pool->blocks_used);
}

void zl_chunk_check(const zl_chunk *chunk) {
  if (!ZL_CHECKED) return;
  assert(!chunk->whole || (!chunk->owed && !chunk->weights_stale));
  assert(!chunk->releasable || (chunk->whole && chunk->users == 0 && chunk->hints == 0));
  for (const zl_block *block = chunk->blocks; block; block = block->next) {
    assert(block->expected >= 0 && block->expected <= block->members);
    assert(!block->next || block->next->pass.number > block->pass.number);
  }
  assert(chunk->gradient || !chunk->gradient_stale);
  int64_t users = 0;
  for (int64_t i = 0; i < chunk->members.count; i++) {
    const zl_member *member = chunk->members.items[i];
    assert(member->chunk == chunk && member->index == i && member->pins >= 0);
    assert(member->offset + member->count <= chunk->used && chunk->used <= chunk->size);
    users += member->pins + (member->state == ZL_COMPUTE) + member->parameter->kept;
  }
  assert(users == chunk->users);
  check_pool(chunk->group);
}
