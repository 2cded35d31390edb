// JSON to and from Lua values. null is nil, and so are numbers that JSON cannot hold.
#include <jansson.h>
#include <malloc.h>
#include <math.h>

#include "bind/io.h"
#include "io/json_walk.h"

enum { DEEPEST_NESTING = 100 };

static void release_json(void *json) {
  json_decref(json);
}

// Owns a document while Lua may raise.
static const zl_type json_owner_type = {"zlua.Json", release_json};

static bool push_json(lua_State *L, json_t *json, int depth) {
  if (depth > DEEPEST_NESTING) return false;
  luaL_checkstack(L, 3, "JSON");
  if (json_is_object(json) || json_is_array(json)) {
    lua_newtable(L);
    const char *key;
    json_t *value;
    json_object_foreach(json, key, value) {
      if (!push_json(L, value, depth + 1)) return false;
      lua_setfield(L, -2, key);
    }
    for (size_t i = 0; i < json_array_size(json); i++) {
      if (!push_json(L, json_array_get(json, i), depth + 1)) return false;
      lua_rawseti(L, -2, (int)i + 1);
    }
  } else if (json_is_string(json)) {
    lua_pushlstring(L, json_string_value(json), json_string_length(json));
  } else if (json_is_number(json)) {
    lua_pushnumber(L, json_number_value(json));
  } else if (json_is_boolean(json)) {
    lua_pushboolean(L, json_is_true(json));
  } else {
    lua_pushnil(L);
  }
  return true;
}

static int decode(lua_State *L) {
  zl_look(L);
  const char *text = zl_string_argument(L, 1, "json_decode", "the text");
  zl_handle *owner = zl_push_handle(L, &json_owner_type);
  json_error_t error;
  owner->object =
      json_loadb(text, lua_objlen(L, 1), JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &error);
  if (!owner->object)
    return zl_return_failure(L, zl_fail(ZL_INVALID, "line %d: %s", error.line, error.text));
  const bool pushed = push_json(L, owner->object, 1);
  zl_release_now(owner);
  if (lua_objlen(L, 1) > 64 * ZL_KIB)
    malloc_trim(0); // what stays resident counts against the budget
  if (pushed) return 1;
  return zl_return_failure(L,
                           zl_fail(ZL_INVALID, "it is nested more than %d deep", DEEPEST_NESTING));
}

static int cost(lua_State *L) {
  const char *text = zl_string_argument(L, 1, "json_cost", "the text");
  lua_pushnumber(L, (double)zl_json_cost(text, (int64_t)lua_objlen(L, 1)));
  return 1;
}

// dearest_line(path, per_byte, longest)
static int dearest_line(lua_State *L) {
  static const char caller[] = "dearest_line";
  const char *path = zl_path_argument(L, 1, caller);
  const int64_t per_byte = zl_bounded_argument(L, 2, 0, ZL_KIB, caller, "the cost of a byte");
  const int64_t longest = zl_bounded_argument(L, 3, 0, ZL_GIB, caller, "the limit");
  zl_json_line line;
  const zl_status status = zl_json_dearest_line(path, per_byte, longest, &line);
  if (status != ZL_OK) return zl_return_failure(L, status);
  lua_newtable(L);
  zl_set_number(L, "number", line.number);
  zl_set_number(L, "size", line.extent.size);
  zl_set_number(L, "cost", line.extent.cost);
  return 1;
}

static json_t *from_number(double number) {
  if (!isfinite(number)) return json_null();
  const bool whole = number == floor(number) && fabs(number) <= 0x1p53;
  return whole ? json_integer((json_int_t)number) : json_real(number);
}

// The value on top of the stack, or NULL if JSON cannot hold it. Never raises.
static json_t *to_json(lua_State *L, int depth) {
  const int type = lua_type(L, -1);
  if (type == LUA_TNIL) return json_null();
  if (type == LUA_TBOOLEAN) return json_boolean(lua_toboolean(L, -1));
  if (type == LUA_TNUMBER) return from_number(lua_tonumber(L, -1));
  if (type == LUA_TSTRING) return json_stringn(lua_tostring(L, -1), lua_objlen(L, -1));
  if (type != LUA_TTABLE || depth > DEEPEST_NESTING) return NULL;
  const int table = lua_gettop(L);
  const int length = (int)lua_objlen(L, table);
  json_t *json = length > 0 ? json_array() : json_object();
  bool sound = true;
  for (int i = 1; i <= length && sound; i++) {
    lua_rawgeti(L, table, i);
    sound = json_array_append_new(json, to_json(L, depth + 1)) == 0;
    lua_pop(L, 1);
  }
  for (lua_pushnil(L); length == 0 && sound && lua_next(L, table); lua_pop(L, 1)) {
    sound = lua_type(L, -2) == LUA_TSTRING &&
            json_object_set_new(json, lua_tostring(L, -2), to_json(L, depth + 1)) == 0;
  }
  lua_settop(L, table);
  if (sound) return json;
  json_decref(json);
  return NULL;
}

// json_encode(value, indent). Keys are sorted, and numbers read back exactly.
static int encode(lua_State *L) {
  zl_look(L);
  const size_t flags = JSON_ENCODE_ANY | JSON_SORT_KEYS | JSON_INDENT(luaL_optinteger(L, 2, 0));
  lua_settop(L, 1);
  luaL_checkstack(L, 2 * DEEPEST_NESTING + LUA_MINSTACK, "JSON");
  zl_handle *owner = zl_push_handle(L, &json_owner_type);
  lua_pushvalue(L, 1);
  owner->object = to_json(L, 1);
  if (!owner->object)
    return zl_return_failure(L, zl_fail(ZL_INVALID, "JSON cannot hold this value"));
  const size_t size = json_dumpb(owner->object, NULL, 0, flags);
  char *text = lua_newuserdata(L, size);
  const bool dumped = size > 0 && json_dumpb(owner->object, text, size, flags) == size;
  zl_release_now(owner);
  if (!dumped) zl_error(L, "no memory for JSON");
  lua_pushlstring(L, text, size);
  return 1;
}

void zl_open_json(lua_State *L) {
  zl_add_type(L, &json_owner_type, (luaL_Reg[]){{0}});
  zl_add_functions(L, (luaL_Reg[]){{"json_decode", decode},
                                   {"json_encode", encode},
                                   {"json_cost", cost},
                                   {"dearest_line", dearest_line},
                                   {0}});
}
