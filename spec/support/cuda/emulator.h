// What the parts of the CUDA emulator share. It has one device's worth of state, under one lock.
//
// A call that NVIDIA documents as failing returns that failure. What it leaves undefined is a
// fault: a line on standard error, and an abort.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

namespace emulator {

// device.cpp

using Lock = std::unique_lock<std::mutex>;
Lock lock();

[[noreturn]] void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));
// Leaves `error` for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);
// The environment variable ZLUA_EMULATOR_<name>.
int64_t setting(const char *name, int64_t otherwise);
uint64_t random_below(uint64_t bound);

struct Counts {
  int64_t waits, kernels, products, collectives, uploaded, downloaded;
  int64_t events, plans, descriptors;
  int64_t device, device_peak, pinned, pinned_peak, driver, process_peak;
};
extern Counts counts;

// Faults unless the device in use is this thread's current one.
void require_current(const char *who);

// driver.cpp

// Takes the bytes of the device that the switch of that name gives, and of RAM those that
// `switch_name`_RAM gives, unless that has been done for `what`.
void load(const char *switch_name, const std::string &what);
// The bytes of the device that this process holds, and those that others do.
int64_t used_by_process();
int64_t used_by_others();

// memory.cpp

struct Range {
  uintptr_t begin = 0, end = 0;
  bool written = false;

  Range() = default;
  Range(const void *address, size_t bytes, bool is_written = false)
      : begin(uintptr_t(address)), end(begin + bytes), written(is_written) {}
  char *address() const {
    return reinterpret_cast<char *>(begin);
  }
  size_t bytes() const {
    return end - begin;
  }
  bool holds(const Range &other) const {
    return begin <= other.begin && other.end <= end;
  }
  bool allows(const Range &other) const {
    return holds(other) && (written || !other.written);
  }
  bool overlaps(const Range &other) const {
    return begin < other.end && other.begin < end;
  }
};
using Ranges = std::vector<Range>;

// NaN in every floating type, and a wild index.
void poison(void *address, size_t bytes);
// Device memory is mapped only while the device works.
void expose_device_memory(bool exposed);
// Blocks are what the back end's allocators cut from an allocation. Work must stay within them.
void add_block(const Range &block);
void remove_block(const Range &block);
// Checks that what a task touches is in blocks. Returns what must run just before the task.
std::function<void()> claim_blocks(const char *who, const Ranges &touched);
// Faults unless `who` may make this access. Returns all that it may reach around it.
Range check_access(const char *who, const Range &access, const Ranges &views);

// streams.cpp

// For each stream, a number of its tasks.
using Clock = std::vector<uint64_t>;

// The name and operands of the back end's launch that this thread is in, if any.
extern thread_local const char *current_launch;
extern thread_local Ranges current_views;

// `step` is called until it returns true. `touched` is checked for races with other streams.
// Returns the time at which the task is done.
Clock submit(cudaStream_t stream, const char *name, const Ranges &touched,
             std::function<bool()> step);
// Whether work that touches `range` may not have ended, as far as the host knows.
bool in_use(const Range &range);
// Runs tasks until `time` has come, and returns true, or until none can go on.
bool advance(const Clock &time);
void wait_for(Lock &held, const Clock &time);
void wait_for_device(Lock &held);
// Runs `wait`, which polls events, and returns whether any was not ready.
bool watch_polling(const std::function<void()> &wait);

} // namespace emulator
