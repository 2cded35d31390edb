#include "tensor/panels.h"

#include <string.h>

#include "tensor/launch.h"

enum {
  LEAST_ROWS = 64,         // fewer are multiplied with no packing, or nearly
  CAPACITY_PER_PANELS = 8, // they stay for a whole stretch, and push other buffers out
  MOST_PANEL_BYTES = 64 << 20,
};

struct zl_panels {
  zl_panels *next;
  zl_tensor *weight, *packed;
  uint64_t version;
};

void zl_runtime_take_turn(zl_runtime *runtime, bool is_first, bool is_last) {
  runtime->turn = (zl_turn){runtime->turn.stretch + is_first, !is_last, !(is_first && is_last)};
  while (is_first && runtime->panels) {
    zl_panels *old = runtime->panels;
    runtime->panels = old->next;
    zl_tensor_release(old->weight);
    zl_tensor_release(old->packed);
    free(old);
  }
}

static int64_t bytes_of(const zl_tensor *tensor) {
  return zl_tensor_count(tensor) * zl_dtype_size(tensor->dtype);
}

static bool are_of(const zl_panels *panels, const zl_tensor *b) {
  const zl_tensor *weight = panels->weight;
  return weight->storage == b->storage && panels->version == b->storage->version &&
         weight->offset == b->offset && weight->dtype == b->dtype &&
         memcmp(weight->shape.size, b->shape.size, 3 * sizeof(int64_t)) == 0 &&
         memcmp(weight->stride + 1, b->stride + 1, 2 * sizeof(int64_t)) == 0;
}

static zl_tensor *pack(zl_scope *scope, zl_tensor *b, zl_dtype dtype, int64_t count) {
  zl_tensor *packed = zl_view_as(
      scope, zl_slice(scope, zl_empty(scope, dtype, ZL_SHAPE(count)), 0, 0, zl_tensor_count(b)),
      b->shape);
  ZL_RUN(scope, ZL_KERNEL_PACK, NULL, packed, b);
  zl_panels *panels = zl_ok(scope) ? zl_scope_allocate(scope, 1, sizeof *panels) : NULL;
  if (!panels) return NULL;
  *panels = (zl_panels){scope->runtime->panels, zl_tensor_retain(b), zl_tensor_retain(packed),
                        b->storage->version};
  scope->runtime->panels = panels;
  return packed;
}

zl_tensor *zl_panels_for(zl_scope *scope, const zl_tensor *out, const zl_tensor *a, zl_tensor *b) {
  zl_runtime *runtime = scope->runtime;
  if (!zl_ok(scope) || !(runtime->turn.more_follow || runtime->panels) ||
      runtime->backend != runtime->host || !b->storage->source || b->shape.size[0] != 1 ||
      zl_tensor_count(b) == 0 || zl_spans_slabs(b) || a->shape.size[1] < LEAST_ROWS ||
      a->storage->source || out->storage->source)
    return NULL;
  const bool is_paired = b->dtype == ZL_BFLOAT16 && runtime->backend->multiplies_bfloat16;
  const zl_dtype dtype = is_paired ? ZL_BFLOAT16 : ZL_FLOAT32;
  const int64_t count =
      zl_packed_depth(b->shape.size[1]) * zl_round_up(b->shape.size[2], ZL_PACKED_WIDTH);
  const int64_t capacity = zl_memory_get_stats(runtime->memory)->capacity;
  int64_t bytes = count * zl_dtype_size(dtype);
  if (bytes + bytes_of(out) + bytes_of(a) > capacity / 4) return NULL;
  for (const zl_panels *panels = runtime->panels; panels; panels = panels->next) {
    if (are_of(panels, b)) {
      zl_let_go(scope, zl_hold(scope, b));
      return panels->packed;
    }
    bytes += bytes_of(panels->packed);
  }
  const bool has_room = bytes <= zl_min(capacity / CAPACITY_PER_PANELS, MOST_PANEL_BYTES);
  return has_room && runtime->turn.more_follow ? pack(scope, b, dtype, count) : NULL;
}
