// A back end in a shared library of its own, loaded at run time.
#pragma once

#include <stddef.h>

#include "backend/backend.h"

// Changes with any struct that a module sees.
enum { ZL_MODULE_VERSION = 9 };

// What a module may ask of the runtime. It lasts as long as the back end.
typedef struct zl_module_host {
  int version;
  int local_rank, local_ranks; // on this host, to choose a device by
  bool owns_process;           // budgets bound the whole process, and not only the runtime's bytes
  // A module has no zl_message of its own: these set and give the calling thread's.
  void (*set_message)(const char *text);
  const char *(*message)(void);
  // Collective over `ranks`. Gives them all the first one's bytes, and waits for them.
  zl_status (*share)(void *context, zl_ranks ranks, void *bytes, int64_t count);
  // The seconds after which a wait for other ranks fails, or 0 for never. Any thread may ask.
  double (*timeout)(void *context);
  // Whether the ranks have yet to agree on a collective that has been started. It fails once they
  // cannot, and then that collective will never end. Any thread may ask.
  zl_status (*is_unchecked)(void *context, bool *unchecked);
  void *context;
} zl_module_host;

// The module's one exported function. A failure says what is missing, and leaves nothing open.
// The runtime calls the back end from one thread at a time, but any thread may wait for its events.
typedef zl_status zl_module_open(const zl_module_host *host, zl_backend **backend);
#define ZL_MODULE_ENTRY "zl_open_backend"

// Where the module of that name is: beside libzlua.
void zl_module_path(const char *name, char *path, size_t size);
zl_status zl_module_load(const char *path, const zl_module_host *host, zl_backend **backend);
