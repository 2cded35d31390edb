// The GPU that a back end runs on, and the first failure of any work on it. One failure serves all
// its streams, since each may have consumed what another left unfinished.
#pragma once

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdatomic.h>

#include "backend/module.h"

typedef struct zl_cuda_device {
  int index;
  struct cudaDeviceProp properties;
  bool may_have_grown;   // set after a call for which CUDA may have taken more of it
  pthread_mutex_t mutex; // held to fail
  _Atomic zl_status failure;
  char message[ZL_MESSAGE_SIZE];
} zl_cuda_device;

// Chooses this rank's GPU and makes it current. There is nothing to close.
zl_status zl_cuda_device_open(const zl_module_host *host, zl_cuda_device *device);

// Does nothing if the device has failed already. Any thread may call this and those below.
void zl_cuda_fail(zl_cuda_device *device, zl_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

// Each of these returns the device's first failure, if any, with its message.

zl_status zl_cuda_status(const zl_cuda_device *device);

// Makes the device current, which CUDA keeps for each thread.
zl_status zl_cuda_enter(zl_cuda_device *device);

// Fails the device if `error` is one. `action` completes "cannot ...".
zl_status zl_cuda_check(zl_cuda_device *device, cudaError_t error, const char *action);
