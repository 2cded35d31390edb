// Starts a kernel. The only place that knows whether a device or the specs' emulator runs it.
#pragma once

#include <cuda_runtime.h>

#ifdef ZL_CUDA_EMULATED
#include <functional>

void zl_emulated_launch(const char *name, dim3 grid, dim3 block, cudaStream_t stream,
                        std::function<void()> thread_body);
#endif

// A refusal shows in cudaGetLastError.
template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, cudaStream_t stream,
            Arguments... arguments) {
#ifdef ZL_CUDA_EMULATED
  zl_emulated_launch(__PRETTY_FUNCTION__, grid, block, stream, [=] { kernel(arguments...); });
#else
  // clang-format off
  kernel<<<grid, block, 0, stream>>>(arguments...);
  // clang-format on
#endif
}
