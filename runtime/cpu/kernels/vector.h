// Vectors of floats: all that differs between instruction sets.
#pragma once

#include <math.h>
#include <sleef.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX2__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

typedef float floats __attribute__((vector_size(LANES * 4)));
typedef int32_t masks __attribute__((vector_size(LANES * 4))); // what comparing floats gives
typedef double doubles __attribute__((vector_size(LANES * 4)));
typedef uint32_t words __attribute__((vector_size(LANES * 4)));

// For functions whose constant arguments must fold away.
#define INLINE static inline __attribute__((always_inline))
// For scratch, so that no vector straddles a cache line.
#define ALIGNED _Alignas(64)

INLINE int64_t least(int64_t a, int64_t b) {
  return a < b ? a : b;
}

INLINE int64_t greatest(int64_t a, int64_t b) {
  return a > b ? a : b;
}

INLINE int64_t divide_up(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

INLINE floats splat(float value) {
  return value - (floats){0};
}

INLINE floats choose(masks condition, floats yes, floats no) {
  return (floats)((condition & (masks)yes) | (~condition & (masks)no));
}

INLINE floats magnitude(floats x) {
  return (floats)((masks)x & INT32_MAX);
}

INLINE floats load(const float *from) {
  floats value;
  memcpy(&value, from, sizeof value);
  return value;
}

INLINE void store(float *to, floats value) {
  memcpy(to, &value, sizeof value);
}

// 0, 1, 2, ...
INLINE floats lane_numbers(void) {
  static const float numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(numbers);
}

// Each set defines:
//   multiply_add(a, b, c)    a * b + c, fused where the set can
//   larger, smaller(a, b)    b if either is NaN
//   load_part, store_part    the first `count` lanes, 0 < count < LANES; the others load as 0
//   zip_low, zip_high(a, b)  the lanes of one half of a and of b, alternating
//   half_as_doubles(x, half) the lanes of half 0 or 1
//   load_halves              16-bit elements, each in the low half of a word
//   square_root, and SLEEF's functions, within 1 ulp. Its `finz` sine and cosine are those whose
//   lanes do not affect each other.
#if defined(__AVX512F__)

#include <immintrin.h>

#define multiply_add _mm512_fmadd_ps
#define larger _mm512_max_ps
#define smaller _mm512_min_ps
#define square_root _mm512_sqrt_ps
#define sleef_exp Sleef_expf16_u10avx512f
#define sleef_log Sleef_logf16_u10avx512f
#define sleef_sin Sleef_finz_sinf16_u10avx512f
#define sleef_cos Sleef_finz_cosf16_u10avx512f
#define sleef_tanh Sleef_tanhf16_u10avx512f
#define sleef_pow Sleef_powf16_u10avx512f

INLINE floats load_part(const float *from, int64_t count) {
  return _mm512_maskz_loadu_ps((__mmask16)((1U << count) - 1), from);
}

INLINE void store_part(float *to, floats value, int64_t count) {
  _mm512_mask_storeu_ps(to, (__mmask16)((1U << count) - 1), value);
}

INLINE floats zip_low(floats a, floats b) {
  masks order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  return _mm512_permutex2var_ps(a, (__m512i)order, b);
}

INLINE floats zip_high(floats a, floats b) {
  masks order = {8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return _mm512_permutex2var_ps(a, (__m512i)order, b);
}

INLINE words load_halves(const void *from) {
  return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE doubles half_as_doubles(floats x, int half) {
  return _mm512_cvtps_pd(half ? _mm512_extractf32x8_ps(x, 1) : _mm512_castps512_ps256(x));
}

#elif defined(__AVX2__)

#include <immintrin.h>

#define multiply_add _mm256_fmadd_ps
#define larger _mm256_max_ps
#define smaller _mm256_min_ps
#define square_root _mm256_sqrt_ps
#define sleef_exp Sleef_expf8_u10avx2
#define sleef_log Sleef_logf8_u10avx2
#define sleef_sin Sleef_finz_sinf8_u10avx2
#define sleef_cos Sleef_finz_cosf8_u10avx2
#define sleef_tanh Sleef_tanhf8_u10avx2
#define sleef_pow Sleef_powf8_u10avx2

INLINE floats load_part(const float *from, int64_t count) {
  return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < (float)count));
}

INLINE void store_part(float *to, floats value, int64_t count) {
  _mm256_maskstore_ps(to, (__m256i)(lane_numbers() < (float)count), value);
}

INLINE floats zip_low(floats a, floats b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}

INLINE floats zip_high(floats a, floats b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}

INLINE words load_halves(const void *from) {
  return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE doubles half_as_doubles(floats x, int half) {
  return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x));
}

#else

#define EACH_LANE(function, x) \
  ((floats){function((x)[0]), function((x)[1]), function((x)[2]), function((x)[3])})
#define square_root(x) EACH_LANE(sqrtf, x)
#define sleef_exp(x) EACH_LANE(Sleef_expf_u10, x)
#define sleef_log(x) EACH_LANE(Sleef_logf_u10, x)
#define sleef_sin(x) EACH_LANE(Sleef_sinf_u10, x)
#define sleef_cos(x) EACH_LANE(Sleef_cosf_u10, x)
#define sleef_tanh(x) EACH_LANE(Sleef_tanhf_u10, x)

INLINE floats sleef_pow(floats a, floats b) {
  for (int lane = 0; lane < LANES; lane++) a[lane] = Sleef_powf_u10(a[lane], b[lane]);
  return a;
}

INLINE floats multiply_add(floats a, floats b, floats c) {
#ifdef FP_FAST_FMAF
  for (int lane = 0; lane < LANES; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

INLINE floats larger(floats a, floats b) {
  return choose(a > b, a, b);
}

INLINE floats smaller(floats a, floats b) {
  return choose(a < b, a, b);
}

INLINE floats load_part(const float *from, int64_t count) {
  return (floats){from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

INLINE void store_part(float *to, floats value, int64_t count) {
  to[0] = value[0];
  if (count > 1) to[1] = value[1];
  if (count > 2) to[2] = value[2];
}

INLINE floats zip_low(floats a, floats b) {
  return (floats){a[0], b[0], a[1], b[1]};
}

INLINE floats zip_high(floats a, floats b) {
  return (floats){a[2], b[2], a[3], b[3]};
}

INLINE words load_halves(const void *from) {
  const uint16_t *halves = from;
  return (words){halves[0], halves[1], halves[2], halves[3]};
}

INLINE doubles half_as_doubles(floats x, int half) {
  return half ? (doubles){x[2], x[3]} : (doubles){x[0], x[1]};
}

#endif

// In the functions below, `left` > 0 elements remain, which may be more than a vector holds.
INLINE floats load_left(const float *from, int64_t left) {
  return __builtin_expect(left >= LANES, 1) ? load(from) : load_part(from, left);
}

INLINE void store_left(float *to, floats value, int64_t left) {
  if (__builtin_expect(left >= LANES, 1)) {
    store(to, value);
  } else {
    store_part(to, value, left);
  }
}

// Puts `padding` in the lanes past the end.
INLINE floats pad_left(floats value, int64_t left, float padding) {
  if (__builtin_expect(left >= LANES, 1)) return value;
  return choose(lane_numbers() < (float)left, value, splat(padding));
}

INLINE float sum_lanes(floats value) {
#pragma GCC unroll 4
  for (int width = LANES; width > 1; width /= 2) {
    value = zip_low(value, value) + zip_high(value, value);
  }
  return value[0];
}

INLINE float largest_lane(floats value) {
#pragma GCC unroll 4
  for (int width = LANES; width > 1; width /= 2) {
    value = larger(zip_low(value, value), zip_high(value, value));
  }
  return value[0];
}

// The exponential of the fused kernels. It is 0 below -87, so it makes no subnormal numbers, which
// are slow on many processors, and infinite above 88.37, a little early.
INLINE floats exponential(floats x) {
  const float rounder = 0x1.8p23F + 127; // leaves the biased exponent in the low bits
  floats bounded = smaller(splat(89), larger(splat(-88), x));
  floats shifted = multiply_add(bounded, splat(1.44269504F), splat(rounder));
  floats power = shifted - rounder;
  floats rest = multiply_add(power, splat(-0x1.62e4p-1F), bounded); // log 2, in two parts
  rest = multiply_add(power, splat(-0x1.7f7d1cp-20F), rest);
  floats series = multiply_add(rest, splat(1.0F / 5040), splat(1.0F / 720));
  series = multiply_add(series, rest, splat(1.0F / 120));
  series = multiply_add(series, rest, splat(1.0F / 24));
  series = multiply_add(series, rest, splat(1.0F / 6));
  series = multiply_add(series, rest, splat(0.5F));
  series = multiply_add(series, rest, splat(1));
  series = multiply_add(series, rest, splat(1));
  return series * (floats)(((words)shifted << 23) & ~(words)(x < -87));
}
