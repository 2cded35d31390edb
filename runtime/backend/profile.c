#include "backend/profile.h"

#include <stdio.h>
#include <string.h>

enum { MOST_INTERVALS = 1 << 18 };

void zl_profile_add(zl_profile *profile, zl_profile_lane lane, double begin, const char *name,
                    const char *detail, int64_t bytes) {
  if (begin == 0) return;
  zl_interval interval = {begin, zl_seconds(), lane, detail, bytes, ""};
  snprintf(interval.name, sizeof interval.name, "%s", name);
  pthread_mutex_lock(&profile->mutex);
  if (profile->is_on) {
    const bool fits =
        profile->intervals.count < MOST_INTERVALS && ZL_RESERVE(profile->intervals, 1) == ZL_OK;
    if (fits) ZL_PUSH(profile->intervals) = interval;
    profile->dropped += !fits;
  }
  pthread_mutex_unlock(&profile->mutex);
}

void zl_profile_add_turn(zl_profile *profile, double begin, const char *pass, int64_t micro_batch,
                         int64_t stretch) {
  if (begin == 0) return;
  char name[64];
  snprintf(name, sizeof name, "micro-batch %lld, stretch %lld", (long long)micro_batch,
           (long long)stretch);
  zl_profile_add(profile, ZL_PROFILE_TURNS, begin, name, pass, 0);
}

void zl_profile_add_level(zl_profile *profile, const zl_level *level) {
  const int64_t count = profile->levels.count;
  if (count > 0 &&
      !memcmp(profile->levels.items[count - 1].bytes, level->bytes, sizeof level->bytes))
    return;
  if (ZL_RESERVE(profile->levels, 1) == ZL_OK) ZL_PUSH(profile->levels) = *level;
}

void zl_profile_stop(zl_profile *profile) {
  for (zl_profile_lane lane = 0; lane < ZL_PROFILE_LANE_COUNT; lane++) {
    zl_stream *stream = profile->watchers[lane].stream;
    if (!stream) continue;
    zl_stream_synchronize(stream); // its tasks never fail
    stream->close(stream);
    profile->watchers[lane].stream = NULL;
  }
  pthread_mutex_lock(&profile->mutex);
  profile->is_on = false;
  pthread_mutex_unlock(&profile->mutex);
}

void zl_profile_clear(zl_profile *profile) {
  zl_profile_stop(profile);
  free(profile->intervals.items);
  free(profile->levels.items);
  memset(&profile->intervals, 0, sizeof profile->intervals);
  memset(&profile->levels, 0, sizeof profile->levels);
  profile->dropped = 0;
}
