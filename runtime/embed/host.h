// Calls from the host program, through whose frames no Lua error may pass.
#pragma once

#include "bind/binding.h"

enum { ZL_HOST_FAILED = 1, ZL_HOST_EXITED };

// Sets zl_last_error(), and returns ZL_HOST_FAILED.
int zl_host_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Runs as a bound function does, and returns how many values on top of its stack are its results.
typedef int zl_host_body(lua_State *L, void *context);

// Runs `body` under lua_pcall, with nothing on its stack but the value at `index`, unless that is
// 0. Returns 0, having pushed the results, or fails as the API does.
int zl_host_enter(lua_State *L, zl_host_body *body, void *context, int index);

// os.exit for a state that zlua made. It ends the host's call, and not the process.
int zl_host_exit(lua_State *L);

void zl_open_host(lua_State *L);
