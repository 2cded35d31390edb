// A file's bytes in order, decompressed if it starts as gzip or zstd does, whatever its name.
#pragma once

#include "io/file.h"
#include "memory/memory.h"

typedef struct zl_inflow zl_inflow;

// The decompressor's memory answers to the budget of `ram`.
zl_status zl_inflow_open(const char *path, zl_memory *ram, zl_inflow **inflow);
// NULL is harmless.
void zl_inflow_close(zl_inflow *self);

// Gives `size` bytes, or fewer only at the end. Damaged or truncated data is ZL_INVALID.
zl_status zl_inflow_read(zl_inflow *self, char *bytes, int64_t size, int64_t *count);

// The file's size, or -1 if it is compressed.
int64_t zl_inflow_size(const zl_inflow *self);
// The most memory that zstd's window has needed so far.
int64_t zl_inflow_cost(const zl_inflow *self);
