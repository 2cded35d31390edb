#include "stream.h"

#include <sched.h>

#include "base/clock.h"

// Sleeping wakes late, so short waits spin.
static const double spin_seconds = 2e-3;
static const struct timespec nap = {.tv_nsec = 50000};

static zl_cuda_mark *mark_number(zl_cuda_stream *cuda, uint64_t number) {
  return &cuda->marks[number % ZL_CUDA_MARKS];
}

// Covers all tickets so far. A failure stays with the device, where any wait finds it.
static zl_status add_mark(zl_cuda_stream *cuda) {
  zl_cuda_mark *mark = mark_number(cuda, cuda->mark_count);
  const uint64_t ticket = cuda->issued;
  ZL_TRY(zl_cuda_enter(cuda->device));
  if (!mark->event) {
    ZL_TRY(zl_cuda_check(cuda->device,
                         cudaEventCreateWithFlags(&mark->event, cudaEventDisableTiming),
                         "make an event"));
  }
  ZL_TRY(zl_cuda_check(cuda->device, cudaEventRecord(mark->event, cuda->handle), "go on"));
  cuda->marked = mark->ticket = ticket;
  cuda->mark_count++;
  return ZL_OK;
}

static zl_status cover(zl_cuda_stream *cuda, uint64_t ticket) {
  pthread_mutex_lock(&cuda->mutex);
  const zl_status status = cuda->marked >= ticket ? ZL_OK : add_mark(cuda);
  pthread_mutex_unlock(&cuda->mutex);
  return status;
}

// The copy needs no lock: if its event is recorded again meanwhile, that only marks later work.
static zl_status find_mark(zl_cuda_stream *cuda, uint64_t ticket, zl_cuda_mark *found) {
  ZL_TRY(cover(cuda, ticket));
  pthread_mutex_lock(&cuda->mutex);
  uint64_t first = cuda->mark_count > ZL_CUDA_MARKS ? cuda->mark_count - ZL_CUDA_MARKS : 0;
  for (uint64_t last = cuda->mark_count - 1; first < last;) {
    const uint64_t middle = first + (last - first) / 2;
    if (mark_number(cuda, middle)->ticket < ticket) {
      first = middle + 1;
    } else {
      last = middle;
    }
  }
  *found = *mark_number(cuda, first);
  pthread_mutex_unlock(&cuda->mutex);
  return zl_cuda_enter(cuda->device);
}

static zl_event record(zl_stream *stream) {
  zl_cuda_stream *cuda = (zl_cuda_stream *)stream;
  const uint64_t ticket = ++cuda->issued;
  if (ticket >= cuda->marked + cuda->spacing) cover(cuda, ticket);
  return (zl_event){stream, ticket};
}

static bool reached(zl_stream *stream, uint64_t ticket) {
  zl_cuda_stream *cuda = (zl_cuda_stream *)stream;
  uint64_t finished = cuda->finished;
  zl_cuda_mark mark;
  if (finished >= ticket || cuda->device->failure != ZL_OK) return true;
  if (find_mark(cuda, ticket, &mark) != ZL_OK) return true;
  const cudaError_t error = cudaEventQuery(mark.event);
  if (error == cudaErrorNotReady) {
    cudaGetLastError();
    return false;
  }
  zl_cuda_check(cuda->device, error, "finish its work");
  while (finished < mark.ticket &&
         !atomic_compare_exchange_weak(&cuda->finished, &finished, mark.ticket)) {
  }
  return true;
}

void zl_cuda_pause(double since) {
  if (zl_seconds() < since + spin_seconds) {
    sched_yield();
  } else {
    nanosleep(&nap, NULL);
  }
}

// Polls, so that a failure found by another thread ends the wait. Only a collective can last for
// ever, and the transport's watchdog keeps its deadline.
static zl_status synchronize(zl_stream *stream, uint64_t ticket) {
  const double since = zl_seconds();
  while (!reached(stream, ticket)) zl_cuda_pause(since);
  return zl_cuda_status(((zl_cuda_stream *)stream)->device);
}

static zl_status wait_for(zl_stream *stream, zl_event event) {
  zl_cuda_stream *cuda = (zl_cuda_stream *)stream;
  if (!event.stream || event.stream == stream) return zl_cuda_status(cuda->device);
  if (event.stream->record != record) return zl_event_synchronize(event);
  zl_cuda_stream *other = (zl_cuda_stream *)event.stream;
  uint64_t *awaited = &cuda->awaited[other->number];
  if (other->finished >= event.ticket || *awaited >= event.ticket)
    return zl_cuda_status(cuda->device);
  zl_cuda_mark mark;
  ZL_TRY(find_mark(other, event.ticket, &mark));
  ZL_TRY(cover(cuda, cuda->issued)); // or who waits for earlier work would wait for `event` too
  *awaited = mark.ticket;
  return zl_cuda_check(cuda->device, cudaStreamWaitEvent(cuda->handle, mark.event, 0), "go on");
}

// CUDA cannot take work back, so what has been submitted runs out.
static void close_stream(zl_stream *stream) {
  zl_cuda_stream *cuda = (zl_cuda_stream *)stream;
  if (!cuda->handle) return;
  cudaStreamSynchronize(cuda->handle);
  for (int i = 0; i < ZL_CUDA_MARKS; i++) {
    if (cuda->marks[i].event) cudaEventDestroy(cuda->marks[i].event);
  }
  cudaStreamDestroy(cuda->handle);
  cuda->handle = NULL;
}

zl_status zl_cuda_stream_open(zl_cuda_device *device, int number, int spacing,
                              zl_cuda_stream *stream) {
  stream->stream = (zl_stream){record, wait_for, reached, synchronize, close_stream, NULL};
  stream->device = device;
  stream->number = number;
  stream->spacing = spacing;
  pthread_mutex_init(&stream->mutex, NULL);
  return zl_cuda_check(device, cudaStreamCreateWithFlags(&stream->handle, cudaStreamNonBlocking),
                       "make a stream");
}
