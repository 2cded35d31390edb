// Threads that share out the pieces of a job. The caller works too, and waits only for pieces that
// have been started, so a thread that the system is not running holds nobody up.
#pragma once

#include <pthread.h>
#include <stdint.h>

typedef struct zl_team zl_team;

typedef void zl_piece_task(void *job, int64_t piece);

// NULL if there is no memory. It starts with no thread but the caller's.
zl_team *zl_team_create(void);
void zl_team_close(zl_team *team);

// Threads start when first given work. If the system refuses one, the rest do its share.
void zl_team_resize(zl_team *team, int size);
int zl_team_size(const zl_team *team);

// Member i is offered piece i first, so that short jobs find their data in the same core's cache.
// It runs one job at a time, so the caller of a second does that one alone.
void zl_team_run(zl_team *team, zl_piece_task *task, void *job, int64_t pieces);
