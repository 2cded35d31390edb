// The lines along the middle dim of [A, N, B].
#pragma once

#include "packs.h"

namespace zl {

struct lines {
  int64_t count, length, stride; // A * B, N and B

  __device__ int64_t start(int64_t line) const {
    return line / stride * length * stride + line % stride;
  }
};

inline lines lines_of(const zl_view &view) {
  const int64_t *size = view.shape.size;
  return {size[0] * size[2], size[1], size[2]};
}

} // namespace zl
