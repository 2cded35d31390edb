// Calls from the runtime back into Lua. None lets an error unwind through the runtime.
#include "bind/context.h"

// LuaJIT does not guard the C stack.
enum { DEEPEST_CALLBACK = 200 };

typedef struct lua_callback {
  zl_callback callback;
  zl_binding *binding;
  int function; // in the registry; a gradient hook has false there while it is not held
  int weak;     // likewise a weak table with a gradient hook's function
} lua_callback;

typedef struct invocation {
  lua_callback callee; // a copy, since a hook may remove itself
  zl_tensor *const *arguments;
  int argument_count;
  zl_tensor **results;
  int result_count;
  zl_context *context;
  zl_carrier *carrier; // the calling coroutine's, once it has been given that context
  zl_carrier before;
} invocation;

static zl_status guarded(zl_binding *binding, lua_CFunction body, void *context,
                         int argument_count) {
  lua_State *L = binding->L;
  if (binding->depth == DEEPEST_CALLBACK) {
    return zl_fail(ZL_INVALID,
                   "hooks, z.no_grad, z.recompute and their like are nested more than %d deep",
                   DEEPEST_CALLBACK);
  }
  zl_context *running = binding->runtime->context;
  binding->depth++;
  const int failed =
      body ? lua_cpcall(L, body, context) : lua_pcall(L, argument_count, LUA_MULTRET, 0);
  binding->depth--;
  binding->L = L;
  binding->runtime->context = running;
  if (!failed) return ZL_OK;
  zl_set_message(
      "%s", lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : "an error that is not a string");
  lua_rawseti(L, LUA_REGISTRYINDEX, binding->error);
  return ZL_CALLBACK;
}

zl_status zl_protect(zl_binding *binding, lua_CFunction body, void *context) {
  return guarded(binding, body, context, 0);
}

zl_status zl_ask_advisor(zl_binding *binding, const char *kind, lua_CFunction body, void *context) {
  const char *outer = binding->runtime->advisor;
  binding->runtime->advisor = kind;
  const zl_status status = zl_protect(binding, body, context);
  binding->runtime->advisor = outer;
  return status;
}

zl_status zl_call_rest(lua_State *L, int index) {
  return guarded(zl_look(L), NULL, NULL, lua_gettop(L) - index);
}

static int invoke(lua_State *L) {
  invocation *call = lua_touserdata(L, 1);
  call->carrier = zl_own_carrier(L, call->callee.binding);
  call->before = *call->carrier;
  call->carrier->context = zl_context_retain(call->context);
  call->carrier->depth++;
  luaL_checkstack(L, call->argument_count + call->result_count + LUA_MINSTACK, "too many tensors");
  lua_rawgeti(L, LUA_REGISTRYINDEX, call->callee.function);
  for (int i = 0; i < call->argument_count; i++) {
    if (call->arguments[i]) {
      zl_hand_over(call->callee.binding, zl_push_handle(L, &zl_tensor_type), call->arguments[i]);
    } else {
      lua_pushnil(L);
    }
  }
  lua_call(L, call->argument_count, call->result_count);
  for (int i = 0; i < call->result_count; i++) {
    call->results[i] = zl_tensor_retain(zl_to_object(L, 2 + i, &zl_tensor_type));
    if (!call->results[i] && !lua_isnil(L, 2 + i))
      zl_error(L, "a gradient must be a tensor or nil, not a %s", luaL_typename(L, 2 + i));
  }
  return 0;
}

static void call_lua(zl_callback *callback, zl_scope *scope, zl_tensor *const *arguments,
                     int argument_count, zl_tensor **results, int result_count) {
  invocation call = {.callee = *(lua_callback *)callback,
                     .arguments = arguments,
                     .argument_count = argument_count,
                     .results = results,
                     .result_count = result_count,
                     .context = scope->runtime->context};
  for (int i = 0; i < result_count; i++) results[i] = NULL;
  zl_check(scope, zl_protect(call.callee.binding, invoke, &call));
  if (call.carrier) {
    zl_context_release(call.carrier->context);
    *call.carrier = call.before;
  }
  for (int i = 0; i < result_count; i++) results[i] = zl_scope_adopt(scope, results[i]);
}

static void release(zl_callback *callback) {
  const lua_callback *self = (lua_callback *)callback;
  luaL_unref(self->binding->L, LUA_REGISTRYINDEX, self->function);
  luaL_unref(self->binding->L, LUA_REGISTRYINDEX, self->weak);
  free(callback);
}

static void *try_anchor(lua_State *L, size_t size, int *reference) {
  *reference = luaL_ref(L, LUA_REGISTRYINDEX);
  void *owner = zl_allocate(1, size);
  if (!owner) luaL_unref(L, LUA_REGISTRYINDEX, *reference);
  return owner;
}

void *zl_anchor(lua_State *L, size_t size, int *reference) {
  void *owner = try_anchor(L, size, reference);
  if (!owner) zl_raise_if(L, ZL_NO_MEMORY);
  return owner;
}

zl_callback *zl_try_callback(lua_State *L, int index) {
  lua_pushvalue(L, index);
  int function = 0;
  lua_callback *self = try_anchor(L, sizeof *self, &function);
  if (!self) return NULL;
  *self = (lua_callback){{call_lua, release, NULL}, zl_look(L), function, LUA_NOREF};
  return &self->callback;
}

zl_callback *zl_new_callback(lua_State *L, int index) {
  zl_callback *callback = zl_try_callback(L, index);
  if (!callback) zl_raise_if(L, ZL_NO_MEMORY);
  return callback;
}

// It allocates nothing, so it cannot raise.
static void hold(zl_callback *callback, bool held) {
  const lua_callback *self = (lua_callback *)callback;
  lua_State *L = self->binding->L;
  lua_rawgeti(L, LUA_REGISTRYINDEX, self->weak);
  lua_rawgeti(L, -1, 1);
  if (!held || lua_isnil(L, -1)) { // nil would give up the registry's slot
    lua_pop(L, 1);
    lua_pushboolean(L, false);
  }
  lua_rawseti(L, LUA_REGISTRYINDEX, self->function);
  lua_pop(L, 1);
}

zl_callback *zl_new_weak_callback(lua_State *L, int index) {
  lua_createtable(L, 1, 1);
  lua_pushvalue(L, index);
  lua_rawseti(L, -2, 1);
  lua_pushliteral(L, "v");
  lua_setfield(L, -2, "__mode");
  lua_pushvalue(L, -1);
  lua_setmetatable(L, -2);
  lua_callback *self = (lua_callback *)zl_new_callback(L, index);
  self->weak = luaL_ref(L, LUA_REGISTRYINDEX);
  self->callback.hold = hold;
  return &self->callback;
}
