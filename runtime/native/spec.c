// Distributed specs from Lua. A spec is a value, and lives in its userdata.
#include "dist/parameter.h"
#include "dist/transform.h"
#include "native/native.h"

static const zl_type spec_type = {"zlua.Spec", NULL};

typedef struct spec_handle {
  zl_handle handle;
  zl_spec spec;
} spec_handle;

static int push_spec(lua_State *L, const zl_spec *spec) {
  spec_handle *self = lua_newuserdata(L, sizeof *self);
  *self = (spec_handle){{&spec_type, &self->spec}, *spec};
  luaL_setmetatable(L, spec_type.name);
  return 1;
}

static zl_spec *spec_argument(lua_State *L, int index, const char *caller) {
  zl_look(L);
  return zl_object_argument(L, index, &spec_type, caller, "the spec");
}

static zl_group *optional_group(lua_State *L, int index, const char *caller) {
  return lua_isnoneornil(L, index)
             ? NULL
             : zl_object_argument(L, index, &zl_group_type, caller, "the group");
}

static int replicate(lua_State *L) {
  return push_spec(L, &(zl_spec){.group = optional_group(L, 1, "z.dist.Replicate")});
}

// shard(dims, parts, group, sections, uneven)
static int shard(lua_State *L) {
  static const char caller[] = "z.dist.Shard";
  const zl_runtime *runtime = zl_look(L)->runtime;
  lua_settop(L, 5);
  for (int list = 1; list <= 2; list++) {
    if (!lua_istable(L, list))
      zl_type_error(L, list, caller, list == 1 ? "dims" : "parts", "a list");
  }
  const size_t count = lua_objlen(L, 1);
  if (count < 1 || count > ZL_MAX_DIMS || lua_objlen(L, 2) != count) {
    zl_error(L, "%s: there must be from 1 to %d dims, and a number of parts for each", caller,
             ZL_MAX_DIMS);
  }
  zl_spec spec = {
      .group = optional_group(L, 3, caller), .count = (int)count, .uneven = lua_toboolean(L, 5)};
  if (!spec.group) spec.group = zl_comm_world(runtime->comm);
  spec.sections =
      lua_isnil(L, 4) ? 1 : (int)zl_bounded_argument(L, 4, 1, INT32_MAX, caller, "sections");
  for (int i = 0; i < spec.count; i++) {
    lua_rawgeti(L, 1, i + 1);
    lua_rawgeti(L, 2, i + 1);
    zl_bounded_argument(L, -2, -ZL_MAX_DIMS, ZL_MAX_DIMS, caller, "a dim");
    spec.dims[i] = (int)zl_position_argument(L, -2, caller, "a dim");
    spec.parts[i] = (int)zl_bounded_argument(L, -1, 1, INT32_MAX, caller, "a number of parts");
    lua_pop(L, 2);
  }
  if (zl_spec_check(&spec) != ZL_OK) zl_error(L, "%s: %s", caller, zl_message());
  return push_spec(L, &spec);
}

// A negative dim is resolved by the other spec's tensor, if it has been on one.
static int specs_equal(lua_State *L) {
  zl_spec specs[2] = {*spec_argument(L, 1, "=="), *spec_argument(L, 2, "==")};
  for (int side = 0; side < 2; side++) {
    for (int i = 0; i < specs[side].count; i++) {
      if (specs[side].dims[i] < 0) specs[side].dims[i] += specs[!side].whole.rank;
    }
  }
  lua_pushboolean(L, zl_spec_equal(&specs[0], &specs[1]));
  return 1;
}

static int spec_text(lua_State *L) {
  lua_pushstring(L, zl_spec_text(spec_argument(L, 1, "tostring")).chars);
  return 1;
}

static int spec_group(lua_State *L) {
  zl_group *group = spec_argument(L, 1, "group")->group;
  if (group) zl_push_handle(L, &zl_group_type)->object = group;
  return group != NULL;
}

static int spec_is_shard(lua_State *L) {
  lua_pushboolean(L, spec_argument(L, 1, "is_shard")->count > 0);
  return 1;
}

static int spec_of(lua_State *L) {
  return push_spec(L, &zl_tensor_argument(L, 1, "spec", "self")->spec);
}

static int redistribute(lua_State *L) {
  zl_enter(L);
  zl_tensor *tensor = zl_tensor_argument(L, 1, "redistribute", "self");
  const zl_spec spec = *spec_argument(L, 2, "redistribute");
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  zl_tensor *moved = zl_redistribute(&scope, tensor, spec);
  if (scope.status == ZL_INVALID) zl_set_message("redistribute: %s", zl_message());
  return zl_return_tensor(L, &scope, result, moved);
}

static int tile(lua_State *L) {
  zl_enter(L);
  zl_tensor *tensor = zl_tensor_argument(L, 1, "tile", "self");
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  return zl_return_tensor(L, &scope, result, zl_tile_of(&scope, tensor));
}

// misfit(tensor, spec) returns why the spec cannot be on it, or nothing.
static int misfit(lua_State *L) {
  const zl_tensor *tensor = zl_tensor_argument(L, 1, "misfit", "the tensor");
  const zl_spec spec = *spec_argument(L, 2, "misfit");
  zl_scope scope = zl_begin(L);
  const zl_spec fitted = zl_spec_fit(&scope, spec, zl_whole_shape(tensor));
  const char *problem = zl_ok(&scope) ? zl_encoded_misfit(tensor, &fitted) : NULL;
  if (problem) zl_refuse(&scope, "%s", problem);
  if (zl_scope_close(&scope) == ZL_OK) return 0;
  lua_pushstring(L, zl_message());
  return 1;
}

// convert(parameter, dtype or nil, spec or nil)
static int convert(lua_State *L) {
  zl_enter(L);
  zl_tensor *parameter = zl_tensor_argument(L, 1, "z.convert", "the parameter");
  const zl_dtype dtype =
      lua_isnoneornil(L, 2) ? parameter->dtype : zl_dtype_argument(L, 2, "z.convert");
  if (dtype != parameter->dtype && !zl_dtype_is_floating(dtype))
    zl_type_error(L, 2, "z.convert", "dtype", "a floating one");
  const zl_spec spec = lua_isnoneornil(L, 3) ? (zl_spec){0} : *spec_argument(L, 3, "z.convert");
  zl_scope scope = zl_begin(L);
  zl_parameter_convert(&scope, parameter, dtype, spec);
  zl_finish(L, &scope);
  return 0;
}

// Puts a replicated tensor in a group.
static int set_group(lua_State *L) {
  zl_tensor *tensor = zl_tensor_argument(L, 1, "z.init", "the parameter");
  if (!zl_tensor_is_tiled(tensor)) tensor->spec.group = optional_group(L, 2, "z.init");
  return 0;
}

static int traffic(lua_State *L) {
  const zl_traffic counts = zl_look(L)->runtime->traffic;
  lua_newtable(L);
  zl_set_number(L, "all_reduces", counts.all_reduces);
  zl_set_number(L, "all_gathers", counts.all_gathers);
  zl_set_number(L, "all_to_alls", counts.all_to_alls);
  zl_set_number(L, "bytes_sent", counts.bytes_sent);
  return 1;
}

void zl_open_spec(lua_State *L) {
  zl_add_type(L, &spec_type, (luaL_Reg[]){{"group", spec_group}, {"is_shard", spec_is_shard}, {0}});
  zl_add_functions(L, (luaL_Reg[]){{"replicate", replicate},
                                   {"shard", shard},
                                   {"specs_equal", specs_equal},
                                   {"spec_text", spec_text},
                                   {"spec", spec_of},
                                   {"redistribute", redistribute},
                                   {"tile", tile},
                                   {"misfit", misfit},
                                   {"convert", convert},
                                   {"set_group", set_group},
                                   {"traffic", traffic},
                                   {0}});
}
