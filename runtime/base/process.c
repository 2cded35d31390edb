#include "base/process.h"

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
