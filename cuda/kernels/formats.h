// How a kernel that memory bounds moves its packs. It is written once, over a format, and compiled
// for each: `whole` for the usual case, with nothing left to test at run time, and `loose` for all
// others. A thread has the same elements and does the same arithmetic in both, so the bits agree.
//
// `fetch` only starts a load, and `unpack` is the first to need it. So a thread fetches several
// packs before it unpacks any, and they are in flight together.
#pragma once

#include <initializer_list>

#include "packs.h"

namespace zl {

// Two halves to a word, the first in its low bits.
template <zl_dtype DTYPE>
DEVICE floats widen_pairs(const uint32_t *words) {
  return each([&](int i) {
    uint32_t word = words[i / 2];
    if (DTYPE == ZL_BFLOAT16) return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
    return widen((uint16_t)(i % 2 ? word >> 16 : word), DTYPE);
  });
}

template <zl_dtype DTYPE>
DEVICE uint32_t narrow_pair(float low, float high) {
  uint32_t word = 0;
  auto keep = [&](auto pair) { memcpy(&word, &pair, sizeof word); };
  if (DTYPE == ZL_FLOAT16) {
    keep(__floats2half2_rn(low, high));
  } else {
    keep(__floats2bfloat162_rn(low, high));
  }
  return word;
}

// Every pack is complete, contiguous, aligned and of this dtype.
template <zl_dtype DTYPE>
struct whole {
  static constexpr bool IS_WHOLE = true, IS_HALF = DTYPE != ZL_FLOAT32;
  static constexpr int MOVES = IS_HALF ? 1 : 2, WORDS = 4 * MOVES;
  static constexpr int DEPTH = 4 / MOVES; // packs in the 64 bytes that a thread should have flying
  using held = pack<uint32_t, WORDS>;
  using of_floats = whole<ZL_FLOAT32>;

  DEVICE bool is_half(array) {
    return IS_HALF;
  }

  // How many elements a pack has, if `left` exist from its first on.
  DEVICE int size(int64_t /* left */) {
    return PACK;
  }

  DEVICE uint4 *address(array values, int64_t offset) {
    return (uint4 *)((uint16_t *)values.data + offset * MOVES);
  }

  DEVICE held fetch(array from, int64_t offset, int64_t /* left */, int64_t /* stride */ = 1) {
    held words;
#pragma unroll
    for (int i = 0; i < MOVES; i++) {
      uint4 quad = address(from, offset)[i];
      uint32_t *to = words.at + 4 * i;
      to[0] = quad.x, to[1] = quad.y, to[2] = quad.z, to[3] = quad.w;
    }
    return words;
  }

  // Brings a pack as far as L2, which takes no registers.
  DEVICE void prefetch([[maybe_unused]] array from, [[maybe_unused]] int64_t offset) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address(from, offset)));
#endif
  }

  DEVICE floats unpack(array, const held &words) {
    if constexpr (IS_HALF) {
      return widen_pairs<DTYPE>(words.at);
    } else {
      return each([&](int i) { return __uint_as_float(words.at[i]); });
    }
  }

  DEVICE void put(array to, int64_t offset, const floats &values, int64_t /* left */) {
    held words;
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
      if constexpr (IS_HALF) {
        words.at[i] = narrow_pair<DTYPE>(values.at[2 * i], values.at[2 * i + 1]);
      } else {
        words.at[i] = __float_as_uint(values.at[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < MOVES; i++) {
      const uint32_t *from = words.at + 4 * i;
      // nvcc may split a plain store of a uint4.
      __stwb(address(to, offset) + i, make_uint4(from[0], from[1], from[2], from[3]));
    }
  }
};

// Any mix of floating dtypes, at any address. Elements that a pack lacks read as 0.
struct loose {
  static constexpr bool IS_WHOLE = false, IS_HALF = false;
  static constexpr int DEPTH = 1;
  using held = pack<uint32_t, PACK>;
  using of_floats = loose;

  DEVICE bool is_half(array values) {
    return values.dtype != ZL_FLOAT32;
  }

  DEVICE int size(int64_t left) {
    return (int)least(left, PACK);
  }

  DEVICE held fetch(array from, int64_t offset, int64_t left, int64_t stride = 1) {
    if (!is_half(from)) return load_pack<PACK>((const uint32_t *)from.data + offset, left, stride);
    halves bits = load_pack<PACK>((const uint16_t *)from.data + offset, left, stride);
    held words = {};
    memcpy(words.at, &bits, sizeof bits);
    return words;
  }

  DEVICE void prefetch(array, int64_t) {}

  DEVICE floats unpack(array from, const held &words) {
    if (from.dtype == ZL_BFLOAT16) return widen_pairs<ZL_BFLOAT16>(words.at);
    if (from.dtype == ZL_FLOAT16) return widen_pairs<ZL_FLOAT16>(words.at);
    return whole<ZL_FLOAT32>::unpack(from, words);
  }

  DEVICE void put(array to, int64_t offset, const floats &values, int64_t left) {
    store(to, offset, values, left);
  }
};

// Whether these arrays are whole<dtype>, if packs start at multiples of PACK. Absent ones are.
inline bool are_whole(zl_dtype dtype, std::initializer_list<array> arrays) {
  for (array values : arrays) {
    bool aligned = (uintptr_t)values.data % sizeof(wide_word) == 0;
    if (values.data && (values.dtype != dtype || !aligned)) return false;
  }
  return true;
}

// Calls run(format).
template <typename Run>
void with_format(zl_dtype dtype, bool is_whole, Run run) {
  if (!is_whole) return run(loose());
  if (dtype == ZL_BFLOAT16) return run(whole<ZL_BFLOAT16>());
  if (dtype == ZL_FLOAT16) return run(whole<ZL_FLOAT16>());
  run(whole<ZL_FLOAT32>());
}

// A block reads the `length` elements from `start` on. Each thread calls use(at, values, size) for
// its packs in order, where `at` counts from `start`.
template <typename Format, typename Use>
DEVICE void read_line(array x, int64_t start, int64_t length, int64_t stride, Use use) {
  int step = PACK * blockDim.x;
  for (int64_t first = PACK * threadIdx.x; first < length; first += Format::DEPTH * step) {
    int left = (int)least(length - first, Format::DEPTH * step);
    typename Format::held held[Format::DEPTH] = {};
#pragma unroll
    for (int d = 0; d < Format::DEPTH; d++) {
      if (d * step >= left) break;
      held[d] = Format::fetch(x, start + (first + d * step) * stride, left - d * step, stride);
    }
#pragma unroll
    for (int d = 0; d < Format::DEPTH; d++) {
      if (d * step >= left) break;
      use(first + d * step, Format::unpack(x, held[d]), Format::size(left - d * step));
    }
  }
}

} // namespace zl
