// The processors that this process may use.
#pragma once

#include <sched.h>

enum { ZL_MAX_THREADS = 1024 };

// The cores that a rank may use, and its place among the ranks that may use them too.
typedef struct zl_seats {
  cpu_set_t allowed;
  int sharer, sharers;
} zl_seats;

typedef struct zl_cores {
  zl_seats seats;
  int threads;     // this rank's share
  int rank, ranks; // on this host
  int idle;        // cores of the host that no rank is allowed to run on
} zl_cores;

cpu_set_t zl_cores_allowed(void);

// Shares out a host between its ranks, given every one's mask. OMP_NUM_THREADS overrides it.
zl_cores zl_cores_share(const cpu_set_t *masks, int count, int own);
