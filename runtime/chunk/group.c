#include "chunk/group.h"

#include <string.h>
#include <xxhash.h>

#include "chunk/fetcher.h"
#include "chunk/master.h"
#include "chunk/reduce.h"
#include "chunk/update.h"
#include "tensor/encoded.h"
#include "tensor/initializer.h"
#include "tensor/launch.h"

zl_status zl_chunk_group_create(zl_runtime *runtime, zl_pool *pool, zl_group_options options,
                                zl_chunk_group **group) {
  const int ranks = zl_group_ranks(options.process_group).size;
  if (ranks % options.replicas != 0)
    return zl_fail(ZL_INVALID, "%d replicas do not divide the %d ranks that share the chunks",
                   options.replicas, ranks);
  zl_group *replica = NULL;
  zl_group *counterparts = NULL;
  const int size = ranks / options.replicas;
  ZL_TRY(zl_group_part(options.process_group, size, 1, &replica));
  ZL_TRY(zl_group_part(options.process_group, options.replicas, size, &counterparts));
  if (pool->has_group) return zl_fail(ZL_INVALID, "this pool already belongs to a chunk group");
  *group = zl_allocate(1, sizeof **group);
  if (!*group) return ZL_NO_MEMORY;
  **group = (zl_chunk_group){
      .references = 1,
      .runtime = runtime,
      .process_group = options.process_group,
      .ranks = zl_group_ranks(options.process_group),
      .replicas = options.replicas,
      .replica = replica,
      .counterparts = counterparts,
      .stage = options.stage,
      .precision = options.precision,
      .ordered = options.ordered,
      .streams_updates = options.streams_updates,
      .pool = pool,
      .trace.iterations = &runtime->iterations,
      .agreed = true,
  };
  pool->references++;
  pool->has_group = true;
  return ZL_OK;
}

static void detach(zl_source *source) {
  zl_parameter *parameter = (zl_parameter *)source;
  parameter->storage = NULL;
  zl_chunk_group_release(parameter->group);
}

static zl_tier slowest_tier(const zl_source *source) {
  const zl_parameter *parameter = (const zl_parameter *)source;
  zl_tier slowest = 0;
  for (int64_t slab = 0; slab < parameter->slab_count; slab++) {
    const zl_chunk *chunk = parameter->members[slab].chunk;
    const zl_tier tier = chunk ? zl_buffer_tier(chunk->weights->storage->buffer) : slowest;
    if (tier > slowest) slowest = tier;
  }
  return slowest;
}

static const zl_source_methods weight_methods = {
    .acquire = zl_fetcher_acquire,
    .release = zl_fetcher_release,
    .gradient_begin = zl_reduce_begin,
    .gradient_done = zl_reduce_done,
    .gradient_end = zl_reduce_end,
    .keep_exact = zl_master_assign,
    .tier = slowest_tier,
    .detach = detach,
};

typedef struct slab_span {
  int64_t first, end, elements;
} slab_span;

int64_t zl_slab_footprint(const zl_runtime *runtime, int64_t elements) {
  return zl_round_up(elements, runtime->backend->grain.alignment);
}

// Of the parameter's elements, or of its words if it is encoded.
static zl_range kept_of_slab(const zl_tensor *tensor, int64_t slab) {
  const int64_t elements = zl_slabs_of(tensor->storage->runtime, &tensor->shape).elements;
  return zl_kept_range(tensor->storage, slab * elements,
                       zl_min(elements, zl_tensor_count(tensor) - slab * elements));
}

int64_t zl_slab_length(const zl_tensor *parameter, int64_t slab) {
  return kept_of_slab(parameter, slab).count;
}

static slab_span span_of(const zl_runtime *runtime, zl_placement placement) {
  slab_span span = {placement.slab, placement.slab + 1, 0};
  if (placement.slab == ZL_ALL_SLABS)
    span = (slab_span){0, zl_slabs_of(runtime, &placement.parameter->shape).count, 0};
  for (int64_t slab = span.first; slab < span.end; slab++)
    span.elements =
        zl_slab_footprint(runtime, span.elements) + zl_slab_length(placement.parameter, slab);
  return span;
}

static void check_placement(zl_scope *scope, const zl_chunk_group *group, zl_placement placement,
                            zl_dtype dtype, zl_dtype kept) {
  const zl_tensor *tensor = placement.parameter;
  const zl_text label = zl_tensor_label(tensor);
  const zl_parameter *parameter = zl_parameter_of(tensor);
  if (scope->runtime->pass) zl_refuse(scope, "parameters cannot be placed during backward");
  if (tensor->role != ZL_PARAMETER)
    zl_refuse(scope, "%s is not a parameter; wrap it in nn.Parameter", label.chars);
  if (tensor->dtype != dtype)
    zl_refuse(scope, "%s is %s, and the chunk holds %s", label.chars, zl_dtype_name(tensor->dtype),
              zl_dtype_name(dtype));
  if (zl_tensor_is_encoded(tensor) && kept != ZL_FLOAT32)
    zl_refuse(scope, "%s is quantized, and cannot share a chunk of %s", label.chars,
              zl_dtype_name(kept));
  const int stride = zl_tensor_is_tiled(tensor) ? zl_group_ranks(tensor->spec.group).stride *
                                                      zl_group_ranks(tensor->spec.group).size
                                                : 1;
  if (group->ranks.size > 1 && group->ranks.stride % stride != 0) {
    zl_refuse(
        scope,
        "%s is tiled, so it can be sharded only over ranks that have the same tile: a Group's dp",
        label.chars);
  }
  if (tensor->grad)
    zl_refuse(scope, "%s has a gradient, which would be lost; shard before backward", label.chars);
  if (placement.slab >= zl_slabs_of(scope->runtime, &tensor->shape).count)
    zl_refuse(scope, "%s has no slab %lld", label.chars, (long long)placement.slab + 1);
  if (!parameter || !zl_ok(scope)) return;
  if (parameter->group != group)
    zl_refuse(scope, "%s is already in a chunk of another group", label.chars);
  const slab_span span = span_of(scope->runtime, placement);
  for (int64_t slab = span.first; slab < span.end; slab++) {
    const zl_chunk *chunk = parameter->members[slab].chunk;
    if (chunk) zl_refuse(scope, "%s is already in chunk %lld", label.chars, (long long)chunk->id);
  }
}

static int compare_placements(const void *a, const void *b) {
  const zl_placement *left = a;
  const zl_placement *right = b;
  if (left->parameter != right->parameter) return left->parameter < right->parameter ? -1 : 1;
  return (left->slab > right->slab) - (left->slab < right->slab);
}

static void check_distinct(zl_scope *scope, const zl_placement *placements, int count) {
  zl_placement *sorted = zl_scope_allocate(scope, count, sizeof *sorted);
  if (!sorted) return;
  memcpy(sorted, placements, count * sizeof *sorted);
  qsort(sorted, count, sizeof *sorted, compare_placements);
  for (int i = 1; i < count; i++) {
    const zl_placement *before = &sorted[i - 1];
    if (before->parameter == sorted[i].parameter &&
        (before->slab == ZL_ALL_SLABS || before->slab == sorted[i].slab)) {
      zl_refuse(scope, "%s is listed twice", zl_tensor_label(before->parameter).chars);
    }
  }
  free(sorted);
}

static zl_parameter *enrol(zl_scope *scope, zl_chunk_group *group, zl_tensor *tensor) {
  if (zl_parameter_of(tensor)) return zl_parameter_of(tensor);
  const zl_slabs slabs = zl_slabs_of(scope->runtime, &tensor->shape);
  zl_check(scope, ZL_RESERVE(group->parameters, 1));
  zl_parameter *parameter =
      zl_scope_allocate(scope, 1, sizeof *parameter + slabs.count * sizeof(zl_member));
  if (!parameter) return NULL;
  parameter->weights = (zl_source){&weight_methods, zl_max(slabs.elements, 1)};
  parameter->group = group;
  parameter->storage = tensor->storage;
  parameter->name = zl_tensor_label(tensor);
  parameter->shape = tensor->shape;
  parameter->identity = XXH3_64bits_withSeed(parameter->name.chars, strlen(parameter->name.chars),
                                             group->parameters.count);
  parameter->slab_count = slabs.count;
  ZL_PUSH(group->parameters) = parameter;
  group->references++;
  tensor->storage->source = &parameter->weights;
  return parameter;
}

static void place_slab(zl_scope *scope, zl_chunk *chunk, zl_tensor *tensor, int64_t slab) {
  zl_member member = {.chunk = chunk,
                      .index = chunk->members.count,
                      .offset = zl_slab_footprint(scope->runtime, chunk->used)};
  const int64_t first = kept_of_slab(tensor, slab).first;
  member.count = zl_slab_length(tensor, slab);
  chunk->trains |= tensor->requires_grad;
  if (tensor->requires_grad) zl_master_ensure(scope, chunk);
  zl_master_invalidate(chunk);
  zl_member_fill(scope, &member, chunk->weights, ZL_STAGE_OF_WEIGHTS, tensor, first);
  zl_member_fill(scope, &member, chunk->master, ZL_STAGE_OF_STATE, tensor, first);
  zl_check(scope, ZL_RESERVE(chunk->members, 1));
  member.parameter = zl_ok(scope) ? enrol(scope, chunk->group, tensor) : NULL;
  if (!member.parameter) return;
  member.parameter->members[slab] = member;
  ZL_PUSH(chunk->members) = &member.parameter->members[slab];
  chunk->used = member.offset + member.count;
  if (++member.parameter->placed < member.parameter->slab_count) return;
  zl_storage *storage = tensor->storage;
  zl_buffer_release(storage->buffer);
  zl_initializer_release(storage->initializer);
  storage->buffer = NULL;
  storage->initializer = NULL;
  if (zl_tensor_is_encoded(tensor)) {
    if (tensor->dtype == ZL_FLOAT32) tensor->dtype = chunk->group->precision;
    return;
  }
  storage->dtype = chunk->dtype;
  if (!storage->narrowed) tensor->dtype = chunk->dtype;
}

static void place(zl_scope *scope, zl_chunk *chunk, zl_placement placement) {
  const int64_t mark = zl_scope_mark(scope);
  const slab_span span = span_of(scope->runtime, placement);
  for (int64_t slab = span.first; slab < span.end && zl_ok(scope); slab++) {
    place_slab(scope, chunk, placement.parameter, slab);
    zl_scope_unwind(scope, mark, NULL);
  }
}

void zl_chunk_append(zl_scope *scope, zl_chunk *chunk, zl_placement placement) {
  check_placement(scope, chunk->group, placement, chunk->given_dtype, chunk->dtype);
  if (!zl_ok(scope)) return;
  const int64_t elements = span_of(scope->runtime, placement).elements;
  const int64_t room = chunk->size - zl_slab_footprint(scope->runtime, chunk->used);
  if (elements > room) {
    zl_refuse(scope, "chunk %lld is full: it has room for %lld more elements, and %s has %lld",
              (long long)chunk->id, (long long)zl_max(room, 0),
              zl_tensor_label(placement.parameter).chars, (long long)elements);
    return;
  }
  zl_update_settle(scope, &chunk->owed);
  zl_fetcher_invalidate(scope, chunk);
  zl_chunk_keep(&chunk->squares, NULL);
  place(scope, chunk, placement);
}

void zl_parameter_restore(zl_scope *scope, zl_tensor *tensor, zl_tensor *values) {
  zl_parameter *parameter = zl_parameter_of(tensor);
  zl_parameter_require_placed(scope, parameter);
  if (scope->runtime->pass) zl_refuse(scope, "weights cannot be restored during backward");
  const int64_t mark = zl_scope_mark(scope);
  for (int64_t slab = 0; slab < parameter->slab_count && zl_ok(scope); slab++) {
    const zl_member *member = &parameter->members[slab];
    zl_chunk *chunk = member->chunk;
    zl_fetcher_require_idle(scope, chunk, "restore");
    if (!zl_ok(scope)) break;
    zl_update_settle(scope, &chunk->owed);
    zl_fetcher_invalidate(scope, chunk);
    if (tensor->requires_grad) zl_master_ensure(scope, chunk);
    zl_master_invalidate(chunk);
    const int64_t first = kept_of_slab(tensor, slab).first;
    zl_member_fill(scope, member, chunk->weights, ZL_STAGE_OF_WEIGHTS, values, first);
    zl_member_fill(scope, member, chunk->master, ZL_STAGE_OF_STATE, values, first);
    tensor->storage->version = ++scope->runtime->clock;
    zl_scope_unwind(scope, mark, NULL);
  }
}

// The bytes of the block that the chunk will be gathered into. With whole weights it needs none.
static int64_t find_block(zl_scope *scope, const zl_chunk_group *group, zl_dtype dtype,
                          int64_t bytes, bool fused, zl_private_block **block) {
  const zl_pool *pool = group->pool;
  if (group->stage < ZL_STAGE_OF_WEIGHTS) return zl_max(bytes, pool->block_bytes);
  if (fused) {
    *block = zl_pool_find_private(pool, bytes, dtype);
    if (!*block)
      zl_refuse(scope, "the pool has no free private block for %lld bytes of %s", (long long)bytes,
                zl_dtype_name(dtype));
    return *block ? (*block)->bytes : 0;
  }
  if (!zl_dtype_is_floating(dtype))
    zl_refuse(scope, "a chunk of %s must be fused: public blocks hold only floats",
              zl_dtype_name(dtype));
  if (pool->blocks == 0)
    zl_refuse(scope, "the pool has no public blocks, so every chunk must be fused");
  if (bytes > pool->block_bytes)
    zl_refuse(scope, "%lld bytes do not fit in a public block of %lld", (long long)bytes,
              (long long)pool->block_bytes);
  return pool->block_bytes;
}

zl_chunk *zl_chunk_allocate(zl_scope *scope, zl_chunk_group *group, const zl_placement *placements,
                            int count, int64_t bytes, bool fused) {
  const zl_dtype given = count > 0 ? placements[0].parameter->dtype : ZL_FLOAT32;
  const zl_storage *first = count > 0 ? placements[0].parameter->storage : NULL;
  const zl_dtype dtype = first && first->narrowed ? first->narrow_dtype
                         : given == ZL_FLOAT32    ? group->precision
                                                  : given;
  const int64_t element = zl_dtype_size(dtype);
  int64_t needed = 0;
  for (int i = 0; i < count && zl_ok(scope); i++) {
    check_placement(scope, group, placements[i], given, dtype);
    if (!zl_ok(scope)) break;
    const int64_t offset = zl_slab_footprint(scope->runtime, needed / element);
    needed =
        zl_min((offset + span_of(scope->runtime, placements[i]).elements) * element, ZL_MAX_SIZE);
  }
  check_distinct(scope, placements, count);
  if (bytes >= 0 && needed > bytes)
    zl_refuse(scope, "%lld bytes of parameters do not fit in a chunk of %lld", (long long)needed,
              (long long)bytes);
  zl_private_block *block = NULL;
  const int64_t block_bytes = find_block(scope, group, dtype, zl_max(bytes, needed), fused, &block);
  zl_chunk shape = {.group = group,
                    .id = group->chunks.count + 1,
                    .dtype = dtype,
                    .given_dtype = given,
                    .fused = fused};
  shape.size =
      zl_round_up(zl_max(1, (bytes >= 0 ? bytes : block_bytes) / element), group->ranks.size);
  zl_tensor *weights = zl_chunk_array(scope, &shape, "weights of", ZL_KIND_PARAMETER, dtype,
                                      zl_chunk_extent(&shape, ZL_STAGE_OF_WEIGHTS).count);
  zl_fill(scope, weights, 0);
  if (zl_ok(scope)) zl_check(scope, ZL_RESERVE(group->chunks, 1));
  zl_chunk *chunk = zl_scope_allocate(scope, 1, sizeof *chunk);
  if (!chunk) return NULL;
  *chunk = shape;
  chunk->weights = zl_tensor_retain(weights);
  ZL_PUSH(group->chunks) = chunk;
  if (block) block->taken = true;
  for (int i = 0; i < count; i++) place(scope, chunk, placements[i]);
  zl_check(scope, zl_buffer_set_name(weights->storage->buffer,
                                     zl_chunk_purpose(chunk, "weights of").chars));
  return chunk;
}
