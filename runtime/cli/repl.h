// Code from standard input. Rank 0 reads it and every rank runs it.
#pragma once

#include <lua.h>

// Runs the prompt until the input ends. zlua must be open.
void cli_repl(lua_State *L);

// Like luaL_loadfile, for all of standard input.
int cli_load_stdin(lua_State *L);
