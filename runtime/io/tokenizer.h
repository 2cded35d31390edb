// A byte-level BPE tokenizer that gives the ids of the `tokenizers` library. Once it is open
// nothing changes it, so threads share it.
#pragma once

#include "base/team.h"
#include "io/added_tokens.h"
#include "io/bpe.h"
#include "io/splitter.h"
#include "memory/memory.h"

enum { ZL_MOST_SPLITTERS = 4 };

// In the order of the work.
typedef struct zl_tokenizer {
  zl_added_tokens raw_tokens;
  bool normalizes; // to NFC
  zl_added_tokens normalized_tokens;
  zl_splitter splitters[ZL_MOST_SPLITTERS]; // each splits the pieces of the one before
  int splitter_count;
  int prefix_stage; // pieces that have passed so many splitters get a leading space; -1 for none
  zl_bpe bpe;
  zl_ids before, after; // the post-processor's

  zl_splitter word_end; // not compiled if no splitter finds words
  bool is_amended;      // by the listed tokens
} zl_tokenizer;

// Reads a tokenizer.json. What is bad, not supported or too large for the budget of `ram` is
// ZL_INVALID, and the message has the path. `listed` is a JSON list of more added tokens; one that
// the file has too is passed over, unless its "overrides" is true.
zl_status zl_tokenizer_open(const char *path, zl_string listed, zl_memory *ram,
                            zl_tokenizer **tokenizer);
// NULL is harmless.
void zl_tokenizer_close(zl_tokenizer *tokenizer);

// Fills ids[i], empty at first, from texts[i], without the post-processor's ids. The caller frees
// them even after a failure. A text that is not UTF-8, or is past 1 GiB, is ZL_INVALID.
zl_status zl_tokenizer_encode(const zl_tokenizer *tokenizer, const zl_string *texts, int64_t count,
                              zl_team *team, zl_ids *ids);

// The most memory that encoding takes for a byte of text, with a copy of its ids. That is for one
// long word, which NFC may make three times as long.
static inline int zl_tokenizer_byte_cost(const zl_tokenizer *tokenizer) {
  return 8 + 40 * (tokenizer->normalizes ? 3 : 1);
}

// The last place known to be safe for encoding the text in two parts, whatever follows it, or 0.
// The text may be any bytes.
zl_status zl_tokenizer_last_cut(const zl_tokenizer *tokenizer, zl_string text, int64_t *cut);

// Appends a token's bytes: none for an unknown id, or for a special token unless `special`.
zl_status zl_tokenizer_decode(const zl_tokenizer *tokenizer, int64_t id, bool special,
                              zl_bytes *bytes);
