// A BPE vocabulary and its merges. Tokens are kept as files spell them. A byte-level one has a
// printable character for each byte; one in SentencePiece's style merges the text's own characters.
#pragma once

#include "io/unicode.h"

enum { ZL_MOST_TOKENS = 1 << 21 };

typedef ZL_ARRAY(uint32_t) zl_ids;

typedef struct zl_token {
  uint32_t start, size; // in the spellings
  bool exists : 1, special : 1;
  bool literal : 1;   // an added token that the model lacks: its spelling is its text
  bool prepended : 1; // an added token that the normalizer puts a space before
  bool merges : 1;    // with some other
} zl_token;

typedef struct zl_merge {
  uint32_t left, right, id;
} zl_merge;

// A hash table of positions in an array, each plus one. Its size is a power of two.
typedef struct zl_slots {
  uint32_t *items;
  int64_t count;
} zl_slots;

typedef struct zl_bpe {
  zl_bytes spellings;
  ZL_ARRAY(zl_token) tokens; // by id
  int64_t token_count;       // of those that exist
  ZL_ARRAY(zl_merge) merges; // the earliest first
  zl_slots token_slots, merge_slots;
  uint64_t seed;         // so that no file can make its hashes collide
  int32_t byte_ids[256]; // -1 for a byte with no token
  bool spells_all;       // whether any text has tokens; what has none is unknown, or dropped
  bool is_byte_level;
  bool ignore_merges; // a word that is a token is not built by merging

  // For one that is not byte-level.
  bool byte_fallback; // a character with no token becomes its bytes, such as <0x0A>
  int32_t unknown;    // the id for a character that is still left, or -1
  bool fuses_unknown; // one such id does for a run of them
  uint8_t *joints;    // a bit for each hash of two characters that some merge brings together
} zl_bpe;

// What one thread needs to encode. All zeros is empty.
typedef struct zl_bpe_scratch {
  ZL_ARRAY(struct zl_symbol) symbols;
  ZL_ARRAY(uint64_t) queue;
  zl_bytes spelling;
} zl_bpe_scratch;

typedef struct zl_bpe_sizes {
  int64_t ids, tokens, spelling_bytes, merges;
} zl_bpe_sizes;

// The most memory that building one takes, if these sizes are reserved.
int64_t zl_bpe_cost(zl_bpe_sizes sizes);

// To build one: start, reserve, add the model's tokens and then its merges, set the options, and
// finish.
void zl_bpe_start(zl_bpe *bpe);
zl_status zl_bpe_reserve(zl_bpe *bpe, zl_bpe_sizes sizes);
zl_status zl_bpe_add_token(zl_bpe *bpe, zl_string spelling, int64_t id);
zl_status zl_bpe_add_merge(zl_bpe *bpe, zl_string left, zl_string right);
zl_status zl_bpe_finish(zl_bpe *bpe);
void zl_bpe_clear(zl_bpe *bpe);

// The id, or -1.
int32_t zl_bpe_find(const zl_bpe *bpe, zl_string spelling);

// Of a token that exists.
zl_string zl_bpe_spelling(const zl_bpe *bpe, int64_t id);

// Whether a word with these two characters side by side has the ids of its two parts. It may say
// no wrongly. Not for a byte-level one.
bool zl_bpe_can_cut(const zl_bpe *bpe, zl_string left, zl_string right);

// Appends the ids of a word, which may be a whole text.
zl_status zl_bpe_encode(const zl_bpe *bpe, zl_string word, zl_bpe_scratch *scratch, zl_ids *ids);
void zl_bpe_scratch_clear(zl_bpe_scratch *scratch);

// Appends the bytes of a byte-level token that exists.
zl_status zl_bpe_decode(const zl_bpe *bpe, int64_t id, zl_bytes *bytes);

// For "%.*s" in a message.
#define ZL_QUOTED(span) (int)((span).size < 200 ? (span).size : 200), (span).bytes
