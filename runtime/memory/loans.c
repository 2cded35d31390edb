// Lending a buffer's bytes, as they are now, to a reader in the background. Nothing is copied for
// it unless the buffer is written before the reader has finished.
#include <string.h>

#include "memory/manager.h"

// The copy in RAM is dropped at once if it was made for this, and lives on until it has been read.
static zl_status lend_from_device(zl_buffer *buffer, zl_borrower *borrower, void *context) {
  const bool had_copy = buffer->backing != NULL;
  ZL_TRY(zl_buffer_write_back(buffer));
  const zl_status status = zl_buffer_lend(buffer->backing, borrower, context);
  if (!had_copy) zl_make_dirty(buffer);
  return status;
}

zl_status zl_buffer_lend(zl_buffer *buffer, zl_borrower *borrower, void *context) {
  zl_memory *memory = buffer->memory;
  if (!buffer->born) return zl_fail(ZL_INVALID, "%s has no values yet", zl_buffer_label(buffer));
  if (memory->lower) return lend_from_device(buffer, borrower, context);
  if (buffer->leaving && buffer->motion == ZL_STORING) ZL_TRY(zl_moves_await(buffer));
  if (buffer->address && !buffer->leaving && buffer->motion != ZL_LOADING) {
    zl_stream_hasten(buffer->written.stream);
    const zl_loan loan = {buffer->address, -1, buffer->written};
    return borrower(context, loan, &buffer->used[ZL_LANE_LOANS]);
  }
  buffer->is_lent_below = true;
  return borrower(context, (zl_loan){NULL, buffer->disk_offset, {0}}, &memory->loans_below);
}

// Leaves the old address to a buffer that is gone as soon as it has been read.
static zl_status move_aside(zl_buffer *buffer) {
  zl_memory *memory = buffer->memory;
  ZL_TRY(zl_observe_wait(buffer, buffer->written));
  zl_buffer *old = NULL;
  ZL_TRY(zl_buffer_create(memory, buffer->seen.bytes, buffer->seen.kind, &old));
  const zl_status status = zl_bring_in(old, memory->stats.capacity);
  if (status == ZL_OK) {
    void *fresh = memcpy(old->address, buffer->address, buffer->seen.bytes);
    old->address = buffer->address;
    buffer->address = fresh;
    memcpy(old->used, buffer->used, sizeof old->used);
  }
  zl_buffer_release(old);
  return status;
}

zl_status zl_end_loan(zl_buffer *buffer, bool may_move) {
  const zl_event read = buffer->used[ZL_LANE_LOANS];
  may_move &= buffer->motion == ZL_STILL && zl_free_bytes(buffer->memory) >= buffer->seen.bytes;
  if (!zl_event_happened(read) && !(may_move && move_aside(buffer) == ZL_OK))
    ZL_TRY(zl_observe_wait(buffer, read));
  buffer->used[ZL_LANE_LOANS] = (zl_event){0};
  return ZL_OK;
}
