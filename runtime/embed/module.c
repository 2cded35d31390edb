// Opening zlua in a Lua state, by `require "zlua"` or by the host's call, and closing it.
#include <luajit.h>
#include <lualib.h>
#include <string.h>

#include "embed/embedded.h"
#include "embed/host.h"
#include "native/native.h"

static int open_native(lua_State *L) {
  lua_settop(L, 0);
  zl_push_binding(L, &(zl_host){0});
  lua_newtable(L);
  lua_newtable(L);
  lua_setfield(L, 2, "metatables");
  lua_pushstring(L, ZL_VERSION);
  lua_setfield(L, 2, "version");
  zl_open_native(L);
  zl_open_host(L);
  lua_settop(L, 2);
  return 1;
}

static int open_embedded(lua_State *L) {
  const zl_embedded_module *module = lua_touserdata(L, lua_upvalueindex(1));
  if (luaL_loadbuffer(L, module->source, module->size, lua_pushfstring(L, "=%s", module->path)))
    lua_error(L);
  luaJIT_setmode(L, -1, LUAJIT_MODE_ALLFUNC | LUAJIT_MODE_OFF); // docs/architecture.md says why
  lua_call(L, 0, 1);
  return 1;
}

static int push_preload(lua_State *L) {
  lua_getfield(L, LUA_REGISTRYINDEX, "_PRELOAD");
  if (!lua_istable(L, -1)) zl_error(L, "zlua needs Lua's libraries; call luaL_openlibs first");
  return lua_gettop(L);
}

int luaopen_zlua(lua_State *L) {
  const int preload = push_preload(L);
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

// A host that was built with a later zlua.h is served, unless it uses a field that is new there.
static int read_options(const zl_host *given, zl_host *host) {
  const size_t first_size = offsetof(zl_host, wants_stop) + sizeof host->wants_stop;
  *host = (zl_host){0};
  if (!given) return 0;
  if (given->size < first_size) return zl_host_fail("zl_host's size must be sizeof(zl_host)");
  for (size_t i = sizeof *host; i < given->size; i++) {
    if (((const char *)given)[i])
      return zl_host_fail("zl_host has an option that zlua " ZL_VERSION " is too old for");
  }
  memcpy(host, given, zl_min((int64_t)given->size, sizeof *host));
  return 0;
}

static int load_and_configure(lua_State *L) {
  const zl_host *host = lua_touserdata(L, 1);
  const int preload = push_preload(L);
  lua_pushcfunction(L, luaopen_zlua);
  lua_setfield(L, preload, "zlua");
  lua_getglobal(L, "require");
  lua_pushliteral(L, "zlua");
  lua_call(L, 1, 1);
  if (host->threads) {
    lua_getfield(L, -1, "set_threads");
    lua_pushinteger(L, host->threads);
    lua_call(L, 1, 0);
  }
  lua_getfield(L, -1, "memory");
  lua_getfield(L, -1, "configure");
  lua_newtable(L);
  if (host->ram_budget) zl_set_number(L, "ram", host->ram_budget);
  if (host->gpu_budget) zl_set_number(L, "gpu", host->gpu_budget);
  zl_set_string(L, "spill_dir", host->spill_dir);
  lua_call(L, 1, 0);
  return 0;
}

// A checkpoint that is being written in the background needs all the ranks to complete it.
static int finish_saving(lua_State *L) {
  lua_getfield(L, LUA_REGISTRYINDEX, "_LOADED");
  lua_getfield(L, -1, "zlua.checkpoint.saving");
  if (!lua_istable(L, -1)) return 0;
  lua_getfield(L, -1, "finish_pending");
  if (lua_pcall(L, 0, 0, 0) == 0) return 0;
  luaL_callmeta(L, -1, "__tostring"); // a refusal is a table
  return lua_error(L);
}

static zl_status leave(zl_binding *binding, lua_State *L) {
  if (binding->has_left) return ZL_OK;
  binding->has_left = true;
  if (lua_cpcall(L, finish_saving, NULL) != 0) {
    zl_set_message("%s", lua_isstring(L, -1) ? lua_tostring(L, -1) : "a checkpoint failed");
    lua_pop(L, 1);
    return ZL_IO;
  }
  binding->L = L;
  // A device's collectives are abandoned when it closes, so they must first end on every rank.
  zl_runtime *runtime = binding->runtime;
  if (runtime->device) ZL_TRY(zl_stream_synchronize(runtime->device->collectives));
  return zl_comm_leave(runtime->comm);
}

// Collective. The lowest rank that has failed, or -1.
static int first_failed_rank(lua_State *L, zl_comm *comm, bool has_failed) {
  zl_group *world = zl_comm_world(comm);
  const int size = zl_group_ranks(world).size;
  char *all = lua_newuserdata(L, size);
  zl_raise_if(L, zl_group_gather_values(world, &has_failed, all, 1, "open zlua"));
  const char *first = memchr(all, true, size);
  const int rank = first ? (int)(first - all) : -1;
  lua_pop(L, 1);
  return rank;
}

// An option may suit some ranks only, so they succeed or fail together.
static int open_for_host(lua_State *L) {
  zl_host *host = lua_touserdata(L, 1);
  if (zl_find_binding(L)) zl_error(L, "zlua has already been opened in this Lua state");
  zl_push_binding(L, host);
  zl_binding *binding = lua_touserdata(L, -1);
  const bool has_failed = lua_cpcall(L, load_and_configure, host) != 0;
  const int rank = first_failed_rank(L, binding->runtime->comm, has_failed);
  if (rank < 0) return 0;
  leave(binding, L);
  if (!has_failed) zl_error(L, "zlua could not be opened on rank %d", rank);
  luaL_callmeta(L, -1, "__tostring"); // a refusal is a table
  return lua_error(L);
}

static int open_in_new_state(lua_State *L) {
  luaL_openlibs(L);
  lua_getglobal(L, "os");
  lua_pushcfunction(L, zl_host_exit);
  lua_setfield(L, -2, "exit");
  open_for_host(L);
  zl_find_binding(L)->owns_state = true;
  return 0;
}

lua_State *zl_open(lua_State *L, const zl_host *host) {
  zl_host options;
  if (read_options(host, &options)) return NULL;
  lua_State *state = L ? L : luaL_newstate();
  if (!state) {
    zl_host_fail("there is no memory for a Lua state");
    return NULL;
  }
  if (lua_cpcall(state, L ? open_for_host : open_in_new_state, &options) == 0) return state;
  zl_host_fail("%s", lua_type(state, -1) == LUA_TSTRING ? lua_tostring(state, -1)
                                                        : "zlua could not be opened");
  lua_pop(state, 1);
  if (!L) lua_close(state);
  return NULL;
}

int zl_close(lua_State *L) {
  zl_binding *binding = L ? zl_find_binding(L) : NULL;
  if (!binding || !binding->runtime) return 0;
  if (binding->owns_state && binding->host_calls > 0)
    return zl_host_fail("zlua cannot be closed from inside a call into it");
  const int failed = leave(binding, L) == ZL_OK ? 0 : zl_host_fail("%s", zl_message());
  if (binding->owns_state) lua_close(L);
  return failed;
}
