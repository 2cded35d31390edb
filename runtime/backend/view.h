// Shapes, and the plain views that kernels work on.
#pragma once

#include "backend/encoding.h"
#include "base/sizes.h"

enum { ZL_MAX_DIMS = 8 };

typedef struct zl_shape {
  int rank;
  int64_t size[ZL_MAX_DIMS];
} zl_shape;

// ZL_SHAPE(2, 3)
#define ZL_SHAPE(...) ((zl_shape){ZL_COUNT(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})

// Elements [first, first + count).
typedef struct zl_range {
  int64_t first, count;
} zl_range;

// The part of a range inside another. If there is none, it is empty and lies within `outer`.
static inline zl_range zl_range_within(zl_range inner, zl_range outer) {
  const int64_t end = outer.first + outer.count;
  const int64_t first = zl_min(zl_max(inner.first, outer.first), end);
  return (zl_range){first, zl_max(0, zl_min(inner.first + inner.count, end) - first)};
}

typedef struct zl_view {
  void *data; // the first element, aligned to its dtype only; NULL if absent or empty
  zl_dtype dtype;
  zl_shape shape;
  int64_t stride[ZL_MAX_DIMS]; // in elements, never negative; means nothing where the size is 1
  // If it is encoded, `data` is a block, and the first element is number `first` from there.
  zl_blocks blocks;
  int64_t first;
} zl_view;

// The product of the sizes from dim `first` up to, but not including, `end`.
static inline int64_t zl_shape_product(const zl_shape *shape, int first, int end) {
  int64_t product = 1;
  for (int dim = first; dim < end; dim++) product *= shape->size[dim];
  return product;
}

static inline int64_t zl_shape_count(const zl_shape *shape) {
  return zl_shape_product(shape, 0, shape->rank);
}

bool zl_shape_equal(const zl_shape *a, const zl_shape *b);

// Refuses negative sizes, and shapes whose bytes would pass ZL_MAX_SIZE.
zl_status zl_shape_check(const zl_shape *shape);

// "[2, 3]"
zl_text zl_shape_text(const zl_shape *shape);
