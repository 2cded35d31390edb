#include "comm/uses.h"

#include <string.h>
#include <xxhash.h>

void zl_copy_text(char *into, int64_t size, const char *text) {
  *(char *)mempcpy(into, text, strnlen(text, size - 1)) = '\0';
}

uint64_t zl_uses_hash(const zl_uses *uses) {
  return uses->count ? uses->recent[(uses->count - 1) % ZL_RECENT_USES].hash : 0;
}

void zl_uses_add(zl_uses *uses, uint64_t identity, const char *name, const char *place) {
  const uint64_t hash = XXH3_64bits_withSeed(&identity, sizeof identity, zl_uses_hash(uses));
  zl_use *use = &uses->recent[uses->count++ % ZL_RECENT_USES];
  use->hash = hash;
  zl_copy_text(use->name, sizeof use->name, name);
  zl_copy_text(use->place, sizeof use->place, place);
}
