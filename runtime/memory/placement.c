// Making room for a use, and sending buffers home after it.
#include "memory/manager.h"

static zl_status keep_room(zl_memory *memory, int64_t bytes) {
  if (!memory->policy || !memory->policy->room || memory->upper) return ZL_OK;
  const zl_request request = zl_request_for(memory, bytes);
  int64_t room = 0;
  ZL_TRY(memory->policy->room(memory->policy, &request, &room));
  return zl_evict_for(memory, bytes + room, memory->history.now);
}

// Nothing else paces the collector by a device's bytes. So garbage only fills room that the job has
// needed before, and a step that repeats itself collects about once.
static void reclaim_before_new_peak(zl_memory *memory, int64_t bytes) {
  const zl_tier_stats *tier = zl_compute_tier(memory);
  if (zl_is_device(memory) && tier->used + bytes > tier->peak && !zl_has_absent(memory))
    zl_reclaim(memory, zl_max(tier->used / 256, ZL_LEAST_GARBAGE));
}

zl_status zl_make_room(zl_memory *memory, int64_t bytes) {
  reclaim_before_new_peak(memory, bytes);
  if (memory->pinned > memory->stats.capacity) {
    zl_reclaim(memory, 0);
    zl_reserve_shrink(memory);
  }
  if (memory->pinned > memory->stats.capacity) return zl_budget_exceeded(memory, bytes, false);
  ZL_TRY(keep_room(memory, bytes));
  for (bool collected = false; zl_free_bytes(memory) < bytes;) {
    ZL_TRY(zl_evict_for(memory, bytes, 0));
    if (zl_free_bytes(memory) >= bytes) break;
    zl_buffer *leaving = zl_first_leaving(memory);
    if (leaving) {
      ZL_TRY(zl_moves_await(leaving));
    } else if (!collected && zl_reclaim(memory, 0)) {
      collected = true;
    } else {
      return zl_budget_exceeded(memory, bytes, true);
    }
  }
  return ZL_OK;
}

zl_status zl_evict_more(zl_memory *memory, int64_t bytes, bool *evicted) {
  const int64_t free = zl_free_bytes(memory);
  ZL_TRY(
      zl_evict_for(memory, zl_max(free, 0) + zl_max(bytes, zl_compute_tier(memory)->used / 16), 0));
  ZL_TRY(zl_memory_settle(memory));
  *evicted = zl_free_bytes(memory) > free;
  return ZL_OK;
}

zl_status zl_after_use(zl_buffer *buffer) {
  enum { SOON = 4 }; // uses; a buffer needed again by then is not sent home in between
  zl_memory *memory = buffer->memory;
  zl_policy *policy = memory->policy;
  if (!policy || (!policy->home && !policy->after_use)) return ZL_OK;
  const int64_t next_use = zl_history_next_use(&memory->history, buffer);
  const bool computes = !memory->upper; // or else the buffer has the home of the one that it backs
  if (computes && policy->home && buffer->home == ZL_TIER_COUNT &&
      buffer->seen.kind != ZL_KIND_ACTIVATION && !buffer->temporary) {
    ZL_TRY(policy->home(policy, &buffer->seen, &buffer->home));
    if (buffer->backing) buffer->backing->home = buffer->home;
  }
  bool evict = buffer->home > memory->backend->tier && buffer->home < ZL_TIER_COUNT &&
               next_use > memory->history.now + SOON;
  if (!evict && computes && policy->after_use)
    ZL_TRY(policy->after_use(policy, &buffer->seen, &evict));
  return evict ? zl_buffer_evict(buffer) : ZL_OK;
}
