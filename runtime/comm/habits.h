// What a group's ranks did next, the last time that they were where they are now.
//
// Ranks that have agreed so far have the same habits. So a collective that follows a habit may
// start before its check has ended: any other rank either follows the habit too, or waits for a
// check that fails, and never starts a different one.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

// All zeros has none; free(habits.table) releases it.
typedef struct zl_habits {
  uint64_t place; // a hash of the last landmark, and of the collectives since
  struct zl_habit *table;
  int64_t count;
} zl_habits;

// A landmark is a collective that the ranks have waited for, and so one that they all made.
void zl_habits_pass_landmark(zl_habits *habits, uint64_t landmark);

// Moves on by a collective, and says whether it is the one that came here before.
zl_status zl_habits_follow(zl_habits *habits, uint64_t collective, bool *is_usual);
