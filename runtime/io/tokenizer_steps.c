#include "io/tokenizer_steps.h"

#include "base/sizes.h"
#include "io/tokenizer_json.h"

// In the only order that is supported.
typedef enum decoder_stage { NO_STAGE, SPACES, BYTES, FUSED, STRIPPED } decoder_stage;

typedef struct reader {
  zl_tokenizer *tokenizer;
  decoder_stage stage;
  bool has_template;
} reader;

typedef zl_status read_step(reader *self, const json_t *step);

// Reads nothing, one step, or a Sequence with its steps under `key`.
static zl_status read_steps(reader *self, const json_t *steps, const char *key, read_step *read) {
  if (zl_json_is_absent(steps)) return ZL_OK;
  const json_t *list = json_object_get(steps, key);
  if (!zl_json_has_type(steps, "Sequence") || !json_is_array(list)) return read(self, steps);
  for (size_t i = 0; i < json_array_size(list); i++) ZL_TRY(read(self, json_array_get(list, i)));
  return ZL_OK;
}

static bool has_text(const json_t *object, const char *key, const char *text) {
  const json_t *value = json_object_get(object, key);
  return zl_json_is_text(value, text) && json_string_length(value) == strlen(text);
}

static bool has_pattern(const json_t *step, const char *text) {
  return has_text(json_object_get(step, "pattern"), "String", text);
}

static zl_status read_normalizer(reader *self, const json_t *step) {
  zl_tokenizer *tokenizer = self->tokenizer;
  if (zl_json_has_type(step, "NFC")) {
    tokenizer->normalizes = true;
  } else if (zl_json_has_type(step, "Prepend")) {
    if (tokenizer->prepends_mark || !has_text(step, "prepend", ZL_SPACE_MARK))
      return zl_json_refuse("the normalizer", step);
    tokenizer->prepends_mark = true;
  } else if (zl_json_has_type(step, "Replace")) {
    if (!has_pattern(step, " ") || !has_text(step, "content", ZL_SPACE_MARK))
      return zl_json_refuse("the normalizer", step);
    tokenizer->marks_spaces = true;
  } else {
    return zl_json_refuse_type("the normalizer", step);
  }
  return ZL_OK;
}

// As a pre_tokenizer or as a decoder.
static zl_status read_metaspace(const json_t *step, zl_metaspace *metaspace) {
  static const char *const schemes[] = {
      [ZL_PREFIX_NEVER] = "never", [ZL_PREFIX_FIRST] = "first", [ZL_PREFIX_ALWAYS] = "always"};
  if (!has_text(step, "replacement", ZL_SPACE_MARK))
    return zl_json_refuse("the Metaspace replacement", json_object_get(step, "replacement"));
  const json_t *scheme = json_object_get(step, "prepend_scheme");
  int index = zl_json_is_absent(scheme) ? ZL_PREFIX_ALWAYS : 0;
  while (!zl_json_is_absent(scheme) && !zl_json_is_text(scheme, schemes[index]))
    if (++index == ZL_COUNT(schemes)) return zl_json_refuse("the prepend_scheme", scheme);
  bool prefixes; // as older files say it
  ZL_TRY(zl_json_flag(step, "add_prefix_space", true, &prefixes));
  metaspace->is_used = true;
  metaspace->prefixing = prefixes ? index : ZL_PREFIX_NEVER;
  return zl_json_flag(step, "split", true, &metaspace->splits);
}

static zl_status add_splitter(zl_tokenizer *tokenizer, zl_pattern pattern) {
  if (tokenizer->splitter_count == ZL_MOST_SPLITTERS)
    return zl_fail(ZL_INVALID, "the pre_tokenizer is past the limit of %d splits",
                   ZL_MOST_SPLITTERS);
  if (pattern <= ZL_LAST_WORDS && !tokenizer->word_end.code)
    ZL_TRY(zl_splitter_compile(&tokenizer->word_end, ZL_WORD_END));
  return zl_splitter_compile(&tokenizer->splitters[tokenizer->splitter_count++], pattern);
}

static zl_status read_split(zl_tokenizer *tokenizer, const json_t *step) {
  const json_t *spelled = json_object_get(step, "pattern");
  const json_t *behavior = json_object_get(step, "behavior");
  const int pattern = zl_pattern_find(zl_json_string(json_object_get(spelled, "Regex")));
  bool invert;
  ZL_TRY(zl_json_flag(step, "invert", false, &invert));
  if (tokenizer->marks_spaces && has_pattern(step, " ") && !invert) return ZL_OK; // none is left
  if (pattern < 0) return zl_json_refuse("the Split pattern", spelled);
  // These patterns leave no gaps, so keeping only the matches is the same as isolating them.
  if (!zl_json_is_text(behavior, "Isolated") && !(invert && zl_json_is_text(behavior, "Removed")))
    return zl_json_refuse("the Split behavior", behavior);
  return add_splitter(tokenizer, pattern);
}

static zl_status read_pre_tokenizer(reader *self, const json_t *step) {
  zl_tokenizer *tokenizer = self->tokenizer;
  bool flag;
  if (tokenizer->bpe.is_byte_level)
    return zl_json_refuse_type("after ByteLevel, the pre_tokenizer", step);
  if (tokenizer->metaspace.is_used)
    return zl_json_refuse_type("after Metaspace, the pre_tokenizer", step);
  if (zl_json_has_type(step, "Metaspace")) return read_metaspace(step, &tokenizer->metaspace);
  if (zl_json_has_type(step, "Split")) return read_split(tokenizer, step);
  if (zl_json_has_type(step, "Digits")) {
    ZL_TRY(zl_json_flag(step, "individual_digits", false, &flag));
    return add_splitter(tokenizer, flag ? ZL_EACH_DIGIT : ZL_DIGIT_RUNS);
  }
  if (!zl_json_has_type(step, "ByteLevel")) return zl_json_refuse_type("the pre_tokenizer", step);
  tokenizer->bpe.is_byte_level = true;
  ZL_TRY(zl_json_flag(step, "add_prefix_space", true, &flag));
  if (flag) tokenizer->prefix_stage = tokenizer->splitter_count;
  ZL_TRY(zl_json_flag(step, "use_regex", true, &flag));
  return flag ? add_splitter(tokenizer, ZL_GPT2_WORDS) : ZL_OK;
}

// The steps of the two styles do not mix.
static zl_status check_style(const zl_tokenizer *tokenizer) {
  const char *problem = NULL;
  if (tokenizer->bpe.is_byte_level) {
    if (tokenizer->prepends_mark || tokenizer->marks_spaces)
      problem = "ByteLevel after Prepend or Replace";
  } else if (!tokenizer->metaspace.is_used && !tokenizer->marks_spaces) {
    problem =
        "a pre_tokenizer without ByteLevel or Metaspace, unless a normalizer replaces the spaces,";
  } else if (tokenizer->splitter_count > 0) {
    problem = "Digits or Split without ByteLevel";
  } else if (tokenizer->normalizes) {
    problem = "NFC without ByteLevel";
  }
  return problem ? zl_fail(ZL_INVALID, "%s is not supported", problem) : ZL_OK;
}

static decoder_stage stage_of(const json_t *step) {
  if (zl_json_has_type(step, "Metaspace")) return SPACES;
  if (zl_json_has_type(step, "Replace") && has_pattern(step, ZL_SPACE_MARK) &&
      has_text(step, "content", " "))
    return SPACES;
  if (zl_json_has_type(step, "ByteFallback")) return BYTES;
  if (zl_json_has_type(step, "Fuse")) return FUSED;
  const int64_t start = zl_json_id(json_object_get(step, "start")),
                stop = zl_json_id(json_object_get(step, "stop"));
  const bool strips = zl_json_has_type(step, "Strip") && has_text(step, "content", " ");
  return strips && (start == 0 || start == 1) && stop == 0 ? STRIPPED : NO_STAGE;
}

static zl_status read_decoder(reader *self, const json_t *step) {
  if (self->tokenizer->bpe.is_byte_level)
    return zl_json_has_type(step, "ByteLevel") ? ZL_OK : zl_json_refuse_type("the decoder", step);
  const decoder_stage stage = stage_of(step), previous = self->stage;
  if (stage == NO_STAGE) return zl_json_refuse("the decoder", step);
  if (stage <= previous || (stage > SPACES && previous == NO_STAGE) ||
      (stage == STRIPPED && previous != FUSED))
    return zl_json_refuse_type("in this order, the decoder", step);
  self->stage = stage;
  zl_decoder *decoder = &self->tokenizer->decoder;
  zl_metaspace metaspace = {0};
  if (zl_json_has_type(step, "Metaspace")) ZL_TRY(read_metaspace(step, &metaspace));
  if (stage == SPACES) decoder->drops_first_marks = metaspace.prefixing != ZL_PREFIX_NEVER;
  if (stage <= BYTES) decoder->keeps_byte_names = stage == SPACES;
  if (stage == STRIPPED) decoder->strips_space = zl_json_id(json_object_get(step, "start")) == 1;
  return ZL_OK;
}

static zl_status add_affix(const zl_tokenizer *tokenizer, const json_t *ids, zl_ids *affix) {
  enum { LONGEST_AFFIX = 256 };
  for (size_t i = 0; i < json_array_size(ids); i++) {
    const int64_t id = zl_json_id(json_array_get(ids, i));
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
  if (zl_json_has_type(step, "ByteLevel")) return ZL_OK; // it changes only offsets
  if (!zl_json_has_type(step, "TemplateProcessing") || self->has_template)
    return zl_json_refuse_type("the post_processor", step);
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
    const zl_string name =
        zl_json_string(json_object_get(json_object_get(item, "SpecialToken"), "id"));
    const json_t *token = json_object_get(json_object_get(step, "special_tokens"), name.bytes);
    const json_t *ids = json_object_get(token, "ids");
    if (!json_is_array(ids)) return zl_json_refuse("the post_processor's item", item);
    ZL_TRY(add_affix(tokenizer, ids, past_text ? &tokenizer->after : &tokenizer->before));
  }
  return past_text ? ZL_OK : zl_json_refuse("the post_processor's template", items);
}

zl_status zl_tokenizer_read_steps(zl_tokenizer *tokenizer, const json_t *top) {
  reader self = {.tokenizer = tokenizer};
  ZL_TRY(read_steps(&self, json_object_get(top, "normalizer"), "normalizers", read_normalizer));
  ZL_TRY(read_steps(&self, json_object_get(top, "pre_tokenizer"), "pretokenizers",
                    read_pre_tokenizer));
  ZL_TRY(check_style(tokenizer));
  return read_steps(&self, json_object_get(top, "decoder"), "decoders", read_decoder);
}

zl_status zl_tokenizer_read_post_processor(zl_tokenizer *tokenizer, const json_t *top) {
  reader self = {.tokenizer = tokenizer};
  return read_steps(&self, json_object_get(top, "post_processor"), "processors",
                    read_post_processor);
}
