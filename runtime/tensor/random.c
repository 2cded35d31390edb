#include "tensor/random.h"

#include <xxhash.h>

static const uint64_t first_evaluation = (uint64_t)1 << 40;

void zl_random_seed(zl_runtime *runtime, uint64_t seed) {
  runtime->random = (zl_random){.seed = seed, .replica = runtime->random.replica};
}

zl_draw zl_random_draw(zl_runtime *runtime, bool per_sample) {
  zl_random *random = &runtime->random;
  if (!per_sample && !random->in_micro_batch) return (zl_draw){random->seed, random->draws++};
  const uint64_t key[] = {random->step,
                          random->in_micro_batch ? random->micro_batch : (uint64_t)random->replica,
                          random->ordinal++};
  return (zl_draw){random->seed, XXH3_64bits(key, sizeof key)};
}

uint64_t zl_random_deal(zl_runtime *runtime, int64_t count) {
  uint64_t *dealt = runtime->recording ? &runtime->random.dealt : &runtime->random.evaluated;
  *dealt += count;
  return *dealt - count + (runtime->recording ? 0 : first_evaluation);
}

zl_random zl_random_enter(zl_runtime *runtime, uint64_t micro_batch) {
  const zl_random outer = runtime->random;
  runtime->random.micro_batch = micro_batch;
  runtime->random.ordinal = 0;
  runtime->random.in_micro_batch = true;
  return outer;
}

void zl_random_leave(zl_runtime *runtime, const zl_random *outer) {
  runtime->random.micro_batch = outer->micro_batch;
  runtime->random.ordinal = outer->ordinal;
  runtime->random.in_micro_batch = outer->in_micro_batch;
}

void zl_random_next_step(zl_runtime *runtime) {
  runtime->random.step++;
  runtime->random.ordinal = runtime->random.dealt = 0;
}
