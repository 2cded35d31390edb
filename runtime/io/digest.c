#include "io/digest.h"

#include <stdio.h>
#include <xxhash.h>

#include "io/file.h"

static void add_to_checksum(void *state, const void *bytes, int64_t count) {
  XXH64_update(state, bytes, count);
}

zl_status zl_path_checksum(const char *path, int64_t samples, uint64_t *checksum) {
  XXH64_state_t *state = XXH64_createState();
  if (!state) return zl_fail(ZL_NO_MEMORY, "no memory to check %s", path);
  XXH64_reset(state, 0);
  const zl_status status =
      zl_path_scan(path, (zl_scan){128 * ZL_KIB, -1, samples, add_to_checksum, state});
  *checksum = XXH64_digest(state);
  XXH64_freeState(state);
  return status;
}

zl_digest zl_digest_bytes(const void *bytes, int64_t size) {
  const XXH128_hash_t hash = XXH3_128bits(bytes, size);
  return (zl_digest){hash.low64, hash.high64};
}

void zl_digest_add(zl_digest *digest, const void *bytes, int64_t size) {
  const zl_digest pair[] = {*digest, zl_digest_bytes(bytes, size)};
  *digest = zl_digest_bytes(pair, sizeof pair);
}

static void add_to_digest(void *digest, const void *bytes, int64_t count) {
  zl_digest_add(digest, bytes, count);
}

zl_status zl_digest_file(const char *path, int64_t size, zl_digest *digest) {
  *digest = (zl_digest){0};
  return zl_path_scan(path, (zl_scan){64 * ZL_KIB, size, 0, add_to_digest, digest});
}

zl_text zl_digest_text(zl_digest digest) {
  zl_text text;
  snprintf(text.chars, sizeof text.chars, "%016llx%016llx", (unsigned long long)digest.high,
           (unsigned long long)digest.low);
  return text;
}
