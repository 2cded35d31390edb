// NCCL between the processes of one host, through mailboxes in shared memory.
//
// Every call is a set of messages, each labelled with the call that its receiver must be in.
// A non-blocking communicator does what it was asked as late as it may: when it is polled again.
#include <cuda_bf16.h>
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <memory>
#include <set>
#include <string>
#include <thread>

#include "emulator.h"

using namespace emulator;

namespace {

constexpr int MAX_RANKS = 16;
constexpr int POLLS_IN_PROGRESS = 1;

struct Mailbox {
  std::atomic<bool> full;
  char label[120];
  char bytes[1 << 20];
};

struct Board {
  std::atomic<int> joined, busy;
  std::atomic<int> sizes[MAX_RANKS]; // what each rank takes the size to be
  std::atomic<bool> left[MAX_RANKS];
  Mailbox mailboxes[MAX_RANKS][MAX_RANKS]; // from, to
};

struct Message {
  int peer;
  std::string label;
  Range range;
  bool staged = false; // it is kept in `copy` for a sum
  bool is_bfloat16 = false;
  std::string copy = {};
  size_t moved = 0;
  bool done = false;
};

// One call, or the calls of a group.
struct Operation {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Message> sends, receives;
  bool begun = false;
};

std::string last_error;
auto &communicators = *new std::set<ncclComm_t>;
thread_local int group_depth;
thread_local Operation group;
// Older NCCLs keep a non-blocking call in its thread's state until its communicator is used again.
thread_local ncclComm_t last_called;

void pause_briefly() {
  std::this_thread::sleep_for(std::chrono::microseconds(200));
}

} // namespace

struct ncclComm {
  Board *board;
  std::string name; // of the board
  int size, rank;
  bool blocking;
  std::function<bool()> call; // the one in progress, which is tried until it returns true
  int polls = 0;              // since that was made
  bool in_call = false;       // a thread is inside a call or a group
  ncclResult_t error = ncclSuccess;
  std::deque<Clock> pending; // when each operation that has not ended will
  int64_t ended = 0;
  bool closing = false;
  std::shared_ptr<bool> aborted = std::make_shared<bool>();
  std::thread pump;
};

namespace {

ncclComm &use(ncclComm_t comm) {
  if (!communicators.count(comm)) fault("a communicator is used that was aborted or destroyed");
  return *comm;
}

ncclResult_t start_call(Lock &held, ncclComm &comm, std::function<bool()> call) {
  if (last_called != &comm && communicators.count(last_called)) {
    fault("a communicator is used before the last call on another was cleared");
  }
  if (!comm.blocking) {
    last_called = &comm;
    comm.call = std::move(call);
    comm.polls = 0;
    return ncclInProgress;
  }
  for (comm.in_call = true; !call(); held.lock()) {
    held.unlock();
    pause_briefly();
  }
  comm.in_call = false;
  return ncclSuccess;
}

// A GPU works while its host is busy elsewhere, so a rank that waits must make the others run.
void pump(ncclComm_t comm) {
  for (;; pause_briefly()) {
    const Lock held = lock();
    if (comm->closing) return;
    if (comm->board->busy && !comm->pending.empty() && !comm->error) {
      advance(Clock(comm->pending.front()));
    }
  }
}

// Moves a piece of the first unfinished message for each peer. Returns whether all are finished.
bool move(ncclComm &comm, std::vector<Message> &messages, bool sending, bool &moved) {
  bool blocked[MAX_RANKS] = {}, finished = true;
  for (Message &message : messages) {
    if (message.done || blocked[message.peer]) continue;
    auto &mailboxes = comm.board->mailboxes;
    Mailbox &box =
        sending ? mailboxes[comm.rank][message.peer] : mailboxes[message.peer][comm.rank];
    const bool left = comm.board->left[message.peer];
    if (box.full != sending) {
      char *own = message.staged ? message.copy.data() : message.range.address();
      const size_t bytes = std::min(sizeof box.bytes, message.range.bytes() - message.moved);
      if (sending) {
        snprintf(box.label, sizeof box.label, "%s", message.label.c_str());
        std::copy_n(own + message.moved, bytes, box.bytes);
      } else if (message.label == box.label) {
        std::copy_n(box.bytes, bytes, own + message.moved);
      } else {
        fault("mismatched collectives: rank %d is in %s, and rank %d in %s", comm.rank,
              message.label.c_str(), message.peer, box.label);
      }
      box.full = sending;
      message.done = (message.moved += bytes) == message.range.bytes();
      moved = true;
    } else if (left) {
      comm.error = ncclRemoteError;
      last_error = "rank " + std::to_string(message.peer) + " left before " + message.label;
    }
    if (!message.done) blocked[message.peer] = true, finished = false;
  }
  return finished;
}

// As in NCCL's rings, every partial sum is rounded to the type.
template <typename Real>
void add(const Message &message, bool is_first) {
  Real *sum = reinterpret_cast<Real *>(message.range.begin);
  for (size_t i = 0; i < message.copy.size() / sizeof(Real); i++) {
    Real value;
    memcpy(static_cast<void *>(&value), &message.copy[i * sizeof value], sizeof value);
    sum[i] = is_first ? value : Real(static_cast<float>(sum[i]) + static_cast<float>(value));
  }
}

// The staged messages of one sum are neighbours, in the order in which they are added.
void store_sums(const Operation &operation) {
  int part = 0;
  for (const Message &message : operation.receives) {
    if (!message.staged) continue;
    (message.is_bfloat16 ? add<__nv_bfloat16> : add<float>)(message, part == 0);
    part = (part + 1) % operation.comm->size;
  }
}

// After an error an operation hangs, as NCCL's kernels do, until the communicator is aborted.
bool step(Operation &operation) {
  ncclComm &comm = *operation.comm;
  if (!operation.begun) {
    operation.begun = true;
    comm.board->busy++;
    for (Message &message : operation.receives) {
      if (message.staged) message.copy.resize(message.range.bytes());
    }
    if (comm.ended == setting("NCCL_FAILS_AFTER", -1)) {
      comm.error = ncclRemoteError;
      last_error = "an injected failure";
    }
  }
  if (comm.ended == setting("NCCL_HANGS_AFTER", -1)) return false;
  for (bool moved = true; moved && !comm.error;) {
    moved = false;
    const bool sent = move(comm, operation.sends, true, moved);
    if (!move(comm, operation.receives, false, moved) || !sent) continue;
    store_sums(operation);
    comm.board->busy--;
    comm.ended++;
    comm.pending.pop_front();
    return true;
  }
  return false;
}

size_t element_bytes(ncclDataType_t type) {
  switch (type) {
    case ncclInt8:
    case ncclUint8:
      return 1;
    case ncclFloat16:
    case ncclBfloat16:
      return 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
      return 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
      return 8;
    default:
      fault("NCCL's type %d is not emulated", type);
  }
}

// Adds one call's messages to the group.
struct Call {
  std::string label;
  size_t bytes; // of one piece

  Call(const std::string &name, size_t count, ncclDataType_t type, ncclComm_t comm,
       cudaStream_t stream)
      : label(name + " of " + std::to_string(count) + " elements of type " + std::to_string(type)),
        bytes(count * element_bytes(type)) {
    if (group.comm && (group.comm != comm || group.stream != stream)) {
      fault("a group of several communicators or streams is not emulated");
    }
    if (const Lock held = lock(); !group.comm) use(comm).in_call = true;
    group.comm = comm;
    group.stream = stream;
    ncclGroupStart();
  }

  Range piece(const void *buffer, int index, bool written = false) const {
    return {static_cast<const char *>(buffer) + index * bytes, bytes, written};
  }
  Range pieces(const void *buffer) const {
    return {buffer, group.comm->size * bytes};
  }
  void send(int peer, Range range) const {
    group.sends.push_back({peer, label, range});
  }
  void receive(int peer, Range range) const {
    group.receives.push_back({peer, label, range});
  }

  // Like a ring, which does not add in the order of the ranks.
  void sum(void *buffer, int last, ncclDataType_t type, ncclRedOp_t op) const {
    if ((type != ncclFloat32 && type != ncclBfloat16) || op != ncclSum)
      fault("only NCCL's float32 and bfloat16 sums are emulated");
    const int size = group.comm->size;
    for (int i = 1; i <= size; i++) {
      group.receives.push_back(
          {(last + i) % size, label, piece(buffer, 0, true), true, type == ncclBfloat16});
    }
  }

  // Buffers overlap only in the one way that NCCL calls in place.
  void check_overlap(const Range &part, const Range &whole, int index) const {
    if (part.overlaps(whole) && part.begin != whole.begin + index * bytes) {
      fault("the buffers of %s overlap, but it is not in place", label.c_str());
    }
  }
};

ncclResult_t close_communicator(ncclComm_t comm, bool finish) {
  if (!comm) return ncclSuccess;
  Lock held = lock();
  if (use(comm).in_call) fault("a communicator is closed while a thread is inside a call on it");
  if (finish && comm->call) return ncclInvalidArgument;
  if (finish && !comm->pending.empty()) {
    if (comm->error) fault("ncclCommDestroy would hang after an error: it needs ncclCommAbort");
    wait_for(held, comm->pending.back());
  }
  *comm->aborted = comm->closing = true;
  comm->board->left[comm->rank] = true;
  communicators.erase(comm);
  held.unlock();
  comm->pump.join();
  if (comm->board->joined < comm->size) shm_unlink(comm->name.c_str());
  while (!finish && setting("NCCL_ABORT_HANGS", 0)) pause_briefly();
  munmap(comm->board, sizeof(Board));
  delete comm;
  return ncclSuccess;
}

} // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "/zlua-emulator-%d-%ld", getpid(),
           long(std::chrono::steady_clock::now().time_since_epoch().count()));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *result, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  const ncclConfig_t usual = NCCL_CONFIG_INITIALIZER;
  if (config && config->magic != usual.magic) return ncclInvalidArgument;
  if (rank < 0 || rank >= size || id.internal[0] != '/') return ncclInvalidArgument;
  if (size > MAX_RANKS) fault("at most %d ranks are emulated", MAX_RANKS);
  const int file = shm_open(id.internal, O_CREAT | O_RDWR, 0600);
  if (file < 0) return ncclSystemError;
  void *mapping = ftruncate(file, sizeof(Board))
                      ? MAP_FAILED
                      : mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (mapping == MAP_FAILED) return ncclSystemError;
  Board *board = static_cast<Board *>(mapping);
  if (board->sizes[rank].exchange(size)) fault("two processes join as rank %d", rank);
  if (++board->joined == size) shm_unlink(id.internal);
  Lock held = lock();
  ncclComm_t comm = *result = new ncclComm;
  communicators.insert(comm);
  comm->board = board;
  comm->name = id.internal;
  comm->size = size;
  comm->rank = rank;
  comm->blocking = !config || config->blocking != 0;
  comm->pump = std::thread(pump, comm);
  return start_call(held, *comm, [=] {
    if (board->joined < size || setting("NCCL_JOIN_HANGS", 0)) return false;
    for (int peer = 0; peer < size; peer++) {
      if (board->sizes[peer] != size) fault("the ranks disagree on the size of a communicator");
    }
    return true;
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t *result, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(result, size, id, rank, nullptr);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return close_communicator(comm, true);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return close_communicator(comm, false);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
  const Lock held = lock();
  if (use(comm).call && ++comm->polls > POLLS_IN_PROGRESS && comm->call()) comm->call = nullptr;
  *error = comm->call && !comm->error ? ncclInProgress : comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count) {
  const Lock held = lock();
  if (use(comm).call) return ncclInvalidArgument;
  if (last_called == comm) last_called = nullptr;
  *count = comm->size;
  return comm->error;
}

const char *ncclGetLastError(ncclComm_t) {
  return last_error.c_str();
}

const char *ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess:
      return "no error";
    case ncclSystemError:
      return "unhandled system error";
    case ncclInvalidArgument:
      return "invalid argument";
    case ncclInvalidUsage:
      return "invalid usage";
    case ncclRemoteError:
      return "remote process exited or there was a network error";
    case ncclInProgress:
      return "NCCL operation in progress";
    default:
      return "unknown result code";
  }
}

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth > 0 || !group.comm) return ncclSuccess;
  const auto operation = std::make_shared<Operation>(std::move(group));
  group = {};
  Lock held = lock();
  ncclComm_t comm = operation->comm;
  comm->in_call = false;
  if (comm->call) {
    last_error = "a communicator is used while a call is in progress";
    return ncclInvalidArgument;
  }
  Ranges touched;
  for (const auto *messages : {&operation->sends, &operation->receives}) {
    for (const Message &message : *messages) {
      if (message.peer < 0 || message.peer >= comm->size) return ncclInvalidArgument;
      if (message.range.bytes() == 0) continue;
      check_access(message.label.c_str(), message.range, {});
      touched.push_back(message.range);
    }
  }
  return start_call(held, *comm, [=] {
    const int64_t turn = comm->ended + comm->pending.size();
    if (turn == setting("NCCL_CALL_HANGS_AFTER", -1)) return false;
    counts.collectives++;
    load("NCCL", "communicator " + std::to_string(uintptr_t(comm)));
    comm->pending.push_back(
        submit(operation->stream, "a collective", touched, [=, aborted = comm->aborted] {
          return *aborted || (comm->ended == turn && step(*operation));
        }));
    return true;
  });
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const Call call("a transfer", count, type, comm, stream);
  call.send(peer, call.piece(from, 0));
  return ncclGroupEnd();
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const Call call("a transfer", count, type, comm, stream);
  call.receive(peer, call.piece(to, 0, true));
  return ncclGroupEnd();
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const Call call("an all-gather", count, type, comm, stream);
  call.check_overlap(call.piece(from, 0), call.pieces(to), comm->rank);
  for (int peer = 0; peer < comm->size; peer++) {
    call.send(peer, call.piece(from, 0));
    call.receive(peer, call.piece(to, peer, true));
  }
  return ncclGroupEnd();
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  if (root < 0 || root >= comm->size) return ncclInvalidArgument;
  const Call call("a broadcast from rank " + std::to_string(root), count, type, comm, stream);
  for (int peer = 0; peer < comm->size; peer++) {
    call.send(peer, comm->rank == root ? call.piece(from, 0) : Range());
    call.receive(peer, peer == root ? call.piece(to, 0, true) : Range());
  }
  return ncclGroupEnd();
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const Call call("a reduce-scatter", count, type, comm, stream);
  call.check_overlap(call.piece(to, 0), call.pieces(from), comm->rank);
  for (int peer = 0; peer < comm->size; peer++) call.send(peer, call.piece(from, peer));
  call.sum(to, comm->rank, type, op);
  return ncclGroupEnd();
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const Call call("an all-reduce", count, type, comm, stream);
  call.check_overlap(call.piece(to, 0), call.piece(from, 0), 0);
  for (int peer = 0; peer < comm->size; peer++) call.send(peer, call.piece(from, 0));
  call.sum(to, 0, type, op);
  return ncclGroupEnd();
}
