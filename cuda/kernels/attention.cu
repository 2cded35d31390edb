// The general path's forward pass, which keeps a running softmax for each row as the keys go by.
#include "attention.h"

#include "attention_paths.h"
#include "exponentials.h"

namespace zl {
namespace {

// One pack of a dense [units, rows, padded width].
struct pack_place {
  int64_t unit, row, column;
};

DEVICE pack_place place_pack(int64_t item, range units, range rows, int64_t packs) {
  int64_t line = item / packs;
  return {units.first + line / rows.count, rows.first + line % rows.count, item % packs * PACK};
}

__global__ void __launch_bounds__(BLOCK)
    pack_rows(array copy, head_rows view, range units, range rows, int64_t packs) {
  for (int64_t item = thread_number(); item < units.count * rows.count * packs;
       item += thread_count()) {
    auto [unit, row, column] = place_pack(item, units, rows, packs);
    floats values = {};
    if (row < view.rows && column < view.width) {
      values = load(view.values, view.start(unit, row) + column, view.width - column);
    }
    store(copy, item * PACK, values, PACK);
  }
}

__global__ void __launch_bounds__(BLOCK)
    unpack_rows(head_rows view, const float *sums, range units, range rows, int64_t packs) {
  for (int64_t item = thread_number(); item < units.count * rows.count * packs;
       item += thread_count()) {
    auto [unit, row, column] = place_pack(item, units, rows, packs);
    if (row >= view.rows || column >= view.width) continue;
    floats values = sums ? load_pack<PACK>(sums + item * PACK, PACK) : splat(0);
    store(view.values, view.start(unit, row) + column, values, view.width - column);
  }
}

struct forward_scratch {
  array q, k, v, weights;        // in the views' dtype
  array products, sums, running; // in float32; `running` has the exponentials of each row

  forward_scratch(const attention &job, tile_size size, carver &space) {
    int64_t rows = size.units * size.rows, keys = size.units * size.keys;
    q = space.take(rows * job.padded_width, job.dtype);
    k = space.take(keys * job.padded_width, job.dtype);
    v = space.take(keys * job.padded_width, job.dtype);
    weights = space.take(rows * size.keys, job.dtype);
    products = space.take(rows * size.keys, ZL_FLOAT32);
    sums = space.take(rows * job.padded_width, ZL_FLOAT32);
    running = space.take(rows * 2, ZL_FLOAT32);
  }
};

// A warp takes a row. It turns the products into exponentials, times dropout's factors, and brings
// the row's earlier sums of values to the new maximum, unless this tile `starts` them.
__global__ void __launch_bounds__(BLOCK)
    soften(attention job, tile span, forward_scratch scratch, bool starts) {
  int64_t first = PACK * lane_number(), keys = span.keys.count;
  for (int64_t line = warp_number(); line < span.all_rows(); line += warp_count()) {
    int64_t unit = span.units.first + line / span.rows.count;
    int64_t row = span.rows.first + line % span.rows.count;
    int64_t seen = least(job.seen(row, span.keys.first), keys);
    int64_t hidden = job.hidden(unit, row, span.keys.first);
    auto scores_at = [&](int64_t at) {
      floats products = load_pack<PACK>((float *)scratch.products.data + line * keys + at, PACK);
      return each([&](int i) {
        return i >= hidden - at && i < seen - at ? job.score(products.at[i]) : -INFINITY;
      });
    };
    exponentials *running = (exponentials *)scratch.running.data + line, terms = {-INFINITY, 0};
    if (!starts) terms = *running;
    float maximum = -INFINITY, sum = 0;
    for (int64_t at = first; at < seen; at += PACK * WARP) {
      maximum = fmaxf(maximum, fold(scores_at(at), PACK, larger()));
    }
    float correction = terms.raise(warp_reduce(maximum, larger())), shift = terms.shift();
    for (int64_t at = first; at < keys; at += PACK * WARP) {
      floats weights = {};
      if (at < seen) {
        floats scores = scores_at(at);
        weights = each([&](int i) { return expf(scores.at[i] - shift); });
        sum += fold(weights, PACK, plus());
      }
      if (at < seen && job.mask.rate > 0) {
        int64_t element =
            job.first_element + job.query_number(unit, row) * job.keys + span.keys.first + at;
        floats factors = dropout_factors(job.mask, element);
        weights = each([&](int i) { return weights.at[i] * factors.at[i]; });
      }
      store(scratch.weights, line * keys + at, weights, PACK);
    }
    terms.sum += warp_reduce(sum, plus());
    __syncwarp(); // every lane has read *running
    if (lane_number() == 0) *running = terms;
    if (starts || correction == 1) continue;
    float *sums = (float *)scratch.sums.data + line * job.padded_width;
    for (int64_t i = lane_number(); i < job.padded_width; i += WARP) sums[i] *= correction;
  }
}

__global__ void __launch_bounds__(BLOCK)
    finish_rows(head_rows out, float *lse, attention job, tile span, forward_scratch scratch) {
  int64_t packs = job.padded_width / PACK;
  for (int64_t item = thread_number(); item < span.all_rows() * packs; item += thread_count()) {
    auto [unit, row, column] = place_pack(item, span.units, span.rows, packs);
    exponentials terms = ((const exponentials *)scratch.running.data)[item / packs];
    if (column == 0) lse[job.query_number(unit, row)] = terms.maximum + logf(terms.sum);
    if (column >= job.width) continue;
    floats sums = load_pack<PACK>((const float *)scratch.sums.data + item * PACK, PACK);
    float scale = 1 / terms.sum;
    store(out.values, out.start(unit, row) + column,
          each([&](int i) { return sums.at[i] * scale; }), job.width - column);
  }
}

enum { OUT, LSE, Q, K, V, POSITIONS };

// The span has no keys yet.
zl_status attend(const zl_cuda_context &context, const zl_view *views, const attention &job,
                 const forward_scratch &scratch, tile span, int64_t key_step) {
  int64_t rows = span.rows.count, width = job.padded_width;
  int64_t start = job.window_start(span.rows.first) / PACK * PACK;
  int64_t end = zl_round_up(job.seen(span.rows.first + rows - 1, 0), PACK);
  copy_in(context, job, scratch.q, rows_of(job, views[Q]), span.units, span.rows);
  for (int64_t key = start; key < end; key += key_step) {
    span.keys = range_from(key, key_step, end);
    int64_t keys = span.keys.count;
    copy_in(context, job, scratch.k, rows_of(job, views[K]), span.units, span.keys);
    copy_in(context, job, scratch.v, rows_of(job, views[V]), span.units, span.keys);
    ZL_TRY(multiply_into_tile(context, job, span, scratch.products, scratch.q, scratch.k));
    launch_warps(context, soften, span.all_rows(), job, span, scratch, key == start);
    ZL_TRY(multiply(context, batch_of(scratch.sums, rows, width),
                    batch_of(scratch.weights, rows, keys), batch_of(scratch.v, keys, width),
                    {span.units.count, rows, width, keys}, key > start));
  }
  launch_threads(context, finish_rows, span.all_rows() * width / PACK, rows_of(job, views[OUT]),
                 (float *)views[LSE].data, job, span, scratch);
  return ZL_OK;
}

} // namespace

attention attention_of(const zl_launch &work, const zl_view &q, const zl_view &k,
                       const zl_view &positions) {
  attention job = {};
  job.dtype = q.dtype;
  job.groups = k.shape.size[1];
  job.units = k.shape.size[0] * job.groups;
  job.sharing = q.shape.size[1] / job.groups;
  job.queries = q.shape.size[2];
  job.rows = job.queries * job.sharing;
  job.keys = k.shape.size[2];
  job.width = q.shape.size[3];
  job.padded_width = zl_round_up(zl_max(job.width, 1), PACK);
  job.reach = work.settings.causal ? job.keys - job.queries : job.keys;
  job.window = work.settings.window;
  job.positions = (const int64_t *)positions.data;
  job.scale = (float)work.settings.scale;
  job.softcap = (float)work.settings.softcap;
  job.mask = mask_of(work.settings);
  job.first_element = work.settings.first;
  return job;
}

head_rows rows_of(const attention &job, const zl_view &view) {
  const int64_t *size = view.shape.size, *stride = view.stride;
  int64_t sharing = size[1] / job.groups;
  return {array_of(view), job.groups, sharing,   sharing * size[2],
          size[3],        stride[0],  stride[1], stride[2]};
}

void copy_in(const zl_cuda_context &context, const attention &job, array copy,
             const head_rows &view, range units, range rows) {
  int64_t packs = job.padded_width / PACK;
  launch_threads(context, pack_rows, units.count * rows.count * packs, copy, view, units, rows,
                 packs);
}

void copy_out(const zl_cuda_context &context, const attention &job, const head_rows &view,
              const float *sums, range units, range rows) {
  int64_t packs = job.padded_width / PACK;
  launch_threads(context, unpack_rows, units.count * rows.count * packs, view, sums, units, rows,
                 packs);
}

zl_status multiply_into_tile(const zl_cuda_context &context, const attention &job, const tile &span,
                             array products, array per_row, array per_key) {
  int64_t rows = span.rows.count, keys = span.keys.count, width = job.padded_width;
  return multiply(context, batch_of(products, rows, keys), batch_of(per_row, rows, width),
                  transpose(batch_of(per_key, keys, width)), {span.units.count, rows, keys, width},
                  false);
}

zl_status run_attention(const zl_cuda_context &context, const zl_launch &work) {
  if (zl_attention_is_fused(&work)) {
    fused::run_forward(context, work);
    return ZL_OK;
  }
  attention job = attention_of(work, work.views[Q], work.views[K], work.views[POSITIONS]);
  tile_size size = {};
  ZL_TRY(plan_tiles<forward_scratch>(job, &size));
  carver space = {(char *)context.workspace, 0};
  forward_scratch scratch(job, size, space);
  for (int64_t unit = 0; unit < job.units; unit += size.units) {
    for (int64_t row = 0; row < job.rows; row += size.rows) {
      tile span = {
          range_from(unit, size.units, job.units), range_from(row, size.rows, job.rows), {}};
      ZL_TRY(attend(context, work.views, job, scratch, span, size.keys));
    }
  }
  return ZL_OK;
}

} // namespace zl
