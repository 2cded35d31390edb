// RAM that the GPU copies to and from without the host's help.
#pragma once

#include "device.h"

// Leaves `address` NULL if there is no such memory. A forked child does not inherit it.
zl_status zl_pinned_obtain(zl_cuda_device *device, int64_t bytes, void **address);
// No work may still be using it.
void zl_pinned_release(void *address, int64_t bytes);
