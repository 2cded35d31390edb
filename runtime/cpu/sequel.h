// A product's sequel is the next launch, if that works on each element of its result, as an
// activation or a residual sum does. It is applied to each tile of the result while that is in the
// cache, and gives the bits that it would have given apart.
#pragma once

#include "backend/kernel.h"

bool zl_awaits_sequel(const zl_launch *launch);
bool zl_is_sequel(const zl_launch *product, const zl_launch *next);
