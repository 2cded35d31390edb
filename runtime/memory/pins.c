// Pins: bringing in the buffers of a use, and ordering its work after what they wait for.
#include <assert.h>

#include "memory/manager.h"

// Returns the bytes that have yet to be brought in for it.
static int64_t add_pin(zl_buffer *buffer) {
  zl_memory *memory = buffer->memory;
  memory->stats.pins++;
  if (zl_buffer_retain(buffer)->pins++ > 0) return 0;
  zl_stay(buffer);
  zl_victims_remove(buffer);
  memory->pinned += buffer->seen.bytes;
  memory->stats.peak_pinned = zl_max(memory->stats.peak_pinned, memory->pinned);
  memory->stats.prefetch_hits += buffer->prefetched;
  memory->stats.misses += buffer->born && !buffer->address;
  buffer->prefetched = false;
  return buffer->address ? 0 : buffer->seen.bytes;
}

static void remove_pin(zl_buffer *buffer) {
  assert(buffer->pins > 0);
  buffer->memory->stats.pins--;
  if (--buffer->pins == 0) buffer->memory->pinned -= buffer->seen.bytes;
}

// In a profile the host waits in the compute stream's place, so that a stall has its own time.
static zl_status await(const zl_buffer *buffer, zl_stream *stream, zl_event event) {
  if (!event.stream) return ZL_OK;
  const bool is_timed = zl_profiling(buffer->memory->backend->profile) &&
                        stream == zl_lane_stream(buffer->memory, ZL_LANE_COMPUTE);
  return stream && !is_timed ? stream->wait(stream, event) : zl_observe_wait(buffer, event);
}

static zl_status make_ready(zl_stream *stream, zl_pin *pin) {
  zl_buffer *buffer = pin->buffer;
  if (buffer->motion == ZL_LOADING || (buffer->motion == ZL_STORING && pin->access == ZL_WRITE))
    ZL_TRY(zl_moves_await(buffer));
  ZL_TRY(zl_moves_failure(buffer->memory));
  pin->address = zl_address_at(buffer->memory->allocator, buffer->address, pin->offset);
  if (pin->access == ZL_READ) return await(buffer, stream, buffer->written);
  for (zl_lane lane = 0; lane < ZL_LANE_HOST; lane++)
    ZL_TRY(await(buffer, stream, buffer->used[lane]));
  zl_make_dirty(buffer);
  return ZL_OK;
}

static zl_status end_loans(const zl_pin *pins, int count) {
  for (int i = 0; i < count; i++) {
    zl_buffer *buffer = pins[i].buffer;
    if (!buffer || pins[i].access != ZL_WRITE || !buffer->used[ZL_LANE_LOANS].stream) continue;
    int64_t own_pins = 0;
    for (int other = 0; other < count; other++) own_pins += pins[other].buffer == buffer;
    ZL_TRY(zl_end_loan(buffer, buffer->pins == own_pins));
  }
  return ZL_OK;
}

// Packed, the allocator takes no more than each buffer needs.
static zl_status allocate_all(zl_memory *memory, const zl_pin *pins, int count, bool packed) {
  for (int i = 0; i < count; i++) {
    zl_buffer *buffer = pins[i].buffer;
    if (!buffer || buffer->address) continue;
    const int64_t least =
        packed ? memory->allocator->trim(memory->allocator, 0) + buffer->seen.bytes : ZL_MAX_SIZE;
    ZL_TRY(zl_bring_in(buffer, zl_min(least, memory->stats.capacity)));
  }
  return ZL_OK;
}

static zl_status evict_own(zl_memory *memory, const zl_pin *pins, int count) {
  zl_status status = ZL_OK;
  for (int i = 0; i < count; i++) {
    if (pins[i].buffer && --pins[i].buffer->pins == 0 && status == ZL_OK)
      status = zl_buffer_evict(pins[i].buffer);
  }
  if (status == ZL_OK) status = zl_memory_settle(memory);
  for (int i = 0; i < count; i++) {
    if (!pins[i].buffer) continue;
    pins[i].buffer->pins++;
    zl_stay(pins[i].buffer);
  }
  return status;
}

// An arena's free bytes may be in pieces. Then more is evicted, and at last the use's own buffers.
static zl_status find_addresses(zl_memory *memory, const zl_pin *pins, int count, int64_t missing) {
  zl_status status = allocate_all(memory, pins, count, false);
  if (!memory->upper && !memory->lower) return status;
  for (bool evicted = true; status == ZL_NO_MEMORY && evicted;) {
    ZL_TRY(zl_evict_more(memory, missing, &evicted));
    if (!evicted) ZL_TRY(evict_own(memory, pins, count));
    status = allocate_all(memory, pins, count, !evicted);
  }
  return status == ZL_NO_MEMORY ? ZL_OVER_BUDGET : status;
}

static zl_status bring_in_all(zl_memory *memory, zl_lane lane, zl_pin *pins, int count,
                              int64_t missing) {
  ZL_TRY(zl_history_begin_use(memory, pins, count));
  ZL_TRY(zl_make_room(memory, missing));
  ZL_TRY(find_addresses(memory, pins, count, missing));
  ZL_TRY(end_loans(pins, count));
  ZL_TRY(zl_look_ahead(memory));
  const double stalled = memory->stats.stall_seconds;
  for (int i = 0; i < count; i++) {
    if (pins[i].buffer) ZL_TRY(make_ready(zl_lane_stream(memory, lane), &pins[i]));
  }
  // Writes that ended during the wait have left room for more loads.
  if (memory->stats.stall_seconds > stalled) ZL_TRY(zl_look_ahead(memory));
  zl_history_end_use(memory);
  zl_observe_levels(memory);
  return ZL_OK;
}

bool zl_memory_has(const zl_memory *memory, const zl_buffer *buffer) {
  return buffer->memory == memory;
}

zl_status zl_memory_pin(zl_memory *memory, zl_lane lane, zl_pin *pins, int count) {
  if (lane >= ZL_LANE_UPDATES && memory->below->pin_for_cpu)
    return memory->below->pin_for_cpu(memory, lane, pins, count);
  zl_reserve_refresh(memory);
  zl_moves_poll(memory);
  ZL_TRY(zl_moves_failure(memory));
  int64_t missing = 0;
  for (int i = 0; i < count; i++) missing += pins[i].buffer ? add_pin(pins[i].buffer) : 0;
  const zl_status status = bring_in_all(memory, lane, pins, count, missing);
  for (int i = 0; i < count && status != ZL_OK; i++) {
    if (pins[i].buffer) remove_pin(pins[i].buffer);
    zl_buffer_release(pins[i].buffer);
  }
  zl_memory_check(memory);
  return status;
}

zl_status zl_memory_unpin(zl_memory *memory, zl_lane lane, const zl_pin *pins, int count) {
  zl_stream *stream = zl_lane_stream(memory, lane);
  const zl_event event = stream ? stream->record(stream) : (zl_event){0};
  zl_status status = ZL_OK;
  for (int i = 0; i < count; i++) {
    zl_buffer *buffer = pins[i].buffer;
    if (!buffer) continue;
    if (stream) buffer->used[lane] = event;
    if (pins[i].access == ZL_WRITE) buffer->written = event;
    remove_pin(buffer);
    if (status == ZL_OK && buffer->pins == 0 && buffer->references > 1)
      status = zl_after_use(buffer);
    zl_buffer_release(buffer);
  }
  zl_memory_check(memory);
  return status;
}
