// What the manager tells a profile.
#include "memory/manager.h"

_Static_assert((int)ZL_PROFILE_TIERS == ZL_TIER_COUNT && (int)ZL_PROFILE_KINDS == ZL_KIND_COUNT,
               "a level has a figure for each tier and kind");

const char *const zl_kind_names[] = {"parameter", "gradient", "optimizer", "activation", NULL};
const char *const zl_tier_names[] = {"gpu", "ram", "disk", NULL};

enum { MOST_LEVELS = 4096 };

static void record_move(zl_profile *profile, zl_buffer *buffer) {
  const char *before = buffer->observed_place;
  const char *place = buffer->born ? zl_tier_names[zl_tier_of(buffer)] : NULL;
  if (place == before) return;
  buffer->observed_place = place;
  // Under a device, it is the buffer which this one backs that may have moved.
  if (buffer->memory->upper) {
    zl_buffer *backed = buffer->memory->upper->oldest;
    while (backed && backed->backing != buffer) backed = backed->newer;
    if (backed && backed->name) record_move(profile, backed);
    return;
  }
  const double now = zl_seconds();
  const int64_t bytes = buffer->seen.bytes;
  if (before) zl_profile_add(profile, ZL_PROFILE_PLACE, now, buffer->name, before, -bytes);
  if (place) zl_profile_add(profile, ZL_PROFILE_PLACE, now, buffer->name, place, bytes);
}

void zl_observe_place(zl_buffer *buffer) {
  zl_profile *profile = buffer->memory->backend->profile;
  if (!zl_profiling(profile)) return;
  if (buffer->name) record_move(profile, buffer);
  zl_observe_levels(buffer->memory);
}

static int64_t bytes_in(const zl_level *level, zl_tier tier) {
  int64_t bytes = 0;
  for (zl_kind kind = 0; kind < ZL_KIND_COUNT; kind++) bytes += level->bytes[tier][kind];
  return bytes;
}

// Cuts the time so far into equal spans, and keeps the fullest and the last level of each.
static void thin_levels(zl_profile *profile, zl_tier tier) {
  zl_level *levels = profile->levels.items;
  const int64_t count = profile->levels.count;
  const double span = (levels[count - 1].time - levels[0].time) / (0.25 * MOST_LEVELS);
  int64_t kept = 1;
  for (int64_t first = 1, last; first < count; first = last + 1) {
    int64_t fullest = first;
    for (last = first; last + 1 < count && levels[last + 1].time <= levels[first].time + span;) {
      if (bytes_in(&levels[++last], tier) > bytes_in(&levels[fullest], tier)) fullest = last;
    }
    if (fullest != last) levels[kept++] = levels[fullest];
    levels[kept++] = levels[last];
  }
  profile->levels.count = kept;
}

// Records count against RAM's budget, so the profile ends before they take what an op needs. Until
// something has been evicted, the policy may be one that never does.
static void keep_within_budget(zl_profile *profile, const zl_memory *ram) {
  const zl_memory_stats *stats = &ram->stats;
  const int64_t needed = stats->evictions ? stats->peak_pinned : stats->tiers[ZL_TIER_RAM].peak;
  const int64_t room = ZL_MIB + zl_max(stats->capacity - needed, 0) / 8;
  pthread_mutex_lock(&profile->mutex);
  if (profile->is_on && profile->intervals.count * (int64_t)sizeof(zl_interval) > room) {
    profile->is_on = false;
    profile->dropped++;
  }
  pthread_mutex_unlock(&profile->mutex);
}

void zl_observe_levels(const zl_memory *memory) {
  zl_profile *profile = memory->backend->profile;
  if (!zl_profiling(profile)) return;
  zl_level level = {.time = zl_seconds()};
  if (memory->upper) memory = memory->upper;
  for (const zl_memory *each = memory; each; each = each->lower) {
    for (zl_tier tier = 0; tier < ZL_TIER_COUNT; tier++) {
      for (zl_kind kind = 0; kind < ZL_KIND_COUNT; kind++)
        level.bytes[tier][kind] += each->stats.tiers[tier].bytes[kind];
    }
  }
  if (profile->levels.count >= MOST_LEVELS) thin_levels(profile, memory->backend->tier);
  zl_profile_add_level(profile, &level);
  keep_within_budget(profile, memory->lower ? memory->lower : memory);
}

void zl_memory_observe(zl_memory *memory) {
  for (zl_buffer *buffer = memory->oldest; buffer; buffer = buffer->newer) {
    buffer->observed_place = NULL;
    if (buffer->backing) buffer->backing->observed_place = NULL;
    zl_observe_place(buffer);
  }
  zl_observe_levels(memory);
}

zl_status zl_observe_wait(const zl_buffer *buffer, zl_event event) {
  const zl_memory *memory = buffer->memory;
  zl_profile *profile = memory->backend->profile;
  const double began = zl_profiling(profile) && !zl_event_happened(event) ? zl_seconds() : 0;
  ZL_TRY(zl_event_synchronize(event));
  static const char *const collectives[] = {[ZL_KIND_PARAMETER] = "gathers",
                                            [ZL_KIND_GRADIENT] = "reduces",
                                            [ZL_KIND_OPTIMIZER] = "gathers",
                                            [ZL_KIND_ACTIVATION] = "other collectives"};
  const char *cause = "disk";
  for (zl_lane lane = 0; lane < ZL_LANE_HOST && began > 0; lane++) {
    if (event.stream != zl_lane_stream(memory, lane)) continue;
    cause = lane == ZL_LANE_COLLECTIVES ? collectives[buffer->seen.kind]
            : lane == ZL_LANE_COMPUTE   ? "kernels"
            : lane == ZL_LANE_UPDATES   ? "updates"
            : lane == ZL_LANE_LOANS     ? "checkpoints"
                                        : "ram";
    break;
  }
  zl_profile_add(profile, ZL_PROFILE_STALL, began, zl_buffer_label(buffer), cause, 0);
  return ZL_OK;
}
