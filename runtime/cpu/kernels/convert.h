// Conversions between dtypes.
#pragma once

#include "backend/dtype.h"
#include "cpu/kernels/vector.h"

INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

INLINE float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Truncates. Values out of range saturate, and NaN gives 0.
INLINE int64_t to_int64(double value) {
  if (fabs(value) < 0x1p63) return (int64_t)value;
  return value > 0 ? INT64_MAX : value < 0 ? INT64_MIN : 0;
}

INLINE uint16_t to_bfloat16(float value) {
  uint32_t bits = bits_of(value);
  return (uint16_t)(isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE uint16_t to_float16(float value) {
  float size = fabsf(value);
  uint32_t bits = bits_of(size);
  uint32_t normal = (bits - ((127U - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  // The last place of 0.5 is float16's least number, so the addition does the rounding.
  uint32_t subnormal = bits_of(size + 0.5F) - bits_of(0.5F);
  uint32_t beyond = isnan(value) ? 0x7e00 : 0x7c00;
  uint32_t half = size < 0x1p-14F ? subnormal : size < 0x1p16F ? normal : beyond;
  return (uint16_t)(half | (bits_of(value) >> 16 & 0x8000));
}

INLINE float from_float16(uint32_t half) {
  uint32_t size = half & 0x7fff;
  uint32_t subnormal = bits_of((float)(int32_t)size * 0x1p-24F);
  uint32_t normal = (size << 13) + ((size < 0x7c00 ? 127U - 15 : 255U - 31) << 23);
  return float_of((size < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

static void widen(float *out, const void *x, zl_dtype dtype, int64_t count) {
  const uint16_t *halves = x;
  if (dtype == ZL_BOOL) {
    for (int64_t i = 0; i < count; i++) out[i] = ((const uint8_t *)x)[i];
  } else if (dtype == ZL_INT64) {
    for (int64_t i = 0; i < count; i++) out[i] = (float)((const int64_t *)x)[i];
  } else if (dtype == ZL_FLOAT16) {
    for (int64_t i = 0; i < count; i++) out[i] = from_float16(halves[i]);
  } else {
    for (int64_t i = 0; i < count; i++) out[i] = float_of((uint32_t)halves[i] << 16);
  }
}

// from_float16 in each lane.
INLINE floats load_float16(const void *from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#else
  words half = load_halves(from);
  masks size = (masks)(half & 0x7fff);
  floats subnormal = __builtin_convertvector(size, floats) * 0x1p-24F;
  masks normal = (size << 13) + ((127 - 15) << 23) + ((size >= 0x7c00) & (127 - 15) << 23);
  return (floats)((words)choose(size < 0x400, subnormal, (floats)normal) | (half & 0x8000) << 16);
#endif
}

typedef uint16_t narrow_lanes __attribute__((vector_size(LANES * 2)));

// The first `count` of a vector of 16-bit elements, as for load_part and store_part.
#if defined(__AVX512F__)
INLINE narrow_lanes load_narrow_part(const void *from, int64_t count) {
  return (narrow_lanes)_mm256_maskz_loadu_epi16((__mmask16)((1U << count) - 1), from);
}

INLINE void store_narrow_part(void *to, narrow_lanes lanes, int64_t count) {
  _mm256_mask_storeu_epi16(to, (__mmask16)((1U << count) - 1), (__m256i)lanes);
}
#else
static __attribute__((noinline)) narrow_lanes load_narrow_part(const void *from, int64_t count) {
  narrow_lanes lanes = {0};
  memcpy(&lanes, from, (size_t)count * sizeof(uint16_t));
  return lanes;
}

static __attribute__((noinline)) void store_narrow_part(void *to, narrow_lanes lanes,
                                                        int64_t count) {
  memcpy(to, &lanes, (size_t)count * sizeof(uint16_t));
}
#endif

INLINE floats load_narrow(const void *from, zl_dtype dtype) {
  return dtype == ZL_FLOAT16 ? load_float16(from) : (floats)(load_halves(from) << 16);
}

// load_left, from any floating dtype.
INLINE floats load_widened(const void *from, zl_dtype dtype, int64_t left) {
  if (dtype == ZL_FLOAT32) return load_left(from, left);
  if (__builtin_expect(left >= LANES, 1)) return load_narrow(from, dtype);
  const narrow_lanes part = load_narrow_part(from, left);
  return load_narrow(&part, dtype);
}

// store_left, with to_bfloat16 in each lane.
INLINE void store_bfloat16(void *to, floats values, int64_t left) {
  const words bits = (words)values, nearest = bits + 0x7fff + (bits >> 16 & 1);
#if defined(__AVX512F__)
  const __mmask16 is_nan = _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q);
  const words rounded = (words)_mm512_mask_or_epi32((__m512i)nearest, is_nan, (__m512i)bits,
                                                    _mm512_set1_epi32(1 << 22));
#else
  const words rounded =
      (words)choose(values <= INFINITY, (floats)nearest, (floats)(bits | 1 << 22));
#endif
  const narrow_lanes lanes = __builtin_convertvector(rounded >> 16, narrow_lanes);
  if (__builtin_expect(left >= LANES, 1)) {
    memcpy(to, &lanes, sizeof lanes);
  } else {
    store_narrow_part(to, lanes, left);
  }
}

static void narrow(void *out, zl_dtype dtype, const float *x, int64_t count) {
  uint16_t *halves = out;
  if (dtype == ZL_BOOL) {
    for (int64_t i = 0; i < count; i++) ((uint8_t *)out)[i] = x[i] != 0;
  } else if (dtype == ZL_INT64) {
    for (int64_t i = 0; i < count; i++) ((int64_t *)out)[i] = to_int64(x[i]);
  } else if (dtype == ZL_FLOAT16) {
    for (int64_t i = 0; i < count; i++) halves[i] = to_float16(x[i]);
  } else {
    for (int64_t i = 0; i < count; i++) halves[i] = to_bfloat16(x[i]);
  }
}

// Contiguous elements, by way of float32.
static void convert(void *out, zl_dtype to, const void *x, zl_dtype from, int64_t count) {
  if (to == from) {
    memmove(out, x, (size_t)(count * zl_dtype_size(to)));
  } else if (to == ZL_FLOAT32) {
    widen(out, x, from, count);
  } else if (from == ZL_FLOAT32) {
    narrow(out, to, x, count);
  } else {
    enum { STEP = 256 };
    float wide[STEP];
    for (int64_t i = 0; i < count; i += STEP) {
      widen(wide, (const char *)x + i * zl_dtype_size(from), from, least(STEP, count - i));
      narrow((char *)out + i * zl_dtype_size(to), to, wide, least(STEP, count - i));
    }
  }
}
