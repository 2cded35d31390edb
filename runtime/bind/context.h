// Which context a coroutine runs in: the last that it has entered, or with none that of the
// coroutine which resumed it.
#pragma once

#include "bind/binding.h"

// What one coroutine carries. Its userdata's environment is the part that Lua keeps.
typedef struct zl_carrier {
  zl_context *context; // owned; NULL while it has entered none
  int depth;           // how many it has
  zl_binding *binding;
} zl_carrier;

zl_context *zl_context_of(lua_State *L, zl_binding *binding);

// The running coroutine's. It may raise.
zl_carrier *zl_own_carrier(lua_State *L, zl_binding *binding);

void zl_open_context(lua_State *L);
