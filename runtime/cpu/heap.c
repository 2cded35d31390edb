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

// Removes `bytes` from the start of a spare extent.
static char *take(zl_heap *heap, int64_t index, int64_t bytes) {
  zl_extent *extent = &heap->spare.items[index];
  char *start = extent->start;
  *extent = (zl_extent){start + bytes, extent->bytes - bytes};
  if (extent->bytes == 0)
    memmove(extent, extent + 1, (--heap->spare.count - index) * sizeof *extent);
  heap->spare_bytes -= bytes;
  return start;
}

static int64_t best_fit(const zl_heap *heap, int64_t bytes) {
  const zl_extent *spare = heap->spare.items;
  int64_t best = -1;
  for (int64_t i = 0; i < heap->spare.count; i++) {
    if (spare[i].bytes >= bytes && (best < 0 || spare[i].bytes < spare[best].bytes)) best = i;
  }
  return best;
}

static void put_back(zl_heap *heap, zl_extent freed) {
  if (ZL_RESERVE(heap->spare, 1) != ZL_OK) {
    munmap(freed.start, freed.bytes);
    return;
  }
  zl_extent *spare = heap->spare.items;
  int64_t index = 0;
  while (index < heap->spare.count && spare[index].start + spare[index].bytes < freed.start)
    index++;
  while (index < heap->spare.count && spare[index].start <= freed.start + freed.bytes) {
    const zl_extent neighbour = spare[index];
    take(heap, index, neighbour.bytes);
    if (neighbour.start < freed.start) freed.start = neighbour.start;
    freed.bytes += neighbour.bytes;
  }
  memmove(&spare[index + 1], &spare[index], (heap->spare.count++ - index) * sizeof *spare);
  spare[index] = freed;
  heap->spare_bytes += freed.bytes;
}

// The smallest extents go first, being the least likely to be of use.
static void trim(zl_heap *heap, int64_t keep) {
  while (heap->spare_bytes > zl_max(keep, 0)) {
    const int64_t index = best_fit(heap, 1);
    const int64_t bytes =
        zl_min(heap->spare.items[index].bytes, whole_pages(heap->spare_bytes - keep));
    munmap(take(heap, index, bytes), bytes);
  }
}

static void *map(zl_heap *heap, int64_t bytes, int64_t limit) {
  const int64_t rounded = zl_round_up(bytes, huge_page);
  const int64_t mapped = heap->used_bytes + rounded <= limit ? rounded : bytes;
  trim(heap, limit - heap->used_bytes - mapped);
  char *start = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return NULL;
  madvise(start, mapped, MADV_HUGEPAGE);
  if (mapped > bytes) put_back(heap, (zl_extent){start + bytes, mapped - bytes});
  return start;
}

zl_status zl_heap_allocate(zl_heap *heap, int64_t bytes, int64_t limit, void **address) {
  const int64_t footprint = zl_heap_footprint(bytes);
  // Enough slack for a repeating step to settle without mapping again.
  const int64_t peak = zl_max(heap->peak_used_bytes, heap->used_bytes + footprint);
  limit = zl_min(limit, peak + peak / 16 + 8 * huge_page);
  if (from_malloc(bytes)) {
    *address = aligned_alloc(bytes < ZL_HEAP_SMALL ? 64 : ZL_HEAP_PAGE, footprint);
  } else {
    const int64_t index = best_fit(heap, whole_pages(bytes));
    *address =
        index >= 0 ? take(heap, index, whole_pages(bytes)) : map(heap, whole_pages(bytes), limit);
  }
  if (!*address) {
    return zl_fail(ZL_NO_MEMORY, "the system refused %s of RAM, with %s in use: %s",
                   zl_size_text(bytes).chars, zl_size_text(heap->used_bytes).chars,
                   strerror(errno));
  }
  heap->used_bytes += footprint;
  heap->peak_used_bytes = peak;
  trim(heap, limit - heap->used_bytes);
  return ZL_OK;
}

void zl_heap_free(zl_heap *heap, void *address, int64_t bytes) {
  heap->used_bytes -= zl_heap_footprint(bytes);
  if (from_malloc(bytes)) {
    free(address);
  } else {
    put_back(heap, (zl_extent){address, whole_pages(bytes)});
  }
}

void zl_heap_close(zl_heap *heap) {
  trim(heap, 0);
  free(heap->spare.items);
}
