// Fused attention's backward pass. With P the probabilities, dS = P * (dout V^T - dout . out),
// times the slope of any cap. One kernel makes dq = scale dS K, and another dk = scale dS^T Q and
// dv = P^T dout. Each forms P again, so that no sum is shared between blocks.
#include "attention_fused.h"
#include "packs.h"

namespace zl::fused {
namespace {

static_assert((int)ZL_ATTENTION_SCRATCH_BYTES <= (int)ZL_CUDA_WORKSPACE_BYTES);

struct backward : attention {
  head_view dq, dk, dv, dout;
  int splits; // runs of a group's heads, each with blocks of its own for dk and dv
  // In the workspace:
  float *partial;    // [B, G, splits, 2, S, D], if there are several splits
  float2 *stats;     // [B, H, T]: -lse in base 2, and -(dout . out) times early_scale
  int *last_queries; // [B, S], if there are positions

  // The last that sees the key. It is negative if none does.
  INLINED int last_query(int sequence, int key) const {
    if (positions) return last_queries[(int64_t)sequence * keys + key];
    return window > 0 ? min(key - reach + window, queries) - 1 : queries - 1;
  }
};

// The products' scale is applied to dS before that is rounded to float16, where it would otherwise
// overflow before the gradients do. bfloat16 has the range to leave it until the end.
static INLINED float early_scale(bool bfloat, const backward &job) {
  return bfloat ? 1 : job.scale;
}

static INLINED float late_scale(bool bfloat, const backward &job) {
  return bfloat ? job.scale : 1;
}

// The derivative of tanh, from its value. The -inf of a masked score gives 0.
static INLINED float tanh_slope(float value) {
  return fmaxf(fmaf(-value, value, 1), 0);
}

// A query has `lanes` threads, one for each pack of its row.
static INLINED void fill_stats(const backward &job, int lanes) {
  int rows = job.batch * job.heads * job.queries;
  for (int64_t item = thread_number(); item - lane_number() < (int64_t)rows * lanes;
       item += thread_count()) {
    int row = (int)item / lanes, column = (int)item % lanes * PACK;
    float dot = 0;
    if (row < rows && column < job.width) {
      int unit = row / job.queries, query = row % job.queries;
      int sequence = unit / job.heads, head = unit % job.heads;
      floats out = load({job.out.at(sequence, head, query), job.dtype}, column, PACK);
      floats dout = load({job.dout.at(sequence, head, query), job.dtype}, column, PACK);
      UNROLLED
      for (int i = 0; i < PACK; i++) dot = fmaf(out.at[i], dout.at[i], dot);
    }
    for (int step = 1; step < lanes; step *= 2) dot += __shfl_xor_sync(ALL_LANES, dot, step);
    if (row >= rows || column > 0) continue;
    job.stats[row] =
        make_float2(-job.lse[row] * LOG2_E, -dot * early_scale(job.dtype == ZL_BFLOAT16, job));
  }
}

// First keys never decrease, so a bisection finds each key's last query.
static INLINED void fill_last_queries(const backward &job) {
  for (int64_t item = thread_number(); item < job.batch * job.keys; item += thread_count()) {
    int sequence = (int)item / job.keys, key = (int)item % job.keys;
    int low = -1, high = job.queries - 1;
    while (low < high) {
      int middle = high - (high - low) / 2;
      if (job.first_key(sequence, middle) <= key) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    job.last_queries[item] = low;
  }
}

__global__ void __launch_bounds__(BLOCK) prepare(backward job, int lanes) {
  fill_stats(job, lanes);
  if (job.positions) fill_last_queries(job);
}

// Those for widths 64 and 128 without a cap were the fastest on an H200. The others are chosen to
// fit: 99 KiB is 198 rows of width 256, which is what keeps its tiles narrow.
template <int WIDTH, bool CAPPED>
struct tilings {
  using dq = tiling<2, WIDTH == 64 ? 64 : 32, 2>;
  using dk = tiling<1, CAPPED ? 32 : 64, WIDTH == 64 ? 3 : 2>;
};

template <bool CAPPED>
struct tilings<256, CAPPED> {
  using dq = tiling<1, 16, 2>;
  using dk = tiling<1, 16, 2>;
  using dv = tiling<1, 32, 2>;
};

template <typename Variant, typename Tile>
__global__ void __launch_bounds__(Tile::THREADS, Tile::BLOCKS) differentiate_queries(backward job) {
  constexpr int OWN_ROWS = 2 * Tile::STRIPS, HELD = Tile::ROWS * Variant::PITCH;
  int unit = unit_of_block(), sequence = unit / job.heads, head = unit % job.heads;
  if (sequence >= job.batch) return;
  int first_query = first_query_of_block<Tile>(), warp_row = warp_in_block() * 16 * Tile::STRIPS;
  load_tile<Variant, Tile::ROWS, Tile::THREADS>(0, job.q.at(sequence, head), job.q.row_stride,
                                                first_query, job.queries);
  load_tile<Variant, Tile::ROWS, Tile::THREADS>(HELD, job.dout.at(sequence, head),
                                                job.dout.row_stride, first_query, job.queries);
  int q = warp_row * Variant::PITCH, dout = q + HELD, stages = 2 * HELD;
  band<false, Tile> seen = keys_seen<Tile>(job, sequence, first_query + warp_row);

  float dq[Tile::STRIPS][Variant::CHUNKS][4] = {}, scale = score_scale<Variant>(job);
  float2 stats[OWN_ROWS];
  UNROLLED
  for (int row = 0; row < OWN_ROWS; row++) {
    int query = min(first_query + warp_row + 8 * row + lane_number() / 4, job.queries - 1);
    stats[row] = job.stats[(int64_t)unit * job.queries + query];
  }
  stream_keys<Variant>(job, sequence, head, seen, stages, [&](int k, int v, int first_key) {
    scores<Tile> weights = {}, dscores = {};
    add_dots<Variant>(weights, q, k);
    soft_cap<Variant>(weights, job);
    seen.mask(weights, first_key);
    for_each(weights, [&](float &x, int row, int) {
      float probability = ptx::fast_exp2(fmaf(x, scale, stats[row].x));
      x = Variant::CAPPED ? probability * tanh_slope(x) : probability;
    });
    add_dots<Variant>(dscores, dout, v);
    for_each(dscores, [&](float &x, int row, int column) {
      x = fmaf(x, early_scale(Variant::BFLOAT, job), stats[row].y) * element(weights, row, column);
    });
    add_weighted<Variant>(dq, dscores, k);
  });
  for_each(dq, [&](float &x, int, int) { x *= late_scale(Variant::BFLOAT, job); });
  store_halves<Variant>(job.dq.at(sequence, head), job.dq.row_stride, first_query + warp_row,
                        job.queries, q, dq);
}

// A tile of queries, one of dout, and their stats.
template <typename Row, typename Tile>
constexpr int QUERY_STAGE_BYTES = Tile::COLUMNS *(2 * Row::PITCH + (int)sizeof(float2));

// A block holds its keys, and for dk their values, and streams two stages.
template <typename Row, typename Tile, bool MAKES_DK>
constexpr int KEY_BLOCK_BYTES = (MAKES_DK ? 2 : 1) * Tile::ROWS *Row::PITCH +
                                2 * QUERY_STAGE_BYTES<Row, Tile>;

// Computing K Q^T, not Q K^T, gives P already transposed. A unit is one split of one group.
template <typename Variant, typename Tile, bool MAKES_DK, bool MAKES_DV>
INLINED void differentiate_key_tile(const backward &job, int unit) {
  constexpr int ROWS = Tile::ROWS, COLUMNS = Tile::COLUMNS, THREADS = Tile::THREADS;
  constexpr int HELD = ROWS * Variant::PITCH, BYTES = COLUMNS * Variant::PITCH;
  constexpr int STAGE = QUERY_STAGE_BYTES<Variant, Tile>;
  static_assert(COLUMNS <= THREADS && STAGE % 128 == 0, "a stat to a thread; tiles stay aligned");
  int split = unit % job.splits, group = unit / job.splits % job.groups;
  int sequence = unit / job.splits / job.groups;
  if (sequence >= job.batch) return;
  int sharing = job.heads / job.groups, before = (int)((int64_t)split * sharing / job.splits);
  int first_head = group * sharing + before;
  int heads = (int)((int64_t)(split + 1) * sharing / job.splits) - before;
  int first_key = blockIdx.y * ROWS, warp_row = warp_in_block() * 16 * Tile::STRIPS;
  int warp_key = first_key + warp_row;
  load_tile<Variant, ROWS, THREADS>(0, job.k.at(sequence, group), job.k.row_stride, first_key,
                                    job.keys);
  if constexpr (MAKES_DK) {
    load_tile<Variant, ROWS, THREADS>(HELD, job.v.at(sequence, group), job.v.row_stride, first_key,
                                      job.keys);
  }
  int k = warp_row * Variant::PITCH, stages = MAKES_DK ? 2 * HELD : HELD;
  auto last_query = [&](int key) { return job.last_query(sequence, min(key, job.keys - 1)); };
  band<true, Tile> seen = {warp_key - job.reach, 1, last_query(warp_key + lane_number())};

  // Queries go from the last down, with heads inside, so that a unit's blocks read the same tile at
  // about the same time and find it in L2. Keys that no query sees still visit tile 0, and miss it.
  int next_query = max(last_query(first_key + ROWS - 1), 0) / COLUMNS * COLUMNS, next_head = 0;
  int steps = (next_query / COLUMNS - max(first_key - job.reach, 0) / COLUMNS + 1) * heads;
  auto load_next = [&](int stage) {
    int head = first_head + next_head, query = next_query + threadIdx.x;
    load_tile<Variant, COLUMNS, THREADS>(stage, job.q.at(sequence, head), job.q.row_stride,
                                         next_query, job.queries);
    load_tile<Variant, COLUMNS, THREADS>(stage + BYTES, job.dout.at(sequence, head),
                                         job.dout.row_stride, next_query, job.queries);
    if (threadIdx.x >= COLUMNS) return;
    const float2 *stats = job.stats + ((int64_t)sequence * job.heads + head) * job.queries;
    ptx::start_copy_8(stage + 2 * BYTES + 8 * threadIdx.x, stats + min(query, job.queries - 1),
                      query < job.queries);
  };

  float dk[Tile::STRIPS][Variant::CHUNKS][4] = {}, dv[Tile::STRIPS][Variant::CHUNKS][4] = {};
  float scale = score_scale<Variant>(job);
  load_next(stages);
  for (int step = 0; step < steps; step++) {
    int first_query = next_query;
    if (++next_head == heads) {
      next_head = 0;
      next_query -= COLUMNS;
    }
    ptx::wait_for_copies();
    __syncthreads();
    if (step + 1 < steps) load_next(stages + (~step & 1) * STAGE);
    if (seen.misses(first_query)) continue;

    int q = stages + (step & 1) * STAGE, dout = q + BYTES;
    const float2 *stats =
        (const float2 *)(ptx::shared_memory() + dout + BYTES) + lane_number() % 4 * 2;
    scores<Tile> weights = {}, slopes;
    add_dots<Variant>(weights, k, q);
    soft_cap<Variant>(weights, job);
    seen.mask(weights, first_query);
    for_each(weights, [&](float &x, int row, int column) {
      element(slopes, row, column) = Variant::CAPPED ? tanh_slope(x) : 1;
      x = ptx::fast_exp2(fmaf(x, scale, stats[column].x));
    });
    if constexpr (MAKES_DV) add_weighted<Variant>(dv, weights, dout);
    if constexpr (MAKES_DK) {
      scores<Tile> dscores = {};
      for_each(weights, [&](float &x, int row, int column) { x *= element(slopes, row, column); });
      add_dots<Variant>(dscores, k + HELD, dout);
      for_each(dscores, [&](float &x, int row, int column) {
        x = fmaf(x, early_scale(Variant::BFLOAT, job), stats[column].y) *
            element(weights, row, column);
      });
      add_weighted<Variant>(dk, dscores, q);
    }
  }

  auto store_sums = [&](const head_view &view, int plane, const auto &sums) {
    if (job.splits == 1) {
      store_halves<Variant>(view.at(sequence, group), view.row_stride, warp_key, job.keys, k, sums);
    } else {
      float *partial = job.partial + (int64_t)(2 * unit + plane) * job.keys * Variant::WIDTH;
      store_floats<Variant>(partial, warp_key, job.keys, sums);
    }
  };
  for_each(dk, [&](float &x, int, int) { x *= late_scale(Variant::BFLOAT, job); });
  if constexpr (MAKES_DK) store_sums(job.dk, 0, dk);
  if constexpr (MAKES_DV) store_sums(job.dv, 1, dv);
}

template <typename Variant, typename Tile>
__global__ void __launch_bounds__(Tile::THREADS, Tile::BLOCKS) differentiate_keys(backward job) {
  differentiate_key_tile<Variant, Tile, true, true>(job, unit_of_block());
}

// At a width of 256, dk and dv together would need 256 sums a thread. So each gets blocks of its
// own, at the cost of forming the scores twice.
template <typename Variant, typename KeyTile, typename ValueTile>
__global__ void __launch_bounds__(KeyTile::THREADS, KeyTile::BLOCKS)
    differentiate_keys_apart(backward job) {
  static_assert(KeyTile::ROWS == ValueTile::ROWS, "they share a grid");
  if (unit_of_block() % 2 == 0) {
    differentiate_key_tile<Variant, KeyTile, true, false>(job, unit_of_block() / 2);
  } else {
    differentiate_key_tile<Variant, ValueTile, false, true>(job, unit_of_block() / 2);
  }
}

// dk and dv <- their partial sums, added in order. A thread has a pack.
__global__ void __launch_bounds__(BLOCK) add_splits(backward job) {
  int plane = job.keys * job.width, packs = job.batch * job.groups * 2 * plane / PACK;
  for (int64_t item = thread_number(); item < packs; item += thread_count()) {
    int at = (int)item * PACK % plane, planes = (int)item * PACK / plane;
    int unit = planes / 2, is_dv = planes % 2;
    const float *from = job.partial + (unit * job.splits * 2 + is_dv) * plane + at;
    floats sum = load_pack<PACK>(from, PACK);
    for (int split = 1; split < job.splits; split++) {
      floats term = load_pack<PACK>(from + split * 2 * plane, PACK);
      sum = each([&](int i) { return sum.at[i] + term.at[i]; });
    }
    int sequence = unit / job.groups, group = unit % job.groups, key = at / job.width;
    uint16_t *row = is_dv ? job.dv.at(sequence, group, key) : job.dk.at(sequence, group, key);
    store({row, job.dtype}, at % job.width, sum, PACK);
  }
}

template <typename Variant>
void differentiate(const zl_cuda_context &context, const backward &job) {
  using Tilings = tilings<Variant::WIDTH, Variant::CAPPED>;
  using Queries = typename Tilings::dq;
  using Keys = typename Tilings::dk;
  launch_tiles<Queries, 2 * Queries::ROWS * Variant::PITCH + KEY_STREAM_BYTES<Variant, Queries>>(
      context, differentiate_queries<Variant, Queries>, job.batch * job.heads, job.queries, job);
  int units = job.batch * job.groups * job.splits;
  constexpr int BYTES = KEY_BLOCK_BYTES<Variant, Keys, true>;
  if constexpr (Variant::WIDTH == 256) {
    using Values = typename Tilings::dv;
    constexpr int VALUE_BYTES = KEY_BLOCK_BYTES<Variant, Values, false>;
    launch_tiles<Keys, (BYTES > VALUE_BYTES ? BYTES : VALUE_BYTES)>(
        context, differentiate_keys_apart<Variant, Keys, Values>, 2 * units, job.keys, job);
  } else {
    launch_tiles<Keys, BYTES>(context, differentiate_keys<Variant, Keys>, units, job.keys, job);
  }
}

// The scratch is laid out by falling alignment, so it needs no padding.
backward backward_from(const zl_cuda_context &context, const zl_launch &work, int64_t first) {
  backward job = {};
  static_cast<attention &>(job) = attention_from(work, first);
  job.dq = head_view_of(work.views[0], first);
  job.dk = head_view_of(work.views[1], first);
  job.dv = head_view_of(work.views[2], first);
  job.dout = head_view_of(work.views[3], first);
  job.splits = (int)zl_attention_splits(&work);
  int64_t planes = job.splits > 1 ? job.batch * job.groups * job.splits * 2 : 0;
  job.partial = (float *)context.workspace;
  job.stats = (float2 *)(job.partial + planes * job.keys * job.width);
  job.last_queries = (int *)(job.stats + job.batch * job.heads * job.queries);
  return job;
}

} // namespace

void run_backward(const zl_cuda_context &context, const zl_launch &work) {
  for (int64_t first = 0; first < zl_attention_sizes_of(&work).batch;) {
    backward job = backward_from(context, work, first);
    int lanes = pitch_of(job.width) / 16;
    launch_threads(context, prepare, (int64_t)job.batch * job.heads * job.queries * lanes, job,
                   lanes);
    specialize(job, [&](auto chosen) { differentiate<decltype(chosen)>(context, job); });
    if (job.splits > 1) {
      launch_threads(context, add_splits, job.batch * job.groups * 2 * job.keys * job.width / PACK,
                     job);
    }
    first += job.batch;
  }
}

} // namespace zl::fused
