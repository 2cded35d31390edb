#include "tensor/recompute.h"

// One for each save in the segment, in order, dropped or not.
typedef struct slot {
  int64_t count;
  bool wanted;
  zl_tensor *tensor;
  uint64_t version;
} slot;

struct zl_segment {
  int64_t references;
  zl_callback *replay;
  uint64_t began, ended; // the first run, on the runtime's clock
  int64_t mode;
  ZL_ARRAY(slot) slots;
  ZL_ARRAY(zl_draw) draws; // other coroutines may have drawn between them
};

void zl_segment_release(zl_segment *segment) {
  if (!segment || --segment->references > 0) return;
  zl_callback_release(segment->replay);
  free(segment->slots.items);
  free(segment->draws.items);
  free(segment);
}

static zl_context *begin_run(zl_scope *scope, zl_segment *segment, bool replay) {
  zl_context *context = NULL;
  if (!zl_check(scope, zl_context_create(scope->runtime->context, &context))) return NULL;
  segment->references++;
  context->own.segment_run = (zl_segment_run){.outer = context->segment_run,
                                              .segment = segment,
                                              .replay = replay,
                                              .began = scope->runtime->clock};
  context->segment_run = &context->own.segment_run;
  return context;
}

zl_context *zl_segment_begin(zl_scope *scope, zl_callback *replay) {
  zl_segment *segment = zl_scope_allocate(scope, 1, sizeof *segment);
  if (!segment) {
    zl_callback_release(replay);
    return NULL;
  }
  *segment = (zl_segment){
      .references = 1, .replay = replay, .began = scope->runtime->clock, .ended = UINT64_MAX};
  segment->mode = scope->runtime->context->mode;
  zl_context *context = begin_run(scope, segment, false);
  zl_segment_release(segment);
  return context;
}

void zl_segment_end(const zl_runtime *runtime, const zl_context *context) {
  const zl_segment_run *run = &context->own.segment_run;
  if (run->segment && !run->replay) run->segment->ended = runtime->clock;
}

static void refuse_other_ops(zl_scope *scope) {
  zl_refuse(scope, "z.recompute: the function did not run the same ops the second time");
}

static void refill(zl_scope *scope, zl_segment_run *run, zl_tensor *tensor) {
  slot *next =
      run->saves < run->segment->slots.count ? &run->segment->slots.items[run->saves++] : NULL;
  if (!next || next->count != zl_tensor_count(tensor)) {
    refuse_other_ops(scope);
  } else if (next->wanted && !next->tensor) {
    next->tensor = zl_tensor_retain(zl_alias(scope, tensor));
    next->version = tensor->storage->version;
  }
}

bool zl_segment_save(zl_scope *scope, zl_tensor *tensor, zl_saved *saved) {
  zl_segment_run *run = scope->runtime->context->segment_run;
  if (!run) return false;
  zl_segment *segment = run->segment;
  if (run->replay) {
    refill(scope, run, tensor);
    saved->spent = true; // a replay's own nodes are never run
    return true;
  }
  if (!zl_check(scope, ZL_RESERVE(segment->slots, 1))) return true;
  const bool made_inside = tensor->storage->born > segment->began && tensor->role == ZL_PLAIN;
  ZL_PUSH(segment->slots) = (slot){.count = zl_tensor_count(tensor), .wanted = made_inside};
  if (made_inside) {
    segment->references++;
    *saved = (zl_saved){.segment = segment, .slot = segment->slots.count - 1};
  }
  return made_inside;
}

zl_draw zl_segment_draw(zl_scope *scope, zl_draw draw) {
  zl_segment_run *innermost = scope->runtime->context->segment_run;
  zl_segment_run *replay = innermost;
  while (replay && !replay->replay) replay = replay->outer;
  if (replay && replay->draws++ < replay->segment->draws.count)
    draw = replay->segment->draws.items[replay->draws - 1];
  for (zl_segment_run *run = innermost; run && run != replay; run = run->outer) {
    if (zl_check(scope, ZL_RESERVE(run->segment->draws, 1))) ZL_PUSH(run->segment->draws) = draw;
  }
  return draw;
}

static void replay(zl_scope *scope, zl_segment *segment) {
  zl_context *context = begin_run(scope, segment, true);
  if (!context) return;
  context->recording = true;
  context->mode = segment->mode;
  context->own.random = *context->random; // so that the stream outside does not move
  context->random = &context->own.random;
  scope->runtime->context = context;
  segment->replay->call(segment->replay, scope, NULL, 0, NULL, 0);
  scope->runtime->context = context->outer;
  // A module that has changed its mode draws other numbers.
  const zl_segment_run *run = context->segment_run;
  if (run->saves != segment->slots.count || run->draws != segment->draws.count)
    refuse_other_ops(scope);
  zl_context_release(context);
}

void zl_segment_restore(zl_scope *scope, zl_saved *saved) {
  if (zl_ok(scope) && !saved->segment->slots.items[saved->slot].tensor)
    replay(scope, saved->segment);
  if (!zl_ok(scope)) return;
  const slot *filled = &saved->segment->slots.items[saved->slot];
  const zl_saved restored = {.tensor = zl_tensor_retain(filled->tensor),
                             .version = filled->version};
  zl_segment_forget(saved);
  *saved = restored;
}

void zl_segment_forget(zl_saved *saved) {
  slot *own = &saved->segment->slots.items[saved->slot];
  zl_tensor_release(own->tensor);
  own->tensor = NULL;
  own->wanted = false;
  zl_segment_release(saved->segment);
}

// The segment being replayed, if the tensor is older than it.
static const zl_segment *replay_outside(const zl_runtime *runtime, const zl_tensor *tensor) {
  for (const zl_segment_run *run = runtime->context->segment_run; run; run = run->outer) {
    if (run->replay) return tensor->storage->born <= run->segment->began ? run->segment : NULL;
  }
  return NULL;
}

void zl_segment_check_read(zl_scope *scope, const zl_tensor *tensor) {
  const zl_segment *segment = replay_outside(scope->runtime, tensor);
  // Running statistics move on between the calls of a module, and that is their purpose.
  if (segment && tensor->storage->version > segment->ended && tensor->role != ZL_MODULE_BUFFER) {
    zl_refuse(scope, "z.recompute needs %s, which has been written since the forward pass",
              zl_tensor_label(tensor).chars);
  }
}

void zl_segment_check_input(zl_scope *scope, const zl_node *maker) {
  const zl_segment_run *run = scope->runtime->context->segment_run;
  while (run && !run->replay) run = run->outer;
  if (run && maker && maker->born > run->segment->began && maker->born <= run->began) {
    zl_refuse(scope,
              "z.recompute: the function uses a variable that has been assigned since the forward "
              "pass; pass it as an argument");
  }
}

bool zl_segment_has_written(const zl_runtime *runtime, const zl_tensor *tensor) {
  return replay_outside(runtime, tensor) != NULL;
}
