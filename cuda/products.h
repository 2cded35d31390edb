// Matrix products through cuBLASLt, with the algorithm for each recent shape kept.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/view.h"
#include "base/status.h"

// What NVIDIA advises for Hopper, and more than older cards need.
enum { ZL_PRODUCT_WORKSPACE_BYTES = 32 << 20 };

// A batch of matrices whose rows are contiguous, or with `transposed` their columns.
typedef struct zl_matrices {
  void *data;
  zl_dtype dtype;
  int64_t leading, batch_stride; // from one row (or column) to the next, and one matrix to the next
  bool transposed;
} zl_matrices;

typedef struct zl_product_shape {
  int64_t batches, rows, columns, depth;
} zl_product_shape;

// out <- scale a b + bias, or with `accumulate` out += that, summed in float32.
typedef struct zl_product {
  zl_matrices out, a, b; // out is not transposed
  zl_product_shape shape;
  const void *bias; // NULL, or one for each column, in the dtype of a and b
  float scale;
  bool accumulate;
} zl_product;

typedef struct zl_products zl_products;

// Products run on `stream`. The workspace is borrowed, and aligned to 256 bytes.
zl_status zl_products_open(cudaStream_t stream, void *workspace, zl_products **products);
// NULL may be closed.
void zl_products_close(zl_products *products);

// Queues the product, and sets `taken`, if cuBLASLt has an algorithm for it. That depends only on
// shapes, strides, dtypes and each operand's offset from a multiple of 16 bytes.
zl_status zl_products_submit(zl_products *products, const zl_product *product, bool *taken);

// Makes cuBLASLt load the code that it would load in a job's first step, by products that fill a
// card of `multiprocessors`. They use `scratch`, device memory of ZL_PRODUCT_WORKSPACE_BYTES.
zl_status zl_products_rehearse(zl_products *products, int multiprocessors, void *scratch);
