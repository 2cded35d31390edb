// The encodings of a frozen matrix, and the arithmetic on them that all back ends share.
//
// The matrix, flattened, is cut into blocks: 64 elements in NF4, and a row in int8. A block is
// stored as 32-bit words: a float32 scale, and then its codes, the first in the lowest bits. An
// element is its code's level times the scale.
#pragma once

#include <math.h>
#include <string.h>

#include "backend/dtype.h"
#include "backend/portable.h"

enum { ZL_NF4_BLOCK = 64, ZL_NF4_LEVEL_COUNT = 16 };

// Quantiles of the normal distribution, as in QLoRA (Dettmers et al., 2023) and bitsandbytes.
#define ZL_NF4_LEVELS                                                                           \
  {                                                                                             \
    -1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,                   \
        -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,              \
        0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F, 0.33791524171829224F, \
        0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1.0F                    \
  }

typedef struct zl_blocks {
  int64_t elements, words; // of each
} zl_blocks;

static inline zl_blocks zl_blocks_of(zl_dtype encoding, int64_t width) {
  const zl_blocks nf4 = {ZL_NF4_BLOCK, 1 + ZL_NF4_BLOCK / 8}, int8 = {width, 1 + (width + 3) / 4};
  return encoding == ZL_NF4 ? nf4 : int8;
}

ZL_PORTABLE float zl_block_scale(const uint32_t *block) {
  float scale;
  memcpy(&scale, block, sizeof scale);
  return scale;
}

// `levels` holds ZL_NF4_LEVELS, wherever the caller can read them fastest.
ZL_PORTABLE float zl_decode(zl_dtype encoding, const float *levels, const uint32_t *block,
                            int64_t i) {
  const float level = encoding == ZL_NF4 ? levels[block[1 + i / 8] >> i % 8 * 4 & 15]
                                         : (float)((const int8_t *)(block + 1))[i];
  return level * zl_block_scale(block);
}

// By their bits, so that a value which is not finite wins, and spoils its block for all to see.
ZL_PORTABLE float zl_largest_magnitude(const float *x, int64_t count) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; i++) {
    uint32_t bits;
    memcpy(&bits, x + i, sizeof bits);
    bits &= INT32_MAX;
    largest = bits > largest ? bits : largest;
  }
  return zl_block_scale(&largest);
}

// Each element gets the nearest level, and the lower of two. Any past `count` are 0.
ZL_PORTABLE void zl_encode_nf4(uint32_t *block, const float *x, int64_t count) {
  const float levels[ZL_NF4_LEVEL_COUNT] = ZL_NF4_LEVELS;
  const float scale = zl_largest_magnitude(x, count),
              inverse = 1 / (scale > 1e-38F ? scale : 1e-38F);
  float scaled[ZL_NF4_BLOCK] = {0};
  uint32_t codes[ZL_NF4_BLOCK] = {0};
  for (int i = 0; i < count; i++) scaled[i] = x[i] * inverse;
  for (int level = 1; level < ZL_NF4_LEVEL_COUNT; level++) {
    const float middle = (levels[level - 1] + levels[level]) / 2;
    for (int i = 0; i < ZL_NF4_BLOCK; i++) codes[i] += scaled[i] > middle;
  }
  memcpy(block, &scale, sizeof scale);
  for (int word = 0; word < ZL_NF4_BLOCK / 8; word++) {
    uint32_t packed = 0;
    for (int i = 0; i < 8; i++) packed |= codes[8 * word + i] << 4 * i;
    block[1 + word] = packed;
  }
}

// Ties go to the even code.
ZL_PORTABLE void zl_encode_int8(uint32_t *block, const float *x, int64_t count) {
  const float scale = zl_largest_magnitude(x, count) / 127;
  int8_t *codes = (int8_t *)(block + 1);
  memcpy(block, &scale, sizeof scale);
  block[(count + 3) / 4] = 0;
  for (int64_t i = 0; i < count; i++) {
    const float code = rintf(x[i] / scale); // not a number in a row of zeros
    codes[i] = (int8_t)(code > 127 ? 127 : code < -127 ? -127 : code >= -127 ? code : 0);
  }
}

// Block `number` of the `count` elements from `x` on.
ZL_PORTABLE void zl_encode(zl_dtype encoding, zl_blocks blocks, uint32_t *words, const float *x,
                           int64_t count, int64_t number) {
  const int64_t first = number * blocks.elements, left = count - first;
  if (encoding == ZL_INT8) {
    zl_encode_int8(words + number * blocks.words, x + first, blocks.elements);
  } else if (left >= ZL_NF4_BLOCK) { // apart, so that its loops have a fixed length
    zl_encode_nf4(words + number * blocks.words, x + first, ZL_NF4_BLOCK);
  } else {
    zl_encode_nf4(words + number * blocks.words, x + first, left);
  }
}
