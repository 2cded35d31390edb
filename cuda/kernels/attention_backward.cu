// The general path's backward pass. Gradients add up in float32 in the workspace and are rounded
// once. A sweep finishes dk and dv a tile of keys at a time, while dq grows for a band of rows. If
// one band cannot hold all the rows, each further band takes a sweep of its own.
#include "attention.h"
#include "attention_paths.h"

namespace zl {
namespace {

enum { DQ, DK, DV, DOUT, Q, K, V, OUT, LSE, POSITIONS };

// The most values of dq in a unit's band, unless one tile has more.
constexpr int64_t BAND_VALUES = ZL_CUDA_WORKSPACE_BYTES / 4 / sizeof(float);

struct backward_scratch {
  int64_t band_rows;
  array q, dout, k, v, weights, dscores; // in the views' dtype
  array products, dweights, dq, dk, dv;  // in float32

  backward_scratch(const attention &job, tile_size size, carver &space) {
    int64_t rows = size.units * size.rows, keys = size.units * size.keys, width = job.padded_width;
    band_rows = zl_min(job.rows, zl_max(1, BAND_VALUES / (size.rows * width)) * size.rows);
    q = space.take(rows * width, job.dtype);
    dout = space.take(rows * width, job.dtype);
    k = space.take(keys * width, job.dtype);
    v = space.take(keys * width, job.dtype);
    weights = space.take(rows * size.keys, job.dtype);
    dscores = space.take(rows * size.keys, job.dtype);
    products = space.take(rows * size.keys, ZL_FLOAT32);
    dweights = space.take(rows * size.keys, ZL_FLOAT32);
    dq = space.take(size.units * band_rows * width, ZL_FLOAT32);
    dk = space.take(keys * width, ZL_FLOAT32);
    dv = space.take(keys * width, ZL_FLOAT32);
  }
};

// A warp takes a row. It turns the products into the probabilities after dropout, and the
// gradients of those into the gradients of the products. Unless told that three blocks at once
// will do, the compiler spills registers to make room for more.
__global__ void __launch_bounds__(BLOCK, 3)
    soften_backward(attention job, tile span, backward_scratch scratch, head_rows out,
                    const float *all_lse) {
  int64_t first = PACK * lane_number(), keys = span.keys.count;
  for (int64_t line = warp_number(); line < span.all_rows(); line += warp_count()) {
    int64_t unit = span.units.first + line / span.rows.count;
    int64_t row = span.rows.first + line % span.rows.count;
    int64_t seen = job.seen(row, span.keys.first), number = job.query_number(unit, row);
    int64_t hidden = job.hidden(unit, row, span.keys.first), out_start = out.start(unit, row);
    float lse = all_lse[number], expected = 0; // dout . out
    for (int64_t i = lane_number(); i < job.width; i += WARP) {
      expected = fmaf(load_one(scratch.dout, line * job.padded_width + i),
                      load_one(out.values, out_start + i), expected);
    }
    expected = warp_reduce(expected, plus());
    for (int64_t at = first; at < keys; at += PACK * WARP) {
      int64_t offset = line * keys + at;
      floats weights = {}, dscores = {};
      if (at < seen && at + PACK > hidden) {
        floats products = load_pack<PACK>((const float *)scratch.products.data + offset, PACK);
        floats dweights = load_pack<PACK>((const float *)scratch.dweights.data + offset, PACK);
        floats factors = splat(1);
        if (job.mask.rate > 0) {
          factors = dropout_factors(job.mask,
                                    job.first_element + number * job.keys + span.keys.first + at);
        }
#pragma unroll
        for (int i = 0; i < PACK; i++) {
          if (i < hidden - at || i >= seen - at) continue;
          float score = job.score(products.at[i]), probability = expf(score - lse);
          weights.at[i] = probability * factors.at[i];
          dscores.at[i] =
              probability * job.slope(score) * fmaf(dweights.at[i], factors.at[i], -expected);
        }
      }
      store(scratch.weights, offset, weights, PACK);
      store(scratch.dscores, offset, dscores, PACK);
    }
  }
}

struct backward {
  const zl_cuda_context &context;
  const zl_view *views;
  attention job;
  tile_size size;
  backward_scratch scratch;

  void take(array copy, int view, range units, range rows) const {
    copy_in(context, job, copy, rows_of(job, views[view]), units, rows);
  }

  void give(int view, array sums, range units, range rows) const {
    copy_out(context, job, rows_of(job, views[view]), (const float *)sums.data, units, rows);
  }

  // Fills `weights` and `dscores`, given the tile's k and v.
  zl_status differentiate(const tile &span) const {
    take(scratch.q, Q, span.units, span.rows);
    take(scratch.dout, DOUT, span.units, span.rows);
    ZL_TRY(multiply_into_tile(context, job, span, scratch.products, scratch.q, scratch.k));
    ZL_TRY(multiply_into_tile(context, job, span, scratch.dweights, scratch.dout, scratch.v));
    launch_warps(context, soften_backward, span.all_rows(), job, span, scratch,
                 rows_of(job, views[OUT]), (const float *)views[LSE].data);
    return ZL_OK;
  }

  // per_key <- in_tile^T per_row
  zl_status add_to_keys(const tile &span, array per_key, array in_tile, array per_row,
                        bool accumulate) const {
    int64_t rows = span.rows.count, keys = span.keys.count, width = job.padded_width;
    return multiply(context, batch_of(per_key, keys, width),
                    transpose(batch_of(in_tile, rows, keys)), batch_of(per_row, rows, width),
                    {span.units.count, keys, width, rows}, accumulate);
  }

  // The keys where the first row's window starts also start the rows' sums.
  zl_status add_to_band(const tile &span, range band) const {
    int64_t rows = span.rows.count, keys = span.keys.count, width = job.padded_width;
    matrices dq = batch_of(scratch.dq, band.count, width);
    dq.data = (float *)dq.data + (span.rows.first - band.first) * width;
    return multiply(context, dq, batch_of(scratch.dscores, rows, keys),
                    batch_of(scratch.k, keys, width), {span.units.count, rows, width, keys},
                    span.keys.first > job.window_start(span.rows.first));
  }

  // The first band's sweep goes on through all the rows, for dk and dv.
  zl_status sweep(range units, range band) const {
    bool for_keys = band.first == 0;
    int64_t band_end = band.first + band.count, end = for_keys ? job.rows : band_end;
    int64_t start = for_keys ? 0 : job.window_start(band.first) / size.keys * size.keys;
    for (int64_t key = start; job.seen(end - 1, key) > 0; key += size.keys) {
      tile span = {units, {}, range_from(key, size.keys, zl_round_up(job.keys, PACK))};
      take(scratch.k, K, units, span.keys);
      take(scratch.v, V, units, span.keys);
      bool started = false;
      for (int64_t row = band.first; row < end; row += size.rows) {
        span.rows = range_from(row, size.rows, end);
        if (job.seen(row + span.rows.count - 1, key) <= 0) continue;
        if (job.window_start(row) >= key + size.keys) break;
        ZL_TRY(differentiate(span));
        if (row < band_end) ZL_TRY(add_to_band(span, band));
        if (!for_keys) continue;
        ZL_TRY(add_to_keys(span, scratch.dk, scratch.dscores, scratch.q, started));
        ZL_TRY(add_to_keys(span, scratch.dv, scratch.weights, scratch.dout, started));
        started = true;
      }
      if (!for_keys) continue;
      give(DK, started ? scratch.dk : array{}, units, span.keys);
      give(DV, started ? scratch.dv : array{}, units, span.keys);
    }
    give(DQ, scratch.dq, units, band);
    return ZL_OK;
  }
};

} // namespace

zl_status run_attention_backward(const zl_cuda_context &context, const zl_launch &work) {
  if (zl_attention_is_fused(&work)) {
    fused::run_backward(context, work);
    return ZL_OK;
  }
  attention job = attention_of(work, work.views[Q], work.views[K], work.views[POSITIONS]);
  if (job.rows == 0) {
    clear(context, work.views[DK]);
    clear(context, work.views[DV]);
    return ZL_OK;
  }
  tile_size size = {};
  ZL_TRY(plan_tiles<backward_scratch>(job, &size));
  carver space = {(char *)context.workspace, 0};
  backward pass = {context, work.views, job, size, backward_scratch(job, size, space)};
  int64_t band_rows = pass.scratch.band_rows;
  for (int64_t unit = 0; unit < job.units; unit += size.units) {
    for (int64_t row = 0; row < job.rows; row += band_rows) {
      ZL_TRY(pass.sweep(range_from(unit, size.units, job.units),
                        range_from(row, band_rows, job.rows)));
    }
  }
  return ZL_OK;
}

} // namespace zl
