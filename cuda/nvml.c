#include "nvml.h"

#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

#include "base/allocate.h"
#include "base/sizes.h"

enum { NVML_SUCCESS = 0, MOST_PROCESSES = 256, PROBES = 6, PROBE_SIZES = 31 };
static const int64_t driver_page = 2 * ZL_MIB;

// NVML's first version of this, whose layout no driver has changed.
typedef struct process {
  unsigned pid;
  int64_t bytes; // -1 if the driver does not know
} process;

typedef struct processes {
  unsigned count;
  process items[MOST_PROCESSES];
} processes;

struct zl_nvml {
  int (*shut_down)(void);
  int (*list)(void *card, unsigned *count, process *items);
  void *card;
  unsigned pid; // as NVML knows this process
};

static bool find_function(void *library, const char *name, void *function) {
  void *address = dlsym(library, name);
  memcpy(function, (const void *)&address, sizeof address);
  return address != NULL;
}

// The library stays loaded, as CUDA's do. It numbers the cards in its own way, hidden ones too.
static bool start(zl_nvml *nvml, int device) {
  int (*initialize)(void) = NULL;
  int (*shut_down)(void) = NULL;
  int (*find_card)(const char *bus_id, void **card) = NULL;
  void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL);
  if (!library || !find_function(library, "nvmlInit_v2", (void *)&initialize) ||
      !find_function(library, "nvmlShutdown", (void *)&shut_down) ||
      !find_function(library, "nvmlDeviceGetHandleByPciBusId_v2", (void *)&find_card) ||
      !find_function(library, "nvmlDeviceGetComputeRunningProcesses", (void *)&nvml->list) ||
      initialize() != NVML_SUCCESS)
    return false;
  nvml->shut_down = shut_down;
  char bus_id[32];
  return cudaDeviceGetPCIBusId(bus_id, sizeof bus_id, device) == cudaSuccess &&
         find_card(bus_id, &nvml->card) == NVML_SUCCESS;
}

static void list(const zl_nvml *nvml, processes *all) {
  all->count = MOST_PROCESSES;
  if (nvml->list(nvml->card, &all->count, all->items) != NVML_SUCCESS) all->count = 0;
}

static int64_t bytes_of(const processes *all, unsigned pid) {
  for (unsigned i = 0; i < all->count; i++) {
    if (all->items[i].pid == pid) return all->items[i].bytes;
  }
  return -1;
}

// Whether exactly one process rises and falls with an allocation of `bytes`.
static bool probe(zl_nvml *nvml, int64_t bytes) {
  processes before, during, after;
  void *block = NULL;
  list(nvml, &before);
  if (cudaMalloc(&block, bytes) != cudaSuccess) return false;
  list(nvml, &during);
  cudaFree(block);
  list(nvml, &after);
  int matches = 0;
  for (unsigned i = 0; i < during.count; i++) {
    const process *candidate = &during.items[i];
    const int64_t rest = candidate->bytes - bytes;
    if (rest < 0 || bytes_of(&before, candidate->pid) != rest ||
        bytes_of(&after, candidate->pid) != rest)
      continue;
    nvml->pid = candidate->pid;
    matches++;
  }
  return matches == 1;
}

// In a container NVML may give the pids of the host, so a process knows itself by what it does.
// Ranks that start together try different sizes.
static bool identify(zl_nvml *nvml) {
  for (int64_t attempt = 1; attempt <= PROBES; attempt++) {
    if (probe(nvml, (1 + (getpid() + attempt) % PROBE_SIZES) * driver_page)) return true;
  }
  return false;
}

zl_nvml *zl_nvml_open(const zl_cuda_device *device) {
  zl_nvml *nvml = zl_allocate(1, sizeof *nvml);
  if (nvml && start(nvml, device->index) && identify(nvml)) return nvml;
  cudaGetLastError();
  zl_nvml_close(nvml);
  return NULL;
}

void zl_nvml_close(zl_nvml *nvml) {
  if (nvml && nvml->shut_down) nvml->shut_down();
  free(nvml);
}

int64_t zl_nvml_used(const zl_nvml *nvml) {
  processes all;
  list(nvml, &all);
  return bytes_of(&all, nvml->pid);
}
