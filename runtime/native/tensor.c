// The tensor userdata: what it is, and its values to and from Lua tables.
#include <math.h>

#include "chunk/group.h"
#include "dist/transform.h"
#include "native/native.h"
#include "tensor/initializer.h"
#include "tensor/launch.h"

static zl_tensor *self_of(lua_State *L, const char *caller) {
  zl_look(L);
  return zl_tensor_argument(L, 1, caller, "self");
}

static int shape(lua_State *L) {
  zl_push_shape(L, zl_whole_shape(self_of(L, "shape")));
  return 1;
}

static int size(lua_State *L) {
  const zl_shape *sizes = zl_whole_shape(self_of(L, "size"));
  if (lua_isnoneornil(L, 2)) return shape(L);
  const int64_t dim = zl_position_argument(L, 2, "size", "dim");
  if (dim < -sizes->rank || dim >= sizes->rank)
    zl_error(L, "size: shape %s has no dim %f", zl_shape_text(sizes).chars, lua_tonumber(L, 2));
  lua_pushnumber(L, (double)sizes->size[dim < 0 ? dim + sizes->rank : dim]);
  return 1;
}

static int dim_count(lua_State *L) {
  lua_pushinteger(L, self_of(L, "dim")->shape.rank);
  return 1;
}

static int numel(lua_State *L) {
  lua_pushnumber(L, (double)zl_shape_count(zl_whole_shape(self_of(L, "numel"))));
  return 1;
}

static int dtype_name(lua_State *L) {
  lua_pushstring(L, zl_dtype_name(self_of(L, "dtype")->dtype));
  return 1;
}

static int element_size(lua_State *L) {
  lua_pushinteger(L, zl_dtype_size(self_of(L, "element_size")->dtype));
  return 1;
}

static int device(lua_State *L) {
  const zl_tensor *tensor = self_of(L, "device");
  lua_pushstring(L, zl_tensor_is_meta(tensor) ? "meta" : tensor->storage->runtime->backend->name);
  return 1;
}

// Lua sees the 16-bit floats as float32.
static zl_dtype exchanged_as(zl_dtype dtype) {
  return zl_dtype_is_floating(dtype) ? ZL_FLOAT32 : dtype;
}

static void push_values(lua_State *L, const zl_shape *sizes, int dim, zl_dtype dtype,
                        const void *values, int64_t *next) {
  if (dim < sizes->rank) {
    lua_createtable(L, (int)sizes->size[dim], 0);
    for (int i = 1; i <= sizes->size[dim]; i++) {
      push_values(L, sizes, dim + 1, dtype, values, next);
      lua_rawseti(L, -2, i);
    }
  } else if (dtype == ZL_BOOL) {
    lua_pushboolean(L, ((const uint8_t *)values)[(*next)++]);
  } else {
    lua_pushnumber(L, dtype == ZL_INT64 ? (double)((const int64_t *)values)[(*next)++]
                                        : ((const float *)values)[(*next)++]);
  }
}

// Pushes room for the values. Lua's own limit on a table is 2^27 items.
static void *push_scratch(lua_State *L, const zl_shape *sizes, zl_dtype dtype, const char *caller) {
  int64_t items = 1;
  for (int dim = 0; dim < sizes->rank && items > 0; dim++) {
    if (!zl_multiply(items, sizes->size[dim], &items) || items > (int64_t)1 << 27) {
      zl_error(L, "%s: shape %s is too large for Lua tables", caller, zl_shape_text(sizes).chars);
    }
  }
  return lua_newuserdata(L, items * zl_dtype_size(dtype));
}

static int push_as(lua_State *L, const char *caller, zl_tensor *tensor, const zl_shape *sizes) {
  zl_enter(L);
  const zl_dtype dtype = exchanged_as(tensor->dtype);
  void *values = push_scratch(L, sizes, dtype, caller);
  zl_scope scope = zl_begin(L);
  if (zl_tensor_is_tiled(tensor)) tensor = zl_redistribute(&scope, tensor, (zl_spec){0});
  zl_tensor_read(&scope, zl_as(&scope, tensor, dtype), values);
  zl_finish(L, &scope);
  push_values(L, sizes, 0, dtype, values, &(int64_t){0});
  return 1;
}

static int totable(lua_State *L) {
  zl_tensor *tensor = self_of(L, "totable");
  return push_as(L, "totable", tensor, zl_whole_shape(tensor));
}

static int item(lua_State *L) {
  zl_tensor *tensor = self_of(L, "item");
  if (zl_shape_count(zl_whole_shape(tensor)) != 1)
    zl_error(L, "item: the tensor must have one element, but its shape is %s",
             zl_shape_text(zl_whole_shape(tensor)).chars);
  return push_as(L, "item", tensor, &(zl_shape){0});
}

// Reads, and pops, the value on top of the stack.
static void read_values(lua_State *L, const zl_shape *sizes, int dim, zl_dtype dtype, void *values,
                        int64_t *next) {
  const bool nested = lua_istable(L, -1);
  if (nested != (dim < sizes->rank) || (nested && (int64_t)lua_objlen(L, -1) != sizes->size[dim])) {
    zl_error(L,
             "tensor: the rows are ragged: the first ones make shape %s, and a later one differs "
             "in dim %d",
             zl_shape_text(sizes).chars, dim + 1);
  }
  for (int i = 1; nested && i <= sizes->size[dim]; i++) {
    lua_rawgeti(L, -1, i);
    read_values(L, sizes, dim + 1, dtype, values, next);
  }
  if (!nested) {
    const double value = lua_isboolean(L, -1) ? lua_toboolean(L, -1)
                                              : zl_number_argument(L, -1, "tensor", "each value");
    if (dtype == ZL_INT64 && !(value == floor(value) && fabs(value) < 0x1p63))
      zl_type_error(L, -1, "tensor", "an int64 value", "a whole number");
    if (dtype == ZL_BOOL) ((uint8_t *)values)[*next] = value != 0;
    if (dtype == ZL_INT64) ((int64_t *)values)[*next] = (int64_t)value;
    if (dtype == ZL_FLOAT32) ((float *)values)[*next] = (float)value;
    ++*next;
  }
  lua_pop(L, 1);
}

static int new_tensor(lua_State *L) {
  zl_enter(L);
  lua_settop(L, 2);
  zl_check_options(L, 2, "tensor", (const char *[]){"dtype"}, 1);
  zl_shape sizes = {0};
  for (lua_pushvalue(L, 1); lua_istable(L, -1); lua_rawgeti(L, -1, 1)) {
    if (sizes.rank == ZL_MAX_DIMS) zl_error(L, "tensor: a tensor has at most %d dims", ZL_MAX_DIMS);
    sizes.size[sizes.rank++] = (int64_t)lua_objlen(L, -1);
  }
  zl_dtype dtype = lua_isboolean(L, -1) ? ZL_BOOL : ZL_FLOAT32;
  lua_settop(L, 2);
  if (zl_push_option(L, 2, "dtype")) dtype = zl_dtype_argument(L, -1, "tensor");
  void *values = push_scratch(L, &sizes, exchanged_as(dtype), "tensor");
  lua_pushvalue(L, 1);
  read_values(L, &sizes, 0, exchanged_as(dtype), values, &(int64_t){0});
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  zl_tensor *tensor = zl_empty(&scope, exchanged_as(dtype), sizes);
  zl_tensor_write(&scope, tensor, values);
  return zl_return_tensor(
      L, &scope, result, dtype == exchanged_as(dtype) ? tensor : zl_copy_as(&scope, tensor, dtype));
}

static int with_role(lua_State *L, zl_role role, const char *caller) {
  zl_enter(L);
  zl_tensor *values = zl_tensor_argument(L, 1, caller, "the value");
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  if (role != ZL_PARAMETER && zl_tensor_is_tiled(values))
    zl_refuse(&scope, "%s: a buffer is never sharded", caller);
  zl_tensor *tensor = zl_duplicate(&scope, values);
  if (tensor) {
    tensor->role = role;
    if (role == ZL_PARAMETER) zl_as_tile(&scope, tensor, &values->spec);
    tensor->requires_grad = role == ZL_PARAMETER && zl_dtype_is_floating(tensor->dtype);
    if (tensor->storage->buffer) zl_buffer_set_kind(tensor->storage->buffer, ZL_KIND_PARAMETER);
  }
  return zl_return_tensor(L, &scope, result, tensor);
}

static int new_parameter(lua_State *L) {
  return with_role(L, ZL_PARAMETER, "nn.Parameter");
}

static int new_buffer(lua_State *L) {
  return with_role(L, ZL_MODULE_BUFFER, "nn.Buffer");
}

static int role_name(lua_State *L) {
  static const char *const names[] = {
      [ZL_PLAIN] = "tensor", [ZL_PARAMETER] = "parameter", [ZL_MODULE_BUFFER] = "buffer"};
  const zl_tensor *tensor = zl_to_object(L, 1, &zl_tensor_type);
  lua_pushstring(L, tensor ? names[tensor->role] : NULL);
  return 1;
}

static int set_name(lua_State *L) {
  zl_enter(L);
  ZL_CHECK(L, zl_tensor_set_name(self_of(L, "set_name"),
                                 zl_string_argument(L, 2, "set_name", "the name")));
  return 0;
}

static int label(lua_State *L) {
  lua_pushstring(L, zl_tensor_label(self_of(L, "label")).chars);
  return 1;
}

static int materialize(lua_State *L) {
  zl_enter(L);
  zl_tensor *tensor = self_of(L, "materialize");
  zl_scope scope = zl_begin(L);
  zl_materialize(&scope, tensor);
  zl_finish(L, &scope);
  return 0;
}

static int slabs(lua_State *L) {
  const zl_tensor *tensor = self_of(L, "slabs");
  const zl_slabs cut = zl_slabs_of(tensor->storage->runtime, &tensor->shape);
  lua_pushnumber(L, (double)cut.count);
  lua_pushnumber(L, (double)cut.elements);
  lua_pushnumber(L, (double)zl_slab_footprint(tensor->storage->runtime, 1));
  return 3;
}

void zl_open_tensor(lua_State *L) {
  zl_add_type(L, &zl_tensor_type,
              (luaL_Reg[]){{"shape", shape},
                           {"size", size},
                           {"dim", dim_count},
                           {"numel", numel},
                           {"dtype", dtype_name},
                           {"element_size", element_size},
                           {"device", device},
                           {"totable", totable},
                           {"item", item},
                           {0}});
  zl_add_functions(L, (luaL_Reg[]){{"tensor", new_tensor},
                                   {"parameter", new_parameter},
                                   {"buffer", new_buffer},
                                   {"role", role_name},
                                   {"set_name", set_name},
                                   {"label", label},
                                   {"materialize", materialize},
                                   {"slabs", slabs},
                                   {0}});
}
