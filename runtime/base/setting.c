#include "base/setting.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int64_t zl_setting_read(const char *folder, const char *name, const char *label, int index) {
  char path[PATH_MAX];
  if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return -1;
  FILE *file = fopen(path, "re");
  if (!file) return -1;
  int64_t number = -1;
  for (char line[256]; number < 0 && fgets(line, sizeof line, file);) {
    if (strncmp(line, label, strlen(label)) != 0) continue;
    char *end = line + strlen(label);
    for (int i = 0; i <= index; i++) {
      const char *start = end;
      number = strtoll(start, &end, 10);
      if (end == start) number = -1;
    }
  }
  fclose(file);
  return number;
}
