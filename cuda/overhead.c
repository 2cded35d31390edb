#include "overhead.h"

#include "base/clock.h"
#include "base/sizes.h"

static const double seconds_between_measures = 0.1;

static zl_status measure_unclaimed(zl_overhead *overhead, int64_t allocated) {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  ZL_TRY(zl_cuda_enter(overhead->device));
  ZL_TRY(zl_cuda_check(overhead->device, cudaMemGetInfo(&free_bytes, &total_bytes),
                       "measure its memory"));
  overhead->unclaimed = (int64_t)(total_bytes - free_bytes) - allocated;
  overhead->measured_at = zl_seconds();
  overhead->device->may_have_grown = false;
  return ZL_OK;
}

// Other processes may hold part of the card, so this believes no more than a context is likely to
// take. Most of one is a stack for each thread that the card can run.
static int64_t estimate(const zl_overhead *overhead) {
  return zl_min(overhead->unclaimed,
                (128 + 4 * overhead->device->properties.multiProcessorCount) * ZL_MIB);
}

static void allow_for(zl_overhead *overhead, int64_t bytes) {
  overhead->bound = zl_round_up(bytes + zl_late_allowance(overhead->first), ZL_MIB);
}

zl_status zl_overhead_start(zl_overhead *overhead, zl_cuda_device *device, zl_nvml *nvml,
                            int64_t allocated) {
  *overhead = (zl_overhead){.device = device, .nvml = nvml};
  ZL_TRY(measure_unclaimed(overhead, allocated));
  const int64_t used = nvml ? zl_nvml_used(nvml) : -1;
  overhead->first = zl_max(0, used < 0 ? estimate(overhead) : used - allocated);
  allow_for(overhead, overhead->first);
  return ZL_OK;
}

// NVML takes milliseconds, so it is asked only when someone's use of the card has changed.
void zl_overhead_refresh(zl_overhead *overhead, int64_t allocated) {
  if (!overhead->nvml) return;
  if (!overhead->device->may_have_grown &&
      zl_seconds() < overhead->measured_at + seconds_between_measures)
    return;
  const int64_t before = overhead->unclaimed;
  if (measure_unclaimed(overhead, allocated) != ZL_OK || overhead->unclaimed == before) return;
  const int64_t bytes = zl_nvml_used(overhead->nvml) - allocated;
  if (bytes + zl_late_margin(overhead->first) > overhead->bound) allow_for(overhead, bytes);
}
