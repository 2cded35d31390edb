#include "base/allocate.h"

#include <string.h>

#include "base/fault.h"
#include "base/sizes.h"

static void *resize(void *memory, int64_t count, size_t size) {
  int64_t bytes = 0;
  void *resized = NULL;
  if (zl_multiply(count, (int64_t)size, &bytes) && !zl_gate_fails(ZL_GATE_ALLOCATE))
    resized = realloc(memory, zl_max(bytes, 1));
  if (!resized) zl_set_message("out of memory for %lld items of %zu bytes", (long long)count, size);
  return resized;
}

void *zl_allocate(int64_t count, size_t size) {
  void *memory = resize(NULL, count, size);
  return memory ? memset(memory, 0, count * size) : NULL;
}

char *zl_copy_string(const char *text) {
  const size_t size = strlen(text) + 1;
  char *copy = zl_allocate(1, size);
  return copy ? memcpy(copy, text, size) : NULL;
}

zl_status zl_reserve(void *items, int64_t *capacity, int64_t needed, size_t size) {
  if (needed <= *capacity) return ZL_OK;
  const int64_t grown = zl_max(needed, zl_max(8, 2 * *capacity));
  void *memory = NULL;
  memcpy(&memory, items, sizeof memory);
  memory = resize(memory, grown, size);
  if (!memory) return ZL_NO_MEMORY;
  memcpy(items, &memory, sizeof memory);
  *capacity = grown;
  return ZL_OK;
}
