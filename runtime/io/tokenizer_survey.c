#include "io/tokenizer_survey.h"

#include "base/sizes.h"

typedef struct surveyor {
  zl_bpe_sizes sizes;
  zl_json_extent rest; // all but the vocabulary and the merges, which is parsed whole
  int64_t dearest;     // of the keys and values that are parsed and dropped
} surveyor;

static void note_dropped(surveyor *self, const zl_json_walk *walk) {
  self->dearest = zl_max(self->dearest, walk->last.cost);
}

static zl_status count_token(void *context, zl_json_walk *walk, const json_t *key) {
  (void)key;
  surveyor *self = context;
  self->sizes.spelling_bytes += walk->last.size;
  note_dropped(self, walk);
  json_t *value;
  ZL_TRY(zl_json_take(walk, &value));
  note_dropped(self, walk);
  const int64_t id = json_is_integer(value) ? json_integer_value(value) : -1;
  json_decref(value);
  if (id < 0 || id >= ZL_MOST_TOKENS) return ZL_INVALID;
  self->sizes.ids = zl_max(self->sizes.ids, id + 1);
  return ++self->sizes.tokens > ZL_MOST_TOKENS ? ZL_INVALID : ZL_OK;
}

static zl_status count_merge(void *context, zl_json_walk *walk, const json_t *key) {
  (void)key;
  surveyor *self = context;
  self->sizes.merges = zl_min(self->sizes.merges + 1, ZL_MOST_TOKENS);
  ZL_TRY(zl_json_skip(walk));
  note_dropped(self, walk);
  return ZL_OK;
}

static zl_status count_rest(surveyor *self, zl_json_walk *walk) {
  const zl_json_extent key = walk->last;
  self->rest.cost += key.cost + zl_json_cost(":,", 2);
  ZL_TRY(zl_json_skip(walk));
  self->rest.cost += walk->last.cost;
  self->rest.size += key.size + walk->last.size;
  return self->rest.size > walk->largest ? ZL_INVALID : ZL_OK;
}

static zl_status count_model(void *self, zl_json_walk *walk, const json_t *key) {
  if (zl_json_is_text(key, "vocab")) return zl_json_each(walk, "{}", count_token, self);
  if (zl_json_is_text(key, "merges")) return zl_json_each(walk, "[]", count_merge, self);
  return count_rest(self, walk);
}

static zl_status count_top(void *self, zl_json_walk *walk, const json_t *key) {
  if (zl_json_is_text(key, "model")) return zl_json_each(walk, "{}", count_model, self);
  return count_rest(self, walk);
}

zl_status zl_tokenizer_survey_file(zl_json_walk walk, zl_string listed,
                                   zl_tokenizer_survey *survey) {
  enum { SPLITTERS_COST = ZL_MIB, SHORTEST_ADDED_TOKEN = sizeof "{'content':'a'}" };
  surveyor self = {0};
  walk.is_survey = true;
  const zl_status status = zl_json_each(&walk, "{}", count_top, &self);
  if (status != ZL_OK && status != ZL_INVALID) return status;
  if (status == ZL_INVALID) note_dropped(&self, &walk);
  // Any of the rest may be added tokens, and a merge's two halves are joined among the spellings.
  self.rest.size += listed.size;
  self.rest.cost += zl_json_cost(listed.bytes, listed.size);
  const int64_t added = self.rest.size / SHORTEST_ADDED_TOKEN;
  self.sizes.ids += added;
  self.sizes.tokens += added;
  self.sizes.spelling_bytes += self.rest.size + zl_min(self.dearest, walk.largest);
  *survey = (zl_tokenizer_survey){
      self.sizes, zl_bpe_cost(self.sizes) + self.rest.cost + 2 * self.dearest + SPLITTERS_COST};
  return ZL_OK;
}
