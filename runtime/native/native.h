// `zlua.native`, on which zlua's Lua modules are built. Each file here adds one type or subject to
// it, and lua/types/ has their signatures.
#pragma once

#include "bind/arguments.h"

// Adds them all, as zl_add_functions does.
void zl_open_native(lua_State *L);

void zl_open_autograd(lua_State *L);
void zl_open_checkpoint(lua_State *L);
void zl_open_chunk(lua_State *L);
void zl_open_containers(lua_State *L);
void zl_open_csv(lua_State *L);
void zl_open_dist(lua_State *L);
void zl_open_dry(lua_State *L);
void zl_open_http(lua_State *L);
void zl_open_io(lua_State *L);
void zl_open_json(lua_State *L);
void zl_open_memory(lua_State *L);
void zl_open_ops(lua_State *L);
void zl_open_optimizer(lua_State *L);
void zl_open_parameter(lua_State *L);
void zl_open_pieces(lua_State *L);
void zl_open_profile(lua_State *L);
void zl_open_regex(lua_State *L);
void zl_open_routing(lua_State *L);
void zl_open_runtime(lua_State *L);
void zl_open_safetensors(lua_State *L);
void zl_open_spec(lua_State *L);
void zl_open_tensor(lua_State *L);
void zl_open_tokenizer(lua_State *L);
void zl_open_tokens(lua_State *L);
