// Batches of matrix products.
#pragma once

#include "families.h"

namespace zl {

using matrices = zl_matrices;
using product_shape = zl_product_shape;

inline matrices transpose(matrices batch) {
  batch.transposed = !batch.transposed;
  return batch;
}

// out <- a b, or with `accumulate` out += a b, summed in float32. out is not transposed.
zl_status multiply(const zl_cuda_context &context, matrices out, matrices a, matrices b,
                   product_shape shape, bool accumulate);

} // namespace zl
