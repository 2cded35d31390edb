#include "comm/uses.h"

#include <stdio.h>
#include <xxhash.h>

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
