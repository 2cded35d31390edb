// JSON's objects, lists and null in Lua. Every `index` is absolute.
#include "native/json.h"

#include <string.h>

#include "io/json_walk.h"

static char null_key, list_key, remember_key; // their addresses are keys in the registry

static void push_registered(lua_State *L, char *key) {
  lua_pushlightuserdata(L, key);
  lua_rawget(L, LUA_REGISTRYINDEX);
}

void zl_json_push_null(lua_State *L) {
  push_registered(L, &null_key);
}

bool zl_json_is_null(lua_State *L, int index) {
  zl_json_push_null(L);
  const bool is_null = lua_rawequal(L, index, -1);
  lua_pop(L, 1);
  return is_null;
}

// An object's __newindex.
static int remember(lua_State *L) {
  luaL_checktype(L, 1, LUA_TTABLE);
  lua_settop(L, 3);
  if (!lua_isnil(L, 3) && lua_getmetatable(L, 1)) {
    lua_pushvalue(L, 2);
    lua_rawseti(L, 4, (int)lua_objlen(L, 4) + 1);
    lua_pop(L, 1);
  }
  lua_rawset(L, 1);
  return 0;
}

void zl_json_push_object(lua_State *L, int count) {
  lua_createtable(L, 0, count);
  lua_createtable(L, count, 1);
  push_registered(L, &remember_key);
  lua_setfield(L, -2, "__newindex");
  lua_setmetatable(L, -2);
}

static void push_list_metatable(lua_State *L) {
  lua_createtable(L, 0, 2);
  lua_pushboolean(L, true);
  lua_setfield(L, -2, "is_json_list");
}

void zl_json_push_list(lua_State *L, int count) {
  lua_createtable(L, count, 0);
  push_registered(L, &list_key);
  lua_setmetatable(L, -2);
}

zl_json_shape zl_json_shape_of(lua_State *L, int index) {
  const int top = lua_gettop(L);
  zl_json_shape shape = ZL_JSON_PLAIN;
  if (luaL_getmetafield(L, index, "is_json_list")) {
    shape = ZL_JSON_LIST;
  } else if (luaL_getmetafield(L, index, "__newindex") && lua_tocfunction(L, -1) == remember) {
    shape = ZL_JSON_OBJECT;
  }
  lua_settop(L, top);
  return shape;
}

void zl_json_mark_float(lua_State *L, int index) {
  const int key = lua_gettop(L);
  if (!luaL_getmetafield(L, index, "floats")) {
    lua_newtable(L);
    if (zl_json_shape_of(L, index) == ZL_JSON_LIST) {
      push_list_metatable(L);
      lua_setmetatable(L, index);
    }
    lua_getmetatable(L, index);
    lua_pushvalue(L, -2);
    lua_setfield(L, -2, "floats");
    lua_pop(L, 1);
  }
  lua_pushvalue(L, key);
  lua_pushvalue(L, key);
  lua_rawget(L, index);
  lua_rawset(L, -3);
  lua_settop(L, key - 1);
}

bool zl_json_is_float(lua_State *L, int index) {
  const int key = lua_gettop(L);
  bool is_float = false;
  if (luaL_getmetafield(L, index, "floats") && lua_istable(L, -1)) {
    lua_pushvalue(L, key);
    lua_rawget(L, -2);
    lua_pushvalue(L, key);
    lua_rawget(L, index);
    is_float = lua_type(L, -1) == LUA_TNUMBER && lua_rawequal(L, -1, -2);
  }
  lua_settop(L, key - 1);
  return is_float;
}

typedef struct ranked_key {
  const char *bytes;
  size_t size;
  lua_Number rank; // in the order of assignment; those with none come last
} ranked_key;

static int compare_keys(const void *left, const void *right) {
  const ranked_key *a = left, *b = right;
  if (a->rank != b->rank) return a->rank < b->rank ? -1 : 1;
  const int order = memcmp(a->bytes, b->bytes, a->size < b->size ? a->size : b->size);
  return order ? order : (a->size > b->size) - (a->size < b->size);
}

// Pushes a table from each of the string keys to its rank, and returns their count, or -1.
static int push_ranks(lua_State *L, int index) {
  lua_newtable(L);
  const int ranks = lua_gettop(L);
  int count = 0;
  for (lua_pushnil(L); lua_next(L, index); count++) {
    if (lua_type(L, -2) != LUA_TSTRING) return -1;
    lua_pop(L, 1);
    lua_pushvalue(L, -1);
    lua_pushinteger(L, INT32_MAX);
    lua_rawset(L, ranks);
  }
  if (zl_json_shape_of(L, index) != ZL_JSON_OBJECT) return count;
  lua_getmetatable(L, index);
  for (int i = 1, assigned = (int)lua_objlen(L, -1); i <= assigned; i++) {
    lua_rawgeti(L, ranks + 1, i);
    lua_pushvalue(L, -1);
    lua_rawget(L, ranks);
    if (!lua_isnil(L, -1)) {
      lua_pop(L, 1);
      lua_pushinteger(L, i);
      lua_rawset(L, ranks);
    }
    lua_settop(L, ranks + 1);
  }
  lua_pop(L, 1);
  return count;
}

bool zl_json_push_keys(lua_State *L, int index) {
  const int ranks = lua_gettop(L) + 1, count = push_ranks(L, index);
  if (count < 0) {
    lua_settop(L, ranks - 1);
    lua_pushnil(L);
    return false;
  }
  ranked_key *keys = lua_newuserdata(L, count * sizeof *keys), *key = keys;
  for (lua_pushnil(L); lua_next(L, ranks); lua_pop(L, 1), key++) {
    key->bytes = lua_tolstring(L, -2, &key->size);
    key->rank = lua_tonumber(L, -1);
  }
  qsort(keys, count, sizeof *keys, compare_keys);
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    lua_pushlstring(L, keys[i].bytes, keys[i].size);
    lua_rawseti(L, -2, i + 1);
  }
  lua_replace(L, ranks);
  lua_settop(L, ranks);
  return true;
}

static int new_object(lua_State *L) {
  zl_json_push_object(L, 0);
  return 1;
}

static int new_list(lua_State *L) {
  zl_json_push_list(L, 0);
  return 1;
}

static int keys_of(lua_State *L) {
  luaL_checktype(L, 1, LUA_TTABLE);
  if (!zl_json_push_keys(L, 1)) zl_error(L, "an object's keys must be strings");
  return 1;
}

static int is_list(lua_State *L) {
  const zl_json_shape shape = lua_istable(L, 1) ? zl_json_shape_of(L, 1) : ZL_JSON_OBJECT;
  lua_pushboolean(L, shape == ZL_JSON_PLAIN ? lua_objlen(L, 1) > 0 : shape == ZL_JSON_LIST);
  return 1;
}

static int is_float(lua_State *L) {
  lua_settop(L, 2);
  lua_pushboolean(L, lua_istable(L, 1) && zl_json_is_float(L, 1));
  return 1;
}

static int cost(lua_State *L) {
  const char *text = zl_string_argument(L, 1, "json_cost", "the text");
  lua_pushnumber(L, (double)zl_json_cost(text, (int64_t)lua_objlen(L, 1)));
  return 1;
}

static int null_text(lua_State *L) {
  lua_pushliteral(L, "null");
  return 1;
}

static int get_null(lua_State *L) {
  zl_json_push_null(L);
  return 1;
}

// Pops a value into the registry, unless an earlier opening has put one there.
static void register_once(lua_State *L, char *key) {
  push_registered(L, key);
  if (lua_isnil(L, -1)) {
    lua_pushlightuserdata(L, key);
    lua_pushvalue(L, -3);
    lua_rawset(L, LUA_REGISTRYINDEX);
  }
  lua_pop(L, 2);
}

void zl_open_json(lua_State *L) {
  lua_newuserdata(L, 0);
  lua_newtable(L);
  lua_pushcfunction(L, null_text);
  lua_setfield(L, -2, "__tostring");
  lua_setmetatable(L, -2);
  register_once(L, &null_key);
  push_list_metatable(L);
  register_once(L, &list_key);
  lua_pushcfunction(L, remember);
  register_once(L, &remember_key);
  zl_add_type(L, &zl_json_text_type, (luaL_Reg[]){{0}});
  zl_add_functions(L, (luaL_Reg[]){{"json_decode", zl_json_decode},
                                   {"json_encode", zl_json_encode},
                                   {"json_null", get_null},
                                   {"json_object", new_object},
                                   {"json_list", new_list},
                                   {"json_keys", keys_of},
                                   {"json_is_list", is_list},
                                   {"json_is_float", is_float},
                                   {"json_cost", cost},
                                   {0}});
}
