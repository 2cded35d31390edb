// Finds the rows in JSON that arrives in blocks, and keeps none of it. A row is an object, which
// stands alone or in an array. It is checked only later, when it is decoded.
#pragma once

#include "io/json_walk.h"
#include "io/unicode.h"

// Start with `line` at 1, `by_line` and `longest` as wanted, and zeros.
typedef struct zl_json_rows {
  bool by_line; // a row outside an array ends with its line, and not with its closing brace
  int64_t longest, blanks; // the limit on white space in a line between rows, and its count
  enum { ZL_OUTSIDE_ARRAY, ZL_ARRAY_OPENED, ZL_AFTER_ROW, ZL_AFTER_COMMA } place;
  int64_t line;
  bool in_row, in_string, is_escaped;
  int64_t depth;
  // Of the latest row, as far as it has come. Its index is 0 outside an array.
  int64_t first_line, index;
  zl_json_extent extent;
} zl_json_rows;

// Moves `*at` past the next row or part of one, which is `*part`, and empty if the block has none.
// A block has whole characters. A failure is about `line`.
zl_status zl_json_rows_next(zl_json_rows *self, zl_string block, int64_t *at, zl_string *part);
