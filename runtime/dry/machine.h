// A machine that holds no bytes and runs nothing, but keeps time: each kernel, collective and
// transfer takes what the rates say. The real manager, policies and chunks run on it unchanged,
// which is how a plan and a simulation foresee a job.
#pragma once

#include "backend/backend.h"
#include "memory/disk.h"

// Each rate is per second.
typedef struct zl_dry_rates {
  double operations[ZL_PACE_COUNT];
  double memory_bytes, disk_bytes;
  double network_bytes, far_network_bytes; // that a rank sends, within its host and beyond it
  int ranks_per_host;
  double link_bytes, host_bytes; // with a device: between it and RAM, and for kernels in RAM
  double launches;
  bool waits_for_host; // the time that this process really takes passes on the machine too
} zl_dry_rates;

// A stream, whose tickets are the times at which its work ends.
typedef struct zl_dry_lane {
  zl_stream stream;
  struct zl_dry *dry;
  double busy_until;
} zl_dry_lane;

typedef struct zl_dry {
  zl_backend host, device;
  zl_allocator allocator;
  zl_transport transport;
  zl_disk disk;
  zl_stream in_line; // the CPU's, whose work the program waits for
  zl_dry_lane compute, collectives, uploads, downloads, updates, transfers;
  zl_dry_rates rates;
  bool has_device;
  double seconds;    // as the program's thread sees them
  double real_clock; // when it last looked
  double measured_at;
  int64_t peak_resident; // of this process, since the run began
  // So far. The host's seconds are those of this process, and of a device's launches.
  double host_seconds, flops, launches;
  double network_bytes, far_network_bytes; // sent in all, and to other hosts
} zl_dry;

// The machine must not move afterwards.
void zl_dry_init(zl_dry *dry);
void zl_dry_start(zl_dry *dry, const zl_dry_rates *rates);
// Counts the time that this process has taken since the machine last looked.
void zl_dry_catch_up(zl_dry *dry);
// When all that has been launched will have been computed.
double zl_dry_horizon(const zl_dry *dry);
