// What every binding file shares: entering the runtime, userdata, errors and callbacks.
//
// A bound function checks its arguments and makes the userdata for its results first, since both
// may raise. Only then does it open a scope, which zl_finish closes before raising any failure.
#pragma once

#include <lauxlib.h>
#include <lua.h>

#include "tensor/exchange.h"
#include "tensor/tensor.h"
#include "zlua.h"

// A kind of userdata. `release` may be NULL.
typedef struct zl_type {
  const char *name;
  void (*release)(void *object);
} zl_type;

typedef struct zl_handle {
  const zl_type *type; // NULL once it is finalized
  void *object;        // NULL until it is made, and once it is released
} zl_handle;

// One for each Lua state.
typedef struct zl_binding {
  zl_runtime *runtime; // NULL once the state is closing
  lua_State *L;        // for callbacks; set again just before the runtime is called, since any
                       // allocation may run a finalizer that enters from another coroutine
  zl_exports *exports; // owns the runtime, which it may have to keep after the state has gone
  zl_host host;
  bool owns_state, has_left;
  int host_calls;         // now running
  int depth;              // of calls from the runtime back into Lua
  zl_status raised;       // the last that became a Lua error
  int error;              // a registry slot for a callback's error
  int carriers;           // and one for a weak table from coroutines to theirs: see context.h
  lua_State *main_thread; // NULL until it has a carrier
  struct zl_carrier *main_carrier;
  ZL_ARRAY(zl_handle) finalized;
  int64_t unfinalized;     // handles that may yet join those
  int64_t uncollected;     // native bytes handed to Lua since its last full collection
  int64_t uncollected_ram; // those of them that are not a device's
  int64_t bookkeeping;     // those of them that are no tensor's elements
  int64_t weighed;         // what that was when it was last held against the budget
  int64_t live_heap;       // the bytes of Lua's own that it left
  bool finds_little;       // of those bytes turned out to be garbage
  uint64_t counted;        // the birth of the newest storage among them
} zl_binding;

// The types that the binding itself handles.
extern const zl_type zl_tensor_type, zl_group_type;

// Pushes the state's binding, opening the runtime for that host if this is the first time.
void zl_push_binding(lua_State *L, const zl_host *host);
// NULL if zlua was never opened in this state.
zl_binding *zl_find_binding(lua_State *L);

// For the files that fill in `zlua.native`, with the binding at index 1 and that table at index 2.
// Functions get the binding as their first upvalue.
void zl_add_functions(lua_State *L, const luaL_Reg *functions);
// Adds `native[name]`, the type's methods, and `native.metatables[name]`.
void zl_add_type(lua_State *L, const zl_type *type, const luaL_Reg *methods);

// First in any function that only looks at the runtime.
zl_binding *zl_look(lua_State *L);
// First in any function that changes it. Releases what the collector has found.
zl_binding *zl_enter(lua_State *L);
void zl_collect_garbage(zl_binding *binding);

// Raises, with the place in the user's program.
_Noreturn void zl_error(lua_State *L, const char *format, ...);
// Raises unless the status is ZL_OK.
void zl_raise_if(lua_State *L, zl_status status);
// For a call into the runtime that needs no scope.
#define ZL_CHECK(L, call) zl_raise_if(L, (zl_look(L), (call)))
zl_scope zl_begin(lua_State *L);
void zl_finish(lua_State *L, zl_scope *scope);

zl_handle *zl_push_handle(lua_State *L, const zl_type *type);
// Does not wait for the collector. Releasing twice is harmless.
void zl_release_now(zl_handle *handle);

// NULL if the value is of another type.
void *zl_to_object(lua_State *L, int index, const zl_type *type);

// Gives a handle of zl_tensor_type a reference to the tensor, which may be NULL.
void zl_hand_over(zl_binding *binding, zl_handle *handle, zl_tensor *tensor);
// Closes the scope as zl_finish does, and returns the handle, or nil if there is no tensor.
int zl_return_tensor(lua_State *L, zl_scope *scope, zl_handle *handle, zl_tensor *tensor);

// Runs `body` under lua_pcall, with `context` as a light userdata at index 1. A failure is
// ZL_CALLBACK, and zl_raise_if raises the same error again.
zl_status zl_protect(zl_binding *binding, lua_CFunction body, void *context);

// Likewise for a scheduler or policy, which may not run ops meanwhile. zl_message has its error.
zl_status zl_ask_advisor(zl_binding *binding, const char *kind, lua_CFunction body, void *context);

// Pops a value into the registry, and allocates the C object that will own the reference.
void *zl_anchor(lua_State *L, size_t size, int *reference);

// Each sets a field of the table on top of the stack. A NULL string is nil.
void zl_set_number(lua_State *L, const char *key, int64_t value);
void zl_set_string(lua_State *L, const char *key, const char *value);
void zl_set_boolean(lua_State *L, const char *key, bool value);

// As a list of sizes.
void zl_push_shape(lua_State *L, const zl_shape *shape);

// Calls the function at `index` with all the values after it, which its results replace.
zl_status zl_call_rest(lua_State *L, int index);

// A callback for the Lua function at `index`. The caller owns it, so nothing may raise before it is
// handed on.
zl_callback *zl_new_callback(lua_State *L, int index);
// Likewise, but NULL if there is no memory, for a caller that already owns something.
zl_callback *zl_try_callback(lua_State *L, int index);
// One with a `hold`, which starts out held.
zl_callback *zl_new_weak_callback(lua_State *L, int index);
