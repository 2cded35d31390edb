// Files from Lua.
#include "bind/arguments.h"

void zl_open_io(lua_State *L) {
  zl_add_functions(L, (luaL_Reg[]){{0}});
}
