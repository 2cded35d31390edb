// From the budget of a whole process to the capacity that buffers may fill.
#include <malloc.h>

#include "base/clock.h"
#include "base/process.h"
#include "memory/manager.h"

static const double seconds_between_measures = 0.01;

static int64_t trim(const zl_memory *memory, int64_t limit) {
  return memory->allocator->trim(memory->allocator, limit);
}

int64_t zl_memory_held(const zl_memory *memory) {
  return trim(memory, ZL_MAX_SIZE);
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

static int64_t allowance(const zl_memory *memory) {
  return zl_round_up(zl_late_allowance(device_libraries(memory)), ZL_MIB);
}

static int64_t margin(const zl_memory *memory) {
  return zl_round_up(zl_late_margin(device_libraries(memory)), ZL_MIB);
}

static void apply(zl_memory *memory, int64_t budget, int64_t reserve) {
  memory->stats.budget = budget;
  memory->stats.reserve = reserve;
  memory->stats.capacity = budget - reserve;
  trim(memory, memory->stats.capacity);
}

// The reserve only grows: mapped pages that are not yet touched make a measure too low. So the
// allowance is added once, as work begins, and what a device's libraries then load uses it up.
static void refresh_ram(zl_memory *memory) {
  if (!memory->measures_reserve || zl_seconds() < memory->measured_at + seconds_between_measures)
    return;
  const int64_t spare = memory->measured_at == 0 ? allowance(memory) : margin(memory);
  apply(memory, memory->stats.budget,
        zl_max(memory->stats.reserve, measure_process(memory) + spare));
  memory->measured_at = zl_seconds();
}

static void refresh_device(zl_memory *memory) {
  zl_backend *device = memory->backend;
  if (!device->measure) return;
  device->measure(device);
  if (device->reserve > memory->stats.reserve) apply(memory, memory->stats.budget, device->reserve);
}

void zl_budget_refresh(zl_memory *memory) {
  if (memory->lower) refresh_device(memory);
  refresh_ram(memory->lower ? memory->lower : memory);
}

// The margin is for what the caller's own trials load before it sets a budget.
int64_t zl_memory_least_reserve(const zl_memory *memory, int64_t resident) {
  malloc_trim(0);
  if (!memory->measures_reserve) return memory->stats.reserve;
  const int64_t more = zl_round_up(zl_max(0, resident - zl_resident_bytes()), ZL_MIB);
  return measure_process(memory) + more + allowance(memory) + margin(memory);
}

static int64_t measure_least_process(const zl_memory *memory) {
  malloc_trim(0);
  trim(memory, 0);
  return measure_process(memory);
}

void zl_memory_renew_reserve(zl_memory *memory) {
  if (!memory->measures_reserve) return;
  apply(memory, memory->stats.budget, measure_least_process(memory) + allowance(memory));
  memory->measured_at = 0;
}

// What has been used of the allowance is not allowed for again.
void zl_budget_shrink_reserve(zl_memory *memory) {
  if (!memory->measures_reserve) return;
  const int64_t process = measure_least_process(memory);
  const int64_t unused = zl_min(memory->stats.reserve - process, allowance(memory));
  apply(memory, memory->stats.budget, process + zl_max(unused, margin(memory)));
}

static zl_text budget_for(int64_t capacity, int64_t reserve) {
  return zl_size_text(zl_round_up(capacity + reserve, reserve ? ZL_MIB : ZL_KIB));
}

zl_status zl_memory_set_budget(zl_memory *memory, int64_t budget, int64_t reserve) {
  const bool measures = reserve == ZL_MEASURED_RESERVE;
  if (measures) reserve = measure_least_process(memory) + allowance(memory);
  if (budget <= reserve + memory->pinned) {
    const bool on_gpu = memory->backend->tier == ZL_TIER_GPU;
    return zl_fail(
        ZL_OVER_BUDGET,
        "a %sbudget of %s leaves no room for tensors: %s %s, so it needs at least %s",
        on_gpu ? "GPU " : "", zl_size_text(budget).chars,
        on_gpu ? "CUDA and the kernels' workspaces take" : "the rest of the process takes",
        zl_size_text(reserve).chars, budget_for(memory->pinned + 1, reserve).chars);
  }
  const zl_memory_stats before = memory->stats;
  const bool measured_before = memory->measures_reserve;
  memory->measures_reserve = measures;
  memory->measured_at = 0;
  apply(memory, budget, reserve);
  const zl_status status = zl_make_room(memory, 0);
  if (status == ZL_OK) {
    trim(memory, memory->stats.capacity);
  } else {
    memory->measures_reserve = measured_before;
    apply(memory, before.budget, before.reserve);
  }
  return status;
}

// The slack is for requests too small to measure for, and for Lua's garbage between them.
static const int64_t most_unmeasured = ZL_MIB, parsers_slack = 3 * ZL_MIB;

int64_t zl_memory_headroom(const zl_memory *memory) {
  if (!memory->measures_reserve) return ZL_MAX_SIZE;
  return memory->stats.budget - zl_resident_bytes() - parsers_slack;
}

zl_status zl_memory_make_way(zl_memory *memory, int64_t bytes, int64_t most) {
  memory->unmeasured += bytes;
  if (memory->unmeasured < most_unmeasured) return ZL_OK;
  memory->unmeasured = 0;
  if (bytes <= zl_memory_headroom(memory)) return ZL_OK;
  if (memory->reclaimer) memory->reclaimer(memory->reclaimer_context, 0);
  const int64_t process = measure_least_process(memory);
  int64_t kept = memory->pinned;
  for (int64_t lack; (lack = bytes - zl_memory_headroom(memory)) > 0;) {
    bool evicted = false;
    if (lack <= zl_memory_held(memory) - memory->pinned) {
      ZL_TRY(zl_evict_more(memory, lack, &evicted));
      kept = trim(memory, 0);
    }
    if (evicted) continue;
    return zl_fail(ZL_INVALID,
                   "reading it may take %s, which the budget of %s has no room for; a budget of "
                   "%lldMiB would do",
                   zl_size_text(most).chars, zl_size_text(memory->stats.budget).chars,
                   (long long)zl_divide_up(process + kept + most, ZL_MIB));
  }
  return ZL_OK;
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
                 zl_message(), budget_for(needed, stats->reserve).chars);
}
