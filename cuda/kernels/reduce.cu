// Sums and running sums along the middle dim of [A, N, B].
#include "lines.h"

namespace zl {
namespace {

__global__ void __launch_bounds__(BLOCK) add_totals(split_sums sums) {
  for (int64_t sum = thread_number(); sum < sums.count; sum += thread_count()) {
    double total = 0;
    for (int64_t part = 0; part < sums.parts; part++) total += sums.totals[part * sums.count + sum];
    store_one(sums.out, sum, (float)total);
  }
}

// Where B is 1. A block takes a part of a row.
__global__ void __launch_bounds__(BLOCK) sum_rows(split_sums sums, array x, int64_t length) {
  for (int64_t item = blockIdx.x; item < sums.count * sums.parts; item += gridDim.x) {
    int64_t row = item / sums.parts, part = item % sums.parts;
    int64_t start = part * sums.part_length, end = least(start + sums.part_length, length);
    double total = 0;
    for (int64_t at = start + PACK * threadIdx.x; at < end; at += PACK * blockDim.x) {
      total += fold(load(x, row * length + at, end - at), PACK, plus());
    }
    total = block_reduce(total, plus());
    if (threadIdx.x == 0) sums.finish_part(part, row, total);
  }
}

// A thread takes a part of a pack of columns.
__global__ void __launch_bounds__(BLOCK)
    sum_columns(split_sums sums, array x, int64_t rows, int64_t columns, int64_t items) {
  int64_t packs = packs_in(columns);
  for (int64_t item = thread_number(); item < items; item += thread_count()) {
    int64_t column = item % packs * PACK, left = columns - column;
    int64_t part = item / packs % sums.parts, slice = item / packs / sums.parts;
    sum_part(sums, part, slice * columns + column, left, rows,
             [&](int64_t row) { return load(x, (slice * rows + row) * columns + column, left); });
  }
}

__global__ void __launch_bounds__(BLOCK) sum_integers(uint64_t *out, const uint64_t *x, lines all) {
  for (int64_t line = blockIdx.x; line < all.count; line += gridDim.x) {
    int64_t start = all.start(line);
    uint64_t total = 0;
    for (int64_t i = threadIdx.x; i < all.length; i += blockDim.x) {
      total += x[start + i * all.stride];
    }
    total = block_reduce(total, plus());
    if (threadIdx.x == 0) out[line] = total;
  }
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

__global__ void __launch_bounds__(BLOCK) accumulate(array out, array x, lines all) {
  for (int64_t line = warp_number(); line < all.count; line += warp_count()) {
    int64_t start = all.start(line);
    uint64_t integer_total = 0;
    double total = 0;
    for (int64_t first = 0; first < all.length; first += WARP) {
      int64_t i = first + lane_number(), at = start + i * all.stride;
      bool exists = i < all.length;
      if (x.dtype == ZL_INT64) {
        uint64_t sum = scan_lanes(exists ? ((const uint64_t *)x.data)[at] : 0, integer_total);
        if (exists) ((uint64_t *)out.data)[at] = sum;
      } else {
        double sum = scan_lanes(exists ? (double)load_one(x, at) : 0, total);
        if (exists) store_one(out, at, (float)sum);
      }
    }
  }
}

} // namespace

void join_parts(const zl_cuda_context &context, const split_sums &sums) {
  if (sums.parts > 1) launch_threads(context, add_totals, sums.count, sums);
}

void run_sum(const zl_cuda_context &context, const zl_launch &work) {
  array out = array_of(work.views[0]), x = array_of(work.views[1]);
  lines all = lines_of(work.views[1]);
  double *totals = (double *)context.workspace;
  if (x.dtype == ZL_INT64) {
    launch_blocks(context, sum_integers, all.count, all.length, (uint64_t *)out.data,
                  (const uint64_t *)x.data, all);
  } else if (all.stride == 1) {
    split_sums sums = split(out, all.count, all.length, 4 * PACK * BLOCK, 2048, totals);
    launch_blocks(context, sum_rows, sums.count * sums.parts, packs_in(all.length), sums, x,
                  all.length);
    join_parts(context, sums);
  } else {
    split_sums sums = split(out, all.count, all.length, SUM_ROWS, MAX_TOTALS, totals);
    int64_t items = all.count / all.stride * sums.parts * packs_in(all.stride);
    launch_threads(context, sum_columns, items, sums, x, all.length, all.stride, items);
    join_parts(context, sums);
  }
}

void run_cumsum(const zl_cuda_context &context, const zl_launch &work) {
  lines all = lines_of(work.views[1]);
  launch_warps(context, accumulate, all.count, array_of(work.views[0]), array_of(work.views[1]),
               all);
}

} // namespace zl
