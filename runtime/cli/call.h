#pragma once

#include <lua.h>

// Like lua_pcall, but an error leaves the text to show the user: the message and a traceback, or
// the message alone if the error is a table with __tostring.
int cli_call(lua_State *L, int argument_count, int result_count);
