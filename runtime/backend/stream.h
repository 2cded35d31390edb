// Streams run work in order; events mark how far one has come.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

typedef struct zl_stream zl_stream;

// A plain value, valid while its stream is open. All zeros is an event that has happened.
typedef struct zl_event {
  zl_stream *stream;
  uint64_t ticket;
} zl_event;

// Once work on a stream has failed, the rest is skipped and every wait on it returns that failure.
struct zl_stream {
  // Marks the work submitted so far.
  zl_event (*record)(zl_stream *stream);
  // Holds back the work submitted from now on until `event`, of any stream, has happened.
  zl_status (*wait)(zl_stream *stream, zl_event event);
  bool (*reached)(zl_stream *stream, uint64_t ticket);
  zl_status (*synchronize)(zl_stream *stream, uint64_t ticket);
  // Abandons the work that has not begun.
  void (*close)(zl_stream *stream);
  // Does the work that it has put off, before another thread has to wait for it. It may be NULL.
  void (*hasten)(zl_stream *stream);
};

static inline void zl_stream_hasten(zl_stream *stream) {
  if (stream && stream->hasten) stream->hasten(stream);
}

static inline bool zl_event_happened(zl_event event) {
  return !event.stream || event.stream->reached(event.stream, event.ticket);
}

static inline zl_status zl_event_synchronize(zl_event event) {
  return event.stream ? event.stream->synchronize(event.stream, event.ticket) : ZL_OK;
}

static inline zl_status zl_stream_synchronize(zl_stream *stream) {
  return zl_event_synchronize(stream->record(stream));
}
