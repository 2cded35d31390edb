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

void zl_update_settle(zl_scope *scope, zl_update **owed) {
  zl_update *update = *owed;
  if (!update) return;
  // One use for all the pieces, so that nothing is sent away between them.
  zl_operand arrays[] = {{.tensor = update->weights, .access = ZL_WRITE},
                         {.tensor = update->state, .access = ZL_WRITE},
                         {.tensor = update->gradient}};
  zl_pin pins[ZL_COUNT(arrays)];
  if (!zl_acquire(scope, ZL_LANE_COMPUTE, arrays, pins, ZL_COUNT(arrays))) return;
  const int64_t mark = zl_scope_mark(scope);
  while (update->done < update->pieces.count && zl_ok(scope)) {
    apply(scope, update, &update->pieces.items[update->done]);
    update->done += zl_ok(scope);
    zl_scope_unwind(scope, mark, NULL);
  }
  zl_release(scope, ZL_LANE_COMPUTE, arrays, pins, ZL_COUNT(arrays));
  if (update->done < update->pieces.count) return;
  zl_update_release(update);
  *owed = NULL;
}
