// Pointwise ops of two or three tensors, all but SwiGLU with broadcasting.
#include "ops/ops.h"
#include "ops/rules.h"
#include "tensor/initializer.h"

static bool compares(zl_kernel kernel) {
  return kernel >= ZL_KERNEL_EQ && kernel <= ZL_KERNEL_GE;
}

static zl_dtype operand_dtype(zl_kernel kernel, const zl_tensor *a, const zl_tensor *b) {
  const zl_dtype dtype = zl_operands_dtype(a, b);
  return dtype == ZL_INT64 && (kernel == ZL_KERNEL_DIV || kernel == ZL_KERNEL_POW) ? ZL_FLOAT32
                                                                                   : dtype;
}

static zl_tensor *fit(zl_scope *scope, zl_tensor *tensor, zl_dtype dtype, zl_shape shape) {
  if (tensor->dtype != dtype) tensor = zl_copy_as(scope, tensor, dtype);
  return tensor && zl_shape_equal(&tensor->shape, &shape) ? tensor
                                                          : zl_broadcast(scope, tensor, shape);
}

zl_tensor *zl_binary(zl_scope *scope, zl_kernel kernel, zl_tensor *a, zl_tensor *b) {
  if (!zl_ok(scope)) return NULL;
  const zl_shape shape = zl_broadcast_shapes(scope, &a->shape, &b->shape);
  const zl_dtype dtype = operand_dtype(kernel, a, b);
  zl_tensor *out = zl_empty(scope, compares(kernel) ? ZL_BOOL : dtype, shape);
  // Kernels read floats of any width, so a number keeps its precision.
  a = fit(scope, a, zl_dtype_is_floating(a->dtype) ? a->dtype : dtype, shape);
  b = fit(scope, b, zl_dtype_is_floating(b->dtype) ? b->dtype : dtype, shape);
  ZL_RUN(scope, kernel, NULL, out, a, b);
  return out;
}

static void rule(zl_scope *scope, zl_call *call) {
  call->shape = zl_broadcast_shapes(scope, &call->inputs[0]->shape, &call->inputs[1]->shape);
  call->dtype = operand_dtype(call->op->kernel, call->inputs[0], call->inputs[1]);
  if (compares(call->op->kernel)) call->dtype = ZL_BOOL;
}

static zl_tensor *forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *a = call->inputs[0];
  zl_tensor *b = call->inputs[1];
  if (zl_tensor_is_meta(a) || zl_tensor_is_meta(b))
    return zl_meta_combine(scope, call->op->kernel, a, b);
  return zl_binary(scope, call->op->kernel, a, b);
}

// Saves only the operands that the wanted gradients need.
static zl_tensor *forward_saving(zl_scope *scope, const zl_call *call) {
  const zl_kernel kernel = call->op->kernel;
  const bool linear_in_a = kernel == ZL_KERNEL_MUL || kernel == ZL_KERNEL_DIV;
  zl_save(scope, call->node, !linear_in_a || zl_wants(call->node, 1) ? call->inputs[0] : NULL);
  zl_save(scope, call->node,
          kernel != ZL_KERNEL_MUL || zl_wants(call->node, 0) ? call->inputs[1] : NULL);
  return forward(scope, call);
}

static zl_tensor *is_zero(zl_scope *scope, zl_tensor *x) {
  return zl_binary(scope, ZL_KERNEL_EQ, x, zl_number(scope, 0));
}

// Where the formula would give 0 * infinity, the limit is 0.
static zl_tensor *power_slope(zl_scope *scope, int input, zl_tensor *a, zl_tensor *b) {
  if (input == 0) {
    zl_tensor *lower = zl_binary(scope, ZL_KERNEL_POW, a, zl_sub(scope, b, zl_number(scope, 1)));
    return zl_where(scope, is_zero(scope, b), zl_number(scope, 0), zl_mul(scope, b, lower));
  }
  zl_tensor *base = zl_where(scope, is_zero(scope, a), zl_number(scope, 1), a);
  return zl_mul(scope, zl_binary(scope, ZL_KERNEL_POW, a, b), zl_unary(scope, ZL_KERNEL_LOG, base));
}

// A tie is shared.
static zl_tensor *winner_share(zl_scope *scope, zl_kernel kernel, zl_tensor *own,
                               zl_tensor *other) {
  zl_tensor *wins =
      zl_binary(scope, kernel == ZL_KERNEL_MAXIMUM ? ZL_KERNEL_GT : ZL_KERNEL_LT, own, other);
  return zl_where(scope, zl_binary(scope, ZL_KERNEL_EQ, own, other), zl_number(scope, 0.5), wins);
}

static zl_tensor *input_gradient(zl_scope *scope, zl_kernel kernel, int input, zl_tensor *dy,
                                 zl_tensor *const saved[2]) {
  switch (kernel) {
    case ZL_KERNEL_MUL:
      return zl_mul(scope, dy, saved[1 - input]);
    case ZL_KERNEL_DIV:
      dy = zl_div(scope, dy, saved[1]);
      return input == 0 ? dy
                        : zl_unary(scope, ZL_KERNEL_NEG,
                                   zl_mul(scope, dy, zl_div(scope, saved[0], saved[1])));
    case ZL_KERNEL_POW:
      return zl_mul(scope, dy, power_slope(scope, input, saved[0], saved[1]));
    default:
      return zl_mul(scope, dy, winner_share(scope, kernel, saved[input], saved[1 - input]));
  }
}

static void add_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  if (zl_wants(call->node, 0)) zl_give_summed(scope, call, 0, gradient);
  if (!zl_wants(call->node, 1)) return;
  if (call->op->kernel == ZL_KERNEL_SUB) gradient = zl_unary(scope, ZL_KERNEL_NEG, gradient);
  zl_give_summed(scope, call, 1, gradient);
}

static void backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_tensor *saved[2];
  for (int i = 0; i < 2; i++) saved[i] = zl_load(scope, call->node, i);
  for (int i = 0; i < 2; i++) {
    if (zl_wants(call->node, i))
      zl_give_summed(scope, call, i, input_gradient(scope, call->op->kernel, i, gradient, saved));
  }
}

static void where_rule(zl_scope *scope, zl_call *call) {
  zl_tensor *const *inputs = call->inputs;
  zl_require_dtype(scope, inputs[0], ZL_BOOL, "the condition");
  const zl_shape values = zl_broadcast_shapes(scope, &inputs[1]->shape, &inputs[2]->shape);
  call->shape = zl_broadcast_shapes(scope, &inputs[0]->shape, &values);
  call->dtype = inputs[1]->dtype == inputs[2]->dtype ? inputs[1]->dtype
                                                     : zl_operands_dtype(inputs[1], inputs[2]);
}

static zl_tensor *where_forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *const *inputs = call->inputs;
  zl_tensor *out = zl_result(scope, call);
  ZL_RUN(scope, ZL_KERNEL_WHERE, NULL, out, fit(scope, inputs[0], ZL_BOOL, call->shape),
         fit(scope, inputs[1], call->dtype, call->shape),
         fit(scope, inputs[2], call->dtype, call->shape));
  zl_save(scope, call->node, inputs[0]);
  return out;
}

static void where_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_tensor *condition = zl_load(scope, call->node, 0);
  zl_tensor *zero = zl_number(scope, 0);
  if (zl_wants(call->node, 1))
    zl_give_summed(scope, call, 1, zl_where(scope, condition, gradient, zero));
  if (zl_wants(call->node, 2))
    zl_give_summed(scope, call, 2, zl_where(scope, condition, zero, gradient));
}

#define OPERAND(label) \
  { .name = (label), .type = ZL_ARG_OPERAND }

static const zl_op where = {"where",
                            {ZL_TENSOR("condition"), OPERAND("input"), OPERAND("other")},
                            where_rule,
                            where_forward,
                            .backward = where_backward,
                            .tiles = ZL_TILES_POINTWISE};

zl_tensor *zl_where(zl_scope *scope, zl_tensor *condition, zl_tensor *a, zl_tensor *b) {
  return ZL_APPLY(scope, &where, NULL, condition, a, b);
}

static void swiglu_rule(zl_scope *scope, zl_call *call) {
  zl_require_floating(scope, call->inputs[0], "gate");
  zl_require_floating(scope, call->inputs[1], "up");
  zl_require_shape(scope, call->inputs[1], call->shape, "up, like gate,");
  call->dtype = zl_arithmetic_dtype(call->inputs[0]->dtype, call->inputs[1]->dtype);
}

static zl_tensor *swiglu_forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *out = zl_result(scope, call);
  ZL_RUN(scope, ZL_KERNEL_SWIGLU, NULL, zl_as_vector(scope, out),
         zl_as_vector(scope, call->inputs[0]), zl_as_vector(scope, call->inputs[1]));
  for (int i = 0; i < 2; i++) zl_save(scope, call->node, call->inputs[i]);
  return out;
}

static void swiglu_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_tensor *saved[2], *results[2];
  for (int i = 0; i < 2; i++) {
    saved[i] = zl_as_vector(scope, zl_load(scope, call->node, i));
    results[i] = zl_result(scope, call);
  }
  ZL_RUN(scope, ZL_KERNEL_SWIGLU_BACKWARD, NULL, zl_as_vector(scope, results[0]),
         zl_as_vector(scope, results[1]), zl_as_vector(scope, gradient), saved[0], saved[1]);
  for (int i = 0; i < 2; i++) {
    if (zl_wants(call->node, i)) zl_give(scope, call->node, i, results[i]);
  }
}

static const zl_op swiglu = {
    "swiglu",       {ZL_TENSOR("gate"), ZL_TENSOR("up")}, swiglu_rule,
    swiglu_forward, .backward = swiglu_backward,          .tiles = ZL_TILES_ALIKE};

#define BINARY(name, forward, backward, kernel, meta)                                  \
  &(const zl_op) {                                                                     \
    name, {OPERAND("input"), OPERAND("other")}, rule, forward, backward, kernel, meta, \
        ZL_TILES_POINTWISE                                                             \
  }
#define COMPARISON(name, id)                                                               \
  &(const zl_op) {                                                                         \
    name, {OPERAND("input"), OPERAND("other")}, rule, forward, .kernel = (id),             \
                                                               .tiles = ZL_TILES_POINTWISE \
  }

const zl_op *const zl_binary_ops[] = {
    BINARY("add", forward, add_backward, ZL_KERNEL_ADD, true),
    BINARY("sub", forward, add_backward, ZL_KERNEL_SUB, true),
    BINARY("mul", forward_saving, backward, ZL_KERNEL_MUL, true),
    BINARY("div", forward_saving, backward, ZL_KERNEL_DIV, true),
    BINARY("pow", forward_saving, backward, ZL_KERNEL_POW, false),
    BINARY("maximum", forward_saving, backward, ZL_KERNEL_MAXIMUM, false),
    BINARY("minimum", forward_saving, backward, ZL_KERNEL_MINIMUM, false),
    COMPARISON("eq", ZL_KERNEL_EQ),
    COMPARISON("ne", ZL_KERNEL_NE),
    COMPARISON("lt", ZL_KERNEL_LT),
    COMPARISON("le", ZL_KERNEL_LE),
    COMPARISON("gt", ZL_KERNEL_GT),
    COMPARISON("ge", ZL_KERNEL_GE),
    &where,
    &swiglu,
    NULL,
};
