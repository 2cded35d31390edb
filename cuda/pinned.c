// Registering huge pages is ten times as fast as cudaHostAlloc.
#include "pinned.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/sizes.h"

static const int64_t huge_page = 2 * ZL_MIB;

// The end is not rounded up to a huge page, so no more becomes resident than was asked for.
static char *map_aligned(int64_t bytes) {
  bytes = zl_round_up(bytes, sysconf(_SC_PAGESIZE));
  char *mapping =
      mmap(NULL, bytes + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return NULL;
  const int64_t before = -(intptr_t)mapping & (huge_page - 1);
  if (before > 0) munmap(mapping, before);
  munmap(mapping + before + bytes, huge_page - before);
  return mapping + before;
}

// The driver has each of these answers for pages that it cannot lock.
static bool is_refusal(cudaError_t error) {
  return error == cudaErrorMemoryAllocation || error == cudaErrorOperatingSystem ||
         error == cudaErrorInvalidValue;
}

zl_status zl_pinned_obtain(zl_cuda_device *device, int64_t bytes, void **address) {
  *address = NULL;
  ZL_TRY(zl_cuda_enter(device));
  char *start = map_aligned(bytes);
  if (!start) return ZL_OK;
  madvise(start, bytes, MADV_HUGEPAGE); // small pages will do, more slowly
  madvise(start, bytes, MADV_DONTFORK); // or else a fork would copy every pinned page
  const cudaError_t error = cudaHostRegister(start, bytes, cudaHostRegisterDefault);
  if (error == cudaSuccess) {
    *address = start;
    return ZL_OK;
  }
  munmap(start, bytes);
  if (!is_refusal(error)) return zl_cuda_check(device, error, "pin RAM");
  cudaGetLastError();
  return ZL_OK;
}

void zl_pinned_release(void *address, int64_t bytes) {
  cudaHostUnregister(address);
  munmap(address, bytes);
}
