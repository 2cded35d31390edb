#include "memory/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdalign.h>
#include <stdio.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fault.h"
#include "cpu/heap.h"
#include "cpu/stream.h"

typedef struct spill_file {
  zl_disk disk;
  char folder[PATH_MAX];
  int descriptor;
  bool late;
  zl_stream *streams[2]; // reads and writes, so that a load never queues behind a store
  zl_stream *background;
} spill_file;

typedef struct transfer_task {
  int descriptor;
  zl_transfer transfer;
} transfer_task;

static int move_bytes(int descriptor, bool write, char *address, int64_t offset, int64_t bytes) {
  if (zl_gate_fails(write ? ZL_GATE_WRITE : ZL_GATE_READ)) return errno;
  for (int64_t done = 0; done < bytes;) {
    const size_t count = zl_min(bytes - done, ZL_GIB);
    const ssize_t moved = write ? pwrite(descriptor, address + done, count, offset + done)
                                : pread(descriptor, address + done, count, offset + done);
    if (moved < 0 && errno != EINTR) return errno;
    if (moved == 0) return EIO;
    done += zl_max(moved, 0);
  }
  return 0;
}

// Direct I/O takes only whole, aligned blocks.
static int move_small(int descriptor, const zl_transfer *transfer) {
  alignas(ZL_DISK_BLOCK) char blocks[ZL_HEAP_SMALL] = {0};
  if (transfer->write) memcpy(blocks, transfer->address, transfer->bytes);
  const int error = move_bytes(descriptor, transfer->write, blocks, transfer->offset,
                               zl_round_up(transfer->bytes, ZL_DISK_BLOCK));
  if (!transfer->write) memcpy(transfer->address, blocks, transfer->bytes);
  return error;
}

// A failure belongs to its buffer, so the stream goes on.
static zl_status run_transfer(const void *payload) {
  const transfer_task *task = payload;
  const zl_transfer *transfer = &task->transfer;
  const double began = transfer->name[0] ? zl_seconds() : 0;
  *transfer->error = transfer->bytes < ZL_HEAP_SMALL
                         ? move_small(task->descriptor, transfer)
                         : move_bytes(task->descriptor, transfer->write, transfer->address,
                                      transfer->offset, transfer->bytes);
  zl_profile_add(transfer->profile, transfer->write ? ZL_PROFILE_WRITES : ZL_PROFILE_READS, began,
                 transfer->name, "disk", transfer->bytes);
  return ZL_OK;
}

static zl_status submit(zl_disk *disk, const zl_transfer *transfer, zl_event *done) {
  spill_file *file = (spill_file *)disk;
  zl_stream **stream = &file->streams[transfer->write];
  ZL_TRY(zl_spill_locate(disk, NULL));
  if (!*stream) ZL_TRY(zl_host_stream_open(file->late ? ZL_HOST_LATE : ZL_HOST_THREADED, stream));
  ZL_TRY((*stream)->wait(*stream, transfer->after));
  const transfer_task task = {file->descriptor, *transfer};
  ZL_TRY(zl_host_stream_submit(*stream, run_transfer, &task, sizeof task));
  *done = (*stream)->record(*stream);
  return ZL_OK;
}

static double seconds(const zl_disk *disk) {
  (void)disk;
  return zl_seconds();
}

zl_status zl_spill_open(zl_disk **disk) {
  spill_file *file = zl_allocate(1, sizeof *file);
  if (!file) return ZL_NO_MEMORY;
  file->disk = (zl_disk){.submit = submit, .seconds = seconds};
  file->descriptor = -1;
  *disk = &file->disk;
  return ZL_OK;
}

zl_status zl_spill_background(zl_disk *disk, zl_stream **stream) {
  spill_file *file = (spill_file *)disk;
  if (!file->background)
    ZL_TRY(zl_host_stream_open(file->late ? ZL_HOST_LATE : ZL_HOST_THREADED, &file->background));
  *stream = file->background;
  return ZL_OK;
}

zl_status zl_spill_read(const zl_disk *disk, int64_t offset, int64_t bytes, void *address) {
  const int error =
      move_bytes(((const spill_file *)disk)->descriptor, false, address, offset, bytes);
  if (!error) return ZL_OK;
  return zl_fail(ZL_IO, "cannot read the spill file in %s: %s", disk->folder, strerror(error));
}

void zl_spill_run_late(zl_disk *disk, bool late) {
  spill_file *file = (spill_file *)disk;
  for (int i = 0; i < 2; i++) {
    if (file->streams[i]) file->streams[i]->close(file->streams[i]);
    file->streams[i] = NULL;
  }
  file->late = late;
}

void zl_spill_close(zl_disk *disk) {
  spill_file *file = (spill_file *)disk;
  if (!file) return;
  if (file->background) file->background->close(file->background);
  zl_spill_run_late(disk, false);
  if (file->descriptor >= 0) close(file->descriptor);
  free(file);
}

// A folder that lives in RAM would take what the budget saves.
static const char *default_folder(void) {
  const char *const folders[] = {getenv("TMPDIR"), "/var/tmp", getenv("HOME"), "."};
  for (int i = 0; i < ZL_COUNT(folders); i++) {
    struct statfs system;
    if (!folders[i] || access(folders[i], W_OK) != 0 || statfs(folders[i], &system) != 0) continue;
    if (system.f_type != TMPFS_MAGIC && (uint32_t)system.f_type != RAMFS_MAGIC) return folders[i];
  }
  return NULL;
}

static int create_nameless(const char *folder) {
  int descriptor = open(folder, O_TMPFILE | O_RDWR | O_EXCL | O_CLOEXEC, 0600);
  if (descriptor < 0 && errno == EOPNOTSUPP) { // NFS and Lustre
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/zlua-spill-XXXXXX", folder);
    descriptor = mkostemp(path, O_CLOEXEC);
    if (descriptor >= 0) unlink(path);
  }
  // A file system without direct I/O still works, through the page cache.
  if (descriptor >= 0) fcntl(descriptor, F_SETFL, O_DIRECT);
  return descriptor;
}

zl_status zl_spill_locate(zl_disk *disk, const char *folder) {
  spill_file *file = (spill_file *)disk;
  if (!folder && disk->folder) return ZL_OK;
  if (disk->folder && file->background) ZL_TRY(zl_stream_synchronize(file->background));
  if (!folder) folder = default_folder();
  if (!folder) {
    return zl_fail(ZL_IO,
                   "none of $TMPDIR, /var/tmp, $HOME and the current folder is writable and on a "
                   "disk; name a spill folder");
  }
  const int descriptor = create_nameless(folder);
  if (descriptor < 0)
    return zl_fail(ZL_IO, "cannot make a spill file in %s: %s", folder, strerror(errno));
  if (file->descriptor >= 0) close(file->descriptor);
  file->descriptor = descriptor;
  snprintf(file->folder, sizeof file->folder, "%s", folder);
  disk->folder = file->folder;
  return ZL_OK;
}

zl_status zl_spill_free_bytes(zl_disk *disk, int64_t *bytes) {
  ZL_TRY(zl_spill_locate(disk, NULL));
  struct statfs system;
  if (fstatfs(((spill_file *)disk)->descriptor, &system) != 0) {
    return zl_fail(ZL_IO, "cannot measure the disk of %s: %s", disk->folder, strerror(errno));
  }
  *bytes = (int64_t)(system.f_bavail * system.f_bsize);
  return ZL_OK;
}
