// Tells a slow rank from one that cannot be reached. A thread on each rank answers questions
// whatever its program is doing, and asks the next rank and any that is keeping this one waiting.
// Every function takes NULL, the heartbeat of a job of one rank, and then does nothing.
#pragma once

#include <stdbool.h>

#include "base/status.h"

typedef struct zl_heartbeat zl_heartbeat;

enum { ZL_TAG_DATA, ZL_TAG_QUESTION, ZL_TAG_ANSWER, ZL_TAG_NEW_GROUP };

typedef enum zl_wait_limit {
  ZL_PATIENCE, // after which a wait is reported, and again each time it has doubled
  ZL_TIMEOUT,  // after which it fails
  ZL_SILENCE,  // after which a rank that does not answer is unreachable
  ZL_LIMIT_COUNT,
} zl_wait_limit;

typedef struct zl_wait {
  int peer;
  const char *purpose; // NULL once the peer has arrived, and only its bytes are awaited
  bool speaks;
} zl_wait;

typedef void zl_listener(void *context, const char *text, int is_fatal);

// Collective. `communicator` points to an MPI_Comm.
zl_status zl_heartbeat_open(const void *communicator, zl_heartbeat **heartbeat);
void zl_heartbeat_close(zl_heartbeat *self);

// The two steps of leaving: the first waits for the last answers, and the second stops giving any.
void zl_heartbeat_stop_asking(zl_heartbeat *self);
void zl_heartbeat_stop(zl_heartbeat *self);

void zl_heartbeat_listen(zl_heartbeat *self, zl_listener *listener, void *context);
// 0 seconds is never.
void zl_heartbeat_set_limit(zl_heartbeat *self, zl_wait_limit limit, double seconds);
double zl_heartbeat_limit(zl_heartbeat *self, zl_wait_limit limit);
// Where this rank's program is, as " at train.lua:12".
void zl_heartbeat_note_place(zl_heartbeat *self, const char *place);

// Called each time that a wait is found unfinished. Fails once it is hopeless.
zl_status zl_heartbeat_wait(zl_heartbeat *self, const zl_wait *wait);
void zl_heartbeat_end_wait(zl_heartbeat *self);
