#include "backend/module.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/shipped.h"

void zl_module_path(const char *name, char *path, size_t size) {
  snprintf(path, size, "%s/zlua_%s.so", zl_library_folder(), name);
}

// The library stays loaded: CUDA's cannot safely be unloaded.
zl_status zl_module_load(const char *path, const zl_module_host *host, zl_backend **backend) {
  if (access(path, F_OK) != 0) {
    return zl_fail(ZL_INVALID,
                   "this build has no %s; it is built where there is an NVIDIA driver, the CUDA "
                   "toolkit and NCCL",
                   path);
  }
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void *entry = library ? dlsym(library, ZL_MODULE_ENTRY) : NULL;
  if (!entry) return zl_fail(ZL_INVALID, "%s", dlerror());
  zl_module_open *open = NULL;
  memcpy(&open, &entry, sizeof open);
  return open(host, backend);
}
