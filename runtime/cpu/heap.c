#include "cpu/heap.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/fault.h"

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

static char *map_aligned(int64_t bytes) {
  char *start =
      mmap(NULL, bytes + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return NULL;
  const int64_t skipped = huge_page - (intptr_t)start % huge_page;
  munmap(start, skipped);
  if (skipped < huge_page) munmap(start + skipped + bytes, huge_page - skipped);
  madvise(start + skipped, bytes, MADV_HUGEPAGE);
  return start + skipped;
}

// One at a time, since older kernels refuse a range that spans mappings. A move that fails may have
// unmapped its target, which then gets a fresh page. Returns whether the target is mapped.
static bool move_page(char *from, char *to) {
  if (mremap(from, huge_page, huge_page, MREMAP_MAYMOVE | MREMAP_FIXED, to) != MAP_FAILED)
    return true;
  munmap(from, huge_page);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
  return mmap(to, huge_page, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED || errno == EEXIST;
}

// At the limit, spare pages would be unmapped only for new ones to be faulted in and zeroed. Moving
// them is far cheaper. Only whole huge pages move, which bounds the number of mappings.
static bool reuse_spare_pages(zl_heap *heap, char *start, int64_t bytes, int64_t limit) {
  for (int64_t moved = 0;
       moved + huge_page <= bytes && heap->used_bytes + heap->spare.bytes + bytes > limit;) {
    const zl_extent spare = zl_extents_take(&heap->spare, 2 * huge_page, ZL_MAX_SIZE);
    if (spare.bytes == 0) break;
    const int64_t head = zl_round_up(spare.start, huge_page) - spare.start;
    const int64_t length = zl_min(spare.bytes - head, bytes - moved) / huge_page * huge_page;
    char *first = address_of(spare);
    bool whole = true;
    for (int64_t page = 0; page < length; page += huge_page)
      whole &= move_page(first + head + page, start + moved + page);
    if (head > 0) put_back(heap, first, head);
    if (head + length < spare.bytes)
      put_back(heap, first + head + length, spare.bytes - head - length);
    if (!whole) return false;
    moved += length;
  }
  return true;
}

static void *take_pages(zl_heap *heap, int64_t bytes, int64_t limit) {
  const zl_extent spare = zl_extents_take(&heap->spare, bytes, bytes);
  if (spare.bytes > 0) return address_of(spare);
  const int64_t rounded = zl_round_up(bytes, huge_page);
  const int64_t mapped = heap->used_bytes + rounded <= limit ? rounded : bytes;
  char *start = map_aligned(mapped);
  if (!start) return NULL;
  if (!reuse_spare_pages(heap, start, mapped, limit)) {
    munmap(start, mapped);
    return NULL;
  }
  zl_heap_trim(heap, limit - mapped);
  if (mapped > bytes) put_back(heap, start + bytes, mapped - bytes);
  return start;
}

zl_status zl_heap_allocate(zl_heap *heap, int64_t bytes, int64_t limit, void **address) {
  const int64_t footprint = zl_heap_footprint(bytes);
  const int64_t peak = zl_max(heap->peak_used_bytes, heap->used_bytes + footprint);
  limit = zl_min(limit, zl_heap_most_held(peak));
  *address = zl_gate_fails(ZL_GATE_ALLOCATE) ? NULL
             : from_malloc(bytes)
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
