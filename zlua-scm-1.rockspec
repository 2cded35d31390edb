rockspec_format = "3.0"
package = "zlua"
version = "scm-1"
-- `luarocks make` builds the clone that it runs in. For `luarocks build`, name your clone's URL.
source = { url = "git+file:///path/to/zlua" }
description = {
  summary = "Trains models whose state does not fit in memory",
  detailed = "The zlua executable and the module for LuaJIT. See docs/installing.md.",
}
supported_platforms = { "linux" }
dependencies = { "lua == 5.1", "argparse", "lpeg" }
build = {
  type = "cmake",
  variables = {
    CMAKE_INSTALL_PREFIX = "$(PREFIX)",
    -- LuaRocks moves bin/ and lib/ into its tree, and leaves the other folders in the rock.
    CMAKE_INSTALL_LIBDIR = "runtime",
    ZLUA_LUA_MODULE_DIR = "lib",
    ZLUA_RELOCATABLE = "OFF",
  },
  copy_directories = {},
}
