#include "tensor/gradient.h"

#include <assert.h>

#include "tensor/launch.h"

static zl_sink *sink_of(const zl_node *node, int input) {
  const zl_edge *edge = &node->inputs[input];
  return edge->node ? &edge->node->outputs[edge->output] : edge->leaf->sink;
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

static zl_tensor *take_slab(zl_scope *scope, zl_sink *sink, int64_t slab, bool wide,
                            bool *accumulate) {
  assert(!zl_ok(scope) || slab <= sink->written);
  make_writable(scope, sink, wide);
  *accumulate = slab < sink->written;
  sink->written = zl_max(sink->written, slab + 1);
  return zl_slab(scope, sink->gradient, slab);
}

// Dividing by a power of two is exact and keeps infinities, so nothing later knows of the scale.
static void unscale(zl_scope *scope, zl_sink *sink, int64_t end) {
  const double scale = scope->runtime->pass_scale;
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

void zl_sink_finish(zl_scope *scope, zl_sink *sink) {
  zl_tensor *leaf = sink->leaf;
  unscale(scope, sink, sink->written);
  if (sink->written > sink->done && leaf->gradient_hook) run_hook(scope, sink);
  if (zl_tensor_is_sharded(leaf)) {
    hand_over(scope, sink, slab_count(scope, sink));
  } else if (sink->gradient && leaf->grad) {
    zl_store(scope, leaf->grad, sink->gradient, true);
  } else if (sink->gradient) {
    make_writable(scope, sink, true);
    leaf->grad = zl_tensor_retain(zl_alias(scope, sink->gradient));
    if (leaf->grad) zl_buffer_set_kind(leaf->grad->storage->buffer, ZL_KIND_GRADIENT);
  }
  zl_sink_clear(sink);
}

void zl_sink_clear(zl_sink *sink) {
  zl_tensor_release(sink->gradient);
  sink->gradient = NULL;
  sink->owned = false;
  sink->written = 0;
}
