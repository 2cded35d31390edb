// The sizes in which a back end likes its work. They may decide the order of a sum, so they depend
// on the kind of processor alone: never on a budget, the ranks or the model of a card.
#pragma once

#include "base/sizes.h"

typedef struct zl_grain {
  int64_t slab;      // the most elements of a parameter that an op takes at once
  int64_t tile;      // the most logits that the fused head makes at once
  int64_t page;      // the most elements of a chunk that a sum or an update takes at once
  int64_t alignment; // in elements, of a slab in its chunk
  int64_t width;     // a product is slow unless its contiguous sizes are multiples of this
} zl_grain;

// A slab is 10 MiB of float32: GPT-2's largest layer is one, and a few fit in any workable budget.
static const zl_grain zl_cpu_grain = {
    .slab = 2621440, .tile = 2621440, .page = ZL_MAX_SIZE, .alignment = 1, .width = 1};

// Narrower products leave multiprocessors idle, and cost more launches than the host can make.
static const zl_grain zl_gpu_grain = {
    .slab = 1 << 25, .tile = 1 << 26, .page = 1 << 23, .alignment = 128, .width = 8};
