// Meta matrices that take their values from another, when they are filled.
#pragma once

#include "tensor/tensor.h"

// A meta matrix that has the first rows of `matrix`, and in any further ones their mean, rounded to
// `rounding`. `matrix` may be meta, and must be floating, whole and not empty.
zl_tensor *zl_resized(zl_scope *scope, zl_tensor *matrix, int64_t rows, zl_dtype rounding);

// A meta matrix of some rows of a meta one, and of each `step`th column from `column` on. The first
// part to be filled gives `matrix` its values. The rows must be inside it, `step` must divide its
// columns, and `column` must be less than `step`.
zl_tensor *zl_part_of(zl_scope *scope, zl_tensor *matrix, zl_range rows, int64_t column,
                      int64_t step);
