#include "chunk/master.h"

#include "chunk/group.h"
#include "chunk/update.h"
#include "dist/collectives.h"
#include "ops/ops.h"

void zl_master_ensure(zl_scope *scope, zl_chunk *chunk) {
  if (chunk->master || !zl_dtype_is_half(chunk->dtype)) return;
  const zl_range extent = zl_chunk_extent(chunk, ZL_STAGE_OF_STATE);
  zl_tensor *master = zl_chunk_array(scope, chunk, "master weights of", ZL_KIND_OPTIMIZER,
                                     ZL_FLOAT32, extent.count);
  zl_store(scope, master, zl_chunk_view(scope, chunk, chunk->weights, extent), false);
  if (zl_ok(scope)) zl_chunk_keep(&chunk->master, master);
}

void zl_master_invalidate(zl_chunk *chunk) {
  if (chunk->group->gathered_master_chunk == chunk)
    zl_chunk_keep(&chunk->group->gathered_master, NULL);
}

void zl_master_follow(zl_scope *scope, const zl_member *member) {
  zl_chunk *chunk = member->chunk;
  zl_master_invalidate(chunk);
  if (!chunk->master) return;
  const zl_range own = zl_member_within(member, zl_chunk_extent(chunk, ZL_STAGE_OF_STATE));
  zl_tensor *master = zl_chunk_view(scope, chunk, chunk->master, own);
  zl_tensor *weights = zl_chunk_view(scope, chunk, chunk->weights, own);
  zl_tensor *same =
      zl_binary(scope, ZL_KERNEL_EQ, zl_copy_as(scope, master, chunk->dtype), weights);
  ZL_RUN(scope, ZL_KERNEL_WHERE, NULL, master, same, master,
         zl_copy_as(scope, weights, ZL_FLOAT32));
}

static zl_tensor *gather(zl_scope *scope, zl_chunk *chunk) {
  zl_update_settle(scope, &chunk->owed);
  zl_tensor *own = chunk->master;
  if (!own)
    own = zl_copy_as(
        scope,
        zl_chunk_view(scope, chunk, chunk->weights, zl_chunk_extent(chunk, ZL_STAGE_OF_STATE)),
        ZL_FLOAT32);
  if (!zl_ok(scope) || own->shape.size[0] == chunk->size) return own;
  zl_tensor *whole =
      zl_chunk_temporary(scope, chunk, "master replica of", ZL_KIND_PARAMETER, ZL_FLOAT32);
  zl_collect(scope, chunk->group->process_group, ZL_ALL_GATHER, own, whole, 0,
             zl_chunk_purpose(chunk, "gather the master weights of").chars);
  return whole;
}

static zl_place acquire(zl_source *source, zl_scope *scope, int64_t slab, zl_access access) {
  const zl_member *member = &ZL_OWNER(source, zl_parameter, masters)->members[slab];
  zl_chunk_group *group = member->chunk->group;
  if (access == ZL_WRITE) zl_refuse(scope, "master weights are read-only; write to the parameter");
  if (!group->gathered_master || group->gathered_master_chunk != member->chunk) {
    zl_chunk_keep(&group->gathered_master, NULL);
    zl_tensor *whole = gather(scope, member->chunk);
    if (zl_ok(scope)) zl_chunk_keep(&group->gathered_master, whole);
    group->gathered_master_chunk = member->chunk;
  }
  // The scope keeps it, since another operand may need another chunk's.
  const zl_tensor *whole = zl_scope_adopt(scope, zl_tensor_retain(group->gathered_master));
  return whole ? (zl_place){whole->storage->buffer, member->offset * zl_dtype_size(ZL_FLOAT32)}
               : (zl_place){0};
}

static void detach(zl_source *source) {
  zl_chunk_group_release(ZL_OWNER(source, zl_parameter, masters)->group);
}

static const zl_source_methods methods = {.acquire = acquire, .detach = detach};

zl_tensor *zl_master_of(zl_scope *scope, zl_parameter *parameter) {
  zl_parameter_require_placed(scope, parameter);
  zl_tensor *tensor = zl_hollow(scope, ZL_FLOAT32, parameter->shape);
  if (!tensor) return NULL;
  parameter->masters = (zl_source){&methods, parameter->weights.slab_elements};
  tensor->storage->source = &parameter->masters;
  parameter->group->references++;
  return tensor;
}
