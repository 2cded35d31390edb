// Reads tokenizer.json. The vocabulary and the merges go straight into their tables, and the other
// values, which are small, are parsed whole and looked at afterwards.
#include <malloc.h>
#include <string.h>

#include "base/sizes.h"
#include "io/file.h"
#include "io/json_walk.h"
#include "io/tokenizer.h"
#include "io/tokenizer_json.h"
#include "io/tokenizer_steps.h"
#include "io/tokenizer_survey.h"

static const int64_t largest_file = 64 * ZL_MIB, largest_rest = 4 * ZL_MIB;

typedef struct reader {
  zl_tokenizer *tokenizer;
  json_t *top, *model; // their small values
  json_t *listed;      // the added tokens of other files
  int64_t kept;        // the bytes of those
  bool has_vocabulary;
  int64_t merges; // where they start, if that is before the vocabulary
} reader;

static zl_status keep(reader *self, json_t *object, zl_json_walk *walk, const json_t *key) {
  self->kept += walk->last.size;
  json_t *value;
  ZL_TRY(zl_json_take(walk, &value));
  if (json_object_set_new(object, json_string_value(key), value) != 0)
    return zl_fail(ZL_NO_MEMORY, "out of memory for JSON");
  self->kept += walk->last.size;
  if (self->kept <= largest_rest) return ZL_OK;
  return zl_fail(ZL_INVALID, "besides the vocab and merges, it is past the limit of %s",
                 zl_size_text(largest_rest).chars);
}

static zl_status visit_token(void *bpe, zl_json_walk *walk, const json_t *key) {
  json_t *value;
  ZL_TRY(zl_json_take(walk, &value));
  const int64_t id = zl_json_id(value);
  json_decref(value);
  return zl_bpe_add_token(bpe, zl_json_string(key), id);
}

static zl_status refuse_merge(const zl_bpe *bpe) {
  return zl_fail(ZL_INVALID, "merge %lld is not two tokens", (long long)bpe->merges.count + 1);
}

// "a b"
static zl_status add_spaced_merge(zl_bpe *bpe, zl_string text) {
  if (strncmp(text.bytes, "#version", strlen("#version")) == 0) return ZL_OK;
  const char *space = memchr(text.bytes, ' ', text.size);
  if (!space || space != memrchr(text.bytes, ' ', text.size)) return refuse_merge(bpe);
  const int64_t at = space - text.bytes;
  return zl_bpe_add_merge(bpe, zl_string_part(text, 0, at),
                          zl_string_part(text, at + 1, text.size));
}

typedef struct merge_parts {
  const zl_bpe *bpe;
  json_t *items[2];
  int count;
} merge_parts;

static zl_status visit_part(void *context, zl_json_walk *walk, const json_t *key) {
  (void)key;
  merge_parts *parts = context;
  if (parts->count == 2 || zl_json_peek(walk) != '"') return refuse_merge(parts->bpe);
  return zl_json_take(walk, &parts->items[parts->count++]);
}

// "a b" or ["a", "b"]. Taking a pair's strings one by one spares starting jansson's parser.
static zl_status visit_merge(void *bpe, zl_json_walk *walk, const json_t *key) {
  merge_parts parts = {.bpe = bpe};
  const bool is_pair = zl_json_peek(walk) == '[';
  zl_status status =
      is_pair ? zl_json_each(walk, "[]", visit_part, &parts) : visit_part(&parts, walk, key);
  const zl_string first = zl_json_string(parts.items[0]), second = zl_json_string(parts.items[1]);
  if (status == ZL_OK && !is_pair) status = add_spaced_merge(bpe, first);
  if (status == ZL_OK && is_pair)
    status = parts.count == 2 ? zl_bpe_add_merge(bpe, first, second) : refuse_merge(bpe);
  json_decref(parts.items[0]);
  json_decref(parts.items[1]);
  return status;
}

static zl_status skip_merge(void *context, zl_json_walk *walk, const json_t *key) {
  (void)context, (void)key;
  return zl_json_skip(walk);
}

static zl_status visit_model(void *context, zl_json_walk *walk, const json_t *key) {
  reader *self = context;
  zl_bpe *bpe = &self->tokenizer->bpe;
  if (zl_json_is_text(key, "vocab")) {
    self->has_vocabulary = true;
    return zl_json_each(walk, "{}", visit_token, bpe);
  }
  if (zl_json_is_text(key, "merges")) {
    json_object_set_new(self->model, "merges", json_true());
    if (!self->has_vocabulary) self->merges = walk->at;
    return zl_json_each(walk, "[]", self->has_vocabulary ? visit_merge : skip_merge, bpe);
  }
  ZL_TRY(keep(self, self->model, walk, key));
  const bool other = zl_json_is_text(key, "type") && !zl_json_has_type(self->model, "BPE");
  return other ? zl_json_refuse_type("the model", self->model) : ZL_OK;
}

static zl_status visit_top(void *context, zl_json_walk *walk, const json_t *key) {
  reader *self = context;
  if (zl_json_is_text(key, "model")) return zl_json_each(walk, "{}", visit_model, self);
  return keep(self, self->top, walk, key);
}

static zl_status finish_model(reader *self, zl_json_walk *walk) {
  zl_bpe *bpe = &self->tokenizer->bpe;
  walk->at = self->merges;
  if (self->merges) ZL_TRY(zl_json_each(walk, "[]", visit_merge, bpe));
  ZL_TRY(zl_json_flag(self->model, "byte_fallback", false, &bpe->byte_fallback));
  ZL_TRY(zl_bpe_finish(bpe));
  const json_t *unknown = json_object_get(self->model, "unk_token");
  if (json_is_string(unknown) && !bpe->is_byte_level)
    bpe->unknown = zl_bpe_find(bpe, zl_json_string(unknown));
  const struct {
    const char *key;
    bool matters;
  } options[] = {
      {"dropout", true},
      {"continuing_subword_prefix", true},
      {"end_of_word_suffix", true},
      {"unk_token", !bpe->spells_all && bpe->unknown < 0},
      {"byte_fallback", !bpe->spells_all && bpe->is_byte_level},
      {"ignore_merges", !bpe->is_byte_level},
  };
  for (int i = 0; i < ZL_COUNT(options); i++) {
    const json_t *value = json_object_get(self->model, options[i].key);
    const bool off = zl_json_is_absent(value) || json_is_false(value) ||
                     zl_json_is_text(value, "") ||
                     (json_is_number(value) && json_number_value(value) == 0);
    if (options[i].matters && !off) return zl_json_refuse(options[i].key, value);
  }
  ZL_TRY(zl_json_flag(self->model, "fuse_unk", false, &bpe->fuses_unknown));
  return zl_json_flag(self->model, "ignore_merges", false, &bpe->ignore_merges);
}

static zl_status read_added_token(zl_tokenizer *tokenizer, const json_t *entry) {
  const json_t *content = json_object_get(entry, "content");
  if (!json_is_string(content)) return zl_fail(ZL_INVALID, "an added token has no content");
  const zl_string text = zl_json_string(content);
  if (text.size == 0) return ZL_OK;
  zl_added_token token = {0};
  bool special, normalized;
  ZL_TRY(zl_json_flag(entry, "special", false, &special));
  ZL_TRY(zl_json_flag(entry, "normalized", !special, &normalized));
  ZL_TRY(zl_json_flag(entry, "single_word", false, &token.single_word));
  ZL_TRY(zl_json_flag(entry, "lstrip", false, &token.lstrip));
  ZL_TRY(zl_json_flag(entry, "rstrip", false, &token.rstrip));
  // The library numbers new tokens itself, whatever ids the file gives them.
  zl_bpe *bpe = &tokenizer->bpe;
  int64_t id = zl_bpe_find(bpe, text);
  if (id < 0) {
    id = bpe->token_count;
    ZL_TRY(zl_bpe_add_token(bpe, text, id));
    bpe->tokens.items[id].literal = true;
  }
  bpe->tokens.items[id].special = special;
  bpe->tokens.items[id].prepended = normalized && tokenizer->prepends_mark;
  token.id = id;
  const zl_status status = normalized ? zl_tokenizer_normalize(tokenizer, text, false, &token.text)
                                      : zl_bytes_append(&token.text, text);
  if (status != ZL_OK) {
    free(token.text.items);
    return status;
  }
  return zl_added_tokens_add(normalized ? &tokenizer->normalized_tokens : &tokenizer->raw_tokens,
                             token);
}

static bool match_alike(const json_t *a, const json_t *b) {
  static const char *const flags[] = {"normalized", "single_word", "lstrip", "rstrip"};
  for (int i = 0; i < ZL_COUNT(flags); i++) {
    if (json_is_true(json_object_get(a, flags[i])) != json_is_true(json_object_get(b, flags[i])))
      return false;
  }
  return true;
}

// Adds the listed tokens to the file's. `places` gets the index of each, by its content.
static zl_status amend_added_tokens(reader *self, json_t *list, json_t *places) {
  const size_t own = json_array_size(list);
  for (size_t i = 0; i < own + json_array_size(self->listed); i++) {
    json_t *entry = i < own ? json_array_get(list, i) : json_array_get(self->listed, i - own);
    const zl_string text = zl_json_string(json_object_get(entry, "content"));
    const json_t *place = json_object_getn(places, text.bytes, text.size);
    int failed = 0;
    if (!place) {
      const size_t index = i < own ? i : json_array_size(list);
      failed = json_object_setn_new(places, text.bytes, text.size, json_integer((json_int_t)index));
      if (i >= own) failed |= json_array_append(list, entry);
      self->tokenizer->is_amended |= i >= own;
    } else if (i >= own && json_is_true(json_object_get(entry, "overrides"))) {
      self->tokenizer->is_amended |= !match_alike(entry, json_array_get(list, zl_json_id(place)));
      failed = json_array_set(list, zl_json_id(place), entry);
    }
    if (failed) return zl_fail(ZL_NO_MEMORY, "out of memory for JSON");
  }
  return ZL_OK;
}

static zl_status read_added_tokens(reader *self) {
  zl_tokenizer *tokenizer = self->tokenizer;
  if (zl_json_is_absent(json_object_get(self->top, "added_tokens")))
    json_object_set_new(self->top, "added_tokens", json_array());
  json_t *list = json_object_get(self->top, "added_tokens");
  if (!json_is_array(list)) return zl_fail(ZL_INVALID, "added_tokens must be a list");
  json_t *places = json_object();
  const zl_status status = amend_added_tokens(self, list, places);
  json_decref(places);
  ZL_TRY(status);
  tokenizer->normalized_tokens.lead = tokenizer->prepends_mark ? ZL_STRING(ZL_SPACE_MARK).size : 0;
  tokenizer->raw_tokens.looks_around = tokenizer->normalized_tokens.looks_around =
      zl_tokenizer_prefixes(tokenizer);
  for (size_t i = 0; i < json_array_size(list); i++)
    ZL_TRY(read_added_token(tokenizer, json_array_get(list, i)));
  ZL_TRY(zl_added_tokens_finish(&tokenizer->raw_tokens));
  return zl_added_tokens_finish(&tokenizer->normalized_tokens);
}

static zl_status read_document(reader *self, zl_json_walk *walk) {
  ZL_TRY(zl_json_each(walk, "{}", visit_top, self));
  ZL_TRY(zl_json_end(walk));
  if (self->tokenizer->bpe.token_count == 0 || !json_object_get(self->model, "merges"))
    return zl_fail(ZL_INVALID, "it has no BPE model, with a vocab and merges");
  ZL_TRY(zl_tokenizer_read_steps(self->tokenizer, self->top));
  ZL_TRY(finish_model(self, walk));
  ZL_TRY(read_added_tokens(self));
  return zl_tokenizer_read_post_processor(self->tokenizer, self->top);
}

static zl_status read_file(const zl_file *file, zl_string listed, zl_memory *ram,
                           zl_tokenizer *tokenizer) {
  static const char pointer[] = "version https://git-lfs", mark[] = "\xEF\xBB\xBF";
  char head[sizeof pointer] = {0};
  ZL_TRY(zl_file_read(file, 0, zl_min(sizeof head - 1, file->size), head));
  if (!strcmp(head, pointer))
    return zl_fail(ZL_INVALID, "it is a Git LFS pointer; fetch the file with `git lfs pull`");
  zl_json_walk walk = {
      .file = file, .end = file->size, .largest = largest_rest, .flags = JSON_ALLOW_NUL};
  walk.at = walk.start = strncmp(head, mark, strlen(mark)) ? 0 : (int64_t)strlen(mark);
  zl_tokenizer_survey survey;
  ZL_TRY(zl_tokenizer_survey_file(walk, listed, &survey));
  ZL_TRY(zl_memory_make_way(ram, survey.cost, survey.cost));
  ZL_TRY(zl_bpe_reserve(&tokenizer->bpe, survey.sizes));
  reader self = {.tokenizer = tokenizer, .top = json_object(), .model = json_object()};
  self.listed = json_loadb(listed.bytes, listed.size, JSON_ALLOW_NUL, NULL);
  const zl_status status =
      self.listed ? read_document(&self, &walk)
                  : zl_fail(ZL_INVALID, "the added tokens of the files beside it are not JSON");
  json_decref(self.listed);
  json_decref(self.top);
  json_decref(self.model);
  malloc_trim(0); // what stays resident counts against the budget
  return status;
}

zl_status zl_tokenizer_open(const char *path, zl_string listed, zl_memory *ram,
                            zl_tokenizer **tokenizer) {
  zl_file *file;
  ZL_TRY(zl_file_open(path, &file));
  *tokenizer = zl_allocate(1, sizeof **tokenizer);
  zl_status status = ZL_NO_MEMORY;
  if (file->size > largest_file) {
    status =
        zl_fail(ZL_INVALID, "%s is past the limit of %s", path, zl_size_text(largest_file).chars);
  } else if (*tokenizer) {
    (*tokenizer)->prefix_stage = -1;
    zl_bpe_start(&(*tokenizer)->bpe);
    status = read_file(file, listed, ram, *tokenizer);
    if (status != ZL_OK && status != ZL_IO) zl_set_message("%s: %s", path, zl_message());
  }
  zl_file_release(file);
  if (status == ZL_OK) return ZL_OK;
  zl_tokenizer_close(*tokenizer);
  *tokenizer = NULL;
  return status;
}

void zl_tokenizer_close(zl_tokenizer *tokenizer) {
  if (!tokenizer) return;
  zl_added_tokens_clear(&tokenizer->raw_tokens);
  zl_added_tokens_clear(&tokenizer->normalized_tokens);
  for (int i = 0; i < tokenizer->splitter_count; i++) zl_splitter_clear(&tokenizer->splitters[i]);
  zl_splitter_clear(&tokenizer->word_end);
  zl_bpe_clear(&tokenizer->bpe);
  free(tokenizer->before.items);
  free(tokenizer->after.items);
  free(tokenizer);
}
