// Encoding and decoding. tokenizer_file.c opens and closes.
#include "io/tokenizer.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/sizes.h"

static const int64_t longest_text = ZL_GIB;
static const int64_t part_size = 32 * ZL_KIB; // about a millisecond of work

// One thread's working memory.
typedef struct encoder {
  const zl_tokenizer *tokenizer;
  pcre2_match_data *match;
  zl_bytes normal, prefixed;
  zl_bpe_scratch scratch;
  zl_ids *ids;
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

static zl_status normalize(encoder *self, zl_string *text) {
  if (!self->tokenizer->normalizes) return ZL_OK;
  self->normal.count = 0;
  ZL_TRY(zl_normalize(*text, &self->normal));
  *text = zl_bytes_string(&self->normal);
  return ZL_OK;
}

// Cuts out the added tokens of raw text, and then those of what is left, once that is normalized.
static zl_status encode_text(encoder *self, zl_string text, bool raw) {
  const zl_tokenizer *tokenizer = self->tokenizer;
  if (!raw) ZL_TRY(normalize(self, &text));
  zl_added_search search = {.text = text};
  for (;;) {
    zl_string plain;
    const zl_added_token *token = zl_added_tokens_next(
        raw ? &tokenizer->raw_tokens : &tokenizer->normalized_tokens, &search, &plain);
    ZL_TRY(raw ? encode_text(self, plain, false) : encode_piece(self, plain, 0));
    if (!token) return ZL_OK;
    ZL_TRY(ZL_RESERVE(*self->ids, 1));
    ZL_PUSH(*self->ids) = token->id;
  }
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
  ZL_TRY(normalize(self, &result));
  *normal = result.size == window.size && !memcmp(result.bytes, window.bytes, window.size);
  return ZL_OK;
}

// A cut is safe at the end of a word, if neither an added token nor NFC reaches across it.
static zl_status is_safe_cut(encoder *self, zl_string text, int64_t cut, bool *safe) {
  const zl_tokenizer *tokenizer = self->tokenizer;
  *safe = false;
  int64_t start = cut, end = cut, match_start, match_end;
  if (zl_utf8_previous(text, &start) < 0) return ZL_OK;
  const int32_t next = zl_utf8_next(text, &end);
  if (next < 0 || (tokenizer->prefix_stage >= 0 && next != ' ')) return ZL_OK;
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

// Moves `*cut` by `step` until it is safe, or at an end of the text.
static zl_status seek_cut(encoder *self, zl_string text, int step, int64_t *cut) {
  for (bool safe = false; self->tokenizer->word_end.code && *cut > 0 && *cut < text.size;
       *cut += step) {
    ZL_TRY(is_safe_cut(self, text, *cut, &safe));
    if (safe) return ZL_OK;
  }
  *cut = step > 0 ? text.size : 0;
  return ZL_OK;
}

zl_status zl_tokenizer_last_cut(const zl_tokenizer *tokenizer, zl_string text, int64_t *cut) {
  encoder self;
  *cut = text.size - 1;
  zl_status status = open_encoder(tokenizer, &self);
  if (status == ZL_OK) status = seek_cut(&self, text, -1, cut);
  close_encoder(&self);
  return status;
}

typedef struct part {
  zl_string text;
  int64_t owner; // which text it is from
  zl_ids ids;
} part;

typedef ZL_ARRAY(part) parts;

static zl_status divide(encoder *self, const zl_string *texts, int64_t count, parts *all) {
  for (int64_t i = 0; i < count; i++) {
    const zl_string text = texts[i];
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
      ZL_PUSH(*all) = (part){.text = zl_string_part(text, at, cut), .owner = i};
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
    status = encode_text(&self, shared->all->items[i].text, true);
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

zl_status zl_tokenizer_encode(const zl_tokenizer *tokenizer, const zl_string *texts, int64_t count,
                              zl_team *team, zl_ids *ids) {
  encoder self;
  parts all = {0};
  int64_t size = 0;
  for (int64_t i = 0; i < count; i++) size += texts[i].size;
  zl_status status = open_encoder(tokenizer, &self);
  if (status == ZL_OK) status = divide(&self, texts, count, &all);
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

zl_status zl_tokenizer_decode(const zl_tokenizer *tokenizer, int64_t id, bool special,
                              zl_bytes *bytes) {
  const zl_bpe *bpe = &tokenizer->bpe;
  if (id < 0 || id >= bpe->tokens.count) return ZL_OK;
  const zl_token *token = &bpe->tokens.items[id];
  return token->exists && (special || !token->special) ? zl_bpe_decode(bpe, id, bytes) : ZL_OK;
}
