#include "tensor/tensor.h"

#include <stdio.h>
#include <string.h>

#include "tensor/initializer.h"
#include "tensor/tape.h"

static void release_storage(zl_storage *storage) {
  if (--storage->references > 0) return;
  if (storage->source) storage->source->methods->detach(storage->source);
  zl_buffer_release(storage->buffer);
  zl_initializer_release(storage->initializer);
  free(storage->name);
  free(storage);
}

zl_tensor *zl_tensor_retain(zl_tensor *tensor) {
  if (tensor) tensor->references++;
  return tensor;
}

void zl_tensor_release(zl_tensor *tensor) {
  if (!tensor || --tensor->references > 0) return;
  tensor->storage->runtime->live_tensors--;
  zl_node_release(tensor->node);
  zl_tensor_release(tensor->grad);
  zl_callback_release(tensor->gradient_hook);
  release_storage(tensor->storage);
  free(tensor);
}

// A hook may refer to its own leaf. So that the collector can free both, the hook is held from here
// only while the leaf has a user besides the handle that it was set through.
zl_tensor *zl_tensor_add_user(zl_tensor *tensor) {
  if (tensor && ++tensor->users == 2 && tensor->gradient_hook)
    tensor->gradient_hook->hold(tensor->gradient_hook, true);
  return zl_tensor_retain(tensor);
}

void zl_tensor_drop_user(zl_tensor *tensor) {
  if (tensor && --tensor->users == 1 && tensor->gradient_hook)
    tensor->gradient_hook->hold(tensor->gradient_hook, false);
  zl_tensor_release(tensor);
}

void zl_tensor_swap_values(zl_tensor *leaf, zl_tensor *other) {
  const zl_tensor old[2] = {*other, *leaf};
  zl_tensor *const both[2] = {leaf, other};
  for (int i = 0; i < 2; i++) {
    both[i]->storage = old[i].storage;
    both[i]->dtype = old[i].dtype;
    both[i]->shape = old[i].shape;
    both[i]->offset = old[i].offset;
    both[i]->spec = old[i].spec;
    memcpy(both[i]->stride, old[i].stride, sizeof old[i].stride);
  }
}

zl_status zl_require_wide(const zl_tensor *tensor) {
  if (zl_dtype_is_encoding(tensor->storage->dtype)) {
    return zl_fail(
        ZL_INVALID,
        "%s is quantized to %s, so it can be neither written nor trained; train adapters "
        "with z.lora, or keep it out of z.quantize by leaving it unfrozen",
        zl_tensor_label(tensor).chars, zl_dtype_name(tensor->storage->dtype));
  }
  if (!tensor->storage->narrowed || !tensor->storage->source) return ZL_OK;
  return zl_fail(ZL_INVALID,
                 "%s is frozen and kept as its file's %s, which would round new values; write or "
                 "unfreeze it before z.shard",
                 zl_tensor_label(tensor).chars, zl_dtype_name(tensor->storage->dtype));
}

bool zl_tensor_is_contiguous(const zl_tensor *tensor) {
  int64_t expected = 1;
  for (int dim = tensor->shape.rank - 1; dim >= 0; dim--) {
    if (tensor->shape.size[dim] > 1 && tensor->stride[dim] != expected)
      return zl_tensor_count(tensor) == 0;
    expected *= tensor->shape.size[dim];
  }
  return true;
}

bool zl_tensor_is_whole_halves(const zl_tensor *tensor) {
  const zl_storage *storage = tensor->storage;
  return storage->source && storage->source->methods->keep_exact && !storage->narrowed &&
         zl_dtype_is_half(tensor->dtype) && zl_tensor_count(tensor) == storage->count &&
         zl_tensor_is_contiguous(tensor);
}

zl_text zl_tensor_label(const zl_tensor *tensor) {
  zl_text text;
  if (tensor->storage->name) {
    snprintf(text.chars, sizeof text.chars, "%s", tensor->storage->name);
  } else {
    snprintf(text.chars, sizeof text.chars, "a %.160s %s", zl_shape_text(&tensor->shape).chars,
             tensor->role == ZL_PARAMETER ? "parameter" : "tensor");
  }
  return text;
}

bool zl_require_values(zl_scope *scope, const zl_tensor *tensor) {
  if (zl_ok(scope) && zl_tensor_is_meta(tensor)) {
    zl_refuse(scope, "%s is meta, so it has no values yet; z.shard fills them in",
              zl_tensor_label(tensor).chars);
  }
  return zl_ok(scope);
}

zl_status zl_tensor_set_name(zl_tensor *tensor, const char *name) {
  char *copy = zl_copy_string(name);
  if (!copy) return ZL_NO_MEMORY;
  free(tensor->storage->name);
  tensor->storage->name = copy;
  return tensor->storage->buffer ? zl_buffer_set_name(tensor->storage->buffer, name) : ZL_OK;
}

static void lay_out(zl_tensor *tensor, zl_shape shape) {
  tensor->shape = shape;
  int64_t stride = 1;
  for (int dim = shape.rank - 1; dim >= 0; dim--) {
    tensor->stride[dim] = stride;
    stride *= zl_max(shape.size[dim], 1);
  }
}

static zl_tensor *view_on(zl_scope *scope, zl_storage *storage) {
  zl_tensor *tensor = zl_scope_allocate(scope, 1, sizeof *tensor);
  if (!tensor) return NULL;
  tensor->references = 1;
  tensor->storage = storage;
  tensor->dtype = storage->dtype;
  storage->references++;
  scope->runtime->live_tensors++;
  return zl_scope_adopt(scope, tensor);
}

zl_tensor *zl_hollow(zl_scope *scope, zl_dtype dtype, zl_shape shape) {
  if (!zl_ok(scope) || !zl_check(scope, zl_shape_check(&shape))) return NULL;
  zl_runtime_choose_device(scope->runtime);
  zl_storage *storage = zl_scope_allocate(scope, 1, sizeof *storage);
  if (!storage) return NULL;
  *storage = (zl_storage){.references = 1,
                          .runtime = scope->runtime,
                          .dtype = dtype,
                          .count = zl_shape_count(&shape),
                          .born = ++scope->runtime->clock};
  zl_tensor *tensor = view_on(scope, storage);
  release_storage(storage);
  if (tensor) lay_out(tensor, shape);
  return tensor;
}

zl_tensor *zl_empty(zl_scope *scope, zl_dtype dtype, zl_shape shape) {
  zl_tensor *tensor = zl_hollow(scope, dtype, shape);
  if (!tensor) return NULL;
  zl_storage *storage = tensor->storage;
  const int64_t bytes = storage->count * zl_dtype_size(dtype);
  return zl_check(scope, zl_buffer_create(scope->runtime->memory, bytes, ZL_KIND_ACTIVATION,
                                          &storage->buffer))
             ? tensor
             : NULL;
}

zl_tensor *zl_empty_like(zl_scope *scope, const zl_tensor *tensor) {
  return zl_ok(scope) ? zl_empty(scope, tensor->dtype, tensor->shape) : NULL;
}

zl_tensor *zl_alias(zl_scope *scope, const zl_tensor *tensor) {
  zl_tensor *view = zl_ok(scope) ? view_on(scope, tensor->storage) : NULL;
  if (!view) return NULL;
  view->dtype = tensor->dtype;
  view->shape = tensor->shape;
  view->offset = tensor->offset;
  memcpy(view->stride, tensor->stride, sizeof view->stride);
  return view;
}

zl_tensor *zl_slice(zl_scope *scope, const zl_tensor *tensor, int dim, int64_t start,
                    int64_t length) {
  zl_tensor *view = zl_alias(scope, tensor);
  if (!view) return NULL;
  view->offset += start * view->stride[dim];
  view->shape.size[dim] = length;
  return view;
}

zl_tensor *zl_swap_dims(zl_scope *scope, const zl_tensor *tensor, int a, int b) {
  zl_tensor *view = zl_alias(scope, tensor);
  if (!view) return NULL;
  view->shape.size[a] = tensor->shape.size[b];
  view->shape.size[b] = tensor->shape.size[a];
  view->stride[a] = tensor->stride[b];
  view->stride[b] = tensor->stride[a];
  return view;
}

zl_tensor *zl_broadcast(zl_scope *scope, const zl_tensor *tensor, zl_shape shape) {
  zl_tensor *view = zl_alias(scope, tensor);
  if (!view) return NULL;
  view->shape = shape;
  for (int dim = 0, old = tensor->shape.rank - shape.rank; dim < shape.rank; dim++, old++) {
    view->stride[dim] =
        old >= 0 && tensor->shape.size[old] == shape.size[dim] ? tensor->stride[old] : 0;
  }
  return view;
}

// Walks both shapes from the end. Old dims merge into a run while their strides continue each
// other, and each new dim must take its elements from within one run.
static bool restride(const zl_tensor *tensor, zl_tensor *view) {
  int old = tensor->shape.rank - 1;
  int64_t left = 1;
  int64_t stride = 1;
  for (int dim = view->shape.rank - 1; dim >= 0; dim--) {
    const int64_t size = view->shape.size[dim];
    for (; left % size != 0; old--) {
      if (tensor->shape.size[old] == 1) continue;
      if (left == 1) stride = tensor->stride[old];
      if (tensor->stride[old] != stride * left) return false;
      left *= tensor->shape.size[old];
    }
    view->stride[dim] = stride;
    stride *= size;
    left /= size;
  }
  return true;
}

zl_tensor *zl_view_as(zl_scope *scope, const zl_tensor *tensor, zl_shape shape) {
  zl_tensor *view = zl_alias(scope, tensor);
  if (!view) return NULL;
  lay_out(view, shape);
  return zl_tensor_is_contiguous(tensor) || restride(tensor, view) ? view : NULL;
}

zl_tensor *zl_storage_range(zl_scope *scope, const zl_tensor *tensor, int64_t first,
                            int64_t count) {
  zl_tensor *view = zl_alias(scope, tensor);
  if (!view) return NULL;
  lay_out(view, ZL_SHAPE(count));
  view->offset = first;
  return view;
}

zl_slabs zl_slabs_of(const zl_runtime *runtime, const zl_shape *shape) {
  enum { ROUND_ROWS = 64 }; // whole tiles for the matrix kernels
  const int64_t elements = zl_shape_count(shape);
  const int64_t all_rows = shape->rank ? shape->size[0] : 1;
  const int64_t most = zl_grain_of(runtime).slab;
  if (elements <= most) return (zl_slabs){1, all_rows, elements};
  const int64_t width = elements / all_rows;
  const int64_t most_rows = zl_max(1, most / width);
  const int64_t multiple = most_rows >= ROUND_ROWS ? ROUND_ROWS : 1;
  const int64_t count = zl_divide_up(all_rows, most_rows / multiple * multiple);
  const int64_t rows = zl_round_up(zl_divide_up(all_rows, count), multiple);
  return (zl_slabs){zl_divide_up(all_rows, rows), rows, rows * width};
}

zl_tensor *zl_slab(zl_scope *scope, const zl_tensor *tensor, int64_t slab) {
  if (!zl_ok(scope) || tensor->shape.rank == 0) return zl_alias(scope, tensor);
  const int64_t rows = zl_slabs_of(scope->runtime, &tensor->shape).rows;
  return zl_slice(scope, tensor, 0, slab * rows, zl_min(rows, tensor->shape.size[0] - slab * rows));
}
