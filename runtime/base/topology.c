#include "base/topology.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/setting.h"

// What the system does not tell is -1.
typedef struct core {
  int node, cache, number;
} core;

static core core_numbered(const char *root, int number) {
  char folder[PATH_MAX / 2];
  char pattern[PATH_MAX];
  snprintf(folder, sizeof folder, "%s/sys/devices/system/cpu/cpu%d", root, number);
  snprintf(pattern, sizeof pattern, "%s/node[0-9]*", folder);
  // A cache is known by the first core that shares it.
  core found = {-1, (int)zl_setting_read(folder, "cache/index3/shared_cpu_list", "", 0), number};
  glob_t nodes = {0};
  if (glob(pattern, 0, NULL, &nodes) == 0)
    found.node = (int)strtol(nodes.gl_pathv[0] + strlen(folder) + strlen("/node"), NULL, 10);
  globfree(&nodes);
  return found;
}

static int by_home(const void *left, const void *right) {
  const core *a = left;
  const core *b = right;
  return a->node != b->node ? a->node - b->node : a->cache - b->cache;
}

void zl_thread_homes(const char *root, const zl_seats *seats, int threads, cpu_set_t *homes) {
  core cores[CPU_SETSIZE];
  int count = 0;
  for (int number = 0; number < CPU_SETSIZE; number++) {
    if (CPU_ISSET(number, &seats->allowed)) cores[count++] = core_numbered(root, number);
  }
  qsort(cores, count, sizeof *cores, by_home);
  const int all_threads = threads * seats->sharers;
  for (int thread = 0; thread < threads; thread++) {
    homes[thread] = seats->allowed;
    if (2 * all_threads < count) continue;
    const int64_t place = (int64_t)(seats->sharer * threads + thread) * count / all_threads;
    for (int i = 0; i < count; i++) {
      if (by_home(&cores[i], &cores[place]) != 0) CPU_CLR(cores[i].number, &homes[thread]);
    }
  }
}
