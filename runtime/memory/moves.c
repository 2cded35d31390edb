// Moving buffers between the compute tier and the one below.
#include <string.h>

#include "memory/manager.h"

static void count_in(zl_tier_stats *tier, zl_kind kind, int64_t bytes) {
  tier->used += bytes;
  tier->bytes[kind] += bytes;
  tier->peak = zl_max(tier->peak, tier->used);
  tier->peak_bytes[kind] = zl_max(tier->peak_bytes[kind], tier->bytes[kind]);
}

void zl_account(zl_buffer *buffer, int sign) {
  zl_memory *memory = buffer->memory;
  const zl_kind kind = buffer->seen.kind;
  const int64_t bytes = sign * buffer->seen.bytes;
  if (buffer->address) count_in(zl_compute_tier(memory), kind, bytes);
  if (buffer->disk_offset >= 0) count_in(&memory->stats.tiers[ZL_TIER_DISK], kind, bytes);
  if (buffer->born) memory->live[kind] += bytes;
  if (buffer->born && (!buffer->address || buffer->leaving)) memory->absent[kind] += bytes;
  if (buffer->leaving) memory->leaving += bytes;
  buffer->seen.tier = zl_tier_of(buffer);
  buffer->seen.changed = true;
  if (sign > 0) zl_observe_place(buffer);
}

static void set_leaving(zl_buffer *buffer, bool leaving) {
  zl_account(buffer, -1);
  buffer->leaving = leaving;
  zl_account(buffer, 1);
}

// Where the buffer is, or belongs, among those that have an address.
static zl_buffer **place_of(const zl_buffer *buffer) {
  zl_buffer **low = buffer->memory->addressed.items;
  for (zl_buffer **high = low + buffer->memory->addressed.count; low < high;) {
    zl_buffer **middle = low + (high - low) / 2;
    if ((*middle)->seen.id < buffer->seen.id) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The list has room for it.
static void set_address(zl_buffer *buffer, void *address) {
  zl_memory *memory = buffer->memory;
  zl_buffer **place = place_of(buffer);
  const int64_t later = memory->addressed.items + memory->addressed.count - place;
  if (address) {
    memmove(place + 1, place, later * sizeof(zl_buffer *));
    *place = buffer;
  } else {
    memmove(place, place + 1, (later - 1) * sizeof(zl_buffer *));
  }
  memory->addressed.count += address ? 1 : -1;
  buffer->address = address;
}

static void free_address(zl_buffer *buffer) {
  zl_memory *memory = buffer->memory;
  zl_allocator *allocator = memory->allocator;
  const zl_event last_kernel = buffer->used[ZL_LANE_COMPUTE];
  if (zl_is_device(memory) && last_kernel.ticket > memory->fence.ticket)
    memory->fence = last_kernel;
  zl_account(buffer, -1);
  if (buffer->address) {
    allocator->free(allocator, buffer->address, buffer->seen.bytes);
    set_address(buffer, NULL);
  }
  buffer->leaving = buffer->prefetched = false;
  zl_account(buffer, 1);
}

void zl_make_dirty(zl_buffer *buffer) {
  if (buffer->seen.dirty) return;
  zl_account(buffer, -1);
  buffer->memory->below->forget(buffer);
  buffer->seen.dirty = true;
  zl_account(buffer, 1);
}

static void list(zl_buffer *buffer) {
  if (buffer->listed) return;
  buffer->listed = true;
  buffer->next_moving = NULL;
  *buffer->memory->moving_end = buffer;
  buffer->memory->moving_end = &buffer->next_moving;
}

void zl_count_move(const zl_buffer *buffer, bool out) {
  zl_memory *memory = buffer->memory;
  *(out ? &memory->stats.stores : &memory->stats.loads) += 1;
  *(out ? &memory->stats.bytes_written : &memory->stats.bytes_read) += buffer->seen.bytes;
}

void zl_set_motion(zl_buffer *buffer, zl_motion motion) {
  buffer->motion = motion;
  list(buffer);
}

// A device's kernels run far behind, and in order: its next kernel may reuse an address at once,
// and any other lane waits for the fence.
static zl_lane first_awaited_lane(const zl_buffer *buffer) {
  return zl_is_device(buffer->memory) ? ZL_LANE_COLLECTIVES : ZL_LANE_COMPUTE;
}

static bool is_idle(const zl_buffer *buffer) {
  for (zl_lane lane = first_awaited_lane(buffer); lane < ZL_LANE_HOST; lane++) {
    if (!zl_event_happened(buffer->used[lane])) return false;
  }
  return buffer->motion == ZL_STILL;
}

zl_status zl_buffer_evict(zl_buffer *buffer) {
  if (!buffer->address || buffer->pins > 0 || buffer->leaving) return ZL_OK;
  if (buffer->seen.dirty) ZL_TRY(buffer->memory->below->store(buffer));
  buffer->memory->stats.evictions++;
  if (is_idle(buffer)) {
    free_address(buffer);
  } else {
    set_leaving(buffer, true);
    list(buffer);
  }
  zl_buffer_check(buffer);
  return ZL_OK;
}

zl_status zl_bring_in(zl_buffer *buffer, int64_t limit) {
  zl_memory *memory = buffer->memory;
  void *address = NULL;
  ZL_TRY(ZL_RESERVE(memory->addressed, 1));
  ZL_TRY(memory->allocator->allocate(memory->allocator, buffer->seen.bytes, limit, &address));
  if (zl_is_device(memory)) buffer->used[ZL_LANE_COMPUTE] = memory->fence;
  zl_account(buffer, -1);
  set_address(buffer, address);
  buffer->born = true;
  zl_account(buffer, 1);
  const zl_status status = buffer->seen.dirty ? ZL_OK : memory->below->load(buffer);
  if (status != ZL_OK) free_address(buffer);
  zl_buffer_check(buffer);
  return status;
}

void zl_stay(zl_buffer *buffer) {
  if (buffer->leaving) set_leaving(buffer, false);
}

void zl_discard(zl_buffer *buffer) {
  free_address(buffer);
  zl_make_dirty(buffer);
  zl_account(buffer, -1);
  buffer->born = false;
}

static void destroy(zl_buffer *buffer) {
  zl_discard(buffer);
  free(buffer->name);
  free(buffer);
}

void zl_retire(zl_buffer *buffer) {
  zl_account(buffer, -1);
  buffer->born = false;
  buffer->leaving = buffer->address != NULL;
  zl_account(buffer, 1);
  if (!buffer->listed && (!buffer->address || buffer->memory->stopped || is_idle(buffer))) {
    destroy(buffer);
  } else {
    list(buffer);
    zl_buffer_check(buffer);
  }
}

// A buffer whose move failed is left where it was, so nothing is lost.
static void finish_transfer(zl_buffer *buffer) {
  const bool write = buffer->motion == ZL_STORING;
  buffer->motion = ZL_STILL;
  if (!buffer->error || buffer->references == 0) return;
  buffer->memory->failed_errno = buffer->error;
  buffer->memory->failed_write = write;
  if (write) {
    zl_stay(buffer);
    zl_make_dirty(buffer);
  } else {
    free_address(buffer);
  }
}

// A host that is far ahead leaves thousands moving. The whole list is then walked less often, so
// that the cost for each poll is fixed, and meanwhile only as far as `awaited`.
static void poll(zl_memory *memory, const zl_buffer *awaited) {
  enum { MOVING_PER_POLL = 64 };
  const bool is_whole = --memory->polls_to_skip < 0;
  int64_t unfinished = 0;
  zl_buffer **link = &memory->moving;
  while (*link && (is_whole || awaited)) {
    zl_buffer *buffer = *link;
    if (buffer == awaited) awaited = NULL;
    if (buffer->motion != ZL_STILL && zl_event_happened(buffer->moved)) finish_transfer(buffer);
    if (buffer->leaving && is_idle(buffer)) free_address(buffer);
    zl_buffer_check(buffer);
    if (buffer->motion != ZL_STILL || buffer->leaving) {
      link = &buffer->next_moving;
      unfinished++;
      continue;
    }
    *link = buffer->next_moving;
    buffer->listed = false;
    if (buffer->references == 0) destroy(buffer);
  }
  if (!*link) memory->moving_end = link;
  if (is_whole) memory->polls_to_skip = unfinished / MOVING_PER_POLL;
}

void zl_moves_poll(zl_memory *memory) {
  poll(memory, NULL);
}

zl_status zl_moves_failure(zl_memory *memory) {
  const int error = memory->failed_errno;
  if (!error) return ZL_OK;
  memory->failed_errno = 0;
  return zl_fail(ZL_IO, "cannot %s the spill file in %s: %s",
                 memory->failed_write ? "write" : "read", memory->disk->folder, strerror(error));
}

zl_status zl_moves_await(zl_buffer *buffer) {
  zl_memory *memory = buffer->memory;
  zl_stream_hasten(memory->backend->compute); // it can run while the buffer moves
  const double began = memory->disk->seconds(memory->disk);
  if (buffer->motion != ZL_STILL) ZL_TRY(zl_observe_wait(buffer, buffer->moved));
  for (zl_lane lane = first_awaited_lane(buffer); lane < ZL_LANE_HOST && buffer->leaving; lane++)
    ZL_TRY(zl_observe_wait(buffer, buffer->used[lane]));
  memory->stats.stall_seconds += memory->disk->seconds(memory->disk) - began;
  poll(memory, buffer);
  return zl_moves_failure(memory);
}

zl_buffer *zl_first_leaving(const zl_memory *memory) {
  zl_buffer *buffer = memory->moving;
  while (buffer && !buffer->leaving) buffer = buffer->next_moving;
  return buffer;
}

zl_status zl_memory_settle(zl_memory *memory) {
  while (memory->moving) ZL_TRY(zl_moves_await(memory->moving));
  return memory->lower ? zl_memory_settle(memory->lower) : zl_moves_failure(memory);
}

void zl_moves_abandon(zl_memory *memory) {
  memory->stopped = true;
  if (memory->lower) memory->lower->stopped = true;
  while (memory->moving) {
    zl_buffer *buffer = memory->moving;
    memory->moving = buffer->next_moving;
    buffer->listed = false;
    if (buffer->references == 0) destroy(buffer);
  }
}
