#include "cpu/heap.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static const int64_t huge_page = 2 * ZL_MIB;

static bool from_malloc(int64_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  return bytes <= ZL_GIB; // so that overruns are caught
#else
  return bytes < ZL_HEAP_SMALL;
#endif
}

// Extents are unmapped piecemeal, so they are cut at the system's pages, which may exceed ours.
static int64_t whole_pages(int64_t bytes) {
  return zl_round_up(bytes, getpagesize());
}

static void *address_of(zl_extent extent) {
  return (void *)(intptr_t)extent.start; // NOLINT(performance-no-int-to-ptr)
}

static void put_back(zl_heap *heap, void *address, int64_t bytes) {
  if (!zl_extents_add(&heap->spare, (zl_extent){(intptr_t)address, bytes})) munmap(address, bytes);
}

// The smallest extents go first, being the least likely to be of use.
int64_t zl_heap_trim(zl_heap *heap, int64_t limit) {
  const int64_t keep = zl_max(0, limit - heap->used_bytes);
  while (heap->spare.bytes > keep) {
    const zl_extent extent =
        zl_extents_take(&heap->spare, 1, whole_pages(heap->spare.bytes - keep));
    munmap(address_of(extent), extent.bytes);
  }
  return heap->used_bytes + heap->spare.bytes;
}

static void *take_pages(zl_heap *heap, int64_t bytes, int64_t limit) {
  const zl_extent spare = zl_extents_take(&heap->spare, bytes, bytes);
  if (spare.bytes > 0) return address_of(spare);
  const int64_t rounded = zl_round_up(bytes, huge_page);
  const int64_t mapped = heap->used_bytes + rounded <= limit ? rounded : bytes;
  zl_heap_trim(heap, limit - mapped);
  char *start = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return NULL;
  madvise(start, mapped, MADV_HUGEPAGE);
  if (mapped > bytes) put_back(heap, start + bytes, mapped - bytes);
  return start;
}

zl_status zl_heap_allocate(zl_heap *heap, int64_t bytes, int64_t limit, void **address) {
  const int64_t footprint = zl_heap_footprint(bytes);
  const int64_t peak = zl_max(heap->peak_used_bytes, heap->used_bytes + footprint);
  limit = zl_min(limit, zl_heap_most_held(peak));
  *address = from_malloc(bytes)
                 ? aligned_alloc(bytes < ZL_HEAP_SMALL ? 64 : ZL_HEAP_PAGE, footprint)
                 : take_pages(heap, whole_pages(bytes), limit);
  if (!*address) {
    return zl_fail(ZL_NO_MEMORY, "the system refused %s of RAM, with %s in use: %s",
                   zl_size_text(bytes).chars, zl_size_text(heap->used_bytes).chars,
                   strerror(errno));
  }
  heap->used_bytes += footprint;
  heap->peak_used_bytes = peak;
  zl_heap_trim(heap, limit);
  return ZL_OK;
}

void zl_heap_free(zl_heap *heap, void *address, int64_t bytes) {
  heap->used_bytes -= zl_heap_footprint(bytes);
  if (from_malloc(bytes)) {
    free(address);
  } else {
    put_back(heap, address, whole_pages(bytes));
  }
}

void zl_heap_close(zl_heap *heap) {
  zl_heap_trim(heap, 0);
  free(heap->spare.ranges.items);
}
