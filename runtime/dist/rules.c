// What each op does with tiles. A rule runs the op on them where that gives a tile of the right
// answer, adding the collectives that it takes, and refuses otherwise.
#include "dist/rules.h"

#include <assert.h>
#include <string.h>
#include <xxhash.h>

#include "dist/collectives.h"
#include "dist/transform.h"
#include "ops/ops.h"
#include "ops/rules.h"

typedef struct tiled_call {
  const zl_op *op;
  zl_attributes attributes;
  zl_tensor *inputs[5];
  int count;
  zl_spec spec; // of the first tiled input
} tiled_call;

// Collectives will mix the ranks' results, so they must come from tiles of one parameter.
static void note_weights(zl_scope *scope, const tiled_call *call) {
  for (int i = 0; i < call->count; i++) {
    const zl_tensor *input = call->inputs[i];
    const char *name =
        zl_tensor_is_tiled(input) && input->role == ZL_PARAMETER ? input->storage->name : NULL;
    if (name)
      zl_check(scope, zl_group_note_use(call->spec.group, XXH3_64bits(name, strlen(name)), name));
  }
}

static zl_tensor *refuse(zl_scope *scope, const tiled_call *call, const char *reason) {
  zl_refuse(scope, "%s: %s (%s); redistribute it first, or work on t:tile()", call->op->name,
            reason, zl_spec_text(&call->spec).chars);
  return NULL;
}

// Runs the op on the tiles. Its result is a tile under `spec` of a tensor whose shape follows.
static zl_tensor *run(zl_scope *scope, const tiled_call *call, zl_spec spec,
                      const zl_shape *old_whole, const int *old_dims) {
  if (!zl_ok(scope)) return NULL;
  zl_tensor *tile = zl_apply_locally(scope, call->op, &call->attributes, call->inputs, call->count);
  if (scope->status == ZL_INVALID)
    zl_set_message("%s (a sharded tensor's shape is given as that of its tile)", zl_message());
  if (!tile) return NULL;
  spec.whole = tile->shape;
  for (int i = 0; i < spec.count; i++) {
    spec.whole.size[spec.dims[i]] =
        spec.uneven ? old_whole->size[old_dims[i]] : tile->shape.size[spec.dims[i]] * spec.parts[i];
  }
  return zl_as_tile(scope, tile, &spec);
}

static zl_tensor *run_as(zl_scope *scope, const tiled_call *call, zl_spec spec) {
  return run(scope, call, spec, &call->spec.whole, call->spec.dims);
}

// The spec on a tensor with more dims in front.
static zl_spec shifted(zl_spec spec, int added) {
  for (int i = 0; i < spec.count; i++) spec.dims[i] += added;
  return spec;
}

// Operands that are whole are cut, or shared if they broadcast along every cut dim.
static zl_tensor *pointwise(zl_scope *scope, tiled_call *call) {
  zl_shape whole = call->spec.whole;
  for (int i = 0; i < call->count; i++)
    whole = zl_broadcast_shapes(scope, &whole, zl_whole_shape(call->inputs[i]));
  const zl_spec spec = shifted(call->spec, whole.rank - call->spec.whole.rank);
  for (int i = 0; i < call->count && zl_ok(scope); i++) {
    zl_tensor **input = &call->inputs[i];
    const zl_shape *shape = zl_whole_shape(*input);
    const zl_spec wanted = shifted(spec, shape->rank - whole.rank);
    int spanned = 0;
    for (int d = 0; d < spec.count; d++)
      spanned += wanted.dims[d] >= 0 && shape->size[wanted.dims[d]] == whole.size[spec.dims[d]];
    const bool is_tiled = (*input)->spec.count > 0;
    if (is_tiled ? !zl_spec_equal(&(*input)->spec, &wanted) || spanned < spec.count
                 : spanned > 0 && spanned < spec.count) {
      return refuse(scope, call, "an operand is laid out differently from one that is sharded");
    }
    if (!is_tiled)
      *input = spanned ? zl_redistribute(scope, *input, wanted)
                       : zl_share_with(scope, spec.group, *input);
  }
  return run_as(scope, call, spec);
}

// The mask is a tile of the whole tensor's, and is kept for backward.
static zl_tensor *dropout(zl_scope *scope, tiled_call *call) {
  assert(call->inputs[0]);
  zl_tensor *ones = zl_filled(scope, call->inputs[0]->dtype, call->spec.whole, 1);
  zl_tensor *mask = ZL_APPLY(scope, call->op, &call->attributes, ones);
  return ZL_APPLY(scope, zl_op_named("mul"), NULL, call->inputs[0], mask);
}

static zl_tensor *copy(zl_scope *scope, tiled_call *call) {
  zl_tensor *target = call->inputs[0];
  if (!zl_tensor_is_tiled(target))
    return refuse(scope, call, "the source is sharded and the target is not");
  zl_require_broadcast(scope, zl_whole_shape(call->inputs[1]), &target->spec.whole);
  return zl_ok(scope) ? pointwise(scope, call) : NULL;
}

// Tiles can agree in shape where the whole tensors do not.
static zl_tensor *swiglu(zl_scope *scope, tiled_call *call) {
  zl_tensor up = {.shape = *zl_whole_shape(call->inputs[1])};
  zl_require_shape(scope, &up, *zl_whole_shape(call->inputs[0]), "swiglu: up, like gate,");
  return zl_ok(scope) ? pointwise(scope, call) : NULL;
}

static zl_tensor *reorder(zl_scope *scope, tiled_call *call) {
  const zl_shape *whole = &call->spec.whole;
  zl_attributes attributes = call->attributes;
  zl_spec spec = call->spec;
  if (attributes.list.rank == 0) {
    zl_resolve_dim(scope, whole, &attributes.dim);
    zl_resolve_dim(scope, whole, &attributes.other_dim);
  }
  for (int i = 0; i < spec.count; i++) {
    const int old = call->spec.dims[i];
    if (attributes.list.rank == 0)
      spec.dims[i] = (int)(old == attributes.dim         ? attributes.other_dim
                           : old == attributes.other_dim ? attributes.dim
                                                         : old);
    for (int dim = 0; dim < attributes.list.rank; dim++) {
      if (attributes.list.size[dim] == old || attributes.list.size[dim] == old - whole->rank)
        spec.dims[i] = dim;
    }
  }
  return run_as(scope, call, spec);
}

// A cut survives in the new dim that has as many runs of elements in front of it.
static zl_tensor *reshape(zl_scope *scope, tiled_call *call) {
  zl_tensor whole = {.shape = call->spec.whole};
  zl_call resolved = {
      .op = call->op, .attributes = call->attributes, .inputs = (zl_tensor *[]){&whole}};
  zl_reshape_rule(scope, &resolved);
  zl_spec spec = call->spec;
  zl_shape *shape = &resolved.shape;
  const int64_t runs = zl_shape_product(&whole.shape, 0, spec.dims[0]) * spec.sections;
  for (int dim = shape->rank - 1;
       dim >= 0 && zl_ok(scope) && spec.count == 1 && zl_shape_count(shape) > 0; dim--) {
    const int64_t before = zl_shape_product(shape, 0, dim);
    const int64_t sections = runs / before;
    if (runs % before != 0 || sections > INT32_MAX) continue;
    if (spec.uneven ? sections > 1 || shape->size[dim] != whole.shape.size[spec.dims[0]]
                    : shape->size[dim] % (sections * spec.parts[0]) != 0)
      continue;
    shape->size[dim] =
        spec.uneven ? call->inputs[0]->shape.size[spec.dims[0]] : shape->size[dim] / spec.parts[0];
    call->attributes.list = *shape;
    spec.dims[0] = dim;
    spec.sections = (int)sections;
    return run_as(scope, call, spec);
  }
  return refuse(scope, call, "the new shape has no dim that divides as the tensor is sharded");
}

static int index_of_dim(const zl_spec *spec, int64_t dim) {
  int index = spec->count - 1;
  while (index >= 0 && spec->dims[index] != dim) index--;
  return index;
}

// Along the cut dim, only whole sections can be taken.
static zl_tensor *narrow(zl_scope *scope, tiled_call *call) {
  zl_attributes *range = &call->attributes;
  zl_spec spec = call->spec;
  zl_resolve_dim(scope, &spec.whole, &range->dim);
  if (index_of_dim(&spec, range->dim) < 0) return run_as(scope, call, spec);
  const int64_t section = spec.whole.size[range->dim] / spec.sections;
  if (spec.count > 1 || spec.uneven || range->step != 1 || section == 0 ||
      range->length < section || range->start % section != 0 || range->length % section != 0) {
    return refuse(scope, call, "the range cuts across the tiles of a sharded tensor");
  }
  spec.sections = (int)zl_min(range->length / section, spec.sections);
  range->start /= spec.parts[0];
  range->length /= spec.parts[0];
  return run_as(scope, call, spec);
}

static zl_tensor *select_along(zl_scope *scope, tiled_call *call) {
  zl_spec spec = call->spec;
  zl_resolve_dim(scope, &spec.whole, &call->attributes.dim);
  if (index_of_dim(&spec, call->attributes.dim) >= 0)
    return refuse(scope, call, "only one rank has that position of a sharded tensor");
  for (int i = 0; i < spec.count; i++) spec.dims[i] -= spec.dims[i] > call->attributes.dim;
  return run_as(scope, call, spec);
}

// Whether the tensor is cut along just that dim, in the call's group.
static bool is_cut_along(const tiled_call *call, const zl_tensor *tensor, int dim) {
  return zl_tensor_is_tiled(tensor) && tensor->spec.count == 1 && tensor->spec.dims[0] == dim &&
         tensor->spec.group == call->spec.group;
}

static void describe_tile(tiled_call *call, const zl_spec *spec) {
  call->attributes.whole_size = spec->whole.size[spec->dims[0]];
  call->attributes.tile_start = zl_tile_start(spec, 0, zl_group_ranks(spec->group).rank);
}

// Any of the query, key and value that is whole is cut as the others are.
static zl_tensor *attention(zl_scope *scope, tiled_call *call) {
  for (int i = 0; i < 3; i++) {
    const zl_tensor *input = call->inputs[i];
    if (zl_tensor_is_tiled(input) &&
        (!is_cut_along(call, input, 1) || input->spec.sections > 1 || input->spec.uneven))
      return refuse(scope, call,
                    "the query, key and value must all be sharded evenly by heads, and one is not");
  }
  if (zl_tensor_is_tiled(call->inputs[3]))
    return refuse(scope, call, "the positions must be whole");
  for (int i = 0; i < 3 && zl_ok(scope); i++) {
    if (!zl_tensor_is_tiled(call->inputs[i]))
      call->inputs[i] = zl_redistribute(scope, call->inputs[i], call->spec);
  }
  describe_tile(call, &call->spec);
  return run_as(scope, call, call->spec);
}

static bool only_first_is_tiled(const tiled_call *call) {
  for (int i = 1; i < call->count; i++) {
    if (zl_tensor_is_tiled(call->inputs[i])) return false;
  }
  return true;
}

// Each rank has whole rows, and so a part of the parameters' gradients.
static zl_tensor *norm(zl_scope *scope, tiled_call *call) {
  if (!only_first_is_tiled(call) || index_of_dim(&call->spec, call->spec.whole.rank - 1) >= 0)
    return refuse(scope, call, "only the input may be sharded, and not along its last dim");
  for (int i = 1; i < call->count; i++) {
    if (call->inputs[i]) call->inputs[i] = zl_share_with(scope, call->spec.group, call->inputs[i]);
  }
  return run_as(scope, call, call->spec);
}

static zl_tensor *rope(zl_scope *scope, tiled_call *call) {
  if (!only_first_is_tiled(call) || index_of_dim(&call->spec, 2) >= 0 ||
      index_of_dim(&call->spec, 3) >= 0)
    return refuse(scope, call, "only the input may be sharded, by batch or by heads");
  return run_as(scope, call, call->spec);
}

// The spec of a result whose last dim is one of the weight's.
static zl_tensor *run_by_columns(zl_scope *scope, tiled_call *call, int rank) {
  const zl_spec *weight = &call->inputs[1]->spec;
  zl_spec spec = *weight;
  spec.dims[0] = rank - 1;
  return run(scope, call, spec, &weight->whole, weight->dims);
}

static zl_tensor *linear(zl_scope *scope, tiled_call *call) {
  note_weights(scope, call);
  zl_tensor **x = &call->inputs[0];
  zl_tensor *bias = call->inputs[2];
  const zl_spec *weight = &call->inputs[1]->spec;
  zl_spec last = *weight;
  last.dims[0] = -1;
  if (is_cut_along(call, call->inputs[1], 0) && !zl_tensor_is_tiled(*x)) {
    *x = zl_share_with(scope, weight->group, *x);
    if (bias && !zl_spec_equal(&bias->spec, weight))
      call->inputs[2] = zl_redistribute(scope, bias, last);
    if (bias && zl_whole_shape(bias)->size[0] != weight->whole.size[0])
      zl_refuse(scope, "linear: the bias must have as many elements as the weight has rows");
    return zl_ok(scope) ? run_by_columns(scope, call, (*x)->shape.rank) : NULL;
  }
  if (!is_cut_along(call, call->inputs[1], 1) || zl_tensor_is_tiled(bias)) {
    return refuse(scope, call,
                  "a sharded input needs a weight that is sharded by its inputs, and a whole bias");
  }
  *x = zl_redistribute(scope, *x, last);
  if (zl_ok(scope) && (*x)->spec.whole.size[(*x)->shape.rank - 1] != weight->whole.size[1])
    zl_refuse(scope, "linear: a weight of shape %s does not take an input of shape %s",
              zl_shape_text(&weight->whole).chars, zl_shape_text(&(*x)->spec.whole).chars);
  call->inputs[2] = NULL;
  if (bias) zl_require_shape(scope, bias, ZL_SHAPE(weight->whole.size[0]), "linear: the bias");
  zl_tensor *sum =
      zl_sum_over(scope, weight->group, zl_apply_locally(scope, call->op, NULL, call->inputs, 3));
  return bias ? ZL_APPLY(scope, zl_op_named("add"), NULL, sum, bias) : sum;
}

// Two weights that are cut by the same outputs make one tile. Any others make two results to add.
static zl_tensor *adapted(zl_scope *scope, tiled_call *call) {
  enum { X, WEIGHT, BIAS, HIDDEN, UP };
  zl_tensor **inputs = call->inputs;
  if (is_cut_along(call, inputs[WEIGHT], 0) &&
      zl_spec_equal(&inputs[WEIGHT]->spec, &inputs[UP]->spec) &&
      inputs[WEIGHT]->spec.whole.size[0] == inputs[UP]->spec.whole.size[0] &&
      !zl_tensor_is_tiled(inputs[X]) && !zl_tensor_is_tiled(inputs[HIDDEN])) {
    inputs[HIDDEN] = zl_share_with(scope, call->spec.group, inputs[HIDDEN]);
    return zl_ok(scope) ? linear(scope, call) : NULL;
  }
  const zl_op *product = zl_op_named("linear");
  zl_tensor *base = ZL_APPLY(scope, product, NULL, inputs[X], inputs[WEIGHT], inputs[BIAS]);
  zl_tensor *hidden = ZL_APPLY(scope, zl_op_named("mul"), NULL, inputs[HIDDEN],
                               zl_number(scope, call->attributes.scale));
  return ZL_APPLY(scope, zl_op_named("add"), NULL, base,
                  ZL_APPLY(scope, product, NULL, hidden, inputs[UP], NULL));
}

static bool is_cut_by_vocabulary(const tiled_call *call) {
  return is_cut_along(call, call->inputs[1], 0) && call->inputs[1]->spec.sections == 1 &&
         !zl_tensor_is_tiled(call->inputs[0]);
}

static zl_tensor *embedding(zl_scope *scope, tiled_call *call) {
  note_weights(scope, call);
  if (is_cut_along(call, call->inputs[1], 1) && !zl_tensor_is_tiled(call->inputs[0]))
    return run_by_columns(scope, call, call->inputs[0]->shape.rank + 1);
  if (!is_cut_by_vocabulary(call))
    return refuse(scope, call, "only the weight may be sharded, along one dim");
  describe_tile(call, &call->spec);
  return zl_sum_over(scope, call->spec.group,
                     zl_apply_locally(scope, call->op, &call->attributes, call->inputs, 2));
}

// From each tile's three figures for a row (see ZL_KERNEL_LOSS_SCAN), those of the whole row.
static zl_tensor *merge_stats(zl_scope *scope, const zl_attributes *attributes, zl_tensor *stats,
                              zl_tensor *labels) {
  const zl_spec *spec = &attributes->spec;
  const int ranks = zl_group_ranks(spec->group).size;
  zl_tensor *all = zl_all_gather(scope, spec->group, stats);
  if (!all) return NULL;
  const zl_shape column = ZL_SHAPE(stats->shape.size[0], 1);
  zl_tensor *merged[3];
  for (int i = 0; i < 3; i++) merged[i] = zl_slice(scope, stats, 1, i, 1);
  labels = zl_view_as(scope, labels, column);
  for (int rank = 0; rank < ranks; rank++) {
    zl_tensor *theirs[3];
    for (int i = 0; i < 3; i++)
      theirs[i] =
          zl_view_as(scope, zl_slice(scope, zl_slice(scope, all, 0, rank, 1), 2, i, 1), column);
    zl_tensor *next[3] = {theirs[0], theirs[1], theirs[2]};
    if (rank > 0) {
      next[0] = zl_binary(scope, ZL_KERNEL_MAXIMUM, merged[0], theirs[0]);
      zl_tensor *earlier = zl_mul(
          scope, merged[1], zl_unary(scope, ZL_KERNEL_EXP, zl_sub(scope, merged[0], next[0])));
      next[1] =
          zl_binary(scope, ZL_KERNEL_ADD, earlier,
                    zl_mul(scope, theirs[1],
                           zl_unary(scope, ZL_KERNEL_EXP, zl_sub(scope, theirs[0], next[0]))));
      zl_tensor *start =
          zl_filled(scope, ZL_INT64, (zl_shape){0}, (double)zl_tile_start(spec, 0, rank));
      next[2] =
          zl_where(scope, zl_binary(scope, ZL_KERNEL_GE, labels, start), theirs[2], merged[2]);
    }
    for (int i = 0; i < 3; i++) zl_store(scope, merged[i], next[i], false);
  }
  return stats;
}

// The logits are never gathered: only three figures a row are.
static zl_tensor *head(zl_scope *scope, tiled_call *call) {
  enum { X, WEIGHT, LABELS, HIDDEN, UP };
  zl_tensor **inputs = call->inputs;
  note_weights(scope, call);
  if (!is_cut_by_vocabulary(call) || zl_tensor_is_tiled(inputs[LABELS]) ||
      zl_tensor_is_tiled(inputs[HIDDEN]))
    return refuse(scope, call, "only the weight may be sharded, by its vocabulary");
  describe_tile(call, &call->spec);
  call->attributes.spec = call->spec;
  call->attributes.merge = merge_stats;
  inputs[X] = zl_share_with(scope, call->spec.group, inputs[X]);
  if (inputs[UP]) {
    if (zl_whole_shape(inputs[UP])->size[0] != call->spec.whole.size[0])
      return refuse(scope, call, "the adapter must have as many rows as the weight");
    inputs[HIDDEN] = zl_share_with(scope, call->spec.group, inputs[HIDDEN]);
    if (!zl_spec_equal(&inputs[UP]->spec, &call->spec))
      inputs[UP] = zl_redistribute(scope, inputs[UP], call->spec);
  }
  return zl_apply_locally(scope, call->op, &call->attributes, inputs, call->count);
}

static zl_tensor *no_rule(zl_scope *scope, tiled_call *call) {
  return refuse(scope, call, "it has no rule for a sharded tensor");
}

static zl_tensor *(*const rules[ZL_TILING_COUNT])(zl_scope *scope, tiled_call *call) = {
    [ZL_TILES_REFUSED] = no_rule,     [ZL_TILES_POINTWISE] = pointwise,
    [ZL_TILES_ALIKE] = swiglu,        [ZL_TILES_DROPOUT] = dropout,
    [ZL_TILES_COPY] = copy,           [ZL_TILES_REORDER] = reorder,
    [ZL_TILES_RESHAPE] = reshape,     [ZL_TILES_NARROW] = narrow,
    [ZL_TILES_SELECT] = select_along, [ZL_TILES_ROWS] = norm,
    [ZL_TILES_ROPE] = rope,           [ZL_TILES_ATTENTION] = attention,
    [ZL_TILES_LINEAR] = linear,       [ZL_TILES_ADAPTED] = adapted,
    [ZL_TILES_EMBEDDING] = embedding, [ZL_TILES_HEAD] = head,
};

zl_tensor *zl_apply_to_tiles(zl_scope *scope, const zl_op *op, zl_attributes attributes,
                             zl_tensor *const *inputs, int count) {
  tiled_call call = {.op = op, .attributes = attributes, .count = count};
  for (int i = count - 1; i >= 0; i--) {
    if (zl_tensor_is_tiled(inputs[i])) call.spec = inputs[i]->spec;
    if (i < ZL_COUNT(call.inputs)) call.inputs[i] = inputs[i];
  }
  for (int i = 0; i < count; i++) {
    if (zl_tensor_is_tiled(inputs[i]) && inputs[i]->spec.group != call.spec.group)
      return refuse(scope, &call, "its inputs are sharded in different process groups");
  }
  return rules[op->tiles](scope, &call);
}
