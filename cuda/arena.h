// An allocator over regions that are slow to get and to give back. Requests are cut from the free
// block that fits best, and freed blocks join their neighbours within a region.
#pragma once

#include "backend/backend.h"
#include "base/extents.h"

typedef struct zl_arena_source {
  const char *name; // for messages
  // Of a request's address and size: below ZL_HEAP_SMALL bytes, and from there up.
  int64_t small_alignment, large_alignment;
  // Gives memory with the large alignment, or leaves `address` NULL if there is none.
  zl_status (*obtain)(void *context, int64_t bytes, void **address);
  // Work that was submitted before the region's last block was freed may still be using it.
  void (*release)(void *context, void *address, int64_t bytes);
} zl_arena_source;

typedef struct zl_arena_region {
  zl_extent whole;
  zl_extents spare;
} zl_arena_region;

typedef struct zl_arena {
  zl_allocator allocator;
  const zl_arena_source *source;
  void *context;
  ZL_ARRAY(zl_arena_region) regions;
  int64_t held;
} zl_arena;

zl_arena zl_arena_make(const zl_arena_source *source, void *context);

// Releases every region, in use or not. An arena that is all zeros may be closed.
void zl_arena_close(zl_arena *arena);
