// Files from Lua. As in Lua's own io library, a bad or unreadable file gives nil and a message.
#pragma once

#include "bind/arguments.h"

// Returns those two values. Any other kind of failure is raised.
int zl_return_failure(lua_State *L, zl_status status);

// Likewise, but returns true for ZL_OK.
int zl_return_status(lua_State *L, zl_status status);

// A string with no NUL inside it.
const char *zl_path_argument(lua_State *L, int index, const char *caller);

void zl_open_checkpoint(lua_State *L);
void zl_open_containers(lua_State *L);
void zl_open_csv(lua_State *L);
void zl_open_http(lua_State *L);
void zl_open_json(lua_State *L);
void zl_open_safetensors(lua_State *L);
void zl_open_tokens(lua_State *L);
void zl_open_tokenizer(lua_State *L);
