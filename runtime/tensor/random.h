// Which random numbers an op gets. They are counted, not generated in turn, so that they depend on
// neither the rank nor the layout.
#pragma once

#include "tensor/runtime.h"

void zl_random_seed(zl_runtime *runtime, uint64_t seed);

// The next draw. One that is `per_sample`, as a dropout mask is, differs between ranks and between
// micro-batches. Inside a micro-batch all draws are, since each rank sees only some micro-batches.
zl_draw zl_random_draw(zl_runtime *runtime, bool per_sample);

// Numbers `count` new micro-batches, and returns the first number. Evaluation is numbered apart,
// so that it cannot disturb training.
uint64_t zl_random_deal(zl_runtime *runtime, int64_t count);

// Returns what zl_random_leave needs.
zl_random zl_random_enter(zl_runtime *runtime, uint64_t micro_batch);
void zl_random_leave(zl_runtime *runtime, const zl_random *outer);

void zl_random_next_step(zl_runtime *runtime);
