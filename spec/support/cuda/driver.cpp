// The memory that the driver takes for itself, and NVML, which reports it.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "emulator.h"

namespace emulator {

void load(const char *switch_name, const std::string &what) {
  static auto &loaded = *new std::set<std::string>;
  if (!loaded.insert(what).second) return;
  counts.driver += setting(switch_name, 0);
  counts.process_peak = std::max(counts.process_peak, used_by_process());
  const int64_t ram = setting((std::string(switch_name) + "_RAM").c_str(), 0);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
  if (ram > 0 && mmap(nullptr, ram, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) {
    fault("there is no RAM for %s", what.c_str());
  }
}

int64_t used_by_process() {
  return counts.device + counts.driver;
}

int64_t used_by_others() {
  return setting("OTHERS", 0);
}

namespace {

enum { SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, INSUFFICIENT_SIZE = 7 };

struct Process {
  unsigned pid;
  unsigned long long bytes;
};

int users; // which also stands for the library and for the card

int initialize() {
  users++;
  return SUCCESS;
}

int shut_down() {
  if (users == 0) return UNINITIALIZED;
  users--;
  return SUCCESS;
}

int find_card(const char *bus_id, void **card) {
  if (users == 0) return UNINITIALIZED;
  int device;
  char own[32];
  cudaGetDevice(&device);
  cudaDeviceGetPCIBusId(own, sizeof own, device);
  if (strcmp(bus_id, own) != 0) fault("NVML is asked for another card than the one in use");
  *card = &users;
  return SUCCESS;
}

// As from inside a container: the pids are the host's, and another process happens to have ours.
int list_processes(void *card, unsigned *count, Process *processes) {
  if (users == 0) return UNINITIALIZED;
  if (card != &users) return INVALID_ARGUMENT;
  if (std::exchange(*count, 2) < 2) return INSUFFICIENT_SIZE;
  const Lock held = lock();
  processes[0] = {unsigned(getpid()), uint64_t(used_by_others())};
  processes[1] = {unsigned(getpid()) + 1000, uint64_t(used_by_process())};
  return SUCCESS;
}

} // namespace
} // namespace emulator

using namespace emulator;

// The back end is compiled to call these two in place of dlopen and dlsym.

extern "C" void *zl_emulated_dlopen(const char *name, int) {
  return strcmp(name, "libnvidia-ml.so.1") == 0 && setting("NVML", 1) ? &users : nullptr;
}

extern "C" void *zl_emulated_dlsym(void *, const char *name) {
  const std::pair<const char *, void *> functions[] = {
      {"nvmlInit_v2", reinterpret_cast<void *>(initialize)},
      {"nvmlShutdown", reinterpret_cast<void *>(shut_down)},
      {"nvmlDeviceGetHandleByPciBusId_v2", reinterpret_cast<void *>(find_card)},
      {"nvmlDeviceGetComputeRunningProcesses", reinterpret_cast<void *>(list_processes)}};
  for (const auto &[known, function] : functions) {
    if (strcmp(known, name) == 0) return function;
  }
  fault("NVML's %s is not emulated", name);
}
