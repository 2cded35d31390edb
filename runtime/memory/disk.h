// The slowest tier: one file, read and written in the background.
#pragma once

#include "backend/profile.h"
#include "backend/stream.h"

// Offsets in the file are multiples of this.
enum { ZL_DISK_BLOCK = 4096 };

typedef struct zl_transfer {
  bool write;
  void *address;
  int64_t offset, bytes;
  zl_event after;
  int *error; // gets an errno, or 0, by the time of the transfer's event
  zl_profile *profile;
  char name[88]; // for that
} zl_transfer;

typedef struct zl_disk zl_disk;
struct zl_disk {
  const char *folder; // NULL until one is chosen
  zl_status (*submit)(zl_disk *disk, const zl_transfer *transfer, zl_event *done);
  // The clock by which its transfers take time.
  double (*seconds)(const zl_disk *disk);
};

// A spill file, made when first written. It has no name, so it vanishes however the process ends.
zl_status zl_spill_open(zl_disk **disk);
// Abandons the transfers that have not begun. NULL is harmless.
void zl_spill_close(zl_disk *disk);

// Makes the file, in `folder`, or with NULL where it is or else in the default folder. The file
// that this replaces must be empty.
zl_status zl_spill_locate(zl_disk *disk, const char *folder);
zl_status zl_spill_free_bytes(zl_disk *disk, int64_t *bytes);

// A stream for work that may read the spill file. It lasts as long as the disk.
zl_status zl_spill_background(zl_disk *disk, zl_stream **stream);
// For that work. The offset, the size and the address are all multiples of a block.
zl_status zl_spill_read(const zl_disk *disk, int64_t offset, int64_t bytes, void *address);

// A test mode: see ZL_HOST_LATE. No transfer may be under way.
void zl_spill_run_late(zl_disk *disk, bool late);
