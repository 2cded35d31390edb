// The tier below RAM: each buffer's copy is a range of the spill file.
#include <errno.h>
#include <stdio.h>

#include "memory/manager.h"

static int64_t disk_bytes(const zl_buffer *buffer) {
  return zl_round_up(buffer->seen.bytes, ZL_DISK_BLOCK);
}

static zl_status start(zl_buffer *buffer, zl_motion motion) {
  zl_memory *memory = buffer->memory;
  const bool write = motion == ZL_STORING;
  buffer->error = ECANCELED; // unless the transfer runs
  zl_transfer transfer = {write,
                          buffer->address,
                          buffer->disk_offset,
                          buffer->seen.bytes,
                          write ? buffer->written : (zl_event){0},
                          &buffer->error,
                          memory->backend->profile,
                          ""};
  if (zl_profiling(transfer.profile))
    snprintf(transfer.name, sizeof transfer.name, "%s", zl_buffer_label(buffer));
  ZL_TRY(memory->disk->submit(memory->disk, &transfer, &buffer->moved));
  zl_set_motion(buffer, motion);
  zl_count_move(buffer, write);
  return ZL_OK;
}

static void take_back_lent_gaps(zl_memory *memory) {
  zl_extents *lent = &memory->lent_gaps;
  if (lent->bytes == 0 || !zl_event_happened(memory->loans_below)) return;
  for (int64_t i = 0; i < lent->ranges.count; i++)
    zl_extents_add(&memory->disk_gaps, lent->ranges.items[i]);
  lent->ranges.count = lent->bytes = 0;
}

static zl_status store(zl_buffer *buffer) {
  zl_memory *memory = buffer->memory;
  take_back_lent_gaps(memory);
  const zl_extent gap = zl_extents_take(&memory->disk_gaps, disk_bytes(buffer), disk_bytes(buffer));
  zl_account(buffer, -1);
  buffer->disk_offset = gap.bytes > 0 ? gap.start : memory->stats.spill_file;
  buffer->seen.dirty = false;
  zl_account(buffer, 1);
  if (gap.bytes == 0) memory->stats.spill_file += disk_bytes(buffer);
  const zl_status status = start(buffer, ZL_STORING);
  if (status != ZL_OK) zl_make_dirty(buffer);
  return status;
}

static zl_status load(zl_buffer *buffer) {
  return start(buffer, ZL_LOADING);
}

static bool can_load(const zl_buffer *buffer) {
  (void)buffer;
  return true;
}

static void forget(zl_buffer *buffer) {
  zl_memory *memory = buffer->memory;
  zl_extents_add(buffer->is_lent_below ? &memory->lent_gaps : &memory->disk_gaps,
                 (zl_extent){buffer->disk_offset, disk_bytes(buffer)});
  buffer->is_lent_below = false;
  buffer->disk_offset = -1;
}

const zl_lower_tier zl_spill_tier = {store, load, can_load, forget, NULL};
