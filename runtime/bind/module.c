// The library's entry points: `require "zlua"`, and leaving the job.
#include "bind/binding.h"
#include "bind/embedded.h"
#include "zlua.h"

static int open_native(lua_State *L) {
  static void (*const parts[])(lua_State *) = {
      zl_open_tensor,    zl_open_ops,    zl_open_autograd, zl_open_runtime,
      zl_open_dist,      zl_open_memory, zl_open_spec,     zl_open_chunk,
      zl_open_optimizer, zl_open_io,     zl_open_profile,
  };
  lua_settop(L, 0);
  zl_push_binding(L);
  lua_newtable(L);
  lua_newtable(L);
  lua_setfield(L, 2, "metatables");
  lua_pushstring(L, ZL_VERSION);
  lua_setfield(L, 2, "version");
  for (int i = 0; i < ZL_COUNT(parts); i++) parts[i](L);
  lua_settop(L, 2);
  return 1;
}

static int open_embedded(lua_State *L) {
  const zl_embedded_module *module = lua_touserdata(L, lua_upvalueindex(1));
  if (luaL_loadbuffer(L, module->source, module->size, lua_pushfstring(L, "=%s", module->path)))
    lua_error(L);
  lua_call(L, 0, 1);
  return 1;
}

int luaopen_zlua(lua_State *L) {
  lua_getfield(L, LUA_REGISTRYINDEX, "_PRELOAD");
  const int preload = lua_gettop(L);
  if (!lua_istable(L, preload)) return luaL_error(L, "zlua needs Lua's package library to be open");
  lua_pushcfunction(L, open_native);
  lua_setfield(L, preload, "zlua.native");
  for (const zl_embedded_module *module = zl_embedded_modules; module->name; module++) {
    lua_pushlightuserdata(L, (void *)module);
    lua_pushcclosure(L, open_embedded, 1);
    lua_setfield(L, preload, module->name);
  }
  lua_getfield(L, preload, "zlua");
  lua_call(L, 0, 1);
  return 1;
}

const char *zl_leave(lua_State *L) {
  zl_binding *binding = zl_find_binding(L);
  if (!binding || !binding->runtime) return NULL;
  binding->L = L;
  // A device's collectives are abandoned when it closes, so they must have ended everywhere by
  // then.
  zl_runtime *runtime = binding->runtime;
  zl_status status = runtime->device ? zl_stream_synchronize(runtime->device->collectives) : ZL_OK;
  if (status == ZL_OK) status = zl_comm_leave(runtime->comm);
  return status == ZL_OK ? NULL : zl_message();
}
