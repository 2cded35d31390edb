// The kernels of backend/kernel.h on a CUDA device. Callable from C.
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "../products.h"
#include "backend/kernel.h"

enum { ZL_CUDA_WORKSPACE_BYTES = 64 << 20, ZL_CUDA_COUNTERS = 1024 };

typedef struct zl_cuda_context {
  cudaStream_t stream;
  zl_products *products; // on `stream`, with a workspace of their own
  // Device memory for attention's tiles and for partial sums, aligned to 256 bytes. It holds
  // nothing between launches, and no other stream may use it.
  void *workspace;
  unsigned *counters; // ZL_CUDA_COUNTERS zeros on the device, which each kernel leaves as zeros
} zl_cuda_context;

// Queues the kernel on the context's stream, whose device is current, and does not wait for it.
// Fails if CUDA or cuBLASLt refuses the work.
zl_status zl_cuda_launch(const zl_cuda_context *context, const zl_launch *work);

#ifdef __cplusplus
}
#endif
