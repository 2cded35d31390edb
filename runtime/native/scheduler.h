#pragma once

#include "bind/binding.h"
#include "chunk/fetcher.h"

// A scheduler for the Lua table at `index`. The caller owns it, so nothing may raise before it is
// handed on.
zl_scheduler *zl_new_scheduler(lua_State *L, int index);
