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

static zl_tensor *empty_stats(zl_scope *scope, int64_t rows) {
  return zl_empty(scope, ZL_FLOAT32, ZL_SHAPE(rows, STATS_PER_ROW));
}

static zl_settings tile_settings(const zl_call *call, int64_t first_class) {
  return (zl_settings){.first = call->attributes.tile_start + first_class,
                       .accumulate = first_class > 0,
                       .ignore = call->attributes.ignore,
                       .softcap = call->attributes.softcap};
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
  zl_tensor *stats = empty_stats(scope, zl_shape_count(&call->shape));
  zl_tensor *out = zl_result(scope, call);
  ZL_RUN(scope, ZL_KERNEL_LOSS_SCAN, &settings, stats, logits, labels);
  ZL_RUN(scope, ZL_KERNEL_LOSS, &settings, zl_as_vector(scope, out), stats, labels);
  zl_save(scope, call->node, logits);
  zl_save(scope, call->node, stats);
  zl_save(scope, call->node, labels);
  return out;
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

// The fused head makes logits only for the rows that have a label, and never holds them whole. They
// are cut into tiles, each a saved activation of its own: by the weight's slabs, then into the
// classes that suit the grain's width and the few left over, and then by rows.
typedef struct tile {
  zl_range classes, rows; // the former within a slab
} tile;

enum { SAVED_INPUT, SAVED_WEIGHT, SAVED_LABELS, SAVED_TAKEN, SAVED_PLACES, SAVED_TILES };

// The first follows a tile of all zeros. Classes with no rows still have one.
static bool next_tile(const zl_scope *scope, int64_t classes, int64_t rows, tile *at) {
  enum { ROUND_ROWS = 64 };
  const zl_grain grain = zl_grain_of(scope->runtime);
  at->rows.first += at->rows.count;
  if (at->classes.count == 0 || at->rows.first == rows) {
    at->classes.first += at->classes.count;
    const int64_t left = classes - at->classes.first;
    if (left == 0) return false;
    at->classes.count = left < grain.width ? left : left - left % grain.width;
    at->rows.first = 0;
  }
  const int64_t most = zl_max(1, grain.tile / at->classes.count);
  at->rows.count =
      zl_min(rows - at->rows.first, most - (most > ROUND_ROWS ? most % ROUND_ROWS : 0));
  return zl_ok(scope);
}

static zl_tensor *rows_of(zl_scope *scope, const zl_tensor *tensor, zl_range rows) {
  return zl_slice(scope, tensor, 0, rows.first, rows.count);
}

// The rows with a label. Unless that is all of them, `taken` has their numbers, and `places` has
// each row's place among them, or their count.
typedef struct labelled {
  int64_t count;
  zl_tensor *labels, *taken, *places;
} labelled;

static zl_tensor *integers(zl_scope *scope, const int64_t *values, int64_t count) {
  zl_tensor *tensor = zl_empty(scope, ZL_INT64, ZL_SHAPE(count));
  zl_tensor_write(scope, tensor, values);
  return tensor;
}

// The rule has just had the labels on the host. A dry run has no values, and takes every row.
static labelled find_labelled(zl_scope *scope, const zl_call *call) {
  const int64_t rows = zl_shape_count(&call->shape);
  labelled found = {.count = rows, .labels = zl_as_vector(scope, call->inputs[2])};
  int64_t *labels =
      scope->runtime->backend->dry ? NULL : zl_scope_allocate(scope, 3 * rows, sizeof *labels);
  if (!labels) return found;
  int64_t *taken = labels + rows;
  int64_t *places = taken + rows;
  int64_t count = 0;
  zl_read_integers(scope, call->inputs[2], labels);
  for (int64_t row = 0; row < rows; row++) {
    if (labels[row] == call->attributes.ignore) continue;
    labels[count] = labels[row];
    taken[count++] = row;
  }
  for (int64_t row = 0, next = 0; row < rows; row++)
    places[row] = next < count && taken[next] == row ? next++ : count;
  if (count < rows)
    found = (labelled){count, integers(scope, labels, count), integers(scope, taken, count),
                       integers(scope, places, rows)};
  free(labels);
  return found;
}

static zl_tensor *picked(zl_scope *scope, zl_tensor *matrix, zl_tensor *rows, zl_dtype dtype) {
  if (!zl_ok(scope) || !rows) return zl_as(scope, matrix, dtype);
  zl_tensor *out = zl_empty(scope, dtype, ZL_SHAPE(rows->shape.size[0], matrix->shape.size[1]));
  ZL_RUN(scope, ZL_KERNEL_EMBEDDING, NULL, out, matrix, rows);
  return out;
}

// For a result of each labelled row, and after them the zeros that stand for any other's.
static zl_tensor *empty_results(zl_scope *scope, const labelled *rows, int64_t width,
                                zl_dtype dtype) {
  const int64_t spare = rows->places != NULL;
  zl_tensor *results = zl_empty(scope, dtype, ZL_SHAPE(rows->count + spare, width));
  zl_fill(scope, rows_of(scope, results, (zl_range){rows->count, spare}), 0);
  return results;
}

static void head_rule(zl_scope *scope, zl_call *call) {
  zl_linear_rule(scope, call);
  zl_resolve_softcap(scope, &call->attributes.softcap);
  if (zl_ok(scope)) zl_check(scope, zl_shape_check(&call->shape));
  labels_rule(scope, call, call->inputs[2]);
}

static zl_tensor *logits_of(zl_scope *scope, zl_tensor *x, zl_tensor *weight, double softcap) {
  if (!zl_ok(scope)) return NULL;
  zl_tensor *logits = zl_empty(scope, x->dtype, ZL_SHAPE(x->shape.size[0], weight->shape.size[0]));
  zl_multiply_into(scope, logits, x, zl_swap_dims(scope, weight, 0, 1), NULL,
                   softcap > 0 ? 1 / softcap : 1, false);
  if (softcap == 0 || !zl_ok(scope)) return logits;
  ZL_RUN(scope, ZL_KERNEL_TANH, NULL, logits, logits);
  ZL_RUN(scope, ZL_KERNEL_MUL, NULL, logits, logits,
         zl_broadcast(scope, zl_number(scope, softcap), logits->shape));
  return logits;
}

static void scan_slab(zl_scope *scope, const zl_call *call, zl_tensor *stats, zl_tensor *x,
                      zl_tensor *labels, zl_tensor *slab, int64_t first_class) {
  slab = zl_hold(scope, slab);
  const int64_t mark = zl_scope_mark(scope);
  for (tile at = {0}; slab && next_tile(scope, slab->shape.size[0], x->shape.size[0], &at);) {
    const zl_settings settings = tile_settings(call, first_class + at.classes.first);
    zl_tensor *logits = logits_of(scope, rows_of(scope, x, at.rows),
                                  rows_of(scope, slab, at.classes), settings.softcap);
    ZL_RUN(scope, ZL_KERNEL_LOSS_SCAN, &settings, rows_of(scope, stats, at.rows), logits,
           rows_of(scope, labels, at.rows));
    zl_save(scope, call->node, logits);
    zl_scope_unwind(scope, mark, NULL);
  }
  zl_let_go(scope, slab);
}

static zl_tensor *head_forward(zl_scope *scope, const zl_call *call) {
  const zl_slabs slabs = zl_slabs_of(scope->runtime, &call->inputs[1]->shape);
  const labelled rows = find_labelled(scope, call);
  zl_tensor *x =
      picked(scope, zl_as_rows(scope, call->inputs[0]), rows.taken, call->inputs[1]->dtype);
  zl_tensor *weight = zl_packed(scope, call->inputs[1]);
  zl_tensor *stats = empty_stats(scope, rows.count);
  zl_tensor *const saved[SAVED_TILES] = {zl_wants(call->node, 1) ? x : NULL,
                                         zl_wants(call->node, 0) ? weight : NULL, rows.labels,
                                         rows.taken, rows.places};
  for (int i = 0; i < SAVED_TILES; i++) zl_save(scope, call->node, saved[i]);
  for (int64_t slab = 0; slab < slabs.count; slab++)
    scan_slab(scope, call, stats, x, rows.labels, zl_slab(scope, weight, slab), slab * slabs.rows);
  if (call->attributes.merge)
    stats = call->attributes.merge(scope, &call->attributes, stats, rows.labels);
  zl_save(scope, call->node, stats);
  const zl_settings settings = tile_settings(call, 0);
  zl_tensor *losses = empty_results(scope, &rows, 1, ZL_FLOAT32);
  ZL_RUN(scope, ZL_KERNEL_LOSS, &settings,
         zl_as_vector(scope, rows_of(scope, losses, (zl_range){0, rows.count})), stats,
         rows.labels);
  return zl_view_as(scope, picked(scope, losses, rows.places, ZL_FLOAT32), call->shape);
}

// All but `weight` have a row for each labelled one. It and dx are NULL together.
typedef struct head_pass {
  labelled rows;
  zl_tensor *x, *weight, *stats, *dloss, *dx;
  int64_t next_saved;
} head_pass;

static void slab_backward(zl_scope *scope, const zl_call *call, head_pass *pass, int64_t slab) {
  zl_node *node = call->node;
  const zl_shape *shape = &node->inputs[1].shape;
  const int64_t most = zl_slabs_of(scope->runtime, shape).rows;
  const int64_t classes = zl_min(most, shape->size[0] - slab * most);
  bool accumulate = false;
  zl_tensor *dweight = pass->x ? zl_gradient_slab(scope, node, 1, slab, &accumulate) : NULL;
  zl_tensor *weight = pass->dx ? zl_hold(scope, zl_slab(scope, pass->weight, slab)) : NULL;
  const int64_t mark = zl_scope_mark(scope);
  for (tile at = {0}; next_tile(scope, classes, pass->rows.count, &at);) {
    const zl_settings settings = tile_settings(call, slab * most + at.classes.first);
    zl_tensor *logits = zl_load(scope, node, pass->next_saved);
    zl_forget(node, pass->next_saved++);
    zl_tensor *dlogits = node->retained ? zl_empty_like(scope, logits) : logits;
    ZL_RUN(scope, ZL_KERNEL_LOSS_BACKWARD, &settings, dlogits, logits,
           rows_of(scope, pass->stats, at.rows), rows_of(scope, pass->rows.labels, at.rows),
           rows_of(scope, pass->dloss, at.rows));
    if (weight)
      zl_multiply_into(scope, rows_of(scope, pass->dx, at.rows), dlogits,
                       rows_of(scope, weight, at.classes), NULL, 1, settings.accumulate);
    if (dweight)
      zl_multiply_into(scope, rows_of(scope, dweight, at.classes),
                       zl_swap_dims(scope, dlogits, 0, 1), rows_of(scope, pass->x, at.rows), NULL,
                       1, accumulate || at.rows.first > 0);
    zl_scope_unwind(scope, mark, NULL);
  }
  zl_let_go(scope, weight);
  if (dweight) zl_gradient_slab_written(scope, node, 1, slab);
}

static void head_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_node *node = call->node;
  const zl_shape *shape = &node->inputs[1].shape;
  const zl_slabs slabs = zl_slabs_of(scope->runtime, shape);
  zl_tensor *saved[SAVED_TILES];
  for (int i = 0; i < SAVED_TILES; i++) saved[i] = zl_load(scope, node, i);
  if (!zl_ok(scope)) return;
  head_pass pass = {.rows = {zl_tensor_count(saved[SAVED_LABELS]), saved[SAVED_LABELS],
                             saved[SAVED_TAKEN], saved[SAVED_PLACES]},
                    .x = saved[SAVED_INPUT],
                    .weight = saved[SAVED_WEIGHT],
                    .stats = zl_load(scope, node, node->saved.count - 1),
                    .next_saved = SAVED_TILES};
  gradient = zl_packed_as(scope, gradient, ZL_SHAPE(zl_shape_count(&call->shape), 1));
  pass.dloss = zl_as_vector(scope, picked(scope, gradient, pass.rows.taken, ZL_FLOAT32));
  const int64_t products = slabs.count + (shape->size[0] % zl_grain_of(scope->runtime).width != 0);
  if (pass.weight)
    pass.dx = empty_results(scope, &pass.rows, shape->size[1],
                            zl_sum_dtype(pass.weight->dtype, products));
  for (int64_t slab = 0; slab < slabs.count; slab++) slab_backward(scope, call, &pass, slab);
  if (!pass.dx) return;
  zl_tensor *dx = picked(scope, pass.dx, pass.rows.places, pass.weight->dtype);
  zl_give(scope, node, 0, zl_view_as(scope, dx, node->inputs[0].shape));
}

static const zl_op linear_cross_entropy = {
    "linear_cross_entropy",
    {ZL_INPUT, ZL_TENSOR("weight"), ZL_TENSOR("labels"), IGNORE_INDEX, ZL_SOFTCAP},
    head_rule,
    head_forward,
    .backward = head_backward,
    .tiles = ZL_TILES_HEAD};

const zl_op *const zl_loss_ops[] = {&cross_entropy, &linear_cross_entropy, NULL};
