#include "cli/repl.h"

#include <lauxlib.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/call.h"
#include "cli/job.h"

// Pushes the input up to and including `last` (EOF for all of it), or nil if none is left.
static void push_input(lua_State *L, const char *prompt, int last) {
  if (cli_job_rank() == 0) {
    fputs(prompt, stdout);
    fflush(stdout);
    luaL_Buffer text;
    luaL_buffinit(L, &text);
    for (int byte; (byte = getchar()) != EOF;) {
      luaL_addchar(&text, byte);
      if (byte == last) break;
    }
    luaL_pushresult(&text);
    if (lua_objlen(L, -1) == 0) {
      lua_pop(L, 1);
      lua_pushnil(L);
    }
  }
  cli_job_share(L);
}

// Pushes the function that `prefix` and the text at `index` compile to, or the error.
static int compile(lua_State *L, const char *prefix, int index) {
  lua_pushstring(L, prefix);
  lua_pushvalue(L, index);
  lua_concat(L, 2);
  int status = luaL_loadbuffer(L, lua_tostring(L, -1), lua_objlen(L, -1), "=stdin");
  lua_remove(L, -2);
  return status;
}

int cli_load_stdin(lua_State *L) {
  push_input(L, "", EOF);
  int status = lua_isnil(L, -1) ? luaL_loadstring(L, "") : compile(L, "", lua_gettop(L));
  lua_remove(L, -2);
  return status;
}

static bool is_unfinished(lua_State *L, int status) {
  static const char ending[] = "'<eof>'";
  if (status != LUA_ERRSYNTAX) return false;
  size_t size;
  const char *message = lua_tolstring(L, -1, &size);
  return size >= strlen(ending) && strcmp(message + size - strlen(ending), ending) == 0;
}

// Reads lines until the text on top of the stack is an expression or a statement, or never can be.
// Pushes its function or its error.
static int read_chunk(lua_State *L) {
  int text = lua_gettop(L);
  for (;;) {
    int status = compile(L, "return ", text);
    if (status == LUA_OK) return status;
    bool unfinished = is_unfinished(L, status);
    status = compile(L, "", text);
    if (status == LUA_OK || !(unfinished || is_unfinished(L, status))) return status;
    lua_pushvalue(L, text);
    push_input(L, ">> ", '\n');
    if (lua_isnil(L, -1)) {
      lua_pop(L, 2);
      return status;
    }
    lua_concat(L, 2);
    lua_replace(L, text);
    lua_settop(L, text);
  }
}

// Returns its arguments as print would show them, or nothing if there are none.
static int join_values(lua_State *L) {
  int count = lua_gettop(L);
  for (int i = 1; i <= count; i++) {
    lua_pushstring(L, i > 1 ? "\t" : "");
    lua_getglobal(L, "tostring");
    lua_pushvalue(L, i);
    lua_call(L, 1, 1);
    lua_concat(L, i > 1 ? 3 : 2);
  }
  return count > 0;
}

void cli_repl(lua_State *L) {
  int base = lua_gettop(L);
  for (;; lua_settop(L, base)) {
    push_input(L, "> ", '\n');
    if (lua_isnil(L, -1)) break;
    int status = read_chunk(L);
    int chunk = lua_gettop(L);
    if (status == LUA_OK) status = cli_call(L, 0, LUA_MULTRET);
    if (status == LUA_OK) {
      luaL_checkstack(L, 2, "too many results");
      lua_pushcfunction(L, join_values);
      lua_insert(L, chunk);
      status = cli_call(L, lua_gettop(L) - chunk, 1);
    }
    size_t size;
    const char *text = lua_tolstring(L, -1, &size);
    if (!cli_job_show(text, size, status != LUA_OK)) cli_job_fail(L, EXIT_FAILURE, text);
  }
  lua_settop(L, base);
  if (cli_job_rank() == 0) putchar('\n');
}
