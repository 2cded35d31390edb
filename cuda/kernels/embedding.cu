// The embedding and its backward, which gives each element of the table its terms one at a time, in
// the order of the ids.
#include "formats.h"

namespace zl {
namespace {

struct lookup {
  const int64_t *ids;
  int64_t count, first, rows, width;

  // The table's row for id number i, or -1 if it has none.
  __device__ int64_t row(int64_t i) const {
    int64_t found = ids[i] - first;
    return found >= 0 && found < rows ? found : -1;
  }
};

lookup lookup_of(const zl_launch &work, const zl_view &table) {
  return {(const int64_t *)work.views[2].data, count_of(work.views[2]), work.settings.first,
          table.shape.size[0], table.shape.size[1]};
}

__global__ void __launch_bounds__(BLOCK) embed(array out, array table, lookup job) {
  int64_t packs = packs_in(job.width);
  for (int64_t item = thread_number(); item < job.count * packs; item += thread_count()) {
    int64_t i = item / packs, row = job.row(i), at = item % packs * PACK, left = job.width - at;
    if (row >= 0) store(out, i * job.width + at, load(table, row * job.width + at, left), left);
  }
}

// In the backward, the table's rows are dealt to owners, and a block has one owner's strip of
// columns. It marks its own ids in a window of them, and takes those in rounds, one to a thread.
// A round is sorted by row, and its terms are fetched all at once. Only then are they added, so a
// frequent id's long chain of additions waits for shared memory alone.
constexpr int STRIP = WARP, STRIP_PACKS = STRIP / PACK;
constexpr int MARK_BITS = 32; // a thread has a word of marks, so a window is that many for each

struct strip_owner {
  int64_t first_column;
  int columns;
  unsigned number, owners; // owners is a power of two
};

// The terms of a round, in the order in which they are added.
struct term_list {
  int64_t rows[BLOCK];
  int places[BLOCK];   // in the window
  int run_ends[BLOCK]; // for a row's first term, where its terms end; 0 for the others
};

// Returns this thread's word of marks, for the ids from MARK_BITS * threadIdx.x on.
DEVICE unsigned mark_own_ids(const lookup &job, const strip_owner &owner, int64_t window) {
  constexpr int DEPTH = 8;
  __shared__ unsigned marks[BLOCK];
  int step = blockDim.x, length = (int)least(job.count - window, MARK_BITS * step);
  marks[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll 1
  for (int first = threadIdx.x; first < length; first += DEPTH * step) {
    int64_t rows[DEPTH];
#pragma unroll
    for (int d = 0; d < DEPTH; d++) rows[d] = job.row(window + least(first + d * step, length - 1));
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      unsigned place = first + d * step;
      bool is_own = rows[d] >= 0 && ((unsigned)rows[d] & (owner.owners - 1)) == owner.number;
      if (is_own && (int)place < length) {
        atomicAdd(&marks[place / MARK_BITS], 1U << place % MARK_BITS);
      }
    }
  }
  __syncthreads();
  return marks[threadIdx.x];
}

// The sum of `count` over the threads before this one. `total` gets that over all of them.
DEVICE int count_before(int count, int &total) {
  __shared__ int of_warp[BLOCK / WARP];
  total = 0;
  int before = scan_lanes(count, total) - count;
  if (lane_number() == 0) of_warp[threadIdx.x / WARP] = total;
  __syncthreads();
  total = 0;
  for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) {
    if (warp < threadIdx.x / WARP) before += of_warp[warp];
    total += of_warp[warp];
  }
  return before;
}

// Sorts `count` rows and places, which keep their order within a row, and finds the runs.
DEVICE void sort_by_row(term_list &terms, int count) {
  int own = threadIdx.x, place = 0, rank = 0;
  int64_t row = 0;
  if (own < count) {
    row = terms.rows[own];
    place = terms.places[own];
#pragma unroll 8
    for (int other = 0; other < own; other++) rank += terms.rows[other] <= row;
#pragma unroll 8
    for (int other = own + 1; other < count; other++) rank += terms.rows[other] < row;
  }
  __syncthreads();
  if (own < count) {
    terms.rows[rank] = row;
    terms.places[rank] = place;
  }
  __syncthreads();
  if (own < count) {
    row = terms.rows[own];
    int last = own;
    for (int leap = BLOCK / 2; leap > 0; leap /= 2) {
      if (last + leap < count && terms.rows[last + leap] == row) last += leap;
    }
    terms.run_ends[own] = own == 0 || terms.rows[own - 1] != row ? last + 1 : 0;
  }
  __syncthreads();
}

// `dout` starts at the window's first row, at offset `start`.
template <typename Format>
DEVICE void add_terms(array dtable, array dout, int64_t start, int64_t width,
                      const strip_owner &owner, const term_list &terms, int count) {
  using Table = typename Format::of_floats;
  constexpr int DEPTH = Format::IS_WHOLE ? 2 : 1;
  // A run's first term has the table's value added.
  __shared__ __align__(16) float stage[BLOCK * STRIP];
  int column = threadIdx.x % STRIP_PACKS * PACK, left = owner.columns - column;
  int step = blockDim.x / STRIP_PACKS;
#pragma unroll 1
  for (int first = threadIdx.x / STRIP_PACKS; first < count && left > 0; first += DEPTH * step) {
    typename Format::held held[DEPTH] = {};
    typename Table::held earlier[DEPTH] = {};
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      int term = first + d * step;
      if (term >= count) break;
      int64_t at = owner.first_column + column;
      held[d] = Format::fetch(dout, start + terms.places[term] * width + at, left);
      if (terms.run_ends[term])
        earlier[d] = Table::fetch(dtable, terms.rows[term] * width + at, left);
    }
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      int term = first + d * step;
      if (term >= count) break;
      floats values = Format::unpack(dout, held[d]), table = Table::unpack(dtable, earlier[d]);
      if (terms.run_ends[term]) values = each([&](int i) { return table.at[i] + values.at[i]; });
#pragma unroll
      for (int i = 0; i < PACK; i++) stage[term * STRIP + column + i] = values.at[i];
    }
  }
  __syncthreads();
  // A warp takes a run, and a lane one of its columns.
  int lane = lane_number();
  for (int term = threadIdx.x / WARP; term < count; term += blockDim.x / WARP) {
    int end = terms.run_ends[term];
    if (end == 0 || lane >= owner.columns) continue;
    float sum = stage[term * STRIP + lane];
#pragma unroll 16
    for (int next = term + 1; next < end; next++) sum += stage[next * STRIP + lane];
    ((float *)dtable.data)[terms.rows[term] * width + owner.first_column + lane] = sum;
  }
  __syncthreads();
}

template <typename Format>
__global__ void __launch_bounds__(BLOCK, 4)
    embed_backward(array dtable, array dout, const lookup job, unsigned owners) {
  __shared__ term_list terms;
  int64_t strips = divide_up(job.width, STRIP);
  int round = blockDim.x;
  for (int64_t item = blockIdx.x; item < owners * strips; item += gridDim.x) {
    int64_t first_column = item % strips * STRIP;
    strip_owner owner = {first_column, (int)least(job.width - first_column, STRIP),
                         (unsigned)(item / strips), owners};
    for (int64_t window = 0; window < job.count; window += MARK_BITS * round) {
      unsigned marks = mark_own_ids(job, owner, window);
      int left = 0, slot = count_before(__popc(marks), left);
      for (; left > 0; left -= round, slot -= round) {
        for (; marks && slot < round; marks &= marks - 1, slot++) {
          terms.places[slot] = MARK_BITS * threadIdx.x + __ffs(marks) - 1;
        }
        __syncthreads();
        int count = (int)least(left, round), own = threadIdx.x;
        if (own < count) terms.rows[own] = job.row(window + terms.places[own]);
        __syncthreads();
        sort_by_row(terms, count);
        add_terms<Format>(dtable, dout, window * job.width, job.width, owner, terms, count);
      }
    }
  }
}

} // namespace

void run_embedding(const zl_cuda_context &context, const zl_launch &work) {
  lookup job = lookup_of(work, work.views[1]);
  launch_threads(context, embed, job.count * packs_in(job.width), array_of(work.views[0]),
                 array_of(work.views[1]), job);
}

void run_embedding_backward(const zl_cuda_context &context, const zl_launch &work) {
  lookup job = lookup_of(work, work.views[0]);
  array dtable = array_of(work.views[0]), dout = array_of(work.views[1]);
  // Every block reads all the ids, so there are only enough to fill a large card.
  int64_t strips = divide_up(job.width, STRIP);
  unsigned owners = power_of_two(zl_min(zl_min(job.count / BLOCK, job.rows), 1024 / strips), 64);
  bool is_whole =
      job.width % PACK == 0 && are_whole(dout.dtype, {dout}) && are_whole(ZL_FLOAT32, {dtable});
  with_format(dout.dtype, is_whole, [&](auto format) {
    launch_blocks(context, embed_backward<decltype(format)>, owners * strips, job.count, dtable,
                  dout, job, owners);
  });
}

} // namespace zl
