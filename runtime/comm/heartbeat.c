#include "comm/heartbeat.h"

#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/allocate.h"
#include "base/clock.h"
#include "base/sizes.h"
#include "base/thread.h"
#include "comm/uses.h"

// Time is counted in ticks, not read from a clock, so suspending a job adds nothing to a wait.
static const double tick_seconds = 0.05;
enum { TICKS_BETWEEN_QUESTIONS = 5, HOST_SIZE = 64 };

typedef struct answer {
  int awaited;                     // the rank that it waits for, or -1
  int64_t label;                   // see follow_labels
  char doing[ZL_PLACE_SIZE + 120]; // its purpose if it waits, and else its last place
} answer;

typedef struct peer {
  answer heard, told;
  MPI_Request telling;
  bool is_asked, has_answered;
  int64_t asked_at;
} peer;

struct zl_heartbeat {
  MPI_Comm communicator;
  int rank, size;
  char (*hosts)[HOST_SIZE]; // of each rank
  pthread_t thread;
  bool has_thread;
  pthread_mutex_t mutex; // guards all that follows
  pthread_cond_t changed;
  bool asks, answers;
  int unanswered;
  int64_t now;
  double limits[ZL_LIMIT_COUNT];
  zl_listener *listener;
  void *context;
  answer own;
  char place[ZL_PLACE_SIZE];
  bool speaks;
  int64_t made_label, pending_label;
  int64_t waiting_since;
  int64_t reported; // how long the wait was when it was last reported
  char failure[ZL_MESSAGE_SIZE / 2];
  peer peers[];
};

static bool has_passed(const zl_heartbeat *self, zl_wait_limit limit, int64_t since) {
  return self->limits[limit] > 0 &&
         (double)(self->now - since) * tick_seconds >= self->limits[limit];
}

static bool receive(zl_heartbeat *self, int tag, int *rank) {
  int found = 0;
  MPI_Message message;
  MPI_Status status;
  if (MPI_Improbe(MPI_ANY_SOURCE, tag, self->communicator, &found, &message, &status) || !found)
    return false;
  *rank = status.MPI_SOURCE;
  return !MPI_Mrecv(&self->peers[*rank].heard, tag == ZL_TAG_ANSWER ? sizeof(answer) : 0, MPI_BYTE,
                    &message, MPI_STATUS_IGNORE);
}

// A rank asks again only once it has the last answer, so that has been sent.
static void tell(zl_heartbeat *self, int rank) {
  peer *asker = &self->peers[rank];
  MPI_Wait(&asker->telling, MPI_STATUS_IGNORE);
  asker->told = self->own;
  if (self->own.awaited < 0) strcpy(asker->told.doing, self->place); // NOLINT: it is the longer
  MPI_Isend(&asker->told, sizeof(answer), MPI_BYTE, rank, ZL_TAG_ANSWER, self->communicator,
            &asker->telling);
}

static void hear(zl_heartbeat *self, int rank) {
  self->peers[rank].is_asked = false;
  self->peers[rank].has_answered = true;
  self->unanswered--;
}

static void ask(zl_heartbeat *self, int rank) {
  peer *asked = &self->peers[rank];
  if (asked->is_asked || self->now < asked->asked_at + TICKS_BETWEEN_QUESTIONS) return;
  MPI_Request request;
  if (MPI_Isend(NULL, 0, MPI_BYTE, rank, ZL_TAG_QUESTION, self->communicator, &request) == 0)
    MPI_Request_free(&request);
  asked->is_asked = true;
  asked->asked_at = self->now;
  self->unanswered++;
}

// These leave their text as this thread's message.
static void name_rank(const zl_heartbeat *self, const char *before, int rank) {
  const char *host = self->hosts[rank];
  const bool is_remote = strcmp(host, self->hosts[self->rank]) != 0;
  zl_set_message("%srank %d%s%.64s", before, rank, is_remote ? " on " : "", is_remote ? host : "");
}

static void describe_wait(const zl_heartbeat *self) {
  const double seconds = (double)(self->now - self->waiting_since) * tick_seconds;
  const answer *theirs = &self->peers[self->own.awaited].heard;
  zl_set_message("rank %d has waited %.0f s to %s, for ", self->rank, seconds, self->own.doing);
  name_rank(self, zl_message(), self->own.awaited);
  if (!self->peers[self->own.awaited].has_answered) return;
  if (theirs->awaited >= 0) {
    zl_set_message("%s, which is waiting for rank %d to %.200s", zl_message(), theirs->awaited,
                   theirs->doing);
  } else {
    zl_set_message("%s, which is alive and busy%s%.200s", zl_message(),
                   theirs->doing[0] ? "; it was last seen" : "", theirs->doing);
  }
}

static void notify(zl_heartbeat *self, bool is_fatal) {
  zl_listener *listener = self->listener;
  void *context = self->context;
  pthread_mutex_unlock(&self->mutex);
  if (listener) listener(context, zl_message(), is_fatal);
  pthread_mutex_lock(&self->mutex);
}

static void judge_silence(zl_heartbeat *self) {
  for (int rank = 0; rank < self->size && self->unanswered > 0 && !self->failure[0]; rank++) {
    if (!self->peers[rank].is_asked || !has_passed(self, ZL_SILENCE, self->peers[rank].asked_at))
      continue;
    name_rank(self, "", rank);
    zl_set_message("%s is unreachable: it has not answered rank %d for %g s", zl_message(),
                   self->rank, self->limits[ZL_SILENCE]);
    snprintf(self->failure, sizeof self->failure, "%.1000s", zl_message());
    notify(self, true);
  }
}

static void give_up(zl_heartbeat *self, const char *reason) {
  describe_wait(self);
  snprintf(self->failure, sizeof self->failure, "%s: %.900s", reason, zl_message());
}

static void judge_wait(zl_heartbeat *self) {
  if (has_passed(self, ZL_TIMEOUT, self->waiting_since)) {
    give_up(self, "timed out");
  } else if (self->speaks && has_passed(self, ZL_PATIENCE, self->waiting_since) &&
             self->now - self->waiting_since >= 2 * self->reported) {
    self->reported = self->now - self->waiting_since;
    describe_wait(self);
    notify(self, false);
  }
}

static void *beat(void *argument) {
  zl_heartbeat *self = argument;
  pthread_mutex_lock(&self->mutex);
  for (double next = 0; self->answers;) {
    for (int rank; receive(self, ZL_TAG_QUESTION, &rank);) tell(self, rank);
    for (int rank; receive(self, ZL_TAG_ANSWER, &rank);) hear(self, rank);
    if (zl_seconds() >= next) {
      next = zl_seconds() + tick_seconds;
      self->now++;
      if (self->asks) ask(self, (self->rank + 1) % self->size);
      if (self->asks && self->own.awaited >= 0) ask(self, self->own.awaited);
      judge_silence(self);
      if (self->own.awaited >= 0 && !self->failure[0]) judge_wait(self);
    }
    pthread_cond_broadcast(&self->changed);
    const double wake = self->asks ? next : zl_seconds() + 1e-3; // leaving should be quick
    const struct timespec until = zl_timespec(wake);
    if (self->answers)
      pthread_cond_clockwait(&self->changed, &self->mutex, CLOCK_MONOTONIC, &until);
  }
  pthread_mutex_unlock(&self->mutex);
  return NULL;
}

zl_status zl_heartbeat_open(const void *communicator, zl_heartbeat **heartbeat) {
  int size = 0;
  MPI_Comm_size(*(const MPI_Comm *)communicator, &size);
  zl_heartbeat *self = zl_allocate(1, sizeof *self + size * (sizeof(peer) + HOST_SIZE));
  if (!self) return ZL_NO_MEMORY;
  *self = (zl_heartbeat){
      .communicator = *(const MPI_Comm *)communicator,
      .size = size,
      .mutex = PTHREAD_MUTEX_INITIALIZER,
      .changed = PTHREAD_COND_INITIALIZER,
      .asks = true,
      .answers = true,
      .limits = {[ZL_PATIENCE] = 30, [ZL_TIMEOUT] = 1800, [ZL_SILENCE] = 20},
      .own.awaited = -1,
  };
  MPI_Comm_rank(self->communicator, &self->rank);
  for (int rank = 0; rank < size; rank++) self->peers[rank].telling = MPI_REQUEST_NULL;
  *heartbeat = self;
  self->hosts = (void *)&self->peers[size];
  gethostname(self->hosts[self->rank], HOST_SIZE - 1);
  if (MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, self->hosts, HOST_SIZE, MPI_BYTE,
                    self->communicator))
    return zl_fail(ZL_RANKS, "MPI failed to gather the names of the hosts");
  ZL_TRY(zl_thread_start(&self->thread, beat, self));
  self->has_thread = true;
  return ZL_OK;
}

void zl_heartbeat_stop_asking(zl_heartbeat *self) {
  if (!self) return;
  pthread_mutex_lock(&self->mutex);
  self->asks = false;
  pthread_cond_broadcast(&self->changed);
  while (self->unanswered > 0 && self->answers && !self->failure[0])
    pthread_cond_wait(&self->changed, &self->mutex);
  pthread_mutex_unlock(&self->mutex);
}

void zl_heartbeat_stop(zl_heartbeat *self) {
  if (!self || !self->has_thread) return;
  pthread_mutex_lock(&self->mutex);
  self->answers = self->has_thread = false;
  pthread_cond_broadcast(&self->changed);
  pthread_mutex_unlock(&self->mutex);
  pthread_join(self->thread, NULL);
  for (int rank = 0; rank < self->size; rank++) {
    if (self->peers[rank].telling != MPI_REQUEST_NULL) MPI_Request_free(&self->peers[rank].telling);
  }
}

void zl_heartbeat_close(zl_heartbeat *self) {
  zl_heartbeat_stop(self);
  free(self);
}

void zl_heartbeat_listen(zl_heartbeat *self, zl_listener *listener, void *context) {
  if (!self) return;
  pthread_mutex_lock(&self->mutex);
  self->listener = listener;
  self->context = context;
  pthread_mutex_unlock(&self->mutex);
}

void zl_heartbeat_set_limit(zl_heartbeat *self, zl_wait_limit limit, double seconds) {
  if (!self) return;
  pthread_mutex_lock(&self->mutex);
  self->limits[limit] = seconds;
  pthread_mutex_unlock(&self->mutex);
}

double zl_heartbeat_limit(zl_heartbeat *self, zl_wait_limit limit) {
  if (!self) return 0;
  pthread_mutex_lock(&self->mutex);
  const double seconds = self->limits[limit];
  pthread_mutex_unlock(&self->mutex);
  return seconds;
}

void zl_heartbeat_note_place(zl_heartbeat *self, const char *place) {
  if (!self) return;
  pthread_mutex_lock(&self->mutex);
  memcpy(self->place, place, sizeof self->place);
  pthread_mutex_unlock(&self->mutex);
}

// Mitchell and Merritt's search for a circle. A rank that starts to wait makes a label that is its
// own and greater than its last, and takes over any greater one from the rank that it awaits. Its
// own comes back only round a circle. A label counts from the call after the one that saw it: by
// then a test has shown that its sender had not arrived when it answered.
static void follow_labels(zl_heartbeat *self, bool is_new_wait) {
  if (is_new_wait) {
    self->own.label = self->made_label =
        (self->own.label / self->size + 1) * self->size + self->rank;
  } else if (self->pending_label == self->made_label && !self->failure[0]) {
    give_up(self, "ranks disagree, and wait for each other in a circle");
  } else {
    self->own.label = zl_max(self->own.label, self->pending_label);
  }
  self->pending_label = self->peers[self->own.awaited].heard.label;
}

zl_status zl_heartbeat_wait(zl_heartbeat *self, const zl_wait *wait) {
  if (!self) return ZL_OK;
  pthread_mutex_lock(&self->mutex);
  if (self->own.awaited < 0) {
    self->waiting_since = self->now;
    self->reported = 0;
  }
  const bool is_new_wait = self->own.awaited != wait->peer;
  self->own.awaited = wait->peer;
  self->speaks = wait->speaks;
  snprintf(self->own.doing, sizeof self->own.doing, "%s",
           wait->purpose ? wait->purpose : "finish a transfer");
  // Two ranks in the middle of a transfer wait for each other, and are not stuck.
  if (wait->purpose) follow_labels(self, is_new_wait);
  const zl_status status = self->failure[0] ? zl_fail(ZL_RANKS, "%s", self->failure) : ZL_OK;
  pthread_mutex_unlock(&self->mutex);
  return status;
}

void zl_heartbeat_end_wait(zl_heartbeat *self) {
  if (!self) return;
  pthread_mutex_lock(&self->mutex);
  self->own.awaited = -1;
  pthread_mutex_unlock(&self->mutex);
}
