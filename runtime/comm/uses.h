// The parameters that a rank has used: a running hash, and the latest few to explain a difference.
#pragma once

#include <stdint.h>

enum { ZL_RECENT_USES = 512, ZL_PLACE_SIZE = 80 };

typedef struct zl_use {
  uint64_t hash; // of all uses up to this one
  char name[80];
  char place[ZL_PLACE_SIZE];
} zl_use;

// Plain bytes, so that it can be sent to another rank.
typedef struct zl_uses {
  int64_t count;
  zl_use recent[ZL_RECENT_USES]; // use n is at n % ZL_RECENT_USES
} zl_uses;

// Cuts the text to fit. snprintf would be much of the cost of a check.
void zl_copy_text(char *into, int64_t size, const char *text);

uint64_t zl_uses_hash(const zl_uses *uses);
void zl_uses_add(zl_uses *uses, uint64_t identity, const char *name, const char *place);
