#include "io/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/allocate.h"
#include "base/fault.h"
#include "base/sizes.h"

zl_status zl_path_fail(const char *action, const char *path) {
  return zl_fail(ZL_IO, "cannot %s %s: %s", action, path, strerror(errno));
}

static zl_status open_file(const char *path, int flags, const char *action, zl_file **result) {
  zl_file *file = zl_allocate(1, sizeof *file);
  if (!file) return ZL_NO_MEMORY;
  // Without O_NONBLOCK, opening a pipe would wait for its other end.
  *file =
      (zl_file){.references = 1, .descriptor = open(path, flags | O_CLOEXEC | O_NONBLOCK, 0666)};
  struct stat about;
  zl_status status = ZL_OK;
  if (file->descriptor < 0 || fstat(file->descriptor, &about) != 0) {
    status = ZL_IO;
    zl_path_fail(action, path);
  } else if (!S_ISREG(about.st_mode)) {
    status = zl_fail(ZL_IO, "cannot %s %s: it is not a regular file", action, path);
  } else {
    file->size = about.st_size;
    file->path = zl_copy_string(path);
    if (!file->path) status = ZL_NO_MEMORY;
  }
  if (status == ZL_OK) {
    *result = file;
  } else {
    zl_file_release(file);
  }
  return status;
}

zl_status zl_file_open(const char *path, zl_file **file) {
  return open_file(path, O_RDONLY, "read", file);
}

zl_status zl_file_create(const char *path, zl_file **file) {
  return open_file(path, O_WRONLY | O_CREAT | O_TRUNC, "write", file);
}

zl_status zl_file_lock(const char *path, bool wait, bool shared, zl_file **file,
                       zl_lock_obstacle *obstacle) {
  *obstacle = ZL_LOCK_OTHER;
  // NFS gives a shared lock only to a reader, and an exclusive one only to a writer.
  ZL_TRY(open_file(path, shared ? O_RDONLY : O_RDWR | O_CREAT, "lock", file));
  while (flock((*file)->descriptor, (shared ? LOCK_SH : LOCK_EX) | (wait ? 0 : LOCK_NB)) != 0) {
    if (errno == EINTR) continue;
    if (errno == EWOULDBLOCK) *obstacle = ZL_LOCK_BUSY;
    if (errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP) *obstacle = ZL_LOCK_UNSUPPORTED;
    const zl_status status = zl_path_fail("lock", path);
    zl_file_release(*file);
    *file = NULL;
    return status;
  }
  return ZL_OK;
}

zl_file *zl_file_retain(zl_file *file) {
  file->references++;
  return file;
}

void zl_file_release(zl_file *file) {
  if (!file || --file->references > 0) return;
  if (file->descriptor >= 0) close(file->descriptor);
  free(file->path);
  free(file);
}

zl_status zl_file_read(const zl_file *file, int64_t offset, int64_t size, void *bytes) {
  if (zl_gate_fails(ZL_GATE_READ)) return zl_path_fail("read", file->path);
  for (int64_t done = 0; done < size;) {
    const ssize_t count = pread(file->descriptor, (char *)bytes + done, size - done, offset + done);
    if (count == 0)
      return zl_fail(ZL_IO, "cannot read %s: it has shrunk since it was opened", file->path);
    if (count < 0 && errno != EINTR) return zl_path_fail("read", file->path);
    if (count > 0) done += count;
  }
  return ZL_OK;
}

zl_status zl_file_write(const zl_file *file, int64_t offset, int64_t size, const void *bytes) {
  if (zl_gate_fails(ZL_GATE_WRITE)) return zl_path_fail("write", file->path);
  for (int64_t done = 0; done < size;) {
    const ssize_t count =
        pwrite(file->descriptor, (const char *)bytes + done, size - done, offset + done);
    if (count < 0 && errno != EINTR) return zl_path_fail("write", file->path);
    if (count > 0) done += count;
  }
  return ZL_OK;
}

// Every close flushes, so closing a copy of the descriptor leaves the file usable.
zl_status zl_file_flush(const zl_file *file) {
  const int copy = fcntl(file->descriptor, F_DUPFD_CLOEXEC, 0);
  return copy >= 0 && close(copy) == 0 ? ZL_OK : zl_path_fail("write", file->path);
}

// After fsync has failed. Some network and FUSE file systems do not offer it for folders.
static bool is_folder_without_sync(int descriptor) {
  struct stat about;
  return (errno == EINVAL || errno == EBADF || errno == ENOSYS || errno == EOPNOTSUPP) &&
         fstat(descriptor, &about) == 0 && S_ISDIR(about.st_mode);
}

zl_status zl_path_sync(const char *path) {
  const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return zl_path_fail("write", path);
  const bool synced = !zl_gate_fails(ZL_GATE_FSYNC) &&
                      (fsync(descriptor) == 0 || is_folder_without_sync(descriptor));
  const zl_status status = synced ? ZL_OK : zl_path_fail("write", path);
  close(descriptor);
  return status;
}

zl_status zl_path_rename(const char *from, const char *to) {
  const bool renamed = !zl_gate_fails(ZL_GATE_RENAME) && rename(from, to) == 0;
  return renamed ? ZL_OK : zl_path_fail("write", to);
}

zl_status zl_path_scan(const char *path, zl_scan scan) {
  zl_file *file = NULL;
  ZL_TRY(zl_file_open(path, &file));
  const int64_t size = scan.size < 0 ? file->size : scan.size;
  const int64_t stride = scan.samples > 0 ? zl_max(scan.block, size / scan.samples) : scan.block;
  char *bytes = zl_allocate(scan.block, 1);
  zl_status status = bytes ? ZL_OK : ZL_NO_MEMORY;
  for (int64_t offset = 0; offset < size && status == ZL_OK; offset += stride) {
    const int64_t count = zl_min(scan.block, size - offset);
    status = zl_file_read(file, offset, count, bytes);
    if (status == ZL_OK) scan.visit(scan.context, bytes, count);
  }
  free(bytes);
  zl_file_release(file);
  return status;
}
