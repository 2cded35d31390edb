#include "base/cores.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/cgroups.h"
#include "base/sizes.h"

cpu_set_t zl_cores_allowed(void) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  sched_getaffinity(0, sizeof mask, &mask);
  return mask;
}

zl_cores zl_cores_share(const cpu_set_t *masks, int count, int own) {
  cpu_set_t used = masks[own];
  zl_seats seats = {masks[own], .sharers = 1};
  for (int rank = 0; rank < count; rank++) {
    cpu_set_t common;
    CPU_AND(&common, &masks[rank], &masks[own]);
    CPU_OR(&used, &used, &masks[rank]);
    seats.sharers += rank != own && CPU_COUNT(&common) > 0;
    seats.sharer += rank < own && CPU_COUNT(&common) > 0;
  }
  // A container often sees all the cores of its host but has the time of only a few.
  const int64_t limit = zl_cgroup_cores("");
  const char *setting = getenv("OMP_NUM_THREADS");
  int64_t threads = setting ? strtoll(setting, NULL, 10) : 0;
  if (threads < 1) threads = zl_min(CPU_COUNT(&masks[own]) / seats.sharers, limit / count);
  return (zl_cores){
      .seats = seats,
      .threads = (int)zl_max(1, zl_min(threads, ZL_MAX_THREADS)),
      .rank = own,
      .ranks = count,
      .idle = (int)zl_max(0, zl_min(sysconf(_SC_NPROCESSORS_ONLN), limit) - CPU_COUNT(&used)),
  };
}
