// Layer norm, and RMS norm as layer norm about a mean of 0. A block takes a row, which stays in
// cache between its passes.
#include "lines.h"

namespace zl {
namespace {

struct norm_stats {
  float mean, scale; // scale is 1 / deviation
};

struct norm {
  array x, weight;
  norm_stats *stats;
  int64_t rows, width;
  bool uncentered;
};

norm norm_of(const zl_view &x, const zl_view &weight, const zl_view &stats, bool uncentered) {
  return {array_of(x),     array_of(weight), (norm_stats *)stats.data,
          x.shape.size[0], x.shape.size[1],  uncentered};
}

DEVICE floats load_or(array values, int64_t at, int64_t left, float absent) {
  return values.data ? load(values, at, left) : splat(absent);
}

DEVICE floats load_centered(const norm &job, int64_t row, int64_t at, float mean) {
  floats x = load(job.x, row * job.width + at, job.width - at);
  return each([&](int i) { return x.at[i] - mean; });
}

// The mean over a row, where terms(at) gives the pack from column `at` on.
template <typename Terms>
DEVICE float row_mean(int64_t width, Terms terms) {
  float sum = 0;
  for (int64_t at = PACK * threadIdx.x; at < width; at += PACK * blockDim.x) {
    sum += fold(terms(at), width - at, plus());
  }
  return block_reduce(sum, plus()) / (float)width;
}

__global__ void __launch_bounds__(BLOCK) normalize(array out, norm job, array bias, float eps) {
  for (int64_t row = blockIdx.x; row < job.rows; row += gridDim.x) {
    // Two passes, since the mean of squares less the squared mean cancels.
    auto plain = [&](int64_t at) { return load_centered(job, row, at, 0); };
    float mean = job.uncentered ? 0 : row_mean(job.width, plain);
    float variance = row_mean(job.width, [&](int64_t at) {
      floats centered = load_centered(job, row, at, mean);
      return each([&](int i) { return centered.at[i] * centered.at[i]; });
    });
    float scale = 1 / sqrtf(variance + eps);
    if (threadIdx.x == 0) job.stats[row] = {mean, scale};
    for (int64_t at = PACK * threadIdx.x; at < job.width; at += PACK * blockDim.x) {
      int64_t left = job.width - at;
      floats centered = load_centered(job, row, at, mean);
      floats weights = load_or(job.weight, at, left, 1), biases = load_or(bias, at, left, 0);
      floats values =
          each([&](int i) { return fmaf(centered.at[i] * scale, weights.at[i], biases.at[i]); });
      store(out, row * job.width + at, values, left);
    }
  }
}

// The gradient of the normalized row.
DEVICE floats load_gradient(const norm &job, array dout, int64_t row, int64_t at) {
  floats gradient = load(dout, row * job.width + at, job.width - at);
  floats weights = load_or(job.weight, at, job.width - at, 1);
  return each([&](int i) { return gradient.at[i] * weights.at[i]; });
}

__global__ void __launch_bounds__(BLOCK)
    backward_rows(array dx, array dout, norm job, bool accumulate) {
  for (int64_t row = blockIdx.x; row < job.rows; row += gridDim.x) {
    norm_stats stats = job.stats[row];
    float sum = 0, along = 0; // of the gradient, and of its part along the row
    for (int64_t at = PACK * threadIdx.x; at < job.width; at += PACK * blockDim.x) {
      floats gradient = load_gradient(job, dout, row, at);
      floats centered = load_centered(job, row, at, stats.mean);
      floats products = each([&](int i) { return gradient.at[i] * centered.at[i]; });
      sum += fold(gradient, job.width - at, plus());
      along += fold(products, job.width - at, plus());
    }
    float mean = job.uncentered ? 0 : block_reduce(sum, plus()) / (float)job.width;
    float slope = -block_reduce(along, plus()) / (float)job.width * stats.scale * stats.scale;
    for (int64_t at = PACK * threadIdx.x; at < job.width; at += PACK * blockDim.x) {
      floats gradient = load_gradient(job, dout, row, at);
      floats centered = load_centered(job, row, at, stats.mean);
      floats values = each(
          [&](int i) { return fmaf(centered.at[i], slope, gradient.at[i] - mean) * stats.scale; });
      if (accumulate) {
        floats earlier = load(dx, row * job.width + at, job.width - at);
        values = each([&](int i) { return earlier.at[i] + values.at[i]; });
      }
      store(dx, row * job.width + at, values, job.width - at);
    }
  }
}

// A thread takes a part of a pack of columns: of dweight among the first `items`, then of dbias.
__global__ void __launch_bounds__(BLOCK)
    backward_columns(split_sums dweight, split_sums dbias, array dout, norm job, int64_t items) {
  int64_t packs = packs_in(job.width);
  for (int64_t item = thread_number(); item < 2 * items; item += thread_count()) {
    bool weighs = item < items;
    split_sums sums = weighs ? dweight : dbias;
    if (!sums.out.data) continue;
    int64_t at = item % packs * PACK, left = job.width - at;
    sum_part(sums, item % items / packs, at, left, job.rows, [&](int64_t row) {
      floats gradient = load(dout, row * job.width + at, left);
      if (!weighs) return gradient;
      norm_stats stats = job.stats[row];
      floats centered = load_centered(job, row, at, stats.mean);
      return each([&](int i) { return gradient.at[i] * (centered.at[i] * stats.scale); });
    });
  }
}

} // namespace

void run_layer_norm(const zl_cuda_context &context, const zl_launch &work) {
  enum { OUT, STATS, X, WEIGHT, BIAS };
  const zl_view *views = work.views;
  norm job = norm_of(views[X], views[WEIGHT], views[STATS], work.settings.uncentered);
  launch_blocks(context, normalize, job.rows, packs_in(job.width), array_of(views[OUT]), job,
                array_of(views[BIAS]), (float)work.settings.eps);
}

void run_layer_norm_backward(const zl_cuda_context &context, const zl_launch &work) {
  enum { DX, DWEIGHT, DBIAS, DOUT, X, STATS, WEIGHT };
  const zl_view *views = work.views;
  norm job = norm_of(views[X], views[WEIGHT], views[STATS], work.settings.uncentered);
  array dout = array_of(views[DOUT]);
  if (views[DWEIGHT].data || views[DBIAS].data) {
    auto sums_of = [&](int view, int64_t totals) {
      return split(array_of(views[view]), job.width, job.rows, SUM_ROWS, MAX_TOTALS,
                   (double *)context.workspace + totals);
    };
    split_sums dweight = sums_of(DWEIGHT, 0), dbias = sums_of(DBIAS, MAX_TOTALS);
    int64_t items = dweight.parts * packs_in(job.width);
    launch_threads(context, backward_columns, 2 * items, dweight, dbias, dout, job, items);
    if (dweight.out.data) join_parts(context, dweight);
    if (dbias.out.data) join_parts(context, dbias);
  }
  if (views[DX].data) {
    launch_blocks(context, backward_rows, job.rows, packs_in(job.width), array_of(views[DX]), dout,
                  job, work.settings.accumulate);
  }
}

} // namespace zl
