#include "tensor/runtime.h"

#include "cpu/backend.h"
#include "tensor/random.h"

static zl_status start(zl_runtime *runtime) {
  ZL_TRY(zl_cpu_open(&runtime->backend));
  ZL_TRY(zl_comm_open(runtime->backend, &runtime->comm));
  zl_random_seed(runtime, 0);
  return zl_memory_open(runtime->backend, &runtime->memory);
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
  if (runtime->backend) runtime->backend->stop(runtime->backend);
  zl_memory_close(runtime->memory);
  zl_comm_close(runtime->comm);
  if (runtime->backend) runtime->backend->close(runtime->backend);
  free(runtime->temporaries.items);
  free(runtime);
}

zl_status zl_runtime_synchronize(zl_runtime *runtime) {
  ZL_TRY(zl_stream_synchronize(runtime->backend->compute));
  return zl_stream_synchronize(runtime->backend->collectives);
}
