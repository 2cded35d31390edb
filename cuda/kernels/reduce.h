// Column sums, for the kernels that leave parts of a sum behind.
#pragma once

#include "packs.h"

namespace zl {

// What sum_columns uses of the workspace, from its start.
constexpr int64_t COLUMN_SUM_BYTES = 16 << 20;

// out [slices, columns] <- the sums over the rows of x [slices, rows, columns]
struct column_sums {
  array out;
  array second; // if present, takes the second of two slices in place of `out`
  array x;
  int64_t slices, rows, columns;
};

// One launch.
void sum_columns(const zl_cuda_context &context, const column_sums &job);

} // namespace zl
