// zlua's C API. The library never prints, exits or starts MPI: it joins the ranks of
// MPI_COMM_WORLD if its host has initialized MPI, and is a single rank otherwise.
#ifndef ZLUA_H
#define ZLUA_H

#ifdef __cplusplus
extern "C" {
#endif

#define ZL_VERSION "0.1.0"
#define ZL_API __attribute__((visibility("default")))

struct lua_State;

// What the program around zlua does for it. Any field may be zero.
typedef struct zl_host {
  // A memory budget bounds the whole process, and not only zlua's own bytes.
  int owns_process;
  void *context;
  // Says whom this rank has long been waiting for. It is called from another thread. If `is_fatal`,
  // a rank is unreachable and every collective will fail, but this one may be stuck in a device.
  void (*notify)(void *context, const char *text, int is_fatal);
  // For z.stop_requested(): whether the job should save and end.
  int (*wants_stop)(void *context);
} zl_host;

// Call it before zlua is opened in the state. The fields are copied.
ZL_API void zl_set_host(struct lua_State *L, const zl_host *host);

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
