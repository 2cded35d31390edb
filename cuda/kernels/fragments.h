// Tiles of halves in shared memory, and a warp's products of them on the tensor cores.
//
// A warp's result is float sums[STRIPS][N / 8][4]: strips of 16 rows, cut into the 16 x 8 fragments
// of ptx::multiply_add. Every index into one is a constant, so that it stays in registers.
#pragma once

#include "ptx.h"
#include "threads.h"

#define UNROLLED _Pragma("unroll")
#define INLINED __device__ __forceinline__

namespace zl {

// The bytes from row to row in shared memory. The swizzle needs a power of two, so a width of 96
// leaves a quarter of each row unused. The arithmetic still runs over the width alone.
constexpr int pitch_of(int width) {
  return width <= 64 ? 128 : width <= 128 ? 256 : 512;
}

// Rows of WIDTH halves. A chunk is 16 bytes of one.
template <zl_dtype DTYPE, int WIDTH_>
struct row_format {
  static constexpr bool BFLOAT = DTYPE == ZL_BFLOAT16;
  static constexpr int WIDTH = WIDTH_, CHUNKS = WIDTH / 8, PITCH = pitch_of(WIDTH);
};

// The shuffle tells the compiler that the value is the same across the warp.
static INLINED int warp_in_block() {
  return __shfl_sync(ALL_LANES, (int)(threadIdx.x / WARP), 0);
}

// Where a row's chunk lies in a tile. The xor spreads 8 rows over all 32 banks.
template <typename Row>
INLINED int swizzled(int row, int chunk) {
  return row * Row::PITCH + (chunk ^ (row & 7)) * 16;
}

// The place of the chunk 2 * `step` further on, from that of chunk 0 or 1 in a 128-byte aligned
// tile. All but two bits of `step` become an immediate offset, so few address registers stay live.
static INLINED int stepped(int place, int step) {
  return (place ^ (step % 4 * 32)) + step / 4 * 128;
}

// Starts tile [COUNT, WIDTH] <- the rows from `first` on. Those from `end` on are zeros, since 0
// times junk may be NaN.
template <typename Row, int COUNT, int THREADS>
INLINED void load_tile(int tile, const uint16_t *rows, int64_t stride, int first, int end) {
  constexpr int LANES = Row::WIDTH == 64 ? 8 : 16, PASS = THREADS / LANES;
  static_assert(PASS % 8 == 0 && COUNT % PASS == 0, "a thread keeps its swizzle in every pass");
  int row = threadIdx.x / LANES, chunk = threadIdx.x % LANES;
  int to = tile + swizzled<Row>(row, chunk);
  auto copy = [&](int i, const uint16_t *from, bool valid) {
    UNROLLED
    for (int further = 0; further < Row::CHUNKS; further += LANES) {
      if (Row::CHUNKS % LANES == 0 || further + chunk < Row::CHUNKS) {
        ptx::start_copy_16(to + i * Row::PITCH + 16 * further, from + 8 * further, valid);
      }
    }
  };
  rows += 8 * chunk;
  if (first + COUNT <= end) {
    const uint16_t *from = rows + (first + row) * stride;
    UNROLLED
    for (int i = 0; i < COUNT; i += PASS, from += PASS * stride) copy(i, from, true);
  } else {
#pragma unroll 1
    for (int i = 0, at = first + row; i < COUNT; i += PASS, at += PASS) {
      copy(i, rows + min(at, end - 1) * stride, at < end);
    }
  }
}

// Rows from `first` to `end` <- sums. They go through `tile`, which only this warp uses, to make
// 16-byte stores.
template <typename Row, int STRIPS>
INLINED void store_halves(uint16_t *rows, int64_t stride, int first, int end, int tile,
                          const float (&sums)[STRIPS][Row::CHUNKS][4]) {
  char *staged = ptx::shared_memory() + tile;
  int lane = lane_number();
  __syncwarp();
  UNROLLED
  for (int row = 0; row < 2 * STRIPS; row++) {
    UNROLLED
    for (int chunk = 0; chunk < Row::CHUNKS; chunk++) {
      const float *pair = &sums[row / 2][chunk][row % 2 * 2];
      *(uint32_t *)(staged + swizzled<Row>(8 * row + lane / 4, chunk) + lane % 4 * 4) =
          ptx::pack_halves(Row::BFLOAT, pair[0], pair[1]);
    }
  }
  __syncwarp();
  constexpr int LANES = Row::PITCH / 16;
  UNROLLED
  for (int i = 0; i < 16 * STRIPS; i += WARP / LANES) {
    int row = i + lane / LANES, chunk = lane % LANES;
    if (first + row < end && chunk < Row::CHUNKS) {
      *(uint4 *)(rows + (first + row) * stride + 8 * chunk) =
          *(const uint4 *)(staged + swizzled<Row>(row, chunk));
    }
  }
}

// The same to dense rows of floats. Four lanes fill a 32-byte sector, so this needs no staging.
template <typename Row, int STRIPS>
INLINED void store_floats(float *rows, int first, int end,
                          const float (&sums)[STRIPS][Row::CHUNKS][4]) {
  UNROLLED
  for (int row = 0; row < 2 * STRIPS; row++) {
    int at = first + 8 * row + lane_number() / 4;
    if (at >= end) continue;
    float2 *to = (float2 *)(rows + (int64_t)at * Row::WIDTH) + lane_number() % 4;
    UNROLLED
    for (int chunk = 0; chunk < Row::CHUNKS; chunk++) {
      const float *pair = &sums[row / 2][chunk][row % 2 * 2];
      to[4 * chunk] = make_float2(pair[0], pair[1]);
    }
  }
}

// Calls visit(element, row, column) for a thread's part of the sums. The element's true row is
// 8 * row + lane / 4, and its true column is column + 2 * (lane % 4).
template <int STRIPS, int FRAGMENTS, typename Visit>
INLINED void for_each(float (&sums)[STRIPS][FRAGMENTS][4], Visit visit) {
  UNROLLED
  for (int strip = 0; strip < STRIPS; strip++) {
    UNROLLED
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      UNROLLED
      for (int i = 0; i < 4; i++) {
        visit(sums[strip][fragment][i], 2 * strip + i / 2, 8 * fragment + i % 2);
      }
    }
  }
}

// The element at a row and column of for_each.
template <int STRIPS, int FRAGMENTS>
INLINED float &element(float (&sums)[STRIPS][FRAGMENTS][4], int row, int column) {
  return sums[row / 2][column / 8][row % 2 * 2 + column % 2];
}

// sums [16 STRIPS, N] += a [16 STRIPS, WIDTH] b [N, WIDTH]^T, with a and b in shared memory.
template <typename Row, int STRIPS, int FRAGMENTS>
INLINED void add_dots(float (&sums)[STRIPS][FRAGMENTS][4], int a, int b) {
  int lane = lane_number();
  int a_place = a + swizzled<Row>(lane % 16, lane / 16);
  int b_place = b + swizzled<Row>(lane % 8 + lane / 16 * 8, lane / 8 % 2);
  UNROLLED
  for (int step = 0; step < Row::WIDTH / 16; step++) {
    uint32_t left[STRIPS][4], right[4];
    UNROLLED
    for (int strip = 0; strip < STRIPS; strip++) {
      ptx::load_matrices(left[strip], stepped(a_place, step) + 16 * strip * Row::PITCH);
    }
    UNROLLED
    for (int fragment = 0; fragment < FRAGMENTS; fragment += 2) {
      ptx::load_matrices(right, stepped(b_place, step) + 8 * fragment * Row::PITCH);
      UNROLLED
      for (int strip = 0; strip < STRIPS; strip++) {
        ptx::multiply_add(Row::BFLOAT, sums[strip][fragment], left[strip], right[0], right[1]);
        ptx::multiply_add(Row::BFLOAT, sums[strip][fragment + 1], left[strip], right[2], right[3]);
      }
    }
  }
}

// sums [16 STRIPS, WIDTH] += weights [16 STRIPS, N] b [N, WIDTH]. Two fragments side by side have
// the layout of one left operand, so the weights never leave their registers.
template <typename Row, int STRIPS, int FRAGMENTS>
INLINED void add_weighted(float (&sums)[STRIPS][Row::CHUNKS][4],
                          const float (&weights)[STRIPS][FRAGMENTS][4], int b) {
  int b_place = b + swizzled<Row>(lane_number() % 16, lane_number() / 16);
  UNROLLED
  for (int step = 0; step < FRAGMENTS / 2; step++) {
    uint32_t left[STRIPS][4], right[4];
    UNROLLED
    for (int strip = 0; strip < STRIPS; strip++) {
      UNROLLED
      for (int i = 0; i < 4; i++) {
        const float *pair = &weights[strip][2 * step + i / 2][i % 2 * 2];
        left[strip][i] = ptx::pack_halves(Row::BFLOAT, pair[0], pair[1]);
      }
    }
    UNROLLED
    for (int chunk = 0; chunk < Row::CHUNKS; chunk += 2) {
      ptx::load_transposed_matrices(right, stepped(b_place, chunk / 2) + 16 * step * Row::PITCH);
      UNROLLED
      for (int strip = 0; strip < STRIPS; strip++) {
        ptx::multiply_add(Row::BFLOAT, sums[strip][chunk], left[strip], right[0], right[1]);
        ptx::multiply_add(Row::BFLOAT, sums[strip][chunk + 1], left[strip], right[2], right[3]);
      }
    }
  }
}

} // namespace zl
