// Rotary position embedding. A thread takes a pack from each half of a row.
#include "layout.h"
#include "packs.h"

namespace zl {
namespace {

enum { OUT, X, TABLE, OPERANDS };
enum { BATCH, HEADS, POSITIONS, WIDTH };

struct rope {
  array out, x;
  const float *cosines, *sines;
  layout<OPERANDS> dims; // a line is the first half of a row
  float direction;
};

__global__ void __launch_bounds__(BLOCK) turn(const rope job, int64_t items) {
  int64_t half = job.dims.size[0], packs = packs_in(half);
  for (int64_t item = thread_number(); item < items; item += thread_count()) {
    int64_t line = item / packs, position = (item - line * packs) * PACK, left = half - position;
    offsets<OPERANDS> at = job.dims.locate(line, position);
    floats cosine = load_pack<PACK>(job.cosines + at.of[TABLE], left);
    floats forward = load_pack<PACK>(job.sines + at.of[TABLE], left);
    floats sine = each([&](int i) { return forward.at[i] * job.direction; });
    floats low = load(job.x, at.of[X], left), high = load(job.x, at.of[X] + half, left);
    floats new_low =
        each([&](int i) { return fmaf(low.at[i], cosine.at[i], -high.at[i] * sine.at[i]); });
    floats new_high =
        each([&](int i) { return fmaf(high.at[i], cosine.at[i], low.at[i] * sine.at[i]); });
    store(job.out, at.of[OUT], new_low, left);
    store(job.out, at.of[OUT] + half, new_high, left);
  }
}

} // namespace

void run_rope(const zl_cuda_context &context, const zl_launch &work) {
  zl_shape shape = work.views[OUT].shape;
  shape.size[WIDTH] /= 2;
  zl_view views[OPERANDS] = {work.views[OUT], work.views[X], {}};
  views[TABLE].stride[POSITIONS] = shape.size[WIDTH];
  views[TABLE].stride[WIDTH] = 1;
  rope job = {array_of(views[OUT]),
              array_of(views[X]),
              (const float *)work.views[2].data,
              (const float *)work.views[3].data,
              {},
              work.settings.inverse ? -1.0F : 1.0F};
  // The order in which the result is stored.
  const int order[] = {WIDTH, HEADS, POSITIONS, BATCH};
  for (int dim : order) job.dims.add_dim(shape, views, dim);
  int64_t items = job.dims.lines() * packs_in(shape.size[WIDTH]);
  launch_threads(context, turn, items, job, items);
}

} // namespace zl
