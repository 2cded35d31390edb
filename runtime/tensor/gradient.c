#include "tensor/gradient.h"

#include <assert.h>

#include "tensor/launch.h"

static zl_sink *sink_of(const zl_node *node, int input) {
  const zl_edge *edge = &node->inputs[input];
  return edge->node ? &edge->node->outputs[edge->output] : edge->sink;
}

static int64_t slab_count(const zl_scope *scope, const zl_sink *sink) {
  return zl_slabs_of(scope->runtime, &sink->shape).count;
}

static void replace(zl_sink *sink, zl_tensor *gradient, bool owned) {
  if (!gradient) return;
  zl_tensor_retain(gradient);
  zl_tensor_release(sink->gradient);
  sink->gradient = gradient;
  sink->owned = owned;
}

static bool is_writable(const zl_sink *sink) {
  const zl_tensor *gradient = sink->gradient;
  const zl_storage *storage = gradient->storage;
  return sink->owned ||
         (gradient->references == 1 && storage->references == 1 && !storage->source &&
          storage->count == zl_tensor_count(gradient) && zl_tensor_is_contiguous(gradient));
}

static void make_writable(zl_scope *scope, zl_sink *sink, bool wide) {
  const zl_dtype dtype = wide ? ZL_FLOAT32 : sink->gradient ? sink->gradient->dtype : sink->dtype;
  if (!sink->gradient) {
    replace(sink, zl_empty(scope, dtype, sink->shape), true);
  } else if (is_writable(sink) && sink->gradient->dtype == dtype) {
    sink->owned = true;
  } else {
    replace(sink, zl_copy_as(scope, sink->gradient, dtype), true);
  }
}

void zl_sink_complete(zl_scope *scope, zl_sink *sink) {
  const int64_t size = sink->shape.size[sink->dim];
  const int64_t end = sink->given.first + sink->given.count;
  if (sink->partial && sink->given.count < size) {
    make_writable(scope, sink, false);
    zl_fill(scope, zl_slice(scope, sink->gradient, sink->dim, 0, sink->given.first), 0);
    zl_fill(scope, zl_slice(scope, sink->gradient, sink->dim, end, size - end), 0);
  }
  sink->partial = false;
}

static zl_tensor *take_slab(zl_scope *scope, zl_sink *sink, int64_t slab, bool wide,
                            bool *accumulate) {
  assert(!zl_ok(scope) || slab <= sink->written);
  zl_sink_complete(scope, sink);
  make_writable(scope, sink, wide);
  *accumulate = slab < sink->written;
  sink->written = zl_max(sink->written, slab + 1);
  return zl_slab(scope, sink->gradient, slab);
}

// Dividing by a power of two is exact and keeps infinities, so nothing later knows of the scale.
static void unscale(zl_scope *scope, zl_sink *sink, int64_t end) {
  const double scale = scope->runtime->pass->scale;
  for (; scale != 1 && sink->unscaled < zl_min(end, sink->written); sink->unscaled++) {
    make_writable(scope, sink, true);
    zl_tensor *slab = zl_slab(scope, sink->gradient, sink->unscaled);
    zl_tensor *factor = zl_filled(scope, ZL_FLOAT32, (zl_shape){0}, 1 / scale);
    if (slab)
      ZL_RUN(scope, ZL_KERNEL_MUL, NULL, slab, slab, zl_broadcast(scope, factor, slab->shape));
  }
}

static void hand_over(zl_scope *scope, zl_sink *sink, int64_t end) {
  zl_source *source = sink->leaf->storage->source;
  unscale(scope, sink, end);
  for (; sink->done < end && zl_ok(scope); sink->done++) {
    source->methods->gradient_done(source, scope, sink->done, sink->done < sink->written);
  }
}

static void slab_written(zl_scope *scope, zl_sink *sink, int64_t slab) {
  const zl_tensor *leaf = sink->leaf;
  if (leaf && zl_tensor_is_sharded(leaf) && sink->uses == 1 && !leaf->gradient_hook)
    hand_over(scope, sink, slab + 1);
}

void zl_sink_add(zl_scope *scope, zl_sink *sink, zl_tensor *gradient) {
  if (!zl_ok(scope)) return;
  assert(zl_shape_equal(&gradient->shape, &sink->shape));
  zl_sink_complete(scope, sink);
  if (!sink->gradient) {
    replace(sink, zl_alias(scope, zl_as(scope, gradient, sink->dtype)), false);
    sink->written = slab_count(scope, sink);
  } else if (!is_writable(sink)) {
    zl_tensor *sum = zl_empty_like(scope, sink->gradient);
    ZL_RUN(scope, ZL_KERNEL_ADD, NULL, sum, sink->gradient, gradient);
    replace(sink, sum, true);
  } else {
    for (int64_t slab = 0; slab < slab_count(scope, sink); slab++) {
      bool accumulate = false;
      zl_tensor *target = take_slab(scope, sink, slab, false, &accumulate);
      zl_store(scope, target, zl_slab(scope, gradient, slab), accumulate);
      slab_written(scope, sink, slab);
    }
  }
}

void zl_give(zl_scope *scope, zl_node *node, int input, zl_tensor *gradient) {
  zl_sink_add(scope, sink_of(node, input), gradient);
}

static bool is_same_view(const zl_tensor *a, const zl_tensor *b) {
  bool same = a && a->storage == b->storage && a->offset == b->offset && a->dtype == b->dtype;
  for (int dim = 0; same && dim < b->shape.rank; dim++)
    same = b->shape.size[dim] == 1 || a->stride[dim] == b->stride[dim];
  return same;
}

// The gradient of the sink's shape of which this slice is already a view, or NULL.
static zl_tensor *surrounding(zl_scope *scope, const zl_sink *sink, int64_t start,
                              const zl_tensor *slice) {
  const int64_t count = zl_shape_count(&sink->shape);
  if (slice->storage->source || slice->storage->count != count || slice->dtype != sink->dtype)
    return NULL;
  zl_tensor *whole = zl_view_as(scope, zl_storage_range(scope, slice, 0, count), sink->shape);
  return is_same_view(zl_slice(scope, whole, sink->dim, start, 0), slice) ? whole : NULL;
}

void zl_give_slice(zl_scope *scope, zl_node *node, int input, int dim, int64_t start,
                   zl_tensor *gradient) {
  if (!zl_ok(scope)) return;
  zl_sink *sink = sink_of(node, input);
  const int64_t length = gradient->shape.size[dim];
  if (!sink->gradient && !sink->leaf) {
    sink->partial = true;
    sink->dim = dim;
    sink->given = (zl_range){start, 0};
    sink->written = slab_count(scope, sink);
    replace(sink, surrounding(scope, sink, start, gradient), false);
  }
  const zl_range given = sink->given;
  if (!sink->partial || sink->dim != dim ||
      (start + length != given.first && start != given.first + given.count)) {
    zl_tensor *whole = zl_gradient(scope, node, input, false);
    zl_store(scope, zl_slice(scope, whole, dim, start, length), gradient, true);
    return;
  }
  sink->given = (zl_range){zl_min(start, given.first), given.count + length};
  if (sink->gradient && is_same_view(zl_slice(scope, sink->gradient, dim, start, 0), gradient))
    return;
  make_writable(scope, sink, false);
  zl_store(scope, zl_slice(scope, sink->gradient, dim, start, length), gradient, false);
}

static bool is_another_input(const zl_node *node, int input) {
  for (int i = 0; i < node->input_count; i++) {
    if (i != input && zl_wants(node, i) && sink_of(node, i) == sink_of(node, input)) return true;
  }
  return false;
}

// Adding in the kernel rounds otherwise than adding after it, so only the tape decides between
// them.
zl_tensor *zl_gradient_target(zl_scope *scope, zl_node *node, int input, zl_dtype dtype,
                              bool *accumulate) {
  zl_sink *sink = sink_of(node, input);
  const int64_t slabs = slab_count(scope, sink);
  const bool is_direct = (sink->dtype == dtype || sink->dtype == ZL_FLOAT32) &&
                         (accumulate || sink->written == 0) && (!sink->leaf || slabs == 1) &&
                         !is_another_input(node, input);
  if (accumulate) *accumulate = is_direct && sink->written > 0;
  if (!is_direct) return zl_empty(scope, dtype, sink->shape);
  zl_sink_complete(scope, sink);
  make_writable(scope, sink, false);
  sink->written = slabs;
  return zl_alias(scope, sink->gradient);
}

void zl_gradient_written(zl_scope *scope, zl_node *node, int input, zl_tensor *target) {
  zl_sink *sink = sink_of(node, input);
  if (zl_ok(scope) && sink->gradient && sink->gradient->storage == target->storage) {
    slab_written(scope, sink, 0);
  } else {
    zl_sink_add(scope, sink, target);
  }
}

void zl_pass_on(zl_scope *scope, zl_node *node, zl_tensor *const *gradients) {
  zl_give(scope, node, 0, gradients[0]);
}

zl_tensor *zl_gradient(zl_scope *scope, zl_node *node, int input, bool wide) {
  zl_sink *sink = sink_of(node, input);
  for (int64_t slab = 0; slab < slab_count(scope, sink); slab++) {
    bool accumulate = false;
    zl_tensor *target = take_slab(scope, sink, slab, wide, &accumulate);
    if (!accumulate) zl_fill(scope, target, 0);
  }
  return zl_alias(scope, sink->gradient);
}

zl_tensor *zl_gradient_slab(zl_scope *scope, zl_node *node, int input, int64_t slab,
                            bool *accumulate) {
  return take_slab(scope, sink_of(node, input), slab, true, accumulate);
}

void zl_gradient_slab_written(zl_scope *scope, zl_node *node, int input, int64_t slab) {
  slab_written(scope, sink_of(node, input), slab);
}

static void run_hook(zl_scope *scope, zl_sink *sink) {
  zl_callback *hook = sink->leaf->gradient_hook;
  zl_tensor *gradient = zl_copy(scope, sink->gradient);
  zl_tensor *replacement = NULL;
  if (!zl_ok(scope)) return;
  gradient->spec = sink->leaf->spec;
  hook->call(hook, scope, &gradient, 1, &replacement, 1);
  if (!replacement) replacement = gradient;
  if (zl_tensor_is_tiled(replacement) && !zl_spec_equal(&replacement->spec, &sink->leaf->spec))
    zl_refuse(scope, "a hook on %s returned a gradient that is sharded in another way",
              zl_tensor_label(sink->leaf).chars);
  if (zl_ok(scope) && !zl_shape_equal(&replacement->shape, &sink->shape)) {
    zl_refuse(scope, "a hook on %s returned a gradient of shape %s, not %s",
              zl_tensor_label(sink->leaf).chars, zl_shape_text(&replacement->shape).chars,
              zl_shape_text(&sink->shape).chars);
  }
  make_writable(scope, sink, true);
  zl_store(scope, sink->gradient, replacement, false);
}

static void add_to_grad(zl_scope *scope, zl_sink *sink) {
  zl_tensor *leaf = sink->leaf;
  if (sink->gradient && leaf->grad) {
    zl_store(scope, leaf->grad, sink->gradient, true);
  } else if (sink->gradient) {
    make_writable(scope, sink, true);
    leaf->grad = zl_tensor_retain(zl_alias(scope, sink->gradient));
    if (leaf->grad) zl_buffer_set_kind(leaf->grad->storage->buffer, ZL_KIND_GRADIENT);
  }
  zl_sink_clear(sink);
}

void zl_sink_finish(zl_scope *scope, zl_sink *sink) {
  unscale(scope, sink, sink->written);
  if (sink->written > sink->done && sink->leaf->gradient_hook) run_hook(scope, sink);
  if (zl_tensor_is_sharded(sink->leaf)) {
    hand_over(scope, sink, slab_count(scope, sink));
    zl_sink_clear(sink);
    return;
  }
  sink->finished = true;
  for (; sink && sink->finished && !sink->earlier; sink = sink->later) {
    add_to_grad(scope, sink);
    if (sink->later) sink->later->earlier = NULL;
  }
}

void zl_sink_clear(zl_sink *sink) {
  zl_tensor_release(sink->gradient);
  sink->gradient = NULL;
  sink->owned = sink->partial = false;
  sink->written = 0;
}
