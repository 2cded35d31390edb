// The API between opening and closing: scripts, functions and tensors.
#include <string.h>

#include "bind/arguments.h"
#include "dist/transform.h"
#include "embed/host.h"

typedef struct script {
  const char *path, *source; // one of the two
  const char *const *arguments;
  int count;
} script;

static int run_script(lua_State *L, void *context) {
  const script *run = context;
  if (!run->path && !run->source) zl_error(L, "the script is NULL");
  if (run->count < 0 || (run->count > 0 && !run->arguments))
    zl_error(L, "the script's arguments are NULL, or their count is negative");
  luaL_checkstack(L, (int)zl_min(run->count, INT16_MAX) + 4, "too many arguments");
  if (run->path ? luaL_loadfile(L, run->path)
                : luaL_loadbuffer(L, run->source, strlen(run->source), "=(string)"))
    lua_error(L);
  lua_createtable(L, run->count, 1);
  for (int i = 0; i <= run->count; i++) {
    lua_pushstring(L, i == 0 ? run->path : run->arguments[i - 1]);
    lua_rawseti(L, 2, i);
    if (i > 0) lua_rawgeti(L, 2, i);
  }
  lua_pushliteral(L, "arg");
  lua_pushvalue(L, 2);
  lua_rawset(L, LUA_GLOBALSINDEX);
  lua_remove(L, 2);
  lua_call(L, run->count, 0);
  return 0;
}

static int run(lua_State *L, script what) {
  return zl_host_enter(L, run_script, &what, 0) == ZL_HOST_FAILED;
}

int zl_run_file(lua_State *L, const char *path, const char *const *arguments, int count) {
  return run(L, (script){.path = path, .arguments = arguments, .count = count});
}

int zl_run_string(lua_State *L, const char *source, const char *const *arguments, int count) {
  return run(L, (script){.source = source, .arguments = arguments, .count = count});
}

static void delete_tensor(DLManagedTensor *tensor) {
  if (tensor && tensor->deleter) tensor->deleter(tensor);
}

static int push_copy(lua_State *L, void *context) {
  const DLManagedTensor *foreign = context;
  if (!foreign) zl_error(L, "the tensor is NULL");
  zl_handle *handle = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  return zl_return_tensor(L, &scope, handle, zl_import(&scope, &foreign->dl_tensor));
}

int zl_push_tensor(lua_State *L, DLManagedTensor *tensor) {
  const int failed = zl_host_enter(L, push_copy, tensor, 0);
  delete_tensor(tensor);
  return failed;
}

static void lend(lua_State *L, zl_tensor *tensor, DLManagedTensor **lent) {
  zl_scope scope = zl_begin(L);
  if (zl_tensor_is_tiled(tensor)) tensor = zl_redistribute(&scope, tensor, (zl_spec){0});
  *lent = zl_export(&scope, zl_look(L)->exports, tensor);
  zl_finish(L, &scope);
}

static int take(lua_State *L, void *lent) {
  lend(L, zl_tensor_argument(L, 1, "zl_take_tensor", "the value"), lent);
  return 0;
}

DLManagedTensor *zl_take_tensor(lua_State *L, int index) {
  DLManagedTensor *lent = NULL;
  if (L && index > LUA_REGISTRYINDEX && (index == 0 || abs(index) > lua_gettop(L))) {
    zl_host_fail("the Lua stack has no index %d", index);
    return NULL;
  }
  if (zl_host_enter(L, take, &lent, index) == 0) return lent;
  delete_tensor(lent);
  return NULL;
}

typedef struct invocation {
  const char *name;
  const zl_value *arguments;
  zl_value *results;
  int argument_count, result_count;
} invocation;

static void push_named(lua_State *L, const char *name) {
  lua_pushvalue(L, LUA_GLOBALSINDEX);
  for (const char *key = name, *end = name; *end; key = end + 1) {
    end = strchrnul(key, '.');
    lua_pushlstring(L, key, (size_t)(end - key));
    lua_gettable(L, -2);
    lua_remove(L, -2);
    if (lua_isnil(L, -1)) zl_error(L, "there is no global function '%s'", name);
  }
}

static void take_result(lua_State *L, const char *name, int index, zl_value *result) {
  zl_tensor *tensor = zl_to_object(L, index, &zl_tensor_type);
  if (tensor) {
    lend(L, tensor, &result->tensor);
  } else if (lua_isboolean(L, index)) {
    result->number = lua_toboolean(L, index);
  } else if (lua_type(L, index) == LUA_TNUMBER) {
    result->number = lua_tonumber(L, index);
  } else {
    zl_error(L, "%s: result %d must be a tensor, a number or a boolean, not %s", name, index,
             luaL_typename(L, index));
  }
}

static int invoke(lua_State *L, void *context) {
  const invocation *call = context;
  if (!call->name || !*call->name) zl_error(L, "the function has no name");
  const int64_t slots = zl_max(call->argument_count, call->result_count);
  luaL_checkstack(L, (int)zl_min(slots, INT16_MAX) + LUA_MINSTACK, "too many values");
  push_named(L, call->name);
  for (int i = 0; i < call->argument_count; i++) {
    if (call->arguments[i].tensor) {
      push_copy(L, call->arguments[i].tensor);
    } else {
      lua_pushnumber(L, call->arguments[i].number);
    }
  }
  lua_call(L, call->argument_count, call->result_count);
  for (int i = 0; i < call->result_count; i++) take_result(L, call->name, i + 1, &call->results[i]);
  return 0;
}

int zl_call_function(lua_State *L, const char *name, const zl_value *arguments, int argument_count,
                     zl_value *results, int result_count) {
  const bool has_lists = argument_count >= 0 && (arguments || argument_count == 0) &&
                         result_count >= 0 && (results || result_count == 0);
  // Apart from the host's, whose results may be in the same array as the arguments.
  zl_value *taken = has_lists ? zl_allocate(result_count, sizeof *taken) : NULL;
  invocation call = {name, arguments, taken, argument_count, result_count};
  const int failed = taken ? zl_host_enter(L, invoke, &call, 0)
                     : has_lists
                         ? zl_host_fail("%s", zl_message())
                         : zl_host_fail("a list of values is NULL, or its count is negative");
  for (int i = 0; arguments && i < argument_count; i++) delete_tensor(arguments[i].tensor);
  for (int i = 0; results && i < result_count; i++) {
    if (taken && failed) delete_tensor(taken[i].tensor);
    results[i] = taken && !failed ? taken[i] : (zl_value){0};
  }
  free(taken);
  return failed;
}
