// Lua values to JSON's text. Numbers that JSON cannot hold become null.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/sizes.h"
#include "io/unicode.h"
#include "native/json.h"

typedef struct encoder {
  zl_bytes text;
  int indent;
  bool is_exact; // otherwise a list's other keys are left out
} encoder;

static void release_encoder(void *object) {
  encoder *self = object;
  free(self->text.items);
  free(self);
}

// Owns the text while Lua may raise.
const zl_type zl_json_text_type = {"zlua.Json", release_encoder};

static zl_status put(encoder *self, const char *bytes, int64_t size) {
  if (self->text.count + size > ZL_GIB)
    return zl_fail(ZL_INVALID, "the JSON is past the limit of 1 GiB");
  return zl_bytes_append(&self->text, (zl_string){bytes, size});
}

static zl_status put_word(encoder *self, const char *word) {
  return put(self, word, (int64_t)strlen(word));
}

static zl_status put_string(encoder *self, const char *bytes, int64_t size) {
  static const char written[] = "\"\\bfnrt", meant[] = "\"\\\b\f\n\r\t";
  if (zl_utf8_valid_size((zl_string){bytes, size}) < size)
    return zl_fail(ZL_INVALID, "JSON cannot hold text that is not UTF-8");
  ZL_TRY(put_word(self, "\""));
  int64_t done = 0;
  for (int64_t i = 0; i < size; i++) {
    if ((uint8_t)bytes[i] >= ' ' && bytes[i] != '"' && bytes[i] != '\\') continue;
    const char *simple = memchr(meant, bytes[i], sizeof meant - 1);
    char escape[8] = {'\\'};
    if (simple) escape[1] = written[simple - meant];
    if (!simple) snprintf(escape, sizeof escape, "\\u%04x", (uint8_t)bytes[i]);
    ZL_TRY(put(self, bytes + done, i - done));
    ZL_TRY(put_word(self, escape));
    done = i + 1;
  }
  ZL_TRY(put(self, bytes + done, size - done));
  return put_word(self, "\"");
}

// In the fewest digits, from 15, that read back exactly.
static zl_status put_number(encoder *self, double number, bool is_float) {
  if (!isfinite(number)) return put_word(self, "null");
  char digits[40];
  if (number == floor(number) && fabs(number) <= 0x1p53) {
    snprintf(digits, sizeof digits, is_float ? "%.0f.0" : "%.0f", is_float ? number : number + 0.0);
    return put_word(self, digits);
  }
  for (int precision = 15; precision <= 17; precision++) {
    snprintf(digits, sizeof digits, "%.*g", precision, number);
    if (strtod(digits, NULL) == number) break;
  }
  char *comma = strchr(digits, ','); // of the host's locale
  if (comma) *comma = '.';
  return put_word(self, digits);
}

static zl_status put_break(encoder *self, int depth) {
  if (self->indent > 0) ZL_TRY(put_word(self, "\n"));
  for (int i = 0; i < depth * self->indent; i++) ZL_TRY(put_word(self, " "));
  return ZL_OK;
}

// The last key of a table that has only positions, of which at most half are holes, or else -1.
static int list_length(lua_State *L, int table) {
  double last = 0;
  int count = 0;
  for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1), count++) {
    const double key = lua_type(L, -2) == LUA_TNUMBER ? lua_tonumber(L, -2) : 0;
    last = key >= 1 && key == floor(key) ? fmax(last, key) : INFINITY;
  }
  return last <= fmax(2.0 * count, (double)lua_objlen(L, table)) ? (int)last : -1;
}

static zl_status put_value(encoder *self, lua_State *L, int depth, bool is_float);

static zl_status put_table(encoder *self, lua_State *L, int depth) {
  if (depth >= ZL_JSON_DEEPEST)
    return zl_fail(ZL_INVALID, "JSON cannot hold a cycle, or tables nested more than %d deep",
                   ZL_JSON_DEEPEST);
  luaL_checkstack(L, LUA_MINSTACK, "JSON");
  const int table = lua_gettop(L), keys = table + 1;
  const bool is_object = zl_json_push_keys(L, table) &&
                         (lua_objlen(L, keys) > 0 || zl_json_shape_of(L, table) != ZL_JSON_LIST);
  int count = (int)lua_objlen(L, is_object ? keys : table);
  if (!is_object && (self->is_exact || count == 0)) count = list_length(L, table);
  if (count < 0)
    return zl_fail(ZL_INVALID,
                   "JSON cannot hold a table unless its keys are all strings, or 1 to n");
  ZL_TRY(put_word(self, is_object ? "{" : "["));
  for (int i = 1; i <= count; i++) {
    if (i > 1) ZL_TRY(put_word(self, self->indent > 0 ? "," : ", "));
    ZL_TRY(put_break(self, depth + 1));
    lua_pushinteger(L, i);
    if (is_object) {
      lua_rawget(L, keys);
      ZL_TRY(put_value(self, L, depth, false));
      ZL_TRY(put_word(self, ": "));
    }
    lua_pushvalue(L, -1);
    const bool is_float = zl_json_is_float(L, table);
    lua_rawget(L, table);
    ZL_TRY(put_value(self, L, depth + 1, is_float));
    lua_settop(L, keys);
  }
  if (count > 0) ZL_TRY(put_break(self, depth));
  return put_word(self, is_object ? "}" : "]");
}

// The value on top of the stack.
static zl_status put_value(encoder *self, lua_State *L, int depth, bool is_float) {
  const int type = lua_type(L, -1);
  if (type == LUA_TSTRING) return put_string(self, lua_tostring(L, -1), (int64_t)lua_objlen(L, -1));
  if (type == LUA_TNUMBER) return put_number(self, lua_tonumber(L, -1), is_float);
  if (type == LUA_TBOOLEAN) return put_word(self, lua_toboolean(L, -1) ? "true" : "false");
  if (type == LUA_TTABLE) return put_table(self, L, depth);
  if (type == LUA_TNIL || zl_json_is_null(L, lua_gettop(L))) return put_word(self, "null");
  return zl_fail(ZL_INVALID, "JSON cannot hold a %s", lua_typename(L, type));
}

// json_encode(value, indent, is_exact)
int zl_json_encode(lua_State *L) {
  zl_look(L);
  const int indent = (int)luaL_optinteger(L, 2, 0) & 31;
  const bool is_exact = lua_toboolean(L, 3);
  lua_settop(L, 1);
  zl_handle *owner = zl_push_handle(L, &zl_json_text_type);
  encoder *self = owner->object = zl_allocate(1, sizeof *self);
  if (!self) return zl_return_failure(L, ZL_NO_MEMORY);
  *self = (encoder){.indent = indent, .is_exact = is_exact};
  lua_pushvalue(L, 1);
  const zl_status status = put_value(self, L, 0, false);
  if (status == ZL_OK) lua_pushlstring(L, self->text.items, self->text.count);
  zl_release_now(owner);
  return status == ZL_OK ? 1 : zl_return_failure(L, status);
}
