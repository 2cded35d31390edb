// What the driver reports for this process, through NVML, which is loaded at run time.
#pragma once

#include "device.h"

typedef struct zl_nvml zl_nvml;

// NULL if NVML is missing, or cannot tell this process from others. It briefly holds up to 64 MiB
// of the device, which must be current.
zl_nvml *zl_nvml_open(const zl_cuda_device *device);
// NULL may be closed.
void zl_nvml_close(zl_nvml *nvml);

// The bytes of the device that the process holds, or -1. It does not wait for the device.
int64_t zl_nvml_used(const zl_nvml *nvml);
