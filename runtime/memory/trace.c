#include "memory/trace.h"

#include <string.h>

#include "base/sizes.h"

// A loop that never ends an iteration stops being recorded here.
enum { LONGEST_TRACE = 1 << 18 };

void zl_track_close(zl_track *track) {
  free(track->recording.items);
  free(track->known.items);
  free(track->by_key);
  *track = (zl_track){.iteration = track->iteration};
}

bool zl_track_repeats(const zl_track *track) {
  const int64_t count = track->known.count;
  return count > 0 && count == track->recording.count &&
         !memcmp(track->known.items, track->recording.items, count * sizeof(int64_t));
}

void zl_track_turn(zl_track *track, int64_t iteration, bool adopt) {
  if (track->iteration == iteration) return;
  if (adopt && !zl_track_repeats(track)) { // or else its index stays good
    const __typeof__(track->known) spent = track->known;
    track->known = track->recording;
    track->recording = spent;
    free(track->by_key);
    track->by_key = NULL;
  }
  track->recording.count = track->cursor = 0;
  track->iteration = iteration;
}

static int compare_positions(const void *a, const void *b, void *keys) {
  const int64_t *key = keys;
  const int64_t left = *(const int64_t *)a;
  const int64_t right = *(const int64_t *)b;
  if (key[left] != key[right]) return key[left] < key[right] ? -1 : 1;
  return left < right ? -1 : 1;
}

// Without the memory for it, nothing is found, which costs only time.
static bool make_index(zl_track *track) {
  if (track->by_key) return true;
  track->by_key = zl_allocate(track->known.count, sizeof *track->by_key);
  if (!track->by_key) return false;
  for (int64_t i = 0; i < track->known.count; i++) track->by_key[i] = i;
  qsort_r(track->by_key, track->known.count, sizeof *track->by_key, compare_positions,
          track->known.items);
  return true;
}

int64_t zl_track_find(zl_track *track, int64_t key, int64_t from) {
  if (from >= track->known.count || !make_index(track)) return ZL_NEVER;
  int64_t low = 0;
  for (int64_t high = track->known.count; low < high;) {
    const int64_t middle = (low + high) / 2;
    const int64_t position = track->by_key[middle];
    const int64_t found = track->known.items[position];
    if (found < key || (found == key && position < from)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  const bool found = low < track->known.count && track->known.items[track->by_key[low]] == key;
  return found ? track->by_key[low] : ZL_NEVER;
}

static int64_t last_recorded(const zl_track *track) {
  return track->recording.count ? track->recording.items[track->recording.count - 1] : ZL_NEVER;
}

// Where `key` comes next, going round; a place that also follows the last key is a better sign.
static int64_t relocate(zl_track *track, int64_t key) {
  enum { CANDIDATES = 8 };
  int64_t nearest = ZL_NEVER;
  for (int64_t tried = 0, from = track->cursor; tried < CANDIDATES; tried++) {
    int64_t position = zl_track_find(track, key, from);
    if (position == ZL_NEVER) position = zl_track_find(track, key, 0);
    if (position == ZL_NEVER) break;
    if (position > 0 && track->known.items[position - 1] == last_recorded(track)) return position;
    if (tried == 0) nearest = position;
    from = position + 1;
  }
  return nearest;
}

int64_t zl_track_follow(zl_track *track, int64_t key) {
  const bool expected =
      track->cursor < track->known.count && track->known.items[track->cursor] == key;
  const int64_t position = expected ? track->cursor : relocate(track, key);
  if (position != ZL_NEVER) track->cursor = position + 1;
  return position;
}

zl_status zl_trace_use(zl_trace *trace, int64_t key, bool *moved) {
  zl_track *track = &trace->tracks[trace->iterations->current];
  zl_track_turn(track, trace->iterations->ended[trace->iterations->current], true);
  *moved = key != last_recorded(track);
  if (!*moved) return ZL_OK;
  zl_track_follow(track, key);
  if (track->recording.count == LONGEST_TRACE) track->recording.count--;
  ZL_TRY(ZL_RESERVE(track->recording, 1));
  ZL_PUSH(track->recording) = key;
  return ZL_OK;
}

int64_t zl_trace_distance(zl_trace *trace, int64_t key) {
  zl_track *track = &trace->tracks[trace->iterations->current];
  const int64_t position = zl_track_find(track, key, track->cursor);
  return position == ZL_NEVER ? ZL_NEVER : position - track->cursor + 1;
}

int zl_trace_upcoming(const zl_trace *trace, int64_t *keys, int most) {
  const zl_track *track = &trace->tracks[trace->iterations->current];
  const int64_t end = zl_min(track->known.count, track->cursor + 4 * (int64_t)most);
  int count = 0;
  for (int64_t position = track->cursor; position < end && count < most; position++) {
    keys[count] = track->known.items[position];
    int earlier = 0;
    while (keys[earlier] != keys[count]) earlier++;
    count += earlier == count;
  }
  return count;
}

void zl_trace_close(zl_trace *trace) {
  for (int name = 0; name < ZL_MAX_ITERATION_NAMES; name++) zl_track_close(&trace->tracks[name]);
}
