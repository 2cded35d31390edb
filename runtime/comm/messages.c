#include "comm/messages.h"

#include <mpi.h>
#include <stdio.h>
#include <string.h>

#include "backend/profile.h"
#include "base/allocate.h"
#include "base/clock.h"
#include "cpu/stream.h"

// MPI counts bytes in an int.
static const int64_t largest_message = ZL_GIB;

struct zl_mpi {
  zl_transport transport;
  MPI_Comm communicator;
  zl_ranks world;
  zl_cores cores;
  const zl_backend *backend;
  zl_heartbeat *heartbeat;
  ZL_ARRAY(MPI_Request) requests; // these belong to the stream's task
  ZL_ARRAY(int) peers;            // of each request
  zl_message_pair *pairs;
  zl_text purpose; // of the running collective, for a profile
};

typedef struct collective_task {
  zl_mpi *mpi;
  zl_ranks ranks;
  zl_collective collective;
} collective_task;

static zl_status checked(int code) {
  if (code == MPI_SUCCESS) return ZL_OK;
  char text[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  MPI_Error_string(code, text, &length);
  return zl_fail(ZL_RANKS, "MPI failed: %s", text);
}

static zl_status post(zl_mpi *mpi, const zl_message_pair *pair) {
  for (int64_t done = 0; done < pair->bytes; done += largest_message) {
    const int bytes = (int)zl_min(pair->bytes - done, largest_message);
    if (pair->receive) {
      ZL_PUSH(mpi->peers) = pair->peer;
      ZL_TRY(checked(MPI_Irecv((char *)pair->receive + done, bytes, MPI_BYTE, pair->peer,
                               ZL_TAG_DATA, mpi->communicator, &ZL_PUSH(mpi->requests))));
    }
    if (pair->send) {
      ZL_PUSH(mpi->peers) = pair->peer;
      ZL_TRY(checked(MPI_Isend((const char *)pair->send + done, bytes, MPI_BYTE, pair->peer,
                               ZL_TAG_DATA, mpi->communicator, &ZL_PUSH(mpi->requests))));
    }
  }
  return ZL_OK;
}

static void cancel(zl_mpi *mpi) {
  for (int64_t i = 0; i < mpi->requests.count; i++) {
    if (mpi->requests.items[i] == MPI_REQUEST_NULL) continue;
    MPI_Cancel(&mpi->requests.items[i]);
    MPI_Request_free(&mpi->requests.items[i]);
  }
}

// Tells the heartbeat the lowest rank that is still awaited. Of those that have arrived, the lowest
// speaks for all.
static zl_status report_wait(zl_mpi *mpi, const char *purpose) {
  zl_wait wait = {.peer = mpi->world.size, .purpose = purpose, .speaks = true};
  for (int64_t i = 0; i < mpi->requests.count;) {
    const int peer = mpi->peers.items[i];
    bool has_arrived = true;
    for (; i < mpi->requests.count && mpi->peers.items[i] == peer; i++) {
      int done = 0;
      MPI_Request_get_status(mpi->requests.items[i], &done, MPI_STATUS_IGNORE);
      has_arrived &= done != 0;
    }
    if (!has_arrived) wait.peer = (int)zl_min(wait.peer, peer);
    if (has_arrived && peer < mpi->world.rank) wait.speaks = false;
  }
  return wait.peer < mpi->world.size ? zl_heartbeat_wait(mpi->heartbeat, &wait) : ZL_OK;
}

static zl_status await(zl_mpi *mpi, const char *purpose) {
  // Large messages move a piece at each test, so a burst of tests gets far more done than one.
  enum { TESTS_PER_PAUSE = 32 };
  const double report_interval = 0.05;
  const double since = zl_seconds();
  double reported = since;
  zl_status status = ZL_OK;
  for (int64_t tests = 1; status == ZL_OK; tests++) {
    int done = 0;
    status = checked(
        MPI_Testall((int)mpi->requests.count, mpi->requests.items, &done, MPI_STATUSES_IGNORE));
    if (done) break;
    if (status != ZL_OK || tests % TESTS_PER_PAUSE != 0) continue;
    if (!zl_host_stream_pause(mpi->backend->collectives, since)) {
      status = zl_fail(ZL_RANKS, "the runtime closed during a collective");
    } else if (zl_seconds() > reported + report_interval) {
      reported = zl_seconds();
      status = report_wait(mpi, purpose);
    }
  }
  if (reported > since) zl_heartbeat_end_wait(mpi->heartbeat);
  return status;
}

zl_status zl_mpi_exchange(zl_mpi *mpi, const zl_message_pair *pairs, int count,
                          const char *purpose) {
  int64_t most = 0;
  for (int i = 0; i < count; i++) most += 2 * zl_divide_up(pairs[i].bytes, largest_message);
  mpi->requests.count = mpi->peers.count = 0;
  ZL_TRY(ZL_RESERVE(mpi->requests, most));
  ZL_TRY(ZL_RESERVE(mpi->peers, most));
  zl_profile *profile = mpi->backend->profile;
  const double began = count > 0 ? zl_profile_now(profile) : 0;
  if (began > 0 && purpose) snprintf(mpi->purpose.chars, sizeof mpi->purpose.chars, "%s", purpose);
  zl_status status = ZL_OK;
  for (int i = 0; i < count && status == ZL_OK; i++) status = post(mpi, &pairs[i]);
  if (status == ZL_OK && mpi->requests.count > 0) status = await(mpi, purpose);
  if (status != ZL_OK) cancel(mpi);
  zl_profile_add(profile, ZL_PROFILE_COLLECTIVES, began, mpi->purpose.chars,
                 purpose ? "check" : "transfer", began > 0 ? count * pairs[0].bytes : 0);
  return status;
}

// What this rank sends to, and receives from, the group's rank `peer`.
static zl_message_pair pair_with(const collective_task *task, int peer) {
  const zl_collective *collective = &task->collective;
  zl_message_pair pair = {.peer = task->ranks.first + peer * task->ranks.stride,
                          .bytes = collective->bytes};
  if (collective->kind == ZL_BROADCAST) {
    if (task->ranks.rank == collective->root) pair.send = collective->receive;
    if (peer == collective->root) pair.receive = collective->receive;
  } else {
    const bool skips_own = collective->kind == ZL_ALL_TO_OTHERS;
    if (skips_own && peer == task->ranks.rank) return pair;
    const int sent = collective->kind == ZL_ALL_GATHER ? 0 : peer;
    const int received = peer - (skips_own && peer > task->ranks.rank);
    pair.send = (const char *)collective->send + sent * collective->bytes;
    pair.receive = (char *)collective->receive + received * collective->bytes;
  }
  return pair;
}

static zl_status run_collective(const void *payload) {
  const collective_task *task = payload;
  const zl_ranks ranks = task->ranks;
  if (task->collective.bytes == 0) return ZL_OK;
  const zl_message_pair own = pair_with(task, ranks.rank);
  if (own.send != own.receive) memcpy(own.receive, own.send, own.bytes);
  // Each rank starts with a different peer, so that they do not all call on the same one.
  for (int step = 1; step < ranks.size; step++) {
    task->mpi->pairs[step - 1] = pair_with(task, (ranks.rank + step) % ranks.size);
  }
  return zl_mpi_exchange(task->mpi, task->mpi->pairs, ranks.size - 1, NULL);
}

static zl_status submit(zl_transport *transport, zl_ranks ranks, const zl_collective *collective) {
  const collective_task task = {(zl_mpi *)transport, ranks, *collective};
  return zl_host_stream_submit(task.mpi->backend->collectives, run_collective, &task, sizeof task);
}

static bool mpi_is_running(void) {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized && !finalized;
}

static zl_status share_cores(zl_mpi *mpi, const cpu_set_t *mask) {
  MPI_Comm host = MPI_COMM_NULL;
  ZL_TRY(checked(
      MPI_Comm_split_type(mpi->communicator, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host)));
  int count = 0;
  int own = 0;
  MPI_Comm_size(host, &count);
  MPI_Comm_rank(host, &own);
  cpu_set_t *masks = zl_allocate(count, sizeof *masks);
  const zl_status status = !masks ? ZL_NO_MEMORY
                                  : checked(MPI_Allgather(mask, sizeof *mask, MPI_BYTE, masks,
                                                          sizeof *mask, MPI_BYTE, host));
  if (status == ZL_OK) mpi->cores = zl_cores_share(masks, count, own);
  free(masks);
  MPI_Comm_free(&host);
  return status;
}

static zl_status join(zl_mpi *mpi, const MPI_Comm *given) {
  const cpu_set_t mask = zl_cores_allowed();
  if (!given) {
    mpi->cores = zl_cores_share(&mask, 1, 0);
    mpi->cores.idle = 0; // with no launcher, a narrow mask is the user's own choice
    return ZL_OK;
  }
  if (!mpi_is_running() || *given == MPI_COMM_NULL)
    return zl_fail(ZL_INVALID, "the communicator is MPI_COMM_NULL, or MPI is not running");
  int level = 0;
  MPI_Query_thread(&level);
  if (level < MPI_THREAD_MULTIPLE) {
    return zl_fail(ZL_INVALID,
                   "zlua communicates from a thread of its own; start MPI with "
                   "MPI_Init_thread and MPI_THREAD_MULTIPLE");
  }
  ZL_TRY(checked(MPI_Comm_dup(*given, &mpi->communicator)));
  MPI_Comm_set_errhandler(mpi->communicator, MPI_ERRORS_RETURN);
  MPI_Comm_size(mpi->communicator, &mpi->world.size);
  MPI_Comm_rank(mpi->communicator, &mpi->world.rank);
  mpi->pairs = zl_allocate(mpi->world.size, sizeof *mpi->pairs);
  ZL_TRY(mpi->pairs ? share_cores(mpi, &mask) : ZL_NO_MEMORY);
  return mpi->world.size > 1 ? zl_heartbeat_open(&mpi->communicator, &mpi->heartbeat) : ZL_OK;
}

zl_status zl_mpi_open(zl_backend *backend, const void *communicator, zl_mpi **mpi) {
  zl_mpi *opened = zl_allocate(1, sizeof *opened);
  if (!opened) return ZL_NO_MEMORY;
  *opened = (zl_mpi){
      .transport = {.submit = submit},
      .communicator = MPI_COMM_NULL,
      .world = {.stride = 1, .size = 1},
      .backend = backend,
  };
  const zl_status status = join(opened, communicator);
  if (status != ZL_OK) {
    zl_mpi_close(opened);
    return status;
  }
  backend->transport = &opened->transport;
  *mpi = opened;
  return ZL_OK;
}

void zl_mpi_close(zl_mpi *mpi) {
  if (!mpi) return;
  zl_heartbeat_close(mpi->heartbeat);
  if (mpi->communicator != MPI_COMM_NULL && mpi_is_running()) MPI_Comm_free(&mpi->communicator);
  free(mpi->requests.items);
  free(mpi->peers.items);
  free(mpi->pairs);
  free(mpi);
}

zl_ranks zl_mpi_world(const zl_mpi *mpi) {
  return mpi->world;
}

zl_cores zl_mpi_cores(const zl_mpi *mpi) {
  return mpi->cores;
}

zl_heartbeat *zl_mpi_heartbeat(const zl_mpi *mpi) {
  return mpi->heartbeat;
}
