#include "tensor/initializer.h"

#include "tensor/encoded.h"
#include "tensor/launch.h"

enum { DEEPEST_INITIALIZER = 64 };

typedef struct kernel_initializer {
  zl_initializer initializer;
  zl_kernel kernel;
  zl_settings settings;
  // With a base, the kernel combines its elements with the number, or with none converts them.
  zl_tensor *number;
  bool number_first;
  zl_dtype base_dtype;
} kernel_initializer;

void zl_initializer_release(zl_initializer *initializer) {
  if (!initializer || --initializer->references > 0) return;
  zl_initializer_release(initializer->base);
  initializer->destroy(initializer);
}

void zl_initializer_free(zl_initializer *initializer) {
  free(initializer);
}

static void fill(const zl_initializer *initializer, zl_scope *scope, zl_tensor *vector,
                 int64_t first) {
  const kernel_initializer *self = (const kernel_initializer *)initializer;
  if (!zl_ok(scope)) return;
  if (self->initializer.base && !self->number) {
    zl_tensor *values = zl_empty(scope, self->base_dtype, vector->shape);
    self->initializer.base->fill(self->initializer.base, scope, values, first);
    zl_store(scope, vector, values, false);
  } else if (self->initializer.base) {
    self->initializer.base->fill(self->initializer.base, scope, vector, first);
    zl_tensor *number = zl_broadcast(scope, self->number, vector->shape);
    ZL_RUN(scope, self->kernel, NULL, vector, self->number_first ? number : vector,
           self->number_first ? vector : number);
  } else {
    zl_settings settings = self->settings;
    settings.first = first;
    ZL_RUN(scope, self->kernel, &settings, vector);
  }
}

static void destroy(zl_initializer *initializer) {
  kernel_initializer *self = (kernel_initializer *)initializer;

  zl_tensor_release(self->number);
  free(self);
}

zl_initializer *zl_kernel_initializer(zl_scope *scope, zl_kernel kernel,
                                      const zl_settings *settings) {
  kernel_initializer *self = zl_scope_allocate(scope, 1, sizeof *self);
  if (!self) return NULL;
  self->initializer = (zl_initializer){.references = 1, .fill = fill, .destroy = destroy};
  self->kernel = kernel;
  self->settings = *settings;
  return &self->initializer;
}

zl_draw *zl_meta_draw(const zl_tensor *tensor) {
  zl_initializer *initializer = tensor->storage->initializer;
  while (initializer && initializer->base) initializer = initializer->base;
  return initializer && initializer->fill == fill
             ? &((kernel_initializer *)initializer)->settings.draw
             : NULL;
}

zl_tensor *zl_meta_create(zl_scope *scope, zl_dtype dtype, zl_shape shape,
                          zl_initializer *initializer) {
  zl_tensor *tensor = zl_hollow(scope, dtype, shape);
  if (tensor) {
    tensor->storage->initializer = initializer;
  } else {
    zl_initializer_release(initializer);
  }
  return tensor;
}

zl_tensor *zl_initialized(zl_scope *scope, zl_dtype dtype, zl_shape shape,
                          zl_initializer *initializer) {
  zl_tensor *tensor = zl_meta_create(scope, dtype, shape, initializer);
  if (!scope->runtime->meta) zl_materialize(scope, tensor);
  return tensor;
}

zl_tensor *zl_meta_derive(zl_scope *scope, const zl_tensor *meta, zl_dtype dtype, zl_shape shape,
                          zl_initializer *initializer) {
  if (!initializer) return NULL;
  if (zl_tensor_is_encoded(meta)) meta = zl_decoded(scope, meta); // its own initializer makes words
  if (!meta) {
    zl_initializer_release(initializer);
    return NULL;
  }
  initializer->base = meta->storage->initializer;
  initializer->base->references++;
  initializer->depth = initializer->base->depth + 1;
  if (initializer->depth > DEEPEST_INITIALIZER)
    zl_refuse(scope, "a meta tensor can be scaled or shifted at most %d times",
              DEEPEST_INITIALIZER);
  return zl_meta_create(scope, dtype, shape, initializer);
}

zl_tensor *zl_converted(zl_scope *scope, zl_tensor *tensor, zl_dtype dtype) {
  if (!zl_ok(scope) || !zl_tensor_is_meta(tensor)) return zl_copy_as(scope, tensor, dtype);
  kernel_initializer *self =
      (kernel_initializer *)zl_kernel_initializer(scope, ZL_KERNEL_COPY, &(zl_settings){0});
  if (!self) return NULL;
  self->base_dtype = tensor->dtype;
  return zl_meta_derive(scope, tensor, dtype, tensor->shape, &self->initializer);
}

zl_tensor *zl_meta_combine(zl_scope *scope, zl_kernel kernel, zl_tensor *a, zl_tensor *b) {
  const zl_tensor *meta = zl_tensor_is_meta(a) ? a : b;
  zl_tensor *number = meta == a ? b : a;

  if (zl_tensor_is_meta(number) || number->shape.rank > 0 || meta->dtype != ZL_FLOAT32) {
    zl_refuse(scope,
              "a meta tensor has no values yet: it can only be scaled or shifted by a number, in "
              "float32");
  }
  number = zl_copy_as(scope, number, meta->dtype);
  kernel_initializer *self =
      (kernel_initializer *)zl_kernel_initializer(scope, kernel, &(zl_settings){0});
  if (!self) return NULL;

  self->number = zl_tensor_retain(number);
  self->number_first = meta == b;
  return zl_meta_derive(scope, meta, meta->dtype, meta->shape, &self->initializer);
}

zl_tensor *zl_duplicate(zl_scope *scope, zl_tensor *tensor) {
  if (!zl_ok(scope) || !zl_tensor_is_meta(tensor)) return zl_copy(scope, tensor);
  if (zl_tensor_is_encoded(tensor)) return zl_decoded(scope, tensor);
  tensor->storage->initializer->references++;
  return zl_meta_create(scope, tensor->dtype, tensor->shape, tensor->storage->initializer);
}

void zl_storage_export(zl_scope *scope, zl_tensor *tensor, int64_t first, zl_tensor *vector) {
  if (zl_ok(scope) && zl_tensor_is_encoded(tensor)) tensor = zl_words_of(scope, tensor);
  if (!zl_ok(scope)) return;
  const zl_storage *storage = tensor->storage;
  if (storage->initializer) {
    zl_tensor *values =
        vector->dtype == tensor->dtype ? vector : zl_empty(scope, tensor->dtype, vector->shape);
    storage->initializer->fill(storage->initializer, scope, values, first);
    if (values != vector) zl_store(scope, vector, values, false);
    return;
  }
  // Through a storage of its own, since the tensor's may already lead to a source.
  zl_tensor *values = zl_hollow(scope, tensor->dtype, ZL_SHAPE(storage->count));
  if (values) values->storage->buffer = zl_buffer_retain(storage->buffer);
  zl_store(scope, vector, zl_slice(scope, values, 0, first, zl_tensor_count(vector)), false);
}

void zl_materialize(zl_scope *scope, zl_tensor *tensor) {
  if (!zl_ok(scope) || !zl_tensor_is_meta(tensor)) return;
  zl_storage *storage = tensor->storage;
  zl_tensor *values = zl_empty(scope, zl_tensor_is_encoded(tensor) ? ZL_FLOAT32 : tensor->dtype,
                               ZL_SHAPE(zl_kept_range(storage, 0, storage->count).count));
  zl_storage_export(scope, tensor, 0, values);
  if (!zl_ok(scope)) return;
  storage->buffer = zl_buffer_retain(values->storage->buffer);
  if (tensor->role != ZL_PLAIN) zl_buffer_set_kind(storage->buffer, ZL_KIND_PARAMETER);
  zl_initializer_release(storage->initializer);
  storage->initializer = NULL;
}
