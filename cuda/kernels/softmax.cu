// Softmax, and cross-entropy over tiles of classes.
#include "exponentials.h"
#include "formats.h"
#include "lines.h"

namespace zl {
namespace {

// The whole block reads the line once, and each thread gets the result.
template <typename Format>
DEVICE exponentials measure_line(array x, int64_t start, int64_t length, int64_t stride,
                                 bool rough) {
  exponentials own = {-INFINITY, 0};
  read_line<Format>(x, start, length, stride, [&](int64_t, const floats &values, int size) {
    own.raise(fold(values, size, larger()), rough);
    float shift = own.shift();
    floats terms = each([&](int i) { return exponential(values.at[i] - shift, rough); });
    own.sum += fold(terms, size, plus());
  });
  own.raise(block_reduce(own.maximum, larger()));
  return {own.maximum, block_reduce(own.sum, plus())};
}

__global__ void __launch_bounds__(BLOCK) softmax(array out, array x, lines all, bool logarithm) {
  for (int64_t line = blockIdx.x; line < all.count; line += gridDim.x) {
    int64_t start = all.start(line);
    exponentials terms = measure_line<loose>(x, start, all.length, all.stride, false);
    float log_sum = logf(terms.sum), scale = 1 / terms.sum;
    for (int64_t at = PACK * threadIdx.x; at < all.length; at += PACK * blockDim.x) {
      floats values = load(x, start + at * all.stride, all.length - at, all.stride);
      values = each([&](int i) {
        float shifted = values.at[i] - terms.maximum;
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

template <typename Format>
__global__ void __launch_bounds__(BLOCK)
    scan_loss(loss_stats *all_stats, logit_tile tile, bool accumulate) {
  for (int64_t row = blockIdx.x; row < tile.rows; row += gridDim.x) {
    bool counts = tile.labels[row] != tile.ignore;
    exponentials added = {-INFINITY, 0};
    if (counts) {
      added = measure_line<Format>(tile.logits, row * tile.classes, tile.classes, 1,
                                   Format::is_half(tile.logits));
    }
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

template <typename Format>
__global__ void __launch_bounds__(BLOCK)
    loss_backward(array dlogits, logit_tile tile, const loss_stats *stats, const float *dloss,
                  float uncap) {
  for (int64_t row = blockIdx.x; row < tile.rows; row += gridDim.x) {
    bool counts = tile.labels[row] != tile.ignore;
    int64_t start = row * tile.classes, label = tile.labels[row] - tile.first;
    float maximum = stats[row].terms.maximum, weight = dloss[row];
    float scale = weight / stats[row].terms.sum;
    // Packs are counted from the start of the tile, so that an odd vocabulary leaves them aligned.
    int64_t lead = Format::IS_WHOLE ? 0 : least(-start & (PACK - 1), tile.classes);
#pragma unroll 1
    for (int64_t from = 0, to = lead ? lead : tile.classes; from < to;
         from = to, to = tile.classes) {
      for (int64_t at = from + PACK * threadIdx.x; !counts && at < to; at += PACK * blockDim.x) {
        Format::put(dlogits, start + at, floats{}, to - at);
      }
      if (!counts) continue;
      auto put_gradient = [&](int64_t at, const floats &logits, int size) {
        floats values = each([&](int i) {
          return exponential(logits.at[i] - maximum, Format::is_half(dlogits)) * scale;
        });
        uint64_t place = label - from - at;
        if (place < PACK) { // one pack of a row, which spares the others these comparisons
          values = each([&](int i) { return values.at[i] - ((int)place == i ? weight : 0); });
        }
        if (uncap > 0) {
          values = each([&](int i) {
            float ratio = logits.at[i] * uncap;
            return values.at[i] * (1 - ratio * ratio);
          });
        }
        Format::put(dlogits, start + from + at, values, size);
      };
      read_line<Format>(tile.logits, start + from, to - from, 1, put_gradient);
    }
  }
}

// Each thread takes a few packs, if there are that many.
int64_t threads_for(const logit_tile &tile) {
  return divide_up(tile.classes, 4 * PACK);
}

} // namespace

void run_softmax(const zl_cuda_context &context, const zl_launch &work) {
  lines all = lines_of(work.views[1]);
  launch_blocks(context, softmax, all.count, packs_in(all.length), array_of(work.views[0]),
                array_of(work.views[1]), all, work.kernel == ZL_KERNEL_LOG_SOFTMAX);
}

void run_loss_scan(const zl_cuda_context &context, const zl_launch &work) {
  logit_tile tile = tile_of(work, 2);
  bool is_whole = tile.classes % PACK == 0 && are_whole(tile.logits.dtype, {tile.logits});
  with_format(tile.logits.dtype, is_whole, [&](auto format) {
    launch_blocks(context, scan_loss<decltype(format)>, tile.rows, threads_for(tile),
                  (loss_stats *)work.views[0].data, tile, work.settings.accumulate);
  });
}

void run_loss(const zl_cuda_context &context, const zl_launch &work) {
  int64_t rows = count_of(work.views[0]);
  launch_threads(context, finish_loss, rows, (float *)work.views[0].data,
                 (const loss_stats *)work.views[1].data, (const int64_t *)work.views[2].data, rows,
                 work.settings.ignore);
}

void run_loss_backward(const zl_cuda_context &context, const zl_launch &work) {
  logit_tile tile = tile_of(work, 3);
  array dlogits = array_of(work.views[0]);
  float uncap = work.settings.softcap > 0 ? (float)(1 / work.settings.softcap) : 0;
  bool is_whole = tile.classes % PACK == 0 && are_whole(dlogits.dtype, {dlogits, tile.logits});
  with_format(dlogits.dtype, is_whole, [&](auto format) {
    launch_blocks(context, loss_backward<decltype(format)>, tile.rows, threads_for(tile), dlogits,
                  tile, (const loss_stats *)work.views[2].data, (const float *)work.views[4].data,
                  uncap);
  });
}

} // namespace zl
