// Streams and events. Nothing runs until the host waits, and then in a seeded order.
//
// Vector clocks say what is ordered before what. They decide which tasks may run, and they show
// two unordered tasks that share bytes, whichever of them happens to run first.
#include <xmmintrin.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <set>
#include <thread>

#include "emulator.h"

using namespace emulator;

struct CUstream_st {
  struct Task {
    Clock after;
    std::function<void()> prepare;
    std::function<bool()> step;
  };
  struct Access {
    uint64_t task;
    const char *name;
    Range range;
  };

  size_t index;
  bool blocking, destroyed = false;
  Clock clock; // what precedes the next task
  std::deque<Task> tasks;
  std::deque<Access> accesses; // of the tasks whose end the host has not seen
};

struct CUevent_st {
  Clock time;
};

namespace emulator {

thread_local const char *current_launch;
thread_local Ranges current_views;

namespace {

constexpr size_t QUEUE_DEPTH = 1024;
// How many polls in a row, with nothing submitted, make the device work.
constexpr int IDLE_POLLS = 100, WAITING_POLLS = 2;

struct State {
  std::deque<CUstream_st> streams; // the first is the default stream
  std::set<cudaEvent_t> events;
  Clock done; // what has run
  Clock seen; // what the host has been told has run

  State() {
    add_stream(true);
  }

  cudaStream_t add_stream(bool blocking) {
    CUstream_st &stream = streams.emplace_back();
    stream.index = streams.size() - 1;
    stream.blocking = blocking;
    stream.clock.resize(streams.size());
    done.push_back(0);
    return &stream;
  }
};
State &state = *new State;

thread_local int polls, patience = IDLE_POLLS;
thread_local bool was_not_ready;

uint64_t at(const Clock &clock, size_t index) {
  return index < clock.size() ? clock[index] : 0;
}

bool includes(const Clock &clock, const Clock &other) {
  for (size_t i = 0; i < other.size(); i++) {
    if (other[i] > at(clock, i)) return false;
  }
  return true;
}

void merge(Clock &clock, const Clock &other) {
  if (clock.size() < other.size()) clock.resize(other.size());
  for (size_t i = 0; i < other.size(); i++) clock[i] = std::max(clock[i], other[i]);
}

// Also brings its clock up to date with the host and with the default stream.
CUstream_st &use(cudaStream_t handle) {
  CUstream_st &stream = handle ? *handle : state.streams[0];
  if (stream.destroyed) fault("a stream is used after it was destroyed");
  merge(stream.clock, state.seen);
  if (stream.blocking) merge(stream.clock, state.streams[0].clock);
  for (const CUstream_st &other : state.streams) {
    if (!handle && other.blocking) merge(stream.clock, other.clock);
  }
  return stream;
}

CUevent_st &use(cudaEvent_t event) {
  if (!state.events.count(event)) fault("an event is used that does not exist");
  return *event;
}

void check_races(const CUstream_st &stream, const char *name, const Ranges &touched) {
  for (CUstream_st &other : state.streams) {
    auto &accesses = other.accesses;
    const uint64_t seen = at(state.seen, other.index), ordered = at(stream.clock, other.index);
    while (!accesses.empty() && accesses.front().task <= seen) accesses.pop_front();
    for (auto old = accesses.rbegin(); old != accesses.rend() && old->task > ordered; ++old) {
      for (const Range &range : touched) {
        if (!range.overlaps(old->range) || !(range.written || old->range.written)) continue;
        fault(
            "race between streams: %.300s on stream %zu %s what %.300s on stream %zu %s, with no "
            "event",
            name, stream.index, range.written ? "writes" : "reads", old->name, other.index,
            old->range.written ? "writes" : "reads");
      }
    }
  }
}

bool step(CUstream_st *stream) {
  if (stream->tasks.empty() || !includes(state.done, stream->tasks.front().after)) return false;
  expose_device_memory(true);
  stream->tasks.front().prepare();
  if (!stream->tasks.front().step()) return false;
  stream->tasks.pop_front();
  state.done[stream->index]++;
  return true;
}

} // namespace

Clock submit(cudaStream_t handle, const char *name, const Ranges &touched,
             std::function<bool()> work) {
  require_current(name);
  CUstream_st &stream = use(handle);
  check_races(stream, name, touched);
  stream.tasks.push_back({stream.clock, claim_blocks(name, touched), std::move(work)});
  const uint64_t task = ++stream.clock[stream.index];
  for (const Range &range : touched) stream.accesses.push_back({task, name, range});
  polls = 0;
  if (stream.tasks.size() > QUEUE_DEPTH) advance(Clock(stream.tasks[QUEUE_DEPTH / 2].after));
  return stream.clock;
}

bool in_use(const Range &range) {
  for (const CUstream_st &stream : state.streams) {
    for (const auto &access : stream.accesses) {
      if (access.task > at(state.seen, stream.index) && access.range.overlaps(range)) return true;
    }
  }
  return false;
}

// A stream runs only while all those before it in a drawn order cannot, so that some streams are as
// early as they may be and others as late.
bool advance(const Clock &time) {
  std::vector<CUstream_st *> order;
  for (CUstream_st &stream : state.streams) {
    if (stream.tasks.empty()) continue;
    order.insert(order.begin() + random_below(order.size() + 1), &stream);
  }
  const unsigned host_mode = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK); // a device does not round or flush as its host is set to
  while (!includes(state.done, time) && std::any_of(order.begin(), order.end(), step)) continue;
  _mm_setcsr(host_mode);
  expose_device_memory(false);
  return includes(state.done, time);
}

void wait_for(Lock &held, const Clock &until) {
  if (includes(state.seen, until)) return;
  counts.waits++;
  const Clock time = until; // which another thread may change
  while (!advance(time)) {
    held.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    held.lock();
  }
  merge(state.seen, time);
}

void wait_for_device(Lock &held) {
  Clock time;
  for (const CUstream_st &stream : state.streams) merge(time, stream.clock);
  wait_for(held, time);
}

bool watch_polling(const std::function<void()> &wait) {
  was_not_ready = false;
  polls = 0;
  patience = WAITING_POLLS;
  wait();
  patience = IDLE_POLLS;
  return was_not_ready;
}

} // namespace emulator

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  if (flags & ~cudaStreamNonBlocking) return fail(cudaErrorInvalidValue);
  const Lock held = lock();
  *stream = state.add_stream(flags != cudaStreamNonBlocking);
  return cudaSuccess;
}

// Its work still runs.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  if (!stream) return fail(cudaErrorInvalidValue);
  const Lock held = lock();
  use(stream).destroyed = true;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock held = lock();
  wait_for(held, use(stream).clock);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  if (flags != cudaEventWaitDefault) return fail(cudaErrorInvalidValue);
  const Lock held = lock();
  merge(use(stream).clock, use(event).time);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  if (flags & ~(cudaEventBlockingSync | cudaEventDisableTiming)) return fail(cudaErrorInvalidValue);
  const Lock held = lock();
  state.events.insert(*event = new CUevent_st);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Lock held = lock();
  state.events.erase(&use(event));
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Lock held = lock();
  require_current("an event");
  counts.events++;
  use(event).time = use(stream).clock;
  return cudaSuccess;
}

// Work that has run is still reported late, so that the host learns no more than it must.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Lock held = lock();
  const Clock &time = use(event).time;
  if (includes(state.seen, time)) return cudaSuccess;
  was_not_ready = true;
  if (++polls < patience || !advance(time)) return cudaErrorNotReady;
  polls = 0;
  merge(state.seen, time);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock held = lock();
  wait_for(held, use(event).time);
  return cudaSuccess;
}
