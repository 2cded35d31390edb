// Attention's general path, for what the fused kernels do not take: the tiles that both directions
// share.
//
// A unit is one group of one batch. Its rows are its heads' queries, ordered by query and then by
// head, so that one product serves all its heads and a causal tile still has a last key. A tile is
// some rows by some keys of several units. Its operands are copied into the workspace, padded with
// zeros to whole packs, so cuBLAS sees one aligned batch whatever the views' strides.
#pragma once

#include "dropout.h"
#include "matmul.h"

namespace zl {

struct attention {
  zl_dtype dtype;
  int64_t units, groups, sharing; // `sharing` heads read each group
  int64_t queries, rows, keys, width, padded_width;
  int64_t reach;            // query t sees the keys up to t + reach
  int64_t window;           // and no more than this many, or 0
  const int64_t *positions; // [B, T], or null
  float scale, softcap;
  dropout_mask mask;
  int64_t first_element; // of the mask

  // How many keys a row sees from `key` on, if there are that many. It may be negative.
  __host__ __device__ int64_t seen(int64_t row, int64_t key) const {
    return least(row / sharing + reach + 1, keys) - key;
  }

  // The first key of a row's window. Only the device knows the positions, so they skip tiles only
  // through the window, which the op narrows to the longest document.
  __host__ __device__ int64_t window_start(int64_t row) const {
    int64_t end = seen(row, 0);
    return window > 0 ? end - least(window, end) : 0;
  }

  // How many keys from `key` on come before a row's first. It may be negative.
  __device__ int64_t hidden(int64_t unit, int64_t row, int64_t key) const {
    int64_t first = window_start(row), last = seen(row, 0) - 1;
    if (!positions) return first - key;
    return last - least(positions[unit / groups * queries + row / sharing], last - first) - key;
  }

  __device__ float score(float product) const {
    return softcap > 0 ? softcap * tanhf(product * scale / softcap) : product * scale;
  }

  // The derivative of a score by its product.
  __device__ float slope(float score) const {
    if (softcap == 0) return scale;
    float ratio = score / softcap;
    return scale * fmaf(-ratio, ratio, 1);
  }

  // The row's number in [B, H, T].
  __device__ int64_t query_number(int64_t unit, int64_t row) const {
    return (unit * sharing + row % sharing) * queries + row / sharing;
  }
};

attention attention_of(const zl_launch &work, const zl_view &q, const zl_view &k,
                       const zl_view &positions);

struct range {
  int64_t first, count;
};

// Up to `step` of those from `first` to `end`.
inline range range_from(int64_t first, int64_t step, int64_t end) {
  return {first, zl_min(step, end - first)};
}

struct tile {
  range units, rows, keys; // the keys include padding

  __host__ __device__ int64_t all_rows() const {
    return units.count * rows.count;
  }
};

// A four-dim view, read as rows by unit. For keys and values, `sharing` is 1.
struct head_rows {
  array values;
  int64_t groups, sharing, rows, width;
  int64_t batch_stride, head_stride, row_stride;

  __device__ int64_t start(int64_t unit, int64_t row) const {
    return unit / groups * batch_stride + (unit % groups * sharing + row % sharing) * head_stride +
           row / sharing * row_stride;
  }
};

head_rows rows_of(const attention &job, const zl_view &view);

// copy [units, rows, padded width] <- view
void copy_in(const zl_cuda_context &context, const attention &job, array copy,
             const head_rows &view, range units, range rows);

// view <- sums [units, rows, padded width], or zeros if that is null
void copy_out(const zl_cuda_context &context, const attention &job, const head_rows &view,
              const float *sums, range units, range rows);

// A dense batch in the workspace.
inline matrices batch_of(array values, int64_t rows, int64_t columns) {
  return {values.data, values.dtype, columns, rows * columns, false};
}

// products [units, rows, keys] <- per_row per_key^T
zl_status multiply_into_tile(const zl_cuda_context &context, const attention &job, const tile &span,
                             array products, array per_row, array per_key);

// The most that a tile has of each.
struct tile_size {
  int64_t units, rows, keys;
};

// Hands out the workspace. With no base, it only counts.
struct carver {
  char *base;
  int64_t used;

  array take(int64_t count, zl_dtype dtype) {
    array taken = {base ? base + used : nullptr, dtype};
    used += zl_round_up(count * zl_dtype_size(dtype), 256);
    return taken;
  }
};

// Sizes the tiles, from shapes alone, so that `Scratch(job, size, carver)` fits the workspace.
template <typename Scratch>
zl_status plan_tiles(const attention &job, tile_size *size) {
  auto bytes = [&](tile_size tried) {
    carver counter = {nullptr, 0};
    Scratch(job, tried, counter);
    return counter.used;
  };
  // Small tiles skip more of the causal half, and large ones take fewer launches.
  int64_t side = 256;
  while (8 * side <= job.keys &&
         bytes({1, 2 * side, 2 * side}) <= ZL_CUDA_WORKSPACE_BYTES / job.units) {
    side *= 2;
  }
  for (; side >= PACK; side /= 2) {
    int64_t rows = zl_min(side, job.rows), keys = side * zl_min(side / rows, 8);
    keys = zl_min(keys, zl_round_up(job.keys, PACK));
    int64_t units = ZL_CUDA_WORKSPACE_BYTES / bytes({1, rows, keys});
    if (units == 0) continue;
    *size = {divide_up(job.units, divide_up(job.units, units)), rows, keys};
    return ZL_OK;
  }
  return zl_fail(ZL_INVALID, "attention: heads of %lld values are too wide for the CUDA back end",
                 (long long)job.width);
}

} // namespace zl
