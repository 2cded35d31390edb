// Batches of matrix products, through cuBLAS.
#pragma once

#include "families.h"

namespace zl {

// A batch of matrices whose rows are contiguous, or with `transposed` their columns.
struct matrices {
  void *data;
  zl_dtype dtype;
  int64_t leading, batch_stride; // from one row (or column) to the next, and one matrix to the next
  bool transposed;
};

inline matrices transpose(matrices batch) {
  batch.transposed = !batch.transposed;
  return batch;
}

struct product_shape {
  int64_t batches, rows, columns, depth;
};

// out <- a b, or with `accumulate` out += a b, summed in float32. out is not transposed.
zl_status multiply(const zl_cuda_context &context, matrices out, matrices a, matrices b,
                   product_shape shape, bool accumulate);

} // namespace zl
