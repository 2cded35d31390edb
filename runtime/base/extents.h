// The free ranges of an address space or a file.
#pragma once

#include <stdbool.h>

#include "base/allocate.h"

typedef struct zl_extent {
  int64_t start, bytes;
} zl_extent;

// All zeros is empty; free(extents.ranges.items) releases it.
typedef struct zl_extents {
  ZL_ARRAY(zl_extent) ranges; // in order, never touching
  int64_t bytes;
} zl_extents;

// Returns false, and leaves the range out, if there is no memory to note it.
bool zl_extents_add(zl_extents *extents, zl_extent range);

// Takes up to `most` bytes from the smallest range that has at least `least`. The result is empty
// if none has.
zl_extent zl_extents_take(zl_extents *extents, int64_t least, int64_t most);
