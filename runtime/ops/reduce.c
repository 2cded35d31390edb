// Ops along a dim: sums, orderings and softmax.
#include "ops/ops.h"
#include "ops/rules.h"

// Runs a kernel along a dim, whose size in the result is `size`.
static zl_tensor *along(zl_scope *scope, zl_kernel kernel, const zl_settings *settings,
                        zl_tensor *x, int64_t dim, int64_t size) {
  if (!zl_ok(scope)) return NULL;
  if (x->dtype == ZL_BOOL) x = zl_copy_as(scope, x, ZL_INT64);
  if (!x) return NULL;
  zl_shape shape = x->shape;
  shape.size[dim] = size;
  const zl_dtype dtype =
      kernel == ZL_KERNEL_SUM && zl_dtype_is_half(x->dtype) ? ZL_FLOAT32 : x->dtype;
  zl_tensor *out = zl_empty(scope, kernel == ZL_KERNEL_ARGSORT ? ZL_INT64 : dtype, shape);
  ZL_RUN(scope, kernel, settings, zl_view_as(scope, out, zl_shape_around(&shape, dim)),
         zl_packed_as(scope, x, zl_shape_around(&x->shape, dim)));
  return out;
}

// Neighbouring dims are summed together, in one pass.
zl_tensor *zl_sum_to(zl_scope *scope, zl_tensor *tensor, zl_shape shape) {
  if (!zl_ok(scope)) return NULL;
  if (zl_shape_equal(&tensor->shape, &shape)) return tensor;
  zl_shape left = tensor->shape;
  const int added = left.rank - shape.rank;
  for (int first = 0; first < left.rank; first++) {
    int end = first;
    while (end < left.rank && (end < added || shape.size[end - added] == 1)) end++;
    const zl_shape run =
        ZL_SHAPE(zl_shape_product(&left, 0, first), zl_shape_product(&left, first, end),
                 zl_shape_product(&left, end, left.rank));
    if (run.size[1] != 1)
      tensor = along(scope, ZL_KERNEL_SUM, NULL, zl_packed_as(scope, tensor, run), 1, 1);
    for (; first < end; first++) left.size[first] = 1;
  }
  return zl_packed_as(scope, tensor, shape);
}

// Leaves in the attributes' list the shape with each summed dim kept as 1.
static void sum_rule(zl_scope *scope, zl_call *call) {
  const zl_shape input = call->shape;
  zl_shape *list = &call->attributes.list;
  unsigned summed = list->rank == 0 ? ~0U : 0;
  for (int i = 0; i < list->rank; i++) {
    zl_resolve_dim(scope, &input, &list->size[i]);
    if (summed >> list->size[i] & 1)
      zl_refuse(scope, "dim %lld is named twice", (long long)list->size[i] + 1);
    summed |= 1U << list->size[i];
  }
  *list = input;
  call->shape.rank = 0;
  for (int dim = 0; dim < input.rank; dim++) {
    if (summed >> dim & 1) list->size[dim] = 1;
    if (call->attributes.keepdim || !(summed >> dim & 1))
      call->shape.size[call->shape.rank++] = list->size[dim];
  }
  call->dtype = zl_arithmetic_dtype(call->dtype, call->dtype);
}

static zl_tensor *sum_forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *input = call->inputs[0];
  zl_tensor *sum = zl_shape_equal(&input->shape, &call->attributes.list)
                       ? zl_copy_as(scope, input, call->dtype)
                       : zl_sum_to(scope, input, call->attributes.list);
  return zl_view_as(scope, zl_as(scope, sum, call->dtype), call->shape);
}

static void sum_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_tensor *kept = zl_view_as(scope, gradient, call->attributes.list);
  zl_give(scope, call->node, 0, zl_broadcast(scope, kept, call->node->inputs[0].shape));
}

#define KEEPDIM \
  { "keepdim", ZL_ARG_BOOLEAN, ZL_OPTIONAL, ZL_FIELD(keepdim), 0 }

static const zl_op sum = {
    "sum",
    {ZL_INPUT, {"dim", ZL_ARG_POSITIONS, ZL_OPTIONAL, ZL_FIELD(list), 0}, KEEPDIM},
    sum_rule,
    sum_forward,
    .backward = sum_backward};

static void scan_rule(zl_scope *scope, zl_call *call) {
  zl_resolve_dim(scope, &call->shape, &call->attributes.dim);
  call->dtype = zl_arithmetic_dtype(call->dtype, call->dtype);
}

static zl_tensor *scan(zl_scope *scope, const zl_call *call, zl_tensor *x) {
  return along(scope, call->op->kernel, NULL, x, call->attributes.dim,
               call->shape.size[call->attributes.dim]);
}

static zl_tensor *cumsum_forward(zl_scope *scope, const zl_call *call) {
  return scan(scope, call, call->inputs[0]);
}

static zl_tensor *reversed(zl_scope *scope, zl_tensor *x, const zl_call *call) {
  const int64_t dim = call->attributes.dim;
  const zl_shape shape = zl_shape_around(&call->shape, dim);
  zl_tensor *index = zl_empty(scope, ZL_INT64, ZL_SHAPE(shape.size[1]));
  ZL_RUN(scope, ZL_KERNEL_ARANGE, (&(zl_settings){.value = (double)shape.size[1] - 1, .step = -1}),
         index);
  index = zl_broadcast(scope, zl_view_as(scope, index, ZL_SHAPE(shape.size[1], 1)), shape);
  zl_tensor *out = zl_result(scope, call);
  ZL_RUN(scope, ZL_KERNEL_GATHER, &(zl_settings){.dim = 1}, zl_view_as(scope, out, shape),
         zl_packed_as(scope, x, shape), index);
  return out;
}

static void cumsum_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_give(scope, call->node, 0,
          reversed(scope, scan(scope, call, reversed(scope, gradient, call)), call));
}

static const zl_op cumsum = {"cumsum",       {ZL_INPUT, ZL_DIM}, scan_rule,
                             cumsum_forward, cumsum_backward,    .kernel = ZL_KERNEL_CUMSUM};

static void softmax_rule(zl_scope *scope, zl_call *call) {
  zl_require_floating(scope, call->inputs[0], "the input");
  scan_rule(scope, call);
}

static zl_tensor *softmax_forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *out = scan(scope, call, call->inputs[0]);
  zl_save(scope, call->node, out);
  return out;
}

static void softmax_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_tensor *probabilities = zl_load(scope, call->node, 0);
  if (call->op->kernel == ZL_KERNEL_SOFTMAX) {
    gradient = zl_mul(scope, gradient, probabilities);
  } else {
    probabilities = zl_unary(scope, ZL_KERNEL_EXP, probabilities);
  }
  zl_tensor *total = along(scope, ZL_KERNEL_SUM, NULL, gradient, call->attributes.dim, 1);
  zl_give(scope, call->node, 0, zl_sub(scope, gradient, zl_mul(scope, probabilities, total)));
}

#define LAST_DIM \
  { "dim", ZL_ARG_POSITION, ZL_OPTIONAL, ZL_FIELD(dim), -1 }

static const zl_op softmax = {"softmax",       {ZL_INPUT, LAST_DIM}, softmax_rule,
                              softmax_forward, softmax_backward,     .kernel = ZL_KERNEL_SOFTMAX};
static const zl_op log_softmax = {"log_softmax",    {ZL_INPUT, LAST_DIM},
                                  softmax_rule,     softmax_forward,
                                  softmax_backward, .kernel = ZL_KERNEL_LOG_SOFTMAX};

static void argtopk_rule(zl_scope *scope, zl_call *call) {
  scan_rule(scope, call);
  const zl_attributes *order = &call->attributes;
  if (order->length < 0 || order->length > call->shape.size[order->dim]) {
    zl_refuse(scope, "dim %lld of shape %s does not have %lld elements to choose",
              (long long)order->dim + 1, zl_shape_text(&call->shape).chars,
              (long long)order->length);
  }
  call->shape.size[order->dim] = order->length;
  call->dtype = ZL_INT64;
}

static zl_tensor *argtopk_forward(zl_scope *scope, const zl_call *call) {
  const zl_attributes *order = &call->attributes;
  const zl_settings settings = {.largest = order->largest, .nan_first = order->nan_first};
  zl_tensor *indices =
      along(scope, ZL_KERNEL_ARGSORT, &settings, call->inputs[0], order->dim, order->length);
  if (!zl_ok(scope)) return NULL;
  indices->storage->bounded_at = indices->storage->version;
  indices->storage->bound = call->inputs[0]->shape.size[order->dim];
  return indices;
}

// topk, sort, max and their like are this and a gather.
static const zl_op argtopk = {
    "argtopk",
    {ZL_INPUT,
     {"k", ZL_ARG_INTEGER, ZL_REQUIRED, ZL_FIELD(length), 0},
     LAST_DIM,
     {"largest", ZL_ARG_BOOLEAN, ZL_OPTIONAL, ZL_FIELD(largest), 1},
     {"nan_first", ZL_ARG_BOOLEAN, ZL_OPTIONAL, ZL_FIELD(nan_first), 0}},
    argtopk_rule,
    .forward = argtopk_forward,
};

const zl_op *const zl_reduce_ops[] = {&sum, &cumsum, &softmax, &log_softmax, &argtopk, NULL};
