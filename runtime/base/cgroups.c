#include "base/cgroups.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/setting.h"
#include "base/sizes.h"

// The limit that one group's folder states.
typedef int64_t measure(const char *folder);

// A group of this process, in a hierarchy that may have the controller.
typedef struct membership {
  const char *controller; // NULL in version 2, whose one hierarchy lists none
  const char *path;
} membership;

static FILE *open_own(const char *root, const char *name) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/proc/self/%s", root, name);
  return fopen(path, "re");
}

// Controllers can share a hierarchy, as in "cpu,cpuacct".
static bool lists(char *names, const char *controller) {
  while (names) {
    if (strcmp(strsep(&names, ","), controller) == 0) return true;
  }
  return false;
}

// mountinfo spells a space as \040.
static char *unescape(char *path) {
  char *to = path;
  for (const char *from = path; *from; to++) {
    const bool is_code = *from == '\\' && strspn(from + 1, "01234567") >= 3;
    *to = is_code ? (char)((from[1] & 7) << 6 | (from[2] & 7) << 3 | (from[3] & 7)) : *from;
    from += is_code ? 4 : 1;
  }
  *to = 0;
  return path;
}

// The part of `path` below `top`, or NULL. A group outside its namespace starts with "/..".
static const char *below(const char *top, const char *path) {
  const size_t length = strcmp(top, "/") == 0 ? 0 : strlen(top);
  if (strncmp(path, top, length) != 0) return NULL;
  const char *rest = path + length;
  return (!*rest || *rest == '/') && strncmp(rest, "/..", 3) != 0 ? rest : NULL;
}

// The line is "ID PARENT DEVICE TOP MOUNT_POINT ... - TYPE SOURCE OPTIONS". A container often has
// only its own part of a hierarchy mounted, which is TOP.
static int64_t least_in_mount(const char *root, char *line, membership group, measure *limit_of) {
  char *tail = strstr(line, " - ");
  if (!tail) return ZL_MAX_SIZE;
  tail += strlen(" - ");
  const char *type = strsep(&tail, " ");
  strsep(&tail, " ");
  const bool is_its_hierarchy =
      group.controller ? strcmp(type, "cgroup") == 0 && lists(strsep(&tail, "\n"), group.controller)
                       : strcmp(type, "cgroup2") == 0;
  enum { TOP = 3, MOUNT_POINT, FIELDS };
  char *fields[FIELDS];
  for (int i = 0; i < FIELDS; i++) fields[i] = strsep(&line, " ");
  if (!is_its_hierarchy || !fields[MOUNT_POINT]) return ZL_MAX_SIZE;

  const char *rest = below(unescape(fields[TOP]), group.path);
  if (!rest) return ZL_MAX_SIZE;
  char folder[PATH_MAX];
  const int length =
      snprintf(folder, sizeof folder, "%s%s%s", root, unescape(fields[MOUNT_POINT]), rest);
  if (length >= (int)sizeof folder) return ZL_MAX_SIZE;
  int64_t least = limit_of(folder);
  for (char *slash; (slash = strrchr(folder + length - strlen(rest), '/'));) {
    *slash = 0;
    least = zl_min(least, limit_of(folder));
  }
  return least;
}

static int64_t least_in_hierarchy(const char *root, membership group, measure *limit_of) {
  FILE *mounts = open_own(root, "mountinfo");
  if (!mounts) return ZL_MAX_SIZE;
  int64_t least = ZL_MAX_SIZE;
  char *line = NULL;
  for (size_t size = 0; getline(&line, &size, mounts) > 0;)
    least = zl_min(least, least_in_mount(root, line, group, limit_of));
  free(line);
  fclose(mounts);
  return least;
}

// Each line is "ID:CONTROLLERS:PATH". A machine may use both versions at once.
static int64_t least_limit(const char *root, const char *controller, measure *limit_of) {
  FILE *groups = open_own(root, "cgroup");
  if (!groups) return ZL_MAX_SIZE;
  int64_t least = ZL_MAX_SIZE;
  for (char line[PATH_MAX]; fgets(line, sizeof line, groups);) {
    char *rest = line;
    strsep(&rest, ":");
    char *controllers = strsep(&rest, ":");
    if (!rest) continue;
    const membership group = {*controllers ? controller : NULL, strsep(&rest, "\n")};
    if (!group.controller || lists(controllers, controller))
      least = zl_min(least, least_in_hierarchy(root, group, limit_of));
  }
  fclose(groups);
  return least;
}

// The greater of what two lines say, of which one is version 1's, and 0 if neither is there.
static int64_t statistic(const char *folder, const char *label, const char *version_1_label) {
  return zl_max(0, zl_max(zl_setting_read(folder, "memory.stat", label, 0),
                          zl_setting_read(folder, "memory.stat", version_1_label, 0)));
}

static int64_t free_bytes_of(const char *folder) {
  const int64_t limits[] = {
      zl_setting_read(folder, "memory.max", "", 0),
      zl_setting_read(folder, "memory.high", "", 0), // past it, the group is all but stopped
      zl_setting_read(folder, "memory.limit_in_bytes", "", 0),
      // That of a parent, even if it is not mounted here.
      zl_setting_read(folder, "memory.stat", "hierarchical_memory_limit ", 0),
  };
  int64_t limit = ZL_MAX_SIZE;
  for (int i = 0; i < ZL_COUNT(limits); i++) {
    if (limits[i] >= 0) limit = zl_min(limit, limits[i]);
  }
  if (limit == ZL_MAX_SIZE) return limit;
  const int64_t used = zl_max(zl_setting_read(folder, "memory.current", "", 0),
                              zl_setting_read(folder, "memory.usage_in_bytes", "", 0));
  // The lines "file" and "cache" would include tmpfs, which cannot be dropped.
  const int64_t cache = statistic(folder, "active_file ", "total_active_file ") +
                        statistic(folder, "inactive_file ", "total_inactive_file ");
  return zl_max(0, limit - zl_max(0, used - cache));
}

static int64_t cores_of(const char *folder) {
  const int64_t quota = zl_max(zl_setting_read(folder, "cpu.max", "", 0),
                               zl_setting_read(folder, "cpu.cfs_quota_us", "", 0));
  const int64_t period = zl_max(zl_setting_read(folder, "cpu.max", "", 1),
                                zl_setting_read(folder, "cpu.cfs_period_us", "", 0));
  return quota > 0 && period > 0 ? zl_divide_up(quota, period) : ZL_MAX_SIZE;
}

int64_t zl_cgroup_free_bytes(const char *root) {
  return least_limit(root, "memory", free_bytes_of);
}

int64_t zl_cgroup_cores(const char *root) {
  return least_limit(root, "cpu", cores_of);
}
