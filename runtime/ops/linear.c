// Linear layers, a slab of the weight at a time, with or without a low-rank adapter.
#include "ops/ops.h"
#include "ops/rules.h"

enum { X, WEIGHT, BIAS, HIDDEN, UP };

// The shape of input · weightᵀ.
static zl_shape term_shape(zl_scope *scope, const zl_tensor *input, const zl_tensor *weight) {
  zl_shape shape = input->shape;
  zl_require_floating(scope, input, "the input");
  zl_require_floating(scope, weight, "the weight");
  zl_require_rank(scope, input, 1, ZL_MAX_DIMS, "the input");
  zl_require_rank(scope, weight, 2, 2, "the weight");
  if (!zl_ok(scope)) return shape;
  int64_t *width = &shape.size[shape.rank - 1];
  if (*width != weight->shape.size[1]) {
    zl_refuse(scope, "a weight of shape %s takes inputs whose last dim is %lld, not shape %s",
              zl_shape_text(&weight->shape).chars, (long long)weight->shape.size[1],
              zl_shape_text(&input->shape).chars);
  }
  *width = weight->shape.size[0];
  return shape;
}

void zl_linear_rule(zl_scope *scope, zl_call *call) {
  call->shape = term_shape(scope, call->inputs[X], call->inputs[WEIGHT]);
  call->dtype = call->inputs[WEIGHT]->dtype;
}

static void rule(zl_scope *scope, zl_call *call) {
  zl_tensor *const *inputs = call->inputs;
  zl_linear_rule(scope, call);
  zl_require_floating(scope, inputs[BIAS], "the bias");
  zl_require_shape(scope, inputs[BIAS], ZL_SHAPE(inputs[WEIGHT]->shape.size[0]), "the bias");
  if (call->input_count <= HIDDEN) return;
  const zl_tensor change = {.shape = term_shape(scope, inputs[HIDDEN], inputs[UP])};
  zl_require_shape(scope, &change, call->shape, "the adapter's result");
  call->dtype = zl_arithmetic_dtype(call->dtype, inputs[UP]->dtype);
}

// The outputs that one slab of the weight makes.
static zl_tensor *outputs_of(zl_scope *scope, const zl_tensor *tensor, zl_slabs slabs,
                             int64_t slab) {
  if (!tensor) return NULL;
  const int last = tensor->shape.rank - 1;
  return zl_slice(scope, tensor, last, slab * slabs.rows,
                  zl_min(slabs.rows, tensor->shape.size[last] - slab * slabs.rows));
}

// A term is an input, X or HIDDEN, times the weight that follows it.
static double scale_of(const zl_call *call, int term) {
  return term == HIDDEN ? call->attributes.scale : 1;
}

static void add_term(zl_scope *scope, const zl_call *call, int term, zl_tensor *rows,
                     zl_tensor *bias) {
  const zl_slabs slabs = zl_slabs_of(scope->runtime, &call->inputs[term + 1]->shape);
  zl_tensor *x = zl_as_rows(scope, zl_as(scope, call->inputs[term], call->inputs[term + 1]->dtype));
  zl_tensor *weight = zl_packed(scope, call->inputs[term + 1]);
  // A host that has borrowed a tensor may change it as soon as the op returns.
  const zl_settings settings = {.scale = scale_of(call, term),
                                .accumulate = term == HIDDEN,
                                .expects_sequel = scope->runtime->lent_tensors == 0};
  for (int64_t slab = 0; slab < slabs.count; slab++) {
    zl_multiply_with(scope, outputs_of(scope, rows, slabs, slab), x,
                     zl_swap_dims(scope, zl_slab(scope, weight, slab), 0, 1),
                     outputs_of(scope, bias, slabs, slab), settings);
  }
  zl_save(scope, call->node, zl_wants(call->node, term + 1) ? x : NULL);
  zl_save(scope, call->node, zl_wants(call->node, term) ? weight : NULL);
}

static zl_tensor *forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *out = zl_result(scope, call);
  zl_tensor *rows = zl_as_rows(scope, out);
  add_term(scope, call, X, rows, call->inputs[BIAS] ? zl_packed(scope, call->inputs[BIAS]) : NULL);
  if (call->input_count > HIDDEN) add_term(scope, call, HIDDEN, rows, NULL);
  return out;
}

static void term_backward(zl_scope *scope, const zl_call *call, int term, zl_tensor *dy) {
  zl_node *node = call->node;
  const zl_slabs slabs = zl_slabs_of(scope->runtime, &node->inputs[term + 1].shape);
  const double scale = scale_of(call, term);
  zl_tensor *x = zl_load(scope, node, term == X ? 0 : 2);
  zl_tensor *weight = zl_load(scope, node, term == X ? 1 : 3);
  bool adds_to_dx = false;
  zl_tensor *dx = weight ? zl_gradient_target(scope, node, term,
                                              zl_sum_dtype(weight->dtype, slabs.count), &adds_to_dx)
                         : NULL;
  for (int64_t slab = 0; slab < slabs.count; slab++) {
    zl_tensor *part = outputs_of(scope, dy, slabs, slab);
    if (dx)
      zl_multiply_into(scope, zl_as_rows(scope, dx), part, zl_slab(scope, weight, slab), scale,
                       adds_to_dx || slab > 0);
    if (!x) continue;
    bool accumulate = false;
    zl_tensor *target = zl_gradient_slab(scope, node, term + 1, slab, &accumulate);
    zl_multiply_into(scope, target, zl_swap_dims(scope, part, 0, 1), x, scale, accumulate);
    zl_gradient_slab_written(scope, node, term + 1, slab);
  }
  if (dx) zl_gradient_written(scope, node, term, dx);
}

static void backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_tensor *dy = zl_as_rows(scope, gradient);
  if (dy && zl_wants(call->node, BIAS)) {
    const int64_t *size = dy->shape.size;
    zl_tensor *dbias = zl_gradient_target(scope, call->node, BIAS, ZL_FLOAT32, NULL);
    ZL_RUN(scope, ZL_KERNEL_SUM, NULL, zl_view_as(scope, dbias, ZL_SHAPE(1, 1, size[1])),
           zl_view_as(scope, dy, ZL_SHAPE(1, size[0], size[1])));
    zl_gradient_written(scope, call->node, BIAS, dbias);
  }
  term_backward(scope, call, X, dy);
  if (call->input_count > HIDDEN) term_backward(scope, call, HIDDEN, dy);
}

#define BASE                                                  \
  ZL_INPUT, ZL_TENSOR("weight"), {                            \
    .name = "bias", .type = ZL_ARG_TENSOR, .use = ZL_OPTIONAL \
  }

static const zl_op linear = {"linear", {BASE}, rule, forward, backward, .tiles = ZL_TILES_LINEAR};

// linear(input, weight, bias) + scale * linear(hidden, up), made in one place.
static const zl_op adapted_linear = {"adapted_linear",
                                     {BASE,
                                      ZL_TENSOR("hidden"),
                                      ZL_TENSOR("up"),
                                      {"scale", ZL_ARG_NUMBER, ZL_REQUIRED, ZL_FIELD(scale), 0}},
                                     rule,
                                     forward,
                                     backward,
                                     .tiles = ZL_TILES_ADAPTED};

const zl_op *const zl_linear_ops[] = {&linear, &adapted_linear, NULL};
