// The one gate for the runtime's bookkeeping memory. Tensor bytes belong to the buffer manager.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include "base/status.h"

// Zeroed memory for `count` items, released with free(). On failure returns NULL and leaves the
// message for ZL_NO_MEMORY.
void *zl_allocate(int64_t count, size_t size);

// A copy of `text`, or NULL as above.
char *zl_copy_string(const char *text);

// Grows the array at `*items` to hold `needed` items. On failure the array is unchanged.
zl_status zl_reserve(void *items, int64_t *capacity, int64_t needed, size_t size);

// A growable array. All zeros is empty; free(array.items) releases it.
#define ZL_ARRAY(type)       \
  struct {                   \
    type *items;             \
    int64_t count, capacity; \
  }

// Makes room for `extra` more items, so that as many ZL_PUSH cannot fail.
#define ZL_RESERVE(array, extra)                                         \
  zl_reserve(&(array).items, &(array).capacity, (array).count + (extra), \
             sizeof(__typeof__(*(array).items)))

#define ZL_PUSH(array) ((array).items[(array).count++])

// The struct that `pointer` is the field of.
#define ZL_OWNER(pointer, type, field) ((type *)((char *)(pointer)-offsetof(type, field)))
