#include "tensor/encoded.h"

#include "tensor/initializer.h"
#include "tensor/launch.h"

zl_range zl_kept_range(const zl_storage *storage, int64_t first, int64_t count) {
  if (!zl_dtype_is_encoding(storage->dtype)) return (zl_range){first, count};
  const zl_blocks blocks = storage->blocks;
  const int64_t start = first / blocks.elements, end = zl_divide_up(first + count, blocks.elements);
  return (zl_range){start * blocks.words, (end - start) * blocks.words};
}

static zl_tensor *sharing(zl_scope *scope, const zl_tensor *tensor, zl_dtype dtype,
                          zl_shape shape) {
  zl_tensor *other = zl_hollow(scope, dtype, shape);
  if (!other) return NULL;
  const zl_storage *storage = tensor->storage;
  if (storage->buffer) other->storage->buffer = zl_buffer_retain(storage->buffer);
  if (storage->initializer) storage->initializer->references++;
  other->storage->initializer = storage->initializer;
  return other;
}

zl_tensor *zl_words_of(zl_scope *scope, const zl_tensor *encoded) {
  const zl_storage *storage = encoded->storage;
  const int64_t blocks = zl_divide_up(storage->count, storage->blocks.elements);
  return sharing(scope, encoded, ZL_FLOAT32, ZL_SHAPE(blocks, storage->blocks.words));
}

zl_tensor *zl_encoded(zl_scope *scope, const zl_tensor *words, zl_dtype encoding, zl_dtype dtype,
                      zl_shape shape) {
  zl_tensor *tensor = sharing(scope, words, dtype, shape);
  if (!tensor) return NULL;
  zl_storage *storage = tensor->storage;
  storage->dtype = encoding;
  storage->blocks = zl_blocks_of(encoding, shape.size[shape.rank - 1]);
  storage->narrowed = true;
  storage->narrow_dtype = ZL_FLOAT32;
  return tensor;
}

int64_t zl_blocks_in_piece(const zl_runtime *runtime, int64_t block_elements) {
  return zl_max(1, zl_grain_of(runtime).slab / 8 / block_elements);
}

void zl_fill_blocks(const zl_initializer *initializer, zl_scope *scope, zl_tensor *vector,
                    int64_t first) {
  if (!zl_ok(scope)) return;
  const zl_block_initializer *self = (const zl_block_initializer *)initializer;
  const int64_t end = first + zl_tensor_count(vector), mark = zl_scope_mark(scope);
  for (int64_t next = first; next < end && zl_ok(scope);) {
    const int64_t block = next / self->words;
    const int64_t blocks = zl_min(self->most, zl_divide_up(end, self->words) - block);
    const int64_t count = zl_min(end, (block + blocks) * self->words) - next;
    const zl_tensor *words = self->make(self, scope, (zl_range){block, blocks});
    zl_store(scope, zl_slice(scope, vector, 0, next - first, count),
             zl_storage_range(scope, words, next % self->words, count), false);
    zl_scope_unwind(scope, mark, NULL);
    next += count;
  }
}

// Of float32 values from the start of a block on.
static zl_tensor *encode(zl_scope *scope, zl_tensor *values, zl_dtype encoding, int64_t width) {
  if (!zl_ok(scope)) return NULL;
  const zl_blocks blocks = zl_blocks_of(encoding, width);
  const int64_t count = zl_tensor_count(values);
  zl_tensor *words =
      zl_empty(scope, ZL_FLOAT32, ZL_SHAPE(zl_divide_up(count, blocks.elements), blocks.words));
  zl_tensor *out = zl_encoded(scope, words, encoding, encoding, ZL_SHAPE(count));
  if (out) out->storage->blocks = blocks;
  ZL_RUN(scope, ZL_KERNEL_ENCODE, NULL, out, zl_packed_as(scope, values, ZL_SHAPE(count)));
  return words;
}

typedef struct encoder {
  zl_block_initializer blocks;
  zl_dtype encoding, dtype;
  int64_t count, width; // of the matrix
} encoder;

static zl_tensor *encode_blocks(const zl_block_initializer *initializer, zl_scope *scope,
                                zl_range blocks) {
  const encoder *self = (const encoder *)initializer;
  const zl_initializer *base = initializer->initializer.base;
  const int64_t each = zl_blocks_of(self->encoding, self->width).elements,
                first = blocks.first * each;
  zl_tensor *values =
      zl_empty(scope, self->dtype, ZL_SHAPE(zl_min(blocks.count * each, self->count - first)));
  base->fill(base, scope, values, first);
  return encode(scope, zl_as(scope, values, ZL_FLOAT32), self->encoding, self->width);
}

zl_tensor *zl_quantized(zl_scope *scope, zl_tensor *matrix, zl_dtype encoding) {
  const int64_t width = matrix->shape.size[1], count = zl_tensor_count(matrix);
  const zl_blocks blocks = zl_blocks_of(encoding, width);
  zl_tensor *words = NULL;
  if (zl_tensor_is_meta(matrix)) {
    encoder *self = zl_scope_allocate(scope, 1, sizeof *self);
    if (!self) return NULL;
    *self = (encoder){{{.references = 1, .fill = zl_fill_blocks, .destroy = zl_initializer_free},
                       blocks.words,
                       zl_blocks_in_piece(scope->runtime, blocks.elements),
                       encode_blocks},
                      encoding,
                      matrix->dtype,
                      count,
                      width};
    words = zl_meta_derive(scope, matrix, ZL_FLOAT32,
                           ZL_SHAPE(zl_divide_up(count, blocks.elements), blocks.words),
                           &self->blocks.initializer);
  } else {
    words = encode(scope, zl_as(scope, matrix, ZL_FLOAT32), encoding, width);
  }
  return zl_encoded(scope, words, encoding, matrix->dtype, matrix->shape);
}

typedef struct decoder {
  zl_initializer initializer;
  zl_dtype encoding;
  zl_blocks blocks;
} decoder;

static void fill_decoded(const zl_initializer *initializer, zl_scope *scope, zl_tensor *vector,
                         int64_t first) {
  if (!zl_ok(scope) || zl_tensor_count(vector) == 0) return;
  const decoder *self = (const decoder *)initializer;
  const int64_t count = zl_tensor_count(vector), each = self->blocks.elements,
                blocks = zl_divide_up(first % each + count, each), mark = zl_scope_mark(scope);
  zl_tensor *words = zl_empty(scope, ZL_FLOAT32, ZL_SHAPE(blocks * self->blocks.words));
  initializer->base->fill(initializer->base, scope, words, first / each * self->blocks.words);
  zl_tensor *codes =
      zl_encoded(scope, words, self->encoding, self->encoding, ZL_SHAPE(blocks * each));
  if (codes) codes->storage->blocks = self->blocks;
  ZL_RUN(scope, ZL_KERNEL_DECODE, NULL, vector,
         zl_storage_range(scope, codes, first % each, count));
  zl_scope_unwind(scope, mark, NULL);
}

zl_tensor *zl_decoded(zl_scope *scope, const zl_tensor *encoded) {
  const zl_tensor *words = zl_words_of(scope, encoded);
  decoder *self = zl_scope_allocate(scope, 1, sizeof *self);
  if (!self) return NULL;
  *self = (decoder){{.references = 1, .fill = fill_decoded, .destroy = zl_initializer_free},
                    encoded->storage->dtype,
                    encoded->storage->blocks};
  return zl_meta_derive(scope, words, encoded->dtype, encoded->shape, &self->initializer);
}
