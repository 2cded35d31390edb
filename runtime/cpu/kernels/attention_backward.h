// Attention's backward pass, which makes the scores again.
#pragma once

#include "cpu/kernels/attention_tiles.h"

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

// Which gradients a pass over some tiles makes.
typedef enum gradient_parts { OF_QUERIES = 1, OF_KEYS = 2, OF_BOTH = 3 } gradient_parts;

static void attend_backward(const attention *job, tile_span span, gradient_parts parts) {
  const zl_view *views = job->launch->views;
  score_tile tile, gradients, factors;
  ALIGNED float expected[TILE_QUERIES] = {0};
  matrix out = query_rows(job->out, &span), dout = query_rows(&views[ATTENTION_DOUT], &span);
  for (int64_t query = 0; query < span.queries; query++) {
    floats sum = {0};
    for (int64_t i = 0; i < job->width; i += LANES) {
      sum = multiply_add(read_reals(row_of(out, query), i, job->width - i),
                         read_reals(row_of(dout, query), i, job->width - i), sum);
    }
    expected[query] = sum_lanes(sum);
  }
  bool drops = job->launch->settings.dropout > 0;
  while (next_keys(&span)) {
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
    if (parts & OF_KEYS) {
      add_to_keys(&views[ATTENTION_DV], job, &span, &tile, &views[ATTENTION_DOUT]);
      add_to_keys(&views[ATTENTION_DK], job, &span, &gradients, job->q);
    }
    if (parts & OF_QUERIES) add_to_queries(&views[ATTENTION_DQ], job, &span, &gradients, job->k);
  }
}

// A packed sequence is cut between documents into runs that share no key, of about this length.
enum { RUN_QUERIES = 256 };

static int64_t run_count(const attention *job) {
  return job->positions && job->queries == job->keys ? divide_up(job->queries, RUN_QUERIES) : 1;
}

// The first document that starts in the run's own stretch, or after it.
static int64_t run_start(const attention *job, int64_t batch, int64_t run) {
  if (run >= run_count(job)) return job->queries;
  int64_t query = run * RUN_QUERIES;
  while (run > 0 && query < job->queries && job->positions[batch * job->queries + query] > 0)
    query++;
  return query;
}

// What one thread makes of a group's gradients: those of some keys, and of the tiles of queries
// that start within a range. All that adds to a key does so in order.
typedef struct backward_share {
  gradient_parts parts;
  int64_t batch, group;
  zl_range heads;
  int64_t run; // from which on it looks for those tiles
  int64_t query, end_query, key, end_key;
} backward_share;

static void make_share(const attention *job, backward_share share) {
  for (int view = ATTENTION_DK; view <= ATTENTION_DV && share.parts & OF_KEYS; view++) {
    const matrix rows = head_rows(&job->launch->views[view], share.batch, share.group, 0);
    for (int64_t key = share.key; key < share.end_key; key++)
      memset(row_of(rows, key).bytes, 0, (size_t)job->width * sizeof(float));
  }
  for (int64_t head = share.heads.first; head < share.heads.first + share.heads.count; head++) {
    int64_t query = run_start(job, share.batch, share.run), end_of_run = query;
    while (query < share.end_query) {
      if (query == end_of_run) end_of_run = run_start(job, share.batch, query / RUN_QUERIES + 1);
      tile_span span = first_span(job, share.batch, head, query, end_of_run);
      span.key = greatest(span.key, share.key);
      span.end_key = least(span.end_key, share.end_key);
      if (query >= share.query && span.key < span.end_key) attend_backward(job, span, share.parts);
      query += span.queries;
    }
  }
}

// A group is one share for each run. With too few of those for the threads, it is cut finer: each
// tile of queries and each tile of keys is a share, and both make the scores. The bits are the
// same.
typedef struct backward_job {
  attention attention;
  bool is_fine;
  int64_t shares; // of each group
} backward_job;

static backward_share share_of(const backward_job *all, int64_t item) {
  const attention *job = &all->attention;
  const int64_t heads = job->heads / job->groups, number = item % all->shares;
  const int64_t batch = item / all->shares / job->groups, group = item / all->shares % job->groups;
  backward_share share = {OF_BOTH,
                          batch,
                          group,
                          {group * heads, heads},
                          .end_query = job->queries,
                          .end_key = job->keys};
  const int64_t query_tiles = divide_up(job->queries, TILE_QUERIES);
  if (!all->is_fine) {
    share.run = number;
    share.key = run_start(job, batch, number);
    share.end_query = run_start(job, batch, number + 1);
    share.end_key = share.end_query + job->keys - job->queries;
  } else if (number < heads * query_tiles) {
    share.parts = OF_QUERIES;
    share.heads = (zl_range){group * heads + number / query_tiles, 1};
    share.query = number % query_tiles * TILE_QUERIES;
    share.end_query = least(share.query + TILE_QUERIES, job->queries);
  } else {
    share.parts = OF_KEYS;
    share.key = (number - heads * query_tiles) * TILE_KEYS;
    share.end_key = least(share.key + TILE_KEYS, job->keys);
  }
  return share;
}

static void make_shares(const void *data, int64_t first, int64_t end) {
  packing scratch;
  backward_job own = *(const backward_job *)data;
  own.attention.scratch = &scratch;
  begin_products();
  for (int64_t item = first; item < end; item++) make_share(&own.attention, share_of(&own, item));
  end_products();
}

static void run_attention_backward(const zl_launch *launch, zl_team *team) {
  const double cost_of_cutting = 1.6;
  const attention job = attention_of(launch, 4, 7);
  const int64_t heads = job.heads / job.groups, groups = job.q->shape.size[0] * job.groups;
  const int64_t runs = run_count(&job);
  const int64_t group_cost = 5 * heads * product_cost(job.keys, job.queries, job.width);
  const int64_t threads = useful_threads(team, (double)groups * (double)group_cost);
  const int64_t longest = divide_up(groups * runs, threads);
  backward_job all = {job, (double)(longest * threads) > cost_of_cutting * (double)(groups * runs),
                      runs};
  if (all.is_fine)
    all.shares = heads * divide_up(job.queries, TILE_QUERIES) + divide_up(job.keys, TILE_KEYS);
  spread(make_shares, &all, groups * all.shares, group_cost / all.shares, team);
}
