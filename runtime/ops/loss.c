// Cross-entropy, one loss for each label, with the classes in the last dim.
#include "ops/ops.h"
#include "ops/rules.h"

enum { STATS_PER_ROW = 3 };

// Turns the shape of the logits into that of the losses.
static void labels_rule(zl_scope *scope, zl_call *call, zl_tensor *labels) {
  if (!zl_ok(scope)) return;
  const int64_t classes = call->shape.size[--call->shape.rank];
  call->dtype = ZL_FLOAT32;
  if (classes == 0) zl_refuse(scope, "there are no classes");
  zl_require_dtype(scope, labels, ZL_INT64, "the labels");
  zl_require_shape(scope, labels, call->shape, "the labels");
  zl_check_indices(scope, labels, zl_max(classes, call->attributes.whole_size),
                   &call->attributes.ignore, "label");
}

static zl_tensor *empty_stats(zl_scope *scope, const zl_call *call) {
  return zl_empty(scope, ZL_FLOAT32, ZL_SHAPE(zl_shape_count(&call->shape), STATS_PER_ROW));
}

static zl_settings tile_settings(const zl_call *call, int64_t first_class) {
  return (zl_settings){.first = call->attributes.tile_start + first_class,
                       .accumulate = first_class > 0,
                       .ignore = call->attributes.ignore};
}

static zl_tensor *losses(zl_scope *scope, const zl_call *call, zl_tensor *stats,
                         zl_tensor *labels) {
  const zl_settings settings = tile_settings(call, 0);
  zl_tensor *out = zl_result(scope, call);
  ZL_RUN(scope, ZL_KERNEL_LOSS, &settings, zl_as_vector(scope, out), stats, labels);
  return out;
}

static void cross_entropy_rule(zl_scope *scope, zl_call *call) {
  zl_require_floating(scope, call->inputs[0], "the logits");
  zl_require_rank(scope, call->inputs[0], 1, ZL_MAX_DIMS, "the logits");
  labels_rule(scope, call, call->inputs[1]);
}

static zl_tensor *cross_entropy_forward(zl_scope *scope, const zl_call *call) {
  const zl_settings settings = tile_settings(call, 0);
  zl_tensor *logits = zl_as_rows(scope, call->inputs[0]);
  zl_tensor *labels = zl_as_vector(scope, call->inputs[1]);
  zl_tensor *stats = empty_stats(scope, call);
  ZL_RUN(scope, ZL_KERNEL_LOSS_SCAN, &settings, stats, logits, labels);
  zl_save(scope, call->node, logits);
  zl_save(scope, call->node, stats);
  zl_save(scope, call->node, labels);
  return losses(scope, call, stats, labels);
}

static void cross_entropy_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  const zl_settings settings = tile_settings(call, 0);
  zl_tensor *views[5] = {[4] = zl_as_vector(scope, gradient)};
  for (int i = 0; i < 3; i++) views[1 + i] = zl_load(scope, call->node, i);
  views[0] = zl_empty_like(scope, views[1]);
  zl_run(scope, ZL_KERNEL_LOSS_BACKWARD, &settings, views, ZL_COUNT(views));
  zl_give(scope, call->node, 0, zl_view_as(scope, views[0], call->node->inputs[0].shape));
}

#define IGNORE_INDEX \
  { "ignore_index", ZL_ARG_INTEGER, ZL_NAMED, ZL_FIELD(ignore), -100 }

static const zl_op cross_entropy = {"cross_entropy",
                                    {ZL_TENSOR("logits"), ZL_TENSOR("labels"), IGNORE_INDEX},
                                    cross_entropy_rule,
                                    cross_entropy_forward,
                                    .backward = cross_entropy_backward};

// The fused head never holds the logits whole. They are cut into tiles, by the weight's slabs and
// then by rows, and each is a saved activation of its own.
typedef struct tiling {
  zl_slabs classes, rows;
  int64_t row_count;
} tiling;

enum { SAVED_INPUT, SAVED_WEIGHT, SAVED_LABELS, SAVED_TILES };

static tiling tiling_of(const zl_scope *scope, const zl_call *call, const zl_shape *weight) {
  const zl_slabs classes = zl_slabs_of(scope->runtime, weight);
  const int64_t rows = zl_shape_count(&call->shape);
  return (tiling){classes, zl_slabs_of(scope->runtime, &ZL_SHAPE(rows, classes.rows)), rows};
}

static zl_tensor *rows_of(zl_scope *scope, const zl_tensor *tensor, const tiling *tiles,
                          int64_t band) {
  const int64_t first = band * tiles->rows.rows;
  return zl_slice(scope, tensor, 0, first, zl_min(tiles->rows.rows, tiles->row_count - first));
}

static void head_rule(zl_scope *scope, zl_call *call) {
  zl_linear_rule(scope, call);
  if (zl_ok(scope)) zl_check(scope, zl_shape_check(&call->shape));
  labels_rule(scope, call, call->inputs[2]);
}

static zl_tensor *head_forward(zl_scope *scope, const zl_call *call) {
  const tiling tiles = tiling_of(scope, call, &call->inputs[1]->shape);
  const zl_dtype dtype = call->inputs[1]->dtype;
  zl_tensor *x = zl_as_rows(scope, zl_as(scope, call->inputs[0], dtype));
  zl_tensor *weight = zl_packed(scope, call->inputs[1]);
  zl_tensor *labels = zl_as_vector(scope, call->inputs[2]);
  zl_tensor *stats = empty_stats(scope, call);
  zl_save(scope, call->node, zl_wants(call->node, 1) ? x : NULL);
  zl_save(scope, call->node, zl_wants(call->node, 0) ? weight : NULL);
  zl_save(scope, call->node, labels);
  const int64_t mark = zl_scope_mark(scope);
  for (int64_t tile = 0; tile < tiles.classes.count * tiles.rows.count && zl_ok(scope); tile++) {
    const int64_t slab = tile / tiles.rows.count;
    const int64_t band = tile % tiles.rows.count;
    const zl_settings settings = tile_settings(call, slab * tiles.classes.rows);
    zl_tensor *rows = rows_of(scope, x, &tiles, band);
    zl_tensor *columns = zl_swap_dims(scope, zl_slab(scope, weight, slab), 0, 1);
    zl_tensor *logits =
        columns ? zl_empty(scope, dtype, ZL_SHAPE(rows->shape.size[0], columns->shape.size[1]))
                : NULL;
    zl_multiply_into(scope, logits, rows, columns, NULL, false);
    ZL_RUN(scope, ZL_KERNEL_LOSS_SCAN, &settings, rows_of(scope, stats, &tiles, band), logits,
           rows_of(scope, labels, &tiles, band));
    zl_save(scope, call->node, logits);
    zl_scope_unwind(scope, mark, NULL);
  }
  if (call->attributes.merge)
    stats = call->attributes.merge(scope, &call->attributes, stats, labels);
  zl_save(scope, call->node, stats);
  return losses(scope, call, stats, labels);
}

static void head_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_node *node = call->node;
  const tiling tiles = tiling_of(scope, call, &node->inputs[1].shape);
  zl_tensor *x = zl_load(scope, node, SAVED_INPUT);
  zl_tensor *weight = zl_load(scope, node, SAVED_WEIGHT);
  zl_tensor *labels = zl_load(scope, node, SAVED_LABELS);
  zl_tensor *stats = zl_load(scope, node, node->saved.count - 1);
  zl_tensor *dloss = zl_as_vector(scope, gradient);
  zl_tensor *dx = weight ? zl_empty(scope, ZL_FLOAT32, node->inputs[0].shape) : NULL;
  const int64_t mark = zl_scope_mark(scope);
  for (int64_t tile = 0; tile < tiles.classes.count * tiles.rows.count && zl_ok(scope); tile++) {
    const int64_t slab = tile / tiles.rows.count;
    const int64_t band = tile % tiles.rows.count;
    const zl_settings settings = tile_settings(call, slab * tiles.classes.rows);
    zl_tensor *logits = zl_load(scope, node, SAVED_TILES + tile);
    zl_forget(node, SAVED_TILES + tile);
    zl_tensor *dlogits = node->retained ? zl_empty_like(scope, logits) : logits;
    ZL_RUN(scope, ZL_KERNEL_LOSS_BACKWARD, &settings, dlogits, logits,
           rows_of(scope, stats, &tiles, band), rows_of(scope, labels, &tiles, band),
           rows_of(scope, dloss, &tiles, band));
    if (dx)
      zl_multiply_into(scope, rows_of(scope, zl_as_rows(scope, dx), &tiles, band), dlogits,
                       zl_slab(scope, weight, slab), NULL, slab > 0);
    if (x) {
      bool accumulate = false;
      zl_tensor *target = zl_gradient_slab(scope, node, 1, slab, &accumulate);
      zl_multiply_into(scope, target, zl_swap_dims(scope, dlogits, 0, 1),
                       rows_of(scope, x, &tiles, band), NULL, accumulate);
      if (band + 1 == tiles.rows.count) zl_gradient_slab_written(scope, node, 1, slab);
    }
    zl_scope_unwind(scope, mark, NULL);
  }
  if (dx) zl_give(scope, node, 0, dx);
}

static const zl_op linear_cross_entropy = {
    "linear_cross_entropy",
    {ZL_INPUT, ZL_TENSOR("weight"), ZL_TENSOR("labels"), IGNORE_INDEX},
    head_rule,
    head_forward,
    .backward = head_backward};

const zl_op *const zl_loss_ops[] = {&cross_entropy, &linear_cross_entropy, NULL};
