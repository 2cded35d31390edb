// This process's memory, as the system counts it.
#pragma once

#include <stdint.h>

int64_t zl_resident_bytes(void);
int64_t zl_peak_resident_bytes(void);
