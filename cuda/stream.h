// A CUDA stream behind zl_stream.
#pragma once

#include "device.h"

enum { ZL_CUDA_EVENTS = 1024 };

// Ticket t is events[t % ZL_CUDA_EVENTS] until that is recorded again. The oldest ticket still in
// the ring then stands in for it, which is late but never early, so recording never waits.
typedef struct zl_cuda_stream {
  zl_stream stream;
  zl_cuda_device *device;
  cudaStream_t handle;
  _Atomic uint64_t recorded, finished; // the latter as far as the host has seen
  cudaEvent_t events[ZL_CUDA_EVENTS];  // made on first use
} zl_cuda_stream;

// Fills in a stream that is all zeros. It may be closed even if this fails, and more than once.
zl_status zl_cuda_stream_open(zl_cuda_device *device, zl_cuda_stream *stream);
