#include "base/process.h"

#include <unistd.h>

#include "base/cgroups.h"
#include "base/setting.h"
#include "base/sizes.h"

int64_t zl_resident_bytes(void) {
  // The kernel writes this file in a fraction of the time that it takes over `status`.
  return getpagesize() * zl_max(0, zl_setting_read("/proc/self", "statm", "", 1));
}

int64_t zl_peak_resident_bytes(void) {
  return ZL_KIB * zl_max(0, zl_setting_read("/proc/self", "status", "VmHWM:", 0));
}

int64_t zl_available_bytes(void) {
  const int64_t machine = zl_setting_read("/proc", "meminfo", "MemAvailable:", 0);
  return zl_min(machine < 0 ? ZL_MAX_SIZE : machine * ZL_KIB, zl_cgroup_free_bytes(""));
}
