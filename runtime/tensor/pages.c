#include "tensor/pages.h"

#include "tensor/launch.h"

typedef struct pages {
  zl_source source;
  int64_t count;
  zl_buffer *buffers[];
} pages;

static zl_place acquire(zl_source *source, zl_scope *scope, int64_t page, zl_access access) {
  (void)scope, (void)access;
  return (zl_place){((pages *)source)->buffers[page], 0};
}

static void detach(zl_source *source) {
  pages *self = (pages *)source;
  for (int64_t page = 0; page < self->count; page++) zl_buffer_release(self->buffers[page]);
  free(self);
}

static const zl_source_methods methods = {.acquire = acquire, .detach = detach};

// As few pages as the grain allows, and all alike.
static int64_t page_size(const zl_runtime *runtime, int64_t length) {
  const zl_grain grain = zl_grain_of(runtime);
  if (length <= grain.page) return length;
  return zl_round_up(zl_divide_up(length, zl_divide_up(length, grain.page)), grain.alignment);
}

static void describe(zl_scope *scope, zl_buffer *buffer, zl_kind kind, const char *name) {
  zl_buffer_set_kind(buffer, kind);
  zl_check(scope, zl_buffer_set_name(buffer, name));
}

zl_tensor *zl_paged(zl_scope *scope, int64_t length, int copies, zl_kind kind, const char *name) {
  const int64_t size = page_size(scope->runtime, length);
  if (size >= length) {
    zl_tensor *plain = zl_empty(scope, ZL_FLOAT32, ZL_SHAPE(copies * length));
    if (plain) describe(scope, plain->storage->buffer, kind, name);
    return zl_ok(scope) ? plain : NULL;
  }
  const int64_t count = copies * zl_divide_up(length, size);
  zl_tensor *vector = zl_hollow(scope, ZL_FLOAT32, ZL_SHAPE(count * size));
  pages *self = zl_scope_allocate(scope, 1, sizeof *self + count * sizeof(zl_buffer *));
  if (!self) return NULL;
  *self = (pages){{&methods, size}, count};
  vector->storage->source = &self->source;
  for (int64_t page = 0; page < count && zl_ok(scope); page++) {
    if (zl_check(scope, zl_buffer_create(scope->runtime->memory, size * zl_dtype_size(ZL_FLOAT32),
                                         kind, &self->buffers[page])))
      describe(scope, self->buffers[page], kind, name);
  }
  return copies == 1 ? zl_slice(scope, vector, 0, 0, length) : zl_alias(scope, vector);
}

bool zl_is_paged(const zl_tensor *vector) {
  return vector->storage->source && vector->storage->source->methods == &methods;
}

bool zl_next_page(const zl_tensor *vector, zl_range range, zl_range *page) {
  page->first = zl_max(range.first, page->first + page->count);
  page->count = range.first + range.count - page->first;
  const zl_source *source = vector ? vector->storage->source : NULL;
  if (source) {
    const int64_t size = source->slab_elements;
    page->count = zl_min(page->count, size - (vector->offset + page->first) % size);
  }
  return page->count > 0;
}

zl_buffer *zl_buffer_at(const zl_tensor *vector, int64_t element) {
  const pages *self = (pages *)vector->storage->source;
  return self ? self->buffers[(vector->offset + element) / self->source.slab_elements]
              : vector->storage->buffer;
}

void zl_store_pages(zl_scope *scope, zl_tensor *vector, zl_tensor *values) {
  if (!zl_ok(scope)) return;
  const zl_range all = {0, zl_tensor_count(vector)};
  const zl_tensor *paged = vector->storage->source ? vector : values;
  for (zl_range page = {0}; zl_next_page(paged, all, &page);) {
    zl_store(scope, zl_slice(scope, vector, 0, page.first, page.count),
             zl_slice(scope, values, 0, page.first, page.count), false);
  }
}
