// Keeping to a new budget, and making way within one for memory that is no buffer's.
#include "base/process.h"
#include "memory/manager.h"

zl_status zl_memory_set_budget(zl_memory *memory, int64_t budget, int64_t reserve) {
  const bool measures = reserve == ZL_MEASURED_RESERVE;
  if (measures) reserve = zl_reserve_measure_least(memory) + zl_reserve_allowance(memory);
  if (budget <= reserve + memory->pinned) {
    const bool on_gpu = memory->backend->tier == ZL_TIER_GPU;
    return zl_fail(
        ZL_OVER_BUDGET,
        "a %sbudget of %s leaves no room for tensors: %s %s, so it needs at least %s",
        on_gpu ? "GPU " : "", zl_size_text(budget).chars,
        on_gpu ? "CUDA and the kernels' workspaces take" : "the rest of the process takes",
        zl_size_text(reserve).chars, zl_budget_for(memory->pinned + 1, reserve).chars);
  }
  const zl_memory_stats before = memory->stats;
  const bool measured_before = memory->measures_reserve;
  memory->measures_reserve = measures;
  memory->measured_at = 0;
  zl_reserve_apply(memory, budget, reserve);
  const zl_status status = zl_make_room(memory, 0);
  if (status == ZL_OK) {
    zl_trim(memory, memory->stats.capacity);
  } else {
    memory->measures_reserve = measured_before;
    zl_reserve_apply(memory, before.budget, before.reserve);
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
  const int64_t process = zl_reserve_measure_least(memory);
  int64_t kept = memory->pinned;
  for (int64_t lack; (lack = bytes - zl_memory_headroom(memory)) > 0;) {
    bool evicted = false;
    if (lack <= zl_memory_held(memory) - memory->pinned) {
      ZL_TRY(zl_evict_more(memory, lack, &evicted));
      kept = zl_trim(memory, 0);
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
