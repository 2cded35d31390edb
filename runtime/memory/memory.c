// A manager's lifetime, its policy and its place in the stack.
#include "memory/manager.h"

// In bytes a second, until the planner has measured them.
static const double usual_disk_rate = 750e6, usual_device_rate = 20e9;

zl_status zl_memory_open(zl_backend *backend, zl_disk *disk, const zl_iterations *iterations,
                         zl_memory **memory) {
  zl_memory *opened = zl_allocate(1, sizeof *opened);
  if (!opened) return ZL_NO_MEMORY;
  opened->backend = backend;
  opened->allocator = backend->memory;
  opened->disk = disk;
  opened->below = &zl_spill_tier;
  opened->link_rate = usual_disk_rate;
  opened->history.iterations = iterations;
  opened->moving_end = &opened->moving;
  opened->stats.budget = opened->stats.capacity = ZL_MAX_SIZE;
  *memory = opened;
  return ZL_OK;
}

void zl_memory_stop(zl_memory *memory) {
  if (!memory) return;
  zl_moves_abandon(memory);
  if (memory->backend->tier == ZL_TIER_RAM) zl_memory_set_policy(memory, NULL);
}

void zl_memory_close(zl_memory *memory) {
  if (!memory) return;
  if (memory->lower) memory->lower->upper = NULL;
  zl_history_close(&memory->history);
  free(memory->disk_gaps.ranges.items);
  free(memory->lent_gaps.ranges.items);
  free(memory->candidates.items);
  free(memory->victims.buffers.items);
  free(memory->outlook.loads.items);
  free(memory->addressed.items);
  free(memory);
}

void zl_memory_stack(zl_memory *upper, zl_memory *lower, bool stacked) {
  lower->allocator->trim(lower->allocator, 0);
  lower->allocator = stacked ? upper->backend->host_memory : lower->backend->memory;
  lower->upper = stacked ? upper : NULL;
  upper->below = stacked ? &zl_ram_tier : &zl_spill_tier;
  upper->link_rate = usual_device_rate;
  upper->lower = stacked ? lower : NULL;
  upper->policy = stacked ? lower->policy : NULL;
  upper->reclaimer = lower->reclaimer;
  upper->reclaimer_context = lower->reclaimer_context;
  zl_history_forget(&upper->history);
  zl_history_forget(&lower->history);
}

void zl_memory_set_link_rate(zl_memory *memory, double rate) {
  memory->link_rate = rate;
}

void zl_memory_set_reclaimer(zl_memory *memory, zl_reclaimer *reclaimer, void *context) {
  memory->reclaimer = reclaimer;
  memory->reclaimer_context = context;
}

void zl_memory_set_policy(zl_memory *memory, zl_policy *policy) {
  zl_policy *old = memory->policy;
  for (; memory; memory = memory->upper) {
    for (zl_buffer *buffer = memory->oldest; buffer; buffer = buffer->newer)
      zl_forget_advice(buffer);
    memory->policy = policy;
  }
  if (old) old->release(old);
}

const zl_memory_stats *zl_memory_get_stats(zl_memory *memory) {
  zl_moves_poll(memory);
  return &memory->stats;
}

void zl_memory_forget_traces(zl_memory *memory) {
  for (; memory; memory = memory->lower) zl_history_forget(&memory->history);
}

void zl_memory_reset(zl_memory *memory) {
  zl_memory_settle(memory);
  for (zl_buffer *buffer = memory->oldest; buffer; buffer = buffer->newer) zl_discard(buffer);
  memory->stats = (zl_memory_stats){
      .buffers = memory->stats.buffers, .budget = ZL_MAX_SIZE, .capacity = ZL_MAX_SIZE};
  memory->disk_gaps.ranges.count = memory->disk_gaps.bytes = 0;
  memory->lent_gaps.ranges.count = memory->lent_gaps.bytes = 0;
  zl_history_forget(&memory->history);
}
