// Threads that share out the pieces of a job. The caller works too, and waits only for pieces that
// have been started, so a thread that the system is not running holds nobody up.
#pragma once

#include <pthread.h>
#include <stdint.h>

#include "base/cores.h"

typedef struct zl_team zl_team;

typedef void zl_piece_task(void *job, int64_t piece);

// NULL if there is no memory. It starts with no thread but the caller's.
zl_team *zl_team_create(void);
void zl_team_close(zl_team *team);

// Threads start with the first job that is shared. If the system refuses one, the rest do its
// share.
void zl_team_resize(zl_team *team, int size);
int zl_team_size(const zl_team *team);

// From then on the threads, other than the caller's, keep to homes: see base/topology.h.
void zl_team_seat(zl_team *team, const zl_seats *seats);

// The time so far in jobs that were offered to several threads.
double zl_team_shared_seconds(const zl_team *team);

// Member i has the i-th stretch of the pieces, so that from one job to the next it finds the same
// data in its own cache and node. One that has finished helps its neighbours.
// It runs one job at a time, so the caller of a second does that one alone.
void zl_team_run(zl_team *team, zl_piece_task *task, void *job, int64_t pieces);
