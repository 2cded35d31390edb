// Pointwise ops of one tensor.
#include "ops/ops.h"
#include "ops/rules.h"
#include "tensor/initializer.h"
#include "tensor/random.h"

zl_tensor *zl_unary(zl_scope *scope, zl_kernel kernel, zl_tensor *x) {
  zl_tensor *out = zl_empty_like(scope, x);
  ZL_RUN(scope, kernel, NULL, out, x);
  return out;
}

static void keep_integers(zl_scope *scope, zl_call *call) {
  (void)scope;
  call->dtype = zl_arithmetic_dtype(call->dtype, call->dtype);
}

static void make_float(zl_scope *scope, zl_call *call) {
  (void)scope;
  if (!zl_dtype_is_floating(call->dtype)) call->dtype = ZL_FLOAT32;
}

static zl_kernel kernel_of(const zl_call *call) {
  return call->attributes.approximate ? ZL_KERNEL_GELU_TANH : call->op->kernel;
}

static zl_tensor *forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *x = call->inputs[0];
  if (zl_tensor_is_meta(x)) return zl_meta_combine(scope, ZL_KERNEL_MUL, x, zl_number(scope, -1));
  return zl_unary(scope, kernel_of(call),
                  x->dtype == call->dtype ? x : zl_copy_as(scope, x, call->dtype));
}

static zl_tensor *forward_saving_input(zl_scope *scope, const zl_call *call) {
  zl_save(scope, call->node, call->inputs[0]);
  return forward(scope, call);
}

static zl_tensor *forward_saving_result(zl_scope *scope, const zl_call *call) {
  zl_tensor *result = forward(scope, call);
  zl_save(scope, call->node, result);
  return result;
}

static zl_tensor *one_minus(zl_scope *scope, zl_tensor *x) {
  return zl_sub(scope, zl_number(scope, 1), x);
}

// `saved` is the input or the result, as the op's forward chose.
static zl_tensor *input_gradient(zl_scope *scope, zl_kernel kernel, zl_tensor *dy,
                                 zl_tensor *saved) {
  switch (kernel) {
    case ZL_KERNEL_NEG:
      return zl_unary(scope, ZL_KERNEL_NEG, dy);
    case ZL_KERNEL_ABS:
      return zl_mul(scope, dy, zl_unary(scope, ZL_KERNEL_SIGN, saved));
    case ZL_KERNEL_EXP:
      return zl_mul(scope, dy, saved);
    case ZL_KERNEL_LOG:
      return zl_div(scope, dy, saved);
    case ZL_KERNEL_SQRT:
      return zl_div(scope, dy, zl_binary(scope, ZL_KERNEL_ADD, saved, saved));
    case ZL_KERNEL_SIN:
      return zl_mul(scope, dy, zl_unary(scope, ZL_KERNEL_COS, saved));
    case ZL_KERNEL_COS:
      return zl_unary(scope, ZL_KERNEL_NEG,
                      zl_mul(scope, dy, zl_unary(scope, ZL_KERNEL_SIN, saved)));
    case ZL_KERNEL_TANH:
      return zl_mul(scope, dy, one_minus(scope, zl_mul(scope, saved, saved)));
    case ZL_KERNEL_SIGMOID:
      return zl_mul(scope, dy, zl_mul(scope, saved, one_minus(scope, saved)));
    case ZL_KERNEL_RELU:
      return zl_binary(scope, ZL_KERNEL_RELU_BACKWARD, dy, saved);
    case ZL_KERNEL_SILU:
      return zl_binary(scope, ZL_KERNEL_SILU_BACKWARD, dy, saved);
    case ZL_KERNEL_GELU:
      return zl_binary(scope, ZL_KERNEL_GELU_BACKWARD, dy, saved);
    case ZL_KERNEL_GELU_TANH:
      return zl_binary(scope, ZL_KERNEL_GELU_TANH_BACKWARD, dy, saved);
    case ZL_KERNEL_SIGN:
    case ZL_KERNEL_FLOOR:
      return zl_filled(scope, ZL_FLOAT32, dy->shape, 0);
    default:
      zl_refuse(scope, "this op has no formula for its gradient");
      return NULL;
  }
}

static void backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_tensor *saved = call->node->saved.count ? zl_load(scope, call->node, 0) : NULL;
  zl_give(scope, call->node, 0, input_gradient(scope, kernel_of(call), gradient, saved));
}

static void dropout_rule(zl_scope *scope, zl_call *call) {
  zl_require_floating(scope, call->inputs[0], "the input");
  zl_require_probability(scope, call->attributes.dropout, "p");
  if (zl_ok(scope) && call->attributes.dropout > 0)
    call->attributes.draw = zl_random_draw(scope, true);
}

// The mask is drawn again for backward, never stored.
static zl_tensor *drop(zl_scope *scope, const zl_call *call, zl_tensor *x) {
  if (call->attributes.dropout == 0) return zl_alias(scope, x);
  zl_tensor *out = zl_result(scope, call);
  const zl_settings settings = {.dropout = call->attributes.dropout, .draw = call->attributes.draw};
  ZL_RUN(scope, ZL_KERNEL_DROPOUT, &settings, zl_as_vector(scope, out), zl_as_vector(scope, x));
  return out;
}

static zl_tensor *dropout_forward(zl_scope *scope, const zl_call *call) {
  return drop(scope, call, call->inputs[0]);
}

static void dropout_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_give(scope, call->node, 0, drop(scope, call, gradient));
}

#define UNARY(name, rule, forward, id)                                                     \
  &(const zl_op) {                                                                         \
    name, {ZL_INPUT}, rule, forward, backward, .kernel = (id), .tiles = ZL_TILES_POINTWISE \
  }

const zl_op *const zl_unary_ops[] = {
    &(const zl_op){"neg",
                   {ZL_INPUT},
                   keep_integers,
                   forward,
                   backward,
                   ZL_KERNEL_NEG,
                   true,
                   ZL_TILES_POINTWISE},
    UNARY("abs", keep_integers, forward_saving_input, ZL_KERNEL_ABS),
    UNARY("sign", keep_integers, forward, ZL_KERNEL_SIGN),
    UNARY("floor", make_float, forward, ZL_KERNEL_FLOOR),
    UNARY("exp", make_float, forward_saving_result, ZL_KERNEL_EXP),
    UNARY("log", make_float, forward_saving_input, ZL_KERNEL_LOG),
    UNARY("sqrt", make_float, forward_saving_result, ZL_KERNEL_SQRT),
    UNARY("sin", make_float, forward_saving_input, ZL_KERNEL_SIN),
    UNARY("cos", make_float, forward_saving_input, ZL_KERNEL_COS),
    UNARY("tanh", make_float, forward_saving_result, ZL_KERNEL_TANH),
    UNARY("sigmoid", make_float, forward_saving_result, ZL_KERNEL_SIGMOID),
    UNARY("relu", make_float, forward_saving_result, ZL_KERNEL_RELU),
    UNARY("silu", make_float, forward_saving_input, ZL_KERNEL_SILU),
    &(const zl_op){
        "gelu",
        {ZL_INPUT, {"approximate", ZL_ARG_APPROXIMATION, ZL_NAMED, ZL_FIELD(approximate), 0}},
        make_float,
        forward_saving_input,
        backward,
        .kernel = ZL_KERNEL_GELU,
        .tiles = ZL_TILES_POINTWISE},
    &(const zl_op){"dropout",
                   {ZL_INPUT, {"p", ZL_ARG_NUMBER, ZL_OPTIONAL, ZL_FIELD(dropout), 0.5}},
                   dropout_rule,
                   dropout_forward,
                   .backward = dropout_backward,
                   .tiles = ZL_TILES_DROPOUT},
    NULL,
};
