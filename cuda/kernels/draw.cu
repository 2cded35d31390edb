// Kernels whose values come from an element's number: ranges, random draws and dropout.
#include "dropout.h"

namespace zl {
namespace {

__global__ void __launch_bounds__(BLOCK)
    count_up(array out, int64_t count, int64_t first, double start, double step) {
  for (int64_t i = thread_number(); i < count; i += thread_count()) {
    double value = start + (double)(first + i) * step;
    if (out.dtype == ZL_INT64) {
      ((int64_t *)out.data)[i] = to_int64(value);
    } else {
      ((float *)out.data)[i] = (float)value;
    }
  }
}

// A thread takes the four elements of one counter, of which the view may hold only some.
__global__ void __launch_bounds__(BLOCK)
    draw_values(float *out, int64_t count, int64_t first, zl_draw draw, bool normal) {
  for (int64_t at = 4 * thread_number() - first % 4; at < count; at += 4 * thread_count()) {
    philox4x32_ctr_t words = zl_random_words(draw, (uint64_t)(first + at) / 4);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      uint32_t even = words.v[i], odd = words.v[i + 1];
      zl_normal_pair pair = {zl_random_uniform(even), zl_random_uniform(odd)};
      if (normal) pair = zl_random_normal(even, odd);
      if (at + i >= 0 && at + i < count) out[at + i] = pair.even;
      if (at + i + 1 >= 0 && at + i + 1 < count) out[at + i + 1] = pair.odd;
    }
  }
}

__global__ void __launch_bounds__(BLOCK)
    drop_out(array out, array x, int64_t count, int64_t first, dropout_mask mask) {
  for (int64_t at = PACK * thread_number(); at < count; at += PACK * thread_count()) {
    floats values = load(x, at, count - at), factors = dropout_factors(mask, first + at);
    values = each([&](int i) { return factors.at[i] == 0 ? 0 : factors.at[i] * values.at[i]; });
    store(out, at, values, count - at);
  }
}

} // namespace

void run_draw(const zl_cuda_context &context, const zl_launch &work) {
  const zl_settings &settings = work.settings;
  array out = array_of(work.views[0]);
  int64_t count = count_of(work.views[0]), first = settings.first;
  if (work.kernel == ZL_KERNEL_ARANGE) {
    launch_threads(context, count_up, count, out, count, first, settings.value, settings.step);
  } else if (work.kernel == ZL_KERNEL_DROPOUT) {
    launch_threads(context, drop_out, packs_in(count), out, array_of(work.views[1]), count, first,
                   mask_of(settings));
  } else {
    launch_threads(context, draw_values, divide_up(first % 4 + count, 4), (float *)out.data, count,
                   first, settings.draw, work.kernel == ZL_KERNEL_NORMAL);
  }
}

} // namespace zl
