// A BPE tokenizer, byte-level or in SentencePiece's style, that gives the ids of the `tokenizers`
// library. Once it is open nothing changes it, so threads share it.
#pragma once

#include "base/team.h"
#include "io/added_tokens.h"
#include "io/bpe.h"
#include "io/splitter.h"
#include "memory/memory.h"

enum { ZL_MOST_SPLITTERS = 4 };

// What SentencePiece writes for a space.
#define ZL_SPACE_MARK "\u2581"

// Which stretches between added tokens get a leading mark, if they lack one.
typedef enum zl_prefixing { ZL_PREFIX_NEVER, ZL_PREFIX_FIRST, ZL_PREFIX_ALWAYS } zl_prefixing;

typedef struct zl_metaspace {
  bool is_used, splits; // before each mark
  zl_prefixing prefixing;
} zl_metaspace;

// What the decoder does besides turning marks into spaces, and bytes' tokens into bytes.
typedef struct zl_decoder {
  bool keeps_byte_names;  // such as "<0x0A>"
  bool drops_first_marks; // all of the first token's
  bool strips_space;      // one, at the start
} zl_decoder;

// In the order of the work.
typedef struct zl_tokenizer {
  zl_added_tokens raw_tokens;
  bool normalizes;                  // to NFC
  bool prepends_mark, marks_spaces; // the other normalizers
  zl_added_tokens normalized_tokens;
  zl_metaspace metaspace;
  zl_splitter splitters[ZL_MOST_SPLITTERS]; // each splits the pieces of the one before
  int splitter_count;
  int prefix_stage; // pieces that have passed so many splitters get a leading space; -1 for none
  zl_bpe bpe;
  zl_ids before, after; // the post-processor's
  zl_decoder decoder;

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

// Whether a text's ids depend on what it follows.
static inline bool zl_tokenizer_prefixes(const zl_tokenizer *tokenizer) {
  return tokenizer->prepends_mark || tokenizer->metaspace.prefixing != ZL_PREFIX_NEVER;
}

// Appends the normal form of valid text, which may continue a stretch between added tokens.
zl_status zl_tokenizer_normalize(const zl_tokenizer *tokenizer, zl_string text, bool continues,
                                 zl_bytes *normal);

// A text, and any that it follows. That only decides whether it gets a leading space.
typedef struct zl_passage {
  zl_string text, before;
} zl_passage;

// Fills ids[i], empty at first, from passages[i], without the post-processor's ids. The caller
// frees them even after a failure. A text that is not UTF-8, or is past 1 GiB, is ZL_INVALID.
zl_status zl_tokenizer_encode(const zl_tokenizer *tokenizer, const zl_passage *passages,
                              int64_t count, zl_team *team, zl_ids *ids);

// The most memory that encoding takes for a byte of text, with a copy of its ids. That is for one
// long word, which NFC may make three times as long. Marking its spaces takes two more copies.
static inline int zl_tokenizer_byte_cost(const zl_tokenizer *tokenizer) {
  return (tokenizer->bpe.is_byte_level ? 8 : 16) + 40 * (tokenizer->normalizes ? 3 : 1);
}

// The last place known to be safe for encoding the text in two parts, whatever follows it, or 0.
// The second part must be a passage after the first, unless `is_alone`. The text may be any bytes.
zl_status zl_tokenizer_last_cut(const zl_tokenizer *tokenizer, zl_string text, bool is_alone,
                                int64_t *cut);

// Set the options, and leave the rest zero.
typedef struct zl_decoding {
  bool special;     // whether special tokens give bytes
  bool is_spelling; // each token gives its own bytes wherever it stands, whatever the decoder says
  bool has_token, has_text;
} zl_decoding;

// Appends the next token's bytes. An unknown id has none.
zl_status zl_tokenizer_decode(const zl_tokenizer *tokenizer, int64_t id, zl_decoding *decoding,
                              zl_bytes *bytes);
