// What the manager tells a profile.
#include "memory/manager.h"

_Static_assert((int)ZL_PROFILE_TIERS == ZL_TIER_COUNT && (int)ZL_PROFILE_KINDS == ZL_KIND_COUNT,
               "a level has a figure for each tier and kind");

void zl_observe_place(zl_buffer *buffer) {
  zl_profile *profile = buffer->memory->backend->profile;
  if (!zl_profiling(profile) || !buffer->name || buffer->memory->upper) return;
  const char *place = buffer->born ? zl_tier_names[zl_buffer_tier(buffer)] : NULL;
  if (place == buffer->observed_place) return;
  buffer->observed_place = place;
  zl_profile_add(profile, ZL_PROFILE_PLACE, zl_seconds(), buffer->name, place, buffer->seen.bytes);
}

void zl_observe_levels(const zl_memory *memory) {
  zl_profile *profile = memory->backend->profile;
  if (!zl_profiling(profile)) return;
  zl_level level = {.time = zl_seconds()};
  if (memory->upper) memory = memory->upper;
  for (; memory; memory = memory->lower) {
    for (zl_tier tier = 0; tier < ZL_TIER_COUNT; tier++) {
      for (zl_kind kind = 0; kind < ZL_KIND_COUNT; kind++)
        level.bytes[tier][kind] += memory->stats.tiers[tier].bytes[kind];
    }
  }
  zl_profile_add_level(profile, &level);
}

void zl_memory_observe(zl_memory *memory) {
  for (zl_buffer *buffer = memory->oldest; buffer; buffer = buffer->newer) {
    buffer->observed_place = NULL;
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
                                        : "ram";
  }
  zl_profile_add(profile, ZL_PROFILE_STALL, began, zl_buffer_label(buffer), cause, 0);
  return ZL_OK;
}
