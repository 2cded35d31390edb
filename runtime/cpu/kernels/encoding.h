// Encoding and decoding frozen weights.
#pragma once

#include "cpu/kernels/convert.h"
#include "cpu/kernels/product.h"
#include "cpu/kernels/spread.h"

static const float nf4_levels[ZL_NF4_LEVEL_COUNT] = ZL_NF4_LEVELS;

// The level of each lane's lowest four bits.
INLINE floats level_of(words codes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)codes, load(nf4_levels));
#elif defined(__AVX2__)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(nf4_levels), (__m256i)codes),
                          _mm256_permutevar8x32_ps(load(nf4_levels + 8), (__m256i)codes),
                          (floats)(codes << 28));
#else
  codes &= 15;
  return (floats){nf4_levels[codes[0]], nf4_levels[codes[1]], nf4_levels[codes[2]],
                  nf4_levels[codes[3]]};
#endif
}

INLINE int codes_in_word(zl_dtype encoding) {
  return encoding == ZL_NF4 ? 8 : 4;
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// Byte `byte` of every level, in each half of a vector.
INLINE __m256i byte_of_levels(int byte) {
  typedef uint8_t bytes __attribute__((vector_size(32)));
  bytes table = {0};
#pragma GCC unroll 32
  for (int i = 0; i < 32; i++) table[i] = (uint8_t)(bits_of(nf4_levels[i % 16]) >> 8 * byte);
  return (__m256i)table;
}

// Looking floats up across the halves of a vector is slow, so this looks up their bytes.
INLINE void four_nf4_levels(words packed, int half, floats levels[4]) {
  const words by_code = {0x0c080400, 0x0c080400, 0x0d090501, 0x0d090501,
                         0x0c080400, 0x0c080400, 0x0d090501, 0x0d090501};
  const words pairs =
      (words)_mm256_shuffle_epi8((__m256i)packed, (__m256i)(by_code + half * 0x02020202U));
  const __m256i codes = (__m256i)(pairs >> (words){0, 4, 0, 4, 0, 4, 0, 4} & 0x0f0f0f0f);
  __m256i bytes[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++) bytes[i] = _mm256_shuffle_epi8(byte_of_levels(i), codes);
  const __m256i low[] = {_mm256_unpacklo_epi8(bytes[0], bytes[1]),
                         _mm256_unpackhi_epi8(bytes[0], bytes[1])};
  const __m256i high[] = {_mm256_unpacklo_epi8(bytes[2], bytes[3]),
                          _mm256_unpackhi_epi8(bytes[2], bytes[3])};
  levels[0] = (floats)_mm256_unpacklo_epi16(low[0], high[0]);
  levels[1] = (floats)_mm256_unpackhi_epi16(low[0], high[0]);
  levels[2] = (floats)_mm256_unpacklo_epi16(low[1], high[1]);
  levels[3] = (floats)_mm256_unpackhi_epi16(low[1], high[1]);
}
#else
INLINE void four_nf4_levels(words packed, int half, floats levels[4]) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++) levels[i] = level_of(packed >> (16 * half + 4 * i));
}
#endif

// The levels of four codes of each lane's word: all of int8's, or a half of NF4's.
INLINE void four_levels(zl_dtype encoding, words packed, int half, floats levels[4]) {
  if (encoding == ZL_NF4) {
    four_nf4_levels(packed, half, levels);
    return;
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++)
    levels[i] = __builtin_convertvector((masks)(packed << (24 - 8 * i)) >> 24, floats);
}

// A vector of a block's levels, from a multiple of LANES on.
INLINE floats levels_at(zl_dtype encoding, const uint32_t *block, int64_t at) {
  if (encoding == ZL_INT8) {
    typedef int8_t bytes __attribute__((vector_size(LANES)));
    bytes codes;
    memcpy(&codes, (const char *)(block + 1) + at, sizeof codes);
    return __builtin_convertvector(__builtin_convertvector(codes, masks), floats);
  }
  const words lanes = __builtin_convertvector(lane_numbers(), words);
  const uint32_t *word = block + 1 + at / 8;
  const words codes = (words)choose((masks)(lanes < 8), (floats)(word[0] + (words){0}),
                                    (floats)(word[LANES > 8] + (words){0}));
  return level_of(codes >> (lanes + (uint32_t)at) % 8 * 4);
}

INLINE void decode_run_of(zl_dtype encoding, float *out, matrix from, int64_t count) {
  const uint32_t *block = block_of(from);
  for (int64_t at = from.first % from.blocks.elements; count > 0;
       at = 0, block += from.blocks.words) {
    const int64_t end = least(from.blocks.elements, at + count);
    const float scale = zl_block_scale(block);
    count -= end - at;
    for (; at < end && at % LANES != 0; at++) *out++ = zl_decode(encoding, nf4_levels, block, at);
    for (; at + LANES <= end; at += LANES, out += LANES)
      store(out, levels_at(encoding, block, at) * scale);
    for (; at < end; at++) *out++ = zl_decode(encoding, nf4_levels, block, at);
  }
}

// The elements that follow each other from a matrix's first on.
static void decode_run(float *out, matrix from, int64_t count) {
  if (from.dtype == ZL_NF4) {
    from.blocks = zl_blocks_of(ZL_NF4, 0); // a constant, to divide by
    decode_run_of(ZL_NF4, out, from, count);
  } else {
    decode_run_of(ZL_INT8, out, from, count);
  }
}

static void decode_runs(const void *job, int64_t first, int64_t end) {
  const zl_view *out = ((const zl_launch *)job)->views, *x = out + 1;
  for (int64_t at = first * RUN; at < end * RUN; at += RUN) {
    ALIGNED float values[RUN];
    const int64_t count = least(RUN, count_of(out) - at);
    decode_run(values,
               (matrix){{x->data}, .dtype = x->dtype, .blocks = x->blocks, .first = x->first + at},
               count);
    convert((char *)out->data + at * zl_dtype_size(out->dtype), out->dtype, values, ZL_FLOAT32,
            count);
  }
}

static inline void run_decode(const zl_launch *launch, zl_team *team) {
  spread(decode_runs, launch, divide_up(count_of(&launch->views[0]), RUN), 3 * RUN, team);
}

static void encode_blocks(const void *job, int64_t first, int64_t end) {
  const zl_view *out = ((const zl_launch *)job)->views, *x = out + 1;
  for (int64_t number = first; number < end; number++)
    zl_encode(out->dtype, out->blocks, out->data, x->data, count_of(x), number);
}

static inline void run_encode(const zl_launch *launch, zl_team *team) {
  const int64_t each = launch->views[0].blocks.elements;
  spread(encode_blocks, launch, divide_up(count_of(&launch->views[1]), each), 10 * each, team);
}
