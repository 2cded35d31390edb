// Fused attention on the tensor cores: what both directions share. backend/attention.h says when it
// is used.
//
// A block holds a tile of rows, which are queries or keys, and streams tiles of the other kind past
// them as its columns. There are no atomics, and a sequence's bits do not depend on the rest of its
// batch. Scores are in base 2. No block needs over 99 KiB of shared memory.
#pragma once

#include <math.h>

#include <type_traits>

#include "attention_paths.h"
#include "fragments.h"

namespace zl::fused {

constexpr float LOG2_E = 1.44269504F, LN_2 = 0.693147181F;

// A four-dim view, whose rows are aligned to 16 bytes.
struct head_view {
  uint16_t *data;
  int64_t batch_stride, head_stride, row_stride;

  __host__ __device__ uint16_t *at(int batch, int head, int row = 0) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

// Some of a launch's sequences.
struct attention {
  zl_dtype dtype;
  int batch, heads, groups, queries, keys, width;
  bool causal;
  int reach;  // query t sees no key after t + reach
  int window; // nor more than this many, or 0
  float scale, softcap;
  head_view q, k, v, out;
  float *lse;               // [B, H, T]
  const int64_t *positions; // [B, T], or null

  // It never decreases from one query to the next.
  INLINED int first_key(int sequence, int query) const {
    int last = query + reach, first = window > 0 ? max(last - window + 1, 0) : 0;
    if (!positions) return first;
    return last - (int)least(positions[(int64_t)sequence * queries + query], last - first);
  }
};

inline head_view head_view_of(const zl_view &view, int64_t first_sequence) {
  const int64_t *stride = view.stride;
  return {(uint16_t *)view.data + first_sequence * stride[0], stride[0], stride[1], stride[2]};
}

// The sequences that the kernels take at once, from `first` on.
inline attention attention_from(const zl_launch &work, int64_t first) {
  const bool forward = work.kernel == ZL_KERNEL_ATTENTION;
  const zl_view *inputs = work.views + (forward ? 2 : 4), *results = work.views + (forward ? 0 : 7);
  const zl_view &positions = work.views[forward ? 5 : 9];
  const zl_attention_sizes sizes = zl_attention_sizes_of(&work);
  attention job = {};
  job.dtype = inputs[0].dtype;
  job.batch = (int)zl_min(zl_attention_sequences(&work), sizes.batch - first);
  job.heads = (int)sizes.heads;
  job.groups = (int)sizes.groups;
  job.queries = (int)sizes.queries;
  job.keys = (int)sizes.keys;
  job.width = (int)sizes.width;
  job.causal = work.settings.causal;
  job.reach = job.causal ? job.keys - job.queries : job.keys;
  job.window = (int)zl_min(work.settings.window, sizes.keys);
  job.scale = (float)work.settings.scale;
  job.softcap = (float)work.settings.softcap;
  job.q = head_view_of(inputs[0], first);
  job.k = head_view_of(inputs[1], first);
  job.v = head_view_of(inputs[2], first);
  job.out = head_view_of(results[0], first);
  job.lse = (float *)results[1].data + first * sizes.heads * sizes.queries;
  if (positions.data) job.positions = (const int64_t *)positions.data + first * sizes.queries;
  return job;
}

// What a kernel is compiled for.
template <zl_dtype DTYPE, int WIDTH, bool CAPPED_>
struct variant : row_format<DTYPE, WIDTH> {
  static constexpr bool CAPPED = CAPPED_;
};

// Calls run(the job's variant).
template <zl_dtype DTYPE, typename Run>
void specialize(const attention &job, Run run) {
  auto at_width = [&](auto width) {
    constexpr int WIDTH = decltype(width)::value;
    if (job.width != WIDTH) return;
    job.softcap > 0 ? run(variant<DTYPE, WIDTH, true>()) : run(variant<DTYPE, WIDTH, false>());
  };
  at_width(std::integral_constant<int, 64>());
  at_width(std::integral_constant<int, 96>());
  at_width(std::integral_constant<int, 128>());
  at_width(std::integral_constant<int, 256>());
}

template <typename Run>
void specialize(const attention &job, Run run) {
  job.dtype == ZL_BFLOAT16 ? specialize<ZL_BFLOAT16>(job, run) : specialize<ZL_FLOAT16>(job, run);
}

// A block has four warps, each with STRIPS strips of 16 rows. A second strip halves the reads of
// shared memory for each product, which are the bottleneck, but doubles the sums. BLOCKS on a
// multiprocessor caps the registers.
template <int STRIPS_, int COLUMNS_, int BLOCKS_>
struct tiling {
  static constexpr int THREADS = 4 * WARP, STRIPS = STRIPS_, ROWS = 4 * 16 * STRIPS;
  static constexpr int COLUMNS = COLUMNS_, BLOCKS = BLOCKS_;
};

// A warp's rows by a tile's columns.
template <typename Tile>
using scores = float[Tile::STRIPS][Tile::COLUMNS / 8][4];

// Products <- tanh(scale * product / softcap), if there is a cap. The 11 bits of tanh.approx would
// put an exponent off by up to 0.02 at a cap of 50.
template <typename Variant, typename Scores>
INLINED void soft_cap(Scores &products, const attention &job) {
  if constexpr (Variant::CAPPED) {
    float gain = 2 * LOG2_E * job.scale * ptx::fast_reciprocal(job.softcap);
    for_each(products, [&](float &x, int, int) {
      x = fmaf(-2, ptx::fast_reciprocal(1 + ptx::fast_exp2(x * gain)), 1);
    });
  }
}

// What turns the result of soft_cap into a score.
template <typename Variant>
INLINED float score_scale(const attention &job) {
  return (Variant::CAPPED ? job.softcap : job.scale) * LOG2_E;
}

// The mask, for one warp's rows. Each row meets the columns from low(row) to high(row), and neither
// bound decreases, so the first and last rows tell whether a tile is empty, whole or mixed.
template <bool ROWS_ARE_KEYS, typename Tile>
struct band {
  static_assert(Tile::STRIPS <= 2, "a lane holds one row's bound");
  static constexpr int LAST = 16 * Tile::STRIPS - 1;
  // Row i's diagonal is diagonal + i * rise. Keeping it below S would make the widest tiling spill.
  int diagonal, rise;
  int bound; // the other one, of this lane's row: a query's first key, or a key's last query

  INLINED int low(int row) const {
    return ROWS_ARE_KEYS ? diagonal + row : __shfl_sync(ALL_LANES, bound, row);
  }

  INLINED int high(int row) const {
    return ROWS_ARE_KEYS ? __shfl_sync(ALL_LANES, bound, row) : diagonal + row * rise;
  }

  INLINED bool misses(int first_column) const {
    return first_column > high(LAST) || first_column + Tile::COLUMNS <= low(0);
  }

  INLINED void mask(scores<Tile> &tile, int first_column) const {
    if (first_column >= low(LAST) && first_column + Tile::COLUMNS - 1 <= high(0)) return;
    int from[2 * Tile::STRIPS], to[2 * Tile::STRIPS];
    UNROLLED
    for (int row = 0; row < 2 * Tile::STRIPS; row++) {
      int true_row = 8 * row + lane_number() / 4, origin = first_column + lane_number() % 4 * 2;
      from[row] = low(true_row) - origin;
      to[row] = high(true_row) - origin;
    }
    for_each(tile, [&](float &x, int row, int column) {
      x = column < from[row] || column > to[row] ? -INFINITY : x;
    });
  }
};

// For the warp whose queries start at `query`.
template <typename Tile>
INLINED band<false, Tile> keys_seen(const attention &job, int sequence, int query) {
  return {job.causal ? query + job.reach : job.keys - 1, job.causal,
          job.first_key(sequence, min(query + lane_number(), job.queries - 1))};
}

// A unit is a head, or some heads, of a sequence. Blocks start in the order x, y, z, so each
// section z does its heavy tiles first, and is small enough that what it streams stays in L2. The
// grid's shape decides only when a block runs, never what it computes.
template <typename Tile, int SHARED_BYTES, typename Job>
void launch_tiles(const zl_cuda_context &context, void (*kernel)(Job), int units, int rows,
                  const Job &job) {
  static_assert(SHARED_BYTES <= 99 << 10, "the most that a consumer card gives a block");
  int64_t tiles = divide_up(rows, Tile::ROWS);
  int64_t sections = zl_max(1, zl_min(units * tiles / 512, zl_min(units, 65535)));
  dim3 grid((unsigned)divide_up(units, sections), (unsigned)tiles, (unsigned)sections);
  launch_sharing(kernel, grid, Tile::THREADS, SHARED_BYTES, context.stream, job);
}

// The last section may have blocks past the last unit.
static INLINED int unit_of_block() {
  return blockIdx.z * gridDim.x + blockIdx.x;
}

// The later a tile of queries, the more keys it sees.
template <typename Tile>
INLINED int first_query_of_block() {
  return (gridDim.y - 1 - blockIdx.y) * Tile::ROWS;
}

// Two stages, each a tile of keys and one of values.
template <typename Row, typename Tile>
constexpr int KEY_STREAM_BYTES = 4 * Tile::COLUMNS *Row::PITCH;

// Calls body(keys, values, first key) for each tile that this warp's queries see, while the next
// one loads. The one barrier says both that this tile has arrived and that the last is done with.
template <typename Row, typename Tile, typename Body>
INLINED void stream_keys(const attention &job, int sequence, int head,
                         const band<false, Tile> &seen, int stages, Body body) {
  constexpr int COLUMNS = Tile::COLUMNS, BYTES = COLUMNS * Row::PITCH;
  int group = head / (job.heads / job.groups), first_query = first_query_of_block<Tile>();
  const uint16_t *k = job.k.at(sequence, group), *v = job.v.at(sequence, group);
  auto stage = [&](int tile) { return stages + (tile & 1) * 2 * BYTES; };
  auto load = [&](int tile) {
    int key = tile * COLUMNS;
    load_tile<Row, COLUMNS, Tile::THREADS>(stage(tile), k, job.k.row_stride, key, job.keys);
    load_tile<Row, COLUMNS, Tile::THREADS>(stage(tile) + BYTES, v, job.v.row_stride, key, job.keys);
  };
  int tile = job.first_key(sequence, first_query) / COLUMNS;
  int last = (min(first_query + Tile::ROWS + job.reach, job.keys) - 1) / COLUMNS;
  for (load(tile); tile <= last; tile++) {
    ptx::wait_for_copies();
    __syncthreads();
    if (tile < last) load(tile + 1);
    if (!seen.misses(tile * COLUMNS)) body(stage(tile), stage(tile) + BYTES, tile * COLUMNS);
  }
}

} // namespace zl::fused
