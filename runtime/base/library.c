#include "base/library.h"

#include <dlfcn.h>
#include <string.h>

zl_status zl_library_load(const char *name, const zl_symbol *symbols) {
  void *library = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
  for (; symbols->name; symbols++) {
    void *function = library ? dlsym(library, symbols->name) : NULL;
    if (!function) return zl_fail(ZL_INVALID, "%s", dlerror());
    memcpy(symbols->pointer, &function, sizeof function);
  }
  return ZL_OK;
}
