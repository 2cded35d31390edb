// libcsv, set to read as Python and spreadsheets write: spaces are kept, and a quote inside a cell
// that does not start with one is text. A quoted cell that goes on after its closing quote stops
// the parser, since libcsv would otherwise join rows without a word.
#include <csv.h>

#include "base/library.h"
#include "native/io.h"

enum { LENIENT = CSV_REPALL_NL | CSV_STRICT_FINI, STRICT = LENIENT | CSV_STRICT };

typedef struct reader {
  struct csv_parser parser;
  __typeof__(csv_init) *start;
  __typeof__(csv_parse) *parse;
  __typeof__(csv_fini) *finish;
  __typeof__(csv_free) *close;
  int64_t line;
  lua_State *L; // with the list of results on top
  int count;
} reader;

static void release_reader(void *object) {
  reader *self = object;
  if (self->close) self->close(&self->parser);
  free(self);
}

static const zl_type reader_type = {"zlua.Csv", release_reader};

static int is_never_space(unsigned char byte) {
  (void)byte;
  return 0;
}

// csv(separator, has_quotes)
static int new_reader(lua_State *L) {
  const char separator = zl_string_argument(L, 1, "csv", "the separator")[0];
  const bool has_quotes = lua_toboolean(L, 2);
  zl_handle *handle = zl_push_handle(L, &reader_type);
  reader *self = handle->object = zl_allocate(1, sizeof *self);
  if (!self) return zl_return_failure(L, ZL_NO_MEMORY);
  const zl_symbol symbols[] = {{"csv_init", &self->start},
                               {"csv_parse", &self->parse},
                               {"csv_fini", &self->finish},
                               {"csv_free", &self->close},
                               {0}};
  if (zl_library_load("libcsv.so.3", symbols) != ZL_OK)
    return zl_return_failure(L, zl_fail(ZL_INVALID, "CSV and TSV need libcsv: %s", zl_message()));
  self->start(&self->parser, STRICT);
  self->parser.delim_char = separator;
  self->parser.quote_char = has_quotes ? '"' : 0xFF; // which UTF-8 never has
  self->parser.is_space = is_never_space;
  self->parser.blk_size = 1 << 16;
  self->line = 1;
  return 1;
}

static void add_cell(void *bytes, size_t size, void *context) {
  reader *self = context;
  for (size_t i = 0; i < size; i++) self->line += ((const char *)bytes)[i] == '\n';
  lua_pushlstring(self->L, size ? bytes : "", size);
  lua_rawseti(self->L, -2, ++self->count);
}

static void end_row(int terminator, void *context) {
  (void)terminator;
  reader *self = context;
  lua_pushnumber(self->L, (double)++self->line);
  lua_rawseti(self->L, -2, ++self->count);
}

static bool parse(reader *self, const char *at, const char *end) {
  while ((at += self->parse(&self->parser, at, end - at, add_cell, end_row, self)) < end) {
    if (self->parser.status != CSV_EPARSE)
      zl_raise_if(self->L, zl_fail(ZL_NO_MEMORY, "out of memory for CSV"));
    if (self->parser.quoted) return false;
    self->parser.options = LENIENT;
    at += self->parse(&self->parser, at, 1, add_cell, end_row, self);
    self->parser.options = STRICT;
  }
  return true;
}

// reader:feed(block), with "" at the end.
static int feed(lua_State *L) {
  reader *self = zl_object_argument(L, 1, &reader_type, "feed", "self");
  const char *block = zl_string_argument(L, 2, "feed", "the block");
  const size_t size = lua_objlen(L, 2);
  lua_newtable(L);
  self->L = L;
  self->count = 0;
  const bool is_sound = size > 0 ? parse(self, block, block + size)
                                 : self->finish(&self->parser, add_cell, end_row, self) == 0;
  lua_pushnumber(L, (double)self->parser.entry_pos);
  lua_pushboolean(L, is_sound);
  return 3;
}

static int close_reader(lua_State *L) {
  zl_release_now(luaL_checkudata(L, 1, reader_type.name));
  return 0;
}

void zl_open_csv(lua_State *L) {
  zl_add_type(L, &reader_type, (luaL_Reg[]){{"feed", feed}, {"close", close_reader}, {0}});
  zl_add_functions(L, (luaL_Reg[]){{"csv", new_reader}, {0}});
}
