// What a rank says of a collective before it starts, and the message when ranks differ.
#pragma once

#include <stdbool.h>

#include "comm/uses.h"

// Ranks must agree on all that comes before `place`.
typedef struct zl_signature {
  int64_t number, use_count;
  uint64_t use_hash;
  int64_t bytes;
  int32_t first, stride, size, kind, root, replicas, dtype;
  char device[8];
  char purpose[116];
  char place[ZL_PLACE_SIZE];
} zl_signature;

// A message has room for this many factions, and names this many ranks of each.
enum { ZL_MOST_FACTIONS = 4, ZL_NAMED_RANKS = 4 };

// Ranks that agree with each other.
typedef struct zl_faction {
  const zl_signature *wanted;
  const zl_uses *uses; // of its first rank, or NULL if unknown
  int size;
  int ranks[ZL_NAMED_RANKS];
} zl_faction;

typedef struct zl_factions {
  zl_faction items[ZL_MOST_FACTIONS];
  int count;
  int other_ranks; // that are in none of these
} zl_factions;

bool zl_signatures_agree(const zl_signature *a, const zl_signature *b);
// Of what the collective is, apart from when it comes.
uint64_t zl_signature_hash(const zl_signature *signature);
bool zl_signatures_share_group(const zl_signature *a, const zl_signature *b);

// Call in order of rank. The signature is borrowed.
void zl_factions_add(zl_factions *factions, int rank, const zl_signature *wanted);

// Leaves what each wanted as this thread's message.
void zl_factions_describe(const zl_factions *factions);
