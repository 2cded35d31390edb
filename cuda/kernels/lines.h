// The lines along the middle dim of [A, N, B], and sums along them.
#pragma once

#include "packs.h"

namespace zl {

struct lines {
  int64_t count, length, stride; // A * B, N and B

  __device__ int64_t start(int64_t line) const {
    return line / stride * length * stride + line % stride;
  }
};

inline lines lines_of(const zl_view &view) {
  const int64_t *size = view.shape.size;
  return {size[0] * size[2], size[1], size[2]};
}

// Sums that are too few to fill a device are cut into parts, whose totals are then joined in order.
struct split_sums {
  array out;
  int64_t count, parts, part_length;
  double *totals; // [parts, count]

  __device__ void finish_part(int64_t part, int64_t sum, double total) const {
    if (parts == 1) {
      store_one(out, sum, (float)total);
    } else {
      totals[part * count + sum] = total;
    }
  }
};

constexpr int64_t MAX_PARTS = 128, MAX_TOTALS = 1 << 20;
static_assert(2 * MAX_TOTALS * sizeof(double) <= ZL_CUDA_WORKSPACE_BYTES, "layer norm has two");

// Each part's length is a multiple of `unit`, and there are no more than `max_totals` in all,
// unless the sums are whole.
inline split_sums split(array out, int64_t count, int64_t length, int64_t unit, int64_t max_totals,
                        double *totals) {
  int64_t most = zl_max(1, zl_min(MAX_PARTS, max_totals / count));
  int64_t part_length = zl_round_up(zl_max(1, divide_up(length, most)), unit);
  return {out, count, zl_max(1, divide_up(length, part_length)), part_length, totals};
}

void join_parts(const zl_cuda_context &context, const split_sums &sums);

// This many rows add in float32 and their sums in double, so the error does not grow with N.
constexpr int SUM_ROWS = 16;

// Sums one part of `left` neighbouring columns, the first of which is sum number `first`.
// terms(row) gives their pack from each of `rows` rows.
template <typename Terms>
DEVICE void sum_part(const split_sums &sums, int64_t part, int64_t first, int64_t left,
                     int64_t rows, Terms terms) {
  pack<double, PACK> totals = {};
  int64_t end = least((part + 1) * sums.part_length, rows);
  for (int64_t start = part * sums.part_length; start < end; start += SUM_ROWS) {
    floats sum = {};
    for (int64_t row = start; row < least(start + SUM_ROWS, end); row++) {
      floats term = terms(row);
      sum = each([&](int i) { return sum.at[i] + term.at[i]; });
    }
    totals = each([&](int i) { return totals.at[i] + sum.at[i]; });
  }
#pragma unroll
  for (int i = 0; i < PACK; i++) {
    if (i < left) sums.finish_part(part, first + i, totals.at[i]);
  }
}

} // namespace zl
