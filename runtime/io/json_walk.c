#include "io/json_walk.h"

#include <string.h>

#include "base/sizes.h"

static zl_status fail_here(const zl_json_walk *walk, const char *problem, const char *detail) {
  long long line = 1;
  for (int64_t i = 0; i < walk->at; i++) line += walk->text[i] == '\n';
  return zl_fail(ZL_INVALID, "line %lld: %s%s", line, problem, detail);
}

static void skip_spaces(zl_json_walk *walk) {
  while (walk->at < walk->size && walk->text[walk->at] && strchr(" \n\r\t", walk->text[walk->at]))
    walk->at++;
}

static bool accept(zl_json_walk *walk, char mark) {
  skip_spaces(walk);
  const bool found = walk->at < walk->size && walk->text[walk->at] == mark;
  walk->at += found;
  return found;
}

static zl_status expect(zl_json_walk *walk, char mark) {
  if (accept(walk, mark)) return ZL_OK;
  return fail_here(walk, "the JSON needs ", (char[]){'\'', mark, '\'', 0});
}

zl_status zl_json_take(zl_json_walk *walk, json_t **value) {
  skip_spaces(walk);
  json_error_t error;
  *value = json_loadb(walk->text + walk->at, zl_min(walk->size - walk->at, ZL_LARGEST_JSON_VALUE),
                      JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, &error);
  if (!*value && error.position >= ZL_LARGEST_JSON_VALUE)
    return fail_here(walk, "a value is past the limit of ",
                     zl_size_text(ZL_LARGEST_JSON_VALUE).chars);
  walk->at += error.position;
  return *value ? ZL_OK : fail_here(walk, "bad JSON: ", error.text);
}

zl_status zl_json_each(zl_json_walk *walk, const char *brackets, zl_json_visit *visit,
                       void *context) {
  ZL_TRY(expect(walk, brackets[0]));
  if (accept(walk, brackets[1])) return ZL_OK;
  do {
    json_t *key = NULL;
    zl_status status = ZL_OK;
    if (brackets[0] == '{') {
      ZL_TRY(zl_json_take(walk, &key));
      status = json_is_string(key) ? expect(walk, ':') : fail_here(walk, "a key is not text", "");
    }
    if (status == ZL_OK) status = visit(context, walk, key);
    json_decref(key);
    ZL_TRY(status);
  } while (accept(walk, ','));
  return expect(walk, brackets[1]);
}

zl_status zl_json_end(zl_json_walk *walk) {
  skip_spaces(walk);
  return walk->at == walk->size ? ZL_OK : fail_here(walk, "text follows the JSON", "");
}
