// The manager's insides. Its files call only those that are listed before them here.
//
// A buffer is in one of these states, and only the functions named make each move:
//
//   unborn    no bytes anywhere                  -> resident (zl_bring_in)
//   resident  has an address; `dirty` unless     -> leaving (zl_buffer_evict)
//             the tier below has the same bytes
//   leaving   its address is freed once it is    -> below (zl_moves_poll), or resident again if
//             written out and no stream uses it     it is pinned first (zl_stay) or the write fails
//   below     no address                         -> loading (zl_bring_in)
//   loading   has an address, being filled       -> resident (zl_moves_poll), or below on failure
//
// Only a move that can fail by itself has a `motion`. A copy to or from a device is work on a lane.
//
// A released buffer that is still in use stays leaving until it can be destroyed.
//
// In every state, as check.c asserts after each move in a sanitized build:
//
//   - only a buffer with an address is leaving, loading or being stored, and then it is `listed`
//   - a pinned buffer is not leaving, and each pin holds a reference
//   - `dirty` says that there is no copy below
//   - a buffer that is being loaded or stored has its place below
//   - a buffer that has been born and has no address has a copy below
//   - the manager's totals are the sums over its buffers
#pragma once

#include "base/extents.h"
#include "memory/history.h"
#include "memory/policy.h"

typedef enum zl_motion { ZL_STILL, ZL_LOADING, ZL_STORING } zl_motion;

struct zl_buffer {
  zl_candidate seen; // first, so that a policy's choice leads back to its buffer
  zl_memory *memory;
  zl_buffer *older, *newer;
  int64_t references, pins;
  char *name;
  int64_t identity; // its id, or that of the buffer that it backs
  bool temporary, spared;
  uint8_t withheld_by;
  zl_tier home; // ZL_TIER_COUNT until the policy has been asked

  bool born, leaving, prefetched;
  void *address;
  int64_t disk_offset; // or -1
  bool is_lent_below;  // that range of the spill file has been lent
  zl_buffer *backing;
  zl_event written, used[ZL_LANE_HOST];
  zl_motion motion;
  zl_event moved;
  int error; // of that move
  bool listed;
  zl_buffer *next_moving;

  int64_t key; // in the history; 0 before the first use
  zl_buffer *next_holder;
  int64_t forecast_epoch;
  int64_t looked; // the last look ahead that counted it
  int64_t victim; // its place among the manager's victims, from 1; or 0
  const char *observed_place;
};

// Where evicted bytes go: the spill file (spilled.c), or for a device RAM's manager (stacked.c).
typedef struct zl_lower_tier {
  // Each starts a copy: of a dirty buffer, which is then clean, or into a clean one's new address.
  zl_status (*store)(zl_buffer *buffer);
  zl_status (*load)(zl_buffer *buffer);
  // Whether a load would start without the calling thread waiting.
  bool (*can_load)(const zl_buffer *buffer);
  // Frees a clean buffer's copy.
  void (*forget)(zl_buffer *buffer);
  // Pins the buffers' copies, and puts those in the pins. NULL if the CPU works in this tier.
  zl_status (*pin_for_cpu)(zl_memory *memory, zl_lane lane, zl_pin *pins, int count);
} zl_lower_tier;

extern const zl_lower_tier zl_spill_tier, zl_ram_tier;

// The buffers that the policy has named to leave next, best first. One that is used becomes NULL.
typedef struct zl_victims {
  ZL_ARRAY(zl_buffer *) buffers;
  int64_t next;
  int64_t good_until; // a use
} zl_victims;

// What the last look along the trace found.
typedef struct zl_outlook {
  ZL_ARRAY(int64_t) loads; // the keys of those to bring in, in order
  int64_t next;
  int64_t horizon;     // the last use looked at
  int64_t from, until; // the positions in the trace for which it holds
  int64_t expires;     // and the use at which it no longer does
  const zl_chapter *chapter;
} zl_outlook;

struct zl_memory {
  zl_backend *backend;
  zl_allocator *allocator;
  const zl_lower_tier *below;
  double link_rate; // bytes a second, to or from there
  zl_memory *upper, *lower;
  zl_event fence; // the last kernel that used any freed address, on a device
  zl_disk *disk;
  zl_policy *policy;
  zl_reclaimer *reclaimer;
  void *reclaimer_context;
  zl_memory_stats stats;
  zl_history history;

  zl_buffer *oldest, *newest;      // all that are alive, in order of id
  ZL_ARRAY(zl_buffer *) addressed; // those that have an address, likewise
  int64_t ids;
  int64_t live[ZL_KIND_COUNT],
      absent[ZL_KIND_COUNT]; // bytes born, and those of them with no address
  int64_t pinned, leaving;   // bytes

  zl_buffer *moving, **moving_end; // leaving, loading or storing, oldest first
  int64_t polls_to_skip;
  zl_extents disk_gaps;
  zl_extents lent_gaps; // which join those after `loans_below`
  zl_event loans_below;
  int failed_errno; // of a move that no call has reported yet
  bool failed_write;

  bool stopped; // with its streams, so that their events are gone
  bool measures_reserve;
  double measured_at;
  int64_t unmeasured; // bytes that parsers have been allowed since the process was last measured
  int64_t looks;
  ZL_ARRAY(zl_candidate *) candidates;
  zl_victims victims;
  zl_outlook outlook;
};

static inline zl_tier_stats *zl_compute_tier(zl_memory *memory) {
  return &memory->stats.tiers[memory->backend->tier];
}

static inline bool zl_has_absent(const zl_memory *memory) {
  bool found = false;
  for (zl_kind kind = 0; kind < ZL_KIND_COUNT; kind++) found |= memory->absent[kind] > 0;
  return found;
}

static inline int64_t zl_trim(const zl_memory *memory, int64_t limit) {
  return memory->allocator->trim(memory->allocator, limit);
}

static inline int64_t zl_free_bytes(zl_memory *memory) {
  return memory->stats.capacity - zl_compute_tier(memory)->used;
}

// The fastest tier that it is in and not leaving.
static inline zl_tier zl_tier_of(const zl_buffer *buffer) {
  while (buffer->born && (!buffer->address || buffer->leaving)) {
    if (!buffer->backing) return ZL_TIER_DISK;
    buffer = buffer->backing;
  }
  return buffer->memory->backend->tier;
}

// A device's kernels run far behind the host, and its memory is an arena.
static inline bool zl_is_device(const zl_memory *memory) {
  return memory->backend->tier != ZL_TIER_RAM;
}

// NULL for the host's and the loans'.
static inline zl_stream *zl_lane_stream(const zl_memory *memory, zl_lane lane) {
  const zl_backend *backend = (memory->upper ? memory->upper : memory)->backend;
  const zl_backend *cpu = (memory->lower ? memory->lower : memory)->backend;
  return (zl_stream *const[]){backend->compute,
                              backend->collectives,
                              backend->uploads,
                              backend->downloads,
                              cpu->compute,
                              NULL,
                              NULL}[lane];
}

// check.c

void zl_buffer_check(const zl_buffer *buffer);
void zl_memory_check(const zl_memory *memory);

// observe.c

static inline const char *zl_buffer_label(const zl_buffer *buffer) {
  return buffer->name ? buffer->name : zl_kind_names[buffer->seen.kind];
}

void zl_observe_place(zl_buffer *buffer);
void zl_observe_levels(const zl_memory *memory);
// Waits for an event that the buffer needs, and records any stall.
zl_status zl_observe_wait(const zl_buffer *buffer, zl_event event);

// reserve.c

// Sets the budget and the reserve, and so the capacity.
void zl_reserve_apply(zl_memory *memory, int64_t budget, int64_t reserve);
// Gives back all that the process does not need, and returns its size less the buffers.
int64_t zl_reserve_measure_least(const zl_memory *memory);
// What a device's libraries may yet add to that.
int64_t zl_reserve_allowance(const zl_memory *memory);
// Every so often, measures the reserve again, and that of the tier below.
void zl_reserve_refresh(zl_memory *memory);
// Lowers it to the least.
void zl_reserve_shrink(zl_memory *memory);
// The budget that leaves this capacity.
zl_text zl_budget_for(int64_t capacity, int64_t reserve);
// Fails with what is needed, what is held and a budget that would do.
zl_status zl_budget_exceeded(zl_memory *memory, int64_t bytes, bool policy_refused);

// moves.c

// Takes a buffer's bytes out of the statistics (-1), or puts them back (1), around a change.
void zl_account(zl_buffer *buffer, int sign);
// Gives it an address, for which the caller has made room, and starts loading it if it is below.
// The allocator may hold up to `limit` bytes.
zl_status zl_bring_in(zl_buffer *buffer, int64_t limit);
void zl_count_move(const zl_buffer *buffer, bool out);
// For a move that the lower tier has started, whose event is `moved`.
void zl_set_motion(zl_buffer *buffer, zl_motion motion);
void zl_stay(zl_buffer *buffer);
// Its copy below, if any, is about to be out of date. It must be still.
void zl_make_dirty(zl_buffer *buffer);
// Makes a still buffer unborn again.
void zl_discard(zl_buffer *buffer);
// The last reference is gone.
void zl_retire(zl_buffer *buffer);
// Finishes the moves that are done.
void zl_moves_poll(zl_memory *memory);
// Returns, once, the failure of any move.
zl_status zl_moves_failure(zl_memory *memory);
// Waits for the buffer's move, and if it is leaving for the streams that use it.
zl_status zl_moves_await(zl_buffer *buffer);
// The buffer that has been leaving longest, or NULL.
zl_buffer *zl_first_leaving(const zl_memory *memory);
// After the streams have stopped.
void zl_moves_abandon(zl_memory *memory);

// buffer.c

// It has been used or released, so the policy must be asked again before it leaves.
void zl_victims_remove(zl_buffer *buffer);
// Drops all that the policy has said of it.
void zl_forget_advice(zl_buffer *buffer);

// victims.c

zl_request zl_request_for(zl_memory *memory, int64_t bytes);
// Has garbage collected if there may be `worth` bytes of it. Returns whether it could ask.
bool zl_reclaim(const zl_memory *memory, int64_t worth);
// Starts evictions until `bytes` will be free, or the policy offers no victim that can wait until
// after `horizon`. With a horizon of 0 the room is needed now.
zl_status zl_evict_for(zl_memory *memory, int64_t bytes, int64_t horizon);

// ahead.c

// Starts the loads and the evictions that the coming uses will need.
zl_status zl_look_ahead(zl_memory *memory);

// placement.c

// Evicts, and waits, until `bytes` more fit.
zl_status zl_make_room(zl_memory *memory, int64_t bytes);
// For an allocator whose free bytes are too scattered: evicts some more. Sets whether it could.
zl_status zl_evict_more(zl_memory *memory, int64_t bytes, bool *evicted);
// Asks the policy whether a buffer that has just been unpinned should leave.
zl_status zl_after_use(zl_buffer *buffer);

// loans.c

// Before a write. It `may_move` to another address if no other use has it pinned.
zl_status zl_end_loan(zl_buffer *buffer, bool may_move);

// Then budget.c, pins.c, spilled.c, stacked.c and memory.c, whose functions are in memory.h.
