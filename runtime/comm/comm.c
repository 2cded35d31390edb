#include "comm/comm.h"

#include <pthread.h>
#include <string.h>
#include <xxhash.h>

#include "backend/profile.h"
#include "base/allocate.h"
#include "base/team.h"
#include "comm/agreement.h"
#include "comm/habits.h"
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
  zl_group *whole; // that it is a part of, and that checks its collectives; or NULL
  int64_t collectives;
  zl_habits habits; // of its collectives on a device
  zl_uses uses;     // guarded by the zl_comm's mutex against the stream's task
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
  zl_check_counts counts;
  _Atomic int64_t unchecked; // collectives that a device has been given ahead of their checks
};

typedef struct check_task {
  zl_group *group;
  zl_signature own;
  bool is_overtaken; // by its collective
} check_task;

static void locate(const zl_comm *comm, char place[ZL_PLACE_SIZE]) {
  char *line = stpcpy(place, " at ");
  if (comm->locator)
    comm->locator(comm->locator_context, line, (int)(place + ZL_PLACE_SIZE - line));
  if (!line[0]) place[0] = '\0';
  zl_heartbeat_note_place(zl_mpi_heartbeat(comm->mpi), place);
}

static zl_status check(const void *payload) {
  const check_task *task = payload;
  zl_group *group = task->group;
  zl_comm *comm = group->comm;
  ZL_TRY(zl_agree(&(zl_agreement){comm->mpi, group->ranks, task->own, &group->uses, &comm->mutex}));
  comm->unchecked -= task->is_overtaken;
  return ZL_OK;
}

static bool has_peers(const zl_group *group) {
  return group->ranks.size > 1 && !group->backend->dry;
}

static check_task new_check(zl_group *group, const zl_backend *backend,
                            const zl_collective *collective, const char *purpose) {
  check_task task = {.group = group};
  task.own = (zl_signature){
      .number = group->collectives++,
      .use_count = group->uses.count,
      .use_hash = zl_uses_hash(&group->uses),
      .bytes = collective->bytes,
      .first = group->ranks.first,
      .stride = group->ranks.stride,
      .size = group->ranks.size,
      .kind = (int32_t)collective->kind,
      .root = collective->root,
      .replicas = collective->replicas,
      .dtype = (int32_t)collective->dtype,
  };
  zl_copy_text(task.own.purpose, sizeof task.own.purpose, purpose);
  zl_copy_text(task.own.device, sizeof task.own.device, backend->name);
  locate(group->comm, task.own.place);
  group->comm->counts.checks++;
  return task;
}

static zl_status submit_check(check_task task) {
  return zl_host_stream_submit(task.group->backend->collectives, check, &task, sizeof task);
}

static zl_status failure_so_far(const zl_comm *comm) {
  return zl_event_synchronize((zl_event){comm->backend->collectives, 0});
}

// NCCL would hang on a mismatch, or worse. So a collective waits for its check, and so for the
// other ranks' hosts, unless it is a habit.
static zl_status check_for_device(check_task task) {
  zl_comm *comm = task.group->comm;
  ZL_TRY(failure_so_far(comm));
  ZL_TRY(zl_habits_follow(&task.group->habits, zl_signature_hash(&task.own), &task.is_overtaken));
  comm->unchecked += task.is_overtaken;
  ZL_TRY(submit_check(task));
  if (task.is_overtaken) return ZL_OK;
  comm->counts.awaited++;
  return zl_stream_synchronize(comm->backend->collectives);
}

zl_status zl_comm_is_unchecked(const zl_comm *comm, bool *unchecked) {
  *unchecked = comm->unchecked > 0;
  return *unchecked ? failure_so_far(comm) : ZL_OK;
}

zl_check_counts zl_comm_check_counts(const zl_comm *comm) {
  zl_check_counts counts = comm->counts;
  counts.messages = zl_mpi_check_messages(comm->mpi);
  return counts;
}

zl_status zl_group_submit(zl_group *group, zl_backend *backend, const zl_collective *collective,
                          const char *purpose) {
  const bool is_checked = has_peers(group) && !backend->dry;
  const bool on_device = backend != group->backend;
  if (is_checked) {
    const check_task task =
        new_check(group->whole ? group->whole : group, backend, collective, purpose);
    ZL_TRY(on_device ? check_for_device(task) : submit_check(task));
  }
  if (!is_checked || !on_device)
    return backend->transport->submit(backend->transport, group->ranks, collective);
  const zl_profile_mark mark = zl_profile_mark_of(backend->profile, backend->collectives);
  ZL_TRY(backend->transport->submit(backend->transport, group->ranks, collective));
  zl_watch(backend->profile, ZL_PROFILE_DEVICE_COLLECTIVES, mark, purpose,
           (group->ranks.size - 1) * collective->bytes);
  return ZL_OK;
}

static zl_status run_on_host(zl_group *group, zl_collective collective, const char *purpose) {
  const double began = zl_profile_now(group->backend->profile);
  ZL_TRY(zl_group_submit(group, group->backend, &collective, purpose));
  ZL_TRY(zl_stream_synchronize(group->backend->collectives));
  zl_habits_pass_landmark(&group->habits, XXH3_64bits(purpose, strlen(purpose)));
  zl_profile_add(group->backend->profile, ZL_PROFILE_STALL, began, purpose, "other collectives", 0);
  return ZL_OK;
}

zl_status zl_group_share_values(zl_group *group, void *bytes, int64_t count, int root,
                                const char *purpose) {
  const zl_collective broadcast = {ZL_BROADCAST, NULL, bytes, count, .root = root};
  return has_peers(group) ? run_on_host(group, broadcast, purpose) : ZL_OK;
}

zl_status zl_group_gather_values(zl_group *group, const void *send, void *receive, int64_t bytes,
                                 const char *purpose) {
  if (has_peers(group))
    return run_on_host(group, (zl_collective){ZL_ALL_GATHER, send, receive, .bytes = bytes},
                       purpose);
  for (int rank = 0; rank < group->ranks.size && bytes > 0; rank++)
    memcpy((char *)receive + rank * bytes, send, bytes);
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
  ZL_TRY(submit_check(
      new_check(group, group->backend, &(zl_collective){0}, "go on using parameters")));
  group->uses_checked = group->backend->collectives->record(group->backend->collectives);
  return ZL_OK;
}

zl_ranks zl_group_ranks(const zl_group *group) {
  return group->ranks;
}

static zl_status find_group(zl_comm *comm, zl_backend *backend, zl_ranks ranks, zl_group *whole,
                            zl_group **found) {
  zl_group *group = comm->groups;
  while (group && (group->backend != backend || group->whole != whole ||
                   memcmp(&group->ranks, &ranks, sizeof ranks) != 0))
    group = group->next;
  if (!group) {
    group = zl_allocate(1, sizeof *group);
    if (!group) return ZL_NO_MEMORY;
    group->next = comm->groups;
    group->comm = comm;
    group->backend = backend;
    group->ranks = ranks;
    group->whole = whole;
    comm->groups = group;
  }
  *found = group;
  return ZL_OK;
}

static zl_status divide(const zl_group *among, int size, int stride, zl_group *whole,
                        zl_group **group) {
  const zl_ranks all = among->ranks;
  if (size < 1 || stride < 1 || all.size % ((int64_t)size * stride) != 0) {
    return zl_fail(ZL_INVALID, "%d ranks do not divide into groups of %d, %d apart", all.size, size,
                   stride);
  }
  const int rank = all.rank / stride % size;
  const zl_ranks ranks = {zl_rank_in_job(all, all.rank - rank * stride),
                          size > 1 ? stride * all.stride : 1, size, rank};
  return find_group(among->comm, among->backend, ranks, size < all.size ? whole : NULL, group);
}

zl_status zl_comm_group(zl_comm *comm, int size, int stride, zl_group **group) {
  return divide(zl_comm_world(comm), size, stride, NULL, group);
}

zl_status zl_group_part(zl_group *whole, int size, int stride, zl_group **part) {
  return divide(whole, size, stride, whole, part);
}

zl_status zl_comm_imagine(zl_comm *comm, zl_backend *backend, int size) {
  comm->imagined_world = NULL;
  return backend ? find_group(comm, backend, (zl_ranks){.stride = 1, .size = size}, NULL,
                              &comm->imagined_world)
                 : ZL_OK;
}

static zl_status join(zl_comm *comm, const void *communicator) {
  ZL_TRY(zl_mpi_open(comm->backend, communicator, &comm->mpi));
  comm->backend->threads = zl_mpi_cores(comm->mpi).threads;
  const zl_seats seats = zl_mpi_cores(comm->mpi).seats;
  zl_team_seat(comm->backend->team, &seats);
  return find_group(comm, comm->backend, zl_mpi_world(comm->mpi), NULL, &comm->world);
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
    free(group->habits.table);
    free(group);
  }
  zl_mpi_close(comm->mpi);
  pthread_mutex_destroy(&comm->mutex);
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
