// Files of tokens, laid end to end and read at any position. None is kept in memory.
//
// A read gives the tokens that a file had when it was added, or fails. Each block that was read
// then has a hash. A large file of ids is not read to its end, so past its hashes it is trusted
// while its size and its time of modification stay the same.
#pragma once

#include <stdint.h>

#include "io/digest.h"
#include "memory/memory.h"

typedef struct zl_tokens zl_tokens;

// Ids must be below `vocabulary`. The hashes count against the budget of `ram`.
zl_status zl_tokens_create(int64_t vocabulary, zl_memory *ram, zl_tokens **tokens);
void zl_tokens_destroy(zl_tokens *tokens);

// Text, whose bytes are the tokens, less a byte-order mark and the CR of each CRLF.
zl_status zl_tokens_add_text(zl_tokens *tokens, const char *path);
// One of llm.c's two kinds, or else bare ids of `width` bytes: 2 or 4, or 0 if the user gave none.
// Then they are nanoGPT's uint16, and are refused if they look wider. The file stays open.
zl_status zl_tokens_add_ids(zl_tokens *tokens, const char *path, int width);
// The first `count` uint32 of a cache file. It stays open, so the cache may be cleared meanwhile.
// `digest` is what zl_digest_file gives for them.
zl_status zl_tokens_add_words(zl_tokens *tokens, const char *path, int64_t count,
                              zl_digest *digest);

int64_t zl_tokens_count(const zl_tokens *tokens);

// Reads a range within the count. An id outside the vocabulary is refused, with its place.
zl_status zl_tokens_read(const zl_tokens *tokens, int64_t first, int64_t count, int64_t *ids);

// Of the count and the ids: all of them up to 2^22, and beyond that as many, in evenly spread runs.
zl_status zl_tokens_digest(const zl_tokens *tokens, zl_digest *digest);

// Of the hashes of all the blocks that have one.
zl_digest zl_tokens_hashes(const zl_tokens *tokens);

// Where `index` goes in the permutation of [0, count) that the seed and the epoch choose.
int64_t zl_shuffle(int64_t index, int64_t count, uint64_t seed, uint64_t epoch);
