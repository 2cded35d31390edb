// Fused attention's forward pass: one kernel, which keeps a running softmax for each query.
#include "attention_fused.h"

namespace zl::fused {
namespace {

// Those for widths 64 and 128 without a cap were the fastest on an H200. The others are chosen to
// fit the registers and shared memory.
template <typename Variant>
using forward_tiling =
    std::conditional_t<Variant::WIDTH == 256, tiling<1, 32, 2>,
                       tiling<2, (Variant::WIDTH == 64 ? 128 : 64) / (Variant::CAPPED ? 2 : 1), 2>>;

// Four neighbouring lanes share a row.
template <typename Combine>
INLINED float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

template <typename Variant, typename Tile>
__global__ void __launch_bounds__(Tile::THREADS, Tile::BLOCKS) attend(attention job) {
  constexpr int OWN_ROWS = 2 * Tile::STRIPS;
  int unit = unit_of_block(), sequence = unit / job.heads, head = unit % job.heads;
  if (sequence >= job.batch) return;
  int first_query = first_query_of_block<Tile>(), warp_row = warp_in_block() * 16 * Tile::STRIPS;
  load_tile<Variant, Tile::ROWS, Tile::THREADS>(0, job.q.at(sequence, head), job.q.row_stride,
                                                first_query, job.queries);
  int q = warp_row * Variant::PITCH, stages = Tile::ROWS * Variant::PITCH;
  band<false, Tile> seen = keys_seen<Tile>(job, sequence, first_query + warp_row);

  float out[Tile::STRIPS][Variant::CHUNKS][4] = {}, maximum[OWN_ROWS], sum[OWN_ROWS] = {};
  float scale = score_scale<Variant>(job);
  // It starts finite, so that a row with no key yet never forms inf - inf.
  UNROLLED
  for (int row = 0; row < OWN_ROWS; row++) maximum[row] = -1e30F;
  stream_keys<Variant>(job, sequence, head, seen, stages, [&](int k, int v, int first_key) {
    scores<Tile> weights = {};
    float largest[OWN_ROWS] = {}, correction[OWN_ROWS];
    bool raised = false;
    add_dots<Variant>(weights, q, k);
    soft_cap<Variant>(weights, job);
    seen.mask(weights, first_key);
    for_each(weights, [&](float &x, int row, int column) {
      largest[row] = column > 0 ? fmaxf(largest[row], x) : x;
    });
    UNROLLED
    for (int row = 0; row < OWN_ROWS; row++) {
      float next = fmaxf(maximum[row], across_row(largest[row], larger()) * scale);
      correction[row] = ptx::fast_exp2(maximum[row] - next);
      raised |= next != maximum[row];
      maximum[row] = next;
      sum[row] *= correction[row];
    }
    // Late tiles seldom raise a maximum. The branch also ends the spills of the widest tiling.
    if (__any_sync(ALL_LANES, raised)) {
      for_each(out, [&](float &x, int row, int) { x *= correction[row]; });
    }
    for_each(weights, [&](float &x, int row, int) {
      x = ptx::fast_exp2(fmaf(x, scale, -maximum[row]));
      sum[row] += x;
    });
    add_weighted<Variant>(out, weights, v);
  });

  UNROLLED
  for (int row = 0; row < OWN_ROWS; row++) {
    float total = across_row(sum[row], plus());
    int query = first_query + warp_row + 8 * row + lane_number() / 4;
    if (query < job.queries && lane_number() % 4 == 0) {
      job.lse[(int64_t)unit * job.queries + query] = (maximum[row] + log2f(total)) * LN_2;
    }
    sum[row] = 1 / total;
  }
  for_each(out, [&](float &x, int row, int) { x *= sum[row]; });
  store_halves<Variant>(job.out.at(sequence, head), job.out.row_stride, first_query + warp_row,
                        job.queries, q, out);
}

} // namespace

void run_forward(const zl_cuda_context &context, const zl_launch &work) {
  for (int64_t first = 0; first < zl_attention_sizes_of(&work).batch;) {
    attention job = attention_from(work, first);
    specialize(job, [&](auto chosen) {
      using Variant = decltype(chosen);
      using Tile = forward_tiling<Variant>;
      launch_tiles<Tile, Tile::ROWS * Variant::PITCH + KEY_STREAM_BYTES<Variant, Tile>>(
          context, attend<Variant, Tile>, job.batch * job.heads, job.queries, job);
    });
    first += job.batch;
  }
}

} // namespace zl::fused
