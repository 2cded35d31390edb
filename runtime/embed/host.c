// The way in from the host program, and what zlua's Lua modules may ask of that program.
#include "embed/host.h"

#include <mpi.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/shipped.h"

static const char entry_key[] = "zlua.entry", handler_key[] = "zlua.handler";
static char clean_exit; // its address is the error that os.exit(0) raises

static _Thread_local char last_error[2 * ZL_MESSAGE_SIZE];

const char *zl_last_error(void) {
  return last_error;
}

int zl_host_fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  return ZL_HOST_FAILED;
}

int zl_host_exit(lua_State *L) {
  const int status = lua_isboolean(L, 1) ? !lua_toboolean(L, 1) : luaL_optint(L, 1, 0);
  if (status != 0) zl_error(L, "the script exited with status %d", status);
  lua_pushlightuserdata(L, &clean_exit);
  return lua_error(L);
}

static int describe_error(lua_State *L) {
  if (lua_touserdata(L, 1) == &clean_exit) return 1;
  if (luaL_callmeta(L, 1, "__tostring") && lua_isstring(L, -1)) return 1;
  lua_settop(L, 1);
  if (!lua_isstring(L, 1)) lua_pushfstring(L, "(the error is a %s value)", luaL_typename(L, 1));
  lua_Debug frame;
  if (!lua_getstack(L, 2, &frame)) return 1; // no Lua was running
  luaL_traceback(L, L, lua_tostring(L, -1), 1);
  return 1;
}

typedef struct request {
  zl_host_body *body;
  void *context;
} request;

static int entry(lua_State *L) {
  const request *asked = lua_touserdata(L, 1);
  lua_remove(L, 1);
  zl_enter(L);
  const int result_count = asked->body(L, asked->context);
  ZL_CHECK(L, zl_exports_synchronize(zl_look(L)->exports));
  return result_count;
}

// The two functions wait in the registry, since making one may raise.
int zl_host_enter(lua_State *L, zl_host_body *body, void *context, int index) {
  if (!L) return zl_host_fail("the Lua state is NULL");
  if (!lua_checkstack(L, 4)) return zl_host_fail("the Lua stack is full");
  const int top = lua_gettop(L);
  zl_binding *binding = zl_find_binding(L);
  lua_getfield(L, LUA_REGISTRYINDEX, handler_key);
  lua_getfield(L, LUA_REGISTRYINDEX, entry_key);
  if (lua_isnil(L, -1)) {
    lua_settop(L, top);
    return zl_host_fail("zlua is not open in this Lua state; call zl_open first");
  }
  request asked = {body, context};
  lua_pushlightuserdata(L, &asked);
  if (index) lua_pushvalue(L, index < 0 && index > LUA_REGISTRYINDEX ? top + 1 + index : index);
  binding->host_calls++;
  int failure = lua_pcall(L, index ? 2 : 1, LUA_MULTRET, top + 1);
  binding->host_calls--;
  lua_remove(L, top + 1);
  if (!failure) return 0;
  const bool exited = lua_touserdata(L, -1) == &clean_exit;
  failure = zl_host_fail("%s", exited ? "the script called os.exit" : lua_tostring(L, -1));
  lua_settop(L, top);
  return exited ? ZL_HOST_EXITED : failure;
}

// notify(text, is_progress)
static int notify(lua_State *L) {
  const zl_host *host = &zl_look(L)->host;
  const char *text = luaL_checkstring(L, 1);
  if (host->notify)
    host->notify(host->context, text, lua_toboolean(L, 2) ? ZL_NOTICE_PROGRESS : ZL_NOTICE_INFO);
  return 0;
}

static int shipped(lua_State *L) {
  char path[PATH_MAX];
  lua_pushstring(L, zl_shipped_path(luaL_checkstring(L, 1), path) ? path : NULL);
  return 1;
}

static int mpi_version(lua_State *L) {
  char text[MPI_MAX_LIBRARY_VERSION_STRING] = "";
  int length = 0;
  MPI_Get_library_version(text, &length);
  lua_pushlstring(L, text, strcspn(text, ",\n"));
  return 1;
}

static int cuda_module(lua_State *L) {
  lua_pushstring(L, zl_look(L)->runtime->module_path);
  return 1;
}

void zl_open_host(lua_State *L) {
  zl_add_functions(L, (luaL_Reg[]){{"notify", notify},
                                   {"shipped", shipped},
                                   {"mpi_version", mpi_version},
                                   {"cuda_module", cuda_module},
                                   {0}});
  lua_pushcfunction(L, describe_error);
  lua_setfield(L, LUA_REGISTRYINDEX, handler_key);
  lua_pushvalue(L, 1);
  lua_pushcclosure(L, entry, 1);
  lua_setfield(L, LUA_REGISTRYINDEX, entry_key);
}
