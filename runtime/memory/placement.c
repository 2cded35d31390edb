// Deciding what leaves the compute tier and what comes back early, on the policy's advice.

#include "memory/manager.h"

enum { MOST_UPCOMING = 64 };

// Small buffers free little for the cost of a transfer, so they are offered only after the rest.
enum { SMALL_BYTES = 16384, MOST_SMALL_CANDIDATES = 256 };

static zl_buffer *buffer_of(zl_candidate *candidate) {
  return (zl_buffer *)candidate;
}

static zl_request request_for(zl_memory *memory, int64_t bytes) {
  const zl_chapter *chapter = zl_history_current(&memory->history);
  const int64_t remaining = chapter->known.uses.count - chapter->shapes.cursor;
  const bool warmup = chapter->known.uses.count == 0;
  const int64_t coming =
      remaining > 0 ? chapter->known.uses.items[chapter->shapes.cursor].other_bytes : 0;
  return (zl_request){
      .tier = memory->backend->tier,
      .bytes = bytes,
      .free = zl_free_bytes(memory) + memory->leaving,
      .capacity = memory->stats.capacity,
      .now = memory->history.now,
      .iteration_end = warmup ? ZL_NEVER : memory->history.now + remaining,
      .warmup = warmup,
      .other_growth = zl_max(0, coming - memory->live[ZL_KIND_ACTIVATION]),
  };
}

typedef enum resort { FIRST_RESORT, SMALL_RESORT, LAST_RESORT } resort;

static resort resort_of(const zl_buffer *buffer) {
  return buffer->spared                     ? LAST_RESORT
         : buffer->seen.bytes < SMALL_BYTES ? SMALL_RESORT
                                            : FIRST_RESORT;
}

static zl_status list_candidates(zl_memory *memory, resort wanted) {
  memory->candidates.count = 0;
  for (int64_t i = 0; i < memory->addressed.count; i++) {
    zl_buffer *buffer = memory->addressed.items[i];
    if (buffer->pins > 0 || buffer->leaving || resort_of(buffer) != wanted) continue;
    ZL_TRY(ZL_RESERVE(memory->candidates, 1));
    zl_history_next_use(&memory->history, buffer);
    ZL_PUSH(memory->candidates) = &buffer->seen;
    if (wanted == SMALL_RESORT && memory->candidates.count == MOST_SMALL_CANDIDATES) break;
  }
  return ZL_OK;
}

// Not for the manager above, which is in the middle of a move.
static bool can_reclaim(const zl_memory *memory) {
  return memory->reclaimer && !memory->upper;
}

static bool has_absent(const zl_memory *memory) {
  bool found = false;
  for (zl_kind kind = 0; kind < ZL_KIND_COUNT; kind++) found |= memory->absent[kind] > 0;
  return found;
}

// Starts evictions until `bytes` will be free, or the policy offers no victim that can wait until
// after `horizon`. With a horizon of 0 the room is needed now.
static zl_status evict_for(zl_memory *memory, int64_t bytes, int64_t horizon) {
  if (zl_free_bytes(memory) + memory->leaving >= bytes) return ZL_OK;
  // Any garbage is worth collecting while that may keep the job off the disk altogether.
  const int64_t worth = has_absent(memory) ? memory->stats.capacity / 32 : 1;
  if (can_reclaim(memory)) memory->reclaimer(memory->reclaimer_context, worth);
  while (zl_free_bytes(memory) + memory->leaving < bytes && memory->policy) {
    ZL_TRY(list_candidates(memory, FIRST_RESORT));
    for (resort next = SMALL_RESORT; next <= LAST_RESORT && horizon == 0; next++) {
      if (memory->candidates.count == 0) ZL_TRY(list_candidates(memory, next));
    }
    if (memory->candidates.count == 0) break;
    const zl_request request = request_for(memory, bytes);
    int choice = -1;
    ZL_TRY(memory->policy->victim(memory->policy, memory->candidates.items,
                                  (int)memory->candidates.count, &request, &choice));
    if (choice < 0 || memory->candidates.items[choice]->next_use <= horizon) break;
    ZL_TRY(zl_buffer_evict(buffer_of(memory->candidates.items[choice])));
  }
  return ZL_OK;
}

static zl_status keep_room(zl_memory *memory, int64_t bytes) {
  if (!memory->policy || !memory->policy->room || memory->upper) return ZL_OK;
  const zl_request request = request_for(memory, bytes);
  int64_t room = 0;
  ZL_TRY(memory->policy->room(memory->policy, &request, &room));
  return evict_for(memory, bytes + room, memory->history.now);
}

// Nothing else paces the collector by a device's bytes. So garbage only fills room that the job has
// needed before, and a step that repeats itself collects about once.
static void reclaim_before_new_peak(zl_memory *memory, int64_t bytes) {
  const zl_tier_stats *tier = zl_compute_tier(memory);
  if (memory->lower && can_reclaim(memory) && tier->used + bytes > tier->peak)
    memory->reclaimer(memory->reclaimer_context, zl_max(tier->used / 256, ZL_LEAST_GARBAGE));
}

zl_status zl_make_room(zl_memory *memory, int64_t bytes) {
  reclaim_before_new_peak(memory, bytes);
  if (memory->pinned > memory->stats.capacity) {
    if (can_reclaim(memory)) memory->reclaimer(memory->reclaimer_context, 0);
    zl_budget_shrink_reserve(memory);
  }
  if (memory->pinned > memory->stats.capacity) return zl_budget_exceeded(memory, bytes, false);
  ZL_TRY(keep_room(memory, bytes));
  for (bool collected = false; zl_free_bytes(memory) < bytes;) {
    ZL_TRY(evict_for(memory, bytes, 0));
    if (zl_free_bytes(memory) >= bytes) break;
    zl_buffer *leaving = memory->moving;
    while (leaving && !leaving->leaving) leaving = leaving->next_moving;
    if (leaving) {
      ZL_TRY(zl_moves_await(leaving));
    } else if (!collected && can_reclaim(memory)) {
      memory->reclaimer(memory->reclaimer_context, 0);
      collected = true;
    } else {
      return zl_budget_exceeded(memory, bytes, true);
    }
  }
  return ZL_OK;
}

zl_status zl_evict_more(zl_memory *memory, int64_t bytes, bool *evicted) {
  const int64_t free = zl_free_bytes(memory);
  ZL_TRY(evict_for(memory, zl_max(free, 0) + zl_max(bytes, zl_compute_tier(memory)->used / 16), 0));
  ZL_TRY(zl_memory_settle(memory));
  *evicted = zl_free_bytes(memory) > free;
  return ZL_OK;
}

static bool is_overcommitted(zl_memory *memory) {
  const zl_chapter *chapter = zl_history_current(&memory->history);
  return zl_max(chapter->known.peak_live, chapter->recording.peak_live) > memory->stats.capacity;
}

bool zl_memory_is_spilling(zl_memory *memory, zl_kind kind) {
  return memory->absent[kind] > 0 || is_overcommitted(memory);
}

typedef struct outlook {
  zl_candidate *upcoming[MOST_UPCOMING]; // on disk, in order of need
  int count;
  int64_t growth;  // the most that new buffers will take, less those that die meanwhile
  int64_t horizon; // the last use looked at
} outlook;

static outlook survey(zl_memory *memory, int64_t window) {
  zl_history *history = &memory->history;
  zl_chapter *chapter = zl_history_current(history);
  const zl_log *log = zl_history_upcoming(chapter);
  // In warm-up nothing is known, except that the next uses will want some room.
  outlook ahead = {.growth = log->uses.count == 0 ? window / 2 : 0, .horizon = history->now};
  int64_t net = 0;
  int64_t loads = 0;
  memory->looks++;
  for (int64_t step = 0; step < zl_min(memory->backend->grain.uses_ahead, log->uses.count);
       step++) {
    const int64_t use = (chapter->shapes.cursor + step) % log->uses.count;
    int64_t dying = 0;
    for (int64_t i = log->uses.items[use].first_touch;
         i < log->touches.count && log->touches.items[i].use == use; i++) {
      const zl_touch *touch = &log->touches.items[i];
      zl_buffer *buffer = zl_history_holder(history, chapter->keys.known.items[i]);
      const bool first_seen = buffer && buffer->looked != memory->looks;
      if (buffer) buffer->looked = memory->looks;
      const bool wanted = !touch->birth && first_seen && (!buffer->address || buffer->prefetched);
      if (touch->birth) net += touch->bytes;
      if (wanted) loads += buffer->seen.bytes;
      if (loads + zl_max(ahead.growth, net) > window || ahead.count == MOST_UPCOMING) return ahead;
      ahead.growth = zl_max(ahead.growth, net);
      if (wanted && !buffer->address && buffer->born && !buffer->withheld) {
        zl_history_next_use(history, buffer);
        ahead.upcoming[ahead.count++] = &zl_buffer_retain(buffer)->seen;
      }
      if (touch->death) dying += touch->bytes;
    }
    net -= dying;
    ahead.horizon++;
  }
  return ahead;
}

// A load that has no room yet is started at a later use, once the writes begun here are done.
static zl_status act_on(zl_memory *memory, outlook *ahead) {
  zl_policy *policy = memory->policy;
  if (!policy->prefetch) ahead->count = 0;
  if (ahead->count > 0) {
    const zl_request request = request_for(memory, 0);
    ZL_TRY(policy->prefetch(policy, ahead->upcoming, &ahead->count, &request));
  }
  int64_t waiting = 0;
  for (int i = 0; i < ahead->count; i++) {
    zl_buffer *buffer = buffer_of(ahead->upcoming[i]);
    if (buffer->address) continue;
    ZL_TRY(evict_for(memory, waiting + buffer->seen.bytes, ahead->horizon + 1));
    if (waiting > 0 || zl_free_bytes(memory) < buffer->seen.bytes) {
      waiting += buffer->seen.bytes;
      continue;
    }
    const zl_status status = zl_bring_in(buffer, memory->stats.capacity);
    if (status == ZL_NO_MEMORY) break; // the use itself will try harder
    ZL_TRY(status);
    buffer->prefetched = true;
  }
  return is_overcommitted(memory) ? evict_for(memory, waiting + ahead->growth, ahead->horizon + 1)
                                  : ZL_OK;
}

zl_status zl_look_ahead(zl_memory *memory) {
  if (!memory->policy || !(has_absent(memory) || is_overcommitted(memory))) return ZL_OK;
  // Looking further than a third of the capacity would push out what is needed sooner.
  const outlook ahead =
      survey(memory, zl_min(memory->stats.capacity / 3, memory->backend->grain.bytes_ahead));
  outlook chosen = ahead;
  const zl_status status = act_on(memory, &chosen);
  // They were retained because making room may collect garbage.
  for (int i = 0; i < ahead.count; i++) zl_buffer_release(buffer_of(ahead.upcoming[i]));
  return status;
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
