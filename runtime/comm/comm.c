#include "comm/comm.h"

#include <pthread.h>
#include <string.h>

#include "backend/profile.h"
#include "base/allocate.h"
#include "base/team.h"
#include "comm/messages.h"
#include "comm/signature.h"
#include "cpu/stream.h"
#include "cpu/watch.h"

// The ranks compare their uses this often even with no collective, and run at most two such checks
// ahead, so the first difference is always among the recent ones.
enum { USES_PER_CHECK = ZL_RECENT_USES / 3 };

struct zl_group {
  zl_group *next;
  zl_comm *comm;
  zl_backend *backend;
  zl_ranks ranks;
  int64_t collectives;
  zl_uses uses; // guarded by the zl_comm's mutex against the stream's task
  zl_event uses_checked;
};

struct zl_comm {
  zl_backend *backend;
  zl_mpi *mpi;
  zl_group *groups, *world;
  zl_group *imagined_world; // or NULL
  zl_locator *locator;
  void *locator_context;
  pthread_mutex_t mutex;
  zl_signature *received; // these two belong to the stream's task
  zl_message_pair *pairs;
};

typedef struct check_task {
  zl_group *group;
  zl_signature own;
} check_task;

static void locate(const zl_comm *comm, char place[ZL_PLACE_SIZE]) {
  char *line = stpcpy(place, " at ");
  if (comm->locator)
    comm->locator(comm->locator_context, line, (int)(place + ZL_PLACE_SIZE - line));
  if (!line[0]) place[0] = '\0';
  zl_heartbeat_note_place(zl_mpi_heartbeat(comm->mpi), place);
}

static int rank_in_job(zl_ranks ranks, int rank) {
  return ranks.first + rank * ranks.stride;
}

// Every rank of the group has seen the same signatures, so each knows whose uses to expect: the
// first rank of each faction sends its own to all.
static zl_status swap_uses(const check_task *task, zl_factions *factions, zl_uses *uses) {
  zl_comm *comm = task->group->comm;
  const zl_ranks ranks = task->group->ranks;
  for (int rank = 0; rank < ranks.size; rank++)
    comm->pairs[rank] = (zl_message_pair){rank_in_job(ranks, rank), .bytes = sizeof *uses};
  for (int i = 0; i < factions->count; i++) {
    const int sender = (factions->items[i].ranks[0] - ranks.first) / ranks.stride;
    comm->pairs[sender].receive = &uses[i];
    if (sender != ranks.rank) continue;
    pthread_mutex_lock(&comm->mutex);
    uses[i] = task->group->uses;
    pthread_mutex_unlock(&comm->mutex);
    for (int rank = 0; rank < ranks.size; rank++) comm->pairs[rank].send = &uses[i];
  }
  comm->pairs[ranks.rank].bytes = 0;
  return zl_mpi_exchange(comm->mpi, comm->pairs, ranks.size, NULL);
}

static zl_status explain(const check_task *task, zl_factions *factions) {
  // A rank that is in another group's collective may have seen other signatures.
  bool same_group = true;
  for (int rank = 0; rank < task->group->ranks.size; rank++)
    same_group &= zl_signatures_share_group(&task->group->comm->received[rank], &task->own);
  zl_uses *uses = same_group ? zl_allocate(factions->count, sizeof *uses) : NULL;
  if (uses && swap_uses(task, factions, uses) == ZL_OK) {
    for (int i = 0; i < factions->count; i++) factions->items[i].uses = &uses[i];
  }
  zl_factions_describe(factions);
  free(uses);
  return ZL_RANKS;
}

static zl_status check(const void *payload) {
  const check_task *task = payload;
  zl_comm *comm = task->group->comm;
  const zl_ranks ranks = task->group->ranks;
  for (int rank = 0; rank < ranks.size; rank++) {
    comm->pairs[rank] = (zl_message_pair){rank_in_job(ranks, rank), &task->own,
                                          &comm->received[rank], sizeof task->own};
  }
  comm->pairs[ranks.rank].bytes = 0;
  comm->received[ranks.rank] = task->own;
  char purpose[sizeof task->own.purpose + sizeof task->own.place];
  stpcpy(stpcpy(purpose, task->own.purpose), task->own.place);
  ZL_TRY(zl_mpi_exchange(comm->mpi, comm->pairs, ranks.size, purpose));
  zl_factions factions = {0};
  for (int rank = 0; rank < ranks.size; rank++)
    zl_factions_add(&factions, rank_in_job(ranks, rank), &comm->received[rank]);
  return factions.count > 1 ? explain(task, &factions) : ZL_OK;
}

static bool has_peers(const zl_group *group) {
  return group->ranks.size > 1 && !group->backend->dry;
}

static zl_status submit_check(zl_group *group, const zl_backend *backend,
                              const zl_collective *collective, const char *purpose) {
  check_task task = {.group = group};
  task.own = (zl_signature){
      .number = group->collectives++,
      .use_count = group->uses.count,
      .bytes = collective->bytes,
      .use_hash = zl_uses_hash(&group->uses),
      .first = group->ranks.first,
      .stride = group->ranks.stride,
      .size = group->ranks.size,
      .kind = (int32_t)collective->kind,
      .root = collective->root,
  };
  zl_copy_text(task.own.purpose, sizeof task.own.purpose, purpose);
  zl_copy_text(task.own.device, sizeof task.own.device, backend->name);
  locate(group->comm, task.own.place);
  return zl_host_stream_submit(group->backend->collectives, check, &task, sizeof task);
}

static zl_status submit_to_device(zl_group *group, zl_backend *device,
                                  const zl_collective *collective, const char *purpose) {
  // NCCL would hang on a mismatch. This waits for the other ranks' hosts, not for any device.
  ZL_TRY(zl_stream_synchronize(group->backend->collectives));
  const zl_profile_mark mark = zl_profile_mark_of(device->profile, device->collectives);
  ZL_TRY(device->transport->submit(device->transport, group->ranks, collective));
  zl_watch(device->profile, ZL_PROFILE_DEVICE_COLLECTIVES, mark, purpose,
           (group->ranks.size - 1) * collective->bytes);
  return ZL_OK;
}

zl_status zl_group_submit(zl_group *group, zl_backend *backend, const zl_collective *collective,
                          const char *purpose) {
  if (has_peers(group) && !backend->dry) {
    ZL_TRY(submit_check(group, backend, collective, purpose));
    if (backend != group->backend) return submit_to_device(group, backend, collective, purpose);
  }
  return backend->transport->submit(backend->transport, group->ranks, collective);
}

zl_status zl_group_gather_values(zl_group *group, const void *send, void *receive, int64_t bytes,
                                 const char *purpose) {
  if (!has_peers(group)) {
    for (int rank = 0; rank < group->ranks.size && bytes > 0; rank++)
      memcpy((char *)receive + rank * bytes, send, bytes);
    return ZL_OK;
  }
  const zl_collective gather = {
      .kind = ZL_ALL_GATHER, .send = send, .receive = receive, .bytes = bytes};
  const double began = zl_profile_now(group->backend->profile);
  ZL_TRY(zl_group_submit(group, group->backend, &gather, purpose));
  ZL_TRY(zl_stream_synchronize(group->backend->collectives));
  zl_profile_add(group->backend->profile, ZL_PROFILE_STALL, began, purpose, "other collectives", 0);
  return ZL_OK;
}

zl_status zl_group_note_use(zl_group *group, uint64_t identity, const char *name) {
  if (!has_peers(group)) return ZL_OK;
  char place[ZL_PLACE_SIZE];
  locate(group->comm, place);
  pthread_mutex_lock(&group->comm->mutex);
  zl_uses_add(&group->uses, identity, name, place);
  pthread_mutex_unlock(&group->comm->mutex);
  if (group->uses.count % USES_PER_CHECK != 0) return ZL_OK;
  ZL_TRY(zl_event_synchronize(group->uses_checked));
  ZL_TRY(submit_check(group, group->backend, &(zl_collective){0}, "go on using parameters"));
  group->uses_checked = group->backend->collectives->record(group->backend->collectives);
  return ZL_OK;
}

zl_ranks zl_group_ranks(const zl_group *group) {
  return group->ranks;
}

static zl_status find_group(zl_comm *comm, zl_backend *backend, zl_ranks ranks, zl_group **found) {
  zl_group *group = comm->groups;
  while (group && (group->backend != backend || memcmp(&group->ranks, &ranks, sizeof ranks) != 0))
    group = group->next;
  if (!group) {
    group = zl_allocate(1, sizeof *group);
    if (!group) return ZL_NO_MEMORY;
    group->next = comm->groups;
    group->comm = comm;
    group->backend = backend;
    group->ranks = ranks;
    comm->groups = group;
  }
  *found = group;
  return ZL_OK;
}

zl_status zl_comm_group(zl_comm *comm, int size, int stride, zl_group **group) {
  const zl_ranks world = zl_comm_world(comm)->ranks;
  if (size < 1 || stride < 1 || world.size % ((int64_t)size * stride) != 0) {
    return zl_fail(ZL_INVALID, "%d ranks do not divide into groups of %d, %d apart", world.size,
                   size, stride);
  }
  const int rank = world.rank / stride % size;
  return find_group(comm, zl_comm_world(comm)->backend,
                    (zl_ranks){world.rank - rank * stride, size > 1 ? stride : 1, size, rank},
                    group);
}

zl_status zl_comm_imagine(zl_comm *comm, zl_backend *backend, int size) {
  comm->imagined_world = NULL;
  return backend ? find_group(comm, backend, (zl_ranks){.stride = 1, .size = size},
                              &comm->imagined_world)
                 : ZL_OK;
}

static zl_status join(zl_comm *comm, const void *communicator) {
  ZL_TRY(zl_mpi_open(comm->backend, communicator, &comm->mpi));
  comm->backend->threads = zl_mpi_cores(comm->mpi).threads;
  const zl_seats seats = zl_mpi_cores(comm->mpi).seats;
  zl_team_seat(comm->backend->team, &seats);
  const int size = zl_mpi_world(comm->mpi).size;
  comm->received = zl_allocate(size, sizeof *comm->received);
  comm->pairs = zl_allocate(size, sizeof *comm->pairs);
  return comm->received && comm->pairs
             ? find_group(comm, comm->backend, zl_mpi_world(comm->mpi), &comm->world)
             : ZL_NO_MEMORY;
}

zl_status zl_comm_open(zl_backend *backend, const void *communicator, zl_comm **comm) {
  zl_comm *opened = zl_allocate(1, sizeof *opened);
  if (!opened) return ZL_NO_MEMORY;
  opened->backend = backend;
  pthread_mutex_init(&opened->mutex, NULL);
  const zl_status status = join(opened, communicator);
  if (status == ZL_OK) {
    *comm = opened;
  } else {
    zl_comm_close(opened);
  }
  return status;
}

void zl_comm_close(zl_comm *comm) {
  if (!comm) return;
  while (comm->groups) {
    zl_group *group = comm->groups;
    comm->groups = group->next;
    free(group);
  }
  zl_mpi_close(comm->mpi);
  pthread_mutex_destroy(&comm->mutex);
  free(comm->received);
  free(comm->pairs);
  free(comm);
}

void zl_comm_set_locator(zl_comm *comm, zl_locator *locator, void *context) {
  comm->locator = locator;
  comm->locator_context = context;
}

zl_cores zl_comm_cores(const zl_comm *comm) {
  return zl_mpi_cores(comm->mpi);
}

zl_group *zl_comm_world(const zl_comm *comm) {
  return comm->imagined_world ? comm->imagined_world : comm->world;
}

zl_heartbeat *zl_comm_heartbeat(const zl_comm *comm) {
  return zl_mpi_heartbeat(comm->mpi);
}

zl_status zl_comm_leave(zl_comm *comm) {
  ZL_TRY(zl_group_gather_values(comm->world, NULL, NULL, 0, "leave the job"));
  // Once every rank has had its last answer, no message is on its way.
  zl_heartbeat_stop_asking(zl_comm_heartbeat(comm));
  ZL_TRY(zl_group_gather_values(comm->world, NULL, NULL, 0, "finish leaving the job"));
  zl_heartbeat_stop(zl_comm_heartbeat(comm));
  return ZL_OK;
}
