// Pages for tensors. Faulting in fresh ones costs a fifth of a training step, so freed pages stay
// mapped and serve requests of any size; but only mapped pages count as resident, so a limit on
// them is exact however scattered the free ones are.
#pragma once

#include "base/extents.h"
#include "base/sizes.h"

// Requests of at least ZL_HEAP_SMALL bytes get whole, aligned pages.
enum { ZL_HEAP_PAGE = 4096, ZL_HEAP_SMALL = ZL_HEAP_PAGE };

// All zeros is an empty heap.
typedef struct zl_heap {
  zl_extents spare; // mapped but free
  int64_t used_bytes, peak_used_bytes;
} zl_heap;

// What a request really takes, here and on a device, whose blocks are aligned to 256 bytes.
static inline int64_t zl_heap_footprint(int64_t bytes) {
  return zl_round_up(bytes, bytes < ZL_HEAP_SMALL ? 256 : ZL_HEAP_PAGE);
}

// With no limit: enough slack for a repeating step to settle without mapping again.
static inline int64_t zl_heap_most_held(int64_t peak_used_bytes) {
  return peak_used_bytes + peak_used_bytes / 16 + 4 * ZL_MIB;
}

// Unmaps spare pages until at most `limit` bytes are held in all, and returns how many are.
int64_t zl_heap_trim(zl_heap *heap, int64_t limit);

zl_status zl_heap_allocate(zl_heap *heap, int64_t bytes, int64_t limit, void **address);
void zl_heap_free(zl_heap *heap, void *address, int64_t bytes);
void zl_heap_close(zl_heap *heap);
