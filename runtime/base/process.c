#include "base/process.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"

// The number after `label` at the start of a line, or -1.
static int64_t read_number(const char *path, const char *label) {
  FILE *file = fopen(path, "re");
  if (!file) return -1;
  int64_t number = -1;
  for (char line[256]; number < 0 && fgets(line, sizeof line, file);) {
    if (strncmp(line, label, strlen(label)) != 0) continue;
    char *end = NULL;
    number = strtoll(line + strlen(label), &end, 10);
    if (end == line + strlen(label)) number = -1;
  }
  fclose(file);
  return number;
}

int64_t zl_resident_bytes(void) {
  return ZL_KIB * zl_max(0, read_number("/proc/self/status", "VmRSS:"));
}

int64_t zl_peak_resident_bytes(void) {
  return ZL_KIB * zl_max(0, read_number("/proc/self/status", "VmHWM:"));
}

typedef struct cgroup_layout {
  const char *marker; // before the path, in /proc/self/cgroup
  const char *root, *limit, *usage, *reclaimable;
} cgroup_layout;

static int64_t read_setting(const char *folder, const char *file, const char *label) {
  char path[PATH_MAX + 32];
  snprintf(path, sizeof path, "%s/%s", folder, file);
  return read_number(path, label);
}

static int64_t cgroup_room(const cgroup_layout *layout, const char *name) {
  char folder[PATH_MAX];
  snprintf(folder, sizeof folder, "%s%.*s", layout->root, (int)strcspn(name, "\n"), name);
  int64_t room = ZL_MAX_SIZE;
  for (; strlen(folder) >= strlen(layout->root); *strrchr(folder, '/') = 0) {
    const int64_t limit = read_setting(folder, layout->limit, "");
    if (limit < 0 || limit > ZL_MAX_SIZE) continue;
    const int64_t cache = zl_max(0, read_setting(folder, "memory.stat", layout->reclaimable));
    room = zl_min(room, limit - read_setting(folder, layout->usage, "") + cache);
  }
  return room;
}

int64_t zl_available_bytes(void) {
  static const cgroup_layout layouts[] = {
      {"0::", "/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file "},
      {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
       "total_inactive_file "},
  };
  const int64_t machine = read_number("/proc/meminfo", "MemAvailable:");
  int64_t available = machine < 0 ? ZL_MAX_SIZE : machine * ZL_KIB;
  FILE *file = fopen("/proc/self/cgroup", "re");
  for (char line[PATH_MAX / 2]; file && fgets(line, sizeof line, file);) {
    for (int i = 0; i < ZL_COUNT(layouts); i++) {
      const char *marker = strstr(line, layouts[i].marker);
      if (marker)
        available = zl_min(available, cgroup_room(&layouts[i], marker + strlen(layouts[i].marker)));
    }
  }
  if (file) fclose(file);
  return zl_max(0, available);
}
