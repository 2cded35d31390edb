#include "cpu/sequel.h"

// A smaller result is in the cache anyway.
enum { LEAST_ELEMENTS = 1 << 15 };

static bool is_contiguous(const zl_view *view) {
  int64_t stride = 1;
  for (int dim = view->shape.rank - 1; dim >= 0; stride *= view->shape.size[dim--]) {
    if (view->shape.size[dim] > 1 && view->stride[dim] != stride) return false;
  }
  return true;
}

// An encoded view's bytes are fewer than this counts.
static uintptr_t end_of(const zl_view *view) {
  int64_t count = 1 + view->first + view->blocks.elements;
  for (int dim = 0; dim < view->shape.rank; dim++)
    count += (view->shape.size[dim] - 1) * view->stride[dim];
  const zl_dtype dtype = zl_dtype_is_encoding(view->dtype) ? ZL_FLOAT32 : view->dtype;
  return (uintptr_t)view->data + count * zl_dtype_size(dtype);
}

static bool overlap(const zl_view *a, const zl_view *b) {
  return a->data && b->data && (uintptr_t)a->data < end_of(b) && (uintptr_t)b->data < end_of(a);
}

bool zl_awaits_sequel(const zl_launch *launch) {
  return launch->settings.expects_sequel && is_contiguous(&launch->views[0]) &&
         zl_shape_count(&launch->views[0].shape) >= LEAST_ELEMENTS &&
         launch->views[1].shape.size[2] > 0;
}

bool zl_is_sequel(const zl_launch *product, const zl_launch *next) {
  const zl_kernel kernel = next->kernel;
  if (kernel != ZL_KERNEL_SWIGLU && (kernel < ZL_KERNEL_NEG || kernel > ZL_KERNEL_MINIMUM))
    return false;
  const zl_view *result = &product->views[0];
  bool reads_result = false;
  for (const zl_view *view = next->views; view->data; view++) {
    const bool is_result = view->data == result->data && view->dtype == result->dtype;
    if (view->dtype == ZL_INT64 || !is_contiguous(view) ||
        zl_shape_count(&view->shape) != zl_shape_count(&result->shape) ||
        (!is_result && overlap(view, result)))
      return false;
    reads_result |= is_result && view != next->views;
  }
  for (int input = 1; input < ZL_MAX_VIEWS; input++) {
    if (overlap(&next->views[0], &product->views[input])) return false;
  }
  return reads_result;
}
