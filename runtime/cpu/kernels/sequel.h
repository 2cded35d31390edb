// Applies a product's sequel to a part of its result: see cpu/sequel.h.
#pragma once

#include "cpu/kernels/product.h"
#include "cpu/kernels/swiglu.h"

// To some rows of a product's first columns, which are complete.
static void apply_sequel(const product *part, int64_t row, int64_t rows, int64_t columns) {
  const zl_launch *sequel = part->launch ? part->launch->sequel : NULL;
  if (!sequel) return;
  const zl_view *views = sequel->views;
  const zl_view *last = &views[views[2].data ? 2 : 1];
  const char *result = part->launch->views[0].data;
  int64_t at = (row_of(part->out, row).bytes - result) / zl_dtype_size(part->out.dtype);
  for (; rows > 0; rows--, at += part->out.row_stride) {
    if (sequel->kernel == ZL_KERNEL_SWIGLU) {
      compute_swiglu(views, at, columns);
    } else {
      compute_reals(sequel->kernel, reals_at(&views[0], at), reals_at(&views[1], at),
                    reals_at(last, at), columns);
    }
  }
}
