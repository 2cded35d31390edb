#include "comm/uses.h"

#include <stdio.h>
#include <xxhash.h>

#include "base/sizes.h"

uint64_t zl_uses_hash(const zl_uses *uses) {
  return uses->count ? uses->recent[(uses->count - 1) % ZL_RECENT_USES].hash : 0;
}

void zl_uses_add(zl_uses *uses, uint64_t identity, const char *name, const char *place) {
  const uint64_t hash = XXH3_64bits_withSeed(&identity, sizeof identity, zl_uses_hash(uses));
  zl_use *use = &uses->recent[uses->count++ % ZL_RECENT_USES];
  use->hash = hash;
  snprintf(use->name, sizeof use->name, "%s", name);
  snprintf(use->place, sizeof use->place, "%s", place);
}

void zl_uses_first_difference(const zl_uses *const uses[2], const int64_t counts[2],
                              const zl_use *difference[2]) {
  const int64_t oldest = zl_max(0, zl_max(uses[0]->count, uses[1]->count) - ZL_RECENT_USES);
  for (int64_t n = oldest;; n++) {
    for (int side = 0; side < 2; side++) {
      difference[side] = n < counts[side] ? &uses[side]->recent[n % ZL_RECENT_USES] : NULL;
    }
    if (difference[0] && difference[1] && difference[0]->hash == difference[1]->hash) continue;
    if (n > 0 && n == oldest) difference[0] = difference[1] = NULL;
    return;
  }
}
