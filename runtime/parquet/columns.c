#include "parquet/columns.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { DEEPEST = 100 };

// Dates, times and the like become text.
static duck_type printable_type(duck_type type) {
  if (type > DUCK_BOOLEAN && type <= DUCK_INTEGER) return DUCK_INTEGER;
  if (type > DUCK_INTEGER && type < DUCK_UBIGINT) return DUCK_BIGINT;
  if (type == DUCK_FLOAT || type == DUCK_DECIMAL) return DUCK_DOUBLE;
  const bool stays = type == DUCK_BOOLEAN || type == DUCK_UBIGINT || type == DUCK_DOUBLE ||
                     type == DUCK_BLOB || (type >= DUCK_LIST && type <= DUCK_MAP);
  return stays ? type : DUCK_VARCHAR;
}

column describe(const char *name, handle type, int depth) {
  if (depth > DEEPEST) stop("damaged", "a column is nested more than 100 deep");
  const char *alias = duck.logical_type_get_alias(type);
  column self = {name, printable_type(duck.get_type_id(type)), alias && !strcmp(alias, "JSON"), 0,
                 0};
  if (self.type < DUCK_LIST) return self;
  self.count = self.type == DUCK_STRUCT ? duck.struct_type_child_count(type) : 1;
  self.children = calloc(self.count + 1, sizeof *self.children);
  if (!self.children) stop("memory", "0");
  for (uint64_t i = 0; self.type == DUCK_STRUCT && i < self.count; i++) {
    self.children[i] = describe(duck.struct_type_child_name(type, i),
                                duck.struct_type_child_type(type, i), depth + 1);
  }
  if (self.type == DUCK_LIST)
    self.children[0] = describe("", duck.list_type_child_type(type), depth + 1);
  if (self.type == DUCK_MAP) {
    self.children[0] = (column){.type = DUCK_VARCHAR};
    self.children[1] = describe("", duck.map_type_value_type(type), depth + 1);
  }
  return self;
}

void write_quoted(FILE *sql, const char *text, char quote) {
  fputc(quote, sql);
  for (; *text; text++) {
    if (*text == quote) fputc(quote, sql);
    fputc(*text, sql);
  }
  fputc(quote, sql);
}

void write_type(FILE *sql, const column *self) {
  static const char *const names[] = {
      [DUCK_BOOLEAN] = "BOOLEAN",  [DUCK_INTEGER] = "INTEGER", [DUCK_BIGINT] = "BIGINT",
      [DUCK_UBIGINT] = "UBIGINT",  [DUCK_DOUBLE] = "DOUBLE",   [DUCK_VARCHAR] = "VARCHAR",
      [DUCK_BLOB] = "BLOB",        [DUCK_LIST] = "",           [DUCK_STRUCT] = "STRUCT(",
      [DUCK_MAP] = "MAP(VARCHAR, "};
  fputs(self->is_json ? "JSON" : names[self->type], sql);
  for (uint64_t i = 0; i < self->count; i++) {
    if (i > 0) fputs(", ", sql);
    if (self->type == DUCK_STRUCT) write_quoted(sql, self->children[i].name, '"');
    fputc(' ', sql);
    write_type(sql, &self->children[self->type == DUCK_MAP ? 1 : i]);
  }
  if (self->type >= DUCK_LIST) fputs(self->type == DUCK_LIST ? "[]" : ")", sql);
}

static void print_string(const char *bytes, size_t size) {
  putchar_unlocked('"');
  for (const char *end = bytes + size; bytes < end; bytes++) {
    if (*bytes == '"' || *bytes == '\\' || *bytes == '\n') {
      putchar_unlocked('\\');
      putchar_unlocked(*bytes == '\n' ? 'n' : *bytes);
    } else if ((uint8_t)*bytes < ' ') {
      printf("\\u%04x", *bytes);
    } else {
      putchar_unlocked(*bytes);
    }
  }
  putchar_unlocked('"');
}

static void print_text(const column *self, const duck_string *text) {
  const char *bytes =
      text->size <= DUCK_LONGEST_INLINE ? (const char *)text + sizeof text->size : text->pointer;
  if (!self->is_json) print_string(bytes, text->size);
  for (uint32_t i = 0; self->is_json && i < text->size; i++)
    putchar_unlocked(bytes[i] == '\n' ? ' ' : bytes[i]);
}

static void print_double(double number) {
  if (isfinite(number)) {
    printf("%.17e", number);
  } else {
    fputs(isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity", stdout);
  }
}

static bool is_null(handle vector, uint64_t row) {
  const uint64_t *validity = duck.vector_get_validity(vector);
  return validity && !(validity[row / 64] >> row % 64 & 1);
}

static void print_value(const column *self, handle vector, uint64_t row);

// A map is stored as a list of structs, of a key and a value.
static void print_items(const column *self, handle items, duck_list list) {
  const bool is_map = self->type == DUCK_MAP;
  putchar_unlocked(is_map ? '{' : '[');
  for (uint64_t i = list.offset; i < list.offset + list.length; i++) {
    if (i > list.offset) putchar_unlocked(',');
    print_value(&self->children[0], is_map ? duck.struct_vector_get_child(items, 0) : items, i);
    if (!is_map) continue;
    putchar_unlocked(':');
    print_value(&self->children[1], duck.struct_vector_get_child(items, 1), i);
  }
  putchar_unlocked(is_map ? '}' : ']');
}

static void print_value(const column *self, handle vector, uint64_t row) {
  const void *data = duck.vector_get_data(vector);
  if (is_null(vector, row)) {
    fputs("null", stdout);
  } else if (self->type == DUCK_BOOLEAN) {
    fputs(((const bool *)data)[row] ? "true" : "false", stdout);
  } else if (self->type == DUCK_INTEGER) {
    printf("%" PRId32, ((const int32_t *)data)[row]);
  } else if (self->type == DUCK_BIGINT) {
    printf("%" PRId64, ((const int64_t *)data)[row]);
  } else if (self->type == DUCK_UBIGINT) {
    printf("%" PRIu64, ((const uint64_t *)data)[row]);
  } else if (self->type == DUCK_DOUBLE) {
    print_double(((const double *)data)[row]);
  } else if (self->type == DUCK_STRUCT) {
    print_object(self, duck.struct_vector_get_child, vector, row);
  } else if (self->type >= DUCK_LIST) {
    print_items(self, duck.list_vector_get_child(vector), ((const duck_list *)data)[row]);
  } else {
    print_text(self, (const duck_string *)data + row);
  }
}

void print_object(const column *self, handle (*get)(handle, uint64_t), handle owner, uint64_t row) {
  putchar_unlocked('{');
  for (uint64_t i = 0, printed = 0; i < self->count; i++) {
    handle vector = get(owner, i);
    if (is_null(vector, row)) continue;
    if (printed++) putchar_unlocked(',');
    print_string(self->children[i].name, strlen(self->children[i].name));
    putchar_unlocked(':');
    print_value(&self->children[i], vector, row);
  }
  putchar_unlocked('}');
}
