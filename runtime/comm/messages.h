// The job's ranks over MPI: messages between pairs of them, and collectives that only move bytes.
// Open MPI's own reductions are five times slower between local ranks, and choose their own order.
#pragma once

#include "backend/backend.h"
#include "base/cores.h"
#include "comm/heartbeat.h"

typedef struct zl_mpi zl_mpi;

typedef struct zl_message_pair {
  int peer;         // a rank of the job
  const void *send; // or NULL
  void *receive;    // or NULL
  int64_t bytes;
} zl_message_pair;

// Collective. Duplicates the MPI_Comm that `communicator` points to; NULL is a job of one rank,
// which never calls MPI. Becomes the back end's transport.
zl_status zl_mpi_open(zl_backend *backend, const void *communicator, zl_mpi **mpi);
// Call after the back end has stopped.
void zl_mpi_close(zl_mpi *mpi);

zl_ranks zl_mpi_world(const zl_mpi *mpi);
zl_cores zl_mpi_cores(const zl_mpi *mpi);

// NULL in a job of one rank.
zl_heartbeat *zl_mpi_heartbeat(const zl_mpi *mpi);

// What an exchange is for.
typedef struct zl_errand {
  const char *purpose; // of a check, as in "rank 0 wants to ..."; NULL once the ranks have arrived
  bool speaks;         // whether a long wait for the first pair's peer is this rank's to report
} zl_errand;

// Only for tasks on the collectives stream. Messages between two ranks arrive in order.
zl_status zl_mpi_exchange(zl_mpi *mpi, const zl_message_pair *pairs, int count, zl_errand errand);

// How many messages this rank has sent for checks.
int64_t zl_mpi_check_messages(const zl_mpi *mpi);
