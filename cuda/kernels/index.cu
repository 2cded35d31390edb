// Kernels that follow indices. One thread makes all the additions to an element, in their order.
#include "layout.h"
#include "packs.h"

namespace zl {
namespace {

enum { OUT, X, INDEX, INDEXED_VIEWS };

// Lines run along the dim that the index picks along.
struct indexed {
  array out, x;
  const int64_t *index;
  layout<INDEXED_VIEWS> dims;
  int64_t lines;
};

template <typename T>
DEVICE void copy_element(array to, int64_t to_offset, array from, int64_t from_offset) {
  ((T *)to.data)[to_offset] = ((const T *)from.data)[from_offset];
}

__global__ void __launch_bounds__(BLOCK) gather(const indexed job) {
  int64_t length = job.dims.size[0];
  for (int64_t item = thread_number(); item < job.lines * length; item += thread_count()) {
    int64_t position = item % length;
    offsets<INDEXED_VIEWS> at = job.dims.locate(item / length, position);
    int64_t from = at.of[X] + (job.index[at.of[INDEX]] - position) * job.dims.stride[0].of[X];
    if (job.out.dtype == ZL_BOOL) {
      copy_element<uint8_t>(job.out, at.of[OUT], job.x, from);
    } else if (job.out.dtype == ZL_INT64) {
      copy_element<int64_t>(job.out, at.of[OUT], job.x, from);
    } else {
      store_one(job.out, at.of[OUT], load_one(job.x, from));
    }
  }
}

__global__ void __launch_bounds__(BLOCK) scatter_add(const indexed job) {
  const int64_t *stride = job.dims.stride[0].of;
  for (int64_t line = thread_number(); line < job.lines; line += thread_count()) {
    offsets<INDEXED_VIEWS> at = job.dims.locate(line, 0);
    for (int64_t i = 0; i < job.dims.size[0]; i++) {
      int64_t picked = job.index[at.of[INDEX] + i * stride[INDEX]];
      ((float *)job.out.data)[at.of[OUT] + picked * stride[OUT]] +=
          load_one(job.x, at.of[X] + i * stride[X]);
    }
  }
}

} // namespace

void run_indexed(const zl_cuda_context &context, const zl_launch &work) {
  const zl_view *views = work.views;
  const zl_shape &shape = views[INDEX].shape;
  indexed job = {
      array_of(views[OUT]), array_of(views[X]), (const int64_t *)views[INDEX].data, {}, 0};
  if (shape.rank == 0) {
    job.dims.size[job.dims.rank++] = 1;
  } else {
    job.dims.add_dim(shape, views, work.settings.dim);
  }
  for (int dim = shape.rank - 1; dim >= 0; dim--) {
    if (dim != work.settings.dim) job.dims.add_dim(shape, views, dim);
  }
  job.lines = job.dims.lines();
  if (work.kernel == ZL_KERNEL_GATHER) {
    launch_threads(context, gather, count_of(views[INDEX]), job);
  } else {
    launch_threads(context, scatter_add, job.lines, job);
  }
}

} // namespace zl
