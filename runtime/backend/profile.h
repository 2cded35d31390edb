// What each lane of a rank did and when, and where its bytes were, while a profile is being taken.
#pragma once

#include <pthread.h>
#include <stdbool.h>

#include "backend/stream.h"
#include "base/allocate.h"
#include "base/clock.h"

typedef enum zl_profile_lane {
  ZL_PROFILE_COMPUTE,
  ZL_PROFILE_STALL, // the program's thread waits
  ZL_PROFILE_READS,
  ZL_PROFILE_WRITES,
  ZL_PROFILE_COLLECTIVES,
  ZL_PROFILE_UPLOADS,
  ZL_PROFILE_DOWNLOADS,
  ZL_PROFILE_DEVICE_COLLECTIVES,
  ZL_PROFILE_HOST,  // kernels on the CPU, beside a device
  ZL_PROFILE_WAVES, // a wave's pass, whose `detail` is "forward" or "backward"
  ZL_PROFILE_TURNS, // a micro-batch's turn at one stretch, likewise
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

// See cpu/watch.h.
typedef struct zl_watcher {
  zl_stream *stream; // NULL until its lane has work
  double ended;      // the last work; only the stream's thread touches this
} zl_watcher;

typedef struct zl_profile {
  _Atomic bool is_on;
  zl_watcher watchers[ZL_PROFILE_LANE_COUNT];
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

// How far a stream had come, and when. All zeros if nothing is being recorded.
typedef struct zl_profile_mark {
  double time;
  zl_event event;
} zl_profile_mark;

// Take it after the stream has been told what to wait for, and just before the work to be timed.
static inline zl_profile_mark zl_profile_mark_of(const zl_profile *profile, zl_stream *stream) {
  if (!zl_profiling(profile)) return (zl_profile_mark){0};
  return (zl_profile_mark){zl_seconds(), stream->record(stream)};
}

// Records an interval that ends now, unless it began at 0.
void zl_profile_add(zl_profile *profile, zl_profile_lane lane, double begin, const char *name,
                    const char *detail, int64_t bytes);
void zl_profile_add_turn(zl_profile *profile, double begin, const char *pass, int64_t micro_batch,
                         int64_t stretch);
void zl_profile_add_level(zl_profile *profile, const zl_level *level);

// Waits for the work that is being watched, and stops recording. Its arrays are then the caller's
// to read, until it is cleared.
void zl_profile_stop(zl_profile *profile);
void zl_profile_clear(zl_profile *profile);
