// The prompt itself is lua/zlua/repl/. This is its zlua.ReplHost.
#include "cli/repl.h"

#include <lauxlib.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/job.h"
#include "cli/link.h"
#include "cli/signals.h"
#include "embed/embedded.h"

#define WATCHER_KEY "zlua.repl.watcher"

int cli_load_stdin(lua_State *L) {
  luaL_Buffer text;
  luaL_buffinit(L, &text);
  for (int byte; cli_job_rank() == 0 && (byte = getchar()) != EOF;) luaL_addchar(&text, byte);
  luaL_pushresult(&text);
  cli_job_share(L, 0);
  int status = luaL_loadbuffer(L, lua_tostring(L, -1), lua_objlen(L, -1), "=stdin");
  lua_remove(L, -2);
  return status;
}

static char *complete(void *context, const char *before) {
  lua_State *L = context;
  lua_pushvalue(L, 2);
  lua_pushstring(L, before);
  char *answer = lua_pcall(L, 1, 1, 0) == LUA_OK ? strdup(lua_tostring(L, -1)) : NULL;
  lua_pop(L, 1);
  return answer;
}

static int read_line(lua_State *L) {
  cli_text line = cli_link_read_line(luaL_checkstring(L, 1), complete, L);
  lua_pushstring(L, line.kind == CLI_LINE ? "line" : line.kind == CLI_END ? "end" : "cancelled");
  lua_pushlstring(L, line.bytes ? line.bytes : "", line.size);
  free(line.bytes);
  return 2;
}

static int share(lua_State *L) {
  int root = luaL_checkint(L, 2);
  luaL_checkstring(L, 1);
  lua_settop(L, 1);
  cli_job_share(L, root);
  return 1;
}

static int fail(lua_State *L) {
  cli_job_fail(L, EXIT_FAILURE, luaL_checkstring(L, 1));
}

static void on_line(lua_State *L, lua_Debug *event) {
  (void)event;
  lua_getfield(L, LUA_REGISTRYINDEX, WATCHER_KEY);
  lua_pushinteger(L, cli_signals_interrupts());
  lua_call(L, 1, 1);
  if (lua_toboolean(L, -1)) lua_error(L);
  lua_pop(L, 1);
}

static lua_State *watched;

static void set_hook(void) {
  lua_sethook(watched, on_line, LUA_MASKLINE, 0);
}

static int watch(lua_State *L) {
  lua_settop(L, 1);
  lua_setfield(L, LUA_REGISTRYINDEX, WATCHER_KEY);
  watched = L;
  cli_signals_prompt(set_hook);
  if (lua_gethook(L) == on_line) lua_sethook(L, NULL, 0, 0);
  return 0;
}

static int offer(lua_State *L) {
  cli_job_offer(luaL_checknumber(L, 1));
  return 0;
}

static int greatest(lua_State *L) {
  double number;
  if (!cli_job_greatest(luaL_checknumber(L, 1), &number)) return 0;
  lua_pushnumber(L, number);
  return 1;
}

static int sources(lua_State *L) {
  lua_newtable(L);
  for (const zl_embedded_module *module = zl_embedded_modules; module->name; module++) {
    lua_pushlstring(L, module->source, module->size);
    lua_setfield(L, -2, module->path);
  }
  return 1;
}

void cli_repl(lua_State *L) {
  static const luaL_Reg host[] = {
      {"read_line", read_line}, {"share", share},       {"fail", fail},       {"watch", watch},
      {"offer", offer},         {"greatest", greatest}, {"sources", sources}, {0},
  };
  lua_getglobal(L, "require");
  lua_pushliteral(L, "zlua.repl");
  lua_call(L, 1, 1);
  luaL_newlib(L, host);
  lua_call(L, 1, 0);
  cli_signals_prompt(NULL);
}
