#include "io/snapshot.h"

#include <stdio.h>
#include <string.h>

#include "cpu/stream.h"
#include "io/digest.h"
#include "io/file.h"
#include "tensor/pages.h"

enum { RELAY_BYTES = 256 << 10 };

typedef struct piece {
  zl_buffer *buffer;       // NULL once it has been lent
  int64_t from, to, bytes; // in the buffer and in the file
} piece;

struct zl_snapshot {
  zl_runtime *runtime;
  ZL_ARRAY(piece) pieces;
  int64_t bytes;
  bool has_started;
  zl_file *file, *receipt;
  char *companions[2];
  zl_stream *stream;
  zl_event done;
  _Atomic bool is_abandoned;

  // These are the background's until `done`. Its stream must not fail, as buffers wait for it.
  zl_status failure;
  char message[ZL_MESSAGE_SIZE];
  int64_t receipt_bytes;
  char relay[RELAY_BYTES + ZL_DISK_BLOCK]; // from the spill file, which takes only aligned blocks
};

// The pieces of one buffer.
typedef struct batch {
  zl_snapshot *snapshot;
  int64_t first, end;
  zl_loan loan;
} batch;

zl_status zl_snapshot_create(zl_runtime *runtime, zl_snapshot **snapshot) {
  *snapshot = zl_allocate(1, sizeof **snapshot);
  if (!*snapshot) return ZL_NO_MEMORY;
  (*snapshot)->runtime = runtime;
  return ZL_OK;
}

void zl_snapshot_release(zl_snapshot *snapshot) {
  snapshot->is_abandoned = true;
  if (!snapshot->runtime->has_stopped) zl_event_synchronize(snapshot->done);
  for (int64_t i = 0; i < snapshot->pieces.count; i++)
    zl_buffer_release(snapshot->pieces.items[i].buffer);
  zl_file_release(snapshot->file);
  zl_file_release(snapshot->receipt);
  for (int i = 0; i < ZL_COUNT(snapshot->companions); i++) free(snapshot->companions[i]);
  free(snapshot->pieces.items);
  free(snapshot);
}

void zl_snapshot_add(zl_scope *scope, zl_snapshot *snapshot, const zl_tensor *vector) {
  const bool is_plain = vector->storage->buffer && !vector->storage->source;
  if (snapshot->has_started || vector->shape.rank != 1 || !zl_tensor_is_contiguous(vector) ||
      vector->dtype != vector->storage->dtype || !(is_plain || zl_is_paged(vector)))
    zl_refuse(scope, "a snapshot takes only plain vectors, before it starts");
  const int64_t size = zl_dtype_size(vector->dtype);
  const zl_range all = {0, zl_tensor_count(vector)};
  for (zl_range page = {0}; zl_ok(scope) && zl_next_page(vector, all, &page);) {
    if (!zl_check(scope, ZL_RESERVE(snapshot->pieces, 1))) return;
    int64_t from = vector->offset + page.first;
    if (!is_plain) from %= vector->storage->source->slab_elements;
    ZL_PUSH(snapshot->pieces) = (piece){zl_buffer_retain(zl_buffer_at(vector, page.first)),
                                        from * size, snapshot->bytes, page.count * size};
    snapshot->bytes += page.count * size;
  }
}

static zl_status relay(zl_snapshot *self, int64_t from, int64_t to, int64_t bytes) {
  char *blocks = self->relay + (-(uintptr_t)self->relay % ZL_DISK_BLOCK);
  for (int64_t done = 0; done < bytes && !self->is_abandoned;) {
    const int64_t skipped = (from + done) % ZL_DISK_BLOCK;
    const int64_t count = zl_min(bytes - done, RELAY_BYTES - skipped);
    ZL_TRY(zl_spill_read(self->runtime->disk, from + done - skipped,
                         zl_round_up(skipped + count, ZL_DISK_BLOCK), blocks));
    ZL_TRY(zl_file_write(self->file, to + done, count, blocks + skipped));
    done += count;
  }
  return ZL_OK;
}

static zl_status write_pieces(const batch *task) {
  zl_snapshot *self = task->snapshot;
  const zl_loan loan = task->loan;
  ZL_TRY(zl_event_synchronize(loan.ready));
  for (int64_t i = task->first; i < task->end; i++) {
    const piece *next = &self->pieces.items[i];
    ZL_TRY(loan.address
               ? zl_file_write(self->file, next->to, next->bytes, loan.address + next->from)
               : relay(self, loan.spill_offset + next->from, next->to, next->bytes));
  }
  return ZL_OK;
}

static zl_status list_in_receipt(zl_snapshot *self, const char *path) {
  uint64_t checksum = 0;
  ZL_TRY(zl_path_sync(path));
  ZL_TRY(zl_path_checksum(path, 0, &checksum));
  zl_text line;
  const int length = snprintf(line.chars, sizeof line.chars, "%016llx  %.100s\n",
                              (unsigned long long)checksum, basename(path));
  ZL_TRY(zl_file_write(self->receipt, self->receipt_bytes, length, line.chars));
  self->receipt_bytes += length;
  return ZL_OK;
}

static zl_status seal(zl_snapshot *self) {
  for (int i = 0; i < ZL_COUNT(self->companions); i++) {
    if (self->companions[i]) ZL_TRY(list_in_receipt(self, self->companions[i]));
  }
  ZL_TRY(zl_file_flush(self->file));
  ZL_TRY(list_in_receipt(self, self->file->path));
  return zl_file_flush(self->receipt);
}

// A batch of no pieces ends the file.
static zl_status run_batch(const void *payload) {
  const batch *task = payload;
  zl_snapshot *self = task->snapshot;
  if (self->failure != ZL_OK || self->is_abandoned) return ZL_OK;
  self->failure = task->first < task->end ? write_pieces(task) : seal(self);
  if (self->failure != ZL_OK) snprintf(self->message, sizeof self->message, "%s", zl_message());
  return ZL_OK;
}

static zl_status submit(const batch *task) {
  zl_snapshot *self = task->snapshot;
  if (!self->stream) return ZL_OK;
  ZL_TRY(zl_host_stream_submit(self->stream, run_batch, task, sizeof *task));
  self->done = self->stream->record(self->stream);
  return ZL_OK;
}

static zl_status borrow(void *context, zl_loan loan, zl_event *done) {
  batch *task = context;
  task->loan = loan;
  ZL_TRY(submit(task));
  *done = task->snapshot->done;
  return ZL_OK;
}

static int by_buffer(const void *a, const void *b) {
  const piece *left = a;
  const piece *right = b;
  const int64_t order = zl_buffer_id(left->buffer) - zl_buffer_id(right->buffer);
  return order != 0 ? (order > 0) - (order < 0) : (left->to > right->to) - (left->to < right->to);
}

static zl_status lend_buffers(zl_snapshot *self, bool spilled_too, bool run_ahead) {
  piece *pieces = self->pieces.items;
  for (batch task = {.snapshot = self}; task.end < self->pieces.count; task.first = task.end) {
    zl_buffer *buffer = pieces[task.first].buffer;
    while (task.end < self->pieces.count && pieces[task.end].buffer == buffer) task.end++;
    if (!buffer || (!spilled_too && zl_buffer_tier(buffer) == ZL_TIER_DISK)) continue;
    const zl_event before = self->done;
    ZL_TRY(zl_buffer_lend(buffer, borrow, &task));
    for (int64_t i = task.first; i < task.end; i++) {
      zl_buffer_release(buffer);
      pieces[i].buffer = NULL;
    }
    if (!run_ahead) ZL_TRY(zl_event_synchronize(before));
  }
  return ZL_OK;
}

static zl_status open_files(zl_snapshot *self, zl_snapshot_files files) {
  for (int i = 0; i < ZL_COUNT(files.companions); i++) {
    if (!files.companions[i]) continue;
    self->companions[i] = zl_copy_string(files.companions[i]);
    if (!self->companions[i]) return ZL_NO_MEMORY;
  }
  ZL_TRY(zl_file_create(files.path, &self->file));
  ZL_TRY(zl_file_create(files.receipt, &self->receipt));
  return zl_spill_background(self->runtime->disk, &self->stream);
}

zl_status zl_snapshot_start(zl_snapshot *snapshot, zl_snapshot_files files, bool run_ahead) {
  if (snapshot->has_started) return zl_fail(ZL_INVALID, "the snapshot has already started");
  snapshot->has_started = true;
  if (!snapshot->runtime->backend->dry) ZL_TRY(open_files(snapshot, files));
  if (snapshot->pieces.count > 1)
    qsort(snapshot->pieces.items, snapshot->pieces.count, sizeof(piece), by_buffer);
  // What is in memory goes first, since it cannot make room there until it has been read.
  ZL_TRY(lend_buffers(snapshot, false, run_ahead));
  ZL_TRY(lend_buffers(snapshot, true, run_ahead));
  return submit(&(batch){.snapshot = snapshot});
}

bool zl_snapshot_is_done(const zl_snapshot *snapshot) {
  return zl_event_happened(snapshot->done);
}

zl_status zl_snapshot_finish(zl_snapshot *snapshot) {
  ZL_TRY(zl_event_synchronize(snapshot->done));
  snapshot->done = (zl_event){0};
  zl_file_release(snapshot->file);
  zl_file_release(snapshot->receipt);
  snapshot->file = snapshot->receipt = NULL;
  return snapshot->failure == ZL_OK ? ZL_OK : zl_fail(snapshot->failure, "%s", snapshot->message);
}

static zl_status remove_path(const void *path) {
  remove(path);
  return ZL_OK;
}

zl_status zl_remove_later(zl_runtime *runtime, const char *path) {
  zl_stream *stream = NULL;
  ZL_TRY(zl_spill_background(runtime->disk, &stream));
  return zl_host_stream_submit(stream, remove_path, path, strlen(path) + 1);
}
