// The instructions of cuda/kernels/ptx.h. The fragments' layouts are those of the PTX ISA's
// "Matrix Fragments for mma.m16n8k16 with floating point type" and "ldmatrix".
#include "kernels/ptx.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstring>

#include "launch.h"

namespace zl::ptx {
namespace {

constexpr int WARP = 32;

float widen(bool bfloat, uint16_t bits) {
  static const float *const halves = [] {
    float *table = new float[1 << 16];
    for (int i = 0; i < 1 << 16; i++) table[i] = __half2float(__half(__half_raw{uint16_t(i)}));
    return table;
  }();
  if (!bfloat) return halves[bits];
  const uint32_t word = uint32_t(bits) << 16;
  float value;
  memcpy(&value, &word, sizeof value);
  return value;
}

uint32_t narrow(bool bfloat, float value) {
  return bfloat ? __nv_bfloat16_raw(__float2bfloat16_rn(value)).x
                : __half_raw(__float2half_rn(value)).x;
}

struct Product {
  float *sums;
  uint16_t a[8], b[4];
};

// The ISA leaves the order of the sum open. Each product of two halves is exact in a float.
template <bool BFLOAT>
void multiply_in_warp(void *const *lanes) {
  using Floats = float __attribute__((vector_size(16)));
  float a[16][16];
  Floats b[16][2], product[16][2];
  for (int lane = 0; lane < WARP; lane++) {
    const Product &own = *static_cast<Product *>(lanes[lane]);
    const int group = lane / 4, pair = lane % 4 * 2;
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
      a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = widen(BFLOAT, own.a[i]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
      b[pair + i % 2 + i / 2 * 8][group / 4][group % 4] = widen(BFLOAT, own.b[i]);
    }
  }
  for (int row = 0; row < 16; row++) {
    Floats low = {}, high = {};
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) {
      low += a[row][i] * b[i][0];
      high += a[row][i] * b[i][1];
    }
    product[row][0] = low;
    product[row][1] = high;
  }
  for (int lane = 0; lane < WARP; lane++) {
    float *sums = static_cast<Product *>(lanes[lane])->sums;
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
      const int column = lane % 4 * 2 + i % 2;
      sums[i] += product[lane / 4 + i / 2 * 8][column / 4][column % 4];
    }
  }
}

struct Load {
  uint32_t *matrices;
  uint16_t row[8];
};

// Four lanes receive a row of each matrix, or if TRANSPOSED a column, two elements each.
template <bool TRANSPOSED>
void load_in_warp(void *const *lanes) {
  for (int lane = 0; lane < WARP; lane++) {
    const int group = lane / 4, pair = lane % 4 * 2;
    for (int matrix = 0; matrix < 4; matrix++) {
      const auto at = [&](int row, int column) -> uint32_t {
        return static_cast<Load *>(lanes[8 * matrix + row])->row[column];
      };
      static_cast<Load *>(lanes[lane])->matrices[matrix] =
          TRANSPOSED ? at(pair, group) | at(pair + 1, group) << 16
                     : at(group, pair) | at(group, pair + 1) << 16;
    }
  }
}

void load(void (*in_warp)(void *const *), uint32_t *matrices, int row) {
  Load own = {matrices, {}};
  emulator::read_shared(own.row, row, sizeof own.row);
  emulator::run_in_warp(in_warp, &own);
}

float flushed(float x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x;
}

} // namespace

char *shared_memory() {
  return emulator::dynamic_shared_memory();
}

void multiply_add(bool bfloat, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Product own = {sums, {}, {uint16_t(b0), uint16_t(b0 >> 16), uint16_t(b1), uint16_t(b1 >> 16)}};
  memcpy(own.a, a, sizeof own.a);
  emulator::run_in_warp(bfloat ? multiply_in_warp<true> : multiply_in_warp<false>, &own);
}

void load_matrices(uint32_t (&matrices)[4], int row) {
  load(load_in_warp<false>, matrices, row);
}

void load_transposed_matrices(uint32_t (&matrices)[4], int row) {
  load(load_in_warp<true>, matrices, row);
}

void start_copy_16(int to, const void *from, bool valid) {
  emulator::start_copy(to, valid ? from : nullptr, 16);
}

void start_copy_8(int to, const void *from, bool valid) {
  emulator::start_copy(to, valid ? from : nullptr, 8);
}

void wait_for_copies() {
  emulator::finish_copies();
}

float fast_exp2(float x) {
  return flushed(exp2f(flushed(x)));
}

float fast_reciprocal(float x) {
  return flushed(1 / flushed(x));
}

uint32_t pack_halves(bool bfloat, float low, float high) {
  return narrow(bfloat, low) | narrow(bfloat, high) << 16;
}

} // namespace zl::ptx
