#include "base/team.h"

#include <linux/futex.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/allocate.h"
#include "base/clock.h"
#include "base/cores.h"
#include "base/sizes.h"
#include "base/thread.h"

static const double spin_seconds = 20e-6; // then a waiting thread offers its core to others
static const double awake_seconds = 2e-3; // and then an idle one sleeps

typedef struct member {
  zl_team *team;
  pthread_t thread;
  _Atomic uint32_t claimed; // the round in which its first piece was last taken
  char apart[108];          // from the next one's cache line
} member;

struct zl_team {
  _Atomic int size;
  int started;
  _Atomic uint32_t round; // odd while the job below may be joined
  _Atomic int working, sleeping;
  _Atomic bool closing, is_busy;
  _Atomic int64_t dealt;
  zl_piece_task *task;
  void *job;
  int64_t pieces;
  int offered; // members that have a first piece
  member members[ZL_MAX_THREADS];
};

static void pause_after(double waited) {
  if (waited > spin_seconds) sched_yield();
}

static void take_first_piece(zl_team *team, uint32_t round, int piece) {
  _Atomic uint32_t *claimed = &team->members[piece].claimed;
  if (*claimed != round && atomic_exchange(claimed, round) != round) team->task(team->job, piece);
}

static void take_pieces(zl_team *team, uint32_t round, int own) {
  take_first_piece(team, round, own);
  for (int64_t piece; (piece = atomic_fetch_add(&team->dealt, 1)) < team->pieces;)
    team->task(team->job, piece);
  for (int step = 1; step < team->offered; step++)
    take_first_piece(team, round, (own + step) % team->offered);
}

static uint32_t await_round(zl_team *team, uint32_t seen) {
  const double since = zl_seconds();
  while (team->round == seen) {
    const double waited = zl_seconds() - since;
    pause_after(waited);
    if (waited < awake_seconds) continue;
    team->sleeping++;
    syscall(SYS_futex, &team->round, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    team->sleeping--;
  }
  return team->round;
}

static void begin_round(zl_team *team) {
  team->round++;
  if (team->sleeping > 0)
    syscall(SYS_futex, &team->round, FUTEX_WAKE_PRIVATE, ZL_MAX_THREADS, NULL, NULL, 0);
}

static void *work(void *argument) {
  member *self = argument;
  zl_team *team = self->team;
  const int own = (int)(self - team->members);
  for (uint32_t round = team->round; !team->closing; round = await_round(team, round)) {
    if (round % 2 == 0) continue;
    team->working++;
    if (team->round == round && own < team->offered) take_pieces(team, round, own);
    team->working--;
  }
  return NULL;
}

void zl_team_run(zl_team *team, zl_piece_task *task, void *job, int64_t pieces) {
  const int offered = (int)zl_min(team->size, pieces);
  if (offered < 2 || atomic_exchange(&team->is_busy, true)) {
    for (int64_t piece = 0; piece < pieces; piece++) task(job, piece);
    return;
  }
  for (; team->started < offered; team->started++) {
    member *next = &team->members[team->started];
    next->team = team;
    if (zl_thread_start(&next->thread, work, next) != ZL_OK) break;
  }
  team->task = task;
  team->job = job;
  team->pieces = pieces;
  team->dealt = team->offered = offered;
  begin_round(team);
  take_pieces(team, team->round, 0);
  team->round++;
  for (const double since = zl_seconds(); team->working > 0;) pause_after(zl_seconds() - since);
  team->is_busy = false;
}

zl_team *zl_team_create(void) {
  zl_team *team = zl_allocate(1, sizeof *team);
  if (team) team->size = team->started = 1;
  return team;
}

void zl_team_close(zl_team *team) {
  if (!team) return;
  team->offered = 0;
  team->closing = true;
  begin_round(team);
  for (int i = 1; i < team->started; i++) pthread_join(team->members[i].thread, NULL);
  free(team);
}

void zl_team_resize(zl_team *team, int size) {
  team->size = (int)zl_min(size, ZL_MAX_THREADS);
}

int zl_team_size(const zl_team *team) {
  return team->size;
}
