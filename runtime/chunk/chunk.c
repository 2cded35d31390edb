#include "chunk/chunk.h"

#include <stdio.h>

#include "chunk/update.h"
#include "dist/collectives.h"
#include "tensor/initializer.h"

const char *const zl_state_names[] = {
    "free", "hold", "compute", "hold_after_backward", "ready_for_reduce", NULL};

zl_tensor *zl_chunk_view(zl_scope *scope, const zl_chunk *chunk, const zl_tensor *array,
                         zl_range range) {
  if (!zl_ok(scope)) return NULL;
  const int64_t count = array->shape.size[0];
  const zl_range share = zl_chunk_share(chunk);
  const int64_t start = count == chunk->size   ? 0
                        : count == share.count ? share.first
                                               : zl_chunk_portion(chunk).first;
  return zl_slice(scope, array, 0, range.first - start, range.count);
}

void zl_member_fill(zl_scope *scope, const zl_member *member, zl_tensor *array, int stage,
                    zl_tensor *values, int64_t first) {
  const zl_range own = zl_member_within(member, zl_chunk_extent(member->chunk, stage));
  zl_tensor *target = array ? zl_chunk_view(scope, member->chunk, array, own) : NULL;
  for (zl_range page = {0}; target && zl_next_page(target, (zl_range){0, own.count}, &page);) {
    const int64_t mark = zl_scope_mark(scope);
    zl_storage_export(scope, values, first + own.first - member->offset + page.first,
                      zl_slice(scope, target, 0, page.first, page.count));
    zl_scope_unwind(scope, mark, NULL);
  }
}

zl_tensor *zl_chunk_array(zl_scope *scope, const zl_chunk *chunk, const char *role, zl_kind kind,
                          zl_dtype dtype, int64_t count) {
  zl_tensor *array = zl_empty(scope, dtype, ZL_SHAPE(count));
  if (!array) return NULL;
  zl_buffer_set_kind(array->storage->buffer, kind);
  return zl_check(scope,
                  zl_buffer_set_name(array->storage->buffer, zl_chunk_purpose(chunk, role).chars))
             ? array
             : NULL;
}

zl_tensor *zl_chunk_pages(zl_scope *scope, const zl_chunk *chunk, const char *role, zl_kind kind,
                          int64_t length, int copies) {
  return zl_paged(scope, length, copies, kind, zl_chunk_purpose(chunk, role).chars);
}

zl_tensor *zl_chunk_temporary(zl_scope *scope, const zl_chunk *chunk, const char *role,
                              zl_kind kind, zl_dtype dtype) {
  zl_tensor *array = zl_chunk_array(scope, chunk, role, kind, dtype, chunk->size);
  if (array) zl_buffer_set_temporary(array->storage->buffer, true);
  return array;
}

void zl_chunk_keep(zl_tensor **field, zl_tensor *tensor) {
  zl_tensor_retain(tensor);
  zl_tensor_release(*field);
  *field = tensor;
}

zl_text zl_chunk_purpose(const zl_chunk *chunk, const char *verb) {
  char others[32] = "";
  if (chunk->members.count > 1)
    snprintf(others, sizeof others, " and %lld more", (long long)chunk->members.count - 1);
  zl_text text;
  snprintf(text.chars, sizeof text.chars, "%.40s chunk %lld (%.60s%s)", verb, (long long)chunk->id,
           chunk->members.count ? chunk->members.items[0]->parameter->name.chars : "empty", others);
  return text;
}

static void move_members(zl_chunk *chunk, zl_state from, zl_state to) {
  for (int64_t i = 0; i < chunk->members.count; i++) {
    if (chunk->members.items[i]->state == from) chunk->members.items[i]->state = to;
  }
}

// Brings this rank's portion of `into` up to date, if that is more than its share, and returns
// the array that then has the portion.
static const zl_tensor *gather_portion(zl_scope *scope, const zl_chunk *chunk,
                                       const zl_tensor *array, const zl_tensor *into,
                                       const char *verb) {
  if (chunk->group->replicas == 1) return array;
  zl_collect(scope, chunk->group->counterparts, ZL_ALL_GATHER,
             zl_chunk_view(scope, chunk, array, zl_chunk_share(chunk)),
             zl_chunk_view(scope, chunk, into, zl_chunk_portion(chunk)), 0,
             zl_chunk_purpose(chunk, verb).chars);
  return into;
}

static void gather_portions(zl_scope *scope, const zl_chunk *chunk, const zl_tensor *array,
                            zl_tensor *whole, const char *verb) {
  if (array == whole && zl_chunk_portion(chunk).count == chunk->size) return;
  zl_collect(scope, chunk->group->replica, ZL_ALL_GATHER,
             zl_chunk_view(scope, chunk, array, zl_chunk_portion(chunk)), whole, 0,
             zl_chunk_purpose(chunk, verb).chars);
}

void zl_chunk_gather_shares(zl_scope *scope, const zl_chunk *chunk, const zl_tensor *array,
                            zl_tensor *whole, const char *verb) {
  gather_portions(scope, chunk, gather_portion(scope, chunk, array, whole, verb), whole, verb);
}

void zl_chunk_gather(zl_scope *scope, zl_chunk *chunk) {
  zl_chunk_group *group = chunk->group;
  const int64_t mark = zl_scope_mark(scope);
  zl_update_settle(scope, &chunk->owed);
  zl_tensor *weights = chunk->weights;
  const bool in_place = weights->shape.size[0] == chunk->size;
  zl_tensor *whole =
      in_place ? weights
               : zl_chunk_temporary(scope, chunk, "replica of", ZL_KIND_PARAMETER, chunk->dtype);
  // Frozen weights go to the disk once, as shards. Each gathered copy would be written anew.
  if (whole && !in_place && !chunk->trains) zl_buffer_spare(whole->storage->buffer);
  if (chunk->weights_stale) gather_portion(scope, chunk, weights, weights, "share the update of");
  if (chunk->weights_stale || !in_place) gather_portions(scope, chunk, weights, whole, "gather");
  if (zl_ok(scope)) {
    zl_chunk_keep(&chunk->whole, whole);
    chunk->weights_stale = false;
    group->pool->blocks_used += zl_chunk_takes_public_block(chunk);
    group->stats.gathers++;
    move_members(chunk, ZL_FREE, ZL_HOLD);
  }
  zl_scope_unwind(scope, mark, NULL);
}

void zl_chunk_drop(zl_chunk *chunk) {
  if (!chunk->whole) return;
  zl_chunk_keep(&chunk->whole, NULL);
  chunk->group->pool->blocks_used -= zl_chunk_takes_public_block(chunk);
  move_members(chunk, ZL_HOLD, ZL_FREE);
}

void zl_chunk_free_first_block(zl_chunk *chunk) {
  zl_block *block = chunk->blocks;
  if (!block) return;
  chunk->blocks = block->next;
  zl_tensor_release(block->values);
  free(block);
}

zl_parameter *zl_parameter_of(const zl_tensor *tensor) {
  return zl_tensor_is_sharded(tensor) ? (zl_parameter *)tensor->storage->source : NULL;
}

bool zl_has_gradient(const zl_tensor *tensor) {
  const zl_parameter *sharded = zl_parameter_of(tensor);
  return sharded ? sharded->has_gradient : tensor->grad != NULL;
}

zl_state zl_parameter_state(const zl_parameter *parameter) {
  zl_state state = parameter->members[0].state;
  for (int64_t slab = 0; slab < parameter->slab_count; slab++) {
    if (parameter->members[slab].pins > 0) return ZL_COMPUTE;
    if (parameter->members[slab].state < state) state = parameter->members[slab].state;
  }
  return state;
}

void zl_parameter_require_placed(zl_scope *scope, const zl_parameter *parameter) {
  if (parameter->placed == parameter->slab_count) return;
  zl_refuse(scope, "only %lld of the %lld slabs of %s are in a chunk", (long long)parameter->placed,
            (long long)parameter->slab_count, parameter->name.chars);
}

static void destroy_chunk(zl_chunk *chunk) {
  zl_update_release(chunk->owed);
  while (chunk->blocks) zl_chunk_free_first_block(chunk);
  zl_tensor *const arrays[] = {chunk->weights,  chunk->master,   chunk->whole,
                               chunk->gradient, chunk->subtotal, chunk->squares};
  for (int i = 0; i < ZL_COUNT(arrays); i++) zl_tensor_release(arrays[i]);
  free(chunk->members.items);
  free(chunk);
}

void zl_chunk_group_release(zl_chunk_group *group) {
  if (--group->references > 0) return;
  for (int64_t i = 0; i < group->reduces.count; i++) {
    zl_tensor_release(group->reduces.items[i].parts);
    zl_tensor_release(group->reduces.items[i].own);
  }
  for (int64_t i = 0; i < group->chunks.count; i++) destroy_chunk(group->chunks.items[i]);
  for (int64_t i = 0; i < group->parameters.count; i++) free(group->parameters.items[i]);
  if (group->scheduler) group->scheduler->release(group->scheduler);
  zl_tensor_release(group->gathered.whole);
  zl_trace_close(&group->trace);
  zl_pool_release(group->pool);
  free(group->reduces.items);
  free(group->chunks.items);
  free(group->parameters.items);
  free(group);
}
