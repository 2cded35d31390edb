// Where zlua's own files are. They are found from the library, so an installation can be moved.
#pragma once

#include <limits.h>
#include <stdbool.h>

// The folder of libzlua and the back ends' modules.
const char *zl_library_folder(void);

// Finds one of the shipped files or folders, such as "scripts/train.lua" or "lua".
bool zl_shipped_path(const char *name, char path[PATH_MAX]);
