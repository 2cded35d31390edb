#include "chunk/optimizer.h"

#include "backend/exact_sum.h"
#include "chunk/fetcher.h"
#include "chunk/master.h"
#include "chunk/reduce.h"
#include "chunk/update.h"
#include "ops/ops.h"
#include "tensor/initializer.h"
#include "tensor/launch.h"
#include "tensor/random.h"

typedef struct trained {
  zl_tensor *tensor;
  int group;
  int64_t steps;
  zl_tensor *state; // unless it is sharded
} trained;

// The parameters keep the chunk alive.
typedef struct chunk_state {
  zl_chunk *chunk;
  zl_tensor *state;
  zl_update *update; // while a step builds it
  int64_t members;   // that it has so far
} chunk_state;

struct zl_optimizer {
  zl_kernel kernel;
  zl_update_rule rule;
  ZL_ARRAY(trained) parameters;
  ZL_ARRAY(chunk_state) chunks;
};

// What ranks swap to find the norm.
typedef struct norm_part {
  int64_t squares[ZL_EXACT_WORDS];
  int64_t not_finite;
} norm_part;

zl_status zl_optimizer_create(zl_kernel kernel, const zl_update_rule *rule,
                              zl_optimizer **optimizer) {
  *optimizer = zl_allocate(1, sizeof **optimizer);
  if (!*optimizer) return ZL_NO_MEMORY;
  **optimizer = (zl_optimizer){.kernel = kernel, .rule = *rule};
  return ZL_OK;
}

void zl_optimizer_release(zl_optimizer *optimizer) {
  for (int64_t i = 0; i < optimizer->chunks.count; i++)
    zl_tensor_release(optimizer->chunks.items[i].state);
  for (int64_t i = 0; i < optimizer->parameters.count; i++) {
    zl_tensor_release(optimizer->parameters.items[i].state);
    zl_tensor_release(optimizer->parameters.items[i].tensor);
  }
  free(optimizer->chunks.items);
  free(optimizer->parameters.items);
  free(optimizer);
}

zl_status zl_optimizer_add(zl_optimizer *optimizer, zl_tensor *parameter, int group) {
  if (parameter->node || !zl_tensor_is_contiguous(parameter) ||
      (parameter->storage->source && !zl_tensor_is_sharded(parameter))) {
    return zl_fail(
        ZL_INVALID,
        "%s is a view or an op's result, so it cannot be trained; wrap it in nn.Parameter",
        zl_tensor_label(parameter).chars);
  }
  ZL_TRY(ZL_RESERVE(optimizer->parameters, 1));
  ZL_PUSH(optimizer->parameters) = (trained){.tensor = zl_tensor_retain(parameter), .group = group};
  return ZL_OK;
}

static bool is_marked(const zl_optimizer *optimizer, const zl_chunk *chunk) {
  return chunk->mark < optimizer->chunks.count &&
         optimizer->chunks.items[chunk->mark].chunk == chunk;
}

// Finishes the reduces, and marks each chunk with its place in `chunks`.
static void prepare(zl_scope *scope, zl_optimizer *optimizer) {
  if (zl_runtime_is_midway(scope->runtime)) {
    zl_refuse(scope, "an optimizer cannot run inside backward, z.accumulate or z.recompute");
  }
  for (int64_t i = 0; i < optimizer->chunks.count; i++) optimizer->chunks.items[i].chunk->mark = i;
  const zl_chunk_group *finished = NULL;
  for (int64_t i = 0; i < optimizer->parameters.count && zl_ok(scope); i++) {
    zl_parameter *sharded = zl_parameter_of(optimizer->parameters.items[i].tensor);
    if (!sharded) continue;
    zl_parameter_require_placed(scope, sharded);
    if (sharded->group != finished) zl_gradients_finish(scope, sharded->group);
    finished = sharded->group;
    for (int64_t slab = 0; slab < sharded->slab_count && zl_ok(scope); slab++) {
      zl_chunk *chunk = sharded->members[slab].chunk;
      if (is_marked(optimizer, chunk) || !zl_check(scope, ZL_RESERVE(optimizer->chunks, 1)))
        continue;
      chunk->mark = optimizer->chunks.count;
      ZL_PUSH(optimizer->chunks) = (chunk_state){.chunk = chunk};
    }
  }
}

// Returns the process group that the sharded parameters share, or NULL if there are none.
static zl_group *check_parameters(zl_scope *scope, const zl_optimizer *optimizer) {
  zl_group *group =
      optimizer->chunks.count ? optimizer->chunks.items[0].chunk->group->process_group : NULL;
  for (int64_t i = 0; i < optimizer->parameters.count && zl_ok(scope); i++) {
    const trained *parameter = &optimizer->parameters.items[i];
    const zl_parameter *sharded = zl_parameter_of(parameter->tensor);
    const char *problem = NULL;
    if (sharded && sharded->group->process_group != group)
      problem = "is sharded over another process group than the optimizer's other parameters";
    if (parameter->state && parameter->tensor->storage->born > parameter->state->storage->born)
      problem = "was laid out anew after it had been stepped; make a new optimizer";
    if (sharded && parameter->state)
      problem =
          "was sharded after it had been stepped, which would lose its state; call z.shard first, "
          "or make a new optimizer";
    if (zl_has_gradient(parameter->tensor) && !sharded && parameter->tensor->dtype != ZL_FLOAT32)
      problem = "is not float32, and only z.shard keeps master weights";
    if (zl_has_gradient(parameter->tensor) && !sharded && group && zl_group_ranks(group).size > 1) {
      problem =
          "is not sharded as the others are, so the ranks would drift apart; call z.shard on its "
          "model again";
    }
    if (problem) zl_refuse(scope, "%s %s", zl_tensor_label(parameter->tensor).chars, problem);
  }
  return group;
}

static zl_tensor *plain_squares(zl_scope *scope, zl_tensor *gradient) {
  zl_tensor *squares = zl_filled(scope, ZL_INT64, ZL_SHAPE(1, ZL_EXACT_WORDS), 0);
  const zl_settings settings = {.ranges = {{0, zl_tensor_count(gradient)}}};
  ZL_RUN(scope, ZL_KERNEL_SUM_SQUARES, &settings, squares, zl_as_vector(scope, gradient));
  if (zl_ok(scope)) zl_check(scope, zl_buffer_write_back(squares->storage->buffer));
  return squares;
}

typedef struct slab_squares {
  zl_tensor *words;
  int64_t parameter;
} slab_squares;

// Launches all before it reads any, so that a device is waited for once. Beside tiled
// parameters, only one rank counts those that all have whole.
static norm_part measure(zl_scope *scope, const zl_optimizer *optimizer, bool counts_whole) {
  ZL_ARRAY(slab_squares) slabs = {0};
  for (int64_t i = 0; i < optimizer->parameters.count; i++) {
    const trained *parameter = &optimizer->parameters.items[i];
    const zl_parameter *sharded = zl_parameter_of(parameter->tensor);
    const int64_t count = !zl_has_gradient(parameter->tensor) ? 0
                          : sharded                           ? sharded->slab_count
                                                              : 1;
    for (int64_t slab = 0; slab < count && zl_check(scope, ZL_RESERVE(slabs, 1)); slab++) {
      ZL_PUSH(slabs) = (slab_squares){sharded ? zl_member_squares(scope, &sharded->members[slab])
                                              : plain_squares(scope, parameter->tensor->grad),
                                      i};
    }
  }
  norm_part part = {.not_finite = optimizer->parameters.count};
  for (int64_t i = 0; i < slabs.count; i++) {
    int64_t words[ZL_EXACT_WORDS] = {0};
    zl_tensor_read(scope, slabs.items[i].words, words);
    if (counts_whole ||
        zl_tensor_is_tiled(optimizer->parameters.items[slabs.items[i].parameter].tensor))
      zl_exact_merge(part.squares, words);
    if (words[ZL_EXACT_NOT_FINITE])
      part.not_finite = zl_min(part.not_finite, slabs.items[i].parameter);
  }
  free(slabs.items);
  return part;
}

static void sum_over(zl_scope *scope, zl_group *group, norm_part *total) {
  const zl_ranks ranks = group ? zl_group_ranks(group) : (zl_ranks){0};
  norm_part *parts = zl_scope_allocate(scope, ranks.size, sizeof *parts);
  if (parts && group)
    zl_check(scope,
             zl_group_gather_values(group, total, parts, sizeof *total, "step the optimizer"));
  for (int rank = 0; rank < ranks.size && parts; rank++) {
    if (rank != ranks.rank) zl_exact_merge(total->squares, parts[rank].squares);
    total->not_finite = zl_min(total->not_finite, parts[rank].not_finite);
  }
  free(parts);
}

// The group that the tiled parameters share, or NULL if there are none.
static zl_group *tiling_group(zl_scope *scope, const zl_optimizer *optimizer) {
  zl_group *group = NULL;
  for (int64_t i = 0; i < optimizer->parameters.count; i++) {
    const zl_tensor *tensor = optimizer->parameters.items[i].tensor;
    if (!zl_tensor_is_tiled(tensor)) continue;
    if (group && group != tensor->spec.group)
      zl_refuse(scope,
                "%s is tiled over another process group than the optimizer's other parameters",
                zl_tensor_label(tensor).chars);
    group = tensor->spec.group;
  }
  return group;
}

static zl_step_result find_norm(zl_scope *scope, const zl_optimizer *optimizer, zl_group *group) {
  zl_group *tiling = tiling_group(scope, optimizer);
  norm_part total = measure(scope, optimizer, !tiling || zl_group_ranks(tiling).rank == 0);
  sum_over(scope, group, &total);
  sum_over(scope, tiling, &total);
  return (zl_step_result){sqrt(zl_exact_value(total.squares)),
                          total.not_finite < optimizer->parameters.count ? total.not_finite : -1};
}

int zl_optimizer_moments(const zl_optimizer *optimizer) {
  return optimizer->kernel == ZL_KERNEL_ADAMW ? 2 : optimizer->rule.beta1 != 0;
}

// `chunk` is NULL for a parameter that is not sharded.
static void ensure_state(zl_scope *scope, const zl_optimizer *optimizer, const zl_chunk *chunk,
                         zl_tensor **state, int64_t elements) {
  if (!zl_ok(scope) || zl_optimizer_moments(optimizer) == 0 || *state) return;
  const int moments = zl_optimizer_moments(optimizer);
  const zl_kind kind = ZL_KIND_OPTIMIZER;
  zl_chunk_keep(state,
                chunk ? zl_chunk_pages(scope, chunk, "optimizer state of", kind, elements, moments)
                      : zl_paged(scope, elements, moments, kind, zl_kind_names[kind]));
}

static zl_update *begin_update(zl_scope *scope, const zl_optimizer *optimizer,
                               const zl_chunk *chunk, zl_tensor **state, zl_tensor *weights,
                               zl_tensor *gradient) {
  if (zl_ok(scope)) ensure_state(scope, optimizer, chunk, state, zl_tensor_count(weights));
  return zl_update_create(scope, optimizer->kernel, weights, gradient, *state);
}

static void update_plain(zl_scope *scope, const zl_optimizer *optimizer, trained *parameter,
                         const zl_update_rule *rule) {
  zl_update *update = begin_update(scope, optimizer, NULL, &parameter->state,
                                   zl_as_vector(scope, parameter->tensor),
                                   zl_as_vector(scope, parameter->tensor->grad));
  zl_update_add(scope, update, (zl_range){0, zl_tensor_count(parameter->tensor)}, rule);
  zl_update_settle(scope, &update);
  zl_update_release(update);
}

static void plan_slab(zl_scope *scope, zl_optimizer *optimizer, const zl_member *member,
                      const zl_update_rule *rule) {
  zl_chunk *chunk = member->chunk;
  chunk_state *own = &optimizer->chunks.items[chunk->mark];
  const zl_range extent = zl_chunk_extent(chunk, ZL_STAGE_OF_STATE);
  if (!own->update) {
    zl_update_settle(scope, &chunk->owed);
    if (extent.count == chunk->size) zl_chunk_refresh_gradient(scope, chunk);
    zl_master_ensure(scope, chunk);
    zl_master_invalidate(chunk);
    zl_tensor *weights = zl_chunk_view(scope, chunk, chunk->weights, extent);
    zl_tensor *gradient =
        chunk->gradient ? zl_chunk_view(scope, chunk, chunk->gradient, extent) : NULL;
    own->update = begin_update(scope, optimizer, chunk, &own->state,
                               chunk->master ? chunk->master : weights, gradient);
    if (!own->update) return;
    if (chunk->master) own->update->rounded = zl_tensor_retain(weights);
    own->update->streams = chunk->group->streams_updates;
    own->members = 0;
  }
  own->update->overwrites = chunk->master && ++own->members == chunk->members.count;
  const zl_range piece = zl_member_within(member, extent);
  zl_update_add(scope, own->update, (zl_range){piece.first - extent.first, piece.count}, rule);
}

// Hands each chunk the update that was built for it.
static void issue_updates(zl_scope *scope, zl_optimizer *optimizer) {
  const bool complete = zl_ok(scope);
  for (int64_t i = 0; i < optimizer->chunks.count; i++) {
    chunk_state *own = &optimizer->chunks.items[i];
    zl_chunk *chunk = own->chunk;
    if (own->update && complete) {
      chunk->owed = own->update;
      zl_fetcher_note_update(scope, chunk);
    } else {
      zl_update_release(own->update);
    }
    own->update = NULL;
  }
}

static void update_all(zl_scope *scope, zl_optimizer *optimizer, const zl_rates *rates,
                       double gradient_scale) {
  zl_update_rule rule = optimizer->rule;
  rule.gradient_scale = gradient_scale;
  const int64_t mark = zl_scope_mark(scope);
  for (int64_t i = 0; i < optimizer->parameters.count && zl_ok(scope); i++) {
    trained *parameter = &optimizer->parameters.items[i];
    const zl_parameter *sharded = zl_parameter_of(parameter->tensor);
    if (!zl_has_gradient(parameter->tensor)) continue;
    rule.lr = rates[parameter->group].lr;
    rule.weight_decay = rates[parameter->group].weight_decay;
    rule.fresh = parameter->steps == 0;
    rule.step = ++parameter->steps;
    parameter->tensor->storage->version = ++scope->runtime->clock;
    if (!sharded) update_plain(scope, optimizer, parameter, &rule);
    for (int64_t slab = 0; sharded && slab < sharded->slab_count; slab++)
      plan_slab(scope, optimizer, &sharded->members[slab], &rule);
    zl_scope_unwind(scope, mark, NULL);
  }
  issue_updates(scope, optimizer);
}

static int first_needed_first(const void *a, const void *b) {
  const zl_chunk *left = ((const chunk_state *)a)->chunk;
  const zl_chunk *right = ((const chunk_state *)b)->chunk;
  if (left->first_use != right->first_use) return left->first_use < right->first_use ? -1 : 1;
  return left->mark < right->mark ? -1 : 1;
}

// An update whose state may have to be fetched overlaps the next forward pass: it is left owing
// until its chunk is needed, or runs on the CPU meanwhile. It has the gradient to itself by then.
static void clear_gradients(zl_scope *scope, zl_optimizer *optimizer) {
  if (!zl_ok(scope)) return;
  for (int64_t i = 0; i < optimizer->parameters.count; i++) {
    zl_tensor *tensor = optimizer->parameters.items[i].tensor;
    zl_chunk_keep(&tensor->grad, NULL);
    if (zl_parameter_of(tensor)) zl_parameter_of(tensor)->has_gradient = false;
  }
  const bool defer = zl_memory_is_spilling(scope->runtime->memory, ZL_KIND_OPTIMIZER);
  if (optimizer->chunks.count > 1)
    qsort(optimizer->chunks.items, optimizer->chunks.count, sizeof(chunk_state),
          first_needed_first);
  const int64_t mark = zl_scope_mark(scope);
  for (int64_t i = 0; i < optimizer->chunks.count; i++) {
    zl_chunk *chunk = optimizer->chunks.items[i].chunk;
    chunk->mark = i;
    if (!defer || zl_chunk_has_gradients(chunk)) zl_update_settle(scope, &chunk->owed);
    zl_update_start(scope, &chunk->owed);
    zl_chunk_clear_gradients(scope, chunk);
    zl_scope_unwind(scope, mark, NULL);
  }
}

static void adjust_loss_scale(zl_runtime *runtime, const zl_optimizer *optimizer, bool overflowed) {
  enum { CLEAN_STEPS_TO_DOUBLE = 1000 };
  bool scaled = false;
  for (int64_t i = 0; i < optimizer->chunks.count; i++)
    scaled |= optimizer->chunks.items[i].chunk->dtype == ZL_FLOAT16 &&
              optimizer->chunks.items[i].chunk->gradient;
  if (!scaled || (!overflowed && ++runtime->clean_steps < CLEAN_STEPS_TO_DOUBLE)) return;
  runtime->loss_scale = fmin(fmax(runtime->loss_scale * (overflowed ? 0.5 : 2), 0x1p-24), 0x1p64);
  runtime->clean_steps = 0;
}

zl_step_result zl_optimizer_measure(zl_scope *scope, zl_optimizer *optimizer) {
  prepare(scope, optimizer);
  const zl_step_result result = find_norm(scope, optimizer, check_parameters(scope, optimizer));
  if (zl_ok(scope)) adjust_loss_scale(scope->runtime, optimizer, result.not_finite >= 0);
  return result;
}

void zl_optimizer_update(zl_scope *scope, zl_optimizer *optimizer, const zl_rates *rates,
                         int group_count, double gradient_scale) {
  prepare(scope, optimizer);
  check_parameters(scope, optimizer);
  for (int64_t i = 0; i < optimizer->parameters.count; i++) {
    const trained *parameter = &optimizer->parameters.items[i];
    if (parameter->group >= group_count)
      zl_refuse(scope, "%s is in a group that has been removed",
                zl_tensor_label(parameter->tensor).chars);
  }
  if (zl_ok(scope)) update_all(scope, optimizer, rates, gradient_scale);
}

void zl_optimizer_finish(zl_scope *scope, zl_optimizer *optimizer) {
  prepare(scope, optimizer);
  if (!zl_ok(scope)) return;
  clear_gradients(scope, optimizer);
  zl_runtime *runtime = scope->runtime;
  zl_random_next_step(runtime->context->random);
  if (runtime->iterations.current == 0) runtime->iterations.ended[0]++;
}

void zl_optimizer_zero_grad(zl_scope *scope, zl_optimizer *optimizer) {
  prepare(scope, optimizer);
  clear_gradients(scope, optimizer);
}

int64_t zl_optimizer_count(const zl_optimizer *optimizer) {
  return optimizer->parameters.count;
}

int64_t *zl_optimizer_steps(zl_optimizer *optimizer, int64_t index) {
  return &optimizer->parameters.items[index].steps;
}

// This rank's extent of one moment: a chunk's, or with no chunk a plain parameter's.
static zl_tensor *moment_array(zl_scope *scope, zl_optimizer *optimizer, trained *parameter,
                               zl_chunk *chunk, int moment) {
  if (chunk && !is_marked(optimizer, chunk)) prepare(scope, optimizer);
  if (!zl_ok(scope)) return NULL;
  zl_tensor **state = chunk ? &optimizer->chunks.items[chunk->mark].state : &parameter->state;
  const int64_t count =
      chunk ? zl_chunk_extent(chunk, ZL_STAGE_OF_STATE).count : zl_tensor_count(parameter->tensor);
  ensure_state(scope, optimizer, chunk, state, count);
  return zl_moment_of(scope, *state, moment, zl_optimizer_moments(optimizer), (zl_range){0, count});
}

zl_tensor *zl_optimizer_moment(zl_scope *scope, zl_optimizer *optimizer, int64_t index, int moment,
                               int64_t slab) {
  trained *parameter = &optimizer->parameters.items[index];
  const zl_parameter *sharded = zl_parameter_of(parameter->tensor);
  if (!sharded) return moment_array(scope, optimizer, parameter, NULL, moment);
  zl_parameter_require_placed(scope, sharded);
  if (slab >= sharded->slab_count) zl_refuse(scope, "%s has no such slab", sharded->name.chars);
  if (!zl_ok(scope)) return NULL;
  const zl_member *member = &sharded->members[slab];
  return zl_own_piece(scope, member,
                      moment_array(scope, optimizer, parameter, member->chunk, moment));
}

void zl_optimizer_restore(zl_scope *scope, zl_optimizer *optimizer, int64_t index, int moment,
                          zl_tensor *values) {
  trained *parameter = &optimizer->parameters.items[index];
  const zl_parameter *sharded = zl_parameter_of(parameter->tensor);
  if (!zl_tensor_is_meta(values) || !zl_shape_equal(&values->shape, &parameter->tensor->shape))
    zl_refuse(scope, "this state does not fit %s", zl_tensor_label(parameter->tensor).chars);
  if (!sharded) {
    zl_storage_export(scope, values, 0, moment_array(scope, optimizer, parameter, NULL, moment));
    return;
  }
  zl_parameter_require_placed(scope, sharded);
  const int64_t mark = zl_scope_mark(scope);
  for (int64_t slab = 0; slab < sharded->slab_count && zl_ok(scope); slab++) {
    const zl_member *member = &sharded->members[slab];
    zl_update_settle(scope, &member->chunk->owed);
    zl_member_fill(scope, member, moment_array(scope, optimizer, parameter, member->chunk, moment),
                   ZL_STAGE_OF_STATE, values, slab * sharded->weights.slab_elements);
    zl_scope_unwind(scope, mark, NULL);
  }
}
