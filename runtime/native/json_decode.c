// JSON's text to Lua values, in one pass. Lua's strings end with a NUL, which stops every loop
// here.
#include <math.h>
#include <string.h>
#include <utf8proc.h>

#include "io/unicode.h"
#include "native/json.h"

typedef struct decoder {
  lua_State *L;
  const char *at, *end;
  bool is_exact; // otherwise tables are plain, null is nil, and numbers are finite
  bool is_float; // the value just read is a whole number with a point or an exponent
  const char *problem;
} decoder;

static bool fail(decoder *self, const char *problem) {
  self->problem = self->at >= self->end ? "the text ends too soon" : problem;
  return false;
}

static char peek(decoder *self) {
  while (*self->at == ' ' || *self->at == '\n' || *self->at == '\r' || *self->at == '\t')
    self->at++;
  return *self->at;
}

static bool accept(decoder *self, char mark) {
  const bool found = peek(self) == mark;
  self->at += found;
  return found;
}

static bool accept_word(decoder *self, const char *word) {
  const bool found = strncmp(self->at, word, strlen(word)) == 0;
  if (found) self->at += strlen(word);
  return found;
}

// The value of the \uXXXX at `at`, or -1.
static int32_t code_unit(const char *at) {
  if (at[0] != '\\' || at[1] != 'u') return -1;
  int32_t unit = 0;
  for (int i = 2; i < 6; i++) {
    const int letter = at[i] | 0x20;
    const bool is_digit = at[i] >= '0' && at[i] <= '9';
    if (!is_digit && (letter < 'a' || letter > 'f')) return -1;
    unit = 16 * unit + (is_digit ? at[i] - '0' : letter - 'a' + 10);
  }
  return unit;
}

static bool unescape(decoder *self, char **out) {
  static const char written[] = "\"\\/bfnrt", meant[] = "\"\\/\b\f\n\r\t";
  const char *simple = memchr(written, self->at[1], sizeof written - 1);
  if (simple) {
    *(*out)++ = meant[simple - written];
    self->at += 2;
    return true;
  }
  int32_t point = code_unit(self->at);
  if (point < 0) return fail(self, "a string has an unknown escape");
  if (point >= 0xD800 && point < 0xE000) {
    const int32_t low = point < 0xDC00 ? code_unit(self->at + 6) : -1;
    if (low < 0xDC00 || low >= 0xE000) return fail(self, "a string has half a surrogate pair");
    point = 0x10000 + ((point - 0xD800) << 10) + (low - 0xDC00);
    self->at += 6;
  }
  self->at += 6;
  *out += utf8proc_encode_char(point, (uint8_t *)*out);
  return true;
}

static bool read_string(decoder *self) {
  const char *start = ++self->at;
  bool has_escape = false;
  for (; *self->at != '"'; self->at++) {
    if (*self->at == '\\') has_escape = true, self->at++;
    if (*self->at == '\n') return fail(self, "a string is not closed on its line");
    if ((uint8_t)*self->at < ' ') return fail(self, "a string has a bare control character");
  }
  const char *stop = self->at;
  self->at = start + zl_utf8_valid_size((zl_string){start, stop - start});
  if (self->at < stop) return fail(self, "a string is not valid UTF-8");
  if (has_escape) {
    char small[4096];
    const bool is_small = (size_t)(stop - start) <= sizeof small;
    char *bytes = is_small ? small : lua_newuserdata(self->L, stop - start), *out = bytes;
    for (self->at = start; self->at < stop;) {
      if (*self->at != '\\') {
        *out++ = *self->at++;
      } else if (!unescape(self, &out)) {
        return false;
      }
    }
    lua_pushlstring(self->L, bytes, out - bytes);
    if (!is_small) lua_remove(self->L, -2);
  } else {
    lua_pushlstring(self->L, start, stop - start);
  }
  self->at = stop + 1;
  return true;
}

static bool accept_digits(decoder *self) {
  const char *start = self->at;
  while (*self->at >= '0' && *self->at <= '9') self->at++;
  return self->at > start;
}

static bool read_number(decoder *self) {
  enum { EXACT_DIGITS = 15 };
  const char *start = self->at;
  const bool is_negative = accept_word(self, "-");
  if (!accept_word(self, "0") && !accept_digits(self)) return fail(self, "a value is needed");
  const char *whole_end = self->at;
  if (accept_word(self, ".") && !accept_digits(self)) return fail(self, "a digit is needed");
  if (accept_word(self, "e") || accept_word(self, "E")) {
    self->at += *self->at == '+' || *self->at == '-';
    if (!accept_digits(self)) return fail(self, "a digit is needed");
  }
  double number = 0;
  if (self->at == whole_end && whole_end - start <= EXACT_DIGITS) {
    for (const char *at = start + is_negative; at < whole_end; at++)
      number = 10 * number + (*at - '0');
    if (is_negative) number = -number;
  } else { // Lua's conversion, unlike strtod, does not depend on the host's locale
    lua_pushlstring(self->L, start, self->at - start);
    const bool is_converted = lua_isnumber(self->L, -1);
    number = lua_tonumber(self->L, -1);
    lua_pop(self->L, 1);
    if (!is_converted || (!self->is_exact && isinf(number)))
      return fail(self, "a number is out of range");
    self->is_float = self->at > whole_end && number == floor(number);
  }
  lua_pushnumber(self->L, number);
  return true;
}

static bool read_value(decoder *self, int depth);

static bool read_key(decoder *self) {
  if (peek(self) != '"') return fail(self, "a key in double quotes is needed");
  return read_string(self) && (accept(self, ':') || fail(self, "':' is needed"));
}

static bool read_members(decoder *self, bool is_object, int depth) {
  lua_State *L = self->L;
  if (depth > ZL_JSON_DEEPEST) return fail(self, "it is nested more than 100 deep");
  luaL_checkstack(L, LUA_MINSTACK, "JSON");
  if (self->is_exact) {
    (is_object ? zl_json_push_object : zl_json_push_list)(L, 2);
  } else {
    lua_newtable(L);
  }
  const int table = lua_gettop(L);
  const char closing = is_object ? '}' : ']';
  self->at++;
  if (accept(self, closing)) return true;
  for (int count = 1;; count++) {
    if (!is_object) lua_pushinteger(L, count);
    if (is_object && !read_key(self)) return false;
    lua_pushvalue(L, -1);
    if (!read_value(self, depth + 1)) return false;
    lua_settable(L, table);
    if (self->is_float && self->is_exact) zl_json_mark_float(L, table);
    lua_settop(L, table);
    self->is_float = false;
    if (accept(self, closing)) return true;
    if (!accept(self, ','))
      return fail(self, is_object ? "',' or '}' is needed" : "',' or ']' is needed");
  }
}

static bool read_word(decoder *self) {
  if (accept_word(self, "true")) {
    lua_pushboolean(self->L, true);
  } else if (accept_word(self, "false")) {
    lua_pushboolean(self->L, false);
  } else if (accept_word(self, "null")) {
    (self->is_exact ? zl_json_push_null : lua_pushnil)(self->L);
  } else if (self->is_exact && accept_word(self, "NaN")) {
    lua_pushnumber(self->L, NAN);
  } else if (self->is_exact && accept_word(self, "Infinity")) {
    lua_pushnumber(self->L, INFINITY);
  } else if (self->is_exact && accept_word(self, "-Infinity")) {
    lua_pushnumber(self->L, -INFINITY);
  } else {
    return read_number(self);
  }
  return true;
}

static bool read_value(decoder *self, int depth) {
  const char first = peek(self);
  if (first == '{' || first == '[') return read_members(self, first == '{', depth);
  if (first == '"') return read_string(self);
  return first >= '0' && first <= '9' ? read_number(self) : read_word(self);
}

static bool read_document(decoder *self) {
  accept_word(self, "\xEF\xBB\xBF");
  if (!self->is_exact && peek(self) != '{' && peek(self) != '[')
    return fail(self, "'{' or '[' is needed");
  if (!read_value(self, 1)) return false;
  peek(self);
  return self->at == self->end || fail(self, "text follows the JSON");
}

// json_decode(text, is_exact)
int zl_json_decode(lua_State *L) {
  enum { MOST_SHOWN = 16 };
  const char *text = zl_string_argument(L, 1, "json_decode", "the text");
  decoder self = {L, text, text + lua_objlen(L, 1), .is_exact = lua_toboolean(L, 2)};
  if (read_document(&self)) return 1;
  long long line = 1;
  for (const char *at = text; at < self.at; at++) line += *at == '\n';
  int shown = 0;
  while (shown < MOST_SHOWN && self.at[shown] >= ' ' && self.at[shown] <= '~') shown++;
  zl_set_message("line %lld: %s", line, self.problem);
  if (shown > 0) zl_set_message("%s, at '%.*s'", zl_message(), shown, self.at);
  return zl_return_failure(L, ZL_INVALID);
}
