// Where the elements of several views lie: lines of one shape, with strides of each view's own.
#pragma once

#include "threads.h"

namespace zl {

template <int VIEWS>
struct offsets {
  int64_t of[VIEWS];
};

// Dim 0 runs along a line, and the others number the lines, the fastest first.
template <int VIEWS>
struct layout {
  int rank;
  int64_t size[ZL_MAX_DIMS];
  offsets<VIEWS> stride[ZL_MAX_DIMS];

  void add_dim(const zl_shape &shape, const zl_view *views, int dim) {
    size[rank] = shape.size[dim];
    for (int view = 0; view < VIEWS; view++) stride[rank].of[view] = views[view].stride[dim];
    rank++;
  }

  int64_t lines() const {
    int64_t product = 1;
    for (int dim = 1; dim < rank; dim++) product *= size[dim];
    return product;
  }

  __device__ offsets<VIEWS> locate(int64_t line, int64_t position) const {
    offsets<VIEWS> found;
#pragma unroll
    for (int view = 0; view < VIEWS; view++) found.of[view] = position * stride[0].of[view];
    for (int dim = 1; dim < rank; dim++) {
      int64_t rest = dim + 1 < rank ? line / size[dim] : 0;
#pragma unroll
      for (int view = 0; view < VIEWS; view++) {
        found.of[view] += (line - rest * size[dim]) * stride[dim].of[view];
      }
      line = rest;
    }
    return found;
  }
};

} // namespace zl
