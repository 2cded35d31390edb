#include "chunk/update.h"

#include "tensor/launch.h"

zl_update *zl_update_create(zl_scope *scope, zl_kernel kernel, zl_tensor *weights,
                            zl_tensor *gradient, zl_tensor *state) {
  zl_update *update = zl_scope_allocate(scope, 1, sizeof *update);
  if (!update) return NULL;
  *update = (zl_update){.kernel = kernel,
                        .weights = zl_tensor_retain(weights),
                        .gradient = zl_tensor_retain(gradient),
                        .state = zl_tensor_retain(state)};
  return update;
}

void zl_update_release(zl_update *update) {
  if (!update) return;
  zl_tensor_release(update->weights);
  zl_tensor_release(update->gradient);
  zl_tensor_release(update->state);
  zl_tensor_release(update->rounded);
  free(update->pieces.items);
  free(update);
}

static void apply(zl_scope *scope, const zl_update *update, const zl_update_piece *piece) {
  const int64_t length = zl_tensor_count(update->weights);
  const int moments = update->kernel == ZL_KERNEL_ADAMW ? 2 : 1;
  zl_tensor *views[4] = {zl_slice(scope, update->weights, 0, piece->first, piece->count)};
  for (int i = 0; i < moments && update->state; i++)
    views[1 + i] = zl_slice(scope, update->state, 0, i * length + piece->first, piece->count);
  views[1 + moments] = zl_slice(scope, update->gradient, 0, piece->first, piece->count);
  zl_run(scope, update->kernel, &(zl_settings){.update = piece->rule}, views, 2 + moments);
}

// What ops will read afterwards.
static zl_buffer *result_of(const zl_update *update) {
  return (update->rounded ? update->rounded : update->weights)->storage->buffer;
}

// An update is done where its state lives: the gradient and weights are fewer bytes to move.
static bool is_for_host(const zl_runtime *runtime, const zl_update *update) {
  const zl_tensor *state = update->state ? update->state : update->rounded ? update->weights : NULL;
  if (runtime->backend == runtime->host || !state || zl_buffer_is_pinned(result_of(update)))
    return false;
  return zl_buffer_tier(state->storage->buffer) != runtime->backend->tier;
}

void zl_update_prepare(zl_scope *scope, const zl_update *update) {
  if (!update || !zl_ok(scope) || !is_for_host(scope->runtime, update)) return;
  zl_buffer_withhold(result_of(update), true);
  zl_check(scope, zl_buffer_evict(update->gradient->storage->buffer));
}

static void run(zl_scope *scope, zl_update *update) {
  // One use for all the pieces, so that nothing is sent away between them.
  zl_operand arrays[] = {{.tensor = update->weights, .access = ZL_WRITE},
                         {.tensor = update->state, .access = ZL_WRITE},
                         {.tensor = update->rounded, .access = ZL_WRITE},
                         {.tensor = update->gradient}};
  zl_pin pins[ZL_COUNT(arrays)];
  const zl_lane lane = scope->on_host ? ZL_LANE_HOST : ZL_LANE_COMPUTE;
  if (!zl_acquire(scope, lane, arrays, pins, ZL_COUNT(arrays))) return;
  const int64_t mark = zl_scope_mark(scope);
  while (update->done < update->pieces.count && zl_ok(scope)) {
    apply(scope, update, &update->pieces.items[update->done]);
    update->done += zl_ok(scope);
    zl_scope_unwind(scope, mark, NULL);
  }
  if (update->rounded) zl_store(scope, update->rounded, update->weights, false);
  zl_release(scope, lane, arrays, pins, ZL_COUNT(arrays));
}

void zl_update_settle(zl_scope *scope, zl_update **owed) {
  zl_update *update = *owed;
  if (!update || !zl_ok(scope)) return;
  scope->on_host = is_for_host(scope->runtime, update);
  run(scope, update);
  scope->on_host = false;
  zl_buffer_withhold(result_of(update), false);
  if (!zl_ok(scope)) return;
  zl_update_release(update);
  *owed = NULL;
}
