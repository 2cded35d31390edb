// Ops whose result shares the input's storage.
#include "ops/ops.h"
#include "ops/rules.h"

static zl_shape input_shape(const zl_call *call) {
  return call->node->inputs[0].shape;
}

void zl_reshape_rule(zl_scope *scope, zl_call *call) {
  const zl_shape *from = &call->inputs[0]->shape;
  zl_shape to = call->attributes.list;
  int open = -1;
  for (int dim = 0; dim < to.rank && open < 0; dim++) {
    if (to.size[dim] == -1) to.size[open = dim] = 1;
  }
  if (!zl_check(scope, zl_shape_check(&to))) return;
  const int64_t known = zl_shape_count(&to);
  if (open >= 0 && known > 0) to.size[open] = zl_shape_count(from) / known;
  if (zl_shape_count(&to) != zl_shape_count(from) || (open >= 0 && known == 0)) {
    zl_refuse(scope, "the %lld elements of shape %s do not make shape %s",
              (long long)zl_shape_count(from), zl_shape_text(from).chars,
              zl_shape_text(&call->attributes.list).chars);
  }
  call->shape = to;
}

static zl_tensor *reshaped(zl_scope *scope, zl_tensor *tensor, zl_shape shape) {
  zl_tensor *view = zl_view_as(scope, tensor, shape);
  return view ? view : zl_packed_as(scope, tensor, shape);
}

static zl_tensor *reshape_forward(zl_scope *scope, const zl_call *call) {
  return reshaped(scope, call->inputs[0], call->shape);
}

static void reshape_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_give(scope, call->node, 0, reshaped(scope, gradient, input_shape(call)));
}

static const zl_op reshape = {"reshape",
                              {ZL_INPUT, {"shape", ZL_ARG_SHAPE, ZL_REQUIRED, ZL_FIELD(list), 0}},
                              zl_reshape_rule,
                              reshape_forward,
                              .backward = reshape_backward,
                              .tiles = ZL_TILES_RESHAPE};

static zl_tensor *view_forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *view = zl_view_as(scope, call->inputs[0], call->shape);
  if (!view) {
    zl_refuse(scope, "the elements are not laid out as shape %s needs; reshape copies them",
              zl_shape_text(&call->shape).chars);
  }
  return view;
}

static const zl_op view_op = {"view",
                              {ZL_INPUT, {"shape", ZL_ARG_SHAPE, ZL_REQUIRED, ZL_FIELD(list), 0}},
                              zl_reshape_rule,
                              view_forward,
                              .backward = reshape_backward,
                              .tiles = ZL_TILES_RESHAPE};

static void permute_rule(zl_scope *scope, zl_call *call) {
  zl_shape *order = &call->attributes.list;
  const zl_shape *shape = &call->inputs[0]->shape;
  unsigned seen = 0;
  for (int dim = 0; dim < order->rank; dim++) {
    zl_resolve_dim(scope, shape, &order->size[dim]);
    seen |= 1U << order->size[dim];
    call->shape.size[dim] = shape->size[order->size[dim]];
  }
  if (order->rank != shape->rank || seen != (1U << shape->rank) - 1) {
    zl_refuse(scope, "the order must name each dim of shape %s once", zl_shape_text(shape).chars);
  }
}

static void transpose_rule(zl_scope *scope, zl_call *call) {
  zl_attributes *attributes = &call->attributes;
  zl_resolve_dim(scope, &call->shape, &attributes->dim);
  zl_resolve_dim(scope, &call->shape, &attributes->other_dim);
  attributes->list.rank = call->shape.rank;
  for (int dim = 0; dim < call->shape.rank; dim++) attributes->list.size[dim] = dim;
  attributes->list.size[attributes->dim] = attributes->other_dim;
  attributes->list.size[attributes->other_dim] = attributes->dim;
  permute_rule(scope, call);
}

static zl_tensor *permuted(zl_scope *scope, const zl_tensor *tensor, const zl_shape *order,
                           bool inverse) {
  zl_tensor *view = zl_alias(scope, tensor);
  for (int dim = 0; view && dim < order->rank; dim++) {
    const int64_t to = inverse ? order->size[dim] : dim;
    const int64_t from = inverse ? dim : order->size[dim];
    view->shape.size[to] = tensor->shape.size[from];
    view->stride[to] = tensor->stride[from];
  }
  return view;
}

static zl_tensor *permute_forward(zl_scope *scope, const zl_call *call) {
  return permuted(scope, call->inputs[0], &call->attributes.list, false);
}

static void permute_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_give(scope, call->node, 0, permuted(scope, gradient, &call->attributes.list, true));
}

static const zl_op permute = {
    "permute",
    {ZL_INPUT, {"dims", ZL_ARG_POSITIONS, ZL_REQUIRED, ZL_FIELD(list), 0}},
    permute_rule,
    permute_forward,
    .backward = permute_backward,
    .tiles = ZL_TILES_REORDER};
static const zl_op transpose = {
    "transpose",
    {ZL_INPUT, ZL_DIM, {"other dim", ZL_ARG_POSITION, ZL_REQUIRED, ZL_FIELD(other_dim), 0}},
    transpose_rule,
    permute_forward,
    .backward = permute_backward,
    .tiles = ZL_TILES_REORDER};

static void expand_rule(zl_scope *scope, zl_call *call) {
  const zl_shape *from = &call->inputs[0]->shape;
  call->shape = call->attributes.list;
  for (int dim = call->shape.rank - 1, old = from->rank - 1; dim >= 0 && old >= 0; dim--, old--) {
    if (call->shape.size[dim] == -1) call->shape.size[dim] = from->size[old];
  }
  zl_require_broadcast(scope, from, &call->shape);
}

static zl_tensor *expand_forward(zl_scope *scope, const zl_call *call) {
  return zl_broadcast(scope, call->inputs[0], call->shape);
}

static void expand_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_give_summed(scope, call, 0, gradient);
}

static const zl_op expand = {"expand",
                             {ZL_INPUT, {"shape", ZL_ARG_SHAPE, ZL_REQUIRED, ZL_FIELD(list), 0}},
                             expand_rule,
                             expand_forward,
                             .backward = expand_backward};

// `length` positions along `dim`, from `start`, `step` apart.
static zl_tensor *every(zl_scope *scope, const zl_tensor *tensor, int64_t dim, int64_t start,
                        int64_t length, int64_t step) {
  zl_tensor *view = zl_slice(scope, tensor, (int)dim, start, length);
  if (view && length > 1) view->stride[dim] *= step;
  return view;
}

static void narrow_rule(zl_scope *scope, zl_call *call) {
  zl_attributes *range = &call->attributes;
  zl_resolve_dim(scope, &call->shape, &range->dim);
  const int64_t size = call->shape.size[range->dim];
  zl_resolve_position(scope, &call->shape, range->dim, size, &range->start);
  if (range->step < 1) {
    zl_refuse(scope, "step must be positive, not %lld", (long long)range->step);
  } else if (range->length < 0 || range->length > zl_divide_up(size - range->start, range->step)) {
    zl_refuse(scope, "%lld positions from %lld do not fit in dim %lld of shape %s",
              (long long)range->length, (long long)range->start + 1, (long long)range->dim + 1,
              zl_shape_text(&call->shape).chars);
  }
  call->shape.size[range->dim] = range->length;
}

static zl_tensor *narrow_forward(zl_scope *scope, const zl_call *call) {
  const zl_attributes *range = &call->attributes;
  return every(scope, call->inputs[0], range->dim, range->start, range->length, range->step);
}

// Adds into one gradient for the whole input, so that n slices cost no more than the input's size.
static void narrow_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  const zl_attributes *range = &call->attributes;
  zl_shape shape = input_shape(call);
  shape.size[range->dim] = range->length;
  gradient = reshaped(scope, gradient, shape);
  if (range->step == 1) {
    zl_give_slice(scope, call->node, 0, (int)range->dim, range->start, gradient);
    return;
  }
  const zl_tensor *whole = zl_gradient(scope, call->node, 0, false);
  zl_store(scope, every(scope, whole, range->dim, range->start, range->length, range->step),
           gradient, true);
}

static const zl_op narrow = {
    "narrow",
    {ZL_INPUT,
     ZL_DIM,
     {"start", ZL_ARG_POSITION, ZL_REQUIRED, ZL_FIELD(start), 0},
     {"length", ZL_ARG_INTEGER, ZL_REQUIRED, ZL_FIELD(length), 0},
     {"step", ZL_ARG_INTEGER, ZL_OPTIONAL, ZL_FIELD(step), 1}},
    narrow_rule,
    narrow_forward,
    .backward = narrow_backward,
    .tiles = ZL_TILES_NARROW,
};

static void select_rule(zl_scope *scope, zl_call *call) {
  zl_attributes *range = &call->attributes;
  zl_resolve_dim(scope, &call->shape, &range->dim);
  zl_resolve_position(scope, &call->shape, range->dim, call->shape.size[range->dim] - 1,
                      &range->start);
  range->length = range->step = 1;
  call->shape = zl_shape_without(call->shape, range->dim);
}

static zl_tensor *select_forward(zl_scope *scope, const zl_call *call) {
  return zl_view_as(scope, narrow_forward(scope, call), call->shape);
}

static const zl_op select_op = {
    "select",
    {ZL_INPUT, ZL_DIM, {"position", ZL_ARG_POSITION, ZL_REQUIRED, ZL_FIELD(start), 0}},
    select_rule,
    select_forward,
    .backward = narrow_backward,
    .tiles = ZL_TILES_SELECT};

static void unfold_rule(zl_scope *scope, zl_call *call) {
  zl_attributes *window = &call->attributes;
  zl_resolve_dim(scope, &call->shape, &window->dim);
  int64_t *size = &call->shape.size[window->dim];
  if (window->length < 1 || window->length > *size || window->step < 1) {
    zl_refuse(scope, "windows of %lld, %lld apart, do not fit in dim %lld of shape %s",
              (long long)window->length, (long long)window->step, (long long)window->dim + 1,
              zl_shape_text(&call->shape).chars);
    return;
  }
  *size = (*size - window->length) / window->step + 1;
  call->shape = zl_shape_with(scope, call->shape, window->length);
}

static zl_tensor *unfold_forward(zl_scope *scope, const zl_call *call) {
  const zl_attributes *window = &call->attributes;
  zl_tensor *view =
      every(scope, call->inputs[0], window->dim, 0, call->shape.size[window->dim], window->step);
  if (!view) return NULL;
  view->stride[view->shape.rank] = call->inputs[0]->stride[window->dim];
  view->shape = call->shape;
  return view;
}

// Windows overlap, but the same position of each does not.
static void unfold_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  const zl_attributes *window = &call->attributes;
  const zl_tensor *whole = zl_gradient(scope, call->node, 0, false);
  for (int64_t i = 0; i < window->length && zl_ok(scope); i++) {
    zl_tensor *part =
        every(scope, whole, window->dim, i, call->shape.size[window->dim], window->step);
    zl_tensor *share = zl_slice(scope, gradient, call->shape.rank - 1, i, 1);
    if (share) zl_store(scope, part, zl_view_as(scope, share, part->shape), true);
  }
}

static const zl_op unfold = {
    "unfold",
    {ZL_INPUT,
     ZL_DIM,
     {"size", ZL_ARG_INTEGER, ZL_REQUIRED, ZL_FIELD(length), 0},
     {"step", ZL_ARG_INTEGER, ZL_OPTIONAL, ZL_FIELD(step), 1}},
    unfold_rule,
    unfold_forward,
    .backward = unfold_backward,
};

const zl_op *const zl_view_ops[] = {&reshape, &view_op,   &permute, &transpose, &expand,
                                    &narrow,  &select_op, &unfold,  NULL};
