// Giving a matrix another number of rows, a piece at a time.
#pragma once

#include "tensor/tensor.h"

// A meta matrix that has the first rows of `matrix`, and in any further ones their mean, rounded to
// `rounding`. `matrix` may be meta, and must be floating, whole and not empty.
zl_tensor *zl_resized(zl_scope *scope, zl_tensor *matrix, int64_t rows, zl_dtype rounding);
