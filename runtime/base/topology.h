// Which cores share a cache and a memory node, so that threads with neighbouring work can too.
#pragma once

#include "base/cores.h"

// Gives each of a rank's threads the cores of one last-level cache and node. The threads are spread
// in order over the rank's part of the cores. If they would leave most of those to other programs,
// whose places are unknown, each gets all the cores. `root` is put before the paths of /sys.
void zl_thread_homes(const char *root, const zl_seats *seats, int threads, cpu_set_t *homes);
