// Matrix products.
#include "ops/ops.h"
#include "ops/rules.h"
#include "tensor/panels.h"

static zl_tensor *transposed(zl_scope *scope, const zl_tensor *tensor) {
  return zl_ok(scope) ? zl_swap_dims(scope, tensor, tensor->shape.rank - 2, tensor->shape.rank - 1)
                      : NULL;
}

static bool has_contiguous_lines(const zl_tensor *stack, int along, int across) {
  const int64_t *size = stack->shape.size;
  return (size[along] <= 1 || stack->stride[along] == 1) &&
         (size[across] <= 1 || stack->stride[across] >= size[along]);
}

// As [G, M, N] in a layout that the kernel takes.
static zl_tensor *as_stack(zl_scope *scope, zl_tensor *tensor) {
  if (!zl_ok(scope)) return NULL;
  const int rank = tensor->shape.rank;
  const zl_shape shape = ZL_SHAPE(zl_shape_product(&tensor->shape, 0, rank - 2),
                                  tensor->shape.size[rank - 2], tensor->shape.size[rank - 1]);
  zl_tensor *stack = zl_view_as(scope, tensor, shape);
  if (stack && (has_contiguous_lines(stack, 2, 1) || has_contiguous_lines(stack, 1, 2)))
    return stack;
  return zl_packed_as(scope, tensor, shape);
}

void zl_multiply_with(zl_scope *scope, zl_tensor *out, zl_tensor *a, zl_tensor *b, zl_tensor *bias,
                      zl_settings settings) {
  if (!zl_ok(scope)) return;
  settings.scaled = settings.scale != 1;
  // Whether b is packed, and whether bfloat16 is widened, may differ between ranks. Either changes
  // the order in which a product uses two parameters, so the bias is used first.
  const zl_runtime *runtime = scope->runtime;
  if (bias && bias->storage->source && runtime->backend == runtime->host &&
      (runtime->turn.is_shared || b->dtype == ZL_BFLOAT16))
    bias = zl_copy_as(scope, bias, b->dtype);
  zl_tensor *views[] = {as_stack(scope, out), as_stack(scope, zl_as(scope, a, b->dtype)),
                        as_stack(scope, b), bias ? zl_as(scope, bias, b->dtype) : NULL};
  zl_tensor *panels = zl_panels_for(scope, views[0], views[1], views[2]);
  settings.packed = panels != NULL;
  if (panels) views[2] = panels;
  zl_run(scope, ZL_KERNEL_MATMUL, &settings, views, ZL_COUNT(views));
}

void zl_multiply_into(zl_scope *scope, zl_tensor *out, zl_tensor *a, zl_tensor *b, double scale,
                      bool accumulate) {
  zl_multiply_with(scope, out, a, b, NULL, (zl_settings){.scale = scale, .accumulate = accumulate});
}

static zl_shape batch_of(const zl_shape *shape) {
  zl_shape batch = *shape;
  batch.rank = shape->rank > 2 ? shape->rank - 2 : 0;
  return batch;
}

// A vector is a row on the left and a column on the right.
static zl_shape as_matrix(const zl_shape *shape, int side) {
  if (shape->rank > 1) return *shape;
  return side == 0 ? ZL_SHAPE(1, shape->size[0]) : ZL_SHAPE(shape->size[0], 1);
}

static zl_shape stacked(zl_scope *scope, zl_shape batch, int64_t rows, int64_t columns) {
  return zl_shape_with(scope, zl_shape_with(scope, batch, rows), columns);
}

static zl_shape product_shape(zl_scope *scope, const zl_shape *a, const zl_shape *b) {
  const zl_shape batches[] = {batch_of(a), batch_of(b)};
  return stacked(scope, zl_broadcast_shapes(scope, &batches[0], &batches[1]), a->size[a->rank - 2],
                 b->size[b->rank - 1]);
}

// Of two tensors with at least two dims.
static zl_tensor *product(zl_scope *scope, zl_tensor *a, zl_tensor *b) {
  if (!zl_ok(scope)) return NULL;
  const zl_shape shape = product_shape(scope, &a->shape, &b->shape);
  const int64_t inner = a->shape.size[a->shape.rank - 1];
  zl_tensor *out = zl_empty(scope, b->dtype, shape);
  if (b->shape.rank == 2 && a->shape.rank > 2) {
    zl_multiply_into(scope, zl_as_rows(scope, out), zl_as_rows(scope, a), b, 1, false);
  } else {
    a = zl_broadcast(scope, a, stacked(scope, batch_of(&shape), shape.size[shape.rank - 2], inner));
    b = zl_broadcast(scope, b, stacked(scope, batch_of(&shape), inner, shape.size[shape.rank - 1]));
    zl_multiply_into(scope, out, a, b, 1, false);
  }
  return out;
}

static void matmul_rule(zl_scope *scope, zl_call *call) {
  for (int i = 0; i < 2; i++) {
    zl_require_floating(scope, call->inputs[i], "each operand");
    zl_require_rank(scope, call->inputs[i], 1, ZL_MAX_DIMS, "each operand");
  }
  if (!zl_ok(scope)) return;
  const zl_shape a = as_matrix(&call->inputs[0]->shape, 0);
  const zl_shape b = as_matrix(&call->inputs[1]->shape, 1);
  if (a.size[a.rank - 1] != b.size[b.rank - 2]) {
    zl_refuse(scope, "inner sizes differ, %s by %s", zl_shape_text(&call->inputs[0]->shape).chars,
              zl_shape_text(&call->inputs[1]->shape).chars);
  }
  call->shape = product_shape(scope, &a, &b);
  // A half-precision weight sets the precision of what is multiplied by it.
  if (zl_dtype_is_half(call->inputs[1]->dtype)) call->dtype = call->inputs[1]->dtype;
  if (call->inputs[0]->shape.rank == 1)
    call->shape = zl_shape_without(call->shape, call->shape.rank - 2);
  if (call->inputs[1]->shape.rank == 1) call->shape.rank--;
}

static zl_tensor *matmul_forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *matrices[2];
  for (int i = 0; i < 2; i++) {
    matrices[i] = zl_view_as(scope, zl_as(scope, call->inputs[i], call->dtype),
                             as_matrix(&call->inputs[i]->shape, i));
    zl_save(scope, call->node, zl_wants(call->node, 1 - i) ? matrices[i] : NULL);
  }
  return zl_view_as(scope, product(scope, matrices[0], matrices[1]), call->shape);
}

static void matmul_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_node *node = call->node;
  const zl_shape shapes[] = {as_matrix(&node->inputs[0].shape, 0),
                             as_matrix(&node->inputs[1].shape, 1)};
  gradient = zl_view_as(scope, gradient, product_shape(scope, &shapes[0], &shapes[1]));
  for (int i = 0; i < 2; i++) {
    if (!zl_wants(node, i)) continue;
    zl_tensor *other = zl_load(scope, node, 1 - i);
    if (i == 1 && shapes[1].rank == 2 &&
        shapes[0].rank > 2) { // one product instead of a sum of many
      other = zl_as_rows(scope, other);
      gradient = zl_as_rows(scope, gradient);
    }
    other = transposed(scope, other);
    zl_tensor *share =
        zl_sum_to(scope, i == 0 ? product(scope, gradient, other) : product(scope, other, gradient),
                  shapes[i]);
    zl_give(scope, node, i, zl_view_as(scope, share, node->inputs[i].shape));
  }
}

static const zl_op matmul = {"matmul",
                             {ZL_INPUT, ZL_TENSOR("other")},
                             matmul_rule,
                             matmul_forward,
                             .backward = matmul_backward};

const zl_op *const zl_matmul_ops[] = {&matmul, NULL};
