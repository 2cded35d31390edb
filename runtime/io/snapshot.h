// Writes vectors end to end into a file, in the background, with the values that they had when it
// started. They are read from wherever they lie, so it takes no memory of its own.
#pragma once

#include "tensor/tensor.h"

typedef struct zl_snapshot zl_snapshot;

zl_status zl_snapshot_create(zl_runtime *runtime, zl_snapshot **snapshot);
// Abandons what has yet to be written.
void zl_snapshot_release(zl_snapshot *snapshot);

// The vector has a buffer of its own, or pages.
void zl_snapshot_add(zl_scope *scope, zl_snapshot *snapshot, const zl_tensor *vector);

// Once the file at `path` and any `companions`, which are already written, are on the disk, their
// checksums are listed in the file `receipt`, as xxhsum would. The snapshot's own comes last.
typedef struct zl_snapshot_files {
  const char *path, *receipt;
  const char *companions[2];
} zl_snapshot_files;

// Unless it may `run_ahead`, it takes little RAM for copies from a device, and returns only when
// nearly all is written. A dry run makes no file.
zl_status zl_snapshot_start(zl_snapshot *snapshot, zl_snapshot_files files, bool run_ahead);
bool zl_snapshot_is_done(const zl_snapshot *snapshot);
// Waits until the receipt is written.
zl_status zl_snapshot_finish(zl_snapshot *snapshot);

// Removes a file or an empty folder, if it can, after the snapshots that have been started.
zl_status zl_remove_later(zl_runtime *runtime, const char *path);
