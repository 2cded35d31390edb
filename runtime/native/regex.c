// Regular expressions on short names.
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "native/native.h"

enum { MOST_STEPS = 100000 }; // for one name

// Sets the results, in the table on top of the stack. Returns 0, or PCRE2's error.
static int match_each(lua_State *L, const pcre2_code *code, int count) {
  pcre2_match_data *data = pcre2_match_data_create(1, NULL);
  pcre2_match_context *context = pcre2_match_context_create(NULL);
  int error = data && context ? pcre2_set_match_limit(context, MOST_STEPS) : PCRE2_ERROR_NOMEMORY;
  for (int i = 1; i <= count && error == 0; i++) {
    lua_rawgeti(L, 2, i);
    size_t size = 0;
    const char *name = lua_type(L, -1) == LUA_TSTRING ? lua_tolstring(L, -1, &size) : "";
    const int found = pcre2_match(code, (PCRE2_SPTR)name, size, 0, PCRE2_ANCHORED, data, context);
    if (found < PCRE2_ERROR_NOMATCH) error = found;
    lua_pop(L, 1);
    lua_pushboolean(L, found >= 0);
    lua_rawseti(L, -2, i);
  }
  pcre2_match_context_free(context);
  pcre2_match_data_free(data);
  return error;
}

// match_starts(pattern, names) returns whether it matches at the start of each, or nil and why not.
static int match_starts(lua_State *L) {
  size_t size = 0;
  const char *pattern = luaL_checklstring(L, 1, &size);
  luaL_checktype(L, 2, LUA_TTABLE);
  const int count = (int)lua_objlen(L, 2);
  lua_createtable(L, count, 0); // at full size, so that nothing can raise while PCRE2 holds memory
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, size, PCRE2_UTF, &error, &offset, NULL);
  if (code) error = match_each(L, code, count);
  pcre2_code_free(code);
  if (error == 0) return 1;
  PCRE2_UCHAR message[200];
  pcre2_get_error_message(error, message, sizeof message);
  lua_pushnil(L);
  lua_pushstring(L, (const char *)message);
  return 2;
}

void zl_open_regex(lua_State *L) {
  zl_add_functions(L, (luaL_Reg[]){{"match_starts", match_starts}, {0}});
}
