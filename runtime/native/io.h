// Files from Lua. As in Lua's own io library, a bad or unreadable file gives nil and a message.
#pragma once

#include "native/native.h"

// Returns those two values. Any other kind of failure is raised.
int zl_return_failure(lua_State *L, zl_status status);

// Likewise, but returns true for ZL_OK.
int zl_return_status(lua_State *L, zl_status status);

// A string with no NUL inside it.
const char *zl_path_argument(lua_State *L, int index, const char *caller);
