#include "tensor/runtime.h"

#include "base/process.h"
#include "cpu/backend.h"

static zl_status start(zl_runtime *runtime, const void *communicator) {
  ZL_TRY(zl_cpu_open(&runtime->host));
  runtime->host->profile = &runtime->profile;
  ZL_TRY(zl_comm_open(runtime->host, communicator, &runtime->comm));
  runtime->context->random->replica = zl_group_ranks(zl_comm_world(runtime->comm)).rank;
  ZL_TRY(zl_spill_open(&runtime->disk));
  ZL_TRY(zl_memory_open(runtime->host, runtime->disk, &runtime->iterations, &runtime->ram));
  runtime->backend = runtime->host;
  runtime->memory = runtime->real_ram = runtime->ram;
  zl_module_path("cuda", runtime->module_path, sizeof runtime->module_path);
  zl_dry *dry = &runtime->dry;
  zl_dry_init(dry);
  ZL_TRY(zl_memory_open(&dry->host, &dry->disk, &runtime->iterations, &runtime->dry_ram));
  return zl_memory_open(&dry->device, &dry->disk, &runtime->iterations, &runtime->dry_memory);
}

zl_status zl_runtime_open(const void *communicator, zl_runtime **runtime) {
  zl_runtime *opened = zl_allocate(1, sizeof *opened);
  if (!opened) return ZL_NO_MEMORY;
  pthread_mutex_init(&opened->profile.mutex, NULL);
  zl_context_init(&opened->outermost);
  opened->context = &opened->outermost;
  opened->loss_scale = 65536;
  const zl_status status = start(opened, communicator);
  if (status == ZL_OK) {
    *runtime = opened;
  } else {
    zl_runtime_stop(opened);
    zl_runtime_close(opened);
  }
  return status;
}

void zl_runtime_stop(zl_runtime *runtime) {
  runtime->has_stopped = true;
  zl_profile_stop(&runtime->profile);
  zl_spill_close(runtime->disk);
  if (runtime->host) runtime->host->stop(runtime->host); // which may be waiting for the device
  if (runtime->device) runtime->device->stop(runtime->device);
  zl_memory_stop(runtime->device_memory);
  zl_memory_stop(runtime->ram);
  zl_memory_stop(runtime->dry_memory);
  zl_memory_stop(runtime->dry_ram);
  zl_comm_close(runtime->comm);
}

void zl_runtime_close(zl_runtime *runtime) {
  zl_memory_close(runtime->device_memory);
  zl_memory_close(runtime->ram);
  zl_memory_close(runtime->dry_memory);
  zl_memory_close(runtime->dry_ram);
  if (runtime->device) runtime->device->close(runtime->device);
  if (runtime->host) runtime->host->close(runtime->host);
  zl_profile_clear(&runtime->profile);
  free(runtime->temporaries.items);
  free(runtime);
}

zl_status zl_runtime_synchronize(zl_runtime *runtime) {
  ZL_TRY(zl_memory_settle(runtime->memory));
  const zl_backend *backend = runtime->backend;
  zl_stream *const streams[] = {backend->compute, backend->collectives, backend->uploads,
                                backend->downloads, runtime->host->compute};
  for (int i = 0; i < ZL_COUNT(streams); i++) {
    if (streams[i]) ZL_TRY(zl_stream_synchronize(streams[i]));
  }
  return ZL_OK;
}

int64_t zl_runtime_fair_budget(const zl_runtime *runtime) {
  const int64_t share = zl_available_bytes() / zl_comm_cores(runtime->comm).ranks;
  return (share - share / 10 + zl_resident_bytes()) / ZL_MIB *
         ZL_MIB; // a tenth stays with the system
}

zl_status zl_dry_run_begin(zl_runtime *runtime, zl_dry_run *run, int ranks,
                           const zl_dry_rates *rates) {
  if (runtime->backend->dry || zl_runtime_is_midway(runtime)) {
    return zl_fail(
        ZL_INVALID,
        "a dry run cannot start inside another, or inside backward, z.accumulate or z.recompute");
  }
  zl_runtime_choose_device(runtime);
  zl_dry *dry = &runtime->dry;
  ZL_TRY(zl_comm_imagine(runtime->comm, &dry->host, ranks));
  *run = (zl_dry_run){
      runtime->backend,          runtime->host,       runtime->memory,     runtime->ram,
      *runtime->context->random, runtime->iterations, runtime->loss_scale, runtime->clean_steps};
  zl_dry_start(dry, rates);
  dry->host.team = runtime->host->team; // the tokenizer really runs
  dry->host.multiplies_bfloat16 = runtime->host->multiplies_bfloat16;
  zl_memory_stack(runtime->dry_memory, runtime->dry_ram, dry->has_device);
  zl_memory_set_link_rate(runtime->dry_ram, rates->disk_bytes);
  zl_memory_set_link_rate(runtime->dry_memory, rates->link_bytes);
  runtime->host = &dry->host;
  runtime->ram = runtime->dry_ram;
  runtime->backend = dry->has_device ? &dry->device : &dry->host;
  runtime->memory = dry->has_device ? runtime->dry_memory : runtime->dry_ram;
  return ZL_OK;
}

void zl_dry_run_end(zl_runtime *runtime, const zl_dry_run *run) {
  zl_memory_set_policy(runtime->dry_ram, NULL);
  zl_memory_reset(runtime->dry_memory);
  zl_memory_reset(runtime->dry_ram);
  zl_comm_imagine(runtime->comm, NULL, 0);
  runtime->backend = run->backend;
  runtime->host = run->host;
  runtime->memory = run->memory;
  runtime->ram = run->ram;
  *runtime->context->random = run->random;
  runtime->iterations = run->iterations;
  runtime->loss_scale = run->loss_scale;
  runtime->clean_steps = run->clean_steps;
}
