// Included before each .cu file: what nvcc provides and the host compiler does not.
#pragma once

// The blocks of a grid run one at a time.
#define __shared__ static
#define __launch_bounds__(...)

#include <cuda_runtime.h>
#include <device_launch_parameters.h>
#include <math.h>

#include <cstring>
#include <type_traits>

#include "launch.h"

// A template and no std::function, so that the emulator knows where the kernel's arguments lie.
template <typename Body>
void zl_emulated_launch(const char *name, const void *kernel, dim3 grid, dim3 block,
                        int shared_bytes, cudaStream_t stream, Body body) {
  const auto run = [](const void *arguments) { (*static_cast<const Body *>(arguments))(); };
  emulator::launch({name, &body, sizeof body, run, kernel, shared_bytes}, grid, block, stream);
}

namespace emulator {

template <typename To, typename From>
To same_bits(From from) {
  static_assert(sizeof(To) <= 8 && sizeof(From) <= 8);
  To to{};
  memcpy(static_cast<void *>(&to), &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

template <typename T>
T shuffled(unsigned mask, T value, unsigned source, int line) {
  return same_bits<T>(shuffle(mask, same_bits<uint64_t>(value), source, line));
}

} // namespace emulator

inline void __syncthreads(int line = __builtin_LINE()) {
  emulator::synchronize_block(line);
}

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  emulator::synchronize_warp(mask, line);
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32, int line = __builtin_LINE()) {
  const unsigned first = emulator::lane() & -width;
  return emulator::shuffled(mask, value, first + (source & (width - 1)), line);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32, int line = __builtin_LINE()) {
  const unsigned lane = emulator::lane(), source = lane ^ flip;
  return emulator::shuffled(mask, value, source > (lane | (width - 1)) ? lane : source, line);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32,
                   int line = __builtin_LINE()) {
  const unsigned lane = emulator::lane(), source = lane + delta;
  return emulator::shuffled(mask, value, source > (lane | (width - 1)) ? lane : source, line);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32,
                 int line = __builtin_LINE()) {
  const unsigned lane = emulator::lane();
  return emulator::shuffled(mask, value, (lane & (width - 1)) < delta ? lane : lane - delta, line);
}

inline int __any_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  return emulator::any_in_warp(mask, vote, line);
}

// There is none for floats, whose sum would depend on the order of the threads.
template <typename T, typename = std::enable_if_t<std::is_integral_v<T>>>
T atomicAdd(T *address, std::common_type_t<T> value) {
  return emulator::atomic_add(address, value, sizeof value);
}

// The host compiler is told not to contract, so each of these rounds once.
// clang-format off
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return 1 / sqrt(double(x)); }
inline float rsqrtf(float x) { return __frsqrt_rn(x); }

inline unsigned __float_as_uint(float x) { return emulator::same_bits<unsigned>(x); }
inline int __float_as_int(float x) { return emulator::same_bits<int>(x); }
inline float __uint_as_float(unsigned x) { return emulator::same_bits<float>(x); }
inline float __int_as_float(int x) { return emulator::same_bits<float>(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }

template <typename A, typename B> std::common_type_t<A, B> min(A a, B b) { return a < b || b != b ? a : b; }
template <typename A, typename B> std::common_type_t<A, B> max(A a, B b) { return a > b || b != b ? a : b; }
// clang-format on

#include "intrinsics.h"
