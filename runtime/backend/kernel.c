// The table of kernels, which the dispatcher, the dry run, the profile and the specs all read.
#include "backend/kernel.h"

#include "backend/attention.h"

enum {
  BOOL = 1 << ZL_BOOL,
  INT = 1 << ZL_INT64,
  FLOAT = 1 << ZL_FLOAT32,
  HALF = 1 << ZL_FLOAT16 | 1 << ZL_BFLOAT16,
  ENCODED = 1 << ZL_NF4 | 1 << ZL_INT8,
  REAL = FLOAT | HALF,
  NUMBER = REAL | INT,
  DIRECT = REAL | ZL_NARROW_BFLOAT16,
  FACTOR = REAL | ZL_PAIRED,
  ANY = NUMBER | BOOL | ZL_ALWAYS_NARROW,
  WEIGHT = REAL | ZL_ALWAYS_NARROW | ZL_AS_KEPT,
  ROUNDED = HALF | ZL_ALWAYS_NARROW,
};

static double elements(const zl_view *view) {
  return (double)zl_shape_count(&view->shape);
}

// An absent view has no dims, and like a lone number it costs nothing.
static double bytes_of(const zl_view *view) {
  double bytes = view->shape.rank > 0 ? (double)zl_dtype_size(view->dtype) : 0;
  if (zl_dtype_is_encoding(view->dtype))
    bytes = (double)view->blocks.words * sizeof(uint32_t) / (double)view->blocks.elements;
  for (int dim = 0; dim < view->shape.rank; dim++) {
    if (view->stride[dim] > 0) bytes *= (double)view->shape.size[dim];
  }
  return bytes;
}

static bool is_aligned(const zl_view *matrices, int64_t width) {
  const int inner = matrices->stride[2] == 1 ? 2 : 1;
  return matrices->shape.size[inner] % width == 0 && matrices->stride[3 - inner] % width == 0;
}

static void count_product(const zl_launch *launch, const zl_grain *grain, zl_work *work) {
  const zl_view *views = launch->views;
  work->operations = 2 * elements(&views[0]) * (double)views[1].shape.size[2];
  if (views[1].dtype == ZL_FLOAT32) return;
  work->pace = ZL_PACE_HALF_PRODUCT;
  for (int i = 0; i < 3; i++) {
    if (!is_aligned(&views[i], grain->width)) work->pace = ZL_PACE_MISALIGNED_PRODUCT;
  }
}

// The pairs that a query sees cost two products forward, and five backward.
static void count_attention(const zl_launch *launch, const zl_grain *grain, zl_work *work) {
  (void)grain;
  const bool forward = launch->kernel == ZL_KERNEL_ATTENTION;
  const zl_view *q = &launch->views[forward ? 2 : 4];
  const zl_settings *settings = &launch->settings;
  int64_t seen = q[1].shape.size[2] - (settings->causal ? q->shape.size[2] / 2 : 0);
  if (settings->window > 0) seen = zl_min(seen, settings->window);
  work->operations = (forward ? 4 : 10) * elements(q) * (double)seen;
  work->launches = zl_attention_launches(launch);
  work->pace = !zl_attention_is_fused(launch) ? ZL_PACE_ATTENTION
               : forward                      ? ZL_PACE_FUSED_ATTENTION
                                              : ZL_PACE_FUSED_ATTENTION_BACKWARD;
}

// Of the table, only the rows that are named move.
static void count_lookup(const zl_launch *launch, const zl_grain *grain, zl_work *work) {
  (void)grain;
  const bool forward = launch->kernel == ZL_KERNEL_EMBEDDING;
  const zl_view *rows = &launch->views[!forward];
  work->bytes = bytes_of(rows) + (forward ? bytes_of(rows) : 2 * sizeof(float) * elements(rows));
}

static void count_norm_backward(const zl_launch *launch, const zl_grain *grain, zl_work *work) {
  (void)grain;
  work->launches += launch->views[1].shape.rank > 0 || launch->views[2].shape.rank > 0;
}

static void count_squares(const zl_launch *launch, const zl_grain *grain, zl_work *work) {
  (void)grain;
  work->bytes = 0;
  for (int64_t i = 0; i < launch->views[0].shape.size[0]; i++)
    work->bytes += (double)launch->settings.ranges[i].count * sizeof(float);
}

static void count_update(const zl_launch *launch, const zl_grain *grain, zl_work *work) {
  (void)grain;
  work->bytes -= bytes_of(&launch->views[1]); // which is only written
}

const zl_kernel_info zl_kernels[ZL_KERNEL_COUNT] = {
    [ZL_KERNEL_COPY] = {"copy", 1, .accepts = {ANY, ANY}},
    [ZL_KERNEL_FILL] = {"fill", 1, .accepts = {ANY}},
    [ZL_KERNEL_NEG] = {"neg", 1, .accepts = {DIRECT | INT, DIRECT | INT}},
    [ZL_KERNEL_ABS] = {"abs", 1, .accepts = {DIRECT | INT, DIRECT | INT}},
    [ZL_KERNEL_SIGN] = {"sign", 1, .accepts = {DIRECT | INT, DIRECT | INT}},
    [ZL_KERNEL_FLOOR] = {"floor", 1, .accepts = {DIRECT, DIRECT}},
    [ZL_KERNEL_EXP] = {"exp", 1, .accepts = {DIRECT, DIRECT}},
    [ZL_KERNEL_LOG] = {"log", 1, .accepts = {DIRECT, DIRECT}},
    [ZL_KERNEL_SQRT] = {"sqrt", 1, .accepts = {DIRECT, DIRECT}},
    [ZL_KERNEL_SIN] = {"sin", 1, .accepts = {DIRECT, DIRECT}},
    [ZL_KERNEL_COS] = {"cos", 1, .accepts = {DIRECT, DIRECT}},
    [ZL_KERNEL_TANH] = {"tanh", 1, .accepts = {DIRECT, DIRECT}},
    [ZL_KERNEL_SIGMOID] = {"sigmoid", 1, .accepts = {DIRECT, DIRECT}},
    [ZL_KERNEL_RELU] = {"relu", 1, .accepts = {DIRECT, DIRECT}},
    [ZL_KERNEL_SILU] = {"silu", 1, .accepts = {DIRECT, DIRECT}},
    [ZL_KERNEL_GELU] = {"gelu", 1, .accepts = {DIRECT, DIRECT}},
    [ZL_KERNEL_GELU_TANH] = {"gelu_tanh", 1, .accepts = {DIRECT, DIRECT}},
    [ZL_KERNEL_RELU_BACKWARD] = {"relu_backward", 1, .accepts = {DIRECT, DIRECT, DIRECT}},
    [ZL_KERNEL_SILU_BACKWARD] = {"silu_backward", 1, .accepts = {DIRECT, DIRECT, DIRECT}},
    [ZL_KERNEL_GELU_BACKWARD] = {"gelu_backward", 1, .accepts = {DIRECT, DIRECT, DIRECT}},
    [ZL_KERNEL_GELU_TANH_BACKWARD] = {"gelu_tanh_backward", 1, .accepts = {DIRECT, DIRECT, DIRECT}},
    [ZL_KERNEL_ADD] = {"add", 1, .accepts = {DIRECT | INT, DIRECT | INT, DIRECT | INT}},
    [ZL_KERNEL_SUB] = {"sub", 1, .accepts = {DIRECT | INT, DIRECT | INT, DIRECT | INT}},
    [ZL_KERNEL_MUL] = {"mul", 1, .accepts = {DIRECT | INT, DIRECT | INT, DIRECT | INT}},
    [ZL_KERNEL_DIV] = {"div", 1, .accepts = {DIRECT, DIRECT, DIRECT}},
    [ZL_KERNEL_POW] = {"pow", 1, .accepts = {DIRECT, DIRECT, DIRECT}},
    [ZL_KERNEL_MAXIMUM] = {"maximum", 1, .accepts = {DIRECT | INT, DIRECT | INT, DIRECT | INT}},
    [ZL_KERNEL_MINIMUM] = {"minimum", 1, .accepts = {DIRECT | INT, DIRECT | INT, DIRECT | INT}},
    [ZL_KERNEL_EQ] = {"eq", 1, .accepts = {BOOL, NUMBER, NUMBER}},
    [ZL_KERNEL_NE] = {"ne", 1, .accepts = {BOOL, NUMBER, NUMBER}},
    [ZL_KERNEL_LT] = {"lt", 1, .accepts = {BOOL, NUMBER, NUMBER}},
    [ZL_KERNEL_LE] = {"le", 1, .accepts = {BOOL, NUMBER, NUMBER}},
    [ZL_KERNEL_GT] = {"gt", 1, .accepts = {BOOL, NUMBER, NUMBER}},
    [ZL_KERNEL_GE] = {"ge", 1, .accepts = {BOOL, NUMBER, NUMBER}},
    [ZL_KERNEL_WHERE] = {"where", 1, .accepts = {ANY, BOOL, ANY, ANY}},
    [ZL_KERNEL_ARANGE] = {"arange", 1, .accepts = {FLOAT | INT}},
    [ZL_KERNEL_UNIFORM] = {"uniform", 1, .accepts = {FLOAT}},
    [ZL_KERNEL_NORMAL] = {"normal", 1, .accepts = {FLOAT}},
    [ZL_KERNEL_DROPOUT] = {"dropout", 1, .accepts = {DIRECT, DIRECT}},
    [ZL_KERNEL_SUM] = {"sum", 1, .accepts = {NUMBER, DIRECT | INT}},
    [ZL_KERNEL_CUMSUM] = {"cumsum", 1, .accepts = {NUMBER, NUMBER}},
    [ZL_KERNEL_ARGSORT] = {"argsort", 1, .accepts = {INT, NUMBER}},
    [ZL_KERNEL_SOFTMAX] = {"softmax", 1, .accepts = {REAL, REAL}},
    [ZL_KERNEL_LOG_SOFTMAX] = {"log_softmax", 1, .accepts = {REAL, REAL}},
    [ZL_KERNEL_GATHER] = {"gather", 1, .accepts = {ANY, ANY, INT}},
    [ZL_KERNEL_SCATTER_ADD] = {"scatter_add", 1, .accepts = {FLOAT, REAL, INT}, true},
    [ZL_KERNEL_EMBEDDING] = {"embedding", 1, .accepts = {DIRECT, WEIGHT, INT}, true, count_lookup},
    [ZL_KERNEL_EMBEDDING_BACKWARD] = {"embedding_backward", 1, .accepts = {FLOAT, DIRECT, INT},
                                      true, count_lookup},
    [ZL_KERNEL_MATMUL] = {"matmul", 1,
                          .accepts = {FACTOR, FACTOR, FACTOR | WEIGHT | ENCODED, FACTOR},
                          .count_work = count_product, .leading_view = 1},
    [ZL_KERNEL_PACK] = {"pack", 1, .accepts = {FACTOR, FACTOR | WEIGHT | ENCODED}},
    [ZL_KERNEL_ENCODE] = {"encode", 1, .accepts = {ENCODED, FLOAT}},
    [ZL_KERNEL_DECODE] = {"decode", 1, .accepts = {REAL | ZL_ALWAYS_NARROW, ENCODED},
                          .activity = "decoding"},
    [ZL_KERNEL_SWIGLU] = {"swiglu", 1, .accepts = {DIRECT, DIRECT, DIRECT}},
    [ZL_KERNEL_SWIGLU_BACKWARD] = {"swiglu_backward", 2,
                                   .accepts = {DIRECT, DIRECT, DIRECT, DIRECT, DIRECT}},
    [ZL_KERNEL_LAYER_NORM] = {"layer_norm", 2, .accepts = {DIRECT, FLOAT, DIRECT, DIRECT, DIRECT}},
    [ZL_KERNEL_LAYER_NORM_BACKWARD] = {"layer_norm_backward", 3,
                                       .accepts = {DIRECT, FLOAT, FLOAT, DIRECT, DIRECT, FLOAT,
                                                   DIRECT},
                                       .count_work = count_norm_backward},
    [ZL_KERNEL_ROPE] = {"rope", 1, .accepts = {DIRECT, DIRECT, FLOAT, FLOAT}},
    [ZL_KERNEL_ATTENTION] = {"attention", 2, .accepts = {REAL, FLOAT, FACTOR, FACTOR, FACTOR, INT},
                             .count_work = count_attention, .leading_view = 4},
    [ZL_KERNEL_ATTENTION_BACKWARD] = {"attention_backward", 3,
                                      .accepts = {REAL, REAL, REAL, FACTOR, FACTOR, FACTOR, FACTOR,
                                                  FACTOR, FLOAT, INT},
                                      .count_work = count_attention, .leading_view = 4},
    [ZL_KERNEL_LOSS_SCAN] = {"loss_scan", 1, .accepts = {FLOAT, DIRECT, INT}},
    [ZL_KERNEL_LOSS] = {"loss", 1, .accepts = {FLOAT, FLOAT, INT}},
    [ZL_KERNEL_LOSS_BACKWARD] = {"loss_backward", 1,
                                 .accepts = {DIRECT, DIRECT, FLOAT, INT, FLOAT}},
    [ZL_KERNEL_ORDERED_SUM] = {"ordered_sum", 1, .accepts = {FLOAT, FLOAT, FLOAT},
                               .activity = "gradient sum"},
    [ZL_KERNEL_SUM_SQUARES] = {"sum_squares", 1, .accepts = {INT, FLOAT}, true, count_squares,
                               "gradient norm"},
    [ZL_KERNEL_ADAMW] = {"adamw", 4, .accepts = {FLOAT, ROUNDED, FLOAT, FLOAT, FLOAT}, true,
                         count_update, "optimizer update"},
    [ZL_KERNEL_SGD] = {"sgd", 3, .accepts = {FLOAT, ROUNDED, FLOAT, FLOAT}, true, count_update,
                       "optimizer update"},
};

zl_work zl_work_of(const zl_launch *launch, const zl_grain *grain) {
  const zl_kernel_info *kernel = &zl_kernels[launch->kernel];
  const bool reads_outputs = kernel->keeps_outputs || launch->settings.accumulate;
  zl_work work = {.launches = 1};
  for (int i = 0; i < ZL_MAX_VIEWS; i++)
    work.bytes += bytes_of(&launch->views[i]) * (i < kernel->outputs && reads_outputs ? 2 : 1);
  if (kernel->count_work) kernel->count_work(launch, grain, &work);
  return work;
}
