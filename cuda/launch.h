// Starts a kernel. Only this and kernels/ptx.h know whether a device or the specs' emulator runs
// it.
#pragma once

#include <cuda_runtime.h>

#ifdef ZL_CUDA_EMULATED
#include <functional>

void zl_emulated_launch(const char *name, const void *kernel, dim3 grid, dim3 block,
                        int shared_bytes, cudaStream_t stream, std::function<void()> thread_body);
#endif

// Gives each block `shared_bytes` of dynamic shared memory. A refusal shows in cudaGetLastError.
template <typename... Parameters, typename... Arguments>
void launch_sharing(void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes,
                    cudaStream_t stream, Arguments... arguments) {
  if (shared_bytes > 48 << 10) { // a kernel must ask for more
    cudaFuncSetAttribute((const void *)kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         shared_bytes);
  }
#ifdef ZL_CUDA_EMULATED
  zl_emulated_launch(__PRETTY_FUNCTION__, (const void *)kernel, grid, block, shared_bytes, stream,
                     [=] { kernel(arguments...); });
#else
  // clang-format off
  kernel<<<grid, block, shared_bytes, stream>>>(arguments...);
  // clang-format on
#endif
}

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, cudaStream_t stream,
            Arguments... arguments) {
  launch_sharing(kernel, grid, block, 0, stream, arguments...);
}
