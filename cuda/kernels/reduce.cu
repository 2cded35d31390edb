// Sums and running sums along the middle dim of [A, N, B].
#include "reduce.h"

#include "formats.h"
#include "lines.h"

namespace zl {
namespace {

// Sums that are too few to fill a device are cut into parts, each for a block. The last block to
// finish then adds the parts' totals, in their order, so it does not matter which block that is.
struct split {
  int64_t parts, part_length;
  volatile double *totals; // volatile, since another block's store does not reach this one's cache
  unsigned *finished;      // for each sum, how many parts are

  // Every thread of a block calls this, after it has stored its totals.
  __device__ bool finishes_last(int64_t sum) const {
    __shared__ bool is_last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0 && threadIdx.y == 0) {
      is_last = atomicAdd(&finished[sum], 1U) == parts - 1;
      if (is_last) finished[sum] = 0;
      __threadfence();
    }
    __syncthreads();
    return is_last;
  }
};

constexpr int64_t MAX_PARTS = 128, SPLIT_BLOCKS = 1024;
static_assert(SPLIT_BLOCKS <= ZL_CUDA_COUNTERS);
static_assert(SPLIT_BLOCKS * BLOCK * PACK * sizeof(double) <= COLUMN_SUM_BYTES);

// Each part's length is a multiple of `unit`.
split split_of(const zl_cuda_context &context, int64_t sums, int64_t length, int64_t unit) {
  int64_t most = zl_max(1, zl_min(MAX_PARTS, SPLIT_BLOCKS / sums));
  int64_t part_length = zl_round_up(zl_max(1, divide_up(length, most)), unit);
  return {zl_max(1, divide_up(length, part_length)), part_length, (double *)context.workspace,
          context.counters};
}

// Where B is 1. A block takes a part of a row.
template <typename Format>
__global__ void __launch_bounds__(BLOCK) sum_rows(array out, array x, lines all, const split cut) {
  for (int64_t item = blockIdx.x; item < all.count * cut.parts; item += gridDim.x) {
    int64_t row = item / cut.parts, start = (item - row * cut.parts) * cut.part_length;
    double total = 0;
    read_line<Format>(
        x, row * all.length + start, least(cut.part_length, all.length - start), 1,
        [&](int64_t, const floats &terms, int) { total += fold(terms, PACK, plus()); });
    total = block_reduce(total, plus());
    if (cut.parts > 1) {
      if (threadIdx.x == 0) cut.totals[item] = total;
      if (!cut.finishes_last(row)) continue;
      total = threadIdx.x < cut.parts ? cut.totals[row * cut.parts + threadIdx.x] : 0;
      total = block_reduce(total, plus());
    }
    if (threadIdx.x == 0) store_one(out, row, (float)total);
  }
}

// This many rows add in float32 and their sums in double, so the error does not grow with N.
constexpr int SUM_ROWS = 4;
using doubles = pack<double, PACK>;

// Adds up the packs of the threads along y, and calls use(column, total) once for each column.
template <typename Use>
DEVICE void join_stripes(const doubles &own, Use use) {
  __shared__ double stripes[BLOCK * PACK];
  unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, columns = PACK * blockDim.x;
#pragma unroll
  for (int i = 0; i < PACK; i++) stripes[PACK * thread + i] = own.at[i];
  __syncthreads();
  for (unsigned column = thread; column < columns; column += blockDim.x * blockDim.y) {
    double total = 0;
#pragma unroll 8
    for (unsigned y = 0; y < blockDim.y; y++) total += stripes[y * columns + column];
    use(column, total);
  }
  __syncthreads(); // the next call writes them again
}

// A block takes a part of a strip of columns. A thread has a pack along x, and a stripe of the
// part's rows along y.
template <typename Format>
__global__ void __launch_bounds__(BLOCK, Format::IS_HALF ? 4 : 2)
    sum_strips(const column_sums job, int64_t strips_per_slice, const split cut) {
  int64_t strips = job.slices * strips_per_slice;
  int strip_width = PACK * blockDim.x, own = PACK * threadIdx.x, stripes = blockDim.y;
  for (int64_t item = blockIdx.x; item < strips * cut.parts; item += gridDim.x) {
    int64_t part = item / strips, strip = item - part * strips, slice = strip / strips_per_slice;
    int64_t first = (strip - slice * strips_per_slice) * strip_width;
    int width = (int)least(job.columns - first, strip_width);
    int64_t row = part * cut.part_length + threadIdx.y, apart = stripes * job.columns;
    int64_t at = (slice * job.rows + row) * job.columns + first + own;
    int64_t left = own < width ? least((part + 1) * cut.part_length, job.rows) - row : 0;
    doubles totals = {};
#pragma unroll 1
    for (; left > 0; left -= SUM_ROWS * stripes) {
      typename Format::held held[SUM_ROWS] = {};
#pragma unroll
      for (int r = 0; r < SUM_ROWS; r++, at += apart) {
        if (r * stripes < left) held[r] = Format::fetch(job.x, at, width - own);
      }
      floats sum = Format::unpack(job.x, held[0]);
#pragma unroll
      for (int r = 1; r < SUM_ROWS; r++) {
        floats term = Format::unpack(job.x, held[r]);
        sum = each([&](int i) { return sum.at[i] + term.at[i]; });
      }
      totals = each([&](int i) { return totals.at[i] + sum.at[i]; });
    }
    if (cut.parts > 1) {
      volatile double *kept = cut.totals + strip * cut.parts * strip_width;
      join_stripes(totals,
                   [&](int column, double total) { kept[part * strip_width + column] = total; });
      if (!cut.finishes_last(strip)) continue;
      totals = {};
#pragma unroll 1
      for (int other = threadIdx.y; other < cut.parts; other += stripes) {
        doubles terms = each([&](int i) -> double { return kept[other * strip_width + own + i]; });
        totals = each([&](int i) { return totals.at[i] + terms.at[i]; });
      }
    }
    bool is_second = job.second.data && slice == 1;
    int64_t start = first + (is_second ? 0 : slice * job.columns);
    join_stripes(totals, [&](int column, double total) {
      if (column < width) store_one(is_second ? job.second : job.out, start + column, (float)total);
    });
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

void sum_columns(const zl_cuda_context &context, const column_sums &job) {
  // Many rows get strips as narrow as a cache line of halves, which leaves few parts to each.
  constexpr unsigned LINE_PACKS = 8;
  int64_t packs = packs_in(job.columns);
  unsigned stripes =
      power_of_two(divide_up(job.rows, 2 * SUM_ROWS), BLOCK / power_of_two(packs, LINE_PACKS));
  dim3 block(power_of_two(packs, BLOCK / stripes), stripes);
  int64_t strips_per_slice = divide_up(packs, block.x), strips = job.slices * strips_per_slice;
  split cut = split_of(context, strips, job.rows, 2 * SUM_ROWS * stripes);
  bool is_whole = job.columns % PACK == 0 && are_whole(job.x.dtype, {job.x});
  with_format(job.x.dtype, is_whole, [&](auto format) {
    launch_grid(context, sum_strips<decltype(format)>, strips * cut.parts, block, job,
                strips_per_slice, cut);
  });
}

void run_sum(const zl_cuda_context &context, const zl_launch &work) {
  array out = array_of(work.views[0]), x = array_of(work.views[1]);
  lines all = lines_of(work.views[1]);
  if (x.dtype == ZL_INT64) {
    launch_blocks(context, sum_integers, all.count, all.length, (uint64_t *)out.data,
                  (const uint64_t *)x.data, all);
  } else if (all.stride == 1) {
    static_assert(MAX_PARTS <= BLOCK, "a thread takes each total");
    split cut = split_of(context, all.count, all.length, 4 * PACK * BLOCK);
    with_format(x.dtype, all.length % PACK == 0 && are_whole(x.dtype, {x}), [&](auto format) {
      launch_blocks(context, sum_rows<decltype(format)>, all.count * cut.parts,
                    packs_in(all.length), out, x, all, cut);
    });
  } else {
    sum_columns(context, {out, {}, x, all.count / all.stride, all.length, all.stride});
  }
}

void run_cumsum(const zl_cuda_context &context, const zl_launch &work) {
  lines all = lines_of(work.views[1]);
  launch_warps(context, accumulate, all.count, array_of(work.views[0]), array_of(work.views[1]),
               all);
}

} // namespace zl
