#include "stream.h"

#include <sched.h>

#include "base/clock.h"

// Sleeping wakes late, so short waits spin.
static const double spin_seconds = 2e-3;
static const struct timespec nap = {.tv_nsec = 50000};

static zl_status record_next(zl_cuda_stream *cuda) {
  cudaEvent_t *event = &cuda->events[(cuda->recorded + 1) % ZL_CUDA_EVENTS];
  ZL_TRY(zl_cuda_enter(cuda->device));
  if (!*event) {
    ZL_TRY(zl_cuda_check(cuda->device, cudaEventCreateWithFlags(event, cudaEventDisableTiming),
                         "make an event"));
  }
  return zl_cuda_check(cuda->device, cudaEventRecord(*event, cuda->handle), "go on");
}

static zl_event record(zl_stream *stream) {
  zl_cuda_stream *cuda = (zl_cuda_stream *)stream;
  // A failure stays with the device, where any wait finds it.
  if (record_next(cuda) == ZL_OK) cuda->recorded++;
  return (zl_event){stream, cuda->recorded};
}

static uint64_t stand_in(const zl_cuda_stream *cuda, uint64_t ticket) {
  const uint64_t recorded = cuda->recorded;
  return ticket + ZL_CUDA_EVENTS > recorded ? ticket : recorded - ZL_CUDA_EVENTS + 1;
}

// This needs no lock: if another thread records the event meanwhile, it only marks later work.
static bool reached(zl_stream *stream, uint64_t ticket) {
  zl_cuda_stream *cuda = (zl_cuda_stream *)stream;
  uint64_t finished = cuda->finished;
  if (finished >= ticket || cuda->device->failure != ZL_OK) return true;
  if (zl_cuda_enter(cuda->device) != ZL_OK) return true;
  ticket = stand_in(cuda, ticket);
  const cudaError_t error = cudaEventQuery(cuda->events[ticket % ZL_CUDA_EVENTS]);
  if (error == cudaErrorNotReady) {
    cudaGetLastError();
    return false;
  }
  zl_cuda_check(cuda->device, error, "finish its work");
  while (finished < ticket && !atomic_compare_exchange_weak(&cuda->finished, &finished, ticket)) {
  }
  return true;
}

// Polls, so that a failure found by another thread ends the wait.
static zl_status synchronize(zl_stream *stream, uint64_t ticket) {
  const double since = zl_seconds();
  while (!reached(stream, ticket)) {
    if (zl_seconds() < since + spin_seconds) {
      sched_yield();
    } else {
      nanosleep(&nap, NULL);
    }
  }
  return zl_cuda_status(((zl_cuda_stream *)stream)->device);
}

static zl_status wait_for(zl_stream *stream, zl_event event) {
  const zl_cuda_stream *cuda = (zl_cuda_stream *)stream;
  if (!event.stream || event.stream == stream) return zl_cuda_status(cuda->device);
  if (event.stream->record != record) return zl_event_synchronize(event);
  const zl_cuda_stream *other = (zl_cuda_stream *)event.stream;
  if (other->finished >= event.ticket) return zl_cuda_status(other->device);
  ZL_TRY(zl_cuda_enter(cuda->device));
  cudaEvent_t awaited = other->events[stand_in(other, event.ticket) % ZL_CUDA_EVENTS];
  return zl_cuda_check(cuda->device, cudaStreamWaitEvent(cuda->handle, awaited, 0), "go on");
}

// CUDA cannot take work back, so what has been submitted runs out.
static void close_stream(zl_stream *stream) {
  zl_cuda_stream *cuda = (zl_cuda_stream *)stream;
  if (!cuda->handle) return;
  cudaStreamSynchronize(cuda->handle);
  for (int i = 0; i < ZL_CUDA_EVENTS; i++) {
    if (cuda->events[i]) cudaEventDestroy(cuda->events[i]);
  }
  cudaStreamDestroy(cuda->handle);
  cuda->handle = NULL;
}

zl_status zl_cuda_stream_open(zl_cuda_device *device, zl_cuda_stream *stream) {
  stream->stream = (zl_stream){record, wait_for, reached, synchronize, close_stream};
  stream->device = device;
  return zl_cuda_check(device, cudaStreamCreateWithFlags(&stream->handle, cudaStreamNonBlocking),
                       "make a stream");
}
