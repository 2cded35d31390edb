// Kernels that follow indices. Threads share out columns, never the indices of one column, so
// additions to an element keep their order.
#pragma once

#include "cpu/kernels/pointwise.h"
#include "cpu/kernels/spread.h"

enum { INDEX_COLUMNS = 64 };

// The dim whose columns move together: the last, unless the index picks along it.
static int column_dim(const zl_launch *launch) {
  int last = launch->views[2].shape.rank - 1;
  return last == launch->settings.dim ? -1 : last;
}

// How many items there are along a dim. An item spans the dim that the index picks along.
static int64_t index_items(const zl_launch *launch, int dim) {
  int64_t size = launch->views[2].shape.size[dim];
  if (dim == launch->settings.dim) return 1;
  return dim == column_dim(launch) ? divide_up(size, INDEX_COLUMNS) : size;
}

INLINE void copy_element(void *to, int64_t to_offset, const void *from, int64_t from_offset,
                         int64_t size) {
  memcpy((char *)to + to_offset * size, (const char *)from + from_offset * size, (size_t)size);
}

// For each of the three views: where an item starts, and its strides.
typedef struct index_item {
  int64_t start[3], along[3], across[3];
  int64_t length, width;
} index_item;

static index_item find_index_item(const zl_launch *launch, int64_t number) {
  const zl_view *views = launch->views;
  index_item item = {.length = 1, .width = 1};
  for (int dim = views[2].shape.rank - 1; dim >= 0; dim--) {
    int64_t size = views[2].shape.size[dim], position = number % index_items(launch, dim);
    number /= index_items(launch, dim);
    if (dim == launch->settings.dim) {
      item.length = size;
      for (int view = 0; view < 3; view++) item.along[view] = views[view].stride[dim];
    } else if (dim == column_dim(launch)) {
      position *= INDEX_COLUMNS;
      item.width = least(INDEX_COLUMNS, size - position);
      for (int view = 0; view < 3; view++) item.across[view] = views[view].stride[dim];
    }
    for (int view = 0; view < 3; view++) item.start[view] += position * views[view].stride[dim];
  }
  return item;
}

static void follow_index_items(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  void *out = launch->views[0].data;
  const void *x = launch->views[1].data;
  const int64_t *index = launch->views[2].data;
  int64_t size = zl_dtype_size(launch->views[0].dtype);
  for (int64_t number = first; number < end; number++) {
    index_item item = find_index_item(launch, number);
    for (int64_t i = 0; i < item.length; i++) {
      for (int64_t column = 0; column < item.width; column++) {
        int64_t picked = index[item.start[2] + i * item.along[2] + column * item.across[2]];
        int64_t to = item.start[0] + column * item.across[0];
        int64_t from = item.start[1] + column * item.across[1];
        if (launch->kernel == ZL_KERNEL_SCATTER_ADD) {
          ((float *)out)[to + picked * item.along[0]] +=
              ((const float *)x)[from + i * item.along[1]];
        } else if (size == 4) {
          copy_element(out, to + i * item.along[0], x, from + picked * item.along[1], 4);
        } else {
          copy_element(out, to + i * item.along[0], x, from + picked * item.along[1], size);
        }
      }
    }
  }
}

static void run_indexed(const zl_launch *launch, zl_team *team) {
  int64_t count = count_of(&launch->views[2]), items = 1;
  if (count == 0) return;
  for (int dim = 0; dim < launch->views[2].shape.rank; dim++) items *= index_items(launch, dim);
  spread(follow_index_items, launch, items, 16 * (count / items), team);
}

static void embed_rows(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  const zl_view *table = &launch->views[1];
  const int64_t *ids = launch->views[2].data;
  int64_t width = table->shape.size[1];
  for (int64_t i = first; i < end; i++) {
    int64_t row = ids[i] - launch->settings.first;
    if (row < 0 || row >= table->shape.size[0]) continue;
    convert(reals_at(&launch->views[0], i * width).bytes, launch->views[0].dtype,
            (char *)table->data + row * width * zl_dtype_size(table->dtype), table->dtype, width);
  }
}

static void run_embedding(const zl_launch *launch, zl_team *team) {
  spread(embed_rows, launch, count_of(&launch->views[2]), launch->views[1].shape.size[1], team);
}

static void embed_backward_columns(const void *job, int64_t first, int64_t end) {
  const zl_launch *launch = job;
  const zl_view *dtable = &launch->views[0];
  const int64_t *ids = launch->views[2].data;
  int64_t width = dtable->shape.size[1], count = count_of(&launch->views[2]);
  int64_t start = first * INDEX_COLUMNS, stop = least(end * INDEX_COLUMNS, width);
  for (int64_t i = 0; i < count; i++) {
    int64_t row = ids[i] - launch->settings.first;
    if (row < 0 || row >= dtable->shape.size[0]) continue;
    const reals sum = reals_at(dtable, row * width + start);
    compute_reals(ZL_KERNEL_ADD, sum, sum, reals_at(&launch->views[1], i * width + start),
                  stop - start);
  }
}

static void run_embedding_backward(const zl_launch *launch, zl_team *team) {
  spread(embed_backward_columns, launch, divide_up(launch->views[0].shape.size[1], INDEX_COLUMNS),
         count_of(&launch->views[2]) * INDEX_COLUMNS / 2, team);
}
