#include "cpu/stream.h"

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/allocate.h"
#include "base/clock.h"
#include "base/thread.h"

// A late stream starts work once this much is queued, which bounds the memory that it holds.
enum { LATE_BACKLOG = 256 };

typedef struct queued_task {
  struct queued_task *next;
  zl_host_task *run;
  alignas(max_align_t) char payload[];
} queued_task;

typedef struct host_stream {
  zl_stream stream;
  zl_host_mode mode;
  uint64_t submitted;
  _Atomic uint64_t finished;
  pthread_t thread;
  pthread_mutex_t mutex; // guards all below
  pthread_cond_t work, progress;
  queued_task *first, *last;
  int waiters;
  bool closing;
  zl_status failure;
  char message[ZL_MESSAGE_SIZE];
} host_stream;

// Called with the mutex held, which it lets go while the task runs.
static void run_first(host_stream *host) {
  queued_task *task = host->first;
  host->first = task->next;
  if (host->failure == ZL_OK && !host->closing) {
    pthread_mutex_unlock(&host->mutex);
    const zl_status status = task->run(task->payload);
    pthread_mutex_lock(&host->mutex);
    host->failure = status;
    if (status != ZL_OK) snprintf(host->message, sizeof host->message, "%s", zl_message());
  }
  free(task);
  host->finished++;
  pthread_cond_broadcast(&host->progress);
}

static void *work(void *argument) {
  host_stream *host = argument;
  pthread_mutex_lock(&host->mutex);
  while (!host->closing) {
    if (host->first) {
      run_first(host);
    } else {
      pthread_cond_wait(&host->work, &host->mutex);
    }
  }
  pthread_mutex_unlock(&host->mutex);
  return NULL;
}

static zl_status synchronize(zl_stream *stream, uint64_t ticket) {
  host_stream *host = (host_stream *)stream;
  pthread_mutex_lock(&host->mutex);
  host->waiters++;
  if (host->finished < ticket) pthread_cond_signal(&host->work);
  while (host->finished < ticket) {
    if (host->mode != ZL_HOST_THREADED) {
      run_first(host);
    } else {
      pthread_cond_wait(&host->progress, &host->mutex);
    }
  }
  host->waiters--;
  const zl_status status = host->failure ? zl_fail(host->failure, "%s", host->message) : ZL_OK;
  pthread_mutex_unlock(&host->mutex);
  return status;
}

static zl_status enqueue(host_stream *host, zl_host_task *task, const void *payload, size_t size) {
  if (host->mode == ZL_HOST_LATE && host->submitted - host->finished >= LATE_BACKLOG) {
    ZL_TRY(synchronize(&host->stream, host->finished + 1));
  }
  queued_task *queued = zl_allocate(1, sizeof *queued + size);
  if (!queued) return ZL_NO_MEMORY;
  queued->run = task;
  memcpy(queued->payload, payload, size);
  pthread_mutex_lock(&host->mutex);
  *(host->first ? &host->last->next : &host->first) = queued;
  host->last = queued;
  host->submitted++;
  pthread_mutex_unlock(&host->mutex);
  pthread_cond_signal(&host->work);
  return ZL_OK;
}

// Only the submitting thread has the events of an inline stream to wait for, so it runs the task.
static void hasten(zl_stream *stream) {
  const host_stream *host = (host_stream *)stream;
  if (host->mode == ZL_HOST_INLINE && host->first) synchronize(stream, host->submitted);
}

zl_status zl_host_stream_submit(zl_stream *stream, zl_host_task *task, const void *payload,
                                size_t size) {
  host_stream *host = (host_stream *)stream;
  if (host->mode != ZL_HOST_INLINE) return enqueue(host, task, payload, size);
  hasten(stream);
  return task(payload);
}

zl_status zl_host_stream_put_off(zl_stream *stream, zl_host_task *task, const void *payload,
                                 size_t size) {
  hasten(stream);
  return enqueue((host_stream *)stream, task, payload, size);
}

void *zl_host_stream_waiting(zl_stream *stream) {
  const host_stream *host = (host_stream *)stream;
  return host->mode == ZL_HOST_INLINE && host->first ? host->first->payload : NULL;
}

static zl_event record(zl_stream *stream) {
  const host_stream *host = (host_stream *)stream;
  const bool is_done = host->mode == ZL_HOST_INLINE && !host->first;
  return is_done ? (zl_event){0} : (zl_event){stream, host->submitted};
}

static zl_status await_event(const void *event) {
  return zl_event_synchronize(*(const zl_event *)event);
}

static zl_status wait_for(zl_stream *stream, zl_event event) {
  if (!event.stream || event.stream == stream) return ZL_OK;
  if (!zl_event_happened(event)) zl_stream_hasten(event.stream);
  if (zl_event_happened(event)) return zl_event_synchronize(event);
  return zl_host_stream_submit(stream, await_event, &event, sizeof event);
}

static bool reached(zl_stream *stream, uint64_t ticket) {
  return ((host_stream *)stream)->finished >= ticket;
}

bool zl_host_stream_pause(zl_stream *stream, double since) {
  host_stream *host = (host_stream *)stream;
  const double waited = zl_seconds() - since;
  pthread_mutex_lock(&host->mutex);
  const bool hurry = host->waiters > 0 && waited < 0.05;
  if (!hurry && !host->closing) {
    const double wake = zl_seconds() + fmin(waited / 4, 5e-4);
    const struct timespec until = zl_timespec(wake);
    pthread_cond_clockwait(&host->work, &host->mutex, CLOCK_MONOTONIC, &until);
  }
  const bool open = !host->closing;
  pthread_mutex_unlock(&host->mutex);
  if (hurry) sched_yield();
  return open;
}

static void close_stream(zl_stream *stream) {
  host_stream *host = (host_stream *)stream;
  pthread_mutex_lock(&host->mutex);
  host->closing = true;
  pthread_cond_signal(&host->work);
  pthread_mutex_unlock(&host->mutex);
  if (host->mode == ZL_HOST_THREADED) pthread_join(host->thread, NULL);
  while (host->first) run_first(host);
  pthread_cond_destroy(&host->work);
  pthread_cond_destroy(&host->progress);
  pthread_mutex_destroy(&host->mutex);
  free(host);
}

zl_status zl_host_stream_open(zl_host_mode mode, zl_stream **stream) {
  host_stream *host = zl_allocate(1, sizeof *host);
  if (!host) return ZL_NO_MEMORY;
  host->stream = (zl_stream){record, wait_for, reached, synchronize, close_stream, hasten};
  host->mode = mode;
  pthread_mutex_init(&host->mutex, NULL);
  pthread_cond_init(&host->work, NULL);
  pthread_cond_init(&host->progress, NULL);
  const zl_status status =
      mode == ZL_HOST_THREADED ? zl_thread_start(&host->thread, work, host) : ZL_OK;
  if (status != ZL_OK) {
    free(host);
    return status;
  }
  *stream = &host->stream;
  return ZL_OK;
}
