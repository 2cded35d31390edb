// Devices, errors, and the emulator's switches and counts.
#include <execinfo.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

#include "emulator.h"

namespace emulator {

Counts counts;
static thread_local cudaError_t last_error;

Lock lock() {
  static std::mutex mutex;
  return Lock(mutex);
}

void fault(const char *format, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  fprintf(stderr, "CUDA emulator: %s (seed %ld)\n", text, setting("SEED", 1));
  void *callers[12]; // addr2line -Cfie turns these into lines
  backtrace_symbols_fd(callers, backtrace(callers, std::size(callers)), STDERR_FILENO);
  abort();
}

cudaError_t fail(cudaError_t error) {
  return last_error = error;
}

int64_t setting(const char *name, int64_t otherwise) {
  const char *text = getenv((std::string("ZLUA_EMULATOR_") + name).c_str());
  if (!text) return otherwise;
  char *end;
  const int64_t value = strtoll(text, &end, 10);
  if (*text && !*end) return value;
  fprintf(stderr, "CUDA emulator: ZLUA_EMULATOR_%s must be a whole number\n", name);
  abort();
}

uint64_t random_below(uint64_t bound) { // SplitMix64
  static uint64_t state = setting("SEED", 1);
  uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return (bits ^ bits >> 31) % bound;
}

static int device_count() {
  return setting("DEVICES", 8);
}

static cudaError_t check_device(int device) {
  if (device_count() == 0) return fail(cudaErrorNoDevice);
  return device >= 0 && device < device_count() ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

static int chosen_device = -1;
static thread_local int current_device;

void require_current(const char *who) {
  if (chosen_device > 0 && current_device != chosen_device) {
    fault("%.300s is started from a thread whose device is another", who);
  }
}

} // namespace emulator

using namespace emulator;

// For specs: see emulator.lua. An unknown name gives -1.
extern "C" __attribute__((visibility("default"))) int64_t zl_emulator_count(const char *name) {
  const Lock held = lock();
  const std::pair<const char *, int64_t> all[] = {{"waits", counts.waits},
                                                  {"kernels", counts.kernels},
                                                  {"products", counts.products},
                                                  {"collectives", counts.collectives},
                                                  {"uploaded", counts.uploaded},
                                                  {"downloaded", counts.downloaded},
                                                  {"device", counts.device},
                                                  {"device_peak", counts.device_peak},
                                                  {"pinned", counts.pinned},
                                                  {"pinned_peak", counts.pinned_peak},
                                                  {"events", counts.events},
                                                  {"plans", counts.plans},
                                                  {"descriptors", counts.descriptors},
                                                  {"process_peak", counts.process_peak},
                                                  {"chosen", chosen_device}};
  for (const auto &[known, value] : all) {
    if (strcmp(known, name) == 0) return value;
  }
  return -1;
}

cudaError_t cudaGetDeviceCount(int *count) {
  *count = device_count();
  return check_device(0);
}

cudaError_t cudaSetDevice(int device) {
  if (const cudaError_t error = check_device(device)) return error;
  const Lock held = lock();
  if (chosen_device >= 0 && chosen_device != device) fault("only one device a process is emulated");
  current_device = chosen_device = device;
  load("CONTEXT", "the context");
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
  *device = current_device;
  return check_device(0);
}

cudaError_t cudaDeviceGetPCIBusId(char *bus_id, int length, int device) {
  if (const cudaError_t error = check_device(device)) return error;
  snprintf(bus_id, length, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  if (const cudaError_t error = check_device(device)) return error;
  *properties = {};
  strcpy(properties->name, "emulated GPU");
  size_t free_bytes;
  cudaMemGetInfo(&free_bytes, &properties->totalGlobalMem);
  properties->major = 8;
  properties->multiProcessorCount = 2;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 48 << 10;
  properties->unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorNotReady:
      return "device not ready";
    default:
      return "unrecognized error code";
  }
}
