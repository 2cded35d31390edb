#include "comm/comm.h"

#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include "backend/profile.h"
#include "base/allocate.h"
#include "comm/messages.h"
#include "comm/uses.h"
#include "cpu/stream.h"

struct zl_group {
  zl_group *next;
  zl_comm *comm;
  zl_backend *backend;
  zl_ranks ranks;
  int64_t collectives;
  zl_uses uses; // guarded by the zl_comm's mutex against the stream's task
};

// Ranks must agree on all that comes before `place`.
typedef struct signature {
  int64_t number, use_count, bytes;
  uint64_t use_hash;
  int32_t first, stride, size, kind, root;
  char device[8];
  char purpose[116];
  char place[ZL_PLACE_SIZE];
} signature;

struct zl_comm {
  zl_backend *backend;
  zl_mpi *mpi;
  zl_group *groups, *world;
  zl_group *imagined_world; // or NULL
  zl_locator *locator;
  void *locator_context;
  pthread_mutex_t mutex;
  signature *received; // these two belong to the stream's task
  zl_message_pair *pairs;
};

typedef struct check_task {
  zl_group *group;
  signature own;
} check_task;

static void locate(const zl_comm *comm, char place[ZL_PLACE_SIZE]) {
  char line[ZL_PLACE_SIZE - 4] = "";
  if (comm->locator) comm->locator(comm->locator_context, line, sizeof line);
  snprintf(place, ZL_PLACE_SIZE, "%s%s", line[0] ? " at " : "", line);
  zl_heartbeat_note_place(zl_mpi_heartbeat(comm->mpi), place);
}

static zl_text use_text(const zl_use *use) {
  zl_text text = {"none"};
  if (use) snprintf(text.chars, sizeof text.chars, "%s%s", use->name, use->place);
  return text;
}

// Lists the lower rank first, so that both give the same message.
static void describe(const int ranks[2], const signature *const wanted[2],
                     const zl_uses *const uses[2]) {
  zl_set_message("ranks disagree: rank %d wants to %s%s, and rank %d to %s%s", ranks[0],
                 wanted[0]->purpose, wanted[0]->place, ranks[1], wanted[1]->purpose,
                 wanted[1]->place);
  const bool same_group = wanted[0]->first == wanted[1]->first &&
                          wanted[0]->stride == wanted[1]->stride &&
                          wanted[0]->size == wanted[1]->size;
  if (!same_group) {
    zl_set_message("%s, in different process groups", zl_message());
  } else if (wanted[0]->use_hash != wanted[1]->use_hash) {
    const zl_use *first[2];
    zl_uses_first_difference(uses, (int64_t[]){wanted[0]->use_count, wanted[1]->use_count}, first);
    if (first[0] || first[1]) {
      zl_set_message(
          "%s. The first parameter in which they differ: rank %d used %s, and rank %d used %s",
          zl_message(), ranks[0], use_text(first[0]).chars, ranks[1], use_text(first[1]).chars);
    } else {
      zl_set_message("%s. They used different parameters more than %d uses ago", zl_message(),
                     ZL_RECENT_USES);
    }
  } else if (!strcmp(wanted[0]->purpose, wanted[1]->purpose) &&
             strcmp(wanted[0]->device, wanted[1]->device) != 0) {
    zl_set_message("%s, on %s and on %s", zl_message(), wanted[0]->device, wanted[1]->device);
  } else if (!strcmp(wanted[0]->purpose, wanted[1]->purpose)) {
    zl_set_message("%s, with %lld and %lld bytes", zl_message(), (long long)wanted[0]->bytes,
                   (long long)wanted[1]->bytes);
  }
}

// A peer whose signature differs from ours has seen the same, so the two can compare notes.
static zl_status explain(const check_task *task, int differing) {
  zl_comm *comm = task->group->comm;
  zl_uses *uses = zl_allocate(1 + differing, sizeof *uses);
  if (!uses) return ZL_NO_MEMORY;
  pthread_mutex_lock(&comm->mutex);
  uses[0] = task->group->uses;
  pthread_mutex_unlock(&comm->mutex);
  const signature *theirs = comm->pairs[0].receive;
  for (int i = 0; i < differing; i++) {
    comm->pairs[i] = (zl_message_pair){comm->pairs[i].peer, &uses[0], &uses[1 + i], sizeof *uses};
  }
  if (zl_mpi_exchange(comm->mpi, comm->pairs, differing, NULL) == ZL_OK) {
    const int own_rank = comm->world->ranks.rank;
    const int own = own_rank > comm->pairs[0].peer;
    int ranks[2] = {comm->pairs[0].peer, comm->pairs[0].peer};
    const signature *wanted[2] = {theirs, theirs};
    const zl_uses *used[2] = {&uses[1], &uses[1]};
    ranks[own] = own_rank;
    wanted[own] = &task->own;
    used[own] = &uses[0];
    describe(ranks, wanted, used);
  }
  free(uses);
  return ZL_RANKS;
}

static zl_status check(const void *payload) {
  const check_task *task = payload;
  zl_comm *comm = task->group->comm;
  const zl_ranks ranks = task->group->ranks;
  int peers = 0;
  for (int rank = 0; rank < ranks.size; rank++) {
    if (rank == ranks.rank) continue;
    comm->pairs[peers++] = (zl_message_pair){ranks.first + rank * ranks.stride, &task->own,
                                             &comm->received[rank], sizeof task->own};
  }
  char purpose[sizeof task->own.purpose + sizeof task->own.place];
  stpcpy(stpcpy(purpose, task->own.purpose), task->own.place);
  ZL_TRY(zl_mpi_exchange(comm->mpi, comm->pairs, peers, purpose));
  int differing = 0;
  for (int i = 0; i < peers; i++) {
    if (memcmp(comm->pairs[i].receive, &task->own, offsetof(signature, place)) != 0) {
      comm->pairs[differing++] = comm->pairs[i];
    }
  }
  return differing ? explain(task, differing) : ZL_OK;
}

static bool has_peers(const zl_group *group) {
  return group->ranks.size > 1 && !group->backend->dry;
}

zl_status zl_group_submit(zl_group *group, zl_backend *backend, const zl_collective *collective,
                          const char *purpose) {
  if (has_peers(group) && !backend->dry) {
    check_task task = {.group = group};
    task.own = (signature){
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
    snprintf(task.own.purpose, sizeof task.own.purpose, "%s", purpose);
    snprintf(task.own.device, sizeof task.own.device, "%s", backend->name);
    locate(group->comm, task.own.place);
    zl_stream *checks = group->backend->collectives;
    ZL_TRY(zl_host_stream_submit(checks, check, &task, sizeof task));
    // NCCL would hang on a mismatch. This waits for the other ranks' hosts, not for any device.
    if (backend != group->backend) ZL_TRY(zl_stream_synchronize(checks));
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

void zl_group_note_use(zl_group *group, uint64_t identity, const char *name) {
  if (!has_peers(group)) return;
  char place[ZL_PLACE_SIZE];
  locate(group->comm, place);
  pthread_mutex_lock(&group->comm->mutex);
  zl_uses_add(&group->uses, identity, name, place);
  pthread_mutex_unlock(&group->comm->mutex);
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

static zl_status join(zl_comm *comm) {
  ZL_TRY(zl_mpi_open(comm->backend, &comm->mpi));
  comm->backend->threads = zl_mpi_cores(comm->mpi).threads;
  const int size = zl_mpi_world(comm->mpi).size;
  comm->received = zl_allocate(size, sizeof *comm->received);
  comm->pairs = zl_allocate(size, sizeof *comm->pairs);
  return comm->received && comm->pairs
             ? find_group(comm, comm->backend, zl_mpi_world(comm->mpi), &comm->world)
             : ZL_NO_MEMORY;
}

zl_status zl_comm_open(zl_backend *backend, zl_comm **comm) {
  zl_comm *opened = zl_allocate(1, sizeof *opened);
  if (!opened) return ZL_NO_MEMORY;
  opened->backend = backend;
  pthread_mutex_init(&opened->mutex, NULL);
  const zl_status status = join(opened);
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
