// Token files from Lua.
#include "io/tokens.h"

#include "bind/io.h"
#include "tensor/launch.h"

static void release_tokens(void *tokens) {
  zl_tokens_destroy(tokens);
}

static const zl_type tokens_type = {"zlua.Tokens", release_tokens};

// tokens(vocabulary)
static int new_tokens(lua_State *L) {
  zl_enter(L);
  const int64_t vocabulary = zl_bounded_argument(L, 1, 1, ZL_MAX_SIZE, "tokens", "the vocabulary");
  zl_handle *handle = zl_push_handle(L, &tokens_type);
  zl_tokens *tokens;
  ZL_CHECK(L, zl_tokens_create(vocabulary, &tokens));
  handle->object = tokens;
  return 1;
}

// tokens:add(path, is_text) returns the count so far.
static int add(lua_State *L) {
  zl_enter(L);
  zl_tokens *tokens = zl_object_argument(L, 1, &tokens_type, "add", "self");
  const char *path = zl_path_argument(L, 2, "add");
  const zl_status status =
      lua_toboolean(L, 3) ? zl_tokens_add_text(tokens, path) : zl_tokens_add_ids(tokens, path);
  if (status != ZL_OK) return zl_return_failure(L, status);
  lua_pushnumber(L, (double)zl_tokens_count(tokens));
  return 1;
}

// tokens:read(firsts, length) returns an int64 matrix with a row for each first position.
static int read_rows(lua_State *L) {
  zl_enter(L);
  const zl_tokens *tokens = zl_object_argument(L, 1, &tokens_type, "read", "self");
  luaL_checktype(L, 2, LUA_TTABLE);
  const int64_t total = zl_tokens_count(tokens);
  const int64_t length = zl_bounded_argument(L, 3, 1, total, "read", "the length");
  const zl_shape shape = ZL_SHAPE((int64_t)lua_objlen(L, 2), length);
  ZL_CHECK(L, zl_shape_check(&shape));
  int64_t *ids = lua_newuserdata(L, zl_shape_count(&shape) * sizeof *ids);
  for (int row = 0; row < shape.size[0]; row++) {
    lua_rawgeti(L, 2, row + 1);
    const int64_t first = zl_bounded_argument(L, -1, 0, total - length, "read", "each position");
    lua_pop(L, 1);
    const zl_status status = zl_tokens_read(tokens, first, length, ids + row * length);
    if (status != ZL_OK) return zl_return_failure(L, status);
  }
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  zl_tensor *tensor = zl_empty(&scope, ZL_INT64, shape);
  zl_tensor_write(&scope, tensor, ids);
  return zl_return_tensor(L, &scope, result, tensor);
}

// shuffle(index, count, seed, epoch)
static int shuffle(lua_State *L) {
  const int64_t count = zl_bounded_argument(L, 2, 1, ZL_MAX_SIZE, "shuffle", "the count");
  const int64_t index = zl_bounded_argument(L, 1, 0, count - 1, "shuffle", "the index");
  lua_pushnumber(L, (double)zl_shuffle(index, count, zl_integer_argument(L, 3, "shuffle", "seed"),
                                       zl_integer_argument(L, 4, "shuffle", "the epoch")));
  return 1;
}

void zl_open_tokens(lua_State *L) {
  zl_add_type(L, &tokens_type, (luaL_Reg[]){{"add", add}, {"read", read_rows}, {0}});
  zl_add_functions(L, (luaL_Reg[]){{"tokens", new_tokens}, {"shuffle", shuffle}, {0}});
}
