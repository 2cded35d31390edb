// The build defines ZL_LIBRARY_FOLDER, from this binary's folder, and ZL_SHIPPED_FOLDER, from that.
#include "base/shipped.h"

#include <dlfcn.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>

static char library_folder[PATH_MAX];

static bool resolve(const char *from, const char *way, char found[PATH_MAX]) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", way[0] == '/' ? "" : from, way);
  return realpath(path, found);
}

// As the library loads, since the loader's name for it may be relative to a folder that is left.
__attribute__((constructor)) static void find_library_folder(void) {
  Dl_info binary;
  char path[PATH_MAX];
  if (dladdr(library_folder, &binary) && realpath(binary.dli_fname, path))
    resolve(dirname(path), ZL_LIBRARY_FOLDER, library_folder);
}

const char *zl_library_folder(void) {
  return library_folder;
}

bool zl_shipped_path(const char *name, char path[PATH_MAX]) {
  char folder[PATH_MAX];
  return (resolve(library_folder, "shipped", folder) || // only a build tree has this
          resolve(library_folder, ZL_SHIPPED_FOLDER, folder)) &&
         resolve(folder, name, path);
}
