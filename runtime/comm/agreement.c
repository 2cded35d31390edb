// Agreement spreads round a ring. In each round a rank swaps its signature with the two ranks at
// some distance, and tells them whether it has heard of a difference. The distance triples, so
// after log P rounds every rank has heard from all. Only an explanation takes all pairs.
#include "comm/agreement.h"

#include <string.h>

#include "base/allocate.h"
#include "base/sizes.h"

typedef struct report {
  zl_signature wanted;
  bool differs;
} report;

// Every rank has seen the same signatures, so each knows whose uses to expect: the first rank of
// each faction sends its own to all.
static zl_status swap_uses(const zl_agreement *self, const zl_factions *factions,
                           zl_message_pair *pairs, zl_uses *uses) {
  const zl_ranks ranks = self->ranks;
  for (int rank = 0; rank < ranks.size; rank++)
    pairs[rank] = (zl_message_pair){zl_rank_in_job(ranks, rank), .bytes = sizeof *uses};
  for (int i = 0; i < factions->count; i++) {
    const int sender = (factions->items[i].ranks[0] - ranks.first) / ranks.stride;
    pairs[sender].receive = &uses[i];
    if (sender != ranks.rank) continue;
    pthread_mutex_lock(self->uses_mutex);
    uses[i] = *self->uses;
    pthread_mutex_unlock(self->uses_mutex);
    for (int rank = 0; rank < ranks.size; rank++) pairs[rank].send = &uses[i];
  }
  pairs[ranks.rank].bytes = 0;
  return zl_mpi_exchange(self->mpi, pairs, ranks.size, (zl_errand){0});
}

static zl_status poll_all(const zl_agreement *self, zl_message_pair *pairs, zl_signature *wanted,
                          zl_uses *uses) {
  const zl_ranks ranks = self->ranks;
  for (int rank = 0; rank < ranks.size; rank++) {
    pairs[rank] =
        (zl_message_pair){zl_rank_in_job(ranks, rank), &self->own, &wanted[rank], sizeof *wanted};
  }
  pairs[ranks.rank].bytes = 0;
  wanted[ranks.rank] = self->own;
  ZL_TRY(zl_mpi_exchange(self->mpi, pairs, ranks.size, (zl_errand){0}));
  zl_factions factions = {0};
  for (int rank = 0; rank < ranks.size; rank++)
    zl_factions_add(&factions, zl_rank_in_job(ranks, rank), &wanted[rank]);
  if (swap_uses(self, &factions, pairs, uses) == ZL_OK) {
    for (int i = 0; i < factions.count; i++) factions.items[i].uses = &uses[i];
  }
  zl_factions_describe(&factions);
  return ZL_RANKS;
}

static zl_status explain(const zl_agreement *self) {
  zl_message_pair *pairs = zl_allocate(self->ranks.size, sizeof *pairs);
  zl_signature *wanted = zl_allocate(self->ranks.size, sizeof *wanted);
  zl_uses *uses = zl_allocate(ZL_MOST_FACTIONS, sizeof *uses);
  const zl_status status =
      pairs && wanted && uses ? poll_all(self, pairs, wanted, uses) : ZL_NO_MEMORY;
  free(pairs);
  free(wanted);
  free(uses);
  return status;
}

// A rank in another group's collective will not follow this one's rounds, so this is all to know.
static zl_status explain_stranger(const zl_agreement *self, int stranger,
                                  const zl_signature *theirs) {
  const int own = zl_rank_in_job(self->ranks, self->ranks.rank);
  zl_factions factions = {0};
  if (stranger < own) zl_factions_add(&factions, stranger, theirs);
  zl_factions_add(&factions, own, &self->own);
  if (stranger > own) zl_factions_add(&factions, stranger, theirs);
  zl_factions_describe(&factions);
  return ZL_RANKS;
}

static zl_status swap_reports(const zl_agreement *self, int distance, report *own) {
  const zl_ranks ranks = self->ranks;
  const int count = 2 * distance == ranks.size ? 1 : 2;
  report heard[2];
  zl_message_pair pairs[2];
  for (int i = 0; i < count; i++) {
    const int peer = (ranks.rank + (i == 0 ? distance : ranks.size - distance)) % ranks.size;
    pairs[i] = (zl_message_pair){zl_rank_in_job(ranks, peer), own, &heard[i], sizeof *own};
  }
  char purpose[sizeof self->own.purpose + sizeof self->own.place];
  stpcpy(stpcpy(purpose, self->own.purpose), self->own.place);
  // A slow rank keeps the one before it in the first round, so that one speaks for all.
  ZL_TRY(zl_mpi_exchange(self->mpi, pairs, count, (zl_errand){purpose, distance == 1}));
  for (int i = 0; i < count; i++) {
    if (!zl_signatures_share_group(&heard[i].wanted, &self->own))
      return explain_stranger(self, pairs[i].peer, &heard[i].wanted);
    own->differs |= heard[i].differs || !zl_signatures_agree(&heard[i].wanted, &self->own);
  }
  return ZL_OK;
}

zl_status zl_agree(const zl_agreement *agreement) {
  const int farthest = agreement->ranks.size / 2;
  report own;
  memset(&own, 0, sizeof own); // its padding travels too
  own.wanted = agreement->own;
  for (int reach = 0; reach < farthest;) {
    const int distance = (int)zl_min(2 * reach + 1, farthest);
    ZL_TRY(swap_reports(agreement, distance, &own));
    reach += distance;
  }
  return own.differs ? explain(agreement) : ZL_OK;
}
