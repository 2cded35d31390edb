#include "bind/arguments.h"

#include <math.h>
#include <string.h>

void zl_type_error(lua_State *L, int index, const char *caller, const char *what,
                   const char *expected) {
  const char *found = NULL;
  if (lua_isnoneornil(L, index)) {
    found = "nil";
  } else if (lua_type(L, index) == LUA_TNUMBER) {
    found = lua_pushfstring(L, "%f", lua_tonumber(L, index));
  } else if (lua_type(L, index) == LUA_TSTRING) {
    found = lua_pushfstring(L, "'%s'", lua_tostring(L, index));
  } else {
    found = lua_pushfstring(
        L, "a %s",
        luaL_testudata(L, index, zl_tensor_type.name) ? "tensor" : luaL_typename(L, index));
  }
  zl_error(L, "%s: %s must be %s, not %s", caller, what, expected, found);
}

void *zl_object_argument(lua_State *L, int index, const zl_type *type, const char *caller,
                         const char *what) {
  void *object = zl_to_object(L, index, type);
  if (object) return object;
  char expected[64] = "a tensor";
  if (type != &zl_tensor_type) snprintf(expected, sizeof expected, "a %s", type->name);
  zl_type_error(L, index, caller, what, expected);
}

zl_tensor *zl_tensor_argument(lua_State *L, int index, const char *caller, const char *what) {
  return zl_object_argument(L, index, &zl_tensor_type, caller, what);
}

double zl_number_argument(lua_State *L, int index, const char *caller, const char *what) {
  if (lua_type(L, index) != LUA_TNUMBER) zl_type_error(L, index, caller, what, "a number");
  return lua_tonumber(L, index);
}

bool zl_boolean_argument(lua_State *L, int index, const char *caller, const char *what) {
  if (!lua_isboolean(L, index)) zl_type_error(L, index, caller, what, "true or false");
  return lua_toboolean(L, index);
}

const char *zl_string_argument(lua_State *L, int index, const char *caller, const char *what) {
  if (lua_type(L, index) != LUA_TSTRING) zl_type_error(L, index, caller, what, "a string");
  return lua_tostring(L, index);
}

void zl_function_argument(lua_State *L, int index, const char *caller, const char *what) {
  if (lua_isfunction(L, index)) return;
  if (!luaL_getmetafield(L, index, "__call")) zl_type_error(L, index, caller, what, "a function");
  lua_pop(L, 1);
}

zl_dtype zl_dtype_argument(lua_State *L, int index, const char *caller) {
  zl_dtype dtype = ZL_FLOAT32;
  if (zl_dtype_parse(zl_string_argument(L, index, caller, "dtype"), &dtype) != ZL_OK)
    zl_error(L, "%s: %s", caller, zl_message());
  return dtype;
}

int64_t zl_integer_argument(lua_State *L, int index, const char *caller, const char *what) {
  const double value = lua_type(L, index) == LUA_TNUMBER ? lua_tonumber(L, index) : NAN;
  if (value != floor(value)) zl_type_error(L, index, caller, what, "a whole number");
  if (fabs(value) > (double)ZL_MAX_SIZE)
    zl_type_error(L, index, caller, what, "at most 2^52 in size");
  return (int64_t)value;
}

int64_t zl_bounded_argument(lua_State *L, int index, int64_t least, int64_t most,
                            const char *caller, const char *what) {
  const int64_t value = zl_integer_argument(L, index, caller, what);
  if (value >= least && value <= most) return value;
  char expected[64];
  if (most == ZL_MAX_SIZE) {
    snprintf(expected, sizeof expected, "at least %lld", (long long)least);
  } else {
    snprintf(expected, sizeof expected, "from %lld to %lld", (long long)least, (long long)most);
  }
  zl_type_error(L, index, caller, what, expected);
}

int64_t zl_position_argument(lua_State *L, int index, const char *caller, const char *what) {
  const int64_t position = zl_integer_argument(L, index, caller, what);
  if (position == 0)
    zl_error(L, "%s: %s counts from 1, or from -1 at the end, so it cannot be 0", caller, what);
  return position > 0 ? position - 1 : position;
}

int64_t zl_size_argument(lua_State *L, int index, const char *caller, const char *what) {
  int64_t bytes = 0;
  if (lua_type(L, index) == LUA_TSTRING) {
    if (zl_size_parse(lua_tostring(L, index), &bytes) != ZL_OK)
      zl_error(L, "%s: %s: %s", caller, what, zl_message());
    return bytes;
  }
  const double value = lua_type(L, index) == LUA_TNUMBER ? lua_tonumber(L, index) : NAN;
  if (!(value >= 0 && value <= (double)ZL_MAX_SIZE))
    zl_type_error(L, index, caller, what, "bytes, or a size such as \"1.5GiB\"");
  return (int64_t)value;
}

zl_tensor_list zl_list_argument(lua_State *L, int index, int count, const char *caller,
                                const char *what) {
  if (!lua_istable(L, index)) zl_type_error(L, index, caller, what, "a list of tensors");
  zl_tensor_list list = {.count = count < 0 ? (int)lua_objlen(L, index) : count};
  list.items = lua_newuserdata(L, list.count * sizeof(zl_tensor *));
  lua_createtable(L, list.count, 0);
  for (int i = 0; i < list.count; i++) {
    lua_rawgeti(L, index, i + 1);
    list.items[i] = zl_to_object(L, -1, &zl_tensor_type);
    if (!list.items[i] && count < 0) {
      const int item = lua_gettop(L);
      zl_type_error(L, item, caller, lua_pushfstring(L, "item %d of %s", i + 1, what), "a tensor");
    }
    lua_rawseti(L, -2, i + 1);
  }
  lua_setfenv(L, -2);
  return list;
}

// Edits from one word to another, counting only their first characters.
static int distance(const char *a, const char *b) {
  enum { LONGEST = 32 };
  const int width = (int)strnlen(b, LONGEST);
  int row[LONGEST + 1] = {0};
  for (int j = 0; j <= width; j++) row[j] = j;
  for (int i = 0; a[i] && i < LONGEST; i++) {
    int diagonal = row[0]++;
    for (int j = 1; j <= width; j++) {
      const int edits = (int)zl_min(zl_min(row[j], row[j - 1]) + 1, diagonal + (a[i] != b[j - 1]));
      diagonal = row[j];
      row[j] = edits;
    }
  }
  return row[width];
}

void zl_check_options(lua_State *L, int index, const char *caller, const char *const *keys,
                      int count) {
  if (lua_isnoneornil(L, index)) return;
  if (!lua_istable(L, index)) zl_type_error(L, index, caller, "the options", "a table");
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
    const char *key = zl_string_argument(L, -2, caller, "an option's name");
    int nearest = 0;
    while (nearest < count && strcmp(key, keys[nearest]) != 0) nearest++;
    if (nearest < count) continue;
    if (count == 0) zl_error(L, "%s: unknown option '%s'; it takes none", caller, key);
    nearest = 0;
    for (int i = 1; i < count; i++) {
      if (distance(key, keys[i]) < distance(key, keys[nearest])) nearest = i;
    }
    zl_error(L, "%s: unknown option '%s'; did you mean '%s'?", caller, key, keys[nearest]);
  }
}

bool zl_push_option(lua_State *L, int index, const char *key) {
  if (lua_istable(L, index)) {
    lua_pushstring(L, key);
    lua_rawget(L, index);
  } else {
    lua_pushnil(L);
  }
  return !lua_isnil(L, -1);
}
