// This process's memory, as the system counts it.
#pragma once

#include <stdint.h>

int64_t zl_resident_bytes(void);
int64_t zl_peak_resident_bytes(void);

// What more it could take: the least that the machine and each cgroup above the process have free.
int64_t zl_available_bytes(void);
