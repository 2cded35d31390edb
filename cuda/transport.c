// NCCL may not be aborted while a thread is inside it, so the communicators are non-blocking: a
// call returns at once, and is then polled with the mutex released in between. The watchdog fails
// the device when the latest call is overdue. After a failure, only the watchdog touches NCCL.
#include "transport.h"

#include <nccl.h>
#include <string.h>

#include "base/allocate.h"
#include "base/clock.h"
#include "base/thread.h"

static const double seconds_between_checks = 0.05;

// How far the latest call has come.
typedef enum call_phase { RUNNING, CONNECTING, STARTING } call_phase;

static const char *const actions[] = {
    [RUNNING] = "finish a collective",
    [CONNECTING] = "connect the ranks",
    [STARTING] = "start a collective",
};

typedef struct communicator {
  zl_ranks ranks;
  ncclComm_t handle;
  unsigned kinds; // a bit for each that it has run
} communicator;

typedef struct nccl_transport {
  zl_transport transport;
  const zl_module_host *host;
  zl_cuda_stream *stream;
  zl_cuda_device *device;
  pthread_t watchdog;
  bool watched;
  cudaEvent_t end;       // of the latest collective, and so of all
  pthread_mutex_t mutex; // guards all below, and every call on a communicator
  pthread_cond_t wake;
  ZL_ARRAY(communicator) communicators;
  call_phase phase;
  double waited; // since the latest call; counted in checks, so suspending a job adds nothing
  bool closing;
} nccl_transport;

static bool has_failed(ncclResult_t result) {
  return result != ncclSuccess && result != ncclInProgress;
}

static zl_status check(nccl_transport *nccl, ncclResult_t result, const char *action) {
  if (!has_failed(result)) return ZL_OK;
  if (result == ncclInvalidUsage && action == actions[CONNECTING])
    action = "connect the ranks, which each need their own GPU";
  const char *detail = ncclGetLastError(NULL);
  zl_cuda_fail(nccl->device, ZL_RANKS, "NCCL cannot %s: %s%s%s", action, ncclGetErrorString(result),
               detail[0] ? ": " : "", detail);
  return zl_cuda_status(nccl->device);
}

// As a group, since the work of one communicator may be queued behind that of another.
static void abort_all(nccl_transport *nccl) {
  if (nccl->communicators.count == 0) return;
  ncclGroupStart();
  while (nccl->communicators.count > 0)
    ncclCommAbort(nccl->communicators.items[--nccl->communicators.count].handle);
  ncclGroupEnd();
}

static zl_status check_health(nccl_transport *nccl, bool *in_progress) {
  ZL_TRY(zl_cuda_enter(nccl->device));
  *in_progress = false;
  for (int64_t i = 0; i < nccl->communicators.count; i++) {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t result = ncclCommGetAsyncError(nccl->communicators.items[i].handle, &state);
    ZL_TRY(check(nccl, result == ncclSuccess ? state : result, actions[nccl->phase]));
    *in_progress |= state == ncclInProgress;
  }
  return ZL_OK;
}

static zl_status check_deadline(nccl_transport *nccl) {
  bool unchecked = false;
  const zl_status status = nccl->host->is_unchecked(nccl->host->context, &unchecked);
  if (status != ZL_OK) {
    zl_cuda_fail(nccl->device, status, "%s", nccl->host->message());
    return status;
  }
  if (unchecked) nccl->waited = 0; // a rank that has yet to arrive is the heartbeat's to judge
  const double timeout = nccl->host->timeout(nccl->host->context);
  if (timeout <= 0 || nccl->waited < timeout) return ZL_OK;
  if (nccl->phase == RUNNING) {
    const cudaError_t error = cudaEventQuery(nccl->end);
    if (error != cudaErrorNotReady) return zl_cuda_check(nccl->device, error, "finish its work");
  }
  zl_cuda_fail(nccl->device, ZL_RANKS,
               "timed out: NCCL did not %s within %g s, though every rank asked for it; "
               "NCCL_DEBUG=INFO shows the links that it uses",
               actions[nccl->phase], timeout);
  return zl_cuda_status(nccl->device);
}

// A thread of its own, because behind a dead collective the device's queues fill up, and the
// runtime's thread then blocks inside CUDA, where it can check nothing.
static void *watch(void *argument) {
  nccl_transport *nccl = argument;
  bool in_progress = false;
  pthread_mutex_lock(&nccl->mutex);
  while (!nccl->closing && check_health(nccl, &in_progress) == ZL_OK &&
         check_deadline(nccl) == ZL_OK) {
    const struct timespec until = zl_timespec(zl_seconds() + seconds_between_checks);
    pthread_cond_clockwait(&nccl->wake, &nccl->mutex, CLOCK_MONOTONIC, &until);
    nccl->waited += seconds_between_checks;
  }
  pthread_mutex_unlock(&nccl->mutex);
  abort_all(nccl); // unlocked, so that the failure is reported however long this takes
  return NULL;
}

static zl_status start_watchdog(nccl_transport *nccl) {
  if (!nccl->end) {
    ZL_TRY(zl_cuda_check(nccl->device, cudaEventCreateWithFlags(&nccl->end, cudaEventDisableTiming),
                         "make an event"));
  }
  if (!nccl->watched) ZL_TRY(zl_thread_start(&nccl->watchdog, watch, nccl));
  nccl->watched = true;
  return ZL_OK;
}

// Until a call is no longer in progress, its communicator may not be used, and its work may not be
// on the stream.
static zl_status await_call(nccl_transport *nccl, call_phase phase, ncclComm_t handle,
                            ncclResult_t result) {
  nccl->phase = phase;
  nccl->waited = 0;
  ZL_TRY(check(nccl, result, actions[phase]));
  const double since = zl_seconds();
  for (bool in_progress = false;;) {
    ZL_TRY(check_health(nccl, &in_progress));
    if (!in_progress) break;
    pthread_mutex_unlock(&nccl->mutex);
    zl_cuda_pause(since);
    pthread_mutex_lock(&nccl->mutex);
  }
  // Older NCCLs clear a call from its thread only when the same communicator is next used, and
  // crash if another is used first.
  int size = 0;
  return check(nccl, ncclCommCount(handle, &size), actions[phase]);
}

// The first rank shares its failure too, or the others would wait for it.
static zl_status share_id(nccl_transport *nccl, zl_ranks ranks, ncclUniqueId *id) {
  struct {
    ncclUniqueId id;
    ncclResult_t result;
  } invitation = {0};
  if (ranks.rank == 0) invitation.result = ncclGetUniqueId(&invitation.id);
  ZL_TRY(nccl->host->share(nccl->host->context, ranks, &invitation, sizeof invitation));
  *id = invitation.id;
  return check(nccl, invitation.result, "start on the first rank");
}

static zl_status join(nccl_transport *nccl, zl_ranks ranks, communicator **joined) {
  ZL_TRY(start_watchdog(nccl));
  ncclUniqueId id;
  pthread_mutex_unlock(&nccl->mutex);
  const zl_status shared = share_id(nccl, ranks, &id);
  pthread_mutex_lock(&nccl->mutex);
  ZL_TRY(shared);
  ZL_TRY(zl_cuda_status(nccl->device));
  ZL_TRY(ZL_RESERVE(nccl->communicators, 1));
  *joined = &ZL_PUSH(nccl->communicators); // before it is ready, so that it can be aborted
  **joined = (communicator){.ranks = ranks};
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t *handle = &(*joined)->handle;
  const ncclResult_t result = ncclCommInitRankConfig(handle, ranks.size, id, ranks.rank, &config);
  return await_call(nccl, CONNECTING, *handle, result);
}

static communicator *find(const nccl_transport *nccl, zl_ranks ranks) {
  for (int64_t i = 0; i < nccl->communicators.count; i++) {
    communicator *known = &nccl->communicators.items[i];
    if (memcmp(&known->ranks, &ranks, sizeof ranks) == 0) return known;
  }
  return NULL;
}

static ncclResult_t all_to_all(const zl_collective *collective, zl_ranks ranks, ncclComm_t handle,
                               cudaStream_t stream) {
  const int64_t bytes = collective->bytes;
  ncclResult_t result = ncclGroupStart();
  if (result != ncclSuccess) return result;
  const bool skips_own = collective->kind == ZL_ALL_TO_OTHERS;
  for (int peer = 0; peer < ranks.size && !has_failed(result); peer++) {
    if (skips_own && peer == ranks.rank) continue;
    const char *send = zl_piece_for(collective, ranks, peer);
    char *receive = zl_piece_from(collective, ranks, peer);
    result = ncclSend(send, bytes, ncclUint8, peer, handle, stream);
    if (!has_failed(result)) result = ncclRecv(receive, bytes, ncclUint8, peer, handle, stream);
  }
  const ncclResult_t ended = ncclGroupEnd();
  return has_failed(result) ? result : ended;
}

static ncclResult_t enqueue(const zl_collective *collective, zl_ranks ranks, ncclComm_t handle,
                            cudaStream_t stream) {
  const void *send = collective->send;
  void *receive = collective->receive;
  const size_t bytes = collective->bytes;
  const bool is_narrow = collective->dtype == ZL_BFLOAT16;
  const ncclDataType_t type = is_narrow ? ncclBfloat16 : ncclFloat32;
  const size_t count = bytes / (is_narrow ? sizeof(uint16_t) : sizeof(float));
  switch (collective->kind) {
    case ZL_ALL_GATHER:
      return ncclAllGather(send, receive, bytes, ncclUint8, handle, stream);
    case ZL_ALL_TO_ALL:
    case ZL_ALL_TO_OTHERS:
      return all_to_all(collective, ranks, handle, stream);
    case ZL_BROADCAST:
      return ncclBroadcast(receive, receive, bytes, ncclUint8, collective->root, handle, stream);
    case ZL_REDUCE_SCATTER:
      return ncclReduceScatter(send, receive, count, type, ncclSum, handle, stream);
    case ZL_ALL_REDUCE:
      return ncclAllReduce(send, receive, count, type, ncclSum, handle, stream);
  }
  return ncclInvalidArgument;
}

static zl_status submit_locked(nccl_transport *nccl, zl_ranks ranks,
                               const zl_collective *collective) {
  ZL_TRY(zl_cuda_status(nccl->device)); // the watchdog may just have aborted the communicators
  communicator *known = find(nccl, ranks);
  if (!known) ZL_TRY(join(nccl, ranks, &known));
  // NCCL allocates the buffers for each kind of collective when it first runs one.
  const unsigned kind = 1U << collective->kind;
  if (!(known->kinds & kind)) nccl->device->may_have_grown = true;
  known->kinds |= kind;
  ZL_TRY(await_call(nccl, STARTING, known->handle,
                    enqueue(collective, ranks, known->handle, nccl->stream->handle)));
  pthread_mutex_unlock(&nccl->mutex); // recording blocks while the stream's queue is full
  const cudaError_t error = cudaEventRecord(nccl->end, nccl->stream->handle);
  pthread_mutex_lock(&nccl->mutex);
  nccl->phase = RUNNING;
  return zl_cuda_check(nccl->device, error, "go on");
}

static zl_status submit_alone(nccl_transport *nccl, const zl_collective *collective) {
  if (collective->kind == ZL_BROADCAST || collective->send == collective->receive) return ZL_OK;
  return zl_cuda_check(nccl->device,
                       cudaMemcpyAsync(collective->receive, collective->send, collective->bytes,
                                       cudaMemcpyDeviceToDevice, nccl->stream->handle),
                       "copy");
}

static zl_status submit(zl_transport *transport, zl_ranks ranks, const zl_collective *collective) {
  nccl_transport *nccl = (nccl_transport *)transport;
  ZL_TRY(zl_cuda_enter(nccl->device));
  if (collective->bytes == 0) return ZL_OK;
  if (ranks.size == 1) return submit_alone(nccl, collective);
  pthread_mutex_lock(&nccl->mutex);
  const zl_status status = submit_locked(nccl, ranks, collective);
  pthread_mutex_unlock(&nccl->mutex);
  return status;
}

zl_status zl_cuda_transport_open(const zl_module_host *host, zl_cuda_stream *stream,
                                 zl_transport **transport) {
  nccl_transport *nccl = zl_allocate(1, sizeof *nccl);
  if (!nccl) return ZL_NO_MEMORY;
  *nccl = (nccl_transport){
      .transport = {.submit = submit, .sums = true},
      .host = host,
      .stream = stream,
      .device = stream->device,
      .mutex = PTHREAD_MUTEX_INITIALIZER,
      .wake = PTHREAD_COND_INITIALIZER,
  };
  *transport = &nccl->transport;
  return ZL_OK;
}

// Even healthy communicators are aborted: ncclCommDestroy may wait for a rank that never calls it.
void zl_cuda_transport_close(zl_transport *transport) {
  nccl_transport *nccl = (nccl_transport *)transport;
  if (!nccl) return;
  pthread_mutex_lock(&nccl->mutex);
  nccl->closing = true;
  pthread_cond_signal(&nccl->wake);
  pthread_mutex_unlock(&nccl->mutex);
  if (nccl->watched) pthread_join(nccl->watchdog, NULL);
  if (nccl->end) cudaEventDestroy(nccl->end);
  free(nccl->communicators.items);
  free(nccl);
}
