// From the budget of a whole process to the capacity that buffers may fill.
#include <malloc.h>

#include "base/clock.h"
#include "base/process.h"
#include "memory/manager.h"

static const double seconds_between_measures = 0.01;

int64_t zl_memory_held(const zl_memory *memory) {
  return zl_trim(memory, ZL_MAX_SIZE);
}

// The process, less the buffers, plus what it may add before the next measure: stacks and library
// pages that have not been touched yet, and growth of the Lua heap.
static int64_t measure_process(const zl_memory *memory) {
  const int64_t rest = zl_resident_bytes() - zl_memory_held(memory);
  return zl_round_up(zl_max(rest, 0), ZL_MIB) + (6 + memory->backend->threads) * ZL_MIB;
}

static int64_t device_libraries(const zl_memory *memory) {
  return memory->upper ? memory->upper->backend->host_growth : 0;
}

int64_t zl_reserve_allowance(const zl_memory *memory) {
  return zl_round_up(zl_late_allowance(device_libraries(memory)), ZL_MIB);
}

static int64_t margin(const zl_memory *memory) {
  return zl_round_up(zl_late_margin(device_libraries(memory)), ZL_MIB);
}

void zl_reserve_apply(zl_memory *memory, int64_t budget, int64_t reserve) {
  memory->stats.budget = budget;
  memory->stats.reserve = reserve;
  memory->stats.capacity = budget - reserve;
  zl_trim(memory, memory->stats.capacity);
}

// The reserve only grows: mapped pages that are not yet touched make a measure too low. So the
// allowance is added once, as work begins, and what a device's libraries then load uses it up.
static void refresh_ram(zl_memory *memory) {
  if (!memory->measures_reserve || zl_seconds() < memory->measured_at + seconds_between_measures)
    return;
  const int64_t spare = memory->measured_at == 0 ? zl_reserve_allowance(memory) : margin(memory);
  zl_reserve_apply(memory, memory->stats.budget,
                   zl_max(memory->stats.reserve, measure_process(memory) + spare));
  memory->measured_at = zl_seconds();
}

static void refresh_device(zl_memory *memory) {
  zl_backend *device = memory->backend;
  if (!device->measure) return;
  device->measure(device);
  if (device->reserve > memory->stats.reserve)
    zl_reserve_apply(memory, memory->stats.budget, device->reserve);
}

void zl_reserve_refresh(zl_memory *memory) {
  if (memory->lower) refresh_device(memory);
  refresh_ram(memory->lower ? memory->lower : memory);
}

// The margin is for what the caller's own trials load before it sets a budget.
int64_t zl_memory_least_reserve(const zl_memory *memory, int64_t resident) {
  malloc_trim(0);
  if (!memory->measures_reserve) return memory->stats.reserve;
  const int64_t more = zl_round_up(zl_max(0, resident - zl_resident_bytes()), ZL_MIB);
  return measure_process(memory) + more + zl_reserve_allowance(memory) + margin(memory);
}

int64_t zl_reserve_measure_least(const zl_memory *memory) {
  malloc_trim(0);
  zl_trim(memory, 0);
  return measure_process(memory);
}

void zl_memory_renew_reserve(zl_memory *memory) {
  if (!memory->measures_reserve) return;
  zl_reserve_apply(memory, memory->stats.budget,
                   zl_reserve_measure_least(memory) + zl_reserve_allowance(memory));
  memory->measured_at = 0;
}

// What has been used of the allowance is not allowed for again.
void zl_reserve_shrink(zl_memory *memory) {
  if (!memory->measures_reserve) return;
  const int64_t process = zl_reserve_measure_least(memory);
  const int64_t unused = zl_min(memory->stats.reserve - process, zl_reserve_allowance(memory));
  zl_reserve_apply(memory, memory->stats.budget, process + zl_max(unused, margin(memory)));
}

zl_text zl_budget_for(int64_t capacity, int64_t reserve) {
  return zl_size_text(zl_round_up(capacity + reserve, reserve ? ZL_MIB : ZL_KIB));
}

zl_status zl_budget_exceeded(zl_memory *memory, int64_t bytes, bool policy_refused) {
  const zl_memory_stats *stats = &memory->stats;
  const int64_t needed = policy_refused ? zl_compute_tier(memory)->used + bytes : memory->pinned;
  zl_set_message("the %sbudget of %s leaves %s for tensors",
                 memory->backend->tier == ZL_TIER_GPU ? "GPU " : "",
                 zl_size_text(stats->budget).chars, zl_size_text(zl_max(0, stats->capacity)).chars);
  if (policy_refused) {
    zl_set_message("%s, %s is held, %s more is needed, and the policy '%s' names no victim",
                   zl_message(), zl_size_text(needed - bytes).chars, zl_size_text(bytes).chars,
                   memory->policy ? memory->policy->name : "none");
  } else {
    zl_set_message("%s, and one op needs %s at once", zl_message(), zl_size_text(needed).chars);
  }
  return zl_fail(ZL_OVER_BUDGET, "out of memory: %s; it needs a budget of at least %s",
                 zl_message(), zl_budget_for(needed, stats->reserve).chars);
}
