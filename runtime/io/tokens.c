#include "io/tokens.h"

#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "base/allocate.h"
#include "base/sizes.h"
#include "io/file.h"

enum {
  BLOCK_BYTES = 1 << 14,
  // So many ids are checked on opening, which finds a wrong file before any work is done.
  CHECKED_AT_ONCE = 1 << 24,
  LLMC_HEADER_BYTES = 1024,
  LLMC_GPT2 = 20240520,
  LLMC_LLAMA3 = 20240801,
  LLMC_EVALUATION = 20240522,
};

typedef struct part {
  char *path;
  int64_t first, count; // among all the tokens
  int64_t offset, size; // of its first token, and of the file, in bytes
  int width;            // of a token; 1 is text
  zl_file *file;        // if it is kept open
  int64_t *starts;      // the first token of each block, if text has lost some CRs
  uint32_t *hashes;     // of its first blocks
  int64_t hashed;
  struct timespec modified;
} part;

struct zl_tokens {
  int64_t vocabulary, count;
  zl_memory *ram;
  ZL_ARRAY(part) parts;
};

zl_status zl_tokens_create(int64_t vocabulary, zl_memory *ram, zl_tokens **tokens) {
  *tokens = zl_allocate(1, sizeof **tokens);
  if (!*tokens) return ZL_NO_MEMORY;
  (*tokens)->vocabulary = vocabulary;
  (*tokens)->ram = ram;
  return ZL_OK;
}

static void clear_part(part *held) {
  free(held->path);
  free(held->starts);
  free(held->hashes);
  zl_file_release(held->file);
}

void zl_tokens_destroy(zl_tokens *tokens) {
  for (int64_t i = 0; i < tokens->parts.count; i++) clear_part(&tokens->parts.items[i]);
  free(tokens->parts.items);
  free(tokens);
}

int64_t zl_tokens_count(const zl_tokens *tokens) {
  return tokens->count;
}

static int64_t block_count(const part *from) {
  return zl_divide_up(from->size - from->offset, BLOCK_BYTES);
}

typedef struct block {
  int64_t count;                  // of tokens
  uint8_t bytes[BLOCK_BYTES + 1]; // one more shows whether the last CR starts a CRLF
} block;

static zl_status fail_as_changed(const zl_file *file) {
  return zl_fail(ZL_IO, "cannot read %s: it has changed since it was opened", file->path);
}

// Called after a read, since a write sets the time before it changes any byte.
static zl_status check_unmodified(const zl_file *file, const part *from) {
  struct stat about;
  if (fstat(file->descriptor, &about) != 0) return zl_path_fail("read", file->path);
  const bool same = about.st_size == from->size && about.st_mtim.tv_sec == from->modified.tv_sec &&
                    about.st_mtim.tv_nsec == from->modified.tv_nsec;
  return same ? ZL_OK : fail_as_changed(file);
}

static uint32_t hash_of(const void *bytes, int64_t size) {
  return (uint32_t)XXH3_64bits(bytes, size);
}

// With `hash`, this is the block's first reading, which fixes its bytes.
static zl_status read_block(const zl_file *file, const part *from, int64_t index, block *into,
                            uint32_t *hash) {
  const int64_t offset = from->offset + index * BLOCK_BYTES;
  const int64_t seen = zl_min(BLOCK_BYTES + (from->width == 1), from->size - offset);
  const int64_t size = zl_min(BLOCK_BYTES, seen);
  ZL_TRY(zl_file_read(file, offset, seen, into->bytes));
  if (hash) {
    *hash = hash_of(into->bytes, seen);
  } else if (index >= from->hashed) {
    ZL_TRY(check_unmodified(file, from));
  } else if (from->hashes[index] != hash_of(into->bytes, seen)) {
    return fail_as_changed(file);
  }
  into->count = size / from->width;
  if (!from->starts || !memchr(into->bytes, '\r', size)) return ZL_OK;
  into->count = 0;
  for (int64_t i = 0; i < size; i++) {
    if (into->bytes[i] != '\r' || i + 1 == seen || into->bytes[i + 1] != '\n')
      into->bytes[into->count++] = into->bytes[i];
  }
  return ZL_OK;
}

static int64_t block_start(const part *from, int64_t index) {
  return from->starts ? from->starts[index] : index * (BLOCK_BYTES / from->width);
}

static int64_t id_at(const block *piece, int64_t i, int width) {
  int64_t id = 0;
  for (int byte = 0; byte < width; byte++)
    id |= (int64_t)piece->bytes[i * width + byte] << 8 * byte;
  return id;
}

// `ids` may be NULL, to check only.
static zl_status read_part(const zl_tokens *tokens, const zl_file *file, const part *from,
                           int64_t first, int64_t end, int64_t *ids) {
  int64_t index = first / (BLOCK_BYTES / from->width);
  for (int64_t beyond = block_count(from); from->starts && index + 1 < beyond;) {
    const int64_t middle = (index + beyond) / 2;
    *(from->starts[middle] <= first ? &index : &beyond) = middle;
  }
  block piece;
  for (int64_t next = first; next < end; index++) {
    ZL_TRY(read_block(file, from, index, &piece, NULL));
    for (int64_t i = next - block_start(from, index); i < piece.count && next < end; i++, next++) {
      const int64_t id = id_at(&piece, i, from->width);
      if (id >= tokens->vocabulary) {
        return zl_fail(
            ZL_INVALID, "%s: token %lld (from 0) has id %lld, but the vocabulary is 0 to %lld",
            file->path, (long long)next, (long long)id, (long long)tokens->vocabulary - 1);
      }
      if (ids) ids[next - first] = id;
    }
  }
  return ZL_OK;
}

// Makes room for the hashes of a part's first blocks, and for text their starts.
static zl_status start_hashes(const zl_tokens *tokens, part *added, int64_t blocks) {
  const bool is_text = added->width == 1;
  const int64_t cost = (int64_t)(sizeof *added + strlen(added->path)) +
                       blocks * (int64_t)(sizeof *added->hashes + is_text * sizeof *added->starts);
  const zl_status status = zl_memory_make_way(tokens->ram, cost, cost);
  if (status != ZL_OK) return zl_fail(status, "%s: %s", added->path, zl_message());
  added->hashed = blocks;
  added->hashes = zl_allocate(blocks, sizeof *added->hashes);
  if (is_text) added->starts = zl_allocate(blocks + 1, sizeof *added->starts);
  return added->hashes && (added->starts || !is_text) ? ZL_OK : ZL_NO_MEMORY;
}

static zl_status survey_text(const zl_tokens *tokens, part *text) {
  const zl_file *file = text->file;
  char mark[3] = {0};
  ZL_TRY(zl_file_read(file, 0, zl_min(sizeof mark, file->size), mark));
  if (!memcmp(mark, "\xFF\xFE", 2) || !memcmp(mark, "\xFE\xFF", 2))
    return zl_fail(ZL_INVALID, "%s is UTF-16 text; save it as UTF-8", file->path);
  text->width = 1;
  text->offset = memcmp(mark, "\xEF\xBB\xBF", sizeof mark) == 0 ? sizeof mark : 0;
  ZL_TRY(start_hashes(tokens, text, block_count(text)));
  block piece;
  for (int64_t index = 0; index < block_count(text); index++) {
    ZL_TRY(read_block(file, text, index, &piece, &text->hashes[index]));
    text->starts[index] = text->count;
    text->count += piece.count;
  }
  if (text->count == text->size - text->offset) {
    free(text->starts);
    text->starts = NULL;
  }
  return ZL_OK;
}

// Ids that are read at half their width show as pairs, whose second is nearly nothing.
static zl_status check_width(const zl_file *file, const part *ids) {
  enum { LEAST_PAIRS = 4, MOST_HIGH = 3 }; // of a vocabulary of 2^18
  if (ids->count % 2 != 0 || ids->count < 2 * (int64_t)LEAST_PAIRS) return ZL_OK;
  block piece;
  uint32_t hash, bits[2] = {0};
  ZL_TRY(read_block(file, ids, 0, &piece, &hash));
  for (int64_t i = 0; i < piece.count; i++) bits[i % 2] |= (uint32_t)id_at(&piece, i, ids->width);
  if (bits[0] <= MOST_HIGH || bits[1] > (ids->width == 2 ? MOST_HIGH : 0)) return ZL_OK;
  return zl_fail(ZL_INVALID, "%s seems to hold %d-bit ids, since every second one of %d bits is %s",
                 file->path, 16 * ids->width, 8 * ids->width,
                 ids->width == 2
                     ? "0 or nearly; give --token-dtype uint32, or uint16 if it does not"
                     : "0; save them as uint32");
}

static zl_status read_bare_ids(const zl_file *file, part *ids, int width) {
  ids->width = width ? width : 2;
  ids->count = file->size / ids->width;
  if (file->size % ids->width != 0) {
    return zl_fail(ZL_INVALID, "%s is not a file of %d-bit tokens: its size is %s", file->path,
                   8 * ids->width, ids->width == 2 ? "odd" : "not a multiple of 4");
  }
  return width == 2 ? ZL_OK : check_width(file, ids);
}

static zl_status read_ids_header(const zl_file *file, part *ids, int width) {
  struct {
    int32_t magic, version, count;
  } header = {0};
  ZL_TRY(zl_file_read(file, 0, zl_min(sizeof header, file->size), &header));
  if (header.magic == LLMC_EVALUATION)
    return zl_fail(ZL_INVALID, "%s is an llm.c evaluation file, not a token file", file->path);
  if (header.magic != LLMC_GPT2 && header.magic != LLMC_LLAMA3)
    return read_bare_ids(file, ids, width);
  ids->width = header.magic == LLMC_LLAMA3 ? 4 : 2;
  const int version = header.magic == LLMC_GPT2 ? 1 : 7;
  if (header.version != version) {
    return zl_fail(ZL_INVALID, "%s is an llm.c token file of version %d, and only %d is known",
                   file->path, header.version, version);
  }
  ids->offset = LLMC_HEADER_BYTES;
  ids->count = header.count;
  if (ids->count >= 0 && file->size == ids->offset + ids->count * ids->width) return ZL_OK;
  return zl_fail(ZL_INVALID, "%s has %lld bytes, but its header's %d tokens make %lld", file->path,
                 (long long)file->size, header.count,
                 (long long)ids->offset + ids->count * ids->width);
}

static zl_status survey_ids(const zl_tokens *tokens, part *ids, int width) {
  struct stat about;
  if (fstat(ids->file->descriptor, &about) != 0) return zl_path_fail("read", ids->path);
  ids->modified = about.st_mtim;
  ZL_TRY(read_ids_header(ids->file, ids, width));
  ZL_TRY(start_hashes(
      tokens, ids, zl_min(block_count(ids), CHECKED_AT_ONCE / BLOCK_BYTES * (int64_t)ids->width)));
  block piece;
  for (int64_t index = 0; index < ids->hashed; index++)
    ZL_TRY(read_block(ids->file, ids, index, &piece, &ids->hashes[index]));
  return ZL_OK;
}

// One reading gives both the hashes and the digest, so nothing can change between them.
static zl_status survey_words(const zl_tokens *tokens, part *words, int64_t count,
                              zl_digest *digest) {
  enum { DIGEST_BYTES = 1 << 16 }; // as zl_digest_file cuts a file
  *digest = (zl_digest){0};
  words->width = sizeof(uint32_t);
  words->count = count;
  words->size = count * words->width;
  if (words->size > words->file->size) return fail_as_changed(words->file);
  ZL_TRY(start_hashes(tokens, words, block_count(words)));
  uint8_t bytes[DIGEST_BYTES];
  for (int64_t offset = 0; offset < words->size; offset += DIGEST_BYTES) {
    const int64_t size = zl_min(DIGEST_BYTES, words->size - offset);
    ZL_TRY(zl_file_read(words->file, offset, size, bytes));
    zl_digest_add(digest, bytes, size);
    for (int64_t at = 0; at < size; at += BLOCK_BYTES)
      words->hashes[(offset + at) / BLOCK_BYTES] =
          hash_of(bytes + at, zl_min(BLOCK_BYTES, size - at));
  }
  return ZL_OK;
}

static zl_status open_part(const char *path, part *added) {
  *added = (part){.path = zl_copy_string(path)};
  if (!added->path) return ZL_NO_MEMORY;
  ZL_TRY(zl_file_open(path, &added->file));
  added->size = added->file->size;
  return ZL_OK;
}

// Takes over a part that has been surveyed with this status.
static zl_status add(zl_tokens *tokens, part *added, zl_status status) {
  if (status == ZL_OK && tokens->vocabulary < (int64_t)1 << 8 * added->width)
    status = read_part(tokens, added->file, added, 0, zl_min(added->count, CHECKED_AT_ONCE), NULL);
  if (status == ZL_OK) status = ZL_RESERVE(tokens->parts, 1);
  if (status != ZL_OK || added->count == 0) {
    clear_part(added);
    return status;
  }
  if (added->width == 1) { // a folder may have more files than can be open
    zl_file_release(added->file);
    added->file = NULL;
  }
  added->first = tokens->count;
  tokens->count += added->count;
  ZL_PUSH(tokens->parts) = *added;
  return ZL_OK;
}

zl_status zl_tokens_add_text(zl_tokens *tokens, const char *path) {
  part added;
  const zl_status status = open_part(path, &added);
  return add(tokens, &added, status == ZL_OK ? survey_text(tokens, &added) : status);
}

zl_status zl_tokens_add_ids(zl_tokens *tokens, const char *path, int width) {
  part added;
  const zl_status status = open_part(path, &added);
  return add(tokens, &added, status == ZL_OK ? survey_ids(tokens, &added, width) : status);
}

zl_status zl_tokens_add_words(zl_tokens *tokens, const char *path, int64_t count,
                              zl_digest *digest) {
  part added;
  const zl_status status = open_part(path, &added);
  return add(tokens, &added,
             status == ZL_OK ? survey_words(tokens, &added, count, digest) : status);
}

static int compare_position(const void *position, const void *candidate) {
  const part *in = candidate;
  const int64_t at = *(const int64_t *)position - in->first;
  return at < 0 ? -1 : at >= in->count;
}

zl_status zl_tokens_read(const zl_tokens *tokens, int64_t first, int64_t count, int64_t *ids) {
  for (int64_t next = first; next < first + count;) {
    const part *from =
        bsearch(&next, tokens->parts.items, tokens->parts.count, sizeof *from, compare_position);
    const int64_t end = zl_min(first + count, from->first + from->count);
    zl_file *file = from->file ? zl_file_retain(from->file) : NULL;
    if (!file) ZL_TRY(zl_file_open(from->path, &file));
    const zl_status status =
        read_part(tokens, file, from, next - from->first, end - from->first, ids + (next - first));
    zl_file_release(file);
    ZL_TRY(status);
    next = end;
  }
  return ZL_OK;
}

zl_status zl_tokens_digest(const zl_tokens *tokens, zl_digest *digest) {
  enum { RUN = 1 << 12, MOST_RUNS = 1 << 10 };
  zl_tokens unchecked = *tokens; // a bad id is for the step that meets it to report
  unchecked.vocabulary = INT64_MAX;
  const int64_t length = zl_min(RUN, tokens->count);
  const int64_t runs = zl_min(MOST_RUNS, zl_divide_up(tokens->count, RUN));
  const int64_t last = tokens->count - length;
  const int64_t stride = runs > 1 ? zl_divide_up(last, runs - 1) : 0;
  *digest = (zl_digest){.low = tokens->count};
  int64_t ids[RUN];
  for (int64_t run = 0; run < runs; run++) {
    ZL_TRY(zl_tokens_read(&unchecked, zl_min(run * stride, last), length, ids));
    zl_digest_add(digest, ids, length * (int64_t)sizeof *ids);
  }
  return ZL_OK;
}

zl_digest zl_tokens_hashes(const zl_tokens *tokens) {
  zl_digest digest = {0};
  for (int64_t i = 0; i < tokens->parts.count; i++) {
    const part *from = &tokens->parts.items[i];
    zl_digest_add(&digest, from->hashes, from->hashed * (int64_t)sizeof *from->hashes);
  }
  return digest;
}

// A Feistel network permutes the next power of four; it is applied until the result is in range.
int64_t zl_shuffle(int64_t index, int64_t count, uint64_t seed, uint64_t epoch) {
  enum { ROUNDS = 8 };
  int bits = 2; // of each half
  while ((int64_t)1 << 2 * bits < count) bits++;
  const uint64_t mask = ((uint64_t)1 << bits) - 1;
  do {
    uint64_t left = (uint64_t)index >> bits;
    uint64_t right = index & mask;
    for (uint64_t round = 0; round < ROUNDS; round++) {
      const uint64_t key[] = {seed, epoch, round, right};
      const uint64_t mixed = left ^ (XXH3_64bits(key, sizeof key) & mask);
      left = right;
      right = mixed;
    }
    index = (int64_t)(left << bits | right);
  } while (index >= count);
  return index;
}
