#include "tensor/runtime.h"

#include "base/process.h"
#include "cpu/backend.h"
#include "tensor/random.h"

static zl_status start(zl_runtime *runtime) {
  ZL_TRY(zl_cpu_open(&runtime->backend));
  ZL_TRY(zl_comm_open(runtime->backend, &runtime->comm));
  zl_random_seed(runtime, 0);
  ZL_TRY(zl_spill_open(&runtime->disk));
  ZL_TRY(zl_memory_open(runtime->backend, runtime->disk, &runtime->iterations, &runtime->memory));
  zl_dry_init(&runtime->dry, runtime->backend->tier);
  return zl_memory_open(&runtime->dry.backend, &runtime->dry.disk, &runtime->iterations,
                        &runtime->idle_memory);
}

zl_status zl_runtime_open(zl_runtime **runtime) {
  zl_runtime *opened = zl_allocate(1, sizeof *opened);
  if (!opened) return ZL_NO_MEMORY;
  opened->recording = true;
  opened->slab_elements = ZL_SLAB_ELEMENTS;
  const zl_status status = start(opened);
  if (status == ZL_OK) {
    *runtime = opened;
  } else {
    zl_runtime_close(opened);
  }
  return status;
}

void zl_runtime_close(zl_runtime *runtime) {
  zl_spill_close(runtime->disk);
  if (runtime->backend) runtime->backend->stop(runtime->backend);
  zl_memory_close(runtime->memory);
  zl_memory_close(runtime->idle_memory);
  zl_comm_close(runtime->comm);
  if (runtime->backend) runtime->backend->close(runtime->backend);
  free(runtime->temporaries.items);
  free(runtime);
}

zl_status zl_runtime_synchronize(zl_runtime *runtime) {
  ZL_TRY(zl_memory_settle(runtime->memory));
  ZL_TRY(zl_stream_synchronize(runtime->backend->compute));
  return zl_stream_synchronize(runtime->backend->collectives);
}

int64_t zl_runtime_fair_budget(const zl_runtime *runtime) {
  const int64_t share = zl_available_bytes() / zl_comm_cores(runtime->comm).ranks;
  return (share - share / 10 + zl_resident_bytes()) / ZL_MIB *
         ZL_MIB; // a tenth stays with the system
}

static void swap_memories(zl_runtime *runtime) {
  zl_memory *idle = runtime->idle_memory;
  runtime->idle_memory = runtime->memory;
  runtime->memory = idle;
}

zl_status zl_dry_run_begin(zl_runtime *runtime, zl_dry_run *run, int ranks,
                           const zl_dry_rates *rates) {
  if (runtime->backend->dry || runtime->in_backward || runtime->round.group ||
      runtime->segment_run) {
    return zl_fail(
        ZL_INVALID,
        "a dry run cannot start inside another, or inside backward, z.accumulate or z.recompute");
  }
  ZL_TRY(zl_comm_imagine(runtime->comm, &runtime->dry.backend, ranks));
  *run = (zl_dry_run){runtime->backend, runtime->random, runtime->iterations};
  runtime->dry.rates = *rates;
  runtime->backend = &runtime->dry.backend;
  swap_memories(runtime);
  return ZL_OK;
}

void zl_dry_run_end(zl_runtime *runtime, const zl_dry_run *run) {
  zl_memory_reset(runtime->memory);
  swap_memories(runtime);
  zl_comm_imagine(runtime->comm, NULL, 0);
  runtime->backend = run->backend;
  runtime->random = run->random;
  runtime->iterations = run->iterations;
}
