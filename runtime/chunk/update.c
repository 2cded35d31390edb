#include "chunk/update.h"

#include "tensor/launch.h"
#include "tensor/pages.h"

zl_tensor *zl_moment_of(zl_scope *scope, const zl_tensor *state, int moment, int moments,
                        zl_range range) {
  if (!zl_ok(scope)) return NULL;
  return zl_slice(scope, state, 0, zl_tensor_count(state) / moments * moment + range.first,
                  range.count);
}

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

static bool is_same_rule(const zl_update_rule *a, const zl_update_rule *b) {
  return a->lr == b->lr && a->weight_decay == b->weight_decay && a->step == b->step;
}

// Those of its arrays that have pages are all cut alike.
static const zl_tensor *pages_of(const zl_update *update) {
  if (update->state) return update->state;
  return update->rounded || !update->gradient ? update->weights : update->gradient;
}

static bool share_a_page(const zl_update *update, const zl_update_piece *piece, int64_t element) {
  return zl_buffer_at(pages_of(update), piece->range.first) ==
         zl_buffer_at(pages_of(update), element);
}

void zl_update_add(zl_scope *scope, zl_update *update, zl_range range, const zl_update_rule *rule) {
  for (zl_range page = {0}; update && zl_next_page(pages_of(update), range, &page);) {
    zl_update_piece *last =
        update->pieces.count ? &update->pieces.items[update->pieces.count - 1] : NULL;
    if (last && last->range.first + last->range.count == page.first &&
        is_same_rule(&last->rule, rule) && share_a_page(update, last, page.first)) {
      last->range.count += page.count;
    } else if (zl_check(scope, ZL_RESERVE(update->pieces, 1))) {
      ZL_PUSH(update->pieces) = (zl_update_piece){page, *rule};
    }
  }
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

// The kernel's views of a range. Returns their number.
static int views_of(zl_scope *scope, const zl_update *update, zl_range range, zl_tensor **views) {
  const int moments = update->kernel == ZL_KERNEL_ADAMW ? 2 : 1;
  int count = 0;
  views[count++] = zl_slice(scope, update->weights, 0, range.first, range.count);
  views[count++] =
      update->rounded ? zl_slice(scope, update->rounded, 0, range.first, range.count) : NULL;
  for (int i = 0; i < moments; i++)
    views[count++] = update->state ? zl_moment_of(scope, update->state, i, moments, range) : NULL;
  views[count++] =
      update->gradient ? zl_slice(scope, update->gradient, 0, range.first, range.count) : NULL;
  return count;
}

// What ops will read afterwards.
static zl_buffer *result_of(const zl_update *update) {
  return (update->rounded ? update->rounded : update->weights)->storage->buffer;
}

// The bytes that one page of it pins.
static int64_t room_needed(const zl_update *update) {
  enum { PAGES = 4 }; // the weights, two moments and the gradient
  zl_range page = {0};
  zl_next_page(pages_of(update), (zl_range){0, zl_tensor_count(update->weights)}, &page);
  return (PAGES * page.count + zl_tensor_count(update->weights)) * zl_dtype_size(ZL_FLOAT32);
}

// State that is all on the device is updated there. A device with little room is not streamed
// through, since nothing could overlap.
static bool is_for_host(const zl_runtime *runtime, const zl_update *update) {
  const zl_tensor *state = update->state ? update->state : update->rounded ? update->weights : NULL;
  if (runtime->backend == runtime->host || !state || zl_buffer_is_pinned(result_of(update)))
    return false;
  if (update->streams && 2 * room_needed(update) <= zl_memory_get_stats(runtime->memory)->capacity)
    return false;
  const zl_range all = {0, zl_tensor_count(state)};
  for (zl_range page = {0}; zl_next_page(state, all, &page);) {
    if (zl_buffer_tier(zl_buffer_at(state, page.first)) != runtime->backend->tier) return true;
  }
  return false;
}

void zl_update_start(zl_scope *scope, zl_update **owed) {
  const zl_update *update = *owed;
  if (!update || !zl_ok(scope)) return;
  if (update->overwrites && update->done == 0 && update->pieces.count > 0)
    zl_buffer_forget_contents(result_of(update));
  if (!is_for_host(scope->runtime, update)) return;
  if (!zl_memory_is_spilling(scope->runtime->ram, ZL_KIND_OPTIMIZER)) {
    zl_update_settle(scope, owed);
    return;
  }
  zl_buffer_withhold(result_of(update), ZL_BY_UPDATE, true);
  const zl_range all = {0, zl_tensor_count(update->weights)};
  for (zl_range page = {0}; update->gradient && zl_next_page(update->gradient, all, &page);)
    zl_check(scope, zl_buffer_evict(zl_buffer_at(update->gradient, page.first)));
}

// One use for the next pieces that share a page, so that nothing is sent away between them.
static void run_page(zl_scope *scope, zl_update *update) {
  const zl_update_piece *pieces = update->pieces.items;
  const zl_range first = pieces[update->done].range;
  zl_tensor *views[ZL_MAX_VIEWS];
  zl_operand arrays[ZL_MAX_VIEWS];
  zl_pin pins[ZL_MAX_VIEWS];
  const int count = views_of(scope, update, first, views);
  for (int i = 0; i < count; i++)
    arrays[i] = (zl_operand){.tensor = views[i], .access = i + 1 < count ? ZL_WRITE : ZL_READ};
  const zl_lane lane = scope->on_host ? ZL_LANE_UPDATES : ZL_LANE_COMPUTE;
  if (!zl_acquire(scope, lane, arrays, pins, count)) return;
  const int64_t mark = zl_scope_mark(scope);
  while (update->done < update->pieces.count && zl_ok(scope) &&
         share_a_page(update, &pieces[update->done], first.first)) {
    const zl_range range = pieces[update->done].range;
    views_of(scope, update, range, views);
    if (!update->gradient)
      views[count - 1] = zl_filled(scope, ZL_FLOAT32, ZL_SHAPE(range.count), 0);
    zl_run(scope, update->kernel, &(zl_settings){.update = pieces[update->done].rule}, views,
           count);
    update->done += zl_ok(scope);
    zl_scope_unwind(scope, mark, NULL);
  }
  zl_release(scope, lane, arrays, pins, count);
}

void zl_update_settle(zl_scope *scope, zl_update **owed) {
  zl_update *update = *owed;
  if (!update || !zl_ok(scope)) return;
  scope->on_host = is_for_host(scope->runtime, update);
  const int64_t mark = zl_scope_mark(scope);
  while (update->done < update->pieces.count && zl_ok(scope)) {
    run_page(scope, update);
    zl_scope_unwind(scope, mark, NULL);
  }
  scope->on_host = false;
  zl_buffer_withhold(result_of(update), ZL_BY_UPDATE, false);
  if (!zl_ok(scope)) return;
  zl_update_release(update);
  *owed = NULL;
}
