#include "tensor/launch.h"

#include <assert.h>
#include <string.h>

#include "cpu/watch.h"
#include "tensor/encoded.h"
#include "tensor/recompute.h"

static int64_t first_slab(const zl_tensor *tensor) {
  return tensor->offset / tensor->storage->source->slab_elements;
}

static int64_t last_element(const zl_tensor *tensor) {
  int64_t last = tensor->offset;
  for (int dim = 0; dim < tensor->shape.rank; dim++)
    last += zl_max(tensor->shape.size[dim] - 1, 0) * tensor->stride[dim];
  return zl_min(last, tensor->storage->count - 1);
}

bool zl_spans_slabs(const zl_tensor *tensor) {
  const zl_source *source = tensor->storage->source;
  return source && first_slab(tensor) != last_element(tensor) / source->slab_elements;
}

static bool has_elements(const zl_operand *operand) {
  return operand->tensor && zl_tensor_count(operand->tensor) > 0;
}

// A view of a parameter that has no rows on this rank is used all the same, as it is on the others.
static bool is_used(const zl_operand *operand) {
  const zl_source *source = operand->tensor ? operand->tensor->storage->source : NULL;
  return has_elements(operand) || (source && source->methods->gradient_begin &&
                                   operand->tensor->offset < operand->tensor->storage->count);
}

// One slab at a time, so that only one has to be gathered.
static void copy_joined(zl_scope *scope, const zl_operand *operand, bool back) {
  const zl_tensor *tensor = operand->tensor;
  const zl_source *source = tensor->storage->source;
  const int64_t size = source ? source->slab_elements : tensor->storage->count;
  const int64_t total = zl_tensor_count(operand->joined);
  for (int64_t done = 0, count = 0; done < total && zl_ok(scope); done += count) {
    count = zl_min(size - (tensor->offset + done) % size, total - done);
    zl_tensor *kept = zl_storage_range(scope, tensor, tensor->offset + done, count);
    zl_tensor *copy = zl_storage_range(scope, operand->joined, done, count);
    if (kept) kept->dtype = tensor->storage->dtype;
    ZL_RUN(scope, zl_tensor_is_encoded(tensor) ? ZL_KERNEL_DECODE : ZL_KERNEL_COPY, NULL,
           back ? kept : copy, back ? copy : kept);
  }
}

static void admit(zl_scope *scope, zl_operand *operand) {
  const zl_tensor *tensor = operand->tensor;
  zl_require_values(scope, tensor);
  const bool widens = tensor->dtype != tensor->storage->dtype;
  if (widens && !tensor->storage->narrowed) {
    zl_refuse(scope, "this view of %s was made before z.shard changed its precision",
              zl_tensor_label(tensor).chars);
  }
  if (operand->access == ZL_WRITE && widens) zl_check(scope, zl_require_wide(tensor));
  if (operand->access == ZL_READ) zl_segment_check_read(scope, tensor);
  if (!widens && !zl_spans_slabs(tensor)) return;
  operand->joined =
      zl_empty(scope, tensor->dtype, ZL_SHAPE(last_element(tensor) + 1 - tensor->offset));
  if (operand->joined) copy_joined(scope, operand, false);
}

// Where the operand's own first element is, or the block that holds it.
static zl_place locate(zl_scope *scope, zl_operand *operand) {
  if (operand->joined) return (zl_place){operand->joined->storage->buffer, 0};
  const zl_tensor *tensor = operand->tensor;
  const zl_storage *storage = tensor->storage;
  zl_source *source = storage->source;
  zl_place place = {storage->buffer, 0};
  if (source) {
    place = source->methods->acquire(source, scope, first_slab(tensor), operand->access);
    operand->acquired = zl_ok(scope);
  }
  const int64_t start = source ? first_slab(tensor) * source->slab_elements : 0;
  place.offset +=
      (zl_kept_range(storage, tensor->offset, 0).first - zl_kept_range(storage, start, 0).first) *
      zl_dtype_size(zl_tensor_is_encoded(tensor) ? ZL_FLOAT32 : tensor->dtype);
  return place;
}

static void release_slabs(zl_scope *scope, zl_operand *operands, int count) {
  for (int i = 0; i < count; i++) {
    if (!operands[i].acquired) continue;
    zl_source *source = operands[i].tensor->storage->source;
    if (source->methods->release)
      source->methods->release(source, scope, first_slab(operands[i].tensor), operands[i].access);
  }
}

bool zl_acquire(zl_scope *scope, zl_lane lane, zl_operand *operands, zl_pin *pins, int count) {
  for (int i = 0; i < count && zl_ok(scope); i++) {
    if (is_used(&operands[i])) admit(scope, &operands[i]);
  }
  for (int i = 0; i < count && zl_ok(scope); i++) {
    const zl_place place = is_used(&operands[i]) ? locate(scope, &operands[i]) : (zl_place){0};
    if (place.buffer && !zl_memory_has(scope->runtime->memory, place.buffer)) {
      zl_refuse(scope, "%s",
                scope->runtime->backend->dry
                    ? "a dry run can use only the tensors that it makes itself"
                    : "this tensor was made in a dry run, and has no values");
    }
    pins[i] =
        (zl_pin){.buffer = place.buffer, .offset = place.offset, .access = operands[i].access};
  }
  if (!zl_ok(scope) || !zl_check(scope, zl_memory_pin(scope->runtime->memory, lane, pins, count))) {
    release_slabs(scope, operands, count);
    return false;
  }
  for (int i = 0; i < count; i++) {
    const zl_tensor *tensor = operands[i].tensor;
    if (!tensor) continue;
    operands[i].view =
        (zl_view){.data = pins[i].address, .dtype = tensor->dtype, .shape = tensor->shape};
    memcpy(operands[i].view.stride, tensor->stride, sizeof tensor->stride);
    if (zl_dtype_is_encoding(tensor->dtype)) {
      operands[i].view.blocks = tensor->storage->blocks;
      operands[i].view.first = tensor->offset % tensor->storage->blocks.elements;
    }
    if (operands[i].access == ZL_WRITE) tensor->storage->version = ++scope->runtime->clock;
  }
  return true;
}

void zl_release(zl_scope *scope, zl_lane lane, zl_operand *operands, const zl_pin *pins,
                int count) {
  zl_check(scope, zl_memory_unpin(scope->runtime->memory, lane, pins, count));
  release_slabs(scope, operands, count);
  for (int i = 0; i < count; i++) {
    if (operands[i].joined && operands[i].access == ZL_WRITE)
      copy_joined(scope, &operands[i], true);
  }
}

zl_tensor *zl_hold(zl_scope *scope, zl_tensor *tensor) {
  if (!zl_ok(scope)) return NULL;
  zl_source *source = tensor->storage->source;
  if (!source || zl_tensor_count(tensor) == 0) return tensor;
  if (zl_spans_slabs(tensor)) return zl_copy(scope, tensor);
  source->methods->acquire(source, scope, first_slab(tensor), ZL_READ);
  return zl_ok(scope) ? tensor : NULL;
}

void zl_let_go(zl_scope *scope, zl_tensor *held) {
  zl_operand operand = {.tensor = held};
  operand.acquired = has_elements(&operand) && held->storage->source;
  release_slabs(scope, &operand, 1);
}

// The flags of the table of kernels that let a back end take bfloat16 in this launch.
static unsigned bfloat16_flags(const zl_backend *backend, zl_kernel kernel,
                               zl_tensor *const *tensors, int count) {
  const int view = zl_kernels[kernel].leading_view;
  const bool is_paired = backend->multiplies_bfloat16 && view < count && tensors[view] &&
                         tensors[view]->dtype == ZL_BFLOAT16;
  return ZL_NARROW_BFLOAT16 | (is_paired ? ZL_PAIRED : 0);
}

static bool is_too_narrow(const zl_backend *backend, unsigned accepts, unsigned flags,
                          const zl_tensor *tensor) {
  if (!tensor || !zl_dtype_is_half(tensor->dtype)) return false;
  const unsigned narrow = ZL_ALWAYS_NARROW | (tensor->dtype == ZL_BFLOAT16 ? flags : 0);
  return !(accepts >> tensor->dtype & 1 && (backend->takes_halves || accepts & narrow));
}

// A view in halves needs its elements rounded as well as decoded, which only a paired kernel does.
static zl_tensor *as_kept(zl_scope *scope, zl_tensor *tensor, unsigned accepts, unsigned flags) {
  if (!tensor || !tensor->storage->narrowed ||
      tensor->dtype != (accepts & flags & ZL_PAIRED ? ZL_BFLOAT16 : ZL_FLOAT32) ||
      !(accepts >> tensor->storage->dtype & 1) ||
      (zl_tensor_is_encoded(tensor) && zl_spans_slabs(tensor)))
    return tensor;
  zl_tensor *kept = zl_alias(scope, tensor);
  if (kept) kept->dtype = tensor->storage->dtype;
  return kept;
}

// A transposed matrix stays so, since transposing it would cost more than the conversion.
static zl_tensor *widened(zl_scope *scope, zl_kernel kernel, zl_tensor *tensor) {
  if (kernel != ZL_KERNEL_MATMUL || tensor->shape.rank != 3 || tensor->stride[2] == 1)
    return zl_copy_as(scope, tensor, ZL_FLOAT32);
  return zl_swap_dims(scope, zl_copy_as(scope, zl_swap_dims(scope, tensor, 1, 2), ZL_FLOAT32), 1,
                      2);
}

static void run_widened(zl_scope *scope, const zl_backend *backend, zl_kernel kernel,
                        const zl_settings *settings, zl_tensor *const *tensors, int count) {
  const zl_kernel_info *info = &zl_kernels[kernel];
  const unsigned flags = bfloat16_flags(backend, kernel, tensors, count);
  const bool keeps_outputs = info->keeps_outputs || (settings && settings->accumulate);
  const int64_t mark = zl_scope_mark(scope);
  zl_tensor *wide[ZL_MAX_VIEWS] = {NULL};
  for (int i = 0; i < count; i++) {
    wide[i] = tensors[i];
    if (!tensors[i] || !is_too_narrow(backend, info->accepts[i], flags, tensors[i])) continue;
    wide[i] = i >= info->outputs ? widened(scope, kernel, tensors[i])
              : keeps_outputs    ? zl_copy_as(scope, tensors[i], ZL_FLOAT32)
                                 : zl_empty(scope, ZL_FLOAT32, tensors[i]->shape);
  }
  zl_run(scope, kernel, settings, wide, count);
  for (int i = 0; i < info->outputs && i < count; i++) {
    if (wide[i] != tensors[i]) zl_store(scope, tensors[i], wide[i], false);
  }
  zl_scope_unwind(scope, mark, NULL);
}

static const char *activity_of(const zl_runtime *runtime, zl_kernel kernel) {
  if (zl_kernels[kernel].activity) return zl_kernels[kernel].activity;
  return runtime->running ? runtime->running : "other copies";
}

// A profile waits for each kernel, unless that runs on the host beside a device.
static void submit(zl_scope *scope, zl_backend *backend, const zl_launch *launch) {
  zl_runtime *runtime = scope->runtime;
  const zl_profile_mark mark = zl_profile_mark_of(backend->profile, backend->compute);
  runtime->launches[launch->kernel]++;
  zl_check(scope, backend->launch(backend, launch));
  if (mark.time == 0) return;
  const char *activity = activity_of(runtime, launch->kernel);
  if (backend != runtime->backend) {
    zl_watch(backend->profile, ZL_PROFILE_HOST, mark, activity, 0);
    return;
  }
  zl_check(scope, zl_stream_synchronize(backend->compute));
  zl_profile_add(backend->profile, ZL_PROFILE_COMPUTE, mark.time, activity,
                 launch->kernel == ZL_KERNEL_MATMUL ? "product" : NULL, 0);
}

void zl_run(zl_scope *scope, zl_kernel kernel, const zl_settings *settings,
            zl_tensor *const *tensors, int count) {
  assert(count <= ZL_MAX_VIEWS);
  if (!zl_ok(scope)) return;
  zl_backend *backend = scope->on_host ? scope->runtime->host : scope->runtime->backend;
  const zl_lane lane = backend != scope->runtime->backend ? ZL_LANE_UPDATES : ZL_LANE_COMPUTE;
  const zl_kernel_info *info = &zl_kernels[kernel];
  const unsigned flags = bfloat16_flags(backend, kernel, tensors, count);
  for (int i = 0; i < count; i++) {
    if (is_too_narrow(backend, info->accepts[i], flags, tensors[i])) {
      run_widened(scope, backend, kernel, settings, tensors, count);
      return;
    }
    if (tensors[i] && !(info->accepts[i] >> tensors[i]->dtype & 1))
      zl_refuse(scope, "the kernel %s takes no %s", info->name, zl_dtype_name(tensors[i]->dtype));
  }
  zl_operand operands[ZL_MAX_VIEWS];
  zl_pin pins[ZL_MAX_VIEWS];
  bool writes = false;
  bool fetches = false; // a rank with an empty batch must still gather as the others do
  const int64_t mark = zl_scope_mark(scope);
  for (int i = 0; i < count; i++) {
    const bool takes_kept = !backend->takes_halves && info->accepts[i] & ZL_AS_KEPT;
    operands[i] = (zl_operand){
        .tensor = takes_kept ? as_kept(scope, tensors[i], info->accepts[i], flags) : tensors[i],
        .access = i < info->outputs ? ZL_WRITE : ZL_READ};
    writes |= operands[i].access == ZL_WRITE && has_elements(&operands[i]);
    fetches |= tensors[i] && tensors[i]->storage->source;
  }
  if ((writes || fetches) && zl_acquire(scope, lane, operands, pins, count)) {
    zl_launch launch = {.kernel = kernel};
    if (settings) launch.settings = *settings;
    for (int i = 0; i < count; i++) launch.views[i] = operands[i].view;
    if (writes) submit(scope, backend, &launch);
    zl_release(scope, lane, operands, pins, count);
  }
  zl_scope_unwind(scope, mark, NULL);
}

void zl_fill(zl_scope *scope, zl_tensor *tensor, double value) {
  ZL_RUN(scope, ZL_KERNEL_FILL, &(zl_settings){.value = value}, tensor);
}

zl_tensor *zl_filled(zl_scope *scope, zl_dtype dtype, zl_shape shape, double value) {
  zl_tensor *tensor = zl_empty(scope, dtype, shape);
  zl_fill(scope, tensor, value);
  return tensor;
}

void zl_store(zl_scope *scope, zl_tensor *tensor, zl_tensor *value, bool accumulate) {
  if (accumulate) {
    ZL_RUN(scope, ZL_KERNEL_ADD, NULL, tensor, tensor, value);
  } else {
    ZL_RUN(scope, ZL_KERNEL_COPY, NULL, tensor, value);
  }
}

zl_tensor *zl_copy_as(zl_scope *scope, zl_tensor *tensor, zl_dtype dtype) {
  if (!zl_ok(scope)) return NULL;
  zl_tensor *copy = zl_empty(scope, dtype, tensor->shape);
  zl_store(scope, copy, tensor, false);
  return copy;
}

zl_tensor *zl_as(zl_scope *scope, zl_tensor *tensor, zl_dtype dtype) {
  return zl_ok(scope) && tensor->dtype == dtype ? tensor : zl_copy_as(scope, tensor, dtype);
}

zl_tensor *zl_copy(zl_scope *scope, zl_tensor *tensor) {
  return zl_ok(scope) ? zl_copy_as(scope, tensor, tensor->dtype) : NULL;
}

zl_tensor *zl_packed_as(zl_scope *scope, zl_tensor *tensor, zl_shape shape) {
  if (!zl_ok(scope)) return NULL;
  return zl_view_as(scope, zl_tensor_is_contiguous(tensor) ? tensor : zl_copy(scope, tensor),
                    shape);
}

zl_tensor *zl_packed(zl_scope *scope, zl_tensor *tensor) {
  return zl_ok(scope) ? zl_packed_as(scope, tensor, tensor->shape) : NULL;
}

static void transfer(zl_scope *scope, zl_tensor *tensor, void *into, const void *from) {
  zl_operand operand = {.tensor = tensor, .access = from ? ZL_WRITE : ZL_READ};
  zl_pin pin;
  if (!zl_ok(scope) || !has_elements(&operand) ||
      !zl_acquire(scope, ZL_LANE_HOST, &operand, &pin, 1))
    return;
  const int64_t bytes = zl_tensor_count(tensor) * zl_dtype_size(tensor->dtype);
  if (from && pin.address) memcpy(pin.address, from, bytes);
  if (into && pin.address) memcpy(into, pin.address, bytes);
  if (into && !pin.address) memset(into, 0, bytes); // a dry run
  zl_release(scope, ZL_LANE_HOST, &operand, &pin, 1);
}

void zl_tensor_read(zl_scope *scope, zl_tensor *tensor, void *bytes) {
  transfer(scope, zl_packed(scope, tensor), bytes, NULL);
}

void zl_tensor_write(zl_scope *scope, zl_tensor *tensor, const void *bytes) {
  assert(!zl_ok(scope) || zl_tensor_is_contiguous(tensor));
  transfer(scope, tensor, NULL, bytes);
}

static int64_t *copy_integers(const zl_view *view, int dim, const int64_t *from, int64_t *to) {
  if (dim == view->shape.rank) {
    *to = *from;
    return to + 1;
  }
  for (int64_t i = 0; i < view->shape.size[dim]; i++)
    to = copy_integers(view, dim + 1, from + i * view->stride[dim], to);
  return to;
}

void zl_read_integers(zl_scope *scope, zl_tensor *tensor, int64_t *values) {
  zl_operand operand = {.tensor = tensor};
  zl_pin pin;
  if (!zl_ok(scope) || !zl_acquire(scope, ZL_LANE_HOST, &operand, &pin, 1)) return;
  if (operand.view.data) copy_integers(&operand.view, 0, operand.view.data, values);
  zl_release(scope, ZL_LANE_HOST, &operand, &pin, 1);
}

// The first index outside [0, limit), other than `*except`, or NULL.
static const int64_t *find_stray(const zl_view *view, int dim, const int64_t *first, int64_t limit,
                                 const int64_t *except) {
  if (dim == view->shape.rank)
    return (*first < 0 || *first >= limit) && !(except && *first == *except) ? first : NULL;
  const int64_t size = view->stride[dim] == 0 ? 1 : view->shape.size[dim];
  for (int64_t i = 0; i < size; i++) {
    const int64_t *stray = find_stray(view, dim + 1, first + i * view->stride[dim], limit, except);
    if (stray) return stray;
  }
  return NULL;
}

// Indices come from the host, arange or a sort, as a rule, so a device is seldom waited for here.
void zl_check_indices(zl_scope *scope, zl_tensor *indices, int64_t limit, const int64_t *except,
                      const char *what) {
  if (!zl_ok(scope)) return;
  const zl_storage *storage = indices->storage;
  if (storage->bounded_at == storage->version && storage->version > 0 && storage->bound <= limit)
    return;
  zl_operand operand = {.tensor = indices};
  zl_pin pin;
  if (!zl_acquire(scope, ZL_LANE_HOST, &operand, &pin, 1)) return;
  const int64_t *stray =
      operand.view.data ? find_stray(&operand.view, 0, operand.view.data, limit, except) : NULL;
  if (stray)
    zl_refuse(scope, "%s %lld is outside 0 to %lld", what, (long long)*stray, (long long)limit - 1);
  zl_release(scope, ZL_LANE_HOST, &operand, &pin, 1);
}
