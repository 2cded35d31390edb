// Normalization over the last dim.
#include "ops/ops.h"
#include "ops/rules.h"

static const zl_op rms_norm;

static zl_settings settings_of(const zl_call *call) {
  return (zl_settings){.eps = call->attributes.eps, .uncentered = call->op == &rms_norm};
}

static void rule(zl_scope *scope, zl_call *call) {
  static const char *const names[] = {"the input", "the weight", "the bias"};
  zl_require_rank(scope, call->inputs[0], 1, ZL_MAX_DIMS, names[0]);
  for (int i = 0; i < ZL_COUNT(names) && i < call->input_count && zl_ok(scope); i++) {
    zl_require_floating(scope, call->inputs[i], names[i]);
    if (i > 0)
      zl_require_shape(scope, call->inputs[i], ZL_SHAPE(call->shape.size[call->shape.rank - 1]),
                       names[i]);
  }
  if (!(call->attributes.eps >= 0)) zl_refuse(scope, "eps must not be negative");
}

static zl_tensor *forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *x = zl_as_rows(scope, call->inputs[0]);
  zl_tensor *weight = call->inputs[1] ? zl_packed(scope, call->inputs[1]) : NULL;
  zl_tensor *bias =
      call->input_count > 2 && call->inputs[2] ? zl_packed(scope, call->inputs[2]) : NULL;
  zl_tensor *out = zl_result(scope, call);
  zl_tensor *stats = zl_empty(scope, ZL_FLOAT32,
                              ZL_SHAPE(zl_shape_product(&call->shape, 0, call->shape.rank - 1), 2));
  const zl_settings settings = settings_of(call);
  ZL_RUN(scope, ZL_KERNEL_LAYER_NORM, &settings, zl_as_rows(scope, out), stats, x, weight, bias);
  zl_save(scope, call->node, x);
  zl_save(scope, call->node, stats);
  zl_save(scope, call->node, weight);
  return out;
}

static void backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_node *node = call->node;
  zl_tensor *x = zl_load(scope, node, 0);
  zl_tensor *stats = zl_load(scope, node, 1);
  zl_tensor *weight = zl_load(scope, node, 2);
  zl_settings settings = settings_of(call);
  zl_tensor *results[3] = {
      zl_wants(node, 0) ? zl_gradient_target(scope, node, 0, call->dtype, &settings.accumulate)
                        : zl_result(scope, call)};
  for (int i = 1; i < call->input_count; i++) {
    if (zl_wants(node, i)) results[i] = zl_gradient_target(scope, node, i, ZL_FLOAT32, NULL);
  }
  ZL_RUN(scope, ZL_KERNEL_LAYER_NORM_BACKWARD, &settings, zl_as_rows(scope, results[0]), results[1],
         results[2], zl_as_rows(scope, gradient), x, stats, weight);
  for (int i = 0; i < call->input_count; i++) {
    if (zl_wants(node, i)) zl_gradient_written(scope, node, i, results[i]);
  }
}

static const zl_op layer_norm = {
    "layer_norm",
    {ZL_INPUT,
     {.name = "weight", .type = ZL_ARG_TENSOR, .use = ZL_OPTIONAL},
     {.name = "bias", .type = ZL_ARG_TENSOR, .use = ZL_OPTIONAL},
     {"eps", ZL_ARG_NUMBER, ZL_OPTIONAL, ZL_FIELD(eps), 1e-5}},
    rule,
    forward,
    .backward = backward,
    .tiles = ZL_TILES_ROWS,
};

static const zl_op rms_norm = {
    "rms_norm",
    {ZL_INPUT,
     {.name = "weight", .type = ZL_ARG_TENSOR, .use = ZL_OPTIONAL},
     {"eps", ZL_ARG_NUMBER, ZL_OPTIONAL, ZL_FIELD(eps), 1e-6}},
    rule,
    forward,
    .backward = backward,
    .tiles = ZL_TILES_ROWS,
};

const zl_op *const zl_norm_ops[] = {&layer_norm, &rms_norm, NULL};
