#include "chunk/master.h"

#include "chunk/update.h"
#include "dist/collectives.h"
#include "ops/ops.h"

void zl_master_ensure(zl_scope *scope, zl_chunk *chunk) {
  if (chunk->master || !zl_dtype_is_half(chunk->dtype)) return;
  const zl_range extent = zl_chunk_extent(chunk, ZL_STAGE_OF_STATE);
  zl_tensor *master =
      zl_chunk_pages(scope, chunk, "master weights of", ZL_KIND_OPTIMIZER, extent.count, 1);
  zl_store_pages(scope, master, zl_chunk_view(scope, chunk, chunk->weights, extent));
  if (zl_ok(scope)) zl_chunk_keep(&chunk->master, master);
}

void zl_master_invalidate(zl_chunk *chunk) {
  if (chunk->group->gathered.chunk == chunk) zl_chunk_keep(&chunk->group->gathered.whole, NULL);
}

void zl_master_follow(zl_scope *scope, const zl_member *member) {
  zl_chunk *chunk = member->chunk;
  zl_master_invalidate(chunk);
  if (!chunk->master) return;
  const zl_range own = zl_member_within(member, zl_chunk_extent(chunk, ZL_STAGE_OF_STATE));
  zl_tensor *masters = zl_chunk_view(scope, chunk, chunk->master, own);
  zl_tensor *all_weights = zl_chunk_view(scope, chunk, chunk->weights, own);
  const int64_t mark = zl_scope_mark(scope);
  for (zl_range page = {0}; zl_next_page(masters, (zl_range){0, own.count}, &page);) {
    zl_tensor *master = zl_slice(scope, masters, 0, page.first, page.count);
    zl_tensor *weights = zl_slice(scope, all_weights, 0, page.first, page.count);
    zl_tensor *same =
        zl_binary(scope, ZL_KERNEL_EQ, zl_copy_as(scope, master, chunk->dtype), weights);
    ZL_RUN(scope, ZL_KERNEL_WHERE, NULL, master, same, master,
           zl_copy_as(scope, weights, ZL_FLOAT32));
    zl_scope_unwind(scope, mark, NULL);
  }
}

void zl_master_assign(zl_source *source, zl_scope *scope, zl_tensor *values) {
  const zl_parameter *parameter = (zl_parameter *)source;
  for (int64_t slab = 0; slab < parameter->slab_count && zl_ok(scope); slab++) {
    const zl_member *member = &parameter->members[slab];
    zl_master_invalidate(member->chunk);
    zl_member_fill(scope, member, member->chunk->master, ZL_STAGE_OF_STATE, values,
                   slab * source->slab_elements);
  }
}

zl_tensor *zl_own_piece(zl_scope *scope, const zl_member *member, const zl_tensor *array) {
  zl_chunk *chunk = member->chunk;
  zl_update_settle(scope, &chunk->owed);
  if (!array) array = chunk->master ? chunk->master : chunk->weights;
  return zl_chunk_view(scope, chunk, array, zl_member_within(member, zl_chunk_share(chunk)));
}

typedef struct master_source {
  zl_source source;
  zl_parameter *parameter;
} master_source;

static zl_tensor *gather(zl_scope *scope, zl_chunk *chunk) {
  zl_update_settle(scope, &chunk->owed);
  const zl_range extent = zl_chunk_extent(chunk, ZL_STAGE_OF_STATE);
  zl_tensor *own =
      chunk->master
          ? chunk->master
          : zl_copy_as(scope, zl_chunk_view(scope, chunk, chunk->weights, extent), ZL_FLOAT32);
  if (!zl_ok(scope) || (extent.count == chunk->size && !own->storage->source)) return own;
  zl_tensor *whole =
      zl_chunk_temporary(scope, chunk, "gathered state of", ZL_KIND_OPTIMIZER, ZL_FLOAT32);
  zl_store_pages(scope, zl_chunk_view(scope, chunk, whole, extent), own);
  if (extent.count < chunk->size)
    zl_chunk_gather_shares(scope, chunk, whole, whole, "gather the master weights of");
  return whole;
}

static zl_place acquire(zl_source *source, zl_scope *scope, int64_t slab, zl_access access) {
  const zl_member *member = &((master_source *)source)->parameter->members[slab];
  zl_chunk_group *group = member->chunk->group;
  if (access == ZL_WRITE) zl_refuse(scope, "master weights are read-only; write to the parameter");
  if (!group->gathered.whole || group->gathered.chunk != member->chunk) {
    zl_chunk_keep(&group->gathered.whole, NULL);
    zl_tensor *whole = gather(scope, member->chunk);
    if (zl_ok(scope)) zl_chunk_keep(&group->gathered.whole, whole);
    group->gathered.chunk = member->chunk;
  }
  // The scope keeps it, since another operand may need another chunk's.
  const zl_tensor *whole = zl_scope_adopt(scope, zl_tensor_retain(group->gathered.whole));
  if (!whole) return (zl_place){0};
  return (zl_place){whole->storage->buffer,
                    (whole->offset + member->offset) * zl_dtype_size(ZL_FLOAT32)};
}

static void detach(zl_source *source) {
  zl_chunk_group_release(((master_source *)source)->parameter->group);
  free(source);
}

zl_tensor *zl_master_of(zl_scope *scope, zl_parameter *parameter) {
  static const zl_source_methods methods = {.acquire = acquire, .detach = detach};
  zl_parameter_require_placed(scope, parameter);
  zl_tensor *tensor = zl_hollow(scope, ZL_FLOAT32, parameter->shape);
  master_source *self = zl_scope_allocate(scope, 1, sizeof *self);
  if (!self) return NULL;
  *self = (master_source){{&methods, parameter->weights.slab_elements}, parameter};
  tensor->storage->source = &self->source;
  parameter->group->references++;
  return tensor;
}
