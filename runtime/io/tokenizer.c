// Encoding and decoding. tokenizer_file.c opens and closes.
#include "io/tokenizer.h"

#include <ctype.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/sizes.h"

static const int64_t longest_text = ZL_GIB;
static const int64_t part_size = 32 * ZL_KIB; // about a millisecond of work

// Where a text starts, which decides whether it gets a leading mark.
typedef enum position { AT_START, AFTER_TOKEN, IN_STRETCH } position;

// One thread's working memory.
typedef struct encoder {
  const zl_tokenizer *tokenizer;
  pcre2_match_data *match;
  zl_bytes normal, prefixed;
  zl_bpe_scratch scratch;
  zl_ids *ids;
  bool cuts_alone; // what follows a cut will be encoded as if it were a whole text
} encoder;

// Close it even after a failure.
static zl_status open_encoder(const zl_tokenizer *tokenizer, encoder *self) {
  *self = (encoder){.tokenizer = tokenizer, .match = pcre2_match_data_create(1, NULL)};
  return self->match ? ZL_OK : zl_fail(ZL_NO_MEMORY, "out of memory for a tokenizer");
}

static void close_encoder(encoder *self) {
  pcre2_match_data_free(self->match);
  free(self->normal.items);
  free(self->prefixed.items);
  zl_bpe_scratch_clear(&self->scratch);
}

// Encodes text that has passed `stage` splitters.
static zl_status encode_piece(encoder *self, zl_string piece, int stage) {
  const zl_tokenizer *tokenizer = self->tokenizer;
  if (piece.size == 0) return ZL_OK;
  if (stage == tokenizer->prefix_stage && piece.bytes[0] != ' ') {
    self->prefixed.count = 0;
    ZL_TRY(zl_bytes_append(&self->prefixed, (zl_string){" ", 1}));
    ZL_TRY(zl_bytes_append(&self->prefixed, piece));
    piece = zl_bytes_string(&self->prefixed);
  }
  if (stage == tokenizer->splitter_count)
    return zl_bpe_encode(&tokenizer->bpe, piece, &self->scratch, self->ids);
  for (int64_t at = 0, start, end; at < piece.size; at = end) {
    ZL_TRY(zl_splitter_find(&tokenizer->splitters[stage], self->match, piece, at, &start, &end));
    ZL_TRY(encode_piece(self, zl_string_part(piece, at, start), stage + 1));
    ZL_TRY(encode_piece(self, zl_string_part(piece, start, end), stage + 1));
  }
  return ZL_OK;
}

static zl_status mark_spaces(zl_string text, zl_bytes *marked) {
  return zl_bytes_append_replacing(marked, text, ZL_STRING(" "), ZL_STRING(ZL_SPACE_MARK));
}

static bool starts_with_space(zl_string text) {
  return zl_string_starts(text, ZL_STRING(" ")) || zl_string_starts(text, ZL_STRING(ZL_SPACE_MARK));
}

// Encodes normal text that has no added tokens.
static zl_status encode_stretch(encoder *self, zl_string text, position where) {
  const zl_metaspace *metaspace = &self->tokenizer->metaspace;
  if (!metaspace->is_used || text.size == 0) return encode_piece(self, text, 0);
  const zl_string mark = ZL_STRING(ZL_SPACE_MARK);
  const bool wants_mark = metaspace->prefixing == ZL_PREFIX_ALWAYS
                              ? where != IN_STRETCH
                              : metaspace->prefixing == ZL_PREFIX_FIRST && where == AT_START;
  self->prefixed.count = 0;
  if (wants_mark && !starts_with_space(text)) ZL_TRY(zl_bytes_append(&self->prefixed, mark));
  ZL_TRY(mark_spaces(text, &self->prefixed));
  text = zl_bytes_string(&self->prefixed);
  for (const char *next; metaspace->splits &&
                         (next = memmem(text.bytes + 1, text.size - 1, mark.bytes, mark.size));) {
    ZL_TRY(encode_piece(self, zl_string_part(text, 0, next - text.bytes), 0));
    text = zl_string_part(text, next - text.bytes, text.size);
  }
  return encode_piece(self, text, 0);
}

zl_status zl_tokenizer_normalize(const zl_tokenizer *tokenizer, zl_string text, bool continues,
                                 zl_bytes *normal) {
  if (tokenizer->normalizes) return zl_normalize(text, normal);
  if (tokenizer->prepends_mark && !continues && text.size > 0)
    ZL_TRY(zl_bytes_append(normal, ZL_STRING(ZL_SPACE_MARK)));
  return tokenizer->marks_spaces ? mark_spaces(text, normal) : zl_bytes_append(normal, text);
}

static zl_status normalize(encoder *self, zl_string *text, position where) {
  const zl_tokenizer *tokenizer = self->tokenizer;
  if (!tokenizer->normalizes && !tokenizer->prepends_mark && !tokenizer->marks_spaces) return ZL_OK;
  self->normal.count = 0;
  ZL_TRY(zl_tokenizer_normalize(tokenizer, *text, where == IN_STRETCH, &self->normal));
  *text = zl_bytes_string(&self->normal);
  return ZL_OK;
}

// Cuts out the added tokens of raw text, and then those of what is left, once that is normalized.
static zl_status encode_text(encoder *self, zl_string text, bool raw, position where) {
  const zl_tokenizer *tokenizer = self->tokenizer;
  if (!raw) ZL_TRY(normalize(self, &text, where));
  zl_added_search search = {.text = text};
  for (;; where = AFTER_TOKEN) {
    zl_string plain;
    const zl_added_token *token = zl_added_tokens_next(
        raw ? &tokenizer->raw_tokens : &tokenizer->normalized_tokens, &search, &plain);
    ZL_TRY(raw ? encode_text(self, plain, false, where) : encode_stretch(self, plain, where));
    if (!token) return ZL_OK;
    ZL_TRY(ZL_RESERVE(*self->ids, 1));
    ZL_PUSH(*self->ids) = token->id;
  }
}

static position position_after(const zl_tokenizer *tokenizer, zl_string before) {
  if (before.size == 0 || !zl_tokenizer_prefixes(tokenizer)) return AT_START;
  zl_added_search search = {.text = before};
  zl_string plain;
  while (zl_added_tokens_next(&tokenizer->raw_tokens, &search, &plain)) continue;
  return plain.size == 0 ? AFTER_TOKEN : IN_STRETCH;
}

// Whether the text from `start` to `end` is normal, and stays so among any neighbours.
static zl_status is_normal(encoder *self, zl_string text, int64_t start, int64_t end,
                           bool *normal) {
  *normal = false;
  if (end > text.size) return ZL_OK;
  start = zl_max(start, 0);
  for (int i = 0; i < 3 && start > 0 && zl_utf8_continues(text.bytes[start]); i++) start--;
  for (int i = 0; i < 3 && end < text.size && zl_utf8_continues(text.bytes[end]); i++) end++;
  const zl_string window = zl_string_part(text, start, end);
  if (zl_utf8_valid_size(window) < window.size) return ZL_OK;
  if (zl_is_combining(zl_utf8_next(text, &start))) return ZL_OK;
  if (zl_is_combining(zl_utf8_previous(text, &end))) return ZL_OK;
  zl_string result = window;
  ZL_TRY(normalize(self, &result, IN_STRETCH));
  *normal = result.size == window.size && !memcmp(result.bytes, window.bytes, window.size);
  return ZL_OK;
}

// A byte-level cut is safe at the end of a word, if neither an added token nor NFC reaches across.
// The characters beside it go from `start` to `end`.
static zl_status is_safe_word_end(encoder *self, zl_string text, int64_t start, int64_t cut,
                                  int64_t end, bool *safe) {
  const zl_tokenizer *tokenizer = self->tokenizer;
  if (tokenizer->prefix_stage >= 0 && text.bytes[cut] != ' ') return ZL_OK;
  int64_t match_start, match_end;
  ZL_TRY(zl_splitter_find(&tokenizer->word_end, self->match, zl_string_part(text, start, end), 0,
                          &match_start, &match_end));
  if (match_start == match_end || zl_added_tokens_straddle(&tokenizer->raw_tokens, text, cut) ||
      zl_added_tokens_straddle(&tokenizer->normalized_tokens, text, cut))
    return ZL_OK;
  *safe = true;
  if (!tokenizer->normalizes) return ZL_OK;
  ZL_TRY(is_normal(self, text, start, end, safe));
  // Normalized tokens were sought in the raw text, which must be the same as far as they reach.
  const int64_t reach = tokenizer->normalized_tokens.longest;
  if (*safe && reach > 0) ZL_TRY(is_normal(self, text, start - reach, end + reach, safe));
  return ZL_OK;
}

static zl_string marked(zl_string character) {
  return starts_with_space(character) ? ZL_STRING(ZL_SPACE_MARK) : character;
}

// Any other is safe where neither a merge nor an added token reaches across.
static zl_status is_safe_joint(encoder *self, zl_string text, int64_t start, int64_t cut,
                               int64_t end, bool *safe) {
  const zl_tokenizer *tokenizer = self->tokenizer;
  const zl_string left = zl_string_part(text, start, cut), right = zl_string_part(text, cut, end);
  if (self->cuts_alone && zl_tokenizer_prefixes(tokenizer) &&
      (tokenizer->prepends_mark || !starts_with_space(right)))
    return ZL_OK;
  if (zl_is_space(zl_utf8_next(text, &start)) ||
      !zl_bpe_can_cut(&tokenizer->bpe, left, marked(right)) ||
      zl_added_tokens_straddle(&tokenizer->raw_tokens, text, cut))
    return ZL_OK;
  // Normalized tokens are sought in the normal form of as much as they can reach.
  const int64_t reach = 2 * tokenizer->normalized_tokens.longest;
  const zl_string head = zl_string_part(text, zl_max(0, cut - reach), cut);
  const zl_string tail = zl_string_part(text, cut, zl_min(text.size, end + reach));
  self->normal.count = 0;
  ZL_TRY(zl_tokenizer_normalize(tokenizer, head, true, &self->normal));
  const int64_t normal_cut = self->normal.count;
  ZL_TRY(zl_tokenizer_normalize(tokenizer, tail, true, &self->normal));
  *safe = !zl_added_tokens_straddle(&tokenizer->normalized_tokens, zl_bytes_string(&self->normal),
                                    normal_cut);
  return ZL_OK;
}

static zl_status is_safe_cut(encoder *self, zl_string text, int64_t cut, bool *safe) {
  *safe = false;
  int64_t start = cut, end = cut;
  if (zl_utf8_previous(text, &start) < 0 || zl_utf8_next(text, &end) < 0) return ZL_OK;
  return (self->tokenizer->bpe.is_byte_level ? is_safe_word_end : is_safe_joint)(self, text, start,
                                                                                 cut, end, safe);
}

// Moves `*cut` by `step` until it is safe, or at an end of the text.
static zl_status seek_cut(encoder *self, zl_string text, int step, int64_t *cut) {
  const bool has_cuts = self->tokenizer->word_end.code || !self->tokenizer->bpe.is_byte_level;
  for (bool safe = false; has_cuts && *cut > 0 && *cut < text.size; *cut += step) {
    ZL_TRY(is_safe_cut(self, text, *cut, &safe));
    if (safe) return ZL_OK;
  }
  *cut = step > 0 ? text.size : 0;
  return ZL_OK;
}

zl_status zl_tokenizer_last_cut(const zl_tokenizer *tokenizer, zl_string text, bool is_alone,
                                int64_t *cut) {
  encoder self;
  *cut = text.size - 1;
  zl_status status = open_encoder(tokenizer, &self);
  self.cuts_alone = is_alone;
  if (status == ZL_OK) status = seek_cut(&self, text, -1, cut);
  close_encoder(&self);
  return status;
}

typedef struct part {
  zl_string text;
  position where;
  int64_t owner; // which text it is from
  zl_ids ids;
} part;

typedef ZL_ARRAY(part) parts;

static zl_status divide(encoder *self, const zl_passage *passages, int64_t count, parts *all) {
  for (int64_t i = 0; i < count; i++) {
    const zl_string text = passages[i].text;
    zl_text name = {"the text"};
    const int64_t valid = text.size > longest_text ? 0 : zl_utf8_valid_size(text);
    if (valid < text.size) {
      if (count > 1) snprintf(name.chars, sizeof name.chars, "text %lld", (long long)i + 1);
      if (text.size > longest_text) {
        return zl_fail(ZL_INVALID, "%s is past the limit of %s", name.chars,
                       zl_size_text(longest_text).chars);
      }
      return zl_fail(ZL_INVALID, "%s is not valid UTF-8 at byte offset %lld", name.chars,
                     (long long)valid);
    }
    for (int64_t at = 0, cut; at < text.size; at = cut) {
      cut = at + part_size;
      ZL_TRY(seek_cut(self, text, 1, &cut));
      ZL_TRY(ZL_RESERVE(*all, 1));
      const position where =
          at > 0 ? IN_STRETCH : position_after(self->tokenizer, passages[i].before);
      ZL_PUSH(*all) = (part){.text = zl_string_part(text, at, cut), .where = where, .owner = i};
    }
  }
  return ZL_OK;
}

typedef struct encoding {
  const zl_tokenizer *tokenizer;
  parts *all;
  _Atomic int64_t dealt;
  _Atomic zl_status failure;
  zl_text message; // each thread has its own
} encoding;

static void encode_share(void *job, int64_t piece) {
  (void)piece;
  encoding *shared = job;
  encoder self;
  zl_status status = open_encoder(shared->tokenizer, &self);
  for (int64_t i;
       status == ZL_OK && (i = atomic_fetch_add(&shared->dealt, 1)) < shared->all->count;) {
    zl_ids ids = {0}; // not in place, where threads would share a cache line
    self.ids = &ids;
    status = encode_text(&self, shared->all->items[i].text, true, shared->all->items[i].where);
    shared->all->items[i].ids = ids;
  }
  close_encoder(&self);
  if (status != ZL_OK &&
      atomic_compare_exchange_strong(&shared->failure, &(zl_status){ZL_OK}, status))
    snprintf(shared->message.chars, sizeof shared->message.chars, "%s", zl_message());
}

static zl_status encode_parts(const zl_tokenizer *tokenizer, parts *all, zl_team *team,
                              int shares) {
  encoding shared = {.tokenizer = tokenizer, .all = all};
  zl_team_run(team, encode_share, &shared, shares);
  return shared.failure == ZL_OK ? ZL_OK : zl_fail(shared.failure, "%s", shared.message.chars);
}

// Moves ids to the end of others.
static zl_status join(zl_ids *whole, zl_ids *more) {
  if (!whole->items) {
    *whole = *more;
    *more = (zl_ids){0};
  }
  ZL_TRY(ZL_RESERVE(*whole, more->count));
  for (int64_t i = 0; i < more->count; i++) ZL_PUSH(*whole) = more->items[i];
  return ZL_OK;
}

zl_status zl_tokenizer_encode(const zl_tokenizer *tokenizer, const zl_passage *passages,
                              int64_t count, zl_team *team, zl_ids *ids) {
  encoder self;
  parts all = {0};
  int64_t size = 0;
  for (int64_t i = 0; i < count; i++) size += passages[i].text.size;
  zl_status status = open_encoder(tokenizer, &self);
  if (status == ZL_OK) status = divide(&self, passages, count, &all);
  close_encoder(&self);
  if (status == ZL_OK)
    status = encode_parts(tokenizer, &all, team, size > part_size ? zl_team_size(team) : 1);
  for (int64_t i = 0; i < all.count; i++) {
    if (status == ZL_OK) status = join(&ids[all.items[i].owner], &all.items[i].ids);
    free(all.items[i].ids.items);
  }
  free(all.items);
  return status;
}

static bool names_byte(zl_string spelling) {
  return spelling.size == sizeof "<0x00>" - 1 && zl_string_starts(spelling, ZL_STRING("<0x")) &&
         isxdigit((uint8_t)spelling.bytes[3]) && isxdigit((uint8_t)spelling.bytes[4]) &&
         spelling.bytes[5] == '>';
}

static zl_status decode_marked(const zl_tokenizer *tokenizer, int64_t id, zl_decoding *decoding,
                               zl_bytes *bytes) {
  const zl_decoder decoder = decoding->is_spelling ? (zl_decoder){0} : tokenizer->decoder;
  const zl_string spelling = zl_bpe_spelling(&tokenizer->bpe, id);
  const zl_string space = {" ", decoding->has_token || !decoder.drops_first_marks};
  const int64_t start = bytes->count;
  if (tokenizer->bpe.tokens.items[id].prepended && !decoding->is_spelling)
    ZL_TRY(zl_bytes_append(bytes, space));
  if (names_byte(spelling) && !decoder.keeps_byte_names) {
    const char byte = (char)strtol(spelling.bytes + 1, NULL, 16);
    ZL_TRY(zl_bytes_append(bytes, (zl_string){&byte, 1}));
  } else {
    ZL_TRY(zl_bytes_append_replacing(bytes, spelling, ZL_STRING(ZL_SPACE_MARK), space));
  }
  decoding->has_token = true;
  if (decoding->has_text || bytes->count == start) return ZL_OK;
  decoding->has_text = true;
  if (decoder.strips_space && bytes->items[start] == ' ')
    memmove(bytes->items + start, bytes->items + start + 1, --bytes->count - start);
  return ZL_OK;
}

zl_status zl_tokenizer_decode(const zl_tokenizer *tokenizer, int64_t id, zl_decoding *decoding,
                              zl_bytes *bytes) {
  const zl_bpe *bpe = &tokenizer->bpe;
  if (id < 0 || id >= bpe->tokens.count) return ZL_OK;
  const zl_token *token = &bpe->tokens.items[id];
  if (!token->exists || (token->special && !decoding->special)) return ZL_OK;
  return bpe->is_byte_level ? zl_bpe_decode(bpe, id, bytes)
                            : decode_marked(tokenizer, id, decoding, bytes);
}
