// The Lua modules that the build puts inside the library.
#pragma once

#include <stddef.h>

typedef struct zl_embedded_module {
  const char *name; // as given to require: "zlua.nn" for lua/zlua/nn/init.lua
  const char *path; // for tracebacks: "zlua/nn/init.lua"
  const char *source;
  size_t size;
} zl_embedded_module;

// Ends with an entry whose name is NULL.
extern const zl_embedded_module zl_embedded_modules[];
