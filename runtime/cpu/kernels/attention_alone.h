// Attention for generation's one query. That would fill one lane of a tile, so here the keys have
// the lanes.
#pragma once

#include "cpu/kernels/attention_tiles.h"

// A row is taken a few vectors at a time, whose sums overlap.
enum { SPAN_VECTORS = 4, SPAN_WIDTH = SPAN_VECTORS * LANES };

INLINE floats load_within(reals row, int64_t vector, int64_t left) {
  return vector * LANES < left ? read_reals(row, vector * LANES, left - vector * LANES) : splat(0);
}

// sums[key] += the lanes of query . key, over the `left` elements from `first` on
INLINE void add_products(floats *sums, const attention *job, const tile_span *span, int64_t first,
                         int64_t left) {
  const matrix keys = matrix_from(key_rows(job->k, span), 0, first);
  const matrix values = matrix_from(key_rows(job->v, span), 0, first);
  floats query[SPAN_VECTORS];
  for (int64_t v = 0; v < SPAN_VECTORS; v++)
    query[v] = load_within(reals_from(row_of(query_rows(job->q, span), 0), first), v, left);
  for (int64_t key = 0; key < span->keys; key++) {
    const reals row = row_of(keys, key);
    floats sum = first > 0 ? sums[key] : splat(0);
#pragma GCC unroll 4
    for (int64_t v = 0; v < SPAN_VECTORS; v++) {
      __builtin_prefetch(reals_from(row_of(values, key), v * LANES).bytes, 0, 2);
      sum = multiply_add(query[v], load_within(row, v, left), sum);
    }
    sums[key] = sum;
  }
}

static void score_keys(float *scores, const attention *job, const tile_span *span) {
  const float scale = (float)job->launch->settings.scale,
              cap = (float)job->launch->settings.softcap;
  floats sums[TILE_KEYS];
  int64_t i = 0;
  for (; i + SPAN_WIDTH <= job->width; i += SPAN_WIDTH)
    add_products(sums, job, span, i, SPAN_WIDTH);
  if (i < job->width) add_products(sums, job, span, i, job->width - i);
  for (int64_t key = span->keys; key % LANES != 0; key++) sums[key] = splat(0);
  for (int64_t key = 0; key < span->keys; key += LANES) {
    floats square[LANES], score = {0};
    load_columns(square, sums + key, ZL_FLOAT32, LANES);
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++) score += square[lane];
    score *= scale;
    if (cap > 0) score = cap * sleef_tanh(score / cap);
    store(scores + key, pad_left(score, span->keys - key, -INFINITY));
  }
}

// out <- out * correction + terms * values, over the `left` elements from `first` on
INLINE void add_values(const attention *job, const tile_span *span, const float *terms,
                       float correction, int64_t first, int64_t left) {
  const matrix values = matrix_from(key_rows(job->v, span), 0, first);
  float *out = query_rows(job->out, span).data + first;
  floats sums[SPAN_VECTORS];
  for (int64_t v = 0; v < SPAN_VECTORS; v++)
    sums[v] = span->key > span->first_key ? load_within(float_reals(out), v, left) * correction
                                          : splat(0);
  for (int64_t key = 0; key < span->keys; key++) {
#pragma GCC unroll 4
    for (int64_t v = 0; v < SPAN_VECTORS; v++)
      sums[v] = multiply_add(splat(terms[key]), load_within(row_of(values, key), v, left), sums[v]);
  }
  for (int64_t v = 0; v < SPAN_VECTORS && v * LANES < left; v++)
    store_left(out + v * LANES, sums[v], left - v * LANES);
}

static void attend_alone(const attention *job, tile_span span) {
  ALIGNED float scores[TILE_KEYS];
  const matrix out = query_rows(job->out, &span);
  float maximum = -INFINITY, sum = 0;
  while (next_keys(&span)) {
    score_keys(scores, job, &span);
    floats largest = splat(maximum), terms = {0};
    for (int64_t key = 0; key < span.keys; key += LANES)
      largest = larger(load(scores + key), largest);
    const float earlier = maximum;
    maximum = largest_lane(largest);
    const float shift = maximum == -INFINITY ? 0 : maximum;
    for (int64_t key = 0; key < span.keys; key += LANES) {
      store(scores + key, exponential(load(scores + key) - shift));
      terms += load(scores + key);
    }
    const float correction = exponential(splat(earlier - shift))[0];
    sum = sum * correction + sum_lanes(terms);
    int64_t i = 0;
    for (; i + SPAN_WIDTH <= job->width; i += SPAN_WIDTH)
      add_values(job, &span, scores, correction, i, SPAN_WIDTH);
    if (i < job->width) add_values(job, &span, scores, correction, i, job->width - i);
  }
  ((float *)job->lse->data)[query_number(job, &span)] = maximum + sleef_log(splat(sum))[0];
  scale_rows(out, 1, job->width, &(float){1 / sum});
}
