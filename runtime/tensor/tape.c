#include "tensor/tape.h"

#include <stdio.h>

#include "tensor/recompute.h"

bool zl_tape_wants(const zl_runtime *runtime, zl_tensor *const *inputs, int count) {
  for (int i = 0; i < count && runtime->context->recording; i++) {
    if (inputs[i] && inputs[i]->requires_grad) return true;
  }
  return false;
}

static zl_edge edge_to(zl_tensor *input) {
  if (!input) return (zl_edge){0};
  zl_edge edge = {.node = input->node, .output = input->output, .shape = input->shape};
  if (input->node) {
    input->node->references++;
  } else if (input->requires_grad) {
    edge.leaf = zl_tensor_add_user(input);
  }
  return edge;
}

zl_node *zl_node_create(zl_scope *scope, const char *name, zl_backward *backward,
                        zl_tensor *const *inputs, int input_count, int output_count,
                        size_t state_size) {
  for (int i = 0; i < input_count; i++) {
    if (inputs[i]) zl_segment_check_input(scope, inputs[i]->node);
  }
  zl_node *node = zl_scope_allocate(
      scope, 1,
      sizeof *node + input_count * sizeof(zl_edge) + output_count * sizeof(zl_sink) + state_size);
  if (!node) return NULL;
  zl_runtime *runtime = scope->runtime;
  node->references = 1;
  node->runtime = runtime;
  node->born = ++runtime->clock;
  snprintf(node->name, sizeof node->name, "%s", name);
  node->backward = backward;
  node->span = zl_span_retain(runtime->context->span);
  node->stretch = runtime->context->micro_batch->stretch;
  node->input_count = input_count;
  node->output_count = output_count;
  node->inputs = (zl_edge *)(node + 1);
  node->outputs = (zl_sink *)(node->inputs + input_count);
  node->state = node->outputs + output_count;
  for (int i = 0; i < input_count; i++) node->inputs[i] = edge_to(inputs[i]);
  runtime->live_nodes++;
  return node;
}

// A loop, since a tape can be far longer than the stack is deep.
void zl_node_release(zl_node *node) {
  if (!node || --node->references > 0) return;
  while (node) {
    zl_node *next = node->next_released;
    for (int i = 0; i < node->input_count; i++) {
      zl_node *input = node->inputs[i].node;
      zl_tensor_drop_user(node->inputs[i].leaf);
      if (!input || --input->references > 0) continue;
      input->next_released = next;
      next = input;
    }
    node->retained = false;
    for (int64_t i = 0; i < node->saved.count; i++) zl_forget(node, i);
    zl_callback_release(node->callback);
    zl_span_release(node->span);
    node->runtime->live_nodes--;
    free(node->saved.items);
    free(node);
    node = next;
  }
}

void zl_node_attach(zl_node *node, int output, zl_tensor *tensor) {
  node->outputs[output] = (zl_sink){.shape = tensor->shape, .dtype = tensor->dtype};
  if (!zl_dtype_is_floating(tensor->dtype)) return;
  node->references++;
  tensor->node = node;
  tensor->output = output;
  tensor->requires_grad = true;
}

void zl_save(zl_scope *scope, zl_node *node, zl_tensor *tensor) {
  if (!node || !zl_ok(scope) || !zl_check(scope, ZL_RESERVE(node->saved, 1))) return;
  zl_saved *saved = &ZL_PUSH(node->saved);
  *saved = (zl_saved){0};
  if (!tensor || zl_segment_save(scope, tensor, saved)) return;
  // An alias has no node, so saving a result makes no cycle.
  saved->tensor = zl_tensor_retain(zl_alias(scope, tensor));
  saved->version = tensor->storage->version;
}

static void check(zl_scope *scope, const zl_node *node, const zl_saved *saved) {
  if (saved->spent) {
    zl_refuse(scope,
              "backward has already passed this %s and freed what it saved; give the first "
              "backward { retain_graph = true }",
              node->name);
  } else if (saved->tensor && saved->tensor->storage->version != saved->version) {
    zl_refuse(scope, "%s saved %s for backward, and it has been written since", node->name,
              zl_tensor_label(saved->tensor).chars);
  }
}

void zl_node_check_saved(zl_scope *scope, const zl_node *node) {
  for (int64_t i = 0; i < node->saved.count; i++) check(scope, node, &node->saved.items[i]);
}

zl_tensor *zl_load(zl_scope *scope, zl_node *node, int64_t position) {
  zl_saved *saved = &node->saved.items[position];
  if (saved->segment) zl_segment_restore(scope, saved);
  check(scope, node, saved);
  return zl_scope_adopt(scope, zl_tensor_retain(saved->tensor));
}

void zl_forget(zl_node *node, int64_t position) {
  zl_saved *saved = &node->saved.items[position];
  if (node->retained || (!saved->tensor && !saved->segment)) return;
  zl_tensor_release(saved->tensor);
  if (saved->segment) zl_segment_forget(saved);
  *saved = (zl_saved){.spent = true};
}

zl_context *zl_span_begin(zl_scope *scope, zl_callback *enter, zl_callback *leave) {
  zl_span *span = zl_scope_allocate(scope, 1, sizeof *span);
  zl_context *context = NULL;
  if (!span || !zl_check(scope, zl_context_create(scope->runtime->context, &context))) {
    zl_callback_release(enter);
    zl_callback_release(leave);
    free(span);
    return NULL;
  }
  zl_span *outer = context->span;
  *span = (zl_span){.references = 1,
                    .outer = outer,
                    .depth = outer ? outer->depth + 1 : 1,
                    .enter = enter,
                    .leave = leave};
  context->span = span;
  return context;
}

zl_span *zl_span_retain(zl_span *span) {
  if (span) span->references++;
  return span;
}

void zl_span_release(zl_span *span) {
  while (span && --span->references == 0) {
    zl_span *outer = span->outer;
    zl_callback_release(span->enter);
    zl_callback_release(span->leave);
    free(span);
    span = outer;
  }
}
