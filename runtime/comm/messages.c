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

typedef struct subgroup {
  zl_ranks ranks;
  MPI_Comm communicator;
} subgroup;

struct zl_mpi {
  zl_transport transport;
  MPI_Comm communicator;
  zl_ranks world;
  zl_cores cores;
  const zl_backend *backend;
  zl_heartbeat *heartbeat;
  _Atomic int64_t check_messages;
  ZL_ARRAY(MPI_Request) requests; // these belong to the stream's task
  ZL_ARRAY(int) peers;            // of each request
  ZL_ARRAY(subgroup) subgroups;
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

// Tells the heartbeat the first peer that is still awaited.
static zl_status report_wait(zl_mpi *mpi, zl_errand errand) {
  for (int64_t i = 0; i < mpi->requests.count; i++) {
    int done = 0;
    MPI_Request_get_status(mpi->requests.items[i], &done, MPI_STATUS_IGNORE);
    if (done) continue;
    const int peer = mpi->peers.items[i];
    return zl_heartbeat_wait(
        mpi->heartbeat,
        &(zl_wait){peer, errand.purpose, errand.speaks && peer == mpi->peers.items[0]});
  }
  return ZL_OK;
}

static zl_status await(zl_mpi *mpi, zl_errand errand) {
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
      status = report_wait(mpi, errand);
    }
  }
  if (reported > since) zl_heartbeat_end_wait(mpi->heartbeat);
  return status;
}

static zl_status clear_requests(zl_mpi *mpi, int64_t most) {
  mpi->requests.count = mpi->peers.count = 0;
  ZL_TRY(ZL_RESERVE(mpi->requests, most));
  return ZL_RESERVE(mpi->peers, most);
}

zl_status zl_mpi_exchange(zl_mpi *mpi, const zl_message_pair *pairs, int count, zl_errand errand) {
  int64_t most = 0;
  for (int i = 0; i < count; i++) most += 2 * zl_divide_up(pairs[i].bytes, largest_message);
  ZL_TRY(clear_requests(mpi, most));
  zl_profile *profile = mpi->backend->profile;
  const double began = errand.purpose ? zl_profile_now(profile) : 0;
  if (began > 0) snprintf(mpi->purpose.chars, sizeof mpi->purpose.chars, "%s", errand.purpose);
  if (errand.purpose) mpi->check_messages += count;
  zl_status status = ZL_OK;
  for (int i = 0; i < count && status == ZL_OK; i++) status = post(mpi, &pairs[i]);
  if (status == ZL_OK && mpi->requests.count > 0) status = await(mpi, errand);
  if (status != ZL_OK) cancel(mpi);
  zl_profile_add(profile, ZL_PROFILE_COLLECTIVES, began, mpi->purpose.chars, "check",
                 count * pairs[0].bytes);
  return status;
}

int64_t zl_mpi_check_messages(const zl_mpi *mpi) {
  return mpi->check_messages;
}

// MPI's own would want the pieces in order of rank, and would copy this rank's.
static zl_status all_to_all(const collective_task *task) {
  const zl_collective *collective = &task->collective;
  const zl_ranks ranks = task->ranks;
  if (collective->kind == ZL_ALL_TO_ALL) {
    memcpy(zl_piece_from(collective, ranks, ranks.rank),
           zl_piece_for(collective, ranks, ranks.rank), collective->bytes);
  }
  // Each rank starts with a different peer, so that they do not all call on the same one.
  for (int step = 1; step < ranks.size; step++) {
    const int peer = (ranks.rank + step) % ranks.size;
    task->mpi->pairs[step - 1] =
        (zl_message_pair){zl_rank_in_job(ranks, peer), zl_piece_for(collective, ranks, peer),
                          zl_piece_from(collective, ranks, peer), collective->bytes};
  }
  if (ranks.size == 1) return ZL_OK;
  return zl_mpi_exchange(task->mpi, task->mpi->pairs, ranks.size - 1,
                         (zl_errand){.speaks = ranks.rank == 0});
}

// Making one blocks, but the check has shown that all its ranks are here.
static zl_status find_communicator(zl_mpi *mpi, zl_ranks ranks, MPI_Comm *found) {
  *found = mpi->communicator;
  if (ranks.size == mpi->world.size) return ZL_OK;
  for (int64_t i = 0; i < mpi->subgroups.count; i++) {
    *found = mpi->subgroups.items[i].communicator;
    if (!memcmp(&mpi->subgroups.items[i].ranks, &ranks, sizeof ranks)) return ZL_OK;
  }
  ZL_TRY(ZL_RESERVE(mpi->subgroups, 1));
  MPI_Group all = MPI_GROUP_NULL;
  MPI_Group some = MPI_GROUP_NULL;
  int range[1][3] = {{ranks.first, zl_rank_in_job(ranks, ranks.size - 1), ranks.stride}};
  ZL_TRY(checked(MPI_Comm_group(mpi->communicator, &all)));
  int code = MPI_Group_range_incl(all, 1, range, &some);
  if (code == MPI_SUCCESS) {
    code = MPI_Comm_create_group(mpi->communicator, some, ZL_TAG_NEW_GROUP, found);
    MPI_Group_free(&some);
  }
  MPI_Group_free(&all);
  if (code == MPI_SUCCESS) ZL_PUSH(mpi->subgroups) = (subgroup){ranks, *found};
  return checked(code);
}

// Of `bytes` in each piece, from `done` on.
static int start_spreading(const zl_collective *collective, int64_t done, int bytes,
                           MPI_Comm communicator, MPI_Request *request) {
  char *first = (char *)collective->receive + done;
  if (collective->kind == ZL_BROADCAST)
    return MPI_Ibcast(first, bytes, MPI_BYTE, collective->root, communicator, request);
  if (bytes == collective->bytes)
    return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, first, bytes, MPI_BYTE, communicator, request);
  MPI_Datatype stretch = MPI_DATATYPE_NULL;
  MPI_Datatype spaced = MPI_DATATYPE_NULL;
  MPI_Type_contiguous(bytes, MPI_BYTE, &stretch);
  MPI_Type_create_resized(stretch, 0, collective->bytes, &spaced);
  MPI_Type_commit(&spaced);
  const int code =
      MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, first, 1, spaced, communicator, request);
  MPI_Type_free(&spaced);
  MPI_Type_free(&stretch);
  return code;
}

// A gather or a broadcast, by MPI's own algorithms. MPI cannot cancel one, so a failure abandons
// it.
static zl_status spread(const collective_task *task) {
  const zl_collective *collective = &task->collective;
  const zl_ranks ranks = task->ranks;
  zl_mpi *mpi = task->mpi;
  if (collective->kind == ZL_ALL_GATHER) {
    char *own = zl_piece_from(collective, ranks, ranks.rank);
    if (own != collective->send) memcpy(own, collective->send, collective->bytes);
  }
  if (ranks.size == 1) return ZL_OK;
  MPI_Comm communicator = MPI_COMM_NULL;
  ZL_TRY(find_communicator(mpi, ranks, &communicator));
  for (int64_t done = 0; done < collective->bytes; done += largest_message) {
    ZL_TRY(clear_requests(mpi, 1));
    ZL_PUSH(mpi->peers) = zl_rank_in_job(ranks, (ranks.rank + 1) % ranks.size);
    ZL_TRY(checked(start_spreading(collective, done,
                                   (int)zl_min(collective->bytes - done, largest_message),
                                   communicator, &ZL_PUSH(mpi->requests))));
    ZL_TRY(await(mpi, (zl_errand){.speaks = ranks.rank == 0}));
  }
  return ZL_OK;
}

static zl_status run_collective(const void *payload) {
  const collective_task *task = payload;
  const zl_collective *collective = &task->collective;
  if (collective->bytes == 0) return ZL_OK;
  zl_profile *profile = task->mpi->backend->profile;
  const double began = task->ranks.size > 1 ? zl_profile_now(profile) : 0;
  const bool spreads = collective->kind == ZL_ALL_GATHER || collective->kind == ZL_BROADCAST;
  const zl_status status = spreads ? spread(task) : all_to_all(task);
  zl_profile_add(profile, ZL_PROFILE_COLLECTIVES, began, task->mpi->purpose.chars, "transfer",
                 (task->ranks.size - 1) * collective->bytes);
  return status;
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
  if (mpi->communicator != MPI_COMM_NULL && mpi_is_running()) {
    for (int64_t i = 0; i < mpi->subgroups.count; i++)
      MPI_Comm_free(&mpi->subgroups.items[i].communicator);
    MPI_Comm_free(&mpi->communicator);
  }
  free(mpi->subgroups.items);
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
