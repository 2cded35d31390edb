#include "cpu/backend.h"

#include <string.h>

#include "cpu/heap.h"
#include "cpu/kernels.h"
#include "cpu/sequel.h"
#include "cpu/stream.h"

typedef struct cpu_backend {
  zl_backend backend;
  const zl_instruction_set *set;
  zl_allocator allocator;
  zl_heap heap;
  bool late, beside_device;
} cpu_backend;

typedef struct kernel_task {
  zl_cpu_kernel *kernel;
  zl_team *team;
  int threads;
  zl_launch launch, sequel;
} kernel_task;

static zl_status allocate(zl_allocator *allocator, int64_t bytes, int64_t limit, void **address) {
  cpu_backend *cpu = ZL_OWNER(allocator, cpu_backend, allocator);
  ZL_TRY(zl_heap_allocate(&cpu->heap, bytes, limit, address));
  // As floats these bytes are NaN, so whatever reads them too early shows it.
  if (cpu->late) memset(*address, 0xff, bytes);
  return ZL_OK;
}

static void free_memory(zl_allocator *allocator, void *address, int64_t bytes) {
  zl_heap_free(&ZL_OWNER(allocator, cpu_backend, allocator)->heap, address, bytes);
}

static int64_t trim(zl_allocator *allocator, int64_t limit) {
  return zl_heap_trim(&ZL_OWNER(allocator, cpu_backend, allocator)->heap, limit);
}

static zl_status run_kernel(const void *payload) {
  const kernel_task *task = payload;
  zl_team_resize(task->team, task->threads);
  task->kernel(&task->launch, task->team);
  return ZL_OK;
}

// A product that expects a sequel waits for the next launch, to see whether that is one.
static zl_status launch_kernel(zl_backend *backend, const zl_launch *launch) {
  kernel_task *product = zl_host_stream_waiting(backend->compute);
  if (product && zl_is_sequel(&product->launch, launch)) {
    product->sequel = *launch;
    product->launch.sequel = &product->sequel;
    backend->sequels++;
    zl_stream_hasten(backend->compute);
    return ZL_OK;
  }
  const kernel_task task = {zl_cpu_kernel_for(((cpu_backend *)backend)->set, launch), backend->team,
                            backend->threads, .launch = *launch};
  if (!task.kernel) return zl_fail(ZL_INVALID, "the cpu back end has no kernel for this");
  return (zl_awaits_sequel(launch) ? zl_host_stream_put_off : zl_host_stream_submit)(
      backend->compute, run_kernel, &task, sizeof task);
}

static void stop(zl_backend *backend) {
  if (backend->collectives) backend->collectives->close(backend->collectives);
  if (backend->compute) backend->compute->close(backend->compute);
  backend->compute = backend->collectives = NULL;
}

static void close_backend(zl_backend *backend) {
  stop(backend);
  zl_team_close(backend->team);
  zl_heap_close(&((cpu_backend *)backend)->heap);
  free(backend);
}

zl_status zl_cpu_use_instruction_set(zl_backend *backend, const char *name) {
  cpu_backend *cpu = (cpu_backend *)backend;
  ZL_TRY(zl_instruction_set_find(name, &cpu->set));
  backend->variant = cpu->set->name;
  backend->multiplies_bfloat16 = cpu->set->paired != NULL;
  return ZL_OK;
}

static zl_host_mode compute_mode(bool late, bool beside_device) {
  return late ? ZL_HOST_LATE : beside_device ? ZL_HOST_THREADED : ZL_HOST_INLINE;
}

zl_status zl_cpu_run_beside_device(zl_backend *backend, bool beside_device) {
  cpu_backend *cpu = (cpu_backend *)backend;
  if (!cpu->late) {
    zl_stream *compute = NULL;
    ZL_TRY(zl_host_stream_open(compute_mode(false, beside_device), &compute));
    backend->compute->close(backend->compute);
    backend->compute = compute;
  }
  cpu->beside_device = beside_device;
  return ZL_OK;
}

zl_status zl_cpu_run_late(zl_backend *backend, bool late) {
  zl_stream *compute = NULL;
  zl_stream *collectives = NULL;
  ZL_TRY(
      zl_host_stream_open(compute_mode(late, ((cpu_backend *)backend)->beside_device), &compute));
  const zl_status status =
      zl_host_stream_open(late ? ZL_HOST_LATE : ZL_HOST_THREADED, &collectives);
  if (status != ZL_OK) {
    compute->close(compute);
    return status;
  }
  stop(backend);
  backend->compute = compute;
  backend->collectives = collectives;
  ((cpu_backend *)backend)->late = late;
  return ZL_OK;
}

zl_status zl_cpu_open(zl_backend **backend) {
  cpu_backend *cpu = zl_allocate(1, sizeof *cpu);
  if (!cpu) return ZL_NO_MEMORY;
  cpu->allocator = (zl_allocator){.allocate = allocate, .free = free_memory, .trim = trim};
  cpu->backend = (zl_backend){
      .name = "cpu",
      .tier = ZL_TIER_RAM,
      .grain = zl_cpu_grain,
      .threads = 1,
      .team = zl_team_create(),
      .memory = &cpu->allocator,
      .launch = launch_kernel,
      .stop = stop,
      .close = close_backend,
  };
  *backend = &cpu->backend;
  if (!cpu->backend.team) return ZL_NO_MEMORY;
  const char *chosen = getenv("ZLUA_INSTRUCTION_SET");
  if (zl_cpu_use_instruction_set(*backend, chosen && *chosen ? chosen : NULL) != ZL_OK)
    return zl_fail(ZL_INVALID, "ZLUA_INSTRUCTION_SET: %s", zl_message());
  return zl_cpu_run_late(*backend, false);
}
