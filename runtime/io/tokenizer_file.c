// Reads tokenizer.json. The vocabulary and the merges go straight into their tables, and the other
// values, which are small, are parsed whole and looked at afterwards.
#include <malloc.h>
#include <string.h>

#include "base/sizes.h"
#include "io/file.h"
#include "io/json_walk.h"
#include "io/tokenizer.h"
#include "io/tokenizer_survey.h"

static const int64_t largest_file = 64 * ZL_MIB, largest_rest = 4 * ZL_MIB;

typedef struct reader {
  zl_tokenizer *tokenizer;
  json_t *top, *model; // their small values
  json_t *listed;      // the added tokens of other files
  int64_t kept;        // the bytes of those
  bool has_vocabulary, has_bytes, has_template;
  int64_t merges; // where they start, if that is before the vocabulary
} reader;

// Empty for anything but a string.
static zl_string span_of(const json_t *json) {
  if (!json_is_string(json)) return (zl_string){"", 0};
  return (zl_string){json_string_value(json), (int64_t)json_string_length(json)};
}

static bool is_absent(const json_t *json) {
  return !json || json_is_null(json);
}

static bool has_type(const json_t *object, const char *type) {
  return zl_json_is_text(json_object_get(object, "type"), type);
}

static zl_status refuse(const char *what, const json_t *value) {
  char *text = json_dumps(value, JSON_ENCODE_ANY);
  zl_set_message("%s %.300s is not supported", what, text ? text : "null");
  free(text);
  return ZL_INVALID;
}

static zl_status refuse_type(const char *what, const json_t *object) {
  const json_t *type = json_object_get(object, "type");
  return refuse(what, type ? type : object);
}

static zl_status read_flag(const json_t *object, const char *key, bool fallback, bool *flag) {
  const json_t *value = json_object_get(object, key);
  *flag = is_absent(value) ? fallback : json_is_true(value);
  if (is_absent(value) || json_is_boolean(value)) return ZL_OK;
  return zl_fail(ZL_INVALID, "%s must be true or false", key);
}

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

static int64_t id_of(const json_t *json) {
  return json_is_integer(json) ? json_integer_value(json) : -1;
}

static zl_status visit_token(void *bpe, zl_json_walk *walk, const json_t *key) {
  json_t *value;
  ZL_TRY(zl_json_take(walk, &value));
  const int64_t id = id_of(value);
  json_decref(value);
  return zl_bpe_add_token(bpe, span_of(key), id);
}

// "a b" or ["a", "b"]
static zl_status add_merge(zl_bpe *bpe, const json_t *merge) {
  const json_t *left = json_array_get(merge, 0), *right = json_array_get(merge, 1);
  if (json_array_size(merge) == 2 && json_is_string(left) && json_is_string(right))
    return zl_bpe_add_merge(bpe, span_of(left), span_of(right));
  const zl_string text = span_of(merge);
  if (strncmp(text.bytes, "#version", strlen("#version")) == 0) return ZL_OK;
  const char *space = memchr(text.bytes, ' ', text.size);
  if (!space || space != memrchr(text.bytes, ' ', text.size))
    return zl_fail(ZL_INVALID, "merge %lld is not two tokens", (long long)bpe->merges.count + 1);
  const int64_t at = space - text.bytes;
  return zl_bpe_add_merge(bpe, zl_string_part(text, 0, at),
                          zl_string_part(text, at + 1, text.size));
}

// With no `bpe`, only passes it.
static zl_status visit_merge(void *bpe, zl_json_walk *walk, const json_t *key) {
  (void)key;
  json_t *merge;
  ZL_TRY(zl_json_take(walk, &merge));
  const zl_status status = bpe ? add_merge(bpe, merge) : ZL_OK;
  json_decref(merge);
  return status;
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
    return zl_json_each(walk, "[]", visit_merge, self->has_vocabulary ? bpe : NULL);
  }
  ZL_TRY(keep(self, self->model, walk, key));
  const bool other = zl_json_is_text(key, "type") && !has_type(self->model, "BPE");
  return other ? refuse_type("the model", self->model) : ZL_OK;
}

static zl_status visit_top(void *context, zl_json_walk *walk, const json_t *key) {
  reader *self = context;
  if (zl_json_is_text(key, "model")) return zl_json_each(walk, "{}", visit_model, self);
  return keep(self, self->top, walk, key);
}

static zl_status finish_model(reader *self, zl_json_walk *walk) {
  zl_bpe *bpe = &self->tokenizer->bpe;
  if (bpe->token_count == 0 || !json_object_get(self->model, "merges"))
    return zl_fail(ZL_INVALID, "it has no BPE model, with a vocab and merges");
  walk->at = self->merges;
  if (self->merges) ZL_TRY(zl_json_each(walk, "[]", visit_merge, bpe));
  ZL_TRY(zl_bpe_finish(bpe));
  bool lacks_bytes = false;
  for (int byte = 0; byte < ZL_COUNT(bpe->byte_ids); byte++) lacks_bytes |= bpe->byte_ids[byte] < 0;
  const struct {
    const char *key;
    bool matters;
  } options[] = {
      {"dropout", true},          {"continuing_subword_prefix", true}, {"end_of_word_suffix", true},
      {"unk_token", lacks_bytes}, {"byte_fallback", lacks_bytes},
  };
  for (int i = 0; i < ZL_COUNT(options); i++) {
    const json_t *value = json_object_get(self->model, options[i].key);
    const bool off = is_absent(value) || json_is_false(value) || zl_json_is_text(value, "") ||
                     (json_is_number(value) && json_number_value(value) == 0);
    if (options[i].matters && !off) return refuse(options[i].key, value);
  }
  return read_flag(self->model, "ignore_merges", false, &bpe->ignore_merges);
}

typedef zl_status read_step(reader *self, const json_t *step);

// Reads nothing, one step, or a Sequence with its steps under `key`.
static zl_status read_steps(reader *self, const json_t *steps, const char *key, read_step *read) {
  if (is_absent(steps)) return ZL_OK;
  const json_t *list = json_object_get(steps, key);
  if (!has_type(steps, "Sequence") || !json_is_array(list)) return read(self, steps);
  for (size_t i = 0; i < json_array_size(list); i++) ZL_TRY(read(self, json_array_get(list, i)));
  return ZL_OK;
}

static zl_status read_normalizer(reader *self, const json_t *step) {
  self->tokenizer->normalizes = true;
  return has_type(step, "NFC") ? ZL_OK : refuse_type("the normalizer", step);
}

static zl_status add_splitter(zl_tokenizer *tokenizer, zl_pattern pattern) {
  if (tokenizer->splitter_count == ZL_MOST_SPLITTERS)
    return zl_fail(ZL_INVALID, "the pre_tokenizer is past the limit of %d splits",
                   ZL_MOST_SPLITTERS);
  if (pattern <= ZL_LLAMA3_WORDS && !tokenizer->word_end.code)
    ZL_TRY(zl_splitter_compile(&tokenizer->word_end, ZL_WORD_END));
  return zl_splitter_compile(&tokenizer->splitters[tokenizer->splitter_count++], pattern);
}

static zl_status read_split(zl_tokenizer *tokenizer, const json_t *step) {
  const json_t *spelled = json_object_get(step, "pattern");
  const json_t *behavior = json_object_get(step, "behavior");
  const int pattern = zl_pattern_find(span_of(json_object_get(spelled, "Regex")));
  if (pattern < 0) return refuse("the Split pattern", spelled);
  bool invert;
  ZL_TRY(read_flag(step, "invert", false, &invert));
  // These patterns leave no gaps, so keeping only the matches is the same as isolating them.
  if (!zl_json_is_text(behavior, "Isolated") && !(invert && zl_json_is_text(behavior, "Removed")))
    return refuse("the Split behavior", behavior);
  return add_splitter(tokenizer, pattern);
}

static zl_status read_pre_tokenizer(reader *self, const json_t *step) {
  zl_tokenizer *tokenizer = self->tokenizer;
  bool flag;
  if (self->has_bytes) return refuse_type("after ByteLevel, the pre_tokenizer", step);
  if (has_type(step, "Split")) return read_split(tokenizer, step);
  if (has_type(step, "Digits")) {
    ZL_TRY(read_flag(step, "individual_digits", false, &flag));
    return add_splitter(tokenizer, flag ? ZL_EACH_DIGIT : ZL_DIGIT_RUNS);
  }
  if (!has_type(step, "ByteLevel")) return refuse_type("the pre_tokenizer", step);
  self->has_bytes = true;
  ZL_TRY(read_flag(step, "add_prefix_space", true, &flag));
  if (flag) tokenizer->prefix_stage = tokenizer->splitter_count;
  ZL_TRY(read_flag(step, "use_regex", true, &flag));
  return flag ? add_splitter(tokenizer, ZL_GPT2_WORDS) : ZL_OK;
}

static zl_status read_decoder(reader *self, const json_t *step) {
  (void)self;
  return has_type(step, "ByteLevel") ? ZL_OK : refuse_type("the decoder", step);
}

static zl_status add_affix(const zl_tokenizer *tokenizer, const json_t *ids, zl_ids *affix) {
  enum { LONGEST_AFFIX = 256 };
  for (size_t i = 0; i < json_array_size(ids); i++) {
    const int64_t id = id_of(json_array_get(ids, i));
    if (id < 0 || id >= tokenizer->bpe.tokens.count)
      return zl_fail(ZL_INVALID, "the post_processor adds an id that is not in the vocabulary");
    if (affix->count == LONGEST_AFFIX)
      return zl_fail(ZL_INVALID, "the post_processor is past the limit of %d ids", LONGEST_AFFIX);
    ZL_TRY(ZL_RESERVE(*affix, 1));
    ZL_PUSH(*affix) = id;
  }
  return ZL_OK;
}

static zl_status read_post_processor(reader *self, const json_t *step) {
  if (has_type(step, "ByteLevel")) return ZL_OK; // it changes only offsets
  if (!has_type(step, "TemplateProcessing") || self->has_template)
    return refuse_type("the post_processor", step);
  self->has_template = true;
  zl_tokenizer *tokenizer = self->tokenizer;
  const json_t *items = json_object_get(step, "single");
  bool past_text = false;
  for (size_t i = 0; i < json_array_size(items); i++) {
    const json_t *item = json_array_get(items, i);
    if (!past_text &&
        zl_json_is_text(json_object_get(json_object_get(item, "Sequence"), "id"), "A")) {
      past_text = true;
      continue;
    }
    const zl_string name = span_of(json_object_get(json_object_get(item, "SpecialToken"), "id"));
    const json_t *token = json_object_get(json_object_get(step, "special_tokens"), name.bytes);
    const json_t *ids = json_object_get(token, "ids");
    if (!json_is_array(ids)) return refuse("the post_processor's item", item);
    ZL_TRY(add_affix(tokenizer, ids, past_text ? &tokenizer->after : &tokenizer->before));
  }
  return past_text ? ZL_OK : refuse("the post_processor's template", items);
}

static zl_status read_added_token(zl_tokenizer *tokenizer, const json_t *entry) {
  const json_t *content = json_object_get(entry, "content");
  if (!json_is_string(content)) return zl_fail(ZL_INVALID, "an added token has no content");
  const zl_string text = span_of(content);
  if (text.size == 0) return ZL_OK;
  zl_added_token token = {0};
  bool special, normalized;
  ZL_TRY(read_flag(entry, "special", false, &special));
  ZL_TRY(read_flag(entry, "normalized", !special, &normalized));
  ZL_TRY(read_flag(entry, "single_word", false, &token.single_word));
  ZL_TRY(read_flag(entry, "lstrip", false, &token.lstrip));
  ZL_TRY(read_flag(entry, "rstrip", false, &token.rstrip));
  // The library numbers new tokens itself, whatever ids the file gives them.
  zl_bpe *bpe = &tokenizer->bpe;
  int64_t id = zl_bpe_find(bpe, text);
  if (id < 0) {
    id = bpe->token_count;
    ZL_TRY(zl_bpe_add_token(bpe, text, id));
    bpe->tokens.items[id].literal = true;
  }
  bpe->tokens.items[id].special = special;
  token.id = id;
  const zl_status status = normalized && tokenizer->normalizes ? zl_normalize(text, &token.text)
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
    const zl_string text = span_of(json_object_get(entry, "content"));
    const json_t *place = json_object_getn(places, text.bytes, text.size);
    int failed = 0;
    if (!place) {
      const size_t index = i < own ? i : json_array_size(list);
      failed = json_object_setn_new(places, text.bytes, text.size, json_integer((json_int_t)index));
      if (i >= own) failed |= json_array_append(list, entry);
      self->tokenizer->is_amended |= i >= own;
    } else if (i >= own && json_is_true(json_object_get(entry, "overrides"))) {
      self->tokenizer->is_amended |= !match_alike(entry, json_array_get(list, id_of(place)));
      failed = json_array_set(list, id_of(place), entry);
    }
    if (failed) return zl_fail(ZL_NO_MEMORY, "out of memory for JSON");
  }
  return ZL_OK;
}

static zl_status read_added_tokens(reader *self) {
  zl_tokenizer *tokenizer = self->tokenizer;
  if (is_absent(json_object_get(self->top, "added_tokens")))
    json_object_set_new(self->top, "added_tokens", json_array());
  json_t *list = json_object_get(self->top, "added_tokens");
  if (!json_is_array(list)) return zl_fail(ZL_INVALID, "added_tokens must be a list");
  json_t *places = json_object();
  const zl_status status = amend_added_tokens(self, list, places);
  json_decref(places);
  ZL_TRY(status);
  for (size_t i = 0; i < json_array_size(list); i++)
    ZL_TRY(read_added_token(tokenizer, json_array_get(list, i)));
  ZL_TRY(zl_added_tokens_finish(&tokenizer->raw_tokens));
  return zl_added_tokens_finish(&tokenizer->normalized_tokens);
}

static zl_status read_document(reader *self, zl_json_walk *walk) {
  ZL_TRY(zl_json_each(walk, "{}", visit_top, self));
  ZL_TRY(zl_json_end(walk));
  const json_t *top = self->top;
  ZL_TRY(read_steps(self, json_object_get(top, "normalizer"), "normalizers", read_normalizer));
  ZL_TRY(
      read_steps(self, json_object_get(top, "pre_tokenizer"), "pretokenizers", read_pre_tokenizer));
  ZL_TRY(finish_model(self, walk));
  if (!self->has_bytes)
    return zl_fail(ZL_INVALID, "a pre_tokenizer without ByteLevel is not supported");
  ZL_TRY(read_steps(self, json_object_get(top, "decoder"), "decoders", read_decoder));
  ZL_TRY(read_added_tokens(self));
  return read_steps(self, json_object_get(top, "post_processor"), "processors",
                    read_post_processor);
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
  ZL_TRY(zl_tokenizer_survey_file(walk, listed.size, &survey));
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
