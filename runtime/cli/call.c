#include "cli/call.h"

#include <lauxlib.h>
#include <string.h>

static int describe_error(lua_State *L) {
  if (luaL_callmeta(L, 1, "__tostring") && lua_isstring(L, -1)) {
    if (lua_istable(L, 1)) return 1;
  } else if (lua_isstring(L, 1)) {
    lua_pushvalue(L, 1);
  } else {
    lua_pushfstring(L, "(the error is a %s value)", luaL_typename(L, 1));
  }
  luaL_traceback(L, L, lua_tostring(L, -1), 1);
  // The last frame is the executable itself.
  const char *text = lua_tostring(L, -1);
  const char *last_frame = strrchr(text, '\n');
  if (last_frame && strstr(last_frame, "[C]: at"))
    lua_pushlstring(L, text, (size_t)(last_frame - text));
  return 1;
}

int cli_call(lua_State *L, int argument_count, int result_count) {
  int handler = lua_gettop(L) - argument_count;
  lua_pushcfunction(L, describe_error);
  lua_insert(L, handler);
  int status = lua_pcall(L, argument_count, result_count, handler);
  lua_remove(L, handler);
  return status;
}
