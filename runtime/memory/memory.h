// The buffer manager. It owns the bytes of every tensor, as a database owns its pages.
//
// A reference keeps a buffer alive. An address is valid only under a pin, and only for work on the
// pin's lane. Unpinning records an event, which other lanes and any reuse of the bytes await.
// A buffer takes no memory before its first pin, and its contents start undefined.
#pragma once

#include "backend/backend.h"

typedef struct zl_memory zl_memory;
typedef struct zl_buffer zl_buffer;

typedef enum zl_kind {
  ZL_KIND_PARAMETER,
  ZL_KIND_GRADIENT,
  ZL_KIND_OPTIMIZER,
  ZL_KIND_ACTIVATION,
  ZL_KIND_COUNT,
} zl_kind;

typedef enum zl_lane {
  ZL_LANE_COMPUTE,
  ZL_LANE_COLLECTIVES,
  ZL_LANE_HOST, // the calling thread, which waits for the bytes
} zl_lane;

typedef enum zl_access { ZL_READ, ZL_WRITE } zl_access;

typedef struct zl_pin {
  zl_buffer *buffer; // a pin without one is passed over
  zl_access access;
  int64_t offset; // in bytes
  char *address;  // of the byte at that offset
} zl_pin;

typedef struct zl_memory_stats {
  int64_t buffers, pins;
  int64_t bytes[ZL_TIER_COUNT][ZL_KIND_COUNT];
  int64_t used[ZL_TIER_COUNT], peak[ZL_TIER_COUNT];
} zl_memory_stats;

zl_status zl_memory_open(zl_backend *backend, zl_memory **memory);
// Call after the back end has stopped, with no buffer alive.
void zl_memory_close(zl_memory *memory);
const zl_memory_stats *zl_memory_get_stats(zl_memory *memory);

zl_status zl_buffer_create(zl_memory *memory, int64_t bytes, zl_kind kind, zl_buffer **buffer);
zl_buffer *zl_buffer_retain(zl_buffer *buffer);
// Never waits. NULL is harmless.
void zl_buffer_release(zl_buffer *buffer);
void zl_buffer_set_kind(zl_buffer *buffer, zl_kind kind);

// One use of several buffers: pins all of them, filling in their addresses, or none.
zl_status zl_memory_pin(zl_memory *memory, zl_lane lane, zl_pin *pins, int count);
void zl_memory_unpin(zl_memory *memory, zl_lane lane, const zl_pin *pins, int count);
