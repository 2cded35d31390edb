// The hashes that stored formats fix: a checkpoint's checksums, and the digests of data and caches.
#pragma once

#include "base/sizes.h"

// XXH64 of a file's bytes; or, with `samples` above 0, of only about that many blocks across it.
zl_status zl_path_checksum(const char *path, int64_t samples, uint64_t *checksum);

typedef struct zl_digest {
  uint64_t low, high;
} zl_digest;

zl_digest zl_digest_bytes(const void *bytes, int64_t size);

// Hashes the digest with that of a further block, so it depends on where the blocks are cut.
void zl_digest_add(zl_digest *digest, const void *bytes, int64_t size);

// Of a file's first `size` bytes, or of them all if that is negative.
zl_status zl_digest_file(const char *path, int64_t size, zl_digest *digest);

// 32 hexadecimal digits.
zl_text zl_digest_text(zl_digest digest);
