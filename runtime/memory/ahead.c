// Looking along the trace, to start loads and make room before they are needed. One look serves for
// a part of the uses that it covers, so its cost for each use is fixed.
#include <math.h>

#include "memory/manager.h"

// It sees as many bytes as the link moves in this time, which rides out a burst on either side.
static const double link_seconds = 1.0 / 3;

// Looking further than this part of the capacity would push out what is needed sooner.
enum { CAPACITY_PER_WINDOW = 4 };

// Nor does it see more of a long iteration than this part, or what is sent home would come back.
enum { USES_PER_WINDOW = 8, LEAST_USES = 128, MOST_USES = 4096 };

enum { MOST_LOADS = 256, LOOKS_PER_WINDOW = 8 };

static bool is_overcommitted(zl_memory *memory) {
  const zl_chapter *chapter = zl_history_current(&memory->history);
  return zl_max(chapter->known.peak_live, chapter->recording.peak_live) > memory->stats.capacity;
}

bool zl_memory_is_spilling(zl_memory *memory, zl_kind kind) {
  return memory->absent[kind] > 0 || is_overcommitted(memory);
}

typedef struct survey {
  zl_candidate *upcoming[MOST_LOADS]; // in order of need
  int count;
  int64_t loads;        // the bytes of those, and of the ones that have been started
  int64_t net, growth;  // what new buffers take less those that die: now, and at the most
  int64_t uses, served; // that it covers, and that may pass before the next
} survey;

// Returns false once the window is full.
static bool survey_use(zl_memory *memory, zl_chapter *chapter, int64_t use, int64_t window,
                       survey *ahead) {
  const zl_log *log = &chapter->known;
  int64_t dying = 0;
  for (int64_t i = log->uses.items[use].first_touch;
       i < log->touches.count && log->touches.items[i].use == use; i++) {
    const zl_touch *touch = &log->touches.items[i];
    zl_buffer *buffer = zl_history_holder(&memory->history, chapter->keys.known.items[i]);
    const bool is_new = buffer && buffer->looked != memory->looks && !touch->birth;
    if (buffer) buffer->looked = memory->looks;
    if (touch->birth || (is_new && !buffer->born)) ahead->net += touch->bytes;
    const bool is_load = is_new && buffer->born && (!buffer->address || buffer->prefetched);
    if (is_load) ahead->loads += buffer->seen.bytes;
    if (ahead->loads + zl_max(ahead->growth, ahead->net) > window || ahead->count == MOST_LOADS)
      return false;
    ahead->growth = zl_max(ahead->growth, ahead->net);
    if (is_load && !buffer->address && !buffer->withheld_by) {
      zl_history_next_use(&memory->history, buffer);
      ahead->upcoming[ahead->count++] = &buffer->seen;
    }
    if (touch->death) dying += touch->bytes;
  }
  ahead->net -= dying;
  return true;
}

static void survey_trace(zl_memory *memory, zl_chapter *chapter, survey *ahead) {
  const int64_t window = (int64_t)fmin((double)memory->stats.capacity / CAPACITY_PER_WINDOW,
                                       memory->link_rate * link_seconds);
  const int64_t count = zl_history_upcoming(chapter)->uses.count;
  const int64_t most = zl_min(zl_max(count / USES_PER_WINDOW, LEAST_USES), MOST_USES);
  // In warm-up nothing is known, except that the next uses will want some room.
  if (count == 0) ahead->growth = window / 2;
  memory->looks++;
  while (
      ahead->uses < zl_min(most, count) &&
      survey_use(memory, chapter, (chapter->shapes.cursor + ahead->uses) % count, window, ahead)) {
    ahead->uses++;
    if (ahead->loads + ahead->growth <= window / LOOKS_PER_WINDOW) ahead->served = ahead->uses;
  }
  ahead->served = zl_min(ahead->served, ahead->uses / LOOKS_PER_WINDOW);
}

static zl_status renew_outlook(zl_memory *memory, zl_chapter *chapter) {
  zl_outlook *outlook = &memory->outlook;
  zl_policy *policy = memory->policy;
  survey ahead = {0};
  survey_trace(memory, chapter, &ahead);
  outlook->next = outlook->loads.count = 0;
  outlook->horizon = memory->history.now + ahead.uses;
  outlook->chapter = chapter;
  outlook->from = chapter->shapes.cursor;
  outlook->until = outlook->from + ahead.served;
  outlook->expires = memory->history.now + ahead.served + 1;
  if (!policy->prefetch) ahead.count = 0;
  if (ahead.count > 0) {
    const zl_request request = zl_request_for(memory, 0);
    ZL_TRY(policy->prefetch(policy, ahead.upcoming, &ahead.count, &request));
  }
  ZL_TRY(ZL_RESERVE(outlook->loads, ahead.count));
  int64_t room = is_overcommitted(memory) ? ahead.growth : 0;
  for (int i = 0; i < ahead.count; i++) {
    ZL_PUSH(outlook->loads) = ((zl_buffer *)ahead.upcoming[i])->key;
    room += ahead.upcoming[i]->bytes;
  }
  return zl_evict_for(memory, room, outlook->horizon + 1);
}

// A load that has no room yet is started at a later use, once the writes before it are done.
static zl_status start_loads(zl_memory *memory) {
  zl_outlook *outlook = &memory->outlook;
  for (; outlook->next < outlook->loads.count; outlook->next++) {
    zl_buffer *buffer = zl_history_holder(&memory->history, outlook->loads.items[outlook->next]);
    if (!buffer || buffer->address || !buffer->born || !memory->below->can_load(buffer)) continue;
    if (zl_free_bytes(memory) < buffer->seen.bytes) break;
    const zl_status status = zl_bring_in(buffer, memory->stats.capacity);
    if (status == ZL_NO_MEMORY) break; // the use itself will try harder
    ZL_TRY(status);
    buffer->prefetched = true;
  }
  return ZL_OK;
}

zl_status zl_look_ahead(zl_memory *memory) {
  if (!memory->policy || !(zl_has_absent(memory) || is_overcommitted(memory))) return ZL_OK;
  const zl_outlook *outlook = &memory->outlook;
  zl_chapter *chapter = zl_history_current(&memory->history);
  const int64_t position = chapter->shapes.cursor;
  if (chapter != outlook->chapter || position < outlook->from || position > outlook->until ||
      memory->history.now >= outlook->expires)
    ZL_TRY(renew_outlook(memory, chapter));
  return start_loads(memory);
}
