// The small values of a tokenizer.json.
#pragma once

#include "io/json_walk.h"
#include "io/unicode.h"

// Empty for anything but a string.
static inline zl_string zl_json_string(const json_t *json) {
  if (!json_is_string(json)) return (zl_string){"", 0};
  return (zl_string){json_string_value(json), (int64_t)json_string_length(json)};
}

static inline bool zl_json_is_absent(const json_t *json) {
  return !json || json_is_null(json);
}

static inline bool zl_json_has_type(const json_t *object, const char *type) {
  return zl_json_is_text(json_object_get(object, "type"), type);
}

static inline zl_status zl_json_refuse(const char *what, const json_t *value) {
  char *text = json_dumps(value, JSON_ENCODE_ANY);
  zl_set_message("%s %.300s is not supported", what, text ? text : "null");
  free(text);
  return ZL_INVALID;
}

static inline zl_status zl_json_refuse_type(const char *what, const json_t *object) {
  const json_t *type = json_object_get(object, "type");
  return zl_json_refuse(what, type ? type : object);
}

static inline zl_status zl_json_flag(const json_t *object, const char *key, bool fallback,
                                     bool *flag) {
  const json_t *value = json_object_get(object, key);
  *flag = zl_json_is_absent(value) ? fallback : json_is_true(value);
  if (zl_json_is_absent(value) || json_is_boolean(value)) return ZL_OK;
  return zl_fail(ZL_INVALID, "%s must be true or false", key);
}

static inline int64_t zl_json_id(const json_t *json) {
  return json_is_integer(json) ? json_integer_value(json) : -1;
}
