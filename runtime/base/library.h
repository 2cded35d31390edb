// Libraries that only some jobs need, which are loaded on first use and stay loaded.
#pragma once

#include "base/status.h"

typedef struct zl_symbol {
  const char *name;
  void *pointer; // to the function pointer to set
} zl_symbol;

// Sets each pointer of a list that ends with {0}. A failure is ZL_INVALID with the loader's words.
zl_status zl_library_load(const char *name, const zl_symbol *symbols);
