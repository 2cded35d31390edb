#include "bind/binding.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "bind/context.h"
#include "zlua.h"

static void release_tensor(void *tensor) {
  zl_tensor_drop_user(tensor);
}

const zl_type zl_tensor_type = {"zlua.Tensor", release_tensor};
const zl_type zl_group_type = {"zlua.ProcessGroup", NULL};

static const char binding_key[] = "zlua.binding";

// The collector is told of none of a tensor's bytes, so we start it: after ZL_LEAST_GARBAGE of RAM,
// or later if Lua's own heap is so large that collecting it would take longer than making them did,
// or if they are nothing beside the job's. A device's bytes are left to its manager.
enum {
  GARBAGE_PER_HEAP_BYTE = 20,
  JOB_BYTES_PER_GARBAGE = 64,
  BOOKKEEPING_PER_TENSOR = 1024,
  HANDED_PER_SCARCE_GARBAGE = 4,
  CAPACITY_PER_BOOKKEEPING = 4
};

// The nearest line outside zlua's own modules, whose chunk names start with "=zlua/".
static void locate(void *context, char *text, int size) {
  enum { DEEPEST_LEVEL = 64 };
  lua_State *L = ((zl_binding *)context)->L;
  lua_Debug frame;
  text[0] = 0;
  for (int level = 0; level < DEEPEST_LEVEL && lua_getstack(L, level, &frame); level++) {
    lua_getinfo(L, "Sl", &frame);
    if (frame.currentline <= 0 || !strncmp(frame.source, "=zlua/", strlen("=zlua/"))) continue;
    snprintf(text, size, "%s:%d", frame.short_src, frame.currentline);
    return;
  }
}

void zl_error(lua_State *L, const char *format, ...) {
  char place[LUA_IDSIZE + 16];
  locate(&(zl_binding){.L = L}, place, sizeof place);
  lua_pushfstring(L, place[0] ? "%s: " : "%s", place);
  va_list arguments;
  va_start(arguments, format);
  lua_pushvfstring(L, format, arguments);
  va_end(arguments);
  lua_concat(L, 2);
  lua_error(L);
  __builtin_unreachable();
}

void zl_raise_if(lua_State *L, zl_status status) {
  if (status == ZL_OK) return;
  if (status != ZL_CALLBACK) {
    zl_binding *binding = zl_find_binding(L);
    if (binding) binding->raised = status;
    char message[ZL_MESSAGE_SIZE]; // a finalizer may run, and fail, while the error is made
    snprintf(message, sizeof message, "%s", zl_message());
    if (status != ZL_RANKS) zl_error(L, "%s", message);
    lua_pushstring(L, message); // it has each rank's own line
  } else {
    const zl_binding *binding = zl_look(L);
    lua_rawgeti(L, LUA_REGISTRYINDEX, binding->error);
    lua_pushboolean(L, false);
    lua_rawseti(L, LUA_REGISTRYINDEX, binding->error);
  }
  lua_error(L);
}

zl_scope zl_begin(lua_State *L) {
  return zl_scope_open(zl_look(L)->runtime);
}

void zl_finish(lua_State *L, zl_scope *scope) {
  zl_raise_if(L, zl_scope_close(scope));
}

static void release_finalized(zl_binding *binding) {
  while (binding->finalized.count > 0) {
    const zl_handle handle = binding->finalized.items[--binding->finalized.count];
    handle.type->release(handle.object);
  }
}

static int collect(lua_State *L) {
  lua_gc(L, LUA_GCCOLLECT, 0);
  return 0;
}

static int64_t job_bytes(const zl_runtime *runtime) {
  return zl_memory_get_stats(runtime->memory)->tiers[runtime->backend->tier].used;
}

void zl_collect_garbage(zl_binding *binding) {
  const int64_t handed = binding->uncollected;
  const int64_t before = job_bytes(binding->runtime);
  binding->uncollected = binding->uncollected_ram = binding->bookkeeping = binding->weighed = 0;
  zl_ask_advisor(binding, "finalizer", collect,
                 NULL); // an error in a user's finalizer is not this call's
  binding->live_heap = ZL_KIB * lua_gc(binding->L, LUA_GCCOUNT, 0);
  release_finalized(binding);
  binding->finds_little = before - job_bytes(binding->runtime) < handed / HANDED_PER_SCARCE_GARBAGE;
}

// A forward pass keeps most of what it makes on the tape, so little of it is garbage.
static int64_t likely_garbage(const zl_binding *binding) {
  return binding->uncollected / (binding->finds_little ? HANDED_PER_SCARCE_GARBAGE : 1);
}

static void reclaim(void *context, int64_t worth) {
  zl_binding *binding = context;
  if (likely_garbage(binding) >= worth) zl_collect_garbage(binding);
}

// What tensors take beside their bytes goes to the reserve, which never gives it back. Views and
// tiny tensors would so use up a small budget before their bytes called for a collection.
static bool crowds_budget(zl_binding *binding) {
  if (binding->bookkeeping <= zl_max(binding->live_heap, binding->weighed + ZL_MIB)) return false;
  binding->weighed = binding->bookkeeping;
  const zl_memory_stats *stats = zl_memory_get_stats(binding->runtime->ram);
  return stats->reserve > 0 && binding->bookkeeping > stats->capacity / CAPACITY_PER_BOOKKEEPING;
}

static bool collection_is_due(zl_binding *binding) {
  if (crowds_budget(binding)) return true;
  return binding->uncollected_ram > ZL_LEAST_GARBAGE &&
         binding->uncollected_ram > GARBAGE_PER_HEAP_BYTE * binding->live_heap &&
         likely_garbage(binding) > job_bytes(binding->runtime) / JOB_BYTES_PER_GARBAGE;
}

zl_binding *zl_look(lua_State *L) {
  zl_binding *binding = lua_touserdata(L, lua_upvalueindex(1));
  if (!binding->runtime) zl_error(L, "zlua has been closed");
  binding->L = L;
  binding->runtime->context = zl_context_of(L, binding);
  return binding;
}

zl_binding *zl_enter(lua_State *L) {
  zl_binding *binding = zl_look(L);
  if (binding->runtime->advisor)
    zl_error(L, "a %s cannot run ops: the runtime is in the middle of one",
             binding->runtime->advisor);
  if (collection_is_due(binding)) zl_collect_garbage(binding);
  release_finalized(binding);
  zl_raise_if(L, zl_exports_collect(binding->exports));
  return binding;
}

// A finalizer can run in the middle of any call, so it only queues the release.
static int finalize_handle(lua_State *L) {
  zl_binding *binding = lua_touserdata(L, lua_upvalueindex(1));
  zl_handle *handle = luaL_checkudata(L, 1, lua_tostring(L, lua_upvalueindex(2)));
  if (binding->runtime && handle->type) {
    binding->unfinalized--;
    if (handle->object) ZL_PUSH(binding->finalized) = *handle;
  }
  *handle = (zl_handle){0};
  return 0;
}

// One object may be reached through several handles.
static int same_object(lua_State *L) {
  const char *type = lua_tostring(L, lua_upvalueindex(1));
  const zl_handle *a = luaL_checkudata(L, 1, type);
  const zl_handle *b = luaL_checkudata(L, 2, type);
  lua_pushboolean(L, a->object == b->object);
  return 1;
}

// Finalizers run newest first when a state closes, so this one comes after every handle's.
static int finalize_binding(lua_State *L) {
  zl_binding *binding = lua_touserdata(L, 1);
  if (!binding->runtime) return 0;
  binding->L = L;
  release_finalized(binding);
  zl_exports_close(binding->exports);
  free(binding->finalized.items);
  *binding = (zl_binding){0};
  return 0;
}

zl_binding *zl_find_binding(lua_State *L) {
  lua_getfield(L, LUA_REGISTRYINDEX, binding_key);
  zl_binding *binding = lua_touserdata(L, -1);
  lua_pop(L, 1);
  return binding;
}

static zl_status open_runtime(zl_binding *binding) {
  zl_runtime *runtime = NULL;
  ZL_TRY(zl_runtime_open(binding->host.communicator, &runtime));
  const zl_status status = zl_exports_open(runtime, &binding->exports);
  if (status != ZL_OK) {
    zl_runtime_stop(runtime);
    zl_runtime_close(runtime);
    return status;
  }
  binding->runtime = runtime;
  runtime->owns_process = binding->host.owns_process;
  zl_comm_set_locator(runtime->comm, locate, binding);
  zl_memory_set_reclaimer(runtime->ram, reclaim, binding);
  zl_memory_set_reclaimer(runtime->dry_ram, reclaim, binding);
  zl_heartbeat_listen(zl_comm_heartbeat(runtime->comm), binding->host.notify,
                      binding->host.context);
  return ZL_OK;
}

void zl_push_binding(lua_State *L, const zl_host *host) {
  if (!zl_find_binding(L)) {
    lua_pushboolean(L, false);
    const int error = luaL_ref(L, LUA_REGISTRYINDEX);
    lua_newtable(L);
    lua_createtable(L, 0, 1);
    lua_pushliteral(L, "k");
    lua_setfield(L, -2, "__mode");
    lua_setmetatable(L, -2);
    const int carriers = luaL_ref(L, LUA_REGISTRYINDEX);
    zl_binding *binding = lua_newuserdata(L, sizeof *binding);
    *binding = (zl_binding){.L = L, .host = *host, .error = error, .carriers = carriers};
    lua_createtable(L, 0, 1);
    lua_pushcfunction(L, finalize_binding);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
    zl_raise_if(L, open_runtime(binding));
    lua_setfield(L, LUA_REGISTRYINDEX, binding_key);
  }
  lua_getfield(L, LUA_REGISTRYINDEX, binding_key);
}

// Into the table on top of the stack.
static void set_functions(lua_State *L, const luaL_Reg *functions) {
  lua_pushvalue(L, 1);
  luaL_setfuncs(L, functions, 1);
}

void zl_add_functions(lua_State *L, const luaL_Reg *functions) {
  lua_settop(L, 2);
  set_functions(L, functions);
}

void zl_add_type(lua_State *L, const zl_type *type, const luaL_Reg *methods) {
  enum { BINDING = 1, NATIVE, METATABLES, METATABLE, METHODS };
  const char *short_name = strchr(type->name, '.') + 1;
  lua_settop(L, NATIVE);
  lua_getfield(L, NATIVE, "metatables");
  luaL_newmetatable(L, type->name);
  lua_newtable(L);
  set_functions(L, methods);
  lua_pushvalue(L, METHODS);
  lua_setfield(L, METATABLE, "__index");
  lua_setfield(L, NATIVE, short_name);
  // A finalizer would revive all that a hook refers to, with the handles in it already released.
  if (type->release) {
    lua_pushvalue(L, BINDING);
    lua_pushstring(L, type->name);
    lua_pushcclosure(L, finalize_handle, 2);
    lua_setfield(L, METATABLE, "__gc");
  }
  lua_pushstring(L, type->name);
  lua_pushcclosure(L, same_object, 1);
  lua_setfield(L, METATABLE, "__eq");
  lua_pushstring(L, type->name);
  lua_setfield(L, METATABLE, "__metatable");
  lua_setfield(L, METATABLES, short_name);
}

void zl_set_number(lua_State *L, const char *key, int64_t value) {
  lua_pushnumber(L, (double)value);
  lua_setfield(L, -2, key);
}

void zl_set_string(lua_State *L, const char *key, const char *value) {
  lua_pushstring(L, value);
  lua_setfield(L, -2, key);
}

void zl_set_boolean(lua_State *L, const char *key, bool value) {
  lua_pushboolean(L, value);
  lua_setfield(L, -2, key);
}

void zl_push_shape(lua_State *L, const zl_shape *shape) {
  lua_createtable(L, shape->rank, 0);
  for (int dim = 0; dim < shape->rank; dim++) {
    lua_pushnumber(L, (double)shape->size[dim]);
    lua_rawseti(L, -2, dim + 1);
  }
}

zl_handle *zl_push_handle(lua_State *L, const zl_type *type) {
  zl_handle *handle = lua_newuserdata(L, sizeof *handle);
  *handle = (zl_handle){type, NULL};
  if (type->release) { // a finalizer cannot fail, so its room in the queue is made now
    zl_binding *binding = zl_find_binding(L);
    zl_raise_if(L, ZL_RESERVE(binding->finalized, binding->unfinalized + 1));
    binding->unfinalized++;
  }
  luaL_setmetatable(L, type->name);
  return handle;
}

void zl_release_now(zl_handle *handle) {
  void *object = handle->object;
  handle->object = NULL;
  if (object) handle->type->release(object);
}

void *zl_to_object(lua_State *L, int index, const zl_type *type) {
  const zl_handle *handle = luaL_testudata(L, index, type->name);
  if (handle && !handle->object) zl_error(L, "this %s has been released", type->name);
  return handle ? handle->object : NULL;
}

void zl_hand_over(zl_binding *binding, zl_handle *handle, zl_tensor *tensor) {
  handle->object = zl_tensor_add_user(tensor);
  binding->bookkeeping += BOOKKEEPING_PER_TENSOR;
  binding->uncollected += BOOKKEEPING_PER_TENSOR;
  binding->uncollected_ram += BOOKKEEPING_PER_TENSOR;
  if (!tensor || !tensor->storage->buffer || tensor->storage->born <= binding->counted) return;
  binding->counted = tensor->storage->born;
  const int64_t bytes = tensor->storage->count * zl_dtype_size(tensor->dtype);
  binding->uncollected += bytes;
  if (binding->runtime->backend->tier == ZL_TIER_RAM) binding->uncollected_ram += bytes;
}

int zl_return_tensor(lua_State *L, zl_scope *scope, zl_handle *handle, zl_tensor *tensor) {
  if (zl_ok(scope)) zl_hand_over(zl_look(L), handle, tensor);
  zl_finish(L, scope);
  if (!tensor) lua_pushnil(L);
  return 1;
}
