#include "memory/memory.h"

#include <assert.h>

#include "base/allocate.h"
#include "cpu/heap.h"

struct zl_buffer {
  zl_memory *memory;
  int64_t references, pins, bytes;
  zl_kind kind;
  void *address;
  zl_event written, used[ZL_LANE_HOST];
  zl_buffer *next_retired;
};

struct zl_memory {
  zl_backend *backend;
  zl_memory_stats stats;
  zl_buffer *retired; // released, but still in use by work on a stream
};

static zl_stream *stream_of(const zl_memory *memory, zl_lane lane) {
  if (lane == ZL_LANE_HOST) return NULL;
  return lane == ZL_LANE_COMPUTE ? memory->backend->compute : memory->backend->collectives;
}

static void account(const zl_buffer *buffer, int sign) {
  zl_memory_stats *stats = &buffer->memory->stats;
  const zl_tier tier = buffer->memory->backend->tier;
  const int64_t bytes = buffer->address ? sign * zl_heap_footprint(buffer->bytes) : 0;
  stats->bytes[tier][buffer->kind] += bytes;
  stats->used[tier] += bytes;
  stats->peak[tier] = zl_max(stats->peak[tier], stats->used[tier]);
}

static bool is_idle(const zl_buffer *buffer) {
  for (zl_lane lane = 0; lane < ZL_LANE_HOST; lane++) {
    if (stream_of(buffer->memory, lane) && !zl_event_happened(buffer->used[lane])) return false;
  }
  return true;
}

static void destroy(zl_buffer *buffer) {
  zl_backend *backend = buffer->memory->backend;
  account(buffer, -1);
  if (buffer->address) backend->free(backend, buffer->address, buffer->bytes);
  free(buffer);
}

static void reap(zl_memory *memory) {
  for (zl_buffer **link = &memory->retired; *link;) {
    zl_buffer *buffer = *link;
    if (is_idle(buffer)) {
      *link = buffer->next_retired;
      destroy(buffer);
    } else {
      link = &buffer->next_retired;
    }
  }
}

zl_status zl_memory_open(zl_backend *backend, zl_memory **memory) {
  *memory = zl_allocate(1, sizeof **memory);
  if (!*memory) return ZL_NO_MEMORY;
  (*memory)->backend = backend;
  return ZL_OK;
}

void zl_memory_close(zl_memory *memory) {
  if (!memory) return;
  reap(memory);
  free(memory);
}

const zl_memory_stats *zl_memory_get_stats(zl_memory *memory) {
  reap(memory);
  return &memory->stats;
}

zl_status zl_buffer_create(zl_memory *memory, int64_t bytes, zl_kind kind, zl_buffer **buffer) {
  *buffer = zl_allocate(1, sizeof **buffer);
  if (!*buffer) return ZL_NO_MEMORY;
  **buffer =
      (zl_buffer){.memory = memory, .references = 1, .bytes = zl_max(bytes, 1), .kind = kind};
  memory->stats.buffers++;
  return ZL_OK;
}

zl_buffer *zl_buffer_retain(zl_buffer *buffer) {
  buffer->references++;
  return buffer;
}

void zl_buffer_release(zl_buffer *buffer) {
  if (!buffer || --buffer->references > 0) return;
  zl_memory *memory = buffer->memory;
  memory->stats.buffers--;
  if (is_idle(buffer)) {
    destroy(buffer);
  } else {
    buffer->next_retired = memory->retired;
    memory->retired = buffer;
  }
}

void zl_buffer_set_kind(zl_buffer *buffer, zl_kind kind) {
  account(buffer, -1);
  buffer->kind = kind;
  account(buffer, 1);
}

static zl_status await(zl_stream *stream, zl_event event) {
  return stream ? stream->wait(stream, event) : zl_event_synchronize(event);
}

static zl_status prepare(zl_memory *memory, zl_stream *stream, zl_pin *pin) {
  zl_buffer *buffer = pin->buffer;
  if (!buffer->address) {
    reap(memory);
    ZL_TRY(
        memory->backend->allocate(memory->backend, buffer->bytes, ZL_MAX_SIZE, &buffer->address));
    account(buffer, 1);
  }
  pin->address = (char *)buffer->address + pin->offset;
  if (pin->access == ZL_READ) return await(stream, buffer->written);
  for (zl_lane lane = 0; lane < ZL_LANE_HOST; lane++) ZL_TRY(await(stream, buffer->used[lane]));
  return ZL_OK;
}

zl_status zl_memory_pin(zl_memory *memory, zl_lane lane, zl_pin *pins, int count) {
  for (int i = 0; i < count; i++) {
    if (pins[i].buffer) ZL_TRY(prepare(memory, stream_of(memory, lane), &pins[i]));
  }
  for (int i = 0; i < count; i++) {
    if (!pins[i].buffer) continue;
    zl_buffer_retain(pins[i].buffer)->pins++;
    memory->stats.pins++;
  }
  return ZL_OK;
}

void zl_memory_unpin(zl_memory *memory, zl_lane lane, const zl_pin *pins, int count) {
  zl_stream *stream = stream_of(memory, lane);
  const zl_event event = stream ? stream->record(stream) : (zl_event){0};
  for (int i = 0; i < count; i++) {
    zl_buffer *buffer = pins[i].buffer;
    if (!buffer) continue;
    assert(buffer->pins > 0);
    if (stream) buffer->used[lane] = event;
    if (pins[i].access == ZL_WRITE) buffer->written = event;
    buffer->pins--;
    memory->stats.pins--;
    zl_buffer_release(buffer);
  }
}
