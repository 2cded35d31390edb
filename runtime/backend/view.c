#include "backend/view.h"

#include <stdio.h>
#include <string.h>

bool zl_shape_equal(const zl_shape *a, const zl_shape *b) {
  return a->rank == b->rank && !memcmp(a->size, b->size, a->rank * sizeof a->size[0]);
}

zl_status zl_shape_check(const zl_shape *shape) {
  int64_t bytes = zl_dtype_size(ZL_INT64);
  for (int dim = 0; dim < shape->rank; dim++) {
    if (shape->size[dim] < 0) {
      return zl_fail(ZL_INVALID, "shape %s has a negative size", zl_shape_text(shape).chars);
    }
    // A zero must not hide the other sizes, which strides still multiply.
    if (!zl_multiply(bytes, zl_max(shape->size[dim], 1), &bytes)) {
      return zl_fail(ZL_INVALID, "shape %s is too large", zl_shape_text(shape).chars);
    }
  }
  return ZL_OK;
}

zl_text zl_shape_text(const zl_shape *shape) {
  zl_text text = {"["};
  size_t length = 1;
  for (int dim = 0; dim < shape->rank; dim++) {
    length += snprintf(text.chars + length, sizeof text.chars - length, "%s%lld", dim ? ", " : "",
                       (long long)shape->size[dim]);
  }
  text.chars[length] = ']';
  return text;
}
