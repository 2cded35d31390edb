// The limits that control groups put on this process: the lowest of its own group and of each above
// it, in version 1 or 2. Each is ZL_MAX_SIZE if there is none.
#pragma once

#include <stdint.h>

// `root` is put before the paths in /proc and /sys: "", or a made-up tree for the specs.

// What more it could take. The page cache counts as free, since the kernel reclaims it first.
int64_t zl_cgroup_free_bytes(const char *root);
// The quota of processor time, rounded up to whole cores.
int64_t zl_cgroup_cores(const char *root);
