// Attention, a tile of scores at a time. A tile is [keys, queries], so that each query has a lane
// and softmax never reduces across a vector. Results add up in the outputs themselves, so scratch
// does not depend on the head size.
#pragma once

#include "cpu/kernels/draw.h"
#include "cpu/kernels/matmul.h"

enum { TILE_QUERIES = 64, TILE_KEYS = 128 };
_Static_assert((int)TILE_QUERIES <= BLOCK_COLUMNS && (int)TILE_KEYS <= BLOCK_DEPTH,
               "a triangle must fit one block");

typedef struct score_tile {
  ALIGNED float at[TILE_KEYS][TILE_QUERIES];
} score_tile;

typedef struct attention {
  const zl_launch *launch;
  const zl_view *q, *k, *v, *out, *lse;
  const int64_t *positions; // or NULL
  int64_t heads, groups, queries, keys, width;
  packing *scratch;
} attention;

// Where a tile lies.
typedef struct tile_span {
  int64_t batch, head, group;
  int64_t query, queries, key, keys;
  int64_t first_key; // of all the tiles of these queries
} tile_span;

static attention attention_of(const zl_launch *launch, int q, int out) {
  const zl_view *views = launch->views;
  const int64_t *size = views[q].shape.size, *key_size = views[q + 1].shape.size;
  return (attention){.launch = launch,
                     .q = &views[q],
                     .k = &views[q + 1],
                     .v = &views[q + 2],
                     .out = &views[out],
                     .lse = &views[out + 1],
                     .positions = views[greatest(q + 3, out + 2)].data, // the last view
                     .heads = size[1],
                     .groups = key_size[1],
                     .queries = size[2],
                     .keys = key_size[2],
                     .width = size[3]};
}

static matrix head_rows(const zl_view *view, int64_t batch, int64_t head, int64_t row) {
  const int64_t *stride = view->stride;
  return float_matrix(floats_at(view, batch * stride[0] + head * stride[1] + row * stride[2]),
                      stride[2], 1);
}

static matrix query_rows(const zl_view *view, const tile_span *span) {
  return head_rows(view, span->batch, span->head, span->query);
}

static matrix key_rows(const zl_view *view, const tile_span *span) {
  return head_rows(view, span->batch, span->group, span->key);
}

static matrix tile_matrix(score_tile *tile) {
  return float_matrix((float *)tile, TILE_QUERIES, 1);
}

// The number of the tile's first query in [B, H, T].
static int64_t query_number(const attention *job, const tile_span *span) {
  return (span->batch * job->heads + span->head) * job->queries + span->query;
}

// It never decreases from one query to the next.
static int64_t first_key(const attention *job, int64_t batch, int64_t query) {
  int64_t last = query + job->keys - job->queries, earlier = last;
  if (job->launch->settings.window > 0) earlier = least(earlier, job->launch->settings.window - 1);
  if (job->positions) earlier = least(earlier, job->positions[batch * job->queries + query]);
  return last - earlier;
}

// The first tile of a head's queries from `query` on. It has no keys yet.
static tile_span first_span(const attention *job, int64_t batch, int64_t head, int64_t query) {
  int64_t key = first_key(job, batch, query);
  return (tile_span){.batch = batch,
                     .head = head,
                     .group = head / (job->heads / job->groups),
                     .query = query,
                     .queries = least(TILE_QUERIES, job->queries - query),
                     .key = key,
                     .first_key = key};
}

// Moves on to the next keys that any of the tile's queries sees.
static bool next_keys(const attention *job, tile_span *span) {
  int64_t unseen = job->launch->settings.causal ? job->queries - span->query - span->queries : 0;
  span->key += span->keys;
  span->keys = least(TILE_KEYS, job->keys - unseen - span->key);
  return span->keys > 0;
}

// Query j of the tile sees its key i if j >= i + the diagonal.
INLINE int64_t tile_diagonal(const attention *job, const tile_span *span) {
  if (!job->launch->settings.causal) return -TILE_KEYS;
  return span->key - (job->keys - job->queries) - span->query;
}

// tile <- per_key * per_query^T
static void multiply_into_tile(score_tile *tile, const attention *job, const tile_span *span,
                               const zl_view *per_key, const zl_view *per_query) {
  product scores = {.out = tile_matrix(tile),
                    .a = key_rows(per_key, span),
                    .b = transposed(query_rows(per_query, span)),
                    .rows = span->keys,
                    .columns = span->queries,
                    .depth = job->width,
                    .triangle = UPPER_OUT,
                    .diagonal = tile_diagonal(job, span)};
  multiply(scores, job->scratch);
}

// per_query <- tile^T * per_key, summed over the tiles of these queries
static void add_to_queries(const zl_view *per_query, const attention *job, const tile_span *span,
                           score_tile *tile, const zl_view *per_key) {
  product sum = {.out = query_rows(per_query, span),
                 .a = transposed(tile_matrix(tile)),
                 .b = key_rows(per_key, span),
                 .rows = span->queries,
                 .columns = job->width,
                 .depth = span->keys,
                 .accumulate = span->key > span->first_key,
                 .triangle = LOWER_A,
                 .diagonal = -tile_diagonal(job, span)};
  multiply(sum, job->scratch);
}

// per_key += tile * per_query
static void add_to_keys(const zl_view *per_key, const attention *job, const tile_span *span,
                        score_tile *tile, const zl_view *per_query) {
  product sum = {.out = key_rows(per_key, span),
                 .a = tile_matrix(tile),
                 .b = query_rows(per_query, span),
                 .rows = span->keys,
                 .columns = job->width,
                 .depth = span->queries,
                 .accumulate = true,
                 .triangle = UPPER_A,
                 .diagonal = tile_diagonal(job, span)};
  multiply(sum, job->scratch);
}

static void draw_tile(score_tile *factors, const attention *job, const tile_span *span) {
  ALIGNED float drawn[TILE_QUERIES * TILE_KEYS];
  for (int64_t query = 0; query < span->queries; query++) {
    int64_t first =
        job->launch->settings.first + (query_number(job, span) + query) * job->keys + span->key;
    draw_dropout(drawn + query * TILE_KEYS, &job->launch->settings, first, span->keys);
  }
  transpose((float *)factors, TILE_QUERIES, drawn, ZL_FLOAT32, TILE_KEYS, span->queries,
            span->keys);
}

static void scale_rows(matrix rows, int64_t count, int64_t width, const float *factors) {
  for (int64_t row = 0; row < count; row++) {
    for (int64_t i = 0; i < width; i += LANES) {
      float *values = rows.data + row * rows.row_stride + i;
      store_left(values, load_left(values, width - i) * factors[row], width - i);
    }
  }
}

// Which of a tile's keys one vector of its queries sees: none outside `first` to `end`.
typedef struct vector_mask {
  int64_t first, end;
  int64_t blind; // the first blind + key lanes come before a key
  floats hidden; // how many keys come before each lane's first
} vector_mask;

// Whether the kernel needs more than the causal mask. Its loops are compiled with and without.
static bool has_options(const attention *job) {
  return job->positions || job->launch->settings.window > 0 || job->launch->settings.softcap > 0;
}

INLINE vector_mask mask_of(const attention *job, const tile_span *span, int64_t query,
                           bool options) {
  vector_mask mask = {.blind = tile_diagonal(job, span) - query};
  mask.end = greatest(0, least(span->keys, LANES - mask.blind));
  if (!options) return mask;
  float hidden[LANES];
  for (int lane = 0; lane < LANES; lane++) {
    int64_t key = first_key(job, span->batch, span->query + least(query + lane, span->queries - 1));
    hidden[lane] = (float)greatest(0, least(key - span->key, mask.end));
  }
  mask.first = (int64_t)hidden[0];
  mask.hidden = load(hidden);
  return mask;
}

// Puts `padding` in the lanes that do not see the key.
INLINE floats masked(floats values, const vector_mask *mask, int64_t key, float padding,
                     bool options) {
  if (options) values = choose(mask->hidden > (float)key, splat(padding), values);
  if (mask->blind + key <= 0) return values;
  return choose(lane_numbers() < (float)(mask->blind + key), splat(padding), values);
}

INLINE void clear_unseen(score_tile *tile, const tile_span *span, int64_t query,
                         const vector_mask *mask) {
  for (int64_t key = 0; key < mask->first; key++) store(&tile->at[key][query], splat(0));
  for (int64_t key = mask->end; key < span->keys; key++) store(&tile->at[key][query], splat(0));
}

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
  while (next_keys(job, &span)) {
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

// Generation's one query would fill one lane of a tile, so in what follows the keys have the lanes.
// A row is taken a few vectors at a time, whose sums overlap.
enum { SPAN_VECTORS = 4, SPAN_WIDTH = SPAN_VECTORS * LANES };

INLINE floats load_within(const float *row, int64_t vector, int64_t left) {
  return vector * LANES < left ? load_left(row + vector * LANES, left - vector * LANES) : splat(0);
}

// sums[key] += the lanes of query . key, over the `left` elements from `first` on
INLINE void add_products(floats *sums, const attention *job, const tile_span *span, int64_t first,
                         int64_t left) {
  const matrix keys = matrix_from(key_rows(job->k, span), 0, first);
  const matrix values = matrix_from(key_rows(job->v, span), 0, first);
  floats query[SPAN_VECTORS];
  for (int64_t v = 0; v < SPAN_VECTORS; v++)
    query[v] = load_within(query_rows(job->q, span).data + first, v, left);
  for (int64_t key = 0; key < span->keys; key++) {
    const float *row = keys.data + key * keys.row_stride;
    floats sum = first > 0 ? sums[key] : splat(0);
#pragma GCC unroll 4
    for (int64_t v = 0; v < SPAN_VECTORS; v++) {
      __builtin_prefetch(values.data + key * values.row_stride + v * LANES, 0, 2);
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
    sums[v] = span->key > span->first_key ? load_within(out, v, left) * correction : splat(0);
  for (int64_t key = 0; key < span->keys; key++) {
#pragma GCC unroll 4
    for (int64_t v = 0; v < SPAN_VECTORS; v++)
      sums[v] = multiply_add(splat(terms[key]),
                             load_within(values.data + key * values.row_stride, v, left), sums[v]);
  }
  for (int64_t v = 0; v < SPAN_VECTORS && v * LANES < left; v++)
    store_left(out + v * LANES, sums[v], left - v * LANES);
}

static void attend_alone(const attention *job, tile_span span) {
  ALIGNED float scores[TILE_KEYS];
  const matrix out = query_rows(job->out, &span);
  float maximum = -INFINITY, sum = 0;
  while (next_keys(job, &span)) {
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

static void attend_tiles(const void *data, int64_t first, int64_t end) {
  packing scratch;
  attention own = *(const attention *)data;
  own.scratch = &scratch;
  const attention *job = &own;
  int64_t tiles = divide_up(job->queries, TILE_QUERIES);
  for (int64_t item = first; item < end; item++) {
    int64_t head = item / tiles;
    const bool is_alone = job->queries == 1 && job->launch->settings.dropout == 0;
    (is_alone ? attend_alone : attend)(
        job, first_span(job, head / job->heads, head % job->heads, item % tiles * TILE_QUERIES));
  }
}

static void run_attention(const zl_launch *launch, zl_team *team) {
  attention job = attention_of(launch, 2, 0);
  int64_t tiles = job.q->shape.size[0] * job.heads * divide_up(job.queries, TILE_QUERIES);
  spread(attend_tiles, &job, tiles,
         2 * product_cost(job.keys, least(job.queries, TILE_QUERIES), job.width), team);
}

// The first views of ATTENTION_BACKWARD.
enum { ATTENTION_DQ, ATTENTION_DK, ATTENTION_DV, ATTENTION_DOUT };

// For one vector of queries, turns the products into probabilities after dropout, and `gradients`
// from those of the probabilities into those of the products. `expected` is dout . out.
INLINE void soften_backward(score_tile *tile, score_tile *gradients, const attention *job,
                            const tile_span *span, int64_t query, floats expected,
                            const score_tile *factors, bool options) {
  int64_t left = span->queries - query;
  const vector_mask mask = mask_of(job, span, query, options);
  float scale = (float)job->launch->settings.scale, cap = (float)job->launch->settings.softcap;
  floats lse = load_left((float *)job->lse->data + query_number(job, span) + query, left);
  for (int64_t key = mask.first; key < mask.end; key++) {
    floats score = load_left(&tile->at[key][query], left) * scale, slope = splat(scale);
    if (options && cap > 0) {
      floats ratio = sleef_tanh(score / cap);
      score = cap * ratio;
      slope *= multiply_add(-ratio, ratio, splat(1));
    }
    floats probability = masked(exponential(score - lse), &mask, key, 0, options);
    floats factor = factors ? load_left(&factors->at[key][query], left) : splat(1);
    floats gradient = multiply_add(load_left(&gradients->at[key][query], left), factor, -expected);
    store(&tile->at[key][query], probability * factor);
    store(&gradients->at[key][query], probability * slope * gradient);
  }
  clear_unseen(tile, span, query, &mask);
  clear_unseen(gradients, span, query, &mask);
}

static void attend_backward(const attention *job, tile_span span) {
  const zl_view *views = job->launch->views;
  score_tile tile, gradients, factors;
  ALIGNED float expected[TILE_QUERIES] = {0};
  matrix out = query_rows(job->out, &span), dout = query_rows(&views[ATTENTION_DOUT], &span);
  for (int64_t query = 0; query < span.queries; query++) {
    floats sum = {0};
    for (int64_t i = 0; i < job->width; i += LANES) {
      sum = multiply_add(load_left(out.data + query * out.row_stride + i, job->width - i),
                         load_left(dout.data + query * dout.row_stride + i, job->width - i), sum);
    }
    expected[query] = sum_lanes(sum);
  }
  bool drops = job->launch->settings.dropout > 0;
  while (next_keys(job, &span)) {
    multiply_into_tile(&tile, job, &span, job->k, job->q);
    multiply_into_tile(&gradients, job, &span, job->v, &views[ATTENTION_DOUT]);
    if (drops) draw_tile(&factors, job, &span);
    for (int64_t query = 0; query < span.queries; query += LANES) {
      const score_tile *kept = drops ? &factors : NULL;
      if (has_options(job)) {
        soften_backward(&tile, &gradients, job, &span, query, load(expected + query), kept, true);
      } else {
        soften_backward(&tile, &gradients, job, &span, query, load(expected + query), kept, false);
      }
    }
    add_to_keys(&views[ATTENTION_DV], job, &span, &tile, &views[ATTENTION_DOUT]);
    add_to_keys(&views[ATTENTION_DK], job, &span, &gradients, job->q);
    add_to_queries(&views[ATTENTION_DQ], job, &span, &gradients, job->k);
  }
}

// A packed sequence is cut between documents into runs that share no key, of about this length.
enum { RUN_QUERIES = 256 };

static int64_t run_count(const attention *job) {
  return job->positions && job->queries == job->keys ? divide_up(job->queries, RUN_QUERIES) : 1;
}

// The first document that starts in the run's own stretch, or after it.
static int64_t run_start(const attention *job, int64_t batch, int64_t run) {
  if (run == run_count(job)) return job->queries;
  int64_t query = run * RUN_QUERIES;
  while (run > 0 && query < job->queries && job->positions[batch * job->queries + query] > 0)
    query++;
  return query;
}

// One thread does all that adds to a run of a group's dk and dv, in order.
static void attend_backward_groups(const void *data, int64_t first, int64_t end) {
  packing scratch;
  attention own = *(const attention *)data;
  own.scratch = &scratch;
  const attention *job = &own;
  const int64_t shared = job->heads / job->groups, runs = run_count(job);
  for (int64_t item = first; item < end; item++) {
    const int64_t batch = item / runs / job->groups, group = item / runs % job->groups;
    const int64_t start = run_start(job, batch, item % runs);
    const int64_t stop = run_start(job, batch, item % runs + 1);
    for (int view = ATTENTION_DK; view <= ATTENTION_DV; view++) {
      matrix rows = head_rows(&job->launch->views[view], batch, group, 0);
      for (int64_t key = start; key < stop + job->keys - job->queries; key++) {
        memset(rows.data + key * rows.row_stride, 0, (size_t)job->width * sizeof(float));
      }
    }
    for (int64_t head = group * shared; head < (group + 1) * shared; head++) {
      for (int64_t query = start; query < stop; query += TILE_QUERIES) {
        tile_span span = first_span(job, batch, head, query);
        span.queries = least(span.queries, stop - query);
        attend_backward(job, span);
      }
    }
  }
}

static void run_attention_backward(const zl_launch *launch, zl_team *team) {
  attention job = attention_of(launch, 4, 7);
  const int64_t runs = run_count(&job);
  spread(attend_backward_groups, &job, job.q->shape.size[0] * job.groups * runs,
         5 * job.heads / job.groups * product_cost(job.keys, job.queries / runs, job.width), team);
}
