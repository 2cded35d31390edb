// The manager's insides, which its files share.
//
// A buffer is in one of these states, and only the functions named make each move:
//
//   unborn    no bytes anywhere                  -> resident (zl_bring_in)
//   resident  has an address; `dirty` unless     -> leaving (zl_buffer_evict)
//             the disk has the same bytes
//   leaving   its address is freed once it is    -> on disk (zl_moves_poll), or resident again if
//             written out and no stream uses it     it is pinned first (zl_stay) or the write fails
//   on disk   no address                         -> loading (zl_bring_in)
//   loading   has an address, being filled       -> resident (zl_moves_poll), or on disk on failure
//
// For a device's manager, "on disk" is having a backing buffer in RAM's, and its copies need no
// states of their own.
//
// A released buffer that is still in use stays leaving until it can be destroyed.
//
// In every state, as check.c asserts after each move in a sanitized build:
//
//   - only a buffer with an address is leaving, loading or being stored, and then it is `listed`
//   - a pinned buffer is not leaving, and each pin holds a reference
//   - a copy below is on the disk or in a backing buffer, never both, and `dirty` says there is
//   none
//   - a buffer that is being loaded or stored has its place on the disk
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
  bool temporary, withheld, spared;
  zl_tier home; // ZL_TIER_COUNT until the policy has been asked

  bool born, leaving, prefetched;
  void *address;
  int64_t disk_offset; // or -1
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
  const char *observed_place;
};

struct zl_memory {
  zl_backend *backend;
  zl_allocator *allocator;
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
  zl_extents disk_gaps;
  int failed_errno; // of a move that no call has reported yet
  bool failed_write;

  bool stopped; // with its streams, so that their events are gone
  bool measures_reserve;
  double measured_at;
  int64_t unmeasured; // bytes that parsers have been allowed since the process was last measured
  int64_t looks;
  ZL_ARRAY(zl_candidate *) candidates;
};

static inline zl_tier_stats *zl_compute_tier(zl_memory *memory) {
  return &memory->stats.tiers[memory->backend->tier];
}

static inline int64_t zl_free_bytes(zl_memory *memory) {
  return memory->stats.capacity - zl_compute_tier(memory)->used;
}

// NULL for the host's.
zl_stream *zl_lane_stream(const zl_memory *memory, zl_lane lane);

// stacked.c

zl_status zl_upload(zl_buffer *buffer);
// Pins the buffers' copies in RAM for the host, and puts those in the pins.
zl_status zl_pin_below(zl_memory *memory, zl_pin *pins, int count);

// moves.c

// Takes a buffer's bytes out of the statistics (-1), or puts them back (1), around a change.
void zl_account(zl_buffer *buffer, int sign);
// Gives it an address, for which the caller has made room, and starts loading it if it is on disk.
// The allocator may hold up to `limit` bytes.
zl_status zl_bring_in(zl_buffer *buffer, int64_t limit);
void zl_count_move(const zl_buffer *buffer, bool out);
void zl_stay(zl_buffer *buffer);
// Its copy on disk, if any, is about to be out of date. It must be still.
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
// After the streams have stopped.
void zl_moves_abandon(zl_memory *memory);

// placement.c

// Evicts, and waits, until `bytes` more fit.
zl_status zl_make_room(zl_memory *memory, int64_t bytes);
// For an allocator whose free bytes are too scattered: evicts some more. Sets whether it could.
zl_status zl_evict_more(zl_memory *memory, int64_t bytes, bool *evicted);
// Starts the loads and the evictions that the next few uses will need.
zl_status zl_look_ahead(zl_memory *memory);
// Asks the policy whether a buffer that has just been unpinned should leave.
zl_status zl_after_use(zl_buffer *buffer);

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

// budget.c

// Every so often, measures the reserve again, and that of the tier below.
void zl_budget_refresh(zl_memory *memory);
// Gives back all that the process does not need, and measures it afresh.
void zl_budget_shrink_reserve(zl_memory *memory);
// Fails with what is needed, what is held and a budget that would do.
zl_status zl_budget_exceeded(zl_memory *memory, int64_t bytes, bool policy_refused);
