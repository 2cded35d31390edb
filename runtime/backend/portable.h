// Marks the arithmetic that the CPU's kernels and a device's both compile.
#pragma once

#ifdef __CUDACC__
#define ZL_PORTABLE static inline __device__
#else
#define ZL_PORTABLE static inline
#endif
