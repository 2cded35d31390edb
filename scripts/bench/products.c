// Runs the matrix products of a training step and nothing else, through zlua's own kernels. It
// prints a line of JSON for each step. docs/performance.md says what is counted.
//
// bench_products THREADS STEPS BATCH SEQ LAYERS HEADS GROUPS HEAD_WIDTH [INPUTS OUTPUTS COUNT]...
#include "cpu/kernels/attention_backward.h"
#include "support.h"

enum { FIXED_ARGUMENTS = 9, MOST_SHAPES = 32 };

// `count` weights of one shape. Each has its own memory and gradient, and they share activations.
typedef struct linears {
  int64_t rows, inputs, outputs, count;
  float *x, *y, *dx, *dy, *weights, *gradients;
} linears;

static linears linears_of(int64_t rows, char **arguments) {
  linears all = {.rows = rows,
                 .inputs = count_from(arguments[0]),
                 .outputs = count_from(arguments[1]),
                 .count = count_from(arguments[2])};
  all.x = noise(rows * all.inputs);
  all.dx = noise(rows * all.inputs);
  all.y = noise(rows * all.outputs);
  all.dy = noise(rows * all.outputs);
  all.weights = noise(all.count * all.outputs * all.inputs);
  all.gradients = noise(all.count * all.outputs * all.inputs);
  return all;
}

static zl_view rows_view(float *data, int64_t rows, int64_t columns) {
  return (zl_view){data, ZL_FLOAT32, ZL_SHAPE(1, rows, columns), .stride = {0, columns, 1}};
}

static zl_view columns_view(float *data, int64_t rows, int64_t columns) {
  return (zl_view){data, ZL_FLOAT32, ZL_SHAPE(1, columns, rows), .stride = {0, 1, columns}};
}

static void multiply_views(zl_team *team, zl_view out, zl_view a, zl_view b) {
  zl_launch launch = {.kernel = ZL_KERNEL_MATMUL};
  launch.views[0] = out;
  launch.views[1] = a;
  launch.views[2] = b;
  run_matmul(&launch, team);
}

// y = x W^T
static void linears_forward(const linears *all, zl_team *team) {
  const int64_t rows = all->rows, in = all->inputs, out = all->outputs;
  for (int64_t i = 0; i < all->count; i++) {
    multiply_views(team, rows_view(all->y, rows, out), rows_view(all->x, rows, in),
                   columns_view(all->weights + i * out * in, out, in));
  }
}

// dx = dy W, and dW = dy^T x
static void linears_backward(const linears *all, zl_team *team) {
  const int64_t rows = all->rows, in = all->inputs, out = all->outputs;
  for (int64_t i = all->count - 1; i >= 0; i--) {
    multiply_views(team, rows_view(all->dx, rows, in), rows_view(all->dy, rows, out),
                   rows_view(all->weights + i * out * in, out, in));
    multiply_views(team, rows_view(all->gradients + i * out * in, out, in),
                   columns_view(all->dy, rows, out), rows_view(all->x, rows, in));
  }
}

// [B, H, T, W], stored as [B, T, H, W] as a model's projections leave it.
static zl_view heads_view(int64_t batch, int64_t heads, int64_t seq, int64_t width) {
  return (zl_view){noise(batch * seq * heads * width), ZL_FLOAT32,
                   ZL_SHAPE(batch, heads, seq, width),
                   .stride = {seq * heads * width, width, heads * width, 1}};
}

// The loops of attend_tiles and attend_backward_groups, less everything but their products.
static void attention_forward(const void *data, int64_t first, int64_t end) {
  packing scratch;
  score_tile tile = {0};
  attention job = *(const attention *)data;
  job.scratch = &scratch;
  const int64_t tiles = divide_up(job.queries, TILE_QUERIES);
  for (int64_t item = first; item < end; item++) {
    const int64_t head = item / tiles;
    tile_span span = first_span(&job, head / job.heads, head % job.heads,
                                item % tiles * TILE_QUERIES, job.queries);
    while (next_keys(&span)) {
      multiply_into_tile(&tile, &job, &span, job.k, job.q);
      add_to_queries(job.out, &job, &span, &tile, job.v);
    }
  }
}

static void attention_backward(const void *data, int64_t first, int64_t end) {
  packing scratch;
  score_tile tile = {0}, gradients = {0};
  attention job = *(const attention *)data;
  job.scratch = &scratch;
  const zl_view *views = job.launch->views;
  const int64_t shared = job.heads / job.groups;
  for (int64_t head = first * shared; head < end * shared; head++) {
    for (int64_t query = 0; query < job.queries; query += TILE_QUERIES) {
      tile_span span = first_span(&job, head / job.heads, head % job.heads, query, job.queries);
      while (next_keys(&span)) {
        multiply_into_tile(&tile, &job, &span, job.k, job.q);
        multiply_into_tile(&gradients, &job, &span, job.v, &views[ATTENTION_DOUT]);
        add_to_keys(&views[ATTENTION_DV], &job, &span, &tile, &views[ATTENTION_DOUT]);
        add_to_keys(&views[ATTENTION_DK], &job, &span, &gradients, job.q);
        add_to_queries(&views[ATTENTION_DQ], &job, &span, &gradients, job.k);
      }
    }
  }
}

int main(int count, char **arguments) {
  const int shapes = (count - FIXED_ARGUMENTS) / 3;
  if (shapes < 0 || shapes > MOST_SHAPES || count != FIXED_ARGUMENTS + 3 * shapes) {
    errx(1, "products.c lists the arguments");
  }
  zl_team *team = team_of(count_from(arguments[1]));
  const int64_t steps = count_from(arguments[2]), batch = count_from(arguments[3]);
  const int64_t seq = count_from(arguments[4]), layers = count_from(arguments[5]);
  const int64_t heads = count_from(arguments[6]), groups = count_from(arguments[7]);
  const int64_t width = count_from(arguments[8]);

  zl_launch launch = {.settings.causal = true};
  const int64_t view_heads[] = {heads, groups, groups, heads, heads, groups, groups, heads};
  for (int i = 0; i < ZL_COUNT(view_heads); i++) {
    launch.views[i] = heads_view(batch, view_heads[i], seq, width);
  }
  const attention job = attention_of(&launch, 4, 7);
  const int64_t tiles = batch * heads * divide_up(seq, TILE_QUERIES);

  // Attention has seven products, each over the seq (seq + 1) / 2 pairs that are not masked.
  int64_t flops = layers * batch * heads * 7 * seq * (seq + 1) * width;
  linears all[MOST_SHAPES];
  for (int64_t i = 0; i < shapes; i++) {
    all[i] = linears_of(batch * seq, arguments + FIXED_ARGUMENTS + 3 * i);
    flops += 6 * all[i].rows * all[i].inputs * all[i].outputs * all[i].count;
  }

  for (int64_t step = 0; step < steps; step++) {
    const double began = zl_seconds();
    for (int i = 0; i < shapes; i++) linears_forward(&all[i], team);
    for (int64_t layer = 0; layer < layers; layer++) {
      spread(attention_forward, &job, tiles, 2 * product_cost(seq, least(seq, TILE_QUERIES), width),
             team);
      spread(attention_backward, &job, batch * groups,
             5 * heads / groups * product_cost(seq, seq, width), team);
    }
    for (int i = shapes - 1; i >= 0; i--) linears_backward(&all[i], team);
    printf("{\"seconds\": %.9f, \"flops\": %lld}\n", zl_seconds() - began, (long long)flops);
  }
}
