// Frozen matrices whose storage is encoded, as backend/encoding.h lays it out. Their views are
// floats. Whatever only moves the storage takes it as float32 words: its buffer or its chunk holds
// those, and its initializer makes them.
#pragma once

#include "tensor/tensor.h"

static inline bool zl_tensor_is_encoded(const zl_tensor *tensor) {
  return zl_dtype_is_encoding(tensor->storage->dtype);
}

// What a chunk holds of the storage's elements from `first` on: those, or their blocks' words.
zl_range zl_kept_range(const zl_storage *storage, int64_t first, int64_t count);

// A plain tensor, [blocks, words], that shares the buffer or the initializer of an encoded one.
zl_tensor *zl_words_of(zl_scope *scope, const zl_tensor *encoded);

// The reverse. `dtype` is what ops will see.
zl_tensor *zl_encoded(zl_scope *scope, const zl_tensor *words, zl_dtype encoding, zl_dtype dtype,
                      zl_shape shape);

// Encodes a whole matrix. If that is meta then so is this, and any part of it is made a piece at a
// time from the part of the matrix that it needs.
zl_tensor *zl_quantized(zl_scope *scope, zl_tensor *matrix, zl_dtype encoding);

// A plain meta tensor with the values of an encoded meta one.
zl_tensor *zl_decoded(zl_scope *scope, const zl_tensor *encoded);

// An initializer of words that makes whole blocks, at most `most` at once.
typedef struct zl_block_initializer zl_block_initializer;
struct zl_block_initializer {
  zl_initializer initializer; // whose `fill` is zl_fill_blocks
  int64_t words, most;        // of a block; and the blocks
  zl_tensor *(*make)(const zl_block_initializer *self, zl_scope *scope, zl_range blocks);
};

void zl_fill_blocks(const zl_initializer *initializer, zl_scope *scope, zl_tensor *vector,
                    int64_t first);

// How many blocks make a piece that is small beside any budget.
int64_t zl_blocks_in_piece(const zl_runtime *runtime, int64_t block_elements);
