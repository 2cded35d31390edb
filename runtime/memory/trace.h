// The order of an iteration's uses, recorded to foresee the next iteration's. It is only a hint:
// when the uses leave the recorded order, the trace finds its place again as soon as it can.
#pragma once

#include <stdbool.h>

#include "base/allocate.h"

enum { ZL_MAX_ITERATION_NAMES = 64 };

// Which iteration is running. Each name has a trace of its own; name 0 ends at optimizer steps.
typedef struct zl_iterations {
  int current;
  int64_t ended[ZL_MAX_ITERATION_NAMES];
} zl_iterations;

#define ZL_NEVER INT64_MAX

// A sequence of keys. All zeros is empty.
typedef struct zl_track {
  ZL_ARRAY(int64_t) recording, known; // the keys of this iteration, and of the last
  int64_t *by_key; // positions in `known`, by key and then position; made when first needed
  int64_t cursor;  // the position in `known` of the use expected next
  int64_t iteration;
} zl_track;

void zl_track_close(zl_track *track);

// Whether the recording is the known sequence over again.
bool zl_track_repeats(const zl_track *track);

// If `iteration` is a new one, starts a new recording. With `adopt`, the old one becomes known.
void zl_track_turn(zl_track *track, int64_t iteration, bool adopt);

// The first position of `key` in the known sequence at or after `from`, or ZL_NEVER.
int64_t zl_track_find(zl_track *track, int64_t key, int64_t from);

// Moves the cursor past a use that is about to be recorded. Returns its position, or ZL_NEVER.
int64_t zl_track_follow(zl_track *track, int64_t key);

// A track for each name. Zeros, with `iterations` set, is empty.
typedef struct zl_trace {
  const zl_iterations *iterations;
  zl_track tracks[ZL_MAX_ITERATION_NAMES];
} zl_trace;

void zl_trace_close(zl_trace *trace);

// Records a use. Repeating the last one changes nothing, and returns false in `*moved`.
zl_status zl_trace_use(zl_trace *trace, int64_t key, bool *moved);

// How many uses away the key's next one in this iteration is: 1 for the very next, or ZL_NEVER.
int64_t zl_trace_distance(zl_trace *trace, int64_t key);

// The next few different keys, nearest first. Returns their number.
int zl_trace_upcoming(const zl_trace *trace, int64_t *keys, int most);
