// How work is dealt to threads, and how threads combine values. Grids depend on shapes alone, and
// every kernel loops over what its grid does not cover.
#pragma once

#include "../launch.h"
#include "families.h"

#define DEVICE static inline __device__
#define ANYWHERE static inline __host__ __device__

namespace zl {

constexpr int WARP = 32, BLOCK = 256;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int64_t MAX_BLOCKS = 1 << 20;

ANYWHERE int64_t least(int64_t a, int64_t b) {
  return a < b ? a : b;
}

ANYWHERE int64_t divide_up(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

inline int64_t count_of(const zl_view &view) {
  return zl_shape_count(&view.shape);
}

// The whole warps that `threads` threads take, up to a full block.
inline unsigned block_size(int64_t threads) {
  return (unsigned)zl_round_up(zl_max(1, zl_min(threads, BLOCK)), WARP);
}

// The least power of two that holds `count`, or else `most`, which is one.
inline unsigned power_of_two(int64_t count, unsigned most) {
  unsigned power = 1;
  while (power < count && power < most) power *= 2;
  return power;
}

// Gives each of `items` a block of this shape.
template <typename Kernel, typename... Arguments>
void launch_grid(const zl_cuda_context &context, Kernel kernel, int64_t items, dim3 block,
                 Arguments... arguments) {
  if (items == 0) return;
  launch(kernel, (unsigned)zl_min(items, MAX_BLOCKS), block, context.stream, arguments...);
}

// Gives each of `items` a block, of about `threads` threads.
template <typename Kernel, typename... Arguments>
void launch_blocks(const zl_cuda_context &context, Kernel kernel, int64_t items, int64_t threads,
                   Arguments... arguments) {
  launch_grid(context, kernel, items, block_size(threads), arguments...);
}

// Gives each of `items` a thread.
template <typename Kernel, typename... Arguments>
void launch_threads(const zl_cuda_context &context, Kernel kernel, int64_t items,
                    Arguments... arguments) {
  launch_blocks(context, kernel, divide_up(items, BLOCK), items, arguments...);
}

// Gives each of `items` a warp.
template <typename Kernel, typename... Arguments>
void launch_warps(const zl_cuda_context &context, Kernel kernel, int64_t items,
                  Arguments... arguments) {
  launch_threads(context, kernel, items * WARP, arguments...);
}

DEVICE int64_t thread_number() {
  return (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
}

DEVICE int64_t thread_count() {
  return (int64_t)gridDim.x * blockDim.x;
}

DEVICE int64_t warp_number() {
  return thread_number() / WARP;
}

DEVICE int64_t warp_count() {
  return thread_count() / WARP;
}

DEVICE int lane_number() {
  return (int)(threadIdx.x % WARP);
}

struct plus {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Passes over NaN.
struct larger {
  __device__ float operator()(float a, float b) const {
    return fmaxf(a, b);
  }
};

// Every lane calls this, and gets the same result.
template <typename T, typename Combine>
DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// This lane's running sum, given that of the earlier warpfuls in `total`, which it brings up to
// date.
template <typename T>
DEVICE T scan_lanes(T value, T &total) {
  int lane = lane_number();
  for (int distance = 1; distance < WARP; distance *= 2) {
    T earlier = __shfl_sync(ALL_LANES, value, lane >= distance ? lane - distance : lane);
    if (lane >= distance) value += earlier;
  }
  value += total;
  total = __shfl_sync(ALL_LANES, value, WARP - 1);
  return value;
}

// Every thread of the block calls this, and gets the same result.
template <typename T, typename Combine>
DEVICE T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[BLOCK / WARP];
  value = warp_reduce(value, combine);
  if (blockDim.x == WARP) return value;
  if (lane_number() == 0) of_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) value = combine(value, of_warp[warp]);
  __syncthreads(); // the next call writes of_warp again
  return value;
}

} // namespace zl
