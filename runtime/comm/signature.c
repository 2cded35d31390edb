#include "comm/signature.h"

#include <stddef.h>
#include <string.h>
#include <xxhash.h>

#include "base/sizes.h"
#include "base/status.h"

#define APPEND(format, ...) zl_set_message("%s" format, zl_message(), __VA_ARGS__)

bool zl_signatures_agree(const zl_signature *a, const zl_signature *b) {
  return memcmp(a, b, offsetof(zl_signature, place)) == 0;
}

uint64_t zl_signature_hash(const zl_signature *signature) {
  return XXH3_64bits(&signature->bytes,
                     offsetof(zl_signature, place) - offsetof(zl_signature, bytes));
}

bool zl_signatures_share_group(const zl_signature *a, const zl_signature *b) {
  return a->first == b->first && a->stride == b->stride && a->size == b->size;
}

void zl_factions_add(zl_factions *factions, int rank, const zl_signature *wanted) {
  int i = 0;
  while (i < factions->count && !zl_signatures_agree(factions->items[i].wanted, wanted)) i++;
  if (i == ZL_MOST_FACTIONS) {
    factions->other_ranks++;
    return;
  }
  zl_faction *faction = &factions->items[i];
  if (i == factions->count) factions->items[factions->count++].wanted = wanted;
  if (faction->size < ZL_NAMED_RANKS) faction->ranks[faction->size] = rank;
  faction->size++;
}

static const char *separator(int index, int count, const char *last) {
  return index == 0 ? "" : index == count - 1 ? last : ", ";
}

static void append_ranks(const zl_factions *factions, int index) {
  const zl_faction *faction = &factions->items[index];
  APPEND("%srank%s ", separator(index, factions->count, ", and "), faction->size > 1 ? "s" : "");
  for (int i = 0; i < zl_min(faction->size, ZL_NAMED_RANKS); i++)
    APPEND("%s%d", separator(i, faction->size, " and "), faction->ranks[i]);
  if (faction->size > ZL_NAMED_RANKS) APPEND(" and %d more", faction->size - ZL_NAMED_RANKS);
}

// NULL if the faction had made no such use.
static const zl_use *use_of(const zl_faction *faction, int64_t n) {
  return n < faction->wanted->use_count ? &faction->uses->recent[n % ZL_RECENT_USES] : NULL;
}

static bool agree_on_use(const zl_factions *factions, int64_t n) {
  const zl_use *first = use_of(&factions->items[0], n);
  for (int i = 1; i < factions->count; i++) {
    const zl_use *use = use_of(&factions->items[i], n);
    if (!first || !use || use->hash != first->hash) return false;
  }
  return true;
}

static void append_first_difference(const zl_factions *factions) {
  int64_t n = 0;
  for (int i = 0; i < factions->count; i++) {
    if (!factions->items[i].uses) return;
    n = zl_max(n, factions->items[i].uses->count - ZL_RECENT_USES);
  }
  if (n > 0 && !agree_on_use(factions, n)) return; // the first is forgotten
  while (agree_on_use(factions, n)) n++;
  APPEND("%s", ". The first parameter in which they differ: ");
  for (int i = 0; i < factions->count; i++) {
    const zl_use *use = use_of(&factions->items[i], n);
    append_ranks(factions, i);
    APPEND(" used %s%s", use ? use->name : "none", use ? use->place : "");
  }
}

void zl_factions_describe(const zl_factions *factions) {
  const int count = factions->count;
  const zl_signature *first = factions->items[0].wanted;
  bool same_group = true, same_uses = true, same_device = true, same_purpose = true;
  zl_set_message("ranks disagree: ");
  for (int i = 0; i < count; i++) {
    const zl_signature *wanted = factions->items[i].wanted;
    const char *verb = factions->items[i].size > 1 ? " want" : " wants";
    append_ranks(factions, i);
    APPEND("%s to %s%s", i == 0 ? verb : "", wanted->purpose, wanted->place);
    same_group &= zl_signatures_share_group(wanted, first);
    same_uses &= wanted->use_hash == first->use_hash;
    same_device &= !strcmp(wanted->device, first->device);
    same_purpose &= !strcmp(wanted->purpose, first->purpose);
  }
  if (!same_group) {
    APPEND("%s", ", in different process groups");
  } else if (!same_uses) {
    append_first_difference(factions);
  } else if (same_purpose && !same_device) {
    for (int i = 0; i < count; i++)
      APPEND("%son %s", i ? separator(i, count, " and ") : ", ", factions->items[i].wanted->device);
  } else if (same_purpose) {
    for (int i = 0; i < count; i++) {
      APPEND("%s%lld", i ? separator(i, count, " and ") : ", with ",
             (long long)factions->items[i].wanted->bytes);
    }
    APPEND("%s", " bytes");
  }
  if (factions->other_ranks > 0)
    APPEND(". Ranks that want yet other things: %d", factions->other_ranks);
}
