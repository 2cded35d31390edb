// A machine that holds no bytes and runs nothing, but keeps time: each kernel, collective and
// transfer takes what the rates say. The real manager, policies and chunks run on it unchanged,
// which is how a plan and a simulation foresee a job.
#pragma once

#include "backend/backend.h"
#include "memory/disk.h"

// Each is per second.
typedef struct zl_dry_rates {
  double flops;
  double memory_bytes, disk_bytes, network_bytes;
  double link_bytes, host_bytes; // with a device: between it and RAM, and for kernels in RAM
  double launches;
} zl_dry_rates;

typedef struct zl_dry {
  zl_backend host, device;
  zl_allocator allocator;
  zl_transport transport;
  zl_disk disk;
  zl_stream instant, transfers, uploads, downloads;
  zl_dry_rates rates;
  bool has_device;
  double seconds, disk_busy_until, uploads_busy_until, downloads_busy_until;
  double flops, network_bytes; // so far
} zl_dry;

// The machine must not move afterwards.
void zl_dry_init(zl_dry *dry);
