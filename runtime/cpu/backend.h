// The built-in back end. Its transport is MPI, which comm/ attaches.
#pragma once

#include "backend/backend.h"

// A back end that is set must be closed, even after a failure.
zl_status zl_cpu_open(zl_backend **backend);

// NULL is the best that the processor has.
zl_status zl_cpu_use_instruction_set(zl_backend *backend, const char *name);

// A test mode: see ZL_HOST_LATE. It replaces the streams, so none of their events may be left.
zl_status zl_cpu_run_late(zl_backend *backend, bool late);

// Beside a device, kernels run in the background. No work may be queued, and no event kept.
zl_status zl_cpu_run_beside_device(zl_backend *backend, bool beside_device);
