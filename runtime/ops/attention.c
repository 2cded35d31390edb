// Ops on [batch, heads, positions, width]: scaled dot-product attention, in memory linear in
// positions, and the rotary embedding of its queries and keys.
#include <math.h>

#include "ops/ops.h"
#include "ops/rules.h"
#include "tensor/random.h"

enum { BATCH, HEADS, POSITIONS, WIDTH };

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
  if (isnan(options->scale)) options->scale = 1 / sqrt((double)q[WIDTH]);
  if (zl_ok(scope) && options->dropout > 0) options->draw = zl_random_draw(scope->runtime, true);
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
                          .scale = options->scale,
                          .dropout = options->dropout,
                          .draw = options->draw};
  if (options->whole_size == 0 || options->dropout == 0) {
    zl_run(scope, kernel, &settings, views, count);
    return;
  }
  for (int64_t batch = 0; batch < call->shape.size[BATCH]; batch++) {
    zl_tensor *slices[ZL_MAX_VIEWS];
    for (int i = 0; i < count; i++) slices[i] = zl_slice(scope, views[i], BATCH, batch, 1);
    settings.first =
        (batch * options->whole_size + options->tile_start) * call->shape.size[POSITIONS] * keys;
    zl_run(scope, kernel, &settings, slices, count);
  }
}

static zl_tensor *forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *saved[5];
  for (int i = 0; i < 3; i++) saved[i] = with_contiguous_rows(scope, call->inputs[i]);
  saved[3] = empty_by_position(scope, call->dtype, &call->shape);
  saved[4] = zl_empty(scope, ZL_FLOAT32, zl_shape_without(call->shape, WIDTH));

  if (zl_shape_count(&call->shape) > 0)
    run(scope, call, ZL_KERNEL_ATTENTION,
        (zl_tensor *[]){saved[3], saved[4], saved[0], saved[1], saved[2]}, 5,
        call->inputs[1]->shape.size[POSITIONS]);
  for (int i = 0; i < 5; i++) zl_save(scope, call->node, saved[i]);
  return saved[3];
}

static void backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_tensor *views[9] = {[3] = with_contiguous_rows(scope, gradient)};
  for (int i = 0; i < 5; i++) views[4 + i] = zl_load(scope, call->node, i);
  for (int i = 0; i < 3; i++)
    views[i] = empty_by_position(scope, call->dtype, &call->node->inputs[i].shape);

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
     {"dropout", ZL_ARG_NUMBER, ZL_NAMED, ZL_FIELD(dropout), 0}},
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
  if (size[WIDTH] % 2 != 0)
    zl_refuse(scope, "the input's last dim must be even, but its shape is %s",
              zl_shape_text(&call->shape).chars);
  for (int i = 1; i < 3; i++) {
    zl_require_dtype(scope, call->inputs[i], ZL_FLOAT32, names[i]);
    zl_require_shape(scope, call->inputs[i], ZL_SHAPE(size[POSITIONS], size[WIDTH] / 2), names[i]);
    if (zl_tape_wants(scope->runtime, &call->inputs[i], 1))
      zl_refuse(scope, "%s gets no gradient, but requires one; pass it with :detach()", names[i]);
  }
}

static zl_tensor *turned(zl_scope *scope, const zl_call *call, zl_tensor *x, zl_tensor *cosines,
                         zl_tensor *sines, bool inverse) {
  zl_tensor *out = empty_by_position(scope, call->dtype, &call->shape);
  ZL_RUN(scope, ZL_KERNEL_ROPE, &(zl_settings){.inverse = inverse}, out,
         x->stride[WIDTH] == 1 ? x : zl_copy(scope, x), zl_packed(scope, cosines),
         zl_packed(scope, sines));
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
                           {ZL_INPUT, ZL_TENSOR("cos"), ZL_TENSOR("sin")},
                           rope_rule,
                           rope_forward,
                           .backward = rope_backward,
                           .tiles = ZL_TILES_ROPE};

const zl_op *const zl_attention_ops[] = {&attention, &rope, NULL};
