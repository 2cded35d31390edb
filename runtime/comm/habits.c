#include "comm/habits.h"

#include <string.h>
#include <xxhash.h>

#include "base/allocate.h"

// A job whose steps have more collectives than MOST_HABITS only waits for its checks.
enum { SLOTS = 1 << 16, MOST_HABITS = SLOTS / 4 * 3 };

typedef struct zl_habit {
  uint64_t place, next;
} zl_habit;

void zl_habits_pass_landmark(zl_habits *habits, uint64_t landmark) {
  habits->place = landmark;
}

zl_status zl_habits_follow(zl_habits *habits, uint64_t collective, bool *is_usual) {
  if (!habits->table) habits->table = zl_allocate(SLOTS, sizeof *habits->table);
  if (!habits->table) return ZL_NO_MEMORY;
  if (habits->count == MOST_HABITS) {
    memset(habits->table, 0, SLOTS * sizeof *habits->table);
    habits->count = 0;
  }
  uint64_t slot = habits->place % SLOTS;
  while (habits->table[slot].next && habits->table[slot].place != habits->place)
    slot = (slot + 1) % SLOTS;
  zl_habit *habit = &habits->table[slot];
  const uint64_t next = XXH3_64bits_withSeed(&collective, sizeof collective, habits->place);
  *is_usual = habit->next == next;
  habits->count += !habit->next;
  *habit = (zl_habit){habits->place, next};
  habits->place = next;
  return ZL_OK;
}
