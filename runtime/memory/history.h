// The manager's trace: which buffers each use touched, and so when each will next be needed.
//
// Most buffers are made anew in every iteration. So a use is recognised by its shape (kinds, which
// weights, and the sizes of all but activations, which follow the data), and a buffer born in it
// takes over the key of the one born there last time. From then on the trace deals in keys alone.
#pragma once

#include "memory/memory.h"

typedef struct zl_touch {
  int64_t bytes;
  int32_t use;
  uint8_t kind;
  bool write, birth;
  bool death; // nothing uses the buffer again; set only by zl_history_upcoming
} zl_touch;

// One use, and the period from it to the next.
typedef struct zl_period {
  int64_t first_touch;
  int64_t model_bytes, other_bytes; // alive, in any tier
  double seconds;                   // not counting stalls
} zl_period;

typedef struct zl_log {
  ZL_ARRAY(zl_period) uses;
  ZL_ARRAY(zl_touch) touches;
  int64_t peak_live;
  bool has_deaths;
} zl_log;

// The iterations of one name.
typedef struct zl_chapter {
  zl_track shapes; // one for each use
  zl_track keys;   // one for each touch
  zl_log recording, known;
  bool has_held; // the last iteration repeated the one before
} zl_chapter;

typedef struct zl_history {
  const zl_iterations *iterations;
  zl_chapter chapters[ZL_MAX_ITERATION_NAMES];
  const zl_chapter *last_chapter;
  int64_t now;   // uses so far
  int64_t epoch; // changes when forecasts must be made again
  int64_t keys_minted;
  zl_period *period; // the open one, if it was recorded
  double period_began;
  zl_buffer **holders; // a hash table, by key
  int64_t holder_count, bucket_count;
} zl_history;

// The running name's chapter, with its last whole iteration as the known one.
zl_chapter *zl_history_current(zl_history *history);

// Before and after the buffers of a use are brought in.
zl_status zl_history_begin_use(zl_memory *memory, const zl_pin *pins, int count);
void zl_history_end_use(zl_memory *memory);

// When a buffer will next be used, in this iteration or the next, or ZL_NEVER.
int64_t zl_history_next_use(zl_history *history, zl_buffer *buffer);

// The known iteration, with its deaths marked.
const zl_log *zl_history_upcoming(zl_chapter *chapter);

zl_buffer *zl_history_holder(const zl_history *history, int64_t key);
void zl_history_remove(zl_history *history, zl_buffer *buffer);

// The memory that its records take, or will once each has a whole iteration.
int64_t zl_history_bytes(const zl_history *history);

void zl_history_forget(zl_history *history);
void zl_history_close(zl_history *history);

// For the binding, which shows the trace to users.
zl_history *zl_memory_history(zl_memory *memory);
const char *zl_history_name(const zl_history *history, int64_t key);
