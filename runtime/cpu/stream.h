// Streams of host tasks.
#pragma once

#include <stddef.h>

#include "backend/stream.h"

typedef enum zl_host_mode {
  ZL_HOST_INLINE,   // each task runs as it is submitted
  ZL_HOST_THREADED, // on a thread of the stream's own
  ZL_HOST_LATE,     // only when something waits for it, so a missing event gives a wrong result
} zl_host_mode;

typedef zl_status zl_host_task(const void *payload);

zl_status zl_host_stream_open(zl_host_mode mode, zl_stream **stream);

// The task gets a copy of the payload.
zl_status zl_host_stream_submit(zl_stream *stream, zl_host_task *task, const void *payload,
                                size_t size);

// Likewise, but an inline stream leaves the task, which cannot fail, until the next is submitted or
// something waits for it. Until then, zl_host_stream_waiting gives its payload, and else NULL.
zl_status zl_host_stream_put_off(zl_stream *stream, zl_host_task *task, const void *payload,
                                 size_t size);
void *zl_host_stream_waiting(zl_stream *stream);

// For a task that polls, and began to at `since`. It shares its core with the kernels, so it
// sleeps between polls unless they are waiting for it. Returns false once the stream is closing.
bool zl_host_stream_pause(zl_stream *stream, double since);
