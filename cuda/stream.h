// A CUDA stream behind zl_stream.
//
// A ticket is only a number. The CUDA events are marks, each of which covers all the tickets before
// it, so the first mark at or after a ticket stands in for it: late, perhaps, but never early. One
// is made every `spacing` tickets, before the stream waits for another, and when a ticket that none
// covers is asked about.
#pragma once

#include "device.h"

enum { ZL_CUDA_MARKS = 1024, ZL_CUDA_STREAMS = 4 };

typedef struct zl_cuda_mark {
  cudaEvent_t event; // made on first use
  uint64_t ticket;
} zl_cuda_mark;

typedef struct zl_cuda_stream {
  zl_stream stream;
  zl_cuda_device *device;
  cudaStream_t handle;
  int number, spacing;
  uint64_t awaited[ZL_CUDA_STREAMS];         // the last ticket of each that its next work follows
  _Atomic uint64_t issued, marked, finished; // tickets; the last as far as the host has seen
  pthread_mutex_t mutex;                     // guards all below
  uint64_t mark_count;
  zl_cuda_mark marks[ZL_CUDA_MARKS]; // a ring of the latest, so that marking never waits
} zl_cuda_stream;

// Fills in a stream that is all zeros. It may be closed even if this fails, and more than once.
// Each of a device's streams has its own `number`, below ZL_CUDA_STREAMS.
zl_status zl_cuda_stream_open(zl_cuda_device *device, int number, int spacing,
                              zl_cuda_stream *stream);

// Passes the time between two polls of a wait that began when zl_seconds was `since`.
void zl_cuda_pause(double since);
