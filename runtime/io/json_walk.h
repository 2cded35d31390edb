// Reads a large JSON document a value at a time, since jansson's tree of a whole vocabulary would
// take several times the file's size. A bad document is ZL_INVALID, and the message has its line.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "base/status.h"

enum { ZL_LARGEST_JSON_VALUE = 4 << 20 };

typedef struct zl_json_walk {
  const char *text;
  int64_t size, at;
} zl_json_walk;

// Must move the walk past one value. `key` is a string in an object, and NULL in a list.
typedef zl_status zl_json_visit(void *context, zl_json_walk *walk, const json_t *key);

// Parses the next value, unless it has too many bytes. The caller owns it.
zl_status zl_json_take(zl_json_walk *walk, json_t **value);

// Visits each member of the next value, whose `brackets` must be "{}" or "[]".
zl_status zl_json_each(zl_json_walk *walk, const char *brackets, zl_json_visit *visit,
                       void *context);

// Fails unless only white space is left.
zl_status zl_json_end(zl_json_walk *walk);
