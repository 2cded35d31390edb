// Reads a large JSON document from a file, a value at a time, since jansson's tree of a whole one
// takes many times its size. A bad document is ZL_INVALID, and the message has its line.
//
// A reader walks twice. The first walk is a survey, which keeps nothing and finds what the second
// will cost, so that the budget is asked once, for all of it. A survey's failure can be ignored,
// since the second walk gets no further.
#pragma once

#include <jansson.h>
#include <stdint.h>
#include <string.h>

#include "io/file.h"

// The most memory that jansson and Lua together take for this JSON, or for this part of some.
int64_t zl_json_cost(const char *text, int64_t size);

typedef struct zl_json_extent {
  int64_t size, cost;
} zl_json_extent;

// Set the fields before `at`, and `at` to `start`.
typedef struct zl_json_walk {
  const zl_file *file;
  int64_t start, end; // of the document in the file
  int64_t largest;    // value, in bytes
  size_t flags;       // jansson's
  bool is_survey;     // then a value of more than a few bytes is taken as null
  int64_t at;
  zl_json_extent last; // the value or key just passed
  zl_status failure;   // of a read
  int64_t window_start, window_size;
  char window[1 << 14];
} zl_json_walk;

// Must move the walk past one value. `key` is NULL in a list.
typedef zl_status zl_json_visit(void *context, zl_json_walk *walk, const json_t *key);

// The first byte of the next value, or -1.
int zl_json_peek(zl_json_walk *walk);

// Passes the next value, minding only its quotes and brackets.
zl_status zl_json_skip(zl_json_walk *walk);

// Parses the next value. The caller owns it.
zl_status zl_json_take(zl_json_walk *walk, json_t **value);

// Visits each member of the next value, whose `brackets` must be "{}" or "[]".
zl_status zl_json_each(zl_json_walk *walk, const char *brackets, zl_json_visit *visit,
                       void *context);

// Fails unless only white space is left.
zl_status zl_json_end(zl_json_walk *walk);

static inline bool zl_json_is_text(const json_t *json, const char *text) {
  return json_is_string(json) && strcmp(json_string_value(json), text) == 0;
}
