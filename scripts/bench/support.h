// What the benchmark's C programs share. They end on any failure, and free nothing.
#pragma once

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/team.h"

static int64_t count_from(const char *text) {
  char *end = NULL;
  const int64_t count = strtoll(text, &end, 10);
  if (*end || count < 1) errx(1, "'%s' is not a count", text);
  return count;
}

static zl_team *team_of(int64_t threads) {
  zl_team *team = zl_team_create();
  if (!team) errx(1, "no memory for the threads");
  zl_team_resize(team, (int)threads);
  return team;
}

// On huge pages, all of them touched. Zeros would draw less power, and might run faster.
static float *noise(int64_t count) {
  const size_t bytes = (size_t)count * sizeof(float);
  float *values = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (values == MAP_FAILED) err(1, "cannot map %zu bytes", bytes);
  madvise(values, bytes, MADV_HUGEPAGE);
  for (int64_t i = 0; i < count; i++) {
    values[i] = (float)(int32_t)((uint32_t)i * 2654435761U) * 0x1p-35F;
  }
  return values;
}
