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
#include "base/topology.h"

static const double spin_seconds = 20e-6; // then a waiting thread offers its core to others
static const double awake_seconds = 2e-3; // and then an idle one sleeps

enum {
  TAKEN_BITS = 24,
  NEIGHBOURS = 4, // a member gives up helping after so many have had nothing left
  APART = 128,    // bytes, so that two cores do not fight over a cache line or its pair
};

// In a job, members write only to their own and their neighbours' fields.
typedef struct member {
  zl_team *team;
  pthread_t thread;
  _Atomic uint64_t taken; // how many of its pieces, below the number of the job that this is about
  _Atomic bool is_working;
  char apart[APART];
} member;

struct zl_team {
  _Atomic int size;
  int started, seated; // the latter is the size that the threads' homes were chosen for
  zl_seats seats;
  _Atomic bool is_busy;
  _Atomic double shared_seconds;
  char apart[APART];
  _Atomic uint32_t round; // odd while the job below may be joined
  _Atomic int sleeping;
  _Atomic bool closing;
  zl_piece_task *task;
  void *job;
  uint64_t job_number;
  int64_t pieces;
  int offered; // members that have pieces
  char further_apart[APART];
  member members[ZL_MAX_THREADS];
};

static void pause_after(double waited) {
  if (waited > spin_seconds) sched_yield();
}

// Runs what is left of one member's pieces, and returns whether there was any.
static bool take_pieces(zl_team *team, int owner) {
  const int64_t first = team->pieces * owner / team->offered;
  const int64_t end = team->pieces * (owner + 1) / team->offered;
  const uint64_t none = team->job_number << TAKEN_BITS;
  _Atomic uint64_t *taken = &team->members[owner].taken;
  bool found = false;
  for (uint64_t seen = *taken;;) {
    const uint64_t next = seen >> TAKEN_BITS == none >> TAKEN_BITS ? seen : none;
    const int64_t piece = first + (int64_t)(next - none);
    if (piece >= end) return found;
    if (!atomic_compare_exchange_weak(taken, &seen, next + 1)) continue;
    team->task(team->job, piece);
    found = true;
    seen = next + 1;
  }
}

// Its own pieces come first, and then those of the others in order of distance.
static void take_part(zl_team *team, int own, int patience) {
  take_pieces(team, own);
  for (int step = 1; step < team->offered && patience > 0; step++) {
    const int distance = step % 2 ? (step + 1) / 2 : team->offered - step / 2;
    patience -= !take_pieces(team, (own + distance) % team->offered);
  }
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
    self->is_working = true;
    if (team->round == round && own < team->offered) take_part(team, own, NEIGHBOURS);
    self->is_working = false;
  }
  return NULL;
}

// Homes only save time, so a failure is passed over.
static void seat_members(zl_team *team, int size) {
  cpu_set_t *homes = team->seats.sharers > 0 ? calloc(size, sizeof *homes) : NULL;
  if (homes) zl_thread_homes("", &team->seats, size, homes);
  for (int i = 1; homes && i < zl_min(size, team->started); i++)
    pthread_setaffinity_np(team->members[i].thread, sizeof *homes, &homes[i]);
  free(homes);
  team->seated = size;
}

static void prepare_members(zl_team *team, int size) {
  if (team->seated == size) return; // a thread that was refused is not asked for at every job
  for (; team->started < size; team->started++) {
    member *next = &team->members[team->started];
    next->team = team;
    if (zl_thread_start(&next->thread, work, next) != ZL_OK) break;
  }
  seat_members(team, size);
}

void zl_team_run(zl_team *team, zl_piece_task *task, void *job, int64_t pieces) {
  const int size = team->size;
  const int offered = (int)zl_min(size, pieces);
  if (offered < 2 || pieces >> TAKEN_BITS || atomic_exchange(&team->is_busy, true)) {
    for (int64_t piece = 0; piece < pieces; piece++) task(job, piece);
    return;
  }
  prepare_members(team, size);
  const double began = zl_seconds();
  team->task = task;
  team->job = job;
  team->job_number++;
  team->pieces = pieces;
  team->offered = offered;
  begin_round(team);
  take_part(team, 0, offered);
  team->round++;
  const double since = zl_seconds();
  for (int i = 1; i < team->started; i++) {
    while (team->members[i].is_working) pause_after(zl_seconds() - since);
  }
  team->shared_seconds = team->shared_seconds + zl_seconds() - began;
  team->is_busy = false;
}

void zl_team_seat(zl_team *team, const zl_seats *seats) {
  team->seats = *seats;
}

double zl_team_shared_seconds(const zl_team *team) {
  return team->shared_seconds;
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
