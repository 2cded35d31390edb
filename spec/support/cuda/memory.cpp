// Device memory, pinned memory, and copies between them.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "emulator.h"

namespace emulator {
namespace {

enum Place { PAGEABLE, PINNED, DEVICE };

struct Allocation {
  Range range, mapping;
  Place place;
  bool arena;
};

// By first byte. Never destroyed, since threads may outlive main.
auto &allocations = *new std::map<uintptr_t, Allocation>;

struct Block {
  Range range;
  bool fresh;
};
auto &blocks = *new std::map<uintptr_t, std::shared_ptr<Block>>;

// The allocation whose mapping holds `address`.
Allocation *find(uintptr_t address) {
  const auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  Allocation &found = std::prev(after)->second;
  return address < found.mapping.end ? &found : nullptr;
}

struct sigaction earlier_action;

void explain_segfault(int, siginfo_t *info, void *) {
  const Allocation *allocation = find(uintptr_t(info->si_addr));
  if (allocation && allocation->place == DEVICE) fault("the host touched device memory");
  sigaction(SIGSEGV, &earlier_action, nullptr); // the access is tried again
}

void watch_segfaults() {
  struct sigaction action = {};
  action.sa_sigaction = explain_segfault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &action, &earlier_action);
}

int64_t capacity() {
  return setting("MEMORY", int64_t(1) << 30);
}

int64_t free_on_device() {
  return std::max<int64_t>(0, capacity() - used_by_process() - used_by_others());
}

// Forgets the allocation that starts at `address`, and returns it.
Allocation forget(void *address, Place place) {
  const Allocation *found = find(uintptr_t(address));
  if (!found || found->place != place || found->range.begin != uintptr_t(address)) {
    fault("%p is freed, but is not an allocation of that kind", address);
  }
  const Allocation old = *found;
  blocks.erase(blocks.lower_bound(old.mapping.begin), blocks.lower_bound(old.mapping.end));
  allocations.erase(old.mapping.begin);
  return old;
}

Place place_of(const Range &range) {
  const Allocation *allocation = find(range.begin);
  if (!allocation) return PAGEABLE;
  if (!allocation->range.holds(range)) fault("a copy of %zu bytes is out of bounds", range.bytes());
  return allocation->place;
}

} // namespace

void poison(void *address, size_t bytes) {
  static const auto pattern = [] {
    auto *words = new uint16_t[2048];
    std::fill_n(words, 2048, 0x7fff);
    return words;
  }();
  for (size_t done = 0; done < bytes; done += 4096) {
    memcpy(static_cast<char *>(address) + done, pattern, std::min<size_t>(4096, bytes - done));
  }
}

void expose_device_memory(bool exposed) {
  static bool is_exposed;
  if (exposed == is_exposed) return;
  is_exposed = exposed;
  for (const auto &[begin, allocation] : allocations) {
    if (allocation.place != DEVICE) continue;
    mprotect(allocation.mapping.address(), allocation.mapping.bytes(),
             exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
  }
}

void add_block(const Range &block) {
  Allocation *allocation = find(block.begin);
  if (!allocation || !allocation->range.holds(block)) fault("a block is outside its allocation");
  allocation->arena = true;
  const auto after = blocks.lower_bound(block.end);
  if (after != blocks.begin() && std::prev(after)->second->range.overlaps(block)) {
    fault("a block is given out twice");
  }
  // The work of a block's last owner may still be queued, so its first task poisons it.
  blocks[block.begin] = std::make_shared<Block>(Block{block, allocation->place == DEVICE});
  if (allocation->place == PINNED && !in_use(block)) poison(block.address(), block.bytes());
}

void remove_block(const Range &block) {
  const auto found = blocks.find(block.begin);
  if (found == blocks.end() || found->second->range.end != block.end) {
    fault("a block of %zu bytes is freed that was not allocated", block.bytes());
  }
  blocks.erase(found);
}

std::function<void()> claim_blocks(const char *who, const Ranges &touched) {
  std::vector<std::shared_ptr<Block>> fresh;
  for (const Range &range : touched) {
    const Allocation *allocation = find(range.begin);
    if (!allocation || !allocation->arena) continue;
    const auto after = blocks.upper_bound(range.begin);
    if (after == blocks.begin() || !std::prev(after)->second->range.holds(range)) {
      fault("%.300s is given %zu bytes that are out of bounds, or freed", who, range.bytes());
    }
    if (std::prev(after)->second->fresh) fresh.push_back(std::prev(after)->second);
  }
  return [fresh] {
    for (const auto &block : fresh) {
      if (std::exchange(block->fresh, false)) poison(block->range.address(), block->range.bytes());
    }
  };
}

Range check_access(const char *who, const Range &access, const Ranges &views) {
  const char *verb = access.written ? "writes" : "reads";
  const Allocation *allocation = find(access.begin);
  if (!allocation || allocation->place != DEVICE) {
    fault("%s %s %#lx, which is not device memory", who, verb, access.begin);
  }
  if (!allocation->range.holds(access)) {
    fault("%s %s out of bounds: %zu bytes at %ld of an allocation of %zu", who, verb,
          access.bytes(), long(access.begin - allocation->range.begin), allocation->range.bytes());
  }
  if (!allocation->arena || views.empty()) return allocation->range;
  for (const Range &view : views) {
    if (view.allows(access)) return view;
  }
  std::string places;
  for (const Range &view : views) {
    places += ", at " + std::to_string(long(access.begin - view.begin)) + " of " +
              (view.written ? "an output of " : "an input of ") + std::to_string(view.bytes());
  }
  fault("%s %s out of bounds: %zu bytes%s", who, verb, access.bytes(), places.c_str());
}

} // namespace emulator

using namespace emulator;

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) {
  const Lock held = lock();
  *total = capacity();
  *free_bytes = free_on_device();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
  static std::once_flag once;
  std::call_once(once, watch_segfaults);
  const Lock held = lock();
  require_current("an allocation");
  *address = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (bytes > size_t(free_on_device())) return fail(cudaErrorMemoryAllocation);
  // It has the 256 bytes of alignment that are promised, and no more.
  const size_t offset = 256, mapped = offset + bytes + 1;
  void *mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  madvise(mapping, mapped, MADV_HUGEPAGE); // which makes mprotect cheap
  *address = static_cast<char *>(mapping) + offset;
  poison(*address, bytes);
  mprotect(mapping, mapped, PROT_NONE);
  allocations[uintptr_t(mapping)] = {{*address, bytes, true}, {mapping, mapped}, DEVICE, false};
  counts.device_peak = std::max(counts.device_peak, counts.device += bytes);
  counts.process_peak = std::max(counts.process_peak, used_by_process());
  return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
  if (!address) return cudaSuccess;
  Lock held = lock();
  wait_for_device(held);
  const Allocation old = forget(address, DEVICE);
  counts.device -= old.range.bytes();
  munmap(old.mapping.address(), old.mapping.bytes());
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void *address, size_t bytes, unsigned flags) {
  if (flags & ~cudaHostRegisterPortable) fault("pinning with flags %#x is not emulated", flags);
  if (!address || bytes == 0) return fail(cudaErrorInvalidValue);
  const Lock held = lock();
  require_current("pinning");
  const Range range(address, bytes, true);
  const auto after = allocations.lower_bound(range.end);
  if (after != allocations.begin() && std::prev(after)->second.mapping.overlaps(range)) {
    return fail(cudaErrorHostMemoryAlreadyRegistered);
  }
  if (bytes > size_t(setting("PINNABLE", INT64_MAX) - counts.pinned)) {
    return fail(cudaErrorMemoryAllocation);
  }
  for (size_t done = 0; done < bytes; done += 4096) { // pinned pages are resident
    volatile char *byte = range.address() + done;
    *byte = *byte;
  }
  allocations[range.begin] = {range, range, PINNED, false};
  counts.pinned_peak = std::max(counts.pinned_peak, counts.pinned += bytes);
  return cudaSuccess;
}

// Unlike cudaFree, this is not documented to wait for the device.
cudaError_t cudaHostUnregister(void *address) {
  const Lock held = lock();
  const Allocation old = forget(address, PINNED);
  if (in_use(old.range)) fault("memory is unpinned while a copy may be using it");
  counts.pinned -= old.range.bytes();
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  Lock held = lock();
  const Range target(to, bytes, true), source(from, bytes);
  const Place target_place = place_of(target), source_place = place_of(source);
  const cudaMemcpyKind kinds[2][2] = {{cudaMemcpyHostToHost, cudaMemcpyHostToDevice},
                                      {cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice}};
  const cudaMemcpyKind actual = kinds[source_place == DEVICE][target_place == DEVICE];
  if (kind != cudaMemcpyDefault && kind != actual) fault("a copy's direction is not its pointers'");
  if (target.overlaps(source)) fault("a copy's source and target overlap");
  if (actual == cudaMemcpyHostToDevice) counts.uploaded += bytes;
  if (actual == cudaMemcpyDeviceToHost) counts.downloaded += bytes;

  // Pageable memory is staged before the call returns, and the copy itself may still be late.
  if (source_place == PAGEABLE && target_place == DEVICE) {
    submit(stream, "a copy", {target},
           [=, staged = std::string(static_cast<const char *>(from), bytes)] {
             memcpy(to, staged.data(), bytes);
             return true;
           });
    return cudaSuccess;
  }
  const Clock done = submit(stream, "a copy", {target, source}, [=] {
    memcpy(to, from, bytes);
    return true;
  });
  if (target_place == PAGEABLE || actual == cudaMemcpyHostToHost) wait_for(held, done);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *address, int value, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const Lock held = lock();
  const Range target(address, bytes, true);
  check_access("a memset", target, current_views);
  submit(stream, "a memset", {target}, [=] {
    memset(address, value, bytes);
    return true;
  });
  return cudaSuccess;
}
