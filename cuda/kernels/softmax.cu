// Softmax, and cross-entropy over tiles of classes.
#include "exponentials.h"
#include "lines.h"

namespace zl {
namespace {

// The whole block reads the line once, and each thread gets the result.
DEVICE exponentials measure_line(array x, int64_t start, int64_t length, int64_t stride) {
  exponentials own = {-INFINITY, 0};
  for (int64_t at = PACK * threadIdx.x; at < length; at += PACK * blockDim.x) {
    floats values = load(x, start + at * stride, length - at, stride);
    own.raise(fold(values, length - at, larger()));
    float shift = own.shift();
    own.sum += fold(each([&](int i) { return expf(values.at[i] - shift); }), length - at, plus());
  }
  own.raise(block_reduce(own.maximum, larger()));
  return {own.maximum, block_reduce(own.sum, plus())};
}

__global__ void __launch_bounds__(BLOCK) softmax(array out, array x, lines all, bool logarithm) {
  for (int64_t line = blockIdx.x; line < all.count; line += gridDim.x) {
    int64_t start = all.start(line);
    exponentials whole = measure_line(x, start, all.length, all.stride);
    float log_sum = logf(whole.sum), scale = 1 / whole.sum;
    for (int64_t at = PACK * threadIdx.x; at < all.length; at += PACK * blockDim.x) {
      floats values = load(x, start + at * all.stride, all.length - at, all.stride);
      values = each([&](int i) {
        float shifted = values.at[i] - whole.maximum;
        return logarithm ? shifted - log_sum : expf(shifted) * scale;
      });
      store(out, start + at * all.stride, values, all.length - at, all.stride);
    }
  }
}

struct loss_stats {
  exponentials terms;
  float label_logit;
};

struct logit_tile {
  array logits;
  const int64_t *labels;
  int64_t rows, classes, first, ignore;
};

logit_tile tile_of(const zl_launch &work, int labels) {
  const int64_t *size = work.views[1].shape.size;
  return {array_of(work.views[1]),
          (const int64_t *)work.views[labels].data,
          size[0],
          size[1],
          work.settings.first,
          work.settings.ignore};
}

__global__ void __launch_bounds__(BLOCK)
    scan_loss(loss_stats *all_stats, logit_tile tile, bool accumulate) {
  for (int64_t row = blockIdx.x; row < tile.rows; row += gridDim.x) {
    bool counts = tile.labels[row] != tile.ignore;
    exponentials added = {-INFINITY, 0};
    if (counts) added = measure_line(tile.logits, row * tile.classes, tile.classes, 1);
    if (threadIdx.x > 0) continue;
    loss_stats stats = {{-INFINITY, 0}, 0};
    if (accumulate) stats = all_stats[row];
    if (counts) {
      stats.terms.raise(added.maximum);
      added.raise(stats.terms.maximum);
      stats.terms.sum += added.sum;
      int64_t label = tile.labels[row] - tile.first;
      if (label >= 0 && label < tile.classes) {
        stats.label_logit = load_one(tile.logits, row * tile.classes + label);
      }
    }
    all_stats[row] = stats;
  }
}

__global__ void __launch_bounds__(BLOCK)
    finish_loss(float *loss, const loss_stats *all_stats, const int64_t *labels, int64_t rows,
                int64_t ignore) {
  for (int64_t row = thread_number(); row < rows; row += thread_count()) {
    loss_stats stats = all_stats[row];
    float value = stats.terms.maximum - stats.label_logit + logf(stats.terms.sum);
    loss[row] = labels[row] == ignore ? 0 : value;
  }
}

__global__ void __launch_bounds__(BLOCK)
    loss_backward(array dlogits, logit_tile tile, const loss_stats *stats, const float *dloss) {
  for (int64_t row = blockIdx.x; row < tile.rows; row += gridDim.x) {
    bool counts = tile.labels[row] != tile.ignore;
    int64_t start = row * tile.classes, label = tile.labels[row] - tile.first;
    float maximum = stats[row].terms.maximum, weight = dloss[row];
    float scale = weight / stats[row].terms.sum;
    // Packs are counted from the start of the tile, so that an odd vocabulary leaves them aligned.
    for (int64_t from = PACK * threadIdx.x - start % PACK; from < tile.classes;
         from += PACK * blockDim.x) {
      int64_t at = from < 0 ? 0 : from, left = least(from + PACK, tile.classes) - at;
      floats values = {};
      if (counts) {
        floats logits = load(tile.logits, start + at, left);
        values = each([&](int i) {
          return expf(logits.at[i] - maximum) * scale - (label - at == i ? weight : 0);
        });
      }
      store(dlogits, start + at, values, left);
    }
  }
}

} // namespace

void run_softmax(const zl_cuda_context &context, const zl_launch &work) {
  lines all = lines_of(work.views[1]);
  launch_blocks(context, softmax, all.count, packs_in(all.length), array_of(work.views[0]),
                array_of(work.views[1]), all, work.kernel == ZL_KERNEL_LOG_SOFTMAX);
}

void run_loss_scan(const zl_cuda_context &context, const zl_launch &work) {
  logit_tile tile = tile_of(work, 2);
  launch_blocks(context, scan_loss, tile.rows, packs_in(tile.classes),
                (loss_stats *)work.views[0].data, tile, work.settings.accumulate);
}

void run_loss(const zl_cuda_context &context, const zl_launch &work) {
  int64_t rows = count_of(work.views[0]);
  launch_threads(context, finish_loss, rows, (float *)work.views[0].data,
                 (const loss_stats *)work.views[1].data, (const int64_t *)work.views[2].data, rows,
                 work.settings.ignore);
}

void run_loss_backward(const zl_cuda_context &context, const zl_launch &work) {
  logit_tile tile = tile_of(work, 3);
  launch_blocks(context, loss_backward, tile.rows, packs_in(tile.classes), array_of(work.views[0]),
                tile, (const loss_stats *)work.views[2].data, (const float *)work.views[4].data);
}

} // namespace zl
