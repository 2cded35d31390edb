// zlua's C API. The library never prints, exits or starts MPI: it joins the ranks of
// MPI_COMM_WORLD if its host has initialized MPI, and is a single rank otherwise.
#ifndef ZLUA_H
#define ZLUA_H

#ifdef __cplusplus
extern "C" {
#endif

#define ZL_VERSION "0.1.0"
#define ZL_API __attribute__((visibility("default")))

// A memory budget bounds zlua's own bytes, or the whole process if this field of the Lua registry
// is true when zlua is opened.
#define ZL_OWNS_PROCESS "zlua.owns_process"

struct lua_State;

// The loader behind `require "zlua"`. Each Lua state gets its own runtime, closed with the state.
// Collective over the ranks.
ZL_API int luaopen_zlua(struct lua_State *L);

// Tells the other ranks that this one has finished, and waits until they say the same. Call it
// before lua_close. Returns NULL, or why the ranks disagree; the text lasts until the next call.
ZL_API const char *zl_leave(struct lua_State *L);

#ifdef __cplusplus
}
#endif

#endif
