// Loads and stores. A thread works on a pack of neighbouring elements, which moves 16 bytes at a
// time if its address allows and singly if not. Either way the thread has the same elements, so
// alignment cannot change a result.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <string.h>

#include "threads.h"

namespace zl {

template <typename T, int N>
struct pack {
  T at[N];
};

// What one wide move takes. A uint4 would not do: nvcc splits its store to share a piece with the
// narrow branch.
using wide_word = __uint128_t;

// 16 bytes of halves.
constexpr int PACK = 8;
using floats = pack<float, PACK>;
using halves = pack<uint16_t, PACK>;

ANYWHERE int64_t packs_in(int64_t count) {
  return divide_up(count, PACK);
}

template <typename T, int N>
DEVICE bool moves_wide(const T *address, int64_t left, int64_t stride) {
  return sizeof(pack<T, N>) % sizeof(wide_word) == 0 && stride == 1 && left >= N &&
         (uintptr_t)address % sizeof(wide_word) == 0;
}

// Only `left` elements exist from `from` on. The others read as 0.
template <int N, typename T>
DEVICE pack<T, N> load_pack(const T *from, int64_t left, int64_t stride = 1) {
  pack<T, N> values;
  if (moves_wide<T, N>(from, left, stride)) {
#pragma unroll
    for (int i = 0; i < (int)(sizeof values / sizeof(wide_word)); i++) {
      wide_word bytes = ((const wide_word *)from)[i];
      memcpy(values.at + i * (sizeof bytes / sizeof(T)), &bytes, sizeof bytes);
    }
  } else {
    int count = (int)least(left, N);
#pragma unroll
    for (int i = 0; i < N; i++) values.at[i] = i < count ? from[i * stride] : T(0);
  }
  return values;
}

template <int N, typename T>
DEVICE void store_pack(T *to, pack<T, N> values, int64_t left, int64_t stride = 1) {
  if (moves_wide<T, N>(to, left, stride)) {
#pragma unroll
    for (int i = 0; i < (int)(sizeof values / sizeof(wide_word)); i++) {
      wide_word bytes;
      memcpy(&bytes, values.at + i * (sizeof bytes / sizeof(T)), sizeof bytes);
      ((wide_word *)to)[i] = bytes;
    }
  } else {
    int count = (int)least(left, N);
#pragma unroll
    for (int i = 0; i < N; i++) {
      if (i < count) to[i * stride] = values.at[i];
    }
  }
}

// Elements whose dtype is known only at run time. All threads take the same branch on it, so one
// kernel serves every mix of dtypes.
struct array {
  void *data;
  zl_dtype dtype;
};

inline array array_of(const zl_view &view) {
  return {view.data, view.dtype};
}

ANYWHERE float widen(uint16_t bits, zl_dtype dtype) {
  if (dtype == ZL_FLOAT16) return __half2float(__half(__half_raw{bits}));
  return __bfloat162float(__nv_bfloat16(__nv_bfloat16_raw{bits}));
}

ANYWHERE uint16_t narrow(float value, zl_dtype dtype) {
  if (dtype == ZL_FLOAT16) return __half_raw(__float2half_rn(value)).x;
  return __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
}

// Truncates. Values out of range saturate, and NaN gives 0.
ANYWHERE int64_t to_int64(double value) {
  if (fabs(value) < 0x1p63) return (int64_t)value;
  return value > 0 ? INT64_MAX : value < 0 ? INT64_MIN : 0;
}

// The arrays from here on are floating.

DEVICE float load_one(array from, int64_t offset) {
  if (from.dtype == ZL_FLOAT32) return ((const float *)from.data)[offset];
  return widen(((const uint16_t *)from.data)[offset], from.dtype);
}

ANYWHERE void store_one(array to, int64_t offset, float value) {
  if (to.dtype == ZL_FLOAT32) {
    ((float *)to.data)[offset] = value;
  } else {
    ((uint16_t *)to.data)[offset] = narrow(value, to.dtype);
  }
}

// The pack of compute(0), compute(1) and so on.
template <typename Compute>
DEVICE auto each(Compute compute) {
  pack<decltype(compute(0)), PACK> values;
#pragma unroll
  for (int i = 0; i < PACK; i++) values.at[i] = compute(i);
  return values;
}

DEVICE floats splat(float value) {
  return each([&](int) { return value; });
}

// The first `left` values, combined in order. There is at least one.
template <typename Combine>
DEVICE float fold(floats values, int64_t left, Combine combine) {
  float result = values.at[0];
  int count = (int)least(left, PACK);
#pragma unroll
  for (int i = 1; i < PACK; i++) {
    if (i < count) result = combine(result, values.at[i]);
  }
  return result;
}

DEVICE floats load(array from, int64_t offset, int64_t left, int64_t stride = 1) {
  if (from.dtype == ZL_FLOAT32) {
    return load_pack<PACK>((const float *)from.data + offset, left, stride);
  }
  halves bits = load_pack<PACK>((const uint16_t *)from.data + offset, left, stride);
  if (from.dtype == ZL_FLOAT16) return each([&](int i) { return widen(bits.at[i], ZL_FLOAT16); });
  return each([&](int i) { return widen(bits.at[i], ZL_BFLOAT16); });
}

DEVICE void store(array to, int64_t offset, floats values, int64_t left, int64_t stride = 1) {
  if (to.dtype == ZL_FLOAT32) return store_pack((float *)to.data + offset, values, left, stride);
  halves bits = to.dtype == ZL_FLOAT16
                    ? each([&](int i) { return narrow(values.at[i], ZL_FLOAT16); })
                    : each([&](int i) { return narrow(values.at[i], ZL_BFLOAT16); });
  store_pack((uint16_t *)to.data + offset, bits, left, stride);
}

} // namespace zl
