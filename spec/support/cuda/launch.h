// What compiled kernels call in the emulator.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace emulator {

struct Kernel {
  const char *name;
  const void *arguments; // copied as bytes, as CUDA does
  size_t argument_bytes;
  void (*run_thread)(const void *arguments);
};

void launch(const Kernel &kernel, dim3 grid, dim3 block, cudaStream_t stream);

// `line` tells one barrier from another.
void synchronize_block(int line);
void synchronize_warp(unsigned mask, int line);
// Returns the `bits` that lane `source` gave.
uint64_t shuffle(unsigned mask, uint64_t bits, unsigned source, int line);
unsigned lane();
uint64_t atomic_add(void *address, uint64_t value, size_t bytes);

} // namespace emulator
