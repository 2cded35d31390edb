// Files and folders. Every failure is ZL_IO, and its message has the path and the system's error.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

typedef struct zl_file {
  int64_t references;
  int descriptor;
  int64_t size; // when it was opened
  char *path;
} zl_file;

// Opens a regular file for reading. The caller owns one reference.
zl_status zl_file_open(const char *path, zl_file **file);
// Makes or empties a file for writing.
zl_status zl_file_create(const char *path, zl_file **file);

typedef enum zl_lock_obstacle { ZL_LOCK_OTHER, ZL_LOCK_BUSY, ZL_LOCK_UNSUPPORTED } zl_lock_obstacle;

// Holds a file's flock until the file is released. For a lock that is not `shared`, the file is
// made if need be. `obstacle` says what kind of failure there was.
zl_status zl_file_lock(const char *path, bool wait, bool shared, zl_file **file,
                       zl_lock_obstacle *obstacle);
zl_file *zl_file_retain(zl_file *file);
// NULL is harmless.
void zl_file_release(zl_file *file);

// These two move all the bytes, or fail.
zl_status zl_file_read(const zl_file *file, int64_t offset, int64_t size, void *bytes);
zl_status zl_file_write(const zl_file *file, int64_t offset, int64_t size, const void *bytes);
// Call it before releasing a file that was written. NFS may report a full disk only now, and not to
// a later zl_path_sync.
zl_status zl_file_flush(const zl_file *file);

// Returns once a file's bytes, or a folder's names, are on the disk. Where folders cannot be
// synced, it does nothing for them.
zl_status zl_path_sync(const char *path);

zl_status zl_path_rename(const char *from, const char *to);

typedef struct zl_scan {
  int64_t block;   // in bytes
  int64_t size;    // of the file's start, or negative for all of it
  int64_t samples; // if above 0, only about that many blocks across it are read
  void (*visit)(void *context, const void *bytes, int64_t count);
  void *context;
} zl_scan;

// Visits a file's blocks in order.
zl_status zl_path_scan(const char *path, zl_scan scan);

// Fails with "cannot `action` `path`" and errno's text.
zl_status zl_path_fail(const char *action, const char *path);
