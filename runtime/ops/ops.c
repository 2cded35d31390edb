#include "ops/ops.h"

#include <string.h>

const zl_op *const *const zl_op_families[] = {
    zl_create_ops, zl_view_ops,   zl_unary_ops, zl_binary_ops,    zl_reduce_ops, zl_index_ops,
    zl_matmul_ops, zl_linear_ops, zl_norm_ops,  zl_attention_ops, zl_loss_ops,   NULL,
};

const zl_op *zl_op_named(const char *name) {
  for (const zl_op *const *const *family = zl_op_families; *family; family++) {
    for (const zl_op *const *op = *family; *op; op++) {
      if (!strcmp((*op)->name, name)) return *op;
    }
  }
  return NULL;
}

zl_tensor *zl_number(zl_scope *scope, double value) {
  return zl_filled(scope, ZL_FLOAT32, (zl_shape){0}, value);
}

void zl_give_summed(zl_scope *scope, const zl_call *call, int input, zl_tensor *gradient) {
  zl_give(scope, call->node, input, zl_sum_to(scope, gradient, call->node->inputs[input].shape));
}

zl_tensor *zl_as_rows(zl_scope *scope, zl_tensor *tensor) {
  if (!zl_ok(scope)) return NULL;
  const int last = tensor->shape.rank - 1;
  return zl_packed_as(
      scope, tensor, ZL_SHAPE(zl_shape_product(&tensor->shape, 0, last), tensor->shape.size[last]));
}

zl_tensor *zl_as_vector(zl_scope *scope, zl_tensor *tensor) {
  return zl_ok(scope) ? zl_packed_as(scope, tensor, ZL_SHAPE(zl_tensor_count(tensor))) : NULL;
}
