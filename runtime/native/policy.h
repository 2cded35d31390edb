#pragma once

#include "bind/binding.h"
#include "memory/policy.h"

// A policy for the Lua table at `index`, with its victim's score or nil at `score`. The caller owns
// it, so nothing may raise before it is handed on.
zl_policy *zl_new_policy(lua_State *L, int index, const char *name, int score);
