// zlua's C API, for C and C++. docs/embedding.md is its manual.
//
// Each Lua state has a runtime of its own, for one thread at a time. No call raises a Lua error,
// prints, exits, handles a signal, or starts or ends MPI. One that fails returns NULL or a value
// other than 0, leaves the Lua stack as it was, and sets zl_last_error().
//
// Kernels take up to 1 MiB of the calling thread's stack, and zlua's own threads block all signals.
// On a processor with AMX, zlua asks Linux for its tiles, after which a small sigaltstack is
// refused.
#ifndef ZLUA_H
#define ZLUA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ZL_VERSION "0.2.0"
#define ZL_API __attribute__((visibility("default")))

struct lua_State;       // of LuaJIT's lua.h
struct DLManagedTensor; // of dlpack/dlpack.h

// The kinds of notice. Treat any other as ZL_NOTICE_INFO.
enum {
  ZL_NOTICE_INFO,
  ZL_NOTICE_FATAL,    // a rank is unreachable, and this one may be stuck waiting for it in a device
  ZL_NOTICE_PROGRESS, // it replaces the last of its kind, and an empty one ends the series
};

// The options of zl_open. Zero all of it and set `size`: any other field may stay zero.
typedef struct zl_host {
  size_t size;              // sizeof(zl_host), by which later versions tell the fields that it has
  const void *communicator; // points to an MPI_Comm; NULL is one rank, and no call to MPI at all
  int64_t ram_budget;       // in bytes
  int64_t gpu_budget;       // an error without a GPU
  const char *spill_dir;
  int threads;
  int owns_process; // the RAM budget bounds the whole process, and not only the tensors' bytes
  void *context;    // for the callbacks, which may not call zlua
  // A line for the user, without a newline. It is called from zlua's own threads too.
  void (*notify)(void *context, const char *text, int kind);
  // For z.stop_requested(): whether the job should save and end.
  int (*wants_stop)(void *context);
} zl_host;

// An argument or a result of zl_call_function: the tensor, or if that is NULL, the number.
typedef struct zl_value {
  struct DLManagedTensor *tensor;
  double number;
} zl_value;

// Collective. Opens zlua in L, or with NULL in a new state, and returns that state. `host` may be
// NULL, and need not outlast the call.
ZL_API struct lua_State *zl_open(struct lua_State *L, const zl_host *host);

// Collective. Waits until every rank has finished, and fails if one had more to do. Either way it
// closes a state that zl_open made. The host's own keeps its runtime until lua_close.
// NULL is harmless.
ZL_API int zl_close(struct lua_State *L);

// Why the calling thread's last failed call failed.
ZL_API const char *zl_last_error(void);

// Each runs a chunk of Lua, with `count` strings as its `...` and in the global `arg`.
ZL_API int zl_run_file(struct lua_State *L, const char *path, const char *const *arguments,
                       int count);
ZL_API int zl_run_string(struct lua_State *L, const char *source, const char *const *arguments,
                         int count);

// Calls a global function, such as "step" or "trainer.step". Tensors go in as by zl_push_tensor,
// and come out as by zl_take_tensor. A boolean result is 0 or 1, and any other type is an error.
// The two lists may be one array. After a failure the results are zero.
ZL_API int zl_call_function(struct lua_State *L, const char *name, const zl_value *arguments,
                            int argument_count, zl_value *results, int result_count);

// Pushes a copy of the tensor. Its deleter, if it has one, runs whether or not that succeeds.
ZL_API int zl_push_tensor(struct lua_State *L, struct DLManagedTensor *tensor);

// Shares the elements of the tensor at `index`, for reading, and leaves it on the stack. They stay
// pinned and counted in the budget until the deleter runs: on any thread, even after L has closed.
ZL_API struct DLManagedTensor *zl_take_tensor(struct lua_State *L, int index);

// The loader behind `require "zlua"`. In a state that zl_open has not seen, it opens a runtime of
// one rank with the default options. Like any Lua function, it raises its errors.
ZL_API int luaopen_zlua(struct lua_State *L);

#ifdef __cplusplus
}
#endif

#endif
