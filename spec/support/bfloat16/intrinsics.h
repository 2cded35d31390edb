// The instructions that the bfloat16 kernels use, as Intel's manual defines them, on AVX2. With
// ZLUA_MODEL_BFLOAT16 the build includes this before those kernels, so that any machine can test
// them, and the sanitizers see their masked moves and tile loads.
#pragma once

#include <assert.h>
#include <immintrin.h>
#include <sleef.h>
#include <stdint.h>
#include <string.h>

#define __AVX512F__ 1
#define always_inline // or compiling takes many minutes

#define MOVE static __attribute__((noinline, unused))
#define ARITHMETIC static __attribute__((noinline, unused, no_sanitize("address", "undefined")))

typedef union zmm {
  __m512 floats;
  __m512i integers;
  __m512bh pairs;
  __m256 float_half[2];
  __m256i integer_half[2];
  float lane[16];
  uint32_t word[16];
  uint16_t narrow[32];
} zmm;

#define ZMM(x) ((zmm){.floats = (__m512)(x)})
#define HALF(x) ZMM(x).float_half[half]
#define BY_HALVES(name, parameters, call)                             \
  ARITHMETIC __m512 name parameters {                                 \
    zmm out;                                                          \
    for (int half = 0; half < 2; half++) out.float_half[half] = call; \
    return out.floats;                                                \
  }

BY_HALVES(model_fmadd, (__m512 a, __m512 b, __m512 c), _mm256_fmadd_ps(HALF(a), HALF(b), HALF(c)))
BY_HALVES(model_max, (__m512 a, __m512 b), _mm256_max_ps(HALF(a), HALF(b)))
BY_HALVES(model_min, (__m512 a, __m512 b), _mm256_min_ps(HALF(a), HALF(b)))
BY_HALVES(model_sqrt, (__m512 a), _mm256_sqrt_ps(HALF(a)))
BY_HALVES(model_from_float16, (__m256i a), _mm256_cvtph_ps(((__m128i *)&a)[half]))
BY_HALVES(model_extend, (__m256i a), (__m256)_mm256_cvtepu16_epi32(((__m128i *)&a)[half]))
BY_HALVES(model_splat, (int a), (__m256)_mm256_set1_epi32(a))
BY_HALVES(Sleef_expf16_u10avx512f, (__m512 a), Sleef_expf8_u10avx2(HALF(a)))
BY_HALVES(Sleef_logf16_u10avx512f, (__m512 a), Sleef_logf8_u10avx2(HALF(a)))
BY_HALVES(Sleef_finz_sinf16_u10avx512f, (__m512 a), Sleef_finz_sinf8_u10avx2(HALF(a)))
BY_HALVES(Sleef_finz_cosf16_u10avx512f, (__m512 a), Sleef_finz_cosf8_u10avx2(HALF(a)))
BY_HALVES(Sleef_tanhf16_u10avx512f, (__m512 a), Sleef_tanhf8_u10avx2(HALF(a)))
BY_HALVES(Sleef_powf16_u10avx512f, (__m512 a, __m512 b), Sleef_powf8_u10avx2(HALF(a), HALF(b)))

// The kernels' masks all name the first lanes.
MOVE size_t masked_bytes(uint32_t mask, size_t lane_size) {
  assert((mask & (mask + 1)) == 0);
  return __builtin_popcount(mask) * lane_size;
}

MOVE zmm model_load(uint32_t mask, const void *from, size_t lane_size) {
  zmm out = {0};
  if (mask) memcpy(&out, from, masked_bytes(mask, lane_size));
  return out;
}

MOVE void model_store(void *to, uint32_t mask, zmm value, size_t lane_size) {
  if (mask) memcpy(to, &value, masked_bytes(mask, lane_size));
}

ARITHMETIC __m512 model_permute_words(zmm a, zmm order, zmm b) {
  const zmm both[] = {a, b};
  for (int i = 0; i < 16; i++) a.word[i] = both[order.word[i] >> 4 & 1].word[order.word[i] & 15];
  return a.floats;
}

ARITHMETIC __m512i model_permute_narrow(zmm order, zmm a) {
  for (int i = 0; i < 32; i++) order.narrow[i] = a.narrow[order.narrow[i] & 31];
  return order.integers;
}

ARITHMETIC __mmask16 model_unordered(zmm a, zmm b) {
  unsigned mask = 0;
  for (int i = 0; i < 16; i++) mask |= (unsigned)__builtin_isunordered(a.lane[i], b.lane[i]) << i;
  return mask;
}

ARITHMETIC __m512i model_masked_or(zmm others, __mmask16 mask, zmm a, zmm b) {
  for (int i = 0; i < 16; i++) {
    if (mask >> i & 1) others.word[i] = a.word[i] | b.word[i];
  }
  return others.integers;
}

// To the nearest even, with subnormal numbers as zeros.
ARITHMETIC zmm model_round(zmm high, zmm low) {
  zmm out;
  for (int i = 0; i < 32; i++) {
    const uint32_t bits = i < 16 ? low.word[i] : high.word[i - 16], size = bits & 0x7fffffff;
    out.narrow[i] = size < 0x800000     ? bits >> 16 & 0x8000
                    : size > 0x7f800000 ? bits >> 16 | 0x40
                                        : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return out;
}

typedef uint32_t half_words __attribute__((vector_size(32)));
#define FLUSHED(x) ((__m256)((x) & ~((half_words)(((x)&0x7f800000) == 0) >> 1)))
#define FIRSTS(x) FLUSHED((half_words)(x) << 16)
#define SECONDS(x) FLUSHED((half_words)(x)&0xffff0000)
#define ADD_PRODUCT(sum, a, b) \
  ((sum) = _mm256_fmadd_ps(a, b, sum), (sum) = FLUSHED((half_words)(sum)))

ARITHMETIC __m512 model_dot(__m512 sums, __m512 a, __m512 b) {
  zmm out;
  for (int half = 0; half < 2; half++) {
    __m256 sum = FLUSHED((half_words)HALF(sums));
    ADD_PRODUCT(sum, SECONDS(HALF(a)), SECONDS(HALF(b)));
    out.float_half[half] = ADD_PRODUCT(sum, FIRSTS(HALF(a)), FIRSTS(HALF(b)));
  }
  return out.floats;
}

#undef _mm512_extractf32x8_ps
#undef _mm512_cmp_ps_mask
#define _mm512_fmadd_ps model_fmadd
#define _mm512_max_ps model_max
#define _mm512_min_ps model_min
#define _mm512_sqrt_ps model_sqrt
#define _mm512_maskz_loadu_ps(mask, from) model_load(mask, from, 4).floats
#define _mm512_maskz_loadu_epi16(mask, from) model_load(mask, from, 2).integers
#define _mm256_maskz_loadu_epi16(mask, from) model_load(mask, from, 2).integer_half[0]
#define _mm512_mask_storeu_ps(to, mask, x) model_store(to, mask, ZMM(x), 4)
#define _mm256_mask_storeu_epi16(to, mask, x) model_store(to, mask, (zmm){.integer_half = {x}}, 2)
#define _mm512_permutex2var_ps(a, order, b) model_permute_words(ZMM(a), ZMM(order), ZMM(b))
#define _mm512_permutexvar_ps(order, a) model_permute_words(ZMM(a), ZMM(order), ZMM(a))
#define _mm512_permutexvar_epi16(order, a) model_permute_narrow(ZMM(order), ZMM(a))
#define _mm512_cvtepu16_epi32(x) ((__m512i)model_extend(x))
#define _mm512_cvtph_ps model_from_float16
#define _mm512_cvtps_pd(x) __builtin_convertvector(x, __m512d)
#define _mm512_extractf32x8_ps(x, which) ZMM(x).float_half[which]
#define _mm512_castps512_ps256(x) ZMM(x).float_half[0]
#define _mm512_cmp_ps_mask(a, b, unordered) model_unordered(ZMM(a), ZMM(b))
#define _mm512_mask_or_epi32(others, mask, a, b) model_masked_or(ZMM(others), mask, ZMM(a), ZMM(b))
#define _mm512_set1_epi32(x) ((__m512i)model_splat(x))
#define _mm512_cvtne2ps_pbh(high, low) model_round(ZMM(high), ZMM(low)).pairs
#define _mm512_cvtneps_pbh(x) model_round(ZMM(x), ZMM(x)).integer_half[0]
#define _mm512_dpbf16_ps(sums, a, b) model_dot(sums, (__m512)(a), (__m512)(b))

#ifdef MODEL_AMX // with whole tiles only; amx_traps.c checks their shapes and the permission
#define __AMX_BF16__ 1

static _Thread_local zmm model_tiles[8][16];

MOVE void model_load_tile(int tile, const void *from, int64_t stride) {
  for (int row = 0; row < 16; row++)
    memcpy(&model_tiles[tile][row], (const char *)from + row * stride, sizeof(zmm));
}

MOVE void model_store_tile(int tile, void *to, int64_t stride) {
  for (int row = 0; row < 16; row++)
    memcpy((char *)to + row * stride, &model_tiles[tile][row], sizeof(zmm));
}

// The first and second elements of the pairs are summed apart.
ARITHMETIC void model_multiply_tiles(zmm sums[16], const zmm a[16], const zmm b[16]) {
  const unsigned usual = _mm_getcsr(), flushing = 0x9fc0;
  _mm_setcsr(flushing);
  for (int row = 0; row < 16; row++) {
    __m256 firsts[2] = {0}, seconds[2] = {0};
    for (int pair = 0; pair < 16; pair++) {
      const half_words left = a[row].word[pair] + (half_words){0};
#pragma GCC unroll 2
      for (int half = 0; half < 2; half++) {
        const half_words right = (half_words)b[pair].float_half[half];
        firsts[half] = _mm256_fmadd_ps((__m256)(left << 16), (__m256)(right << 16), firsts[half]);
        seconds[half] = _mm256_fmadd_ps((__m256)(left & 0xffff0000), (__m256)(right & 0xffff0000),
                                        seconds[half]);
      }
    }
    for (int half = 0; half < 2; half++) sums[row].float_half[half] += firsts[half] + seconds[half];
  }
  _mm_setcsr(usual);
}

#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _tile_loadconfig(shapes) ((void)(shapes))
#define _tile_release() ((void)0)
#define _tile_zero(tile) memset(model_tiles[tile], 0, sizeof model_tiles[0])
#define _tile_loadd model_load_tile
#define _tile_stream_loadd model_load_tile
#define _tile_stored model_store_tile
#define _tile_dpbf16ps(sums, a, b) \
  model_multiply_tiles(model_tiles[sums], model_tiles[a], model_tiles[b])
#endif
