// Ops that pick, scatter and join elements. The indices in a tensor count from 0.
#include "ops/ops.h"
#include "ops/rules.h"

// The index may be smaller than the tensor in every dim, and larger in the one that it picks along.
static void require_index(zl_scope *scope, zl_call *call) {
  const zl_shape *shape = &call->inputs[0]->shape;
  zl_tensor *index = call->inputs[1];
  zl_resolve_dim(scope, shape, &call->attributes.dim);
  zl_require_dtype(scope, index, ZL_INT64, "the index");
  zl_require_rank(scope, index, shape->rank, shape->rank, "the index");
  for (int dim = 0; dim < shape->rank && zl_ok(scope); dim++) {
    if (dim == call->attributes.dim || index->shape.size[dim] <= shape->size[dim]) continue;
    zl_refuse(scope, "an index of shape %s reaches past dim %d of shape %s",
              zl_shape_text(&index->shape).chars, dim + 1, zl_shape_text(shape).chars);
  }
  zl_check_indices(scope, index, shape->size[call->attributes.dim], NULL, "index");
}

static zl_tensor *gathered(zl_scope *scope, const zl_call *call, zl_tensor *x, zl_tensor *index) {
  zl_tensor *out = zl_ok(scope) ? zl_empty(scope, x->dtype, index->shape) : NULL;
  ZL_RUN(scope, ZL_KERNEL_GATHER, &(zl_settings){.dim = (int)call->attributes.dim}, out, x, index);
  return out;
}

static void scatter_into(zl_scope *scope, const zl_call *call, zl_tensor *out, zl_tensor *source,
                         zl_tensor *index) {
  ZL_RUN(scope, ZL_KERNEL_SCATTER_ADD, &(zl_settings){.dim = (int)call->attributes.dim}, out,
         source, index);
}

static void gather_rule(zl_scope *scope, zl_call *call) {
  require_index(scope, call);
  call->shape = call->inputs[1]->shape;
}

static zl_tensor *gather_forward(zl_scope *scope, const zl_call *call) {
  zl_save(scope, call->node, call->inputs[1]);
  return gathered(scope, call, call->inputs[0], call->inputs[1]);
}

static void gather_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_tensor *index = zl_load(scope, call->node, 0);
  scatter_into(scope, call, zl_gradient(scope, call->node, 0, true), gradient, index);
}

static const zl_op gather = {"gather",
                             {ZL_INPUT, ZL_DIM, ZL_TENSOR("index")},
                             gather_rule,
                             gather_forward,
                             .backward = gather_backward};

static void scatter_add_rule(zl_scope *scope, zl_call *call) {
  zl_require_floating(scope, call->inputs[0], "the input");
  zl_require_floating(scope, call->inputs[2], "the source");
  zl_require_shape(scope, call->inputs[2], call->inputs[1]->shape, "the source");
  require_index(scope, call);
}

static zl_tensor *scatter_add_forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *out = zl_copy_as(scope, call->inputs[0], ZL_FLOAT32);
  scatter_into(scope, call, out, call->inputs[2], call->inputs[1]);
  zl_save(scope, call->node, call->inputs[1]);
  return zl_as(scope, out, call->dtype);
}

static void scatter_add_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  if (zl_wants(call->node, 0)) zl_give(scope, call->node, 0, gradient);
  if (zl_wants(call->node, 2))
    zl_give(scope, call->node, 2, gathered(scope, call, gradient, zl_load(scope, call->node, 0)));
}

static const zl_op scatter_add = {"scatter_add",
                                  {ZL_INPUT, ZL_DIM, ZL_TENSOR("index"), ZL_TENSOR("source")},
                                  scatter_add_rule,
                                  scatter_add_forward,
                                  .backward = scatter_add_backward};

static void cat_rule(zl_scope *scope, zl_call *call) {
  zl_resolve_dim(scope, &call->shape, &call->attributes.dim);
  const int64_t dim = call->attributes.dim;
  for (int i = 1; i < call->input_count && zl_ok(scope); i++) {
    const zl_tensor *input = call->inputs[i];
    zl_shape fitted = input->shape;
    fitted.size[dim] = call->shape.size[dim];
    if (!zl_shape_equal(&fitted, &call->shape)) {
      zl_refuse(scope, "tensor %d has shape %s and the first %s; they may differ only in dim %lld",
                i + 1, zl_shape_text(&input->shape).chars,
                zl_shape_text(&call->inputs[0]->shape).chars, (long long)dim + 1);
    }
    call->shape.size[dim] = zl_min(call->shape.size[dim] + input->shape.size[dim], ZL_MAX_SIZE);
    if (input->dtype != call->dtype) call->dtype = zl_arithmetic_dtype(call->dtype, input->dtype);
  }
}

static zl_tensor *cat_forward(zl_scope *scope, const zl_call *call) {
  const int dim = (int)call->attributes.dim;
  zl_tensor *out = zl_result(scope, call);
  for (int64_t i = 0, start = 0; i < call->input_count;
       start += call->inputs[i++]->shape.size[dim]) {
    zl_store(scope, zl_slice(scope, out, dim, start, call->inputs[i]->shape.size[dim]),
             call->inputs[i], false);
  }
  return out;
}

static void cat_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  const int dim = (int)call->attributes.dim;
  int64_t start = 0;
  for (int i = 0; i < call->input_count; i++) {
    const int64_t length = call->node->inputs[i].shape.size[dim];
    if (zl_wants(call->node, i))
      zl_give(scope, call->node, i, zl_slice(scope, gradient, dim, start, length));
    start += length;
  }
}

static const zl_op cat = {"cat",
                          {{.name = "tensors", .type = ZL_ARG_TENSORS},
                           {"dim", ZL_ARG_POSITION, ZL_OPTIONAL, ZL_FIELD(dim), 0}},
                          cat_rule,
                          cat_forward,
                          .backward = cat_backward};

static void embedding_rule(zl_scope *scope, zl_call *call) {
  const zl_tensor *weight = call->inputs[1];
  zl_require_dtype(scope, call->inputs[0], ZL_INT64, "the ids");
  zl_require_floating(scope, weight, "the weight");
  zl_require_rank(scope, weight, 2, 2, "the weight");
  zl_check_indices(scope, call->inputs[0],
                   zl_max(weight->shape.size[0], call->attributes.whole_size), NULL, "token id");
  call->shape = zl_shape_with(scope, call->shape, weight->shape.size[1]);
  call->dtype = weight->dtype;
}

// Every slab is visited, whatever the ids: which chunks are gathered may not depend on the data.
static zl_tensor *embedding_forward(zl_scope *scope, const zl_call *call) {
  const zl_slabs slabs = zl_slabs_of(scope->runtime, &call->inputs[1]->shape);
  zl_tensor *weight = zl_packed(scope, call->inputs[1]);
  zl_tensor *ids = zl_as_vector(scope, call->inputs[0]);
  zl_tensor *out = zl_result(scope, call);
  if (call->attributes.whole_size) zl_fill(scope, out, 0); // for the ids that other tiles have
  zl_tensor *rows = zl_as_rows(scope, out);
  for (int64_t slab = 0; slab < slabs.count; slab++) {
    ZL_RUN(scope, ZL_KERNEL_EMBEDDING,
           &(zl_settings){.first = call->attributes.tile_start + slab * slabs.rows}, rows,
           zl_slab(scope, weight, slab), ids);
  }
  zl_save(scope, call->node, ids);
  return out;
}

static void embedding_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  const zl_slabs slabs = zl_slabs_of(scope->runtime, &call->node->inputs[1].shape);
  zl_tensor *ids = zl_load(scope, call->node, 0);
  zl_tensor *rows = zl_as_rows(scope, gradient);
  for (int64_t slab = 0; slab < slabs.count; slab++) {
    bool accumulate = false;
    zl_tensor *target = zl_gradient_slab(scope, call->node, 1, slab, &accumulate);
    if (!accumulate) zl_fill(scope, target, 0);
    ZL_RUN(scope, ZL_KERNEL_EMBEDDING_BACKWARD,
           &(zl_settings){.first = call->attributes.tile_start + slab * slabs.rows}, target, rows,
           ids);
    zl_gradient_slab_written(scope, call->node, 1, slab);
  }
}

static const zl_op embedding = {
    "embedding",       {ZL_TENSOR("ids"), ZL_TENSOR("weight")}, embedding_rule,
    embedding_forward, .backward = embedding_backward,          .tiles = ZL_TILES_EMBEDDING};

const zl_op *const zl_index_ops[] = {&gather, &scatter_add, &cat, &embedding, NULL};
