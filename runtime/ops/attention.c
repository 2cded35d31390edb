// Ops on [batch, heads, positions, width]: scaled dot-product attention, in memory linear in
// positions, and the rotary embedding of its queries and keys.
#include <math.h>

#include "ops/ops.h"
#include "ops/rules.h"
#include "tensor/random.h"

enum { BATCH, HEADS, POSITIONS, WIDTH };

// What the options are when they are left out.
#define NO_WINDOW ZL_MAX_SIZE
#define WHOLE_WIDTH ZL_MAX_SIZE

// Kernels rely on each query's first key being no earlier than that of the query before. Positions
// come from the host or from arange, as a rule, so a device is seldom waited for here.
// Returns a window that holds the longest document.
static int64_t check_positions(zl_scope *scope, zl_tensor *positions) {
  if (!zl_ok(scope)) return NO_WINDOW;
  const zl_storage *storage = positions->storage;
  if (storage->counts_up_at == storage->version && storage->version > 0 &&
      positions->stride[1] <= 1)
    return NO_WINDOW;
  zl_operand operand = {.tensor = positions};
  zl_pin pin;
  if (!zl_acquire(scope, ZL_LANE_HOST, &operand, &pin, 1)) return NO_WINDOW;
  const int64_t *values = operand.view.data, *size = positions->shape.size;
  int64_t last = values ? 0 : NO_WINDOW;
  for (int64_t row = 0; values && row < size[0] && zl_ok(scope); row++) {
    int64_t before = INT64_MAX;
    for (int64_t query = 0; query < size[1] && zl_ok(scope); query++) {
      const int64_t position = values[row * positions->stride[0] + query * positions->stride[1]];
      if (position < 0) {
        zl_refuse(scope, "positions count from 0, but one is %lld", (long long)position);
      } else if (position - 1 > before) {
        zl_refuse(scope,
                  "positions may rise by at most 1 from one query to the next, but %lld "
                  "follows %lld",
                  (long long)position, (long long)before);
      }
      before = position;
      last = zl_max(last, position);
    }
  }
  zl_release(scope, ZL_LANE_HOST, &operand, &pin, 1);
  return zl_min(last, NO_WINDOW - 1) + 1;
}

static void check_mask_and_cap(zl_scope *scope, zl_call *call) {
  zl_attributes *options = &call->attributes;
  zl_tensor *positions = call->inputs[3];
  if (options->window < 1)
    zl_refuse(scope, "window must be at least 1, not %lld", (long long)options->window);
  zl_resolve_softcap(scope, &options->softcap);
  if (!options->causal && (positions || options->window != NO_WINDOW))
    zl_refuse(scope, "%s causal = true", positions ? "positions need" : "a window needs");
  if (!positions || !zl_ok(scope)) return;
  const int64_t *size = call->shape.size;
  zl_require_dtype(scope, positions, ZL_INT64, "the positions");
  zl_require_shape(scope, positions, ZL_SHAPE(size[BATCH], size[POSITIONS]),
                   "the positions, one for each query,");
  // It hides no more keys, but lets a kernel whose tiles are chosen on the host skip some.
  const int64_t window = check_positions(scope, positions);
  options->window = zl_min(options->window, window);
}

static void rule(zl_scope *scope, zl_call *call) {
  static const char *const names[] = {"the query", "the key", "the value"};
  for (int i = 0; i < 3; i++) {
    zl_require_floating(scope, call->inputs[i], names[i]);
    zl_require_dtype(scope, call->inputs[i], call->dtype, names[i]);
    zl_require_rank(scope, call->inputs[i], 4, 4, names[i]);
  }
  zl_require_shape(scope, call->inputs[2], call->inputs[1]->shape, "the value, like the key,");
  zl_attributes *options = &call->attributes;
  zl_require_probability(scope, options->dropout, "dropout");
  const int64_t *q = call->inputs[0]->shape.size;
  const int64_t *k = call->inputs[1]->shape.size;
  if (q[BATCH] != k[BATCH] || q[WIDTH] != k[WIDTH] || k[HEADS] == 0 || q[HEADS] % k[HEADS] != 0) {
    zl_refuse(scope,
              "a query of shape %s does not fit a key of shape %s: both are [batch, heads, "
              "positions, width], and the key's heads must divide the query's",
              zl_shape_text(&call->inputs[0]->shape).chars,
              zl_shape_text(&call->inputs[1]->shape).chars);
  }
  if (k[POSITIONS] < (options->causal ? q[POSITIONS] : zl_min(q[POSITIONS], 1))) {
    zl_refuse(scope, "%lld keys leave some of %lld queries nothing to attend to",
              (long long)k[POSITIONS], (long long)q[POSITIONS]);
  }
  check_mask_and_cap(scope, call);
  if (isnan(options->scale)) options->scale = 1 / sqrt((double)q[WIDTH]);
  if (zl_ok(scope) && options->dropout > 0) options->draw = zl_random_draw(scope, true);
}

static zl_tensor *with_contiguous_rows(zl_scope *scope, zl_tensor *tensor) {
  const int64_t *size = tensor->shape.size;
  bool fits = size[WIDTH] == 1 || tensor->stride[WIDTH] == 1;
  for (int dim = 0; dim < WIDTH; dim++)
    fits &= size[dim] == 1 || tensor->stride[dim] >= size[WIDTH];
  return fits ? tensor : zl_copy(scope, tensor);
}

// Stored by position, so that joining the heads afterwards is only a view.
static zl_tensor *empty_by_position(zl_scope *scope, zl_dtype dtype, const zl_shape *shape) {
  const int64_t *size = shape->size;
  return zl_swap_dims(
      scope,
      zl_empty(scope, dtype, ZL_SHAPE(size[BATCH], size[POSITIONS], size[HEADS], size[WIDTH])),
      HEADS, POSITIONS);
}

// Dropout's masks are those of the whole tensor, where a tile of heads is one run per batch.
static void run(zl_scope *scope, const zl_call *call, zl_kernel kernel, zl_tensor *const *views,
                int count, int64_t keys) {
  const zl_attributes *options = &call->attributes;
  zl_settings settings = {.causal = options->causal,
                          .window = options->window < keys ? options->window : 0,
                          .scale = options->scale,
                          .softcap = options->softcap,
                          .dropout = options->dropout,
                          .draw = options->draw};
  if (options->whole_size == 0 || options->dropout == 0) {
    zl_run(scope, kernel, &settings, views, count);
    return;
  }
  for (int64_t batch = 0; batch < call->shape.size[BATCH]; batch++) {
    zl_tensor *slices[ZL_MAX_VIEWS];
    for (int i = 0; i < count; i++)
      slices[i] = views[i] ? zl_slice(scope, views[i], BATCH, batch, 1) : NULL;
    settings.first =
        (batch * options->whole_size + options->tile_start) * call->shape.size[POSITIONS] * keys;
    zl_run(scope, kernel, &settings, slices, count);
  }
}

static zl_tensor *forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *saved[6];
  for (int i = 0; i < 3; i++) saved[i] = with_contiguous_rows(scope, call->inputs[i]);
  saved[3] = empty_by_position(scope, call->dtype, &call->shape);
  saved[4] = zl_empty(scope, ZL_FLOAT32, zl_shape_without(call->shape, WIDTH));
  saved[5] = call->inputs[3] ? zl_packed(scope, call->inputs[3]) : NULL;

  if (zl_shape_count(&call->shape) > 0)
    run(scope, call, ZL_KERNEL_ATTENTION,
        (zl_tensor *[]){saved[3], saved[4], saved[0], saved[1], saved[2], saved[5]}, 6,
        call->inputs[1]->shape.size[POSITIONS]);
  for (int i = 0; i < ZL_COUNT(saved); i++) zl_save(scope, call->node, saved[i]);
  return saved[3];
}

// If q, k and v were cut from one tensor, their gradients lie side by side in one
// [B, T, H + 2 G, D], which the backward of that cut can take as it is.
static void make_gradients(zl_scope *scope, zl_tensor *const inputs[3], zl_tensor *gradients[3]) {
  if (!zl_ok(scope)) return;
  const zl_tensor *q = inputs[0], *k = inputs[1], *v = inputs[2];
  if (q->storage != k->storage || q->storage != v->storage ||
      q->shape.size[POSITIONS] != k->shape.size[POSITIONS]) {
    for (int i = 0; i < 3; i++)
      gradients[i] = empty_by_position(scope, q->dtype, &inputs[i]->shape);
    return;
  }
  zl_shape shape = q->shape;
  shape.size[HEADS] += 2 * k->shape.size[HEADS];
  const zl_tensor *joined = empty_by_position(scope, q->dtype, &shape);
  int64_t head = 0;
  for (int i = 0; i < 3; i++) {
    gradients[i] = zl_slice(scope, joined, HEADS, head, inputs[i]->shape.size[HEADS]);
    head += inputs[i]->shape.size[HEADS];
  }
}

static void backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_tensor *views[10] = {[3] = with_contiguous_rows(scope, gradient)};
  for (int i = 0; i < 6; i++) views[4 + i] = zl_load(scope, call->node, i);
  make_gradients(scope, &views[4], views);

  const bool empty = zl_shape_count(&call->shape) == 0;
  if (!empty)
    run(scope, call, ZL_KERNEL_ATTENTION_BACKWARD, views, ZL_COUNT(views),
        call->node->inputs[1].shape.size[POSITIONS]);
  for (int i = 0; i < 3; i++) {
    if (empty) zl_fill(scope, views[i], 0);
    if (zl_wants(call->node, i)) zl_give(scope, call->node, i, views[i]);
  }
}

static const zl_op attention = {
    "attention",
    {ZL_TENSOR("query"),
     ZL_TENSOR("key"),
     ZL_TENSOR("value"),
     {"causal", ZL_ARG_BOOLEAN, ZL_NAMED, ZL_FIELD(causal), 0},
     {"scale", ZL_ARG_NUMBER, ZL_NAMED, ZL_FIELD(scale), NAN},
     {"dropout", ZL_ARG_NUMBER, ZL_NAMED, ZL_FIELD(dropout), 0},
     {"window", ZL_ARG_INTEGER, ZL_NAMED, ZL_FIELD(window), NO_WINDOW},
     ZL_SOFTCAP,
     {.name = "positions", .type = ZL_ARG_TENSOR, .use = ZL_NAMED}},
    rule,
    forward,
    .backward = backward,
    .tiles = ZL_TILES_ATTENTION,
};

static void rope_rule(zl_scope *scope, zl_call *call) {
  static const char *const names[] = {"the input", "cos", "sin"};
  zl_require_floating(scope, call->inputs[0], names[0]);
  zl_require_rank(scope, call->inputs[0], 4, 4, names[0]);
  if (!zl_ok(scope)) return;
  const int64_t *size = call->shape.size;
  int64_t *width = &call->attributes.length;
  if (*width == WHOLE_WIDTH) {
    *width = size[WIDTH];
  } else if (*width < 2 || *width > size[WIDTH] || *width % 2 != 0) {
    zl_refuse(scope, "width must be an even number from 2 to %lld, not %lld",
              (long long)size[WIDTH], (long long)*width);
  }
  if (*width % 2 != 0)
    zl_refuse(scope, "the input's last dim must be even, but its shape is %s",
              zl_shape_text(&call->shape).chars);
  const zl_shape table = call->inputs[1]->shape.rank == 3
                             ? ZL_SHAPE(size[BATCH], size[POSITIONS], *width / 2)
                             : ZL_SHAPE(size[POSITIONS], *width / 2);
  for (int i = 1; i < 3; i++) {
    zl_require_dtype(scope, call->inputs[i], ZL_FLOAT32, names[i]);
    zl_require_shape(scope, call->inputs[i], table, names[i]);
    if (zl_tape_wants(scope->runtime, &call->inputs[i], 1))
      zl_refuse(scope, "%s gets no gradient, but requires one; pass it with :detach()", names[i]);
  }
}

static zl_tensor *turned(zl_scope *scope, const zl_call *call, zl_tensor *x, zl_tensor *cosines,
                         zl_tensor *sines, bool inverse) {
  zl_tensor *out = empty_by_position(scope, call->dtype, &call->shape);
  const int64_t width = call->attributes.length, rest = call->shape.size[WIDTH] - width;
  if (x->stride[WIDTH] != 1) x = zl_copy(scope, x);
  ZL_RUN(scope, ZL_KERNEL_ROPE, &(zl_settings){.inverse = inverse},
         zl_slice(scope, out, WIDTH, 0, width), zl_slice(scope, x, WIDTH, 0, width),
         zl_packed(scope, cosines), zl_packed(scope, sines));
  if (rest > 0)
    zl_store(scope, zl_slice(scope, out, WIDTH, width, rest),
             zl_slice(scope, x, WIDTH, width, rest), false);
  return out;
}

static zl_tensor *rope_forward(zl_scope *scope, const zl_call *call) {
  for (int i = 1; i < 3; i++) zl_save(scope, call->node, call->inputs[i]);
  return turned(scope, call, call->inputs[0], call->inputs[1], call->inputs[2], false);
}

static void rope_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_tensor *cosines = zl_load(scope, call->node, 0);
  zl_tensor *sines = zl_load(scope, call->node, 1);
  zl_give(scope, call->node, 0, turned(scope, call, gradient, cosines, sines, true));
}

static const zl_op rope = {"rope",
                           {ZL_INPUT,
                            ZL_TENSOR("cos"),
                            ZL_TENSOR("sin"),
                            {"width", ZL_ARG_INTEGER, ZL_NAMED, ZL_FIELD(length), WHOLE_WIDTH}},
                           rope_rule,
                           rope_forward,
                           .backward = rope_backward,
                           .tiles = ZL_TILES_ROPE};

const zl_op *const zl_attention_ops[] = {&attention, &rope, NULL};
