// Inline, since the back ends' modules start threads too.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <string.h>

#include "base/status.h"

// Starts a thread that leaves signals to the host program's own.
static inline zl_status zl_thread_start(pthread_t *thread, void *(*work)(void *), void *argument) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const int error = pthread_create(thread, NULL, work, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return error ? zl_fail(ZL_NO_MEMORY, "cannot start a thread: %s", strerror(error)) : ZL_OK;
}
