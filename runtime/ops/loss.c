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

// An adapter adds hidden · upᵀ to the logits.
enum { X, WEIGHT, LABELS, HIDDEN, UP };

// An adapter's `hidden` follows the first ones, and its rows of `up` come before each slab's tiles.
enum { SAVED_INPUT, SAVED_WEIGHT, SAVED_LABELS, SAVED_TAKEN, SAVED_PLACES, SAVED_TILES };

static bool is_adapted(const zl_call *call) {
  return call->input_count > HIDDEN;
}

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
  labelled found = {.count = rows, .labels = zl_as_vector(scope, call->inputs[LABELS])};
  int64_t *labels =
      scope->runtime->backend->dry ? NULL : zl_scope_allocate(scope, 3 * rows, sizeof *labels);
  if (!labels) return found;
  int64_t *taken = labels + rows;
  int64_t *places = taken + rows;
  int64_t count = 0;
  zl_read_integers(scope, call->inputs[LABELS], labels);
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
  if (is_adapted(call)) {
    zl_call change = {.inputs = call->inputs + HIDDEN};
    zl_linear_rule(scope, &change);
    zl_require_shape(scope, &(zl_tensor){.shape = change.shape}, call->shape,
                     "the adapter's result");
  }
  zl_resolve_softcap(scope, &call->attributes.softcap);
  if (zl_ok(scope)) zl_check(scope, zl_shape_check(&call->shape));
  labels_rule(scope, call, call->inputs[LABELS]);
}

// The rows of `up` for one slab of the weight. Its own slabs end elsewhere.
typedef struct up_rows {
  zl_range classes;
  int64_t per_slab;
} up_rows;

// Of one of its own slabs, those that are among them. Past the last, the count is not positive.
static zl_range overlap(up_rows rows, int64_t slab) {
  const int64_t first = zl_max(rows.classes.first, slab * rows.per_slab);
  const int64_t end = zl_min(rows.classes.first + rows.classes.count, (slab + 1) * rows.per_slab);
  return (zl_range){first, end - first};
}

static zl_range counted_from(zl_range range, int64_t start) {
  return (zl_range){range.first - start, range.count};
}

static zl_tensor *copy_of_rows(zl_scope *scope, zl_tensor *up, zl_range classes, zl_dtype dtype) {
  if (!zl_ok(scope)) return NULL;
  const up_rows rows = {classes, zl_slabs_of(scope->runtime, &up->shape).rows};
  zl_tensor *copy = zl_empty(scope, dtype, ZL_SHAPE(classes.count, up->shape.size[1]));
  for (int64_t slab = classes.first / rows.per_slab; overlap(rows, slab).count > 0; slab++) {
    const zl_range part = overlap(rows, slab);
    zl_store(scope, rows_of(scope, copy, counted_from(part, classes.first)),
             rows_of(scope, zl_slab(scope, up, slab), counted_from(part, slab * rows.per_slab)),
             false);
  }
  return copy;
}

// The factors of one slab's logits. The last two are NULL without an adapter.
typedef struct factors {
  zl_tensor *x, *weight, *hidden, *up;
} factors;

static void add_logits(zl_scope *scope, zl_tensor *logits, zl_tensor *x, zl_tensor *weight, tile at,
                       double scale, bool accumulate) {
  zl_multiply_into(scope, logits, rows_of(scope, x, at.rows),
                   zl_swap_dims(scope, rows_of(scope, weight, at.classes), 0, 1), scale,
                   accumulate);
}

static zl_tensor *logits_of(zl_scope *scope, const factors *of, tile at, double softcap) {
  const double scale = softcap > 0 ? 1 / softcap : 1;
  zl_tensor *logits = zl_empty(scope, of->x->dtype, ZL_SHAPE(at.rows.count, at.classes.count));
  add_logits(scope, logits, of->x, of->weight, at, scale, false);
  if (of->up) add_logits(scope, logits, of->hidden, of->up, at, scale, true);
  if (softcap == 0 || !zl_ok(scope)) return logits;
  ZL_RUN(scope, ZL_KERNEL_TANH, NULL, logits, logits);
  ZL_RUN(scope, ZL_KERNEL_MUL, NULL, logits, logits,
         zl_broadcast(scope, zl_number(scope, softcap), logits->shape));
  return logits;
}

static void scan_slab(zl_scope *scope, const zl_call *call, zl_tensor *stats, zl_tensor *labels,
                      factors of, zl_range classes) {
  if (!zl_ok(scope)) return;
  if (of.up) {
    of.up = copy_of_rows(scope, of.up, classes, of.x->dtype);
    zl_save(scope, call->node, zl_wants(call->node, HIDDEN) ? of.up : NULL);
  }
  of.weight = zl_hold(scope, of.weight);
  const int64_t mark = zl_scope_mark(scope);
  for (tile at = {0}; next_tile(scope, classes.count, of.x->shape.size[0], &at);) {
    const zl_settings settings = tile_settings(call, classes.first + at.classes.first);
    zl_tensor *logits = logits_of(scope, &of, at, settings.softcap);
    ZL_RUN(scope, ZL_KERNEL_LOSS_SCAN, &settings, rows_of(scope, stats, at.rows), logits,
           rows_of(scope, labels, at.rows));
    zl_save(scope, call->node, logits);
    zl_scope_unwind(scope, mark, NULL);
  }
  zl_let_go(scope, of.weight);
}

static zl_range classes_of(const zl_scope *scope, const zl_shape *weight, int64_t slab) {
  const int64_t most = zl_slabs_of(scope->runtime, weight).rows;
  return (zl_range){slab * most, zl_min(most, weight->size[0] - slab * most)};
}

static zl_tensor *head_forward(zl_scope *scope, const zl_call *call) {
  const zl_shape *shape = &call->inputs[WEIGHT]->shape;
  const zl_dtype dtype = call->inputs[WEIGHT]->dtype;
  const labelled rows = find_labelled(scope, call);
  factors of = {.x = picked(scope, zl_as_rows(scope, call->inputs[X]), rows.taken, dtype)};
  zl_tensor *weight = zl_packed(scope, call->inputs[WEIGHT]);
  zl_tensor *stats = empty_stats(scope, rows.count);
  zl_tensor *const saved[SAVED_TILES] = {zl_wants(call->node, WEIGHT) ? of.x : NULL,
                                         zl_wants(call->node, X) ? weight : NULL, rows.labels,
                                         rows.taken, rows.places};
  for (int i = 0; i < SAVED_TILES; i++) zl_save(scope, call->node, saved[i]);
  if (is_adapted(call)) {
    of.hidden = picked(scope, zl_as_rows(scope, call->inputs[HIDDEN]), rows.taken, dtype);
    of.up = zl_packed(scope, call->inputs[UP]);
    zl_save(scope, call->node, zl_wants(call->node, UP) ? of.hidden : NULL);
  }
  const int64_t mark = zl_scope_mark(scope);
  for (int64_t slab = 0; slab < zl_slabs_of(scope->runtime, shape).count; slab++) {
    of.weight = zl_slab(scope, weight, slab);
    scan_slab(scope, call, stats, rows.labels, of, classes_of(scope, shape, slab));
    zl_scope_unwind(scope, mark, NULL);
  }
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

// One product's part in a slab's backward. `weight` is NULL if dx is, and `dweight` if x is.
typedef struct term {
  zl_tensor *x, *dx; // with a row for each labelled one
  zl_tensor *weight, *dweight;
  bool adds_to_dweight;
} term;

typedef struct head_pass {
  labelled rows;
  zl_tensor *weight, *stats, *dloss;
  term base, adapter;
  zl_tensor *dup; // the slab of that gradient which is being filled
  bool adds_to_dup;
  int64_t next_saved;
} head_pass;

static void term_backward(zl_scope *scope, const term *of, zl_tensor *dlogits, tile at,
                          bool adds_to_dx) {
  if (of->weight)
    zl_multiply_into(scope, rows_of(scope, of->dx, at.rows), dlogits,
                     rows_of(scope, of->weight, at.classes), 1, adds_to_dx);
  if (of->dweight)
    zl_multiply_into(scope, rows_of(scope, of->dweight, at.classes),
                     zl_swap_dims(scope, dlogits, 0, 1), rows_of(scope, of->x, at.rows), 1,
                     of->adds_to_dweight || at.rows.first > 0);
}

static void give_up_rows(zl_scope *scope, zl_node *node, head_pass *pass, zl_range classes) {
  const zl_shape *shape = &node->inputs[UP].shape;
  const up_rows rows = {classes, zl_slabs_of(scope->runtime, shape).rows};
  for (int64_t slab = classes.first / rows.per_slab; overlap(rows, slab).count > 0; slab++) {
    const zl_range whole = classes_of(scope, shape, slab);
    const zl_range part = overlap(rows, slab);
    if (part.first == whole.first)
      pass->dup = zl_gradient_slab(scope, node, UP, slab, &pass->adds_to_dup);
    zl_store(scope, rows_of(scope, pass->dup, counted_from(part, whole.first)),
             rows_of(scope, pass->adapter.dweight, counted_from(part, classes.first)),
             pass->adds_to_dup);
    if (part.first + part.count == whole.first + whole.count)
      zl_gradient_slab_written(scope, node, UP, slab);
  }
}

static zl_tensor *take_next(zl_scope *scope, zl_node *node, head_pass *pass) {
  zl_tensor *saved = zl_load(scope, node, pass->next_saved);
  zl_forget(node, pass->next_saved++);
  return saved;
}

static void slab_backward(zl_scope *scope, const zl_call *call, head_pass *pass, int64_t slab) {
  zl_node *node = call->node;
  const zl_range classes = classes_of(scope, &node->inputs[WEIGHT].shape, slab);
  term *base = &pass->base;
  if (base->x) base->dweight = zl_gradient_slab(scope, node, WEIGHT, slab, &base->adds_to_dweight);
  if (base->dx) base->weight = zl_hold(scope, zl_slab(scope, pass->weight, slab));
  if (is_adapted(call)) pass->adapter.weight = take_next(scope, node, pass);
  const int64_t mark = zl_scope_mark(scope);
  for (tile at = {0}; next_tile(scope, classes.count, pass->rows.count, &at);) {
    const zl_settings settings = tile_settings(call, classes.first + at.classes.first);
    zl_tensor *logits = take_next(scope, node, pass);
    zl_tensor *dlogits = node->retained ? zl_empty_like(scope, logits) : logits;
    ZL_RUN(scope, ZL_KERNEL_LOSS_BACKWARD, &settings, dlogits, logits,
           rows_of(scope, pass->stats, at.rows), rows_of(scope, pass->rows.labels, at.rows),
           rows_of(scope, pass->dloss, at.rows));
    term_backward(scope, base, dlogits, at, settings.accumulate);
    term_backward(scope, &pass->adapter, dlogits, at, settings.accumulate);
    zl_scope_unwind(scope, mark, NULL);
  }
  zl_let_go(scope, base->weight);
  if (base->dweight) zl_gradient_slab_written(scope, node, WEIGHT, slab);
  if (pass->adapter.dweight) give_up_rows(scope, node, pass, classes);
}

static void give_rows(zl_scope *scope, zl_node *node, int input, zl_tensor *dx, zl_tensor *places,
                      zl_dtype dtype) {
  zl_give(scope, node, input,
          zl_view_as(scope, picked(scope, dx, places, dtype), node->inputs[input].shape));
}

static void head_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_node *node = call->node;
  const zl_shape *shape = &node->inputs[WEIGHT].shape;
  const zl_slabs slabs = zl_slabs_of(scope->runtime, shape);
  zl_tensor *saved[SAVED_TILES];
  for (int i = 0; i < SAVED_TILES; i++) saved[i] = zl_load(scope, node, i);
  if (!zl_ok(scope)) return;
  head_pass pass = {.rows = {zl_tensor_count(saved[SAVED_LABELS]), saved[SAVED_LABELS],
                             saved[SAVED_TAKEN], saved[SAVED_PLACES]},
                    .base.x = saved[SAVED_INPUT],
                    .weight = saved[SAVED_WEIGHT],
                    .stats = zl_load(scope, node, node->saved.count - 1),
                    .next_saved = SAVED_TILES};
  gradient = zl_packed_as(scope, gradient, ZL_SHAPE(zl_shape_count(&call->shape), 1));
  pass.dloss = zl_as_vector(scope, picked(scope, gradient, pass.rows.taken, ZL_FLOAT32));
  const int64_t products = slabs.count + (shape->size[0] % zl_grain_of(scope->runtime).width != 0);
  if (pass.weight)
    pass.base.dx = empty_results(scope, &pass.rows, shape->size[1],
                                 zl_sum_dtype(pass.weight->dtype, products));
  if (is_adapted(call)) {
    const int64_t rank = node->inputs[UP].shape.size[1];
    pass.adapter.x = take_next(scope, node, &pass);
    if (zl_wants(node, HIDDEN))
      pass.adapter.dx = empty_results(scope, &pass.rows, rank, ZL_FLOAT32);
    if (pass.adapter.x)
      pass.adapter.dweight =
          zl_empty(scope, ZL_FLOAT32, ZL_SHAPE(classes_of(scope, shape, 0).count, rank));
  }
  for (int64_t slab = 0; slab < slabs.count; slab++) slab_backward(scope, call, &pass, slab);
  if (pass.base.dx) give_rows(scope, node, X, pass.base.dx, pass.rows.places, pass.weight->dtype);
  if (pass.adapter.dx)
    give_rows(scope, node, HIDDEN, pass.adapter.dx, pass.rows.places, ZL_FLOAT32);
}

#define HEAD ZL_INPUT, ZL_TENSOR("weight"), ZL_TENSOR("labels")

static const zl_op linear_cross_entropy = {
    "linear_cross_entropy", {HEAD, IGNORE_INDEX, ZL_SOFTCAP}, head_rule,
    head_forward,           .backward = head_backward,        .tiles = ZL_TILES_HEAD};

static const zl_op adapted_cross_entropy = {
    "adapted_cross_entropy",
    {HEAD, ZL_TENSOR("hidden"), ZL_TENSOR("up"), IGNORE_INDEX, ZL_SOFTCAP},
    head_rule,
    head_forward,
    .backward = head_backward,
    .tiles = ZL_TILES_HEAD};

const zl_op *const zl_loss_ops[] = {&cross_entropy, &linear_cross_entropy, &adapted_cross_entropy,
                                    NULL};
