#include "tensor/backward.h"

#include <string.h>

#include "tensor/gradient.h"
#include "tensor/launch.h"
#include "tensor/panels.h"

typedef struct pass {
  zl_pass seen;
  zl_context *context;
  zl_node *start;
  ZL_ARRAY(zl_node *) nodes;
  int64_t next; // of those, to run
  ZL_ARRAY(zl_sink *) leaves;
  int64_t begun;    // leaves whose source has been told of the pass
  zl_span *span;    // the innermost that has been entered
  bool shares_node; // with an earlier pass
} pass;

static zl_sink *add_leaf(zl_scope *scope, pass *self, zl_tensor *leaf) {
  zl_sink *sink = leaf->sink;
  if (!sink || sink->pass != &self->seen) {
    zl_check(scope, ZL_RESERVE(self->leaves, 1));
    sink = zl_scope_allocate(scope, 1, sizeof *sink);
    if (!sink) return NULL;
    *sink = (zl_sink){.shape = leaf->shape,
                      .dtype = ZL_FLOAT32,
                      .leaf = zl_tensor_retain(leaf),
                      .pass = &self->seen,
                      .earlier = leaf->sink};
    if (leaf->sink) leaf->sink->later = sink;
    ZL_PUSH(self->leaves) = leaf->sink = sink;
  }
  sink->uses++;
  const zl_group *group = self->seen.round.group;
  if (group && zl_group_ranks(group).size > 1 && !zl_tensor_is_sharded(leaf) &&
      leaf->role == ZL_PARAMETER) {
    zl_refuse(scope,
              "z.accumulate deals micro-batches to %d ranks, but %s is not sharded, so its "
              "gradients would never be summed; call z.shard on its model",
              zl_group_ranks(group).size, zl_tensor_label(leaf).chars);
  }
  return sink;
}

static void add_node(zl_scope *scope, pass *self, zl_node *node) {
  self->shares_node |= node->pass && node->pass != &self->seen;
  if (node->pass || !zl_check(scope, ZL_RESERVE(self->nodes, 1))) return;
  node->pass = &self->seen;
  node->references++;
  ZL_PUSH(self->nodes) = node;
  zl_node_check_saved(scope, node);
}

static int newest_first(const void *a, const void *b) {
  return (*(zl_node *const *)a)->born > (*(zl_node *const *)b)->born ? -1 : 1;
}

// Finds the nodes and leaves, and refuses the pass before anything has changed.
static void survey(zl_scope *scope, pass *self) {
  add_node(scope, self, self->start);
  for (int64_t next = 0; next < self->nodes.count && zl_ok(scope); next++) {
    const zl_node *node = self->nodes.items[next];
    for (int i = 0; i < node->input_count && zl_ok(scope); i++) {
      if (node->inputs[i].node) add_node(scope, self, node->inputs[i].node);
      const zl_tensor *leaf = node->inputs[i].leaf;
      if (leaf && !zl_shape_equal(&leaf->shape, &node->inputs[i].shape)) {
        zl_refuse(scope, "%s was laid out anew after %s had used it", zl_tensor_label(leaf).chars,
                  node->name);
      }
      // It may have been frozen since, and then quantized or kept as halves.
      if (leaf && leaf->role == ZL_PARAMETER) zl_check(scope, zl_require_wide(leaf));
      if (leaf) node->inputs[i].sink = add_leaf(scope, self, node->inputs[i].leaf);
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

// Leaves the spans that `target` is not inside, innermost first.
static void leave_spans(zl_scope *scope, pass *self, const zl_span *target) {
  while (self->span && span_at_depth(target, self->span->depth) != self->span) {
    zl_span *left = self->span;
    self->span = zl_span_retain(left->outer);
    notify(scope, left->leave);
    zl_span_release(left);
  }
}

static void enter_spans(zl_scope *scope, pass *self, zl_span *target) {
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
    zl_sink *sink = node->inputs[i].sink;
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

static void switch_to(zl_runtime *runtime, pass *self) {
  runtime->pass = &self->seen;
  if (self->context) runtime->context = self->context;
}

static bool is_over(const pass *self) {
  return self->next == self->nodes.count;
}

static int64_t next_stretch(const pass *self) {
  return is_over(self) ? -1 : self->nodes.items[self->next]->stretch;
}

static void run_stretch(zl_scope *scope, pass *self, bool retain) {
  switch_to(scope->runtime, self);
  zl_node *const *nodes = self->nodes.items;
  const int64_t stretch = next_stretch(self);
  const zl_micro_batch *micro_batch = self->context->micro_batch;
  zl_profile *profile = scope->runtime->backend->profile;
  const double began = micro_batch->in_wave ? zl_profile_now(profile) : 0;
  while (next_stretch(self) == stretch && zl_ok(scope)) {
    zl_node *node = nodes[self->next++];
    enter_spans(scope, self, node->span);
    if (zl_ok(scope)) run_node(scope, node, retain);
    leave_spans(scope, self, is_over(self) ? NULL : nodes[self->next]->span);
  }
  zl_profile_add_turn(profile, began, "backward", micro_batch->index, stretch);
}

// The passes keep level by their stretches' numbers, in which all ranks agree. A rank may have no
// node in a stretch where another has one without a parameter.
static void take_turns(zl_scope *scope, pass *passes, int count, bool retain) {
  while (zl_ok(scope)) {
    int64_t stretch = -1;
    for (int i = 0; i < count; i++) stretch = zl_max(stretch, next_stretch(&passes[i]));
    if (stretch < 0) break;
    for (int i = 0; i < count && zl_ok(scope); i++) {
      if (count > 1) zl_runtime_take_turn(scope->runtime, i == 0, i == count - 1);
      if (next_stretch(&passes[i]) == stretch) run_stretch(scope, &passes[i], retain);
    }
  }
  if (count > 1) zl_runtime_take_turn(scope->runtime, true, true);
}

// Undoes all that was done for the pass. The later ones have ended.
static void end(zl_scope *scope, pass *self) {
  switch_to(scope->runtime, self);
  leave_spans(scope, self, NULL);
  for (int64_t i = 0; i < self->nodes.count; i++) {
    clear_outputs(self->nodes.items[i]);
    self->nodes.items[i]->pass = NULL;
    zl_node_release(self->nodes.items[i]);
  }
  for (int64_t i = 0; i < self->leaves.count; i++) {
    zl_sink *sink = self->leaves.items[i];
    zl_source *source = sink->leaf->storage->source;
    if (i < self->begun && zl_tensor_is_sharded(sink->leaf))
      source->methods->gradient_end(source, scope);
    zl_sink_clear(sink);
    sink->leaf->sink = sink->earlier;
    if (sink->earlier) sink->earlier->later = NULL;
    zl_tensor_release(sink->leaf);
    free(sink);
  }
  zl_node_release(self->start);
  zl_context_release(self->context);
  free(self->nodes.items);
  free(self->leaves.items);
}

// Small gradients vanish in float16, so a pass that reaches such a parameter is scaled up.
static void seed_pass(zl_scope *scope, pass *self, zl_tensor *gradient) {
  zl_sink *start = &self->start->outputs[0];
  for (int64_t i = 0; i < self->leaves.count; i++) {
    const zl_tensor *leaf = self->leaves.items[i]->leaf;
    if (zl_tensor_is_sharded(leaf) && leaf->dtype == ZL_FLOAT16)
      self->seen.scale = scope->runtime->loss_scale;
  }
  if (gradient && self->seen.scale == 1) {
    zl_sink_add(scope, start, gradient);
    return;
  }
  zl_tensor *seed = zl_filled(scope, ZL_FLOAT32, start->shape, self->seen.scale);
  if (gradient) ZL_RUN(scope, ZL_KERNEL_MUL, NULL, seed, seed, zl_as(scope, gradient, ZL_FLOAT32));
  zl_sink_add(scope, start, seed);
}

static void check_root(zl_scope *scope, const zl_tensor *root, const zl_tensor *gradient) {
  const zl_runtime *runtime = scope->runtime;
  if (runtime->pass || runtime->context->segment_run) {
    zl_refuse(scope, "backward cannot run inside %s",
              runtime->pass ? "another backward pass" : "z.recompute");
  } else if (runtime->context->micro_batch->in_wave) {
    zl_refuse(scope,
              "backward cannot run inside a wave, where it would change the order of the sums; "
              "return the loss, or use a wave of 1");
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

static void prepare(zl_scope *scope, pass *self, const zl_root *root) {
  *self = (pass){.seen = {++scope->runtime->clock, 1, root->context->micro_batch->round}};
  if (!zl_check(scope, zl_context_create(root->context, &self->context))) return;
  self->context->recording = false;
  switch_to(scope->runtime, self);
  // A node in front of the root, so that a root which is itself a leaf is no special case.
  self->start = zl_node_create(scope, "backward", zl_pass_on, &root->tensor, 1, 1, 0);
  if (!self->start) return;
  zl_span_release(self->start->span);
  self->start->span = NULL;
  self->start->outputs[0] = (zl_sink){.shape = root->tensor->shape, .dtype = ZL_FLOAT32};
  survey(scope, self);
}

// A node serves one pass at a time, so this stops before a pass that shares one with those before
// it. Returns how many it ran.
static int run_together(zl_scope *scope, pass *passes, const zl_root *roots, int most,
                        bool retain) {
  int count = 0;
  while (count < most && zl_ok(scope)) {
    prepare(scope, &passes[count], &roots[count]);
    if (passes[count].shares_node) {
      end(scope, &passes[count]);
      break;
    }
    count++;
  }
  for (int i = 0; i < count && zl_ok(scope); i++) {
    switch_to(scope->runtime, &passes[i]);
    seed_pass(scope, &passes[i], roots[i].gradient);
    begin_leaves(scope, &passes[i]);
  }
  take_turns(scope, passes, count, retain);
  for (int i = count - 1; i >= 0; i--) end(scope, &passes[i]);
  return count;
}

void zl_backward_passes(zl_scope *scope, const zl_root *roots, int count, bool retain) {
  zl_runtime *runtime = scope->runtime;
  for (int i = 0; i < count; i++) check_root(scope, roots[i].tensor, roots[i].gradient);
  pass *passes = zl_scope_allocate(scope, count, sizeof *passes);
  if (!passes) return;
  zl_context *caller = runtime->context;
  for (int done = 0; done < count && zl_ok(scope);)
    done += run_together(scope, passes, roots + done, count - done, retain);
  runtime->pass = NULL;
  runtime->context = caller;
  free(passes);
}
