// What each lane of a rank did and when, and where its bytes were, while a profile is being taken.
#pragma once

#include <pthread.h>
#include <stdbool.h>

#include "base/allocate.h"
#include "base/clock.h"

typedef enum zl_profile_lane {
  ZL_PROFILE_COMPUTE,
  ZL_PROFILE_STALL, // the program's thread waits
  ZL_PROFILE_READS,
  ZL_PROFILE_WRITES,
  ZL_PROFILE_COLLECTIVES,
  ZL_PROFILE_PLACE, // an instant, at which bytes enter the tier `detail`, or if negative leave
  ZL_PROFILE_LANE_COUNT,
} zl_profile_lane;

typedef struct zl_interval {
  double begin, end;
  zl_profile_lane lane;
  const char *detail; // a constant, or NULL
  int64_t bytes;
  char name[88];
} zl_interval;

enum { ZL_PROFILE_TIERS = 3, ZL_PROFILE_KINDS = 4 };

typedef struct zl_level {
  double time;
  int64_t bytes[ZL_PROFILE_TIERS][ZL_PROFILE_KINDS];
} zl_level;

typedef struct zl_profile {
  _Atomic bool is_on;
  pthread_mutex_t mutex; // guards the rest, since transfers and collectives have their own threads
  ZL_ARRAY(zl_interval) intervals;
  ZL_ARRAY(zl_level) levels; // only the program's thread touches these, and it thins them
  int64_t dropped;           // past the limit, or for want of memory
} zl_profile;

// A back end with no profile has NULL.
static inline bool zl_profiling(const zl_profile *profile) {
  return profile && profile->is_on;
}

// The time, or 0 if nothing is being recorded.
static inline double zl_profile_now(const zl_profile *profile) {
  return zl_profiling(profile) ? zl_seconds() : 0;
}

// Records an interval that ends now, unless it began at 0.
void zl_profile_add(zl_profile *profile, zl_profile_lane lane, double begin, const char *name,
                    const char *detail, int64_t bytes);
void zl_profile_add_level(zl_profile *profile, const zl_level *level);

// Stops recording. Its arrays are then the caller's to read, until it is cleared.
void zl_profile_stop(zl_profile *profile);
void zl_profile_clear(zl_profile *profile);
