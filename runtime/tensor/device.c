// Choosing the processor that a runtime computes on.
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/process.h"
#include "cpu/backend.h"
#include "tensor/runtime.h"

static void set_message(const char *text) {
  zl_set_message("%s", text);
}

static zl_status share(void *comm, zl_ranks ranks, void *bytes, int64_t count) {
  zl_group *group = NULL;
  ZL_TRY(zl_comm_group(comm, ranks.size, ranks.stride, &group));
  return zl_group_share_values(group, bytes, count, 0, "start NCCL");
}

static double timeout(void *comm) {
  return zl_heartbeat_limit(zl_comm_heartbeat(comm), ZL_TIMEOUT);
}

static zl_status is_unchecked(void *comm, bool *unchecked) {
  return zl_comm_is_unchecked(comm, unchecked);
}

// Some stays free for NCCL, which takes its buffers before they can be measured.
static int64_t usual_budget(const zl_backend *device) {
  return (device->available - zl_min(device->available / 8, 2 * ZL_GIB)) / ZL_MIB * ZL_MIB;
}

static zl_status load_cuda(zl_runtime *runtime) {
  const zl_cores cores = zl_comm_cores(runtime->comm);
  const int64_t resident = zl_resident_bytes();
  runtime->module_host = (zl_module_host){
      .version = ZL_MODULE_VERSION,
      .local_rank = cores.rank,
      .local_ranks = cores.ranks,
      .owns_process = runtime->owns_process,
      .set_message = set_message,
      .message = zl_message,
      .share = share,
      .timeout = timeout,
      .is_unchecked = is_unchecked,
      .context = runtime->comm,
  };
  ZL_TRY(zl_module_load(runtime->module_path, &runtime->module_host, &runtime->device));
  runtime->device->profile = &runtime->profile;
  runtime->device->host_growth = zl_max(0, zl_resident_bytes() - resident);
  return ZL_OK;
}

static zl_status open_cuda(zl_runtime *runtime) {
  if (!runtime->device) ZL_TRY(load_cuda(runtime));
  if (runtime->device_memory) return ZL_OK;
  ZL_TRY(zl_memory_open(runtime->device, runtime->disk, &runtime->iterations,
                        &runtime->device_memory));
  return zl_memory_set_budget(runtime->device_memory, usual_budget(runtime->device),
                              runtime->device->reserve);
}

zl_status zl_runtime_set_device(zl_runtime *runtime, const char *name) {
  const bool cuda = !strcmp(name, "cuda");
  if (!cuda && strcmp(name, "cpu") != 0)
    return zl_fail(ZL_INVALID, "there is no device '%s'; use cpu or cuda", name);
  runtime->device_chosen = true;
  if (!strcmp(name, runtime->backend->name)) return ZL_OK;
  if (runtime->live_tensors > 0 || runtime->backend->dry) {
    return zl_fail(ZL_INVALID,
                   "tensors have been made on the %s, so it is too late to compute on %s; choose "
                   "the device first",
                   runtime->backend->name, name);
  }
  ZL_TRY(zl_runtime_synchronize(runtime));
  const zl_status status = cuda ? open_cuda(runtime) : ZL_OK;
  if (status != ZL_OK) return zl_fail(status, "cannot compute on cuda: %s", zl_message());
  ZL_TRY(zl_cpu_run_beside_device(runtime->host, cuda));
  zl_memory_stack(runtime->device_memory, runtime->ram, cuda);
  zl_memory_renew_reserve(runtime->ram);
  runtime->backend = cuda ? runtime->device : runtime->host;
  runtime->memory = cuda ? runtime->device_memory : runtime->ram;
  return ZL_OK;
}

// Loading CUDA takes time and hundreds of MiB, so it waits until a program has had its chance to
// say no.
void zl_runtime_choose_device(zl_runtime *runtime) {
  if (runtime->device_chosen) return;
  runtime->device_chosen = true;
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && !*visible) return;
  if (access("/dev/nvidiactl", F_OK) == 0 || access("/dev/dxg", F_OK) == 0)
    zl_runtime_set_device(runtime, "cuda");
}
