#include "tensor/op.h"

static void run_backward(zl_scope *scope, zl_node *node, zl_tensor *const *gradients) {
  const zl_call *call = node->state;
  call->op->backward(scope, call, gradients[0]);
}

static zl_tensor *run(zl_scope *scope, zl_call *call) {
  zl_runtime *runtime = scope->runtime;
  const zl_op *op = call->op;
  bool meta = false;
  for (int i = 0; i < call->input_count; i++) {
    if (!call->inputs[i] || !zl_tensor_is_meta(call->inputs[i])) continue;
    meta = true;
    if (!op->takes_meta) zl_require_values(scope, call->inputs[i]);
  }
  if (zl_ok(scope) && op->rule) op->rule(scope, call);
  if (zl_ok(scope)) zl_check(scope, zl_shape_check(&call->shape));
  if (op->backward && !meta && zl_dtype_is_floating(call->dtype) &&
      zl_tape_wants(runtime, call->inputs, call->input_count)) {
    call->node = zl_node_create(scope, op->name, run_backward, call->inputs, call->input_count, 1,
                                sizeof *call);
  }
  if (!zl_ok(scope)) return NULL;
  zl_context *context = runtime->context;
  const bool recording = context->recording;
  context->recording = false;
  const char *outer = runtime->running;
  if (!outer) runtime->running = op->name;
  zl_tensor *result = op->forward(scope, call);
  runtime->running = outer;
  context->recording = recording;
  if (call->node && zl_ok(scope)) {
    call->inputs = NULL;
    *(zl_call *)call->node->state = *call;
    zl_node_attach(call->node, 0, result);
  }
  zl_node_release(call->node);
  return result;
}

zl_tensor *zl_apply_locally(zl_scope *scope, const zl_op *op, const zl_attributes *attributes,
                            zl_tensor *const *inputs, int count) {
  if (!zl_ok(scope)) return NULL;
  zl_call call = {.op = op, .inputs = inputs, .input_count = count};
  if (attributes) call.attributes = *attributes;
  if (count > 0) {
    call.shape = inputs[0]->shape;
    call.dtype = inputs[0]->dtype;
  }
  const int64_t mark = zl_scope_mark(scope);
  zl_tensor *result = zl_scope_unwind(scope, mark, run(scope, &call));
  if (scope->status == ZL_INVALID || scope->status == ZL_NO_MEMORY ||
      scope->status == ZL_OVER_BUDGET)
    zl_set_message("%s: %s", op->name, zl_message());
  return result;
}

zl_tensor *zl_apply(zl_scope *scope, const zl_op *op, const zl_attributes *attributes,
                    zl_tensor *const *inputs, int count) {
  for (int i = 0; i < count && zl_ok(scope); i++) {
    if (zl_tensor_is_tiled(inputs[i]))
      return scope->runtime->apply_to_tiles(
          scope, op, attributes ? *attributes : (zl_attributes){0}, inputs, count);
  }
  return zl_apply_locally(scope, op, attributes, inputs, count);
}
