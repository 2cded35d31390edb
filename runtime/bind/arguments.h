// Reading Lua arguments. `caller` and `what` name the function and the argument in errors.
#pragma once

#include "bind/binding.h"
#include "tensor/function.h"

// Raises "caller: what must be `expected`, not ...".
_Noreturn void zl_type_error(lua_State *L, int index, const char *caller, const char *what,
                             const char *expected);

void *zl_object_argument(lua_State *L, int index, const zl_type *type, const char *caller,
                         const char *what);
zl_tensor *zl_tensor_argument(lua_State *L, int index, const char *caller, const char *what);
double zl_number_argument(lua_State *L, int index, const char *caller, const char *what);
bool zl_boolean_argument(lua_State *L, int index, const char *caller, const char *what);
const char *zl_string_argument(lua_State *L, int index, const char *caller, const char *what);
void zl_function_argument(lua_State *L, int index, const char *caller, const char *what);
zl_dtype zl_dtype_argument(lua_State *L, int index, const char *caller);
// A whole number of at most ZL_MAX_SIZE either way.
int64_t zl_integer_argument(lua_State *L, int index, const char *caller, const char *what);
int64_t zl_bounded_argument(lua_State *L, int index, int64_t least, int64_t most,
                            const char *caller, const char *what);
// Turns a dim or index counted from 1 into one counted from 0. A negative one stays as it is.
int64_t zl_position_argument(lua_State *L, int index, const char *caller, const char *what);
// Bytes, or text such as "1.5GiB".
int64_t zl_size_argument(lua_State *L, int index, const char *caller, const char *what);

// The table's first `count` items, or all if that is negative; only then must each be a tensor.
// Pushes one value, which keeps the list and its tensors alive.
zl_tensor_list zl_list_argument(lua_State *L, int index, int count, const char *caller,
                                const char *what);

// Refuses an options table with any other key than these, suggesting the nearest. Nil passes.
void zl_check_options(lua_State *L, int index, const char *caller, const char *const *keys,
                      int count);
// Pushes an option from a table that may be nil, and returns whether it is set.
bool zl_push_option(lua_State *L, int index, const char *key);
