// Rotary position embedding. A thread takes a pack from each half of a row, in a few heads, which
// share its cosines and sines.
#include "formats.h"
#include "layout.h"

namespace zl {
namespace {

enum { OUT, X, TABLE, FIRST_HEAD, OPERANDS };
enum { BATCH, HEADS, POSITIONS, WIDTH };

constexpr int HEADS_AT_ONCE = 2;

struct rope {
  array out, x, cosines, sines;
  layout<OPERANDS> dims; // a line is the first half of a row, in the first of a thread's heads
  int64_t heads, out_head_stride, x_head_stride;
  float direction;
};

template <typename Format>
__global__ void __launch_bounds__(BLOCK, Format::IS_HALF ? 4 : 2)
    turn(const rope job, int64_t items) {
  using Table = typename Format::of_floats;
  int64_t half = job.dims.size[0], packs = packs_in(half);
  for (int64_t item = thread_number(); item < items; item += thread_count()) {
    int64_t line = item / packs, position = (item - line * packs) * PACK, left = half - position;
    offsets<OPERANDS> at = job.dims.locate(line, position);
    typename Format::held lows[HEADS_AT_ONCE] = {}, highs[HEADS_AT_ONCE] = {};
#pragma unroll
    for (int h = 0; h < HEADS_AT_ONCE; h++) {
      if (h > 0 && at.of[FIRST_HEAD] + h >= job.heads) break;
      lows[h] = Format::fetch(job.x, at.of[X] + h * job.x_head_stride, left);
      highs[h] = Format::fetch(job.x, at.of[X] + h * job.x_head_stride + half, left);
    }
    floats cosine = Table::unpack(job.cosines, Table::fetch(job.cosines, at.of[TABLE], left));
    floats forward = Table::unpack(job.sines, Table::fetch(job.sines, at.of[TABLE], left));
    floats sine = each([&](int i) { return forward.at[i] * job.direction; });
#pragma unroll
    for (int h = 0; h < HEADS_AT_ONCE; h++) {
      if (h > 0 && at.of[FIRST_HEAD] + h >= job.heads) break;
      floats low = Format::unpack(job.x, lows[h]), high = Format::unpack(job.x, highs[h]);
      floats new_low =
          each([&](int i) { return fmaf(low.at[i], cosine.at[i], -high.at[i] * sine.at[i]); });
      floats new_high =
          each([&](int i) { return fmaf(high.at[i], cosine.at[i], low.at[i] * sine.at[i]); });
      Format::put(job.out, at.of[OUT] + h * job.out_head_stride, new_low, left);
      Format::put(job.out, at.of[OUT] + h * job.out_head_stride + half, new_high, left);
    }
  }
}

} // namespace

void run_rope(const zl_cuda_context &context, const zl_launch &work) {
  zl_shape shape = work.views[OUT].shape;
  zl_view views[OPERANDS] = {work.views[OUT], work.views[X], {}, {}};
  rope job = {array_of(views[OUT]),
              array_of(views[X]),
              {work.views[2].data, ZL_FLOAT32},
              {work.views[3].data, ZL_FLOAT32},
              {},
              shape.size[HEADS],
              views[OUT].stride[HEADS],
              views[X].stride[HEADS],
              work.settings.inverse ? -1.0F : 1.0F};
  shape.size[WIDTH] /= 2;
  bool is_whole = shape.size[WIDTH] % PACK == 0 && are_whole(job.out.dtype, {job.out, job.x}) &&
                  are_whole(ZL_FLOAT32, {job.cosines, job.sines});
  for (int dim : {BATCH, HEADS, POSITIONS}) {
    is_whole &= views[OUT].stride[dim] % PACK == 0 && views[X].stride[dim] % PACK == 0;
  }
  if (work.views[2].shape.rank == 3)
    views[TABLE].stride[BATCH] = shape.size[POSITIONS] * shape.size[WIDTH];
  views[TABLE].stride[POSITIONS] = shape.size[WIDTH];
  views[TABLE].stride[WIDTH] = 1;
  views[FIRST_HEAD].stride[HEADS] = 1;
  shape.size[HEADS] = divide_up(job.heads, HEADS_AT_ONCE);
  for (zl_view &view : views) view.stride[HEADS] *= HEADS_AT_ONCE;
  // The order in which the result is stored.
  for (int dim : {WIDTH, HEADS, POSITIONS, BATCH}) job.dims.add_dim(shape, views, dim);
  int64_t items = job.dims.lines() * packs_in(shape.size[WIDTH]);
  with_format(job.out.dtype, is_whole, [&](auto format) {
    launch_threads(context, turn<decltype(format)>, items, job, items);
  });
}

} // namespace zl
