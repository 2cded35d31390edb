#include "tensor/random.h"

#include <xxhash.h>

#include "tensor/recompute.h"

static const uint64_t first_evaluation = (uint64_t)1 << 40;

void zl_random_seed(zl_random *random, uint64_t seed) {
  *random = (zl_random){.seed = seed, .replica = random->replica};
}

static zl_draw next_draw(zl_random *random, bool per_sample) {
  if (!per_sample && !random->in_micro_batch) return (zl_draw){random->seed, random->draws++};
  const uint64_t key[] = {random->step,
                          random->in_micro_batch ? random->micro_batch : (uint64_t)random->replica,
                          random->ordinal++};
  return (zl_draw){random->seed, XXH3_64bits(key, sizeof key)};
}

zl_draw zl_random_draw(zl_scope *scope, bool per_sample) {
  return zl_segment_draw(scope, next_draw(scope->runtime->context->random, per_sample));
}

uint64_t zl_random_deal(zl_context *context, int64_t count) {
  uint64_t *dealt = context->recording ? &context->random->dealt : &context->random->evaluated;
  *dealt += count;
  return *dealt - count + (context->recording ? 0 : first_evaluation);
}

void zl_random_branch(zl_context *context, uint64_t micro_batch) {
  context->own.random = *context->random;
  context->random = &context->own.random;
  context->random->micro_batch = micro_batch;
  context->random->ordinal = 0;
  context->random->in_micro_batch = true;
}

void zl_random_rejoin(const zl_context *context) {
  if (context->random->in_micro_batch) return;
  zl_random *outer = context->outer->random;
  const uint64_t ordinal = outer->ordinal;
  *outer = *context->random;
  outer->ordinal = ordinal;
}

void zl_random_take_fork(zl_random *random, uint64_t mark, uint64_t number) {
  enum { UNUSED_BITS = 12 }; // so that a Lua number holds it
  const uint64_t key[] = {mark, number};
  random->ordinal = number ? XXH3_64bits(key, sizeof key) >> UNUSED_BITS : mark + 1;
}

void zl_random_next_step(zl_random *random) {
  random->step++;
  random->ordinal = random->dealt = 0;
}
