// Choosing what leaves the compute tier, on the policy's advice. Asking costs time for every
// candidate, so a policy that can rank them all is asked once for many victims.
#include "memory/manager.h"

// Small buffers free little for the cost of a transfer, so they are offered only after the rest.
enum { SMALL_BYTES = 16384, MOST_SMALL_CANDIDATES = 256 };

// An answer does not know of better victims that came after it. So it is used only for this part
// of the capacity, and for a use for every so many candidates.
enum { CAPACITY_PER_ANSWER = 16, CANDIDATES_PER_USE = 4 };

zl_request zl_request_for(zl_memory *memory, int64_t bytes) {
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
bool zl_reclaim(const zl_memory *memory, int64_t worth) {
  if (!memory->reclaimer || memory->upper) return false;
  memory->reclaimer(memory->reclaimer_context, worth);
  return true;
}

static zl_buffer *take_victim(zl_victims *victims) {
  while (victims->next < victims->buffers.count) {
    zl_buffer *buffer = victims->buffers.items[victims->next++];
    if (!buffer) continue;
    zl_victims_remove(buffer);
    if (buffer->address && !buffer->leaving) return buffer;
  }
  return NULL;
}

static void forget_victims(zl_victims *victims) {
  while (take_victim(victims)) {
  }
  victims->next = victims->buffers.count = 0;
}

static zl_status ask_for_victims(zl_memory *memory, int64_t bytes, resort last) {
  zl_victims *victims = &memory->victims;
  forget_victims(victims);
  resort offered = FIRST_RESORT;
  ZL_TRY(list_candidates(memory, offered));
  while (memory->candidates.count == 0 && offered < last)
    ZL_TRY(list_candidates(memory, ++offered));
  if (memory->candidates.count == 0) return ZL_OK;
  const zl_request request = zl_request_for(memory, bytes);
  int count = (int)memory->candidates.count;
  ZL_TRY(memory->policy->victims(memory->policy, memory->candidates.items, &count, &request));
  ZL_TRY(ZL_RESERVE(victims->buffers, count));
  int64_t wanted = bytes - request.free;
  if (offered == FIRST_RESORT) wanted += memory->stats.capacity / CAPACITY_PER_ANSWER;
  for (int i = 0; i < count && wanted > 0; i++) {
    zl_buffer *buffer = (zl_buffer *)memory->candidates.items[i];
    ZL_PUSH(victims->buffers) = buffer;
    buffer->victim = victims->buffers.count;
    wanted -= buffer->seen.bytes;
  }
  victims->good_until = memory->history.now + memory->candidates.count / CANDIDATES_PER_USE;
  return ZL_OK;
}

// Any is, while that may keep the job from spilling at all. A device makes it far faster than a
// CPU, and waits for the host meanwhile.
static int64_t garbage_worth_collecting(const zl_memory *memory) {
  return zl_has_absent(memory) ? memory->stats.capacity / (zl_is_device(memory) ? 8 : 32) : 1;
}

// One that the trace never uses again is probably just waiting for the collector.
static zl_status evict_unless_garbage(zl_buffer *buffer) {
  zl_memory *memory = zl_buffer_retain(buffer)->memory;
  const bool has_trace = zl_history_current(&memory->history)->known.uses.count > 0;
  if (has_trace && buffer->seen.dirty && buffer->seen.next_use == ZL_NEVER)
    zl_reclaim(memory, memory->stats.capacity / 32);
  const zl_status status = buffer->references > 1 ? zl_buffer_evict(buffer) : ZL_OK;
  zl_buffer_release(buffer);
  return status;
}

zl_status zl_evict_for(zl_memory *memory, int64_t bytes, int64_t horizon) {
  if (zl_free_bytes(memory) + memory->leaving >= bytes) return ZL_OK;
  zl_reclaim(memory, garbage_worth_collecting(memory));
  if (memory->history.now >= memory->victims.good_until) forget_victims(&memory->victims);
  for (bool has_just_asked = false;
       zl_free_bytes(memory) + memory->leaving < bytes && memory->policy;) {
    zl_buffer *victim = take_victim(&memory->victims);
    if (victim && zl_history_next_use(&memory->history, victim) > horizon) {
      ZL_TRY(evict_unless_garbage(victim));
      has_just_asked = false;
    } else if (has_just_asked) {
      forget_victims(&memory->victims);
      break;
    } else {
      ZL_TRY(ask_for_victims(memory, bytes, horizon == 0 ? LAST_RESORT : FIRST_RESORT));
      has_just_asked = true;
    }
  }
  return ZL_OK;
}
