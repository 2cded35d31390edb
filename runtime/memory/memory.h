// The buffer manager. It owns the bytes of every tensor, as a database owns its pages.
//
// A reference keeps a buffer alive. An address is valid only under a pin, and only for work on the
// pin's lane. Unpinning records an event, which other lanes, any move and any reuse of the bytes
// await. A buffer takes no memory before its first pin, and its contents start undefined. Between
// pins it may be in any tiers: see stacked.c for a device's.
#pragma once

#include "backend/backend.h"
#include "memory/disk.h"
#include "memory/trace.h"

typedef struct zl_memory zl_memory;
typedef struct zl_buffer zl_buffer;
typedef struct zl_policy zl_policy;

typedef enum zl_kind {
  ZL_KIND_PARAMETER,
  ZL_KIND_GRADIENT,
  ZL_KIND_OPTIMIZER,
  ZL_KIND_ACTIVATION,
  ZL_KIND_COUNT,
} zl_kind;

// Each ends with NULL.
extern const char *const zl_kind_names[ZL_KIND_COUNT + 1];
extern const char *const zl_tier_names[ZL_TIER_COUNT + 1];

typedef enum zl_lane {
  ZL_LANE_COMPUTE,
  ZL_LANE_COLLECTIVES,
  ZL_LANE_UPLOADS,
  ZL_LANE_DOWNLOADS,
  // These work in RAM:
  ZL_LANE_UPDATES, // the CPU's kernels, beside a device
  ZL_LANE_LOANS,   // a reader in the background, with no pin: see zl_buffer_lend
  ZL_LANE_HOST,    // the calling thread, which waits for the bytes
} zl_lane;

typedef enum zl_access { ZL_READ, ZL_WRITE } zl_access;

typedef struct zl_pin {
  zl_buffer *buffer; // a pin without one is passed over
  zl_access access;
  int64_t offset; // in bytes
  char *address;  // of the byte at that offset; NULL if the allocator holds no bytes
} zl_pin;

typedef struct zl_tier_stats {
  int64_t used, peak;
  int64_t bytes[ZL_KIND_COUNT], peak_bytes[ZL_KIND_COUNT];
} zl_tier_stats;

typedef struct zl_memory_stats {
  int64_t buffers, pins;
  int64_t budget, reserve, capacity; // the capacity is the budget less the reserve
  zl_tier_stats tiers[ZL_TIER_COUNT];
  int64_t peak_pinned; // the least capacity that would have worked
  int64_t spill_file;  // its size
  int64_t evictions, loads, stores, bytes_read, bytes_written;
  int64_t prefetch_hits, misses; // loads that had been started when they were needed, or had not
  double stall_seconds;
} zl_memory_stats;

// Frees buffers that only a collector can tell are garbage, if there may be `worth` bytes of them.
typedef void zl_reclaimer(void *context, int64_t worth);

// Less is not worth a collection, unless room is short.
enum { ZL_LEAST_GARBAGE = 24 << 20 };

// Borrows all three.
zl_status zl_memory_open(zl_backend *backend, zl_disk *disk, const zl_iterations *iterations,
                         zl_memory **memory);
// Call after the back end and the disk have stopped. Pins can still be undone, on the host's lane.
void zl_memory_stop(zl_memory *memory);
// Call after that, with no buffer alive.
void zl_memory_close(zl_memory *memory);

// Puts a device's manager on top of RAM's, or takes it off. Neither may hold any bytes. The upper
// one then makes all buffers, and shares the lower one's policy and reclaimer.
void zl_memory_stack(zl_memory *upper, zl_memory *lower, bool stacked);

// The bytes a second between it and the tier below, by which it looks ahead.
void zl_memory_set_link_rate(zl_memory *memory, double rate);

// These two are for the manager of RAM.
void zl_memory_set_reclaimer(zl_memory *memory, zl_reclaimer *reclaimer, void *context);
// Takes over the policy.
void zl_memory_set_policy(zl_memory *memory, zl_policy *policy);

// A reserve that is the rest of the process, measured as it grows.
enum { ZL_MEASURED_RESERVE = -1 };

// Evicts down to the new budget. One that leaves no room is refused, and changes nothing.
zl_status zl_memory_set_budget(zl_memory *memory, int64_t budget, int64_t reserve);

// For a parser that is about to take up to `bytes` of RAM outside any buffer: collects garbage and
// evicts until they fit. If they cannot, it is ZL_INVALID, with a budget in which `most` would fit.
// A reserve that is not measured is its giver's word, and is not checked.
zl_status zl_memory_make_way(zl_memory *memory, int64_t bytes, int64_t most);
// The bytes that fit as things are. It may be negative.
int64_t zl_memory_headroom(const zl_memory *memory);

const zl_memory_stats *zl_memory_get_stats(zl_memory *memory);
// Measures a measured reserve afresh, after a device has come or gone. It may leave no capacity.
void zl_memory_renew_reserve(zl_memory *memory);
// The reserve as it would be measured afresh, with the process at least `resident` bytes large.
int64_t zl_memory_least_reserve(const zl_memory *memory, int64_t resident);
// What its allocator holds, in use or kept.
int64_t zl_memory_held(const zl_memory *memory);
// Ends a dry run: whatever buffers outlive it take no room, and the statistics start again.
void zl_memory_reset(zl_memory *memory);
void zl_memory_forget_traces(zl_memory *memory);

// Whether the job has lately needed more than the compute tier holds, or some of this kind is out.
bool zl_memory_is_spilling(zl_memory *memory, zl_kind kind);

// Tells a profile that has just begun where everything is.
void zl_memory_observe(zl_memory *memory);

// Waits for every move that has been started.
zl_status zl_memory_settle(zl_memory *memory);

zl_status zl_buffer_create(zl_memory *memory, int64_t bytes, zl_kind kind, zl_buffer **buffer);
zl_buffer *zl_buffer_retain(zl_buffer *buffer);
// Never waits. NULL is harmless.
void zl_buffer_release(zl_buffer *buffer);

// What policies are told. A temporary buffer, such as a gathered chunk, is never asked for a home.
void zl_buffer_set_kind(zl_buffer *buffer, zl_kind kind);
zl_status zl_buffer_set_name(zl_buffer *buffer, const char *name);
void zl_buffer_set_temporary(zl_buffer *buffer, bool temporary);

// In the order in which they were made.
int64_t zl_buffer_id(const zl_buffer *buffer);
// The fastest tier that it is in and not leaving.
zl_tier zl_buffer_tier(const zl_buffer *buffer);
// Starts copying it from a device to RAM, for a host that will read it.
zl_status zl_buffer_write_back(zl_buffer *buffer);
// Offers it to the policy only when nothing else can make room.
void zl_buffer_spare(zl_buffer *buffer);
// While either withholds it, it is not prefetched.
typedef enum zl_withholder { ZL_BY_UPDATE = 1, ZL_BY_ROUTING = 2 } zl_withholder;
void zl_buffer_withhold(zl_buffer *buffer, zl_withholder by, bool withheld);
bool zl_buffer_is_pinned(const zl_buffer *buffer);
// Its copy in RAM if it is a device's, and else NULL.
zl_buffer *zl_buffer_backing(const zl_buffer *buffer);
// Starts moving it out of the compute tier, unless it is pinned.
zl_status zl_buffer_evict(zl_buffer *buffer);

// For one that is about to be overwritten: unless it is in the compute tier, it is not fetched.
void zl_buffer_forget_contents(zl_buffer *buffer);

// Where a buffer's bytes may be read once they are `ready`: in RAM, or else in the spill file.
typedef struct zl_loan {
  const char *address;
  int64_t spill_offset;
  zl_event ready;
} zl_loan;

// Submits work that reads them, and gives the event by which it will have ended.
typedef zl_status zl_borrower(void *context, zl_loan loan, zl_event *done);

// The bytes stay as they are now for the borrower, whatever becomes of the buffer. A write
// meanwhile moves the buffer if there is room for both, and else waits.
zl_status zl_buffer_lend(zl_buffer *buffer, zl_borrower *borrower, void *context);

bool zl_memory_has(const zl_memory *memory, const zl_buffer *buffer);
// One use of several of its buffers: pins all of them, filling in their addresses, or none.
zl_status zl_memory_pin(zl_memory *memory, zl_lane lane, zl_pin *pins, int count);
// Unpins even if the policy then fails.
zl_status zl_memory_unpin(zl_memory *memory, zl_lane lane, const zl_pin *pins, int count);
