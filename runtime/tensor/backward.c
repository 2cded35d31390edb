#include "tensor/backward.h"

#include <string.h>

#include "tensor/gradient.h"
#include "tensor/launch.h"

typedef struct pass {
  ZL_ARRAY(zl_node *) nodes;
  ZL_ARRAY(zl_sink *) leaves;
  int64_t begun; // leaves whose source has been told of the pass
  zl_span *span; // the innermost that has been entered
} pass;

static void add_leaf(zl_scope *scope, pass *self, zl_tensor *leaf) {
  if (!leaf->sink) {
    if (!zl_check(scope, ZL_RESERVE(self->leaves, 1))) return;
    leaf->sink = zl_scope_allocate(scope, 1, sizeof *leaf->sink);
    if (!leaf->sink) return;
    *leaf->sink =
        (zl_sink){.shape = leaf->shape, .dtype = ZL_FLOAT32, .leaf = zl_tensor_retain(leaf)};
    ZL_PUSH(self->leaves) = leaf->sink;
  }
  leaf->sink->uses++;
  const zl_group *group = scope->runtime->round.group;
  if (group && zl_group_ranks(group).size > 1 && !zl_tensor_is_sharded(leaf) &&
      leaf->role == ZL_PARAMETER) {
    zl_refuse(scope,
              "z.accumulate deals micro-batches to %d ranks, but %s is not sharded, so its "
              "gradients would never be summed; call z.shard on its model",
              zl_group_ranks(group).size, zl_tensor_label(leaf).chars);
  }
}

static void add_node(zl_scope *scope, pass *self, zl_node *node) {
  if (node->in_pass || !zl_check(scope, ZL_RESERVE(self->nodes, 1))) return;
  node->in_pass = true;
  node->references++;
  ZL_PUSH(self->nodes) = node;
  zl_node_check_saved(scope, node);
}

static int newest_first(const void *a, const void *b) {
  return (*(zl_node *const *)a)->born > (*(zl_node *const *)b)->born ? -1 : 1;
}

// Finds the nodes and leaves, and refuses the pass before anything has changed.
static void survey(zl_scope *scope, pass *self, zl_node *root) {
  add_node(scope, self, root);
  for (int64_t next = 0; next < self->nodes.count && zl_ok(scope); next++) {
    const zl_node *node = self->nodes.items[next];
    for (int i = 0; i < node->input_count && zl_ok(scope); i++) {
      if (node->inputs[i].node) add_node(scope, self, node->inputs[i].node);
      const zl_tensor *leaf = node->inputs[i].leaf;
      if (leaf && !zl_shape_equal(&leaf->shape, &node->inputs[i].shape)) {
        zl_refuse(scope, "%s was laid out anew after %s had used it", zl_tensor_label(leaf).chars,
                  node->name);
      }
      if (node->inputs[i].leaf) add_leaf(scope, self, node->inputs[i].leaf);
    }
  }
  if (self->nodes.items)
    qsort(self->nodes.items, self->nodes.count, sizeof(zl_node *), newest_first);
}

static void begin_leaves(zl_scope *scope, pass *self) {
  for (; self->begun < self->leaves.count && zl_ok(scope); self->begun++) {
    zl_sink *sink = self->leaves.items[self->begun];
    if (!zl_tensor_is_sharded(sink->leaf)) continue;
    zl_source *source = sink->leaf->storage->source;
    sink->gradient = zl_tensor_retain(source->methods->gradient_begin(source, scope));
    sink->owned = true;
  }
}

static const zl_span *span_at_depth(const zl_span *span, int depth) {
  while (span && span->depth > depth) span = span->outer;
  return span;
}

static void notify(zl_scope *scope, zl_callback *callback) {
  if (zl_ok(scope)) callback->call(callback, scope, NULL, 0, NULL, 0);
}

// Leaves the spans that `target` is not inside, innermost first, and enters those that it is.
static void move_to_span(zl_scope *scope, pass *self, zl_span *target) {
  while (self->span && span_at_depth(target, self->span->depth) != self->span) {
    zl_span *left = self->span;
    self->span = zl_span_retain(left->outer);
    notify(scope, left->leave);
    zl_span_release(left);
  }
  for (int depth = self->span ? self->span->depth + 1 : 1; target && depth <= target->depth;
       depth++) {
    notify(scope, span_at_depth(target, depth)->enter);
  }
  zl_span_retain(target);
  zl_span_release(self->span);
  self->span = target;
}

static void run_backward(zl_scope *scope, zl_node *node) {
  bool reached = false;
  for (int i = 0; i < node->output_count; i++) reached |= node->outputs[i].gradient != NULL;
  zl_tensor **gradients =
      reached ? zl_scope_allocate(scope, node->output_count, sizeof(zl_tensor *)) : NULL;
  if (!gradients) return;
  for (int i = 0; i < node->output_count; i++) {
    zl_sink *sink = &node->outputs[i];
    zl_sink_complete(scope, sink);
    gradients[i] =
        sink->gradient
            ? zl_as(scope, sink->gradient, sink->dtype)
            : zl_filled(scope, zl_dtype_is_floating(sink->dtype) ? sink->dtype : ZL_FLOAT32,
                        sink->shape, 0);
  }
  char label[sizeof node->name + 16];
  const char *outer = scope->runtime->running;
  if (scope->runtime->profile.is_on) {
    stpcpy(stpcpy(label, node->name), " backward");
    scope->runtime->running = label;
  }
  if (zl_ok(scope)) node->backward(scope, node, gradients);
  scope->runtime->running = outer;
  free(gradients);
}

static void clear_outputs(zl_node *node) {
  for (int i = 0; i < node->output_count; i++) zl_sink_clear(&node->outputs[i]);
}

static void run_node(zl_scope *scope, zl_node *node, bool retain) {
  const int64_t mark = zl_scope_mark(scope);
  node->retained = retain;
  run_backward(scope, node);
  zl_scope_unwind(scope, mark, NULL);
  clear_outputs(node);
  for (int64_t i = 0; i < node->saved.count; i++) zl_forget(node, i);
  for (int i = 0; i < node->input_count && zl_ok(scope); i++) {
    zl_sink *sink = node->inputs[i].leaf ? node->inputs[i].leaf->sink : NULL;
    if (sink && --sink->uses == 0) zl_sink_finish(scope, sink);
  }
  zl_scope_unwind(scope, mark, NULL);
  if (retain) return;
  // The user's closures may hold the node's own result, a cycle that no collector can see.
  zl_callback_release(node->callback);
  zl_span_release(node->span);
  node->callback = NULL;
  node->span = NULL;
}

static void end(zl_scope *scope, pass *self) {
  move_to_span(scope, self, NULL);
  for (int64_t i = 0; i < self->nodes.count; i++) {
    clear_outputs(self->nodes.items[i]);
    self->nodes.items[i]->in_pass = false;
    zl_node_release(self->nodes.items[i]);
  }
  for (int64_t i = 0; i < self->leaves.count; i++) {
    zl_sink *sink = self->leaves.items[i];
    zl_source *source = sink->leaf->storage->source;
    if (i < self->begun && zl_tensor_is_sharded(sink->leaf))
      source->methods->gradient_end(source, scope);
    zl_sink_clear(sink);
    sink->leaf->sink = NULL;
    zl_tensor_release(sink->leaf);
    free(sink);
  }
  free(self->nodes.items);
  free(self->leaves.items);
}

// Small gradients vanish in float16, so a pass that reaches such a parameter is scaled up.
static void seed_pass(zl_scope *scope, const pass *self, zl_sink *start, zl_tensor *gradient) {
  zl_runtime *runtime = scope->runtime;
  runtime->pass_scale = 1;
  for (int64_t i = 0; i < self->leaves.count; i++) {
    const zl_tensor *leaf = self->leaves.items[i]->leaf;
    if (zl_tensor_is_sharded(leaf) && leaf->dtype == ZL_FLOAT16)
      runtime->pass_scale = runtime->loss_scale;
  }
  if (gradient && runtime->pass_scale == 1) {
    zl_sink_add(scope, start, gradient);
    return;
  }
  zl_tensor *seed = zl_filled(scope, ZL_FLOAT32, start->shape, runtime->pass_scale);
  if (gradient) ZL_RUN(scope, ZL_KERNEL_MUL, NULL, seed, seed, zl_as(scope, gradient, ZL_FLOAT32));
  zl_sink_add(scope, start, seed);
}

static void check_root(zl_scope *scope, const zl_tensor *root, const zl_tensor *gradient) {
  if (scope->runtime->in_backward || scope->runtime->segment_run) {
    zl_refuse(scope, "backward cannot run inside %s",
              scope->runtime->in_backward ? "another backward pass" : "z.recompute");
  } else if (!root->requires_grad) {
    zl_refuse(scope,
              "backward: this tensor depends on nothing that requires a gradient, or was made "
              "under z.no_grad");
  } else if (zl_tensor_is_tiled(root) && !gradient) {
    zl_refuse(scope, "backward: a sharded tensor needs a gradient: this rank's tile of it");
  } else if (!gradient && zl_tensor_count(root) != 1) {
    zl_refuse(
        scope,
        "backward: a tensor of shape %s needs a gradient of that shape; or call sum or mean first",
        zl_shape_text(&root->shape).chars);
  } else if (gradient && !zl_shape_equal(&gradient->shape, &root->shape)) {
    zl_refuse(scope, "backward: the gradient's shape is %s, and the tensor's %s",
              zl_shape_text(&gradient->shape).chars, zl_shape_text(&root->shape).chars);
  }
}

void zl_backward_pass(zl_scope *scope, zl_tensor *root, zl_tensor *gradient, bool retain) {
  zl_runtime *runtime = scope->runtime;
  check_root(scope, root, gradient);
  // A node in front of the root, so that a root which is itself a leaf is no special case.
  zl_node *start = zl_node_create(scope, "backward", zl_pass_on, &root, 1, 1, 0);
  if (!start) return;
  zl_span_release(start->span);
  start->span = NULL;
  start->outputs[0] = (zl_sink){.shape = root->shape, .dtype = ZL_FLOAT32};

  const bool recording = runtime->recording;
  runtime->recording = false;
  runtime->in_backward = true;
  pass self = {0};
  survey(scope, &self, start);
  seed_pass(scope, &self, &start->outputs[0], gradient);
  begin_leaves(scope, &self);
  for (int64_t i = 0; i < self.nodes.count && zl_ok(scope); i++) {
    move_to_span(scope, &self, self.nodes.items[i]->span);
    if (zl_ok(scope)) run_node(scope, self.nodes.items[i], retain);
  }
  end(scope, &self);
  runtime->in_backward = false;
  runtime->recording = recording;
  clear_outputs(start);
  zl_node_release(start);
}
