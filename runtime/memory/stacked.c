// The tier below a device: each buffer's copy is a buffer of RAM's manager, which moves it between
// RAM and the disk by a trace of its own.
#include "cpu/watch.h"
#include "memory/manager.h"

static zl_status make_backing(zl_buffer *buffer) {
  zl_buffer *backing = NULL;
  ZL_TRY(zl_buffer_create(buffer->memory->lower, buffer->seen.bytes, buffer->seen.kind, &backing));
  backing->identity = buffer->identity;
  backing->temporary = buffer->temporary;
  backing->home = buffer->home;
  if (buffer->name) zl_buffer_set_name(backing, buffer->name); // it can do without
  zl_account(buffer, -1);
  buffer->backing = backing;
  buffer->born = true;
  buffer->seen.dirty = false;
  zl_account(buffer, 1);
  return ZL_OK;
}

// A copy is work on a lane like any other, so nothing waits for it but what needs its bytes.
static zl_status copy(zl_buffer *buffer, zl_lane lane, zl_event after) {
  zl_memory *memory = buffer->memory;
  zl_stream *stream = zl_lane_stream(memory, lane);
  const bool up = lane == ZL_LANE_UPLOADS;
  zl_pin pin = {.buffer = buffer->backing, .access = up ? ZL_READ : ZL_WRITE};
  ZL_TRY(zl_memory_pin(memory->lower, lane, &pin, 1));
  zl_status status = after.stream ? stream->wait(stream, after) : ZL_OK;
  if (status == ZL_OK) {
    const zl_profile_mark mark = zl_profile_mark_of(memory->backend->profile, stream);
    status = memory->backend->copy(memory->backend, stream, up ? buffer->address : pin.address,
                                   up ? pin.address : buffer->address, buffer->seen.bytes);
    zl_watch(memory->backend->profile, up ? ZL_PROFILE_UPLOADS : ZL_PROFILE_DOWNLOADS, mark,
             zl_buffer_label(buffer), buffer->seen.bytes);
  }
  buffer->used[lane] = stream->record(stream);
  if (up) buffer->written = buffer->used[lane];
  zl_count_move(buffer, !up);
  return zl_first_failure(status, zl_memory_unpin(memory->lower, lane, &pin, 1));
}

static zl_status upload(zl_buffer *buffer) {
  return copy(buffer, ZL_LANE_UPLOADS, buffer->used[ZL_LANE_COMPUTE]);
}

zl_status zl_buffer_write_back(zl_buffer *buffer) {
  if (!buffer->memory->lower || buffer->backing) return ZL_OK;
  ZL_TRY(make_backing(buffer));
  const zl_status status =
      buffer->address ? copy(buffer, ZL_LANE_DOWNLOADS, buffer->written) : ZL_OK;
  if (status != ZL_OK) zl_make_dirty(buffer);
  return status;
}

static zl_status pin_for_cpu(zl_memory *memory, zl_lane lane, zl_pin *pins, int count) {
  for (int i = 0; i < count; i++) {
    zl_buffer *buffer = pins[i].buffer;
    if (!buffer) continue;
    ZL_TRY(zl_buffer_write_back(buffer));
    if (pins[i].access == ZL_WRITE) {
      if (buffer->pins > 0)
        return zl_fail(
            ZL_INVALID,
            "a tensor cannot be written from the host while z.memory.use has it on the GPU");
      ZL_TRY(zl_buffer_evict(buffer));
      while (buffer->leaving) ZL_TRY(zl_moves_await(buffer));
    }
    pins[i].buffer = buffer->backing;
  }
  return zl_memory_pin(memory->lower, lane, pins, count);
}

// A device's streams can wait for each other, but only the calling thread can wait for the CPU.
static bool can_upload(const zl_buffer *buffer) {
  const zl_event written = buffer->backing->written;
  return buffer->backing->motion != ZL_LOADING &&
         (written.stream != zl_lane_stream(buffer->memory, ZL_LANE_UPDATES) ||
          zl_event_happened(written));
}

static void forget(zl_buffer *buffer) {
  zl_buffer_release(buffer->backing);
  buffer->backing = NULL;
}

const zl_lower_tier zl_ram_tier = {zl_buffer_write_back, upload, can_upload, forget, pin_for_cpu};
