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
  const void *function; // as cudaFuncSetAttribute knows it
  int shared_bytes;     // of dynamic shared memory
};

void launch(const Kernel &kernel, dim3 grid, dim3 block, cudaStream_t stream);

// `line` tells one barrier from another.
void synchronize_block(int line);
void synchronize_warp(unsigned mask, int line);
// Returns the `bits` that lane `source` gave.
uint64_t shuffle(unsigned mask, uint64_t bits, unsigned source, int line);
// Once the whole warp has called it, `instruction` runs on each lane's `operands`.
void run_in_warp(void (*instruction)(void *const *lanes), void *operands);
bool any_in_warp(unsigned mask, bool vote, int line);
unsigned lane();
uint64_t atomic_add(void *address, uint64_t value, size_t bytes);

// A place is an offset in this, and must be a multiple of the bytes moved.
char *dynamic_shared_memory();
void read_shared(void *into, int place, size_t bytes);
// A copy, of zeros if `from` is null, happens only when its thread finishes it. Until then the
// place counts as unwritten.
void start_copy(int place, const void *from, size_t bytes);
void finish_copies();

} // namespace emulator
