// Parameters' pieces, for lua/zlua/optim/open.lua.
#include "chunk/pieces.h"

#include "chunk/chunk.h"
#include "dist/transform.h"
#include "native/native.h"
#include "tensor/initializer.h"
#include "tensor/launch.h"

static const char caller[] = "optimizer";

static zl_tensor *parameter_argument(lua_State *L) {
  zl_enter(L);
  zl_tensor *parameter = zl_tensor_argument(L, 1, caller, "the parameter");
  zl_scope scope = zl_begin(L);
  zl_require_pieces(&scope, parameter);
  zl_finish(L, &scope);
  return parameter;
}

static int64_t slab_argument(lua_State *L, const zl_tensor *parameter) {
  return zl_bounded_argument(L, 2, 1, zl_piece_count(parameter), caller, "the slab") - 1;
}

static zl_lent lent_argument(lua_State *L) {
  return luaL_checkoption(L, 3, NULL, (const char *[]){"weights", "gradient", NULL});
}

static int has_gradient(lua_State *L) {
  lua_pushboolean(L, zl_has_gradient(zl_tensor_argument(L, 1, caller, "the parameter")));
  return 1;
}

// pieces(parameter) returns this rank's as a list of { first, count }, with its `rank` among the
// `keepers`, and the `elements` of its tile.
static int pieces(lua_State *L) {
  const zl_tensor *parameter = parameter_argument(L);
  const zl_ranks keepers = zl_keepers_of(parameter);
  lua_newtable(L);
  zl_set_number(L, "rank", keepers.rank);
  zl_set_number(L, "keepers", keepers.size);
  zl_set_number(L, "elements", zl_tensor_count(parameter));
  for (int64_t slab = 0; slab < zl_piece_count(parameter); slab++) {
    const zl_range piece = zl_piece_of(parameter, slab, keepers.rank);
    lua_newtable(L);
    zl_set_number(L, "first", piece.first);
    zl_set_number(L, "count", piece.count);
    lua_rawseti(L, -2, (int)slab + 1);
  }
  return 1;
}

// read_piece(parameter, slab, "weights" or "gradient")
static int read_piece(lua_State *L) {
  zl_tensor *parameter = parameter_argument(L);
  const int64_t slab = slab_argument(L, parameter);
  const zl_lent lent = lent_argument(L);
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  return zl_return_tensor(L, &scope, result, zl_piece_read(&scope, parameter, slab, lent));
}

// write_piece(parameter, slab, weights)
static int write_piece(lua_State *L) {
  zl_tensor *parameter = parameter_argument(L);
  const int64_t slab = slab_argument(L, parameter);
  zl_tensor *weights = zl_tensor_argument(L, 3, caller, "the weights");
  zl_scope scope = zl_begin(L);
  zl_piece_write(&scope, parameter, slab, weights);
  zl_finish(L, &scope);
  return 0;
}

static zl_tensor_list round_argument(lua_State *L) {
  zl_enter(L);
  const int keepers = (int)zl_bounded_argument(L, 2, 1, 1 << 20, caller, "the keepers");
  return zl_list_argument(L, 1, keepers, caller, "the round");
}

// read_round(round, keepers, "weights" or "gradient")
static int read_round(lua_State *L) {
  const zl_lent lent = lent_argument(L);
  const zl_tensor_list round = round_argument(L);
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  return zl_return_tensor(L, &scope, result, zl_round_read(&scope, round, lent));
}

// write_round(round, keepers, weights or nil)
static int write_round(lua_State *L) {
  zl_tensor *weights =
      lua_isnoneornil(L, 3) ? NULL : zl_tensor_argument(L, 3, caller, "the weights");
  const zl_tensor_list round = round_argument(L);
  zl_scope scope = zl_begin(L);
  zl_round_write(&scope, round, weights);
  zl_finish(L, &scope);
  return 0;
}

// new_state(parameter, first, count, meta tensor or nil) returns a vector of that range of its
// values, or of zeros.
static int new_state(lua_State *L) {
  const zl_tensor *parameter = parameter_argument(L);
  const int64_t elements = zl_tensor_count(parameter);
  const int64_t first = zl_bounded_argument(L, 2, 0, elements, caller, "first");
  const int64_t count = zl_bounded_argument(L, 3, 0, elements - first, caller, "count");
  zl_tensor *values = lua_isnoneornil(L, 4) ? NULL : zl_tensor_argument(L, 4, caller, "the values");
  if (values && !(zl_tensor_is_meta(values) && zl_shape_equal(&values->shape, &parameter->shape)))
    zl_error(L, "this state does not fit %s", zl_tensor_label(parameter).chars);
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  zl_tensor *state = zl_empty(&scope, ZL_FLOAT32, ZL_SHAPE(count));
  if (state) zl_buffer_set_kind(state->storage->buffer, ZL_KIND_OPTIMIZER);
  if (values) {
    zl_storage_export(&scope, values, first, state);
  } else {
    zl_fill(&scope, state, 0);
  }
  return zl_return_tensor(L, &scope, result, state);
}

// shaped_like(parameter, vector) views it with the parameter's shape and spec.
static int shaped_like(lua_State *L) {
  const zl_tensor *parameter = parameter_argument(L);
  const zl_tensor *vector = zl_tensor_argument(L, 2, caller, "the vector");
  if (!zl_tensor_is_contiguous(vector) || zl_tensor_count(vector) != zl_tensor_count(parameter))
    zl_error(L, "this state does not fit %s", zl_tensor_label(parameter).chars);
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  zl_tensor *shaped = zl_view_as(&scope, vector, parameter->shape);
  if (zl_tensor_is_tiled(parameter)) zl_as_tile(&scope, shaped, &parameter->spec);
  return zl_return_tensor(L, &scope, result, shaped);
}

void zl_open_pieces(lua_State *L) {
  zl_add_functions(L, (luaL_Reg[]){{"has_gradient", has_gradient},
                                   {"pieces", pieces},
                                   {"read_piece", read_piece},
                                   {"write_piece", write_piece},
                                   {"read_round", read_round},
                                   {"write_round", write_round},
                                   {"new_state", new_state},
                                   {"shaped_like", shaped_like},
                                   {0}});
}
