// Ops that make tensors, copy them and change their dtype.
#include <math.h>

#include "ops/ops.h"
#include "ops/rules.h"
#include "tensor/initializer.h"
#include "tensor/random.h"
#include "tensor/recompute.h"

#define SHAPE \
  { "shape", ZL_ARG_SHAPE, ZL_REQUIRED, ZL_FIELD(list), 0 }
#define DTYPE \
  { "dtype", ZL_ARG_DTYPE, ZL_NAMED, ZL_FIELD(dtype), ZL_FLOAT32 }

static void shape_rule(zl_scope *scope, zl_call *call) {
  (void)scope;
  call->shape = call->attributes.list;
  call->dtype = call->attributes.dtype;
}

static void ones_rule(zl_scope *scope, zl_call *call) {
  shape_rule(scope, call);
  call->attributes.value = 1;
}

static void full_rule(zl_scope *scope, zl_call *call) {
  shape_rule(scope, call);
  const double value = call->attributes.value;
  if (call->dtype == ZL_INT64 && !(value == floor(value) && fabs(value) < 0x1p63))
    zl_refuse(scope, "an int64 value must be a whole number, not %g", value);
}

static void random_rule(zl_scope *scope, zl_call *call) {
  call->shape = call->attributes.list;
  call->dtype = ZL_FLOAT32;
  if (zl_check(scope, zl_shape_check(&call->shape)))
    call->attributes.draw = zl_random_draw(scope, false);
}

static void arange_rule(zl_scope *scope, zl_call *call) {
  zl_attributes *range = &call->attributes;
  if (isnan(range->end)) {
    range->end = range->value;
    range->value = 0;
  }
  const double count = ceil((range->end - range->value) / range->increment);
  if (!(count >= 0 && count <= (double)ZL_MAX_SIZE) || !isfinite(range->increment)) {
    zl_refuse(scope, "steps of %g do not lead from %g to %g", range->increment, range->value,
              range->end);
    return;
  }
  const bool whole = range->value == floor(range->value) && range->end == floor(range->end) &&
                     range->increment == floor(range->increment);
  call->shape = ZL_SHAPE((int64_t)count);
  call->dtype = range->dtype != ZL_DTYPE_COUNT ? range->dtype : whole ? ZL_INT64 : ZL_FLOAT32;
  if (call->dtype != ZL_INT64 && call->dtype != ZL_FLOAT32)
    zl_refuse(scope, "dtype must be int64 or float32");
}

static zl_tensor *initialize(zl_scope *scope, const zl_call *call) {
  const zl_settings settings = {.value = call->attributes.value,
                                .step = call->attributes.increment,
                                .draw = call->attributes.draw};
  return zl_initialized(scope, call->dtype, call->shape,
                        zl_kernel_initializer(scope, call->op->kernel, &settings));
}

static zl_tensor *arange_forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *range = initialize(scope, call);
  if (range && call->attributes.value == 0 && call->attributes.increment == 1) {
    zl_storage *storage = range->storage;
    storage->counts_up_at = storage->bounded_at = storage->version = ++scope->runtime->clock;
    storage->bound = storage->count;
  }
  return range;
}

static const zl_op zeros = {
    "zeros", {SHAPE, DTYPE}, shape_rule, initialize, .kernel = ZL_KERNEL_FILL};
static const zl_op ones = {"ones", {SHAPE, DTYPE}, ones_rule, initialize, .kernel = ZL_KERNEL_FILL};
static const zl_op full = {
    "full",
    {SHAPE, {"value", ZL_ARG_NUMBER, ZL_REQUIRED, ZL_FIELD(value), 0}, DTYPE},
    full_rule,
    initialize,
    .kernel = ZL_KERNEL_FILL};
static const zl_op uniform = {
    "rand", {SHAPE}, random_rule, initialize, .kernel = ZL_KERNEL_UNIFORM};
static const zl_op normal = {"randn", {SHAPE}, random_rule, initialize, .kernel = ZL_KERNEL_NORMAL};
static const zl_op arange = {
    "arange",
    {{"start", ZL_ARG_NUMBER, ZL_REQUIRED, ZL_FIELD(value), 0},
     {"stop", ZL_ARG_NUMBER, ZL_OPTIONAL, ZL_FIELD(end), NAN},
     {"step", ZL_ARG_NUMBER, ZL_OPTIONAL, ZL_FIELD(increment), 1},
     {"dtype", ZL_ARG_DTYPE, ZL_NAMED, ZL_FIELD(dtype), ZL_DTYPE_COUNT}},
    arange_rule,
    arange_forward,
    .kernel = ZL_KERNEL_ARANGE,
};

static void pass_backward(zl_scope *scope, const zl_call *call, zl_tensor *gradient) {
  zl_give(scope, call->node, 0, gradient);
}

static zl_tensor *clone_forward(zl_scope *scope, const zl_call *call) {
  return zl_copy(scope, call->inputs[0]);
}

static zl_tensor *contiguous_forward(zl_scope *scope, const zl_call *call) {
  return zl_packed(scope, call->inputs[0]);
}

static zl_tensor *detach_forward(zl_scope *scope, const zl_call *call) {
  return zl_alias(scope, call->inputs[0]);
}

static void to_rule(zl_scope *scope, zl_call *call) {
  (void)scope;
  call->dtype = call->attributes.dtype;
}

static zl_tensor *to_forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *input = call->inputs[0];
  return input->dtype == call->dtype ? zl_alias(scope, input)
                                     : zl_copy_as(scope, input, call->dtype);
}

static const zl_op clone_op = {"clone",
                               {ZL_INPUT},
                               .forward = clone_forward,
                               .backward = pass_backward,
                               .tiles = ZL_TILES_POINTWISE};
static const zl_op contiguous = {"contiguous",
                                 {ZL_INPUT},
                                 .forward = contiguous_forward,
                                 .backward = pass_backward,
                                 .tiles = ZL_TILES_POINTWISE};
static const zl_op detach = {
    "detach", {ZL_INPUT}, .forward = detach_forward, .tiles = ZL_TILES_POINTWISE};
static const zl_op to = {"to",
                         {ZL_INPUT, {"dtype", ZL_ARG_DTYPE, ZL_REQUIRED, ZL_FIELD(dtype), 0}},
                         to_rule,
                         to_forward,
                         .backward = pass_backward,
                         .tiles = ZL_TILES_POINTWISE};

// Sorted by stride, each dim must step over all that the dims before it cover.
static bool overlaps_itself(const zl_tensor *tensor) {
  for (int dim = 0; dim < tensor->shape.rank; dim++) {
    int64_t covered = 0;
    for (int other = 0; other < tensor->shape.rank; other++) {
      if (other != dim && tensor->stride[other] <= tensor->stride[dim])
        covered += (tensor->shape.size[other] - 1) * tensor->stride[other];
    }
    if (tensor->shape.size[dim] > 1 && tensor->stride[dim] <= covered)
      return zl_tensor_count(tensor) > 0;
  }
  return false;
}

static void copy_rule(zl_scope *scope, zl_call *call) {
  const zl_tensor *target = call->inputs[0];
  const zl_tensor *source = call->inputs[1];
  zl_require_broadcast(scope, &source->shape, &target->shape);
  if (overlaps_itself(target))
    zl_refuse(scope, "several elements of the target share one place; clone it first");
  if (scope->runtime->context->recording &&
      (target->node || (source->requires_grad && !target->requires_grad))) {
    zl_refuse(
        scope,
        "a write is not recorded, so a gradient would be lost; detach the %s, or use z.no_grad",
        target->node ? "target" : "source");
  }
}

static void keep_order_of_writes(zl_scope *scope, const zl_tensor *buffer) {
  const zl_micro_batch *micro_batch = scope->runtime->context->micro_batch;
  if (micro_batch->in_wave && buffer->storage->written_by > micro_batch->born) {
    zl_refuse(scope,
              "a later micro-batch of this wave has already written %s, as when a module with "
              "running statistics is called twice; use a wave of 1",
              zl_tensor_label(buffer).chars);
  }
  buffer->storage->written_by = micro_batch->born;
}

static zl_tensor *copy_forward(zl_scope *scope, const zl_call *call) {
  zl_tensor *target = call->inputs[0];
  zl_tensor *source = call->inputs[1];
  if (zl_segment_has_written(scope->runtime, target)) return zl_alias(scope, target);
  if (target->role == ZL_MODULE_BUFFER) keep_order_of_writes(scope, target);
  const bool is_exact = source->dtype == ZL_FLOAT32 && zl_tensor_is_whole_halves(target);
  if (source->storage == target->storage) source = zl_copy(scope, source);
  source = zl_broadcast(scope, source, target->shape);
  if (is_exact) source = zl_copy(scope, source);
  for (int64_t slab = 0; slab < zl_slabs_of(scope->runtime, &target->shape).count; slab++) {
    zl_store(scope, zl_slab(scope, target, slab), zl_slab(scope, source, slab), false);
  }
  zl_source *owner = target->storage->source;
  if (is_exact && zl_ok(scope)) owner->methods->keep_exact(owner, scope, source);
  return zl_alias(scope, target);
}

static const zl_op copy = {"copy_",
                           {ZL_INPUT, {.name = "source", .type = ZL_ARG_OPERAND}},
                           copy_rule,
                           .forward = copy_forward,
                           .tiles = ZL_TILES_COPY};

const zl_op *const zl_create_ops[] = {&zeros,    &ones,       &full,   &uniform, &normal, &arange,
                                      &clone_op, &contiguous, &detach, &to,      &copy,   NULL};
