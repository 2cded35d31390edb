#include "tensor/function.h"

#include "tensor/gradient.h"
#include "tensor/launch.h"

static void give_results(zl_scope *scope, zl_node *node, zl_tensor *const *results) {
  for (int i = 0; i < node->input_count && zl_ok(scope); i++) {
    if (!results[i] || !zl_wants(node, i)) continue;
    if (!zl_shape_equal(&results[i]->shape, &node->inputs[i].shape)) {
      zl_refuse(scope,
                "%s: backward returned a gradient of shape %s for argument %d, whose shape is %s",
                node->name, zl_shape_text(&results[i]->shape).chars, i + 1,
                zl_shape_text(&node->inputs[i].shape).chars);
    }
    zl_give(scope, node, i, results[i]);
  }
}

static void call_backward(zl_scope *scope, zl_node *node, zl_tensor *const *gradients) {
  if (!node->callback) {
    zl_refuse(
        scope,
        "backward has already passed this %s; give the first backward { retain_graph = true }",
        node->name);
    return;
  }
  const int argument_count = node->output_count + (int)node->saved.count;
  zl_tensor **arguments =
      zl_scope_allocate(scope, argument_count + node->input_count, sizeof(zl_tensor *));
  if (!arguments) return;
  zl_tensor **results = arguments + argument_count;
  // The user may write to a gradient, so it must be nothing else's.
  for (int i = 0; i < node->output_count; i++) {
    const bool shared =
        gradients[i]->storage->references > 1 || !zl_tensor_is_contiguous(gradients[i]);
    arguments[i] = shared ? zl_copy(scope, gradients[i]) : gradients[i];
  }
  for (int i = 0; i < node->saved.count; i++)
    arguments[node->output_count + i] = zl_load(scope, node, i);
  if (zl_ok(scope))
    node->callback->call(node->callback, scope, arguments, argument_count, results,
                         node->input_count);
  give_results(scope, node, results);
  free(arguments);
}

void zl_record_function(zl_scope *scope, const char *name, zl_callback *backward,
                        zl_tensor_list inputs, zl_tensor_list saved, zl_tensor_list outputs) {
  const zl_tensor_list lists[] = {inputs, saved, outputs};
  for (int list = 0; list < ZL_COUNT(lists); list++) {
    for (int i = 0; i < lists[list].count; i++) {
      if (zl_tensor_is_tiled(lists[list].items[i]))
        zl_refuse(scope,
                  "%s: a z.Function has no rule for sharded tensors; give it t:tile(), or "
                  "redistribute first",
                  name);
    }
  }
  zl_node *node =
      zl_tape_wants(scope->runtime, inputs.items, inputs.count)
          ? zl_node_create(scope, name, call_backward, inputs.items, inputs.count, outputs.count, 0)
          : NULL;
  if (node) {
    node->callback = backward;
  } else {
    zl_callback_release(backward);
  }
  for (int i = 0; i < saved.count; i++) zl_save(scope, node, saved.items[i]);
  for (int i = 0; i < outputs.count; i++) {
    outputs.items[i] = zl_alias(scope, outputs.items[i]);
    if (node && outputs.items[i]) zl_node_attach(node, i, outputs.items[i]);
  }
  zl_node_release(node);
}
