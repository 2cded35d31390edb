// Which random numbers an op gets. They are counted, not generated in turn, so that they depend on
// neither the rank nor the layout.
#pragma once

#include "tensor/scope.h"

void zl_random_seed(zl_random *random, uint64_t seed);

// The next draw. One that is `per_sample`, as a dropout mask is, differs between ranks and between
// micro-batches. Inside a micro-batch all draws are, since each rank sees only some micro-batches.
zl_draw zl_random_draw(zl_scope *scope, bool per_sample);

// Numbers `count` new micro-batches, and returns the first number. Evaluation is numbered apart,
// so that it cannot disturb training.
uint64_t zl_random_deal(zl_context *context, int64_t count);

// Gives a new context the stream of that micro-batch.
void zl_random_branch(zl_context *context, uint64_t micro_batch);
// Once it is over, a seed that was set in it goes on outside.
void zl_random_rejoin(const zl_context *context);

// Starts a series of draws that only the ordinal `mark` and `number` decide. With a number of 0,
// goes on after that ordinal.
void zl_random_take_fork(zl_random *random, uint64_t mark, uint64_t number);

void zl_random_next_step(zl_random *random);
