// Attention works on a tile of scores at a time. A tile is [keys, queries], so that each query has
// a lane and softmax never reduces across a vector. Results add up in the float32 outputs, so
// scratch does not depend on the head size.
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
  int64_t first_key, end_key; // of all the tiles of these queries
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
  const reals first = reals_at(view, batch * stride[0] + head * stride[1] + row * stride[2]);
  return (matrix){.bytes = first.bytes, stride[2], 1, view->dtype};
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

// The first tile of a head's queries from `query` up to `end`. It has no keys yet.
static tile_span first_span(const attention *job, int64_t batch, int64_t head, int64_t query,
                            int64_t end) {
  const int64_t key = first_key(job, batch, query), queries = least(TILE_QUERIES, end - query);
  const int64_t unseen = job->launch->settings.causal ? job->queries - query - queries : 0;
  return (tile_span){.batch = batch,
                     .head = head,
                     .group = head / (job->heads / job->groups),
                     .query = query,
                     .queries = queries,
                     .key = key,
                     .first_key = key,
                     .end_key = job->keys - unseen};
}

// Moves on to the next keys that any of the tile's queries sees.
static bool next_keys(tile_span *span) {
  span->key += span->keys;
  span->keys = least(TILE_KEYS, span->end_key - span->key);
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
