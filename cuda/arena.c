#include "arena.h"

#include <assert.h>
#include <string.h>

#include "base/sizes.h"
#include "cpu/heap.h"

static const int64_t driver_page = 2 * ZL_MIB;
static const int64_t usual_region = 32 * ZL_MIB;

typedef struct request {
  int64_t bytes, alignment;
} request;

static request request_for(const zl_arena *arena, int64_t bytes) {
  const int64_t alignment =
      bytes < ZL_HEAP_SMALL ? arena->source->small_alignment : arena->source->large_alignment;
  return (request){zl_round_up(zl_max(bytes, 1), alignment), alignment};
}

static int64_t padding(zl_extent block, request wanted) {
  return -block.start & (wanted.alignment - 1);
}

static bool fits(zl_extent block, request wanted) {
  return padding(block, wanted) + wanted.bytes <= block.bytes;
}

static bool is_unused(const zl_arena_region *region) {
  return region->spare.bytes == region->whole.bytes;
}

static void release(zl_arena *arena, int64_t index) {
  zl_arena_region *region = &arena->regions.items[index];
  arena->source->release(arena->context, (void *)(intptr_t)region->whole.start,
                         region->whole.bytes);
  arena->held -= region->whole.bytes;
  free(region->spare.ranges.items);
  *region = arena->regions.items[--arena->regions.count];
}

static int64_t trim(zl_allocator *allocator, int64_t limit) {
  zl_arena *arena = (zl_arena *)allocator;
  for (int64_t i = arena->regions.count - 1; i >= 0 && arena->held > limit; i--) {
    if (is_unused(&arena->regions.items[i])) release(arena, i);
  }
  return arena->held;
}

// Cuts from the front of a free block. The padding stays free.
static zl_status cut(zl_extents *spare, int64_t index, request wanted, void **address) {
  ZL_TRY(ZL_RESERVE(spare->ranges, 1));
  zl_extent *blocks = spare->ranges.items;
  const zl_extent block = blocks[index];
  const zl_extent before = {block.start, padding(block, wanted)};
  const int64_t used = before.bytes + wanted.bytes;
  const zl_extent after = {block.start + used, block.bytes - used};
  memmove(&blocks[index], &blocks[index + 1], (--spare->ranges.count - index) * sizeof *blocks);
  spare->bytes -= block.bytes;
  if (before.bytes > 0) zl_extents_add(spare, before);
  if (after.bytes > 0) zl_extents_add(spare, after);
  *address = (void *)(intptr_t)(block.start + before.bytes);
  return ZL_OK;
}

// Leaves `address` NULL if no free block fits.
static zl_status take_best(zl_arena *arena, request wanted, void **address) {
  zl_extents *home = NULL;
  int64_t best = 0;
  for (int64_t i = 0; i < arena->regions.count; i++) {
    zl_extents *spare = &arena->regions.items[i].spare;
    for (int64_t j = 0; j < spare->ranges.count; j++) {
      const zl_extent block = spare->ranges.items[j];
      if (!fits(block, wanted) || (home && block.bytes >= home->ranges.items[best].bytes)) continue;
      home = spare;
      best = j;
    }
  }
  return home ? cut(home, best, wanted, address) : ZL_OK;
}

// Regions grow with the arena, so they are few, but stay a small part of the limit, so one that a
// single block keeps alive wastes little. Each holds a whole number of the request that caused it.
static int64_t region_bytes(const zl_arena *arena, int64_t bytes, int64_t limit) {
  const int64_t grown = zl_max(zl_min(arena->held + driver_page, usual_region), arena->held / 4);
  const int64_t whole = zl_max(1, zl_min(grown, limit / 16) / bytes) * bytes;
  // The driver rounds up anyway, but under a small limit the rounding would crowd out blocks.
  return zl_min(limit / 16 < usual_region ? whole : zl_round_up(whole, driver_page),
                limit - arena->held);
}

// Adds nothing if the source refuses.
static zl_status add_region(zl_arena *arena, int64_t bytes) {
  zl_arena_region region = {0};
  void *start = NULL;
  ZL_TRY(ZL_RESERVE(arena->regions, 1));
  ZL_TRY(arena->source->obtain(arena->context, bytes, &start));
  if (!start) return ZL_OK;
  region.whole = (zl_extent){(intptr_t)start, bytes};
  if (!zl_extents_add(&region.spare, region.whole)) {
    arena->source->release(arena->context, start, bytes);
    return ZL_NO_MEMORY;
  }
  ZL_PUSH(arena->regions) = region;
  arena->held += bytes;
  return ZL_OK;
}

static zl_status no_room(const zl_arena *arena, int64_t bytes, int64_t limit) {
  return zl_fail(ZL_NO_MEMORY, "there is no free block of %s in %s, with %s held of at most %s",
                 zl_size_text(bytes).chars, arena->source->name, zl_size_text(arena->held).chars,
                 zl_size_text(zl_max(limit, 0)).chars);
}

// Gives unused regions back only if that makes room for a new one of `bytes`.
static zl_status make_room(zl_arena *arena, int64_t bytes, int64_t limit) {
  int64_t kept = 0;
  for (int64_t i = 0; i < arena->regions.count; i++) {
    if (!is_unused(&arena->regions.items[i])) kept += arena->regions.items[i].whole.bytes;
  }
  if (kept + bytes > limit) return no_room(arena, bytes, limit);
  trim(&arena->allocator, limit - bytes);
  return ZL_OK;
}

static zl_status allocate(zl_allocator *allocator, int64_t bytes, int64_t limit, void **address) {
  zl_arena *arena = (zl_arena *)allocator;
  const request wanted = request_for(arena, bytes);
  *address = NULL;
  if (trim(allocator, limit) > limit) return no_room(arena, bytes, limit);
  ZL_TRY(take_best(arena, wanted, address));
  if (*address) return ZL_OK;

  ZL_TRY(make_room(arena, wanted.bytes, limit));
  ZL_TRY(add_region(arena, region_bytes(arena, wanted.bytes, limit)));
  ZL_TRY(take_best(arena, wanted, address));
  if (*address) return ZL_OK;

  // The source refused: ask for the least that will do.
  trim(allocator, 0);
  ZL_TRY(add_region(arena, wanted.bytes));
  ZL_TRY(take_best(arena, wanted, address));
  if (*address) return ZL_OK;
  return zl_fail(ZL_NO_MEMORY, "the driver refused %s of %s, with %s held",
                 zl_size_text(bytes).chars, arena->source->name, zl_size_text(arena->held).chars);
}

static void free_block(zl_allocator *allocator, void *address, int64_t bytes) {
  zl_arena *arena = (zl_arena *)allocator;
  const zl_extent block = {(intptr_t)address, request_for(arena, bytes).bytes};
  for (int64_t i = 0; i < arena->regions.count; i++) {
    zl_arena_region *region = &arena->regions.items[i];
    const int64_t offset = block.start - region->whole.start;
    if (offset < 0 || offset >= region->whole.bytes) continue;
    zl_extents_add(&region->spare, block);
    return;
  }
  assert(!"the block is not this arena's");
}

zl_arena zl_arena_make(const zl_arena_source *source, void *context) {
  return (zl_arena){.allocator = {allocate, free_block, trim, .is_hollow = false},
                    .source = source,
                    .context = context};
}

void zl_arena_close(zl_arena *arena) {
  while (arena->regions.count > 0) release(arena, arena->regions.count - 1);
  free(arena->regions.items);
}
