// ARGSORT. The output is a heap of the K best positions so far, with the worst of them on top.
#pragma once

#include "cpu/kernels/convert.h"
#include "cpu/kernels/spread.h"

typedef struct sort_line {
  const zl_settings *settings;
  const zl_view *x;
  int64_t start, stride; // of the line in x; the heap has the same stride
  int64_t *heap;
} sort_line;

// An integer that is smaller for a better element.
INLINE int64_t sort_key(const sort_line *line, int64_t position) {
  int64_t offset = line->start + position * line->stride, key;
  if (line->x->dtype == ZL_INT64) {
    key = ((const int64_t *)line->x->data)[offset];
  } else {
    float value = ((const float *)line->x->data)[offset];
    if (isnan(value) && line->settings->nan_first) return INT64_MIN;
    int64_t size = bits_of(fabsf(value));
    key = isnan(value) ? INT64_MAX : value < 0 ? -size : size;
  }
  return line->settings->largest ? ~key : key;
}

INLINE bool sorts_before(const sort_line *line, int64_t a, int64_t b) {
  int64_t key_a = sort_key(line, a), key_b = sort_key(line, b);
  return key_a < key_b || (key_a == key_b && a < b);
}

// Puts `position` in the heap's free `slot`, or as far below it as it belongs.
static void sift_down(const sort_line *line, int64_t size, int64_t slot, int64_t position) {
  int64_t *heap = line->heap, stride = line->stride;
  for (int64_t child = 2 * slot + 1; child < size; child = 2 * slot + 1) {
    child +=
        child + 1 < size && sorts_before(line, heap[child * stride], heap[(child + 1) * stride]);
    if (!sorts_before(line, position, heap[child * stride])) break;
    heap[slot * stride] = heap[child * stride];
    slot = child;
  }
  heap[slot * stride] = position;
}

// Whether a vector's worth of floats from there on are all no better than the worst that is kept.
INLINE bool can_skip(const sort_line *line, int64_t position) {
  if (line->x->dtype != ZL_FLOAT32 || line->stride != 1) return false;
  const float *values = (const float *)line->x->data + line->start;
  const floats next = load(values + position), worst = splat(values[line->heap[0]]);
  const masks no_better = line->settings->largest ? next <= worst : next >= worst;
  int32_t all = -1;
  for (int lane = 0; lane < LANES; lane++) all &= no_better[lane];
  return all != 0;
}

static void sort_lines(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  const zl_view *out = &launch->views[0], *x = &launch->views[1];
  int64_t kept = out->shape.size[1], count = x->shape.size[1], stride = x->shape.size[2];
  for (int64_t item = first; item < end; item++) {
    int64_t slice = item / stride, column = item % stride;
    sort_line line = {&launch->settings, x, slice * count * stride + column, stride,
                      (int64_t *)out->data + slice * kept * stride + column};
    for (int64_t slot = kept - 1; slot >= 0; slot--) sift_down(&line, kept, slot, slot);
    int64_t worst = sort_key(&line, line.heap[0]);
    for (int64_t position = kept; position < count; position++) {
      while (position % LANES == 0 && position + LANES < count && can_skip(&line, position))
        position += LANES;
      if (sort_key(&line, position) >= worst) continue;
      sift_down(&line, kept, 0, position);
      worst = sort_key(&line, line.heap[0]);
    }
    for (int64_t size = kept - 1; size > 0; size--) {
      int64_t last = line.heap[size * stride];
      line.heap[size * stride] = line.heap[0];
      sift_down(&line, size, 0, last);
    }
  }
}

static void run_argsort(const zl_launch *launch, zl_team *team) {
  const int64_t *size = launch->views[1].shape.size;
  spread(sort_lines, launch, size[0] * size[2], 16 * size[1], team);
}
