// JSON as Lua values; lua/zlua/io/json.lua describes them. jansson cannot serve here, since it
// refuses Python's NaN and long integers, and its tree would double a row's memory and time.
//
// An object has a metatable of its own, whose items are its keys in the order of their assignment.
// Lists share one. A metatable's `floats` has the whole numbers that were written like 2.0, by key.
#pragma once

#include "native/io.h"

enum { ZL_JSON_DEEPEST = 100 };

typedef enum zl_json_shape { ZL_JSON_PLAIN, ZL_JSON_OBJECT, ZL_JSON_LIST } zl_json_shape;

void zl_json_push_null(lua_State *L);
bool zl_json_is_null(lua_State *L, int index);

// Pushes an empty one, with room for `count` members. An object takes them by lua_settable.
void zl_json_push_object(lua_State *L, int count);
void zl_json_push_list(lua_State *L, int count);

// Of the table at `index`.
zl_json_shape zl_json_shape_of(lua_State *L, int index);

// Pops a key, whose number in the object or list at `index` is a float even if it is whole.
void zl_json_mark_float(lua_State *L, int index);
// Pops a key, and says whether it was marked and still has that number.
bool zl_json_is_float(lua_State *L, int index);

// Pushes the keys of the table at `index`, or returns false and pushes nil if any is not a string.
bool zl_json_push_keys(lua_State *L, int index);

extern const zl_type zl_json_text_type;
int zl_json_decode(lua_State *L);
int zl_json_encode(lua_State *L);
