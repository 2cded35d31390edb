// Maps over contiguous operands.
#pragma once

#include "packs.h"

namespace zl {

// The floating views of a kernel that float_results knows, or of SwiGLU. Unused ones are absent.
struct vectors {
  zl_kernel kernel;
  array out[2], in[3];
  int64_t count;
};

// Does nothing and returns false, unless the dtypes, addresses and count allow whole packs.
bool map_whole_vectors(const zl_cuda_context &context, const vectors &job);

} // namespace zl
