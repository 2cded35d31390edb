#include "io/json_rows.h"

#include "base/sizes.h"

static void begin_row(zl_json_rows *self) {
  const bool in_array = self->place != ZL_OUTSIDE_ARRAY;
  self->index = in_array ? self->index + 1 : 0;
  if (in_array) self->place = ZL_AFTER_ROW;
  self->in_row = true;
  self->in_string = self->is_escaped = false;
  self->depth = self->blanks = 0;
  self->first_line = self->line;
  self->extent = (zl_json_extent){0};
}

static zl_status seek_row(zl_json_rows *self, zl_string block, int64_t *at) {
  for (; *at < block.size; ++*at) {
    const char byte = block.bytes[*at];
    if (byte == '\n' || byte == ' ' || byte == '\t' || byte == '\r') {
      self->line += byte == '\n';
      self->blanks = byte == '\n' ? 0 : self->blanks + 1;
      if (self->blanks > self->longest)
        return zl_fail(ZL_INVALID, "the line is past the limit of %s",
                       zl_size_text(self->longest).chars);
    } else if (block.size - *at >= 3 && memcmp(block.bytes + *at, "\xEF\xBB\xBF", 3) == 0) {
      *at += 2; // files that were joined keep their marks
    } else if (byte == ']' && (self->place == ZL_ARRAY_OPENED || self->place == ZL_AFTER_ROW)) {
      self->place = ZL_OUTSIDE_ARRAY;
    } else if (self->place == ZL_AFTER_ROW) {
      if (byte != ',') return zl_fail(ZL_INVALID, "bad JSON: ',' or ']' is needed after a row");
      self->place = ZL_AFTER_COMMA;
    } else if (byte == '[' && self->place == ZL_OUTSIDE_ARRAY) {
      self->place = ZL_ARRAY_OPENED;
    } else if (byte == '{') {
      begin_row(self);
      return ZL_OK;
    } else if (byte == ']' && self->place == ZL_AFTER_COMMA) {
      return zl_fail(ZL_INVALID, "bad JSON: a comma follows the last row");
    } else {
      return zl_fail(ZL_INVALID, "each %s must be one JSON object, in braces",
                     self->by_line ? "line" : "row");
    }
  }
  return ZL_OK;
}

static void pass_line(zl_json_rows *self, zl_string block, int64_t *at) {
  const char *newline = memchr(block.bytes + *at, '\n', block.size - *at);
  *at = newline ? newline - block.bytes : block.size;
  self->in_row = !newline;
}

// A string that is open at the end of its line ends the row too, which the decoder then refuses.
static void pass_object(zl_json_rows *self, zl_string block, int64_t *at) {
  while (self->in_row && *at < block.size) {
    const char byte = block.bytes[(*at)++];
    self->line += byte == '\n';
    if (self->in_string) {
      self->in_row = byte != '\n';
      self->in_string = self->is_escaped || byte != '"';
      self->is_escaped = !self->is_escaped && byte == '\\';
    } else {
      self->in_string = byte == '"';
      self->depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
      self->in_row = self->depth > 0;
    }
  }
}

zl_status zl_json_rows_next(zl_json_rows *self, zl_string block, int64_t *at, zl_string *part) {
  if (!self->in_row) ZL_TRY(seek_row(self, block, at));
  const int64_t start = *at;
  if (self->in_row) (self->by_line && self->index == 0 ? pass_line : pass_object)(self, block, at);
  *part = zl_string_part(block, start, *at);
  self->extent.size += part->size;
  self->extent.cost += zl_json_cost(part->bytes, part->size);
  return ZL_OK;
}
