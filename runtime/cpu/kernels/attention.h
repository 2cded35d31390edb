// Attention's forward pass.
#pragma once

#include "cpu/kernels/attention_alone.h"

// Each query's softmax over the keys so far, and what its last tile changed the earlier terms by.
typedef struct running_softmax {
  ALIGNED float maximum[TILE_QUERIES], sum[TILE_QUERIES], correction[TILE_QUERIES];
} running_softmax;

// Turns the products of one vector of queries into exponentials, times dropout's `factors` if any.
INLINE void soften_queries(score_tile *tile, running_softmax *softmax, const attention *job,
                           const tile_span *span, int64_t query, const score_tile *factors,
                           bool options) {
  int64_t left = span->queries - query;
  const vector_mask mask = mask_of(job, span, query, options);
  float scale = (float)job->launch->settings.scale, cap = (float)job->launch->settings.softcap;
  floats earlier = load(softmax->maximum + query), maximum = earlier, sum = {0};
  for (int64_t key = mask.first; key < mask.end; key++) {
    floats score = load_left(&tile->at[key][query], left) * scale;
    if (options && cap > 0) score = cap * sleef_tanh(score / cap);
    score = masked(score, &mask, key, -INFINITY, options);
    store(&tile->at[key][query], score);
    maximum = larger(score, maximum);
  }
  floats shift = choose(maximum == -INFINITY, splat(0), maximum);
  for (int64_t key = mask.first; key < mask.end; key++) {
    floats term = exponential(load(&tile->at[key][query]) - shift);
    sum += term;
    store(&tile->at[key][query], factors ? term * load_left(&factors->at[key][query], left) : term);
  }
  clear_unseen(tile, span, query, &mask);
  floats correction = exponential(earlier - shift);
  store(softmax->maximum + query, maximum);
  store(softmax->correction + query, correction);
  store(softmax->sum + query, multiply_add(load(softmax->sum + query), correction, sum));
}

static void attend(const attention *job, tile_span span) {
  score_tile tile, factors;
  running_softmax softmax = {0};
  for (int query = 0; query < TILE_QUERIES; query++) softmax.maximum[query] = -INFINITY;
  bool drops = job->launch->settings.dropout > 0;
  matrix out = query_rows(job->out, &span);
  while (next_keys(&span)) {
    multiply_into_tile(&tile, job, &span, job->k, job->q);
    if (drops) draw_tile(&factors, job, &span);
    for (int64_t query = 0; query < span.queries; query += LANES) {
      if (has_options(job)) {
        soften_queries(&tile, &softmax, job, &span, query, drops ? &factors : NULL, true);
      } else {
        soften_queries(&tile, &softmax, job, &span, query, drops ? &factors : NULL, false);
      }
    }
    if (span.key > span.first_key) scale_rows(out, span.queries, job->width, softmax.correction);
    add_to_queries(job->out, job, &span, &tile, job->v);
  }
  float *lse = (float *)job->lse->data + query_number(job, &span);
  for (int64_t query = 0; query < span.queries; query += LANES) {
    floats sum = load(softmax.sum + query);
    store_left(lse + query, load(softmax.maximum + query) + sleef_log(sum), span.queries - query);
    store(softmax.correction + query, 1 / sum);
  }
  scale_rows(out, span.queries, job->width, softmax.correction);
}

static void attend_tiles(const void *data, int64_t first, int64_t end) {
  packing scratch;
  attention own = *(const attention *)data;
  own.scratch = &scratch;
  const attention *job = &own;
  int64_t tiles = divide_up(job->queries, TILE_QUERIES);
  begin_products();
  for (int64_t item = first; item < end; item++) {
    int64_t head = item / tiles;
    const bool is_alone = job->queries == 1 && job->launch->settings.dropout == 0;
    (is_alone ? attend_alone : attend)(job, first_span(job, head / job->heads, head % job->heads,
                                                       item % tiles * TILE_QUERIES, job->queries));
  }
  end_products();
}

static void run_attention(const zl_launch *launch, zl_team *team) {
  attention job = attention_of(launch, 2, 0);
  int64_t tiles = job.q->shape.size[0] * job.heads * divide_up(job.queries, TILE_QUERIES);
  spread(attend_tiles, &job, tiles,
         2 * product_cost(job.keys, least(job.queries, TILE_QUERIES), job.width), team);
}
