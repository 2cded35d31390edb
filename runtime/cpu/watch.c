#include "cpu/watch.h"

#include <math.h>
#include <stdio.h>

#include "cpu/stream.h"

typedef struct watch_task {
  zl_profile *profile;
  zl_interval interval;
  zl_event before, after;
} watch_task;

// If the work fails, whoever needs it reports that.
static zl_status watch(const void *payload) {
  const watch_task *task = payload;
  const zl_interval *interval = &task->interval;
  zl_watcher *watcher = &task->profile->watchers[interval->lane];
  // Work that is found running began when it was given, or when the work before it ended.
  double begin = fmax(interval->begin, watcher->ended);
  if (!zl_event_happened(task->before)) {
    if (zl_event_synchronize(task->before) != ZL_OK) return ZL_OK;
    begin = zl_seconds();
  }
  if (zl_event_synchronize(task->after) != ZL_OK) return ZL_OK;
  zl_profile_add(task->profile, interval->lane, begin, interval->name, NULL, interval->bytes);
  watcher->ended = zl_seconds();
  return ZL_OK;
}

void zl_watch(zl_profile *profile, zl_profile_lane lane, zl_profile_mark mark, const char *name,
              int64_t bytes) {
  if (mark.time == 0) return;
  zl_stream *stream = mark.event.stream;
  if (!stream) { // it runs its work at once
    zl_profile_add(profile, lane, mark.time, name, NULL, bytes);
    return;
  }
  watch_task task = {profile,
                     {.begin = mark.time, .lane = lane, .bytes = bytes},
                     mark.event,
                     stream->record(stream)};
  snprintf(task.interval.name, sizeof task.interval.name, "%s", name);
  zl_stream **thread = &profile->watchers[lane].stream;
  if ((*thread || zl_host_stream_open(ZL_HOST_THREADED, thread) == ZL_OK) &&
      zl_host_stream_submit(*thread, watch, &task, sizeof task) == ZL_OK)
    return;
  pthread_mutex_lock(&profile->mutex);
  profile->dropped++;
  pthread_mutex_unlock(&profile->mutex);
}
