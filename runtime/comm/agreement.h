// The check that comes before a collective: whether a group's ranks all want the same one.
#pragma once

#include <pthread.h>

#include "comm/messages.h"
#include "comm/signature.h"

typedef struct zl_agreement {
  zl_mpi *mpi;
  zl_ranks ranks;
  zl_signature own;
  const zl_uses *uses; // this rank's, to explain a difference
  pthread_mutex_t *uses_mutex;
} zl_agreement;

// Only for a task on the collectives stream. Fails with what each rank wanted, if they differ.
zl_status zl_agree(const zl_agreement *agreement);
