#include "device.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { OLDEST_CAPABILITY = 8 };

zl_status zl_cuda_status(const zl_cuda_device *device) {
  const zl_status failure = device->failure;
  return failure == ZL_OK ? ZL_OK : zl_fail(failure, "%s", device->message);
}

void zl_cuda_fail(zl_cuda_device *device, zl_status status, const char *format, ...) {
  pthread_mutex_lock(&device->mutex);
  if (device->failure == ZL_OK) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(device->message, sizeof device->message, format, arguments);
    va_end(arguments);
    device->failure = status;
  }
  pthread_mutex_unlock(&device->mutex);
}

zl_status zl_cuda_check(zl_cuda_device *device, cudaError_t error, const char *action) {
  if (error != cudaSuccess) {
    cudaGetLastError();
    zl_cuda_fail(device, ZL_IO, "GPU %d cannot %s: %s", device->index, action,
                 cudaGetErrorString(error));
  }
  return zl_cuda_status(device);
}

static zl_status make_current(zl_cuda_device *device) {
  return zl_cuda_check(device, cudaSetDevice(device->index), "be used");
}

// Asking is cheaper than setting.
zl_status zl_cuda_enter(zl_cuda_device *device) {
  int current = -1;
  const bool is_current = cudaGetDevice(&current) == cudaSuccess && current == device->index;
  return is_current ? zl_cuda_status(device) : make_current(device);
}

static zl_status count_devices(int *count) {
  const cudaError_t error = cudaGetDeviceCount(count);
  if (error == cudaSuccess && *count > 0) return ZL_OK;
  cudaGetLastError();
  if (error == cudaErrorInsufficientDriver || error == cudaErrorStubLibrary) {
    return zl_fail(ZL_INVALID, "there is no NVIDIA driver, or it is too old for CUDA %d",
                   CUDART_VERSION / 1000);
  }
  if (error != cudaSuccess && error != cudaErrorNoDevice)
    return zl_fail(ZL_INVALID, "CUDA cannot start: %s", cudaGetErrorString(error));
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible ? zl_fail(ZL_INVALID, "there is no GPU in CUDA_VISIBLE_DEVICES='%s'", visible)
                 : zl_fail(ZL_INVALID, "the NVIDIA driver finds no GPU");
}

static zl_status choose(const zl_module_host *host, int *index) {
  int count = 0;
  ZL_TRY(count_devices(&count));
  // A launcher may show each rank only its own GPU. If they are all the same one, NCCL says so.
  const bool assigned = count == 1 && getenv("CUDA_VISIBLE_DEVICES");
  if (!assigned && host->local_ranks > count) {
    return zl_fail(ZL_INVALID, "this host has %d ranks but %d GPU%s, and each rank needs its own",
                   host->local_ranks, count, count == 1 ? "" : "s");
  }
  *index = assigned ? 0 : host->local_rank;
  return ZL_OK;
}

zl_status zl_cuda_device_open(const zl_module_host *host, zl_cuda_device *device) {
  *device = (zl_cuda_device){.mutex = PTHREAD_MUTEX_INITIALIZER};
  ZL_TRY(choose(host, &device->index));
  struct cudaDeviceProp *card = &device->properties;
  ZL_TRY(zl_cuda_check(device, cudaGetDeviceProperties(card, device->index), "be identified"));
  if (card->major < OLDEST_CAPABILITY) {
    return zl_fail(ZL_INVALID,
                   "GPU %d (%s) has compute capability %d.%d, and zlua needs %d.0 or newer",
                   device->index, card->name, card->major, card->minor, OLDEST_CAPABILITY);
  }
  return make_current(device);
}
