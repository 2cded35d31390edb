// Tensors to and from the host program, through DLPack.
#pragma once

#include <dlpack/dlpack.h>

#include "tensor/tensor.h"

// What a runtime has lent out. A deleter may run on any thread, so it only queues its export.
typedef struct zl_exports zl_exports;

// Takes over the runtime if it succeeds.
zl_status zl_exports_open(zl_runtime *runtime, zl_exports **exports);
// Unpins the exports whose deleters have run.
zl_status zl_exports_collect(zl_exports *exports);
// Waits for the work that may be writing to any.
zl_status zl_exports_synchronize(zl_exports *exports);
// Stops the runtime, and closes it now or else in the last deleter. Call with no tensor alive.
void zl_exports_close(zl_exports *exports);

// Shares the elements, in the compute tier. Those of a sharded parameter are gathered into a copy.
DLManagedTensor *zl_export(zl_scope *scope, zl_exports *exports, zl_tensor *tensor);

// A contiguous copy, which is complete on return.
zl_tensor *zl_import(zl_scope *scope, const DLTensor *foreign);
