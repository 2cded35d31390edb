// Token files from Lua.
#include "io/tokens.h"

#include <string.h>

#include "native/io.h"
#include "tensor/launch.h"

enum { LONGEST_LIST = 1 << 26 };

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
  ZL_CHECK(L, zl_tokens_create(vocabulary, zl_look(L)->runtime->real_ram, &tokens));
  handle->object = tokens;
  return 1;
}

// tokens:add(path, is_text, width) returns the count so far.
static int add(lua_State *L) {
  zl_enter(L);
  zl_tokens *tokens = zl_object_argument(L, 1, &tokens_type, "add", "self");
  const char *path = zl_path_argument(L, 2, "add");
  const int width = (int)luaL_optinteger(L, 4, 0);
  luaL_argcheck(L, width == 0 || width == 2 || width == 4, 4, "the width must be 2 or 4");
  const zl_status status = lua_toboolean(L, 3) ? zl_tokens_add_text(tokens, path)
                                               : zl_tokens_add_ids(tokens, path, width);
  if (status != ZL_OK) return zl_return_failure(L, status);
  lua_pushnumber(L, (double)zl_tokens_count(tokens));
  return 1;
}

static int return_digest(lua_State *L, zl_status status, const zl_digest *digest) {
  if (status != ZL_OK) return zl_return_failure(L, status);
  lua_pushstring(L, zl_digest_text(*digest).chars);
  return 1;
}

// tokens:add_words(path, count) returns their digest.
static int add_words(lua_State *L) {
  zl_enter(L);
  zl_tokens *tokens = zl_object_argument(L, 1, &tokens_type, "add_words", "self");
  const char *path = zl_path_argument(L, 2, "add_words");
  const int64_t room = ZL_MAX_SIZE - zl_tokens_count(tokens);
  const int64_t count = zl_bounded_argument(L, 3, 0, room, "add_words", "the count");
  zl_digest digest;
  return return_digest(L, zl_tokens_add_words(tokens, path, count, &digest), &digest);
}

// tokens:list(first, length)
static int read_list(lua_State *L) {
  zl_look(L);
  const zl_tokens *tokens = zl_object_argument(L, 1, &tokens_type, "list", "self");
  const int64_t total = zl_tokens_count(tokens);
  const int64_t length =
      zl_bounded_argument(L, 3, 0, zl_min(total, LONGEST_LIST), "list", "the length");
  const int64_t first = zl_bounded_argument(L, 2, 0, total - length, "list", "the position");
  int64_t *ids = lua_newuserdata(L, length * sizeof *ids);
  const zl_status status = zl_tokens_read(tokens, first, length, ids);
  if (status != ZL_OK) return zl_return_failure(L, status);
  lua_createtable(L, (int)length, 0);
  for (int i = 0; i < length; i++) {
    lua_pushnumber(L, (double)ids[i]);
    lua_rawseti(L, -2, i + 1);
  }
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

static int digest_tokens(lua_State *L) {
  zl_look(L);
  const zl_tokens *tokens = zl_object_argument(L, 1, &tokens_type, "digest", "self");
  zl_digest digest;
  return return_digest(L, zl_tokens_digest(tokens, &digest), &digest);
}

static int hashes(lua_State *L) {
  zl_look(L);
  const zl_digest digest =
      zl_tokens_hashes(zl_object_argument(L, 1, &tokens_type, "hashes", "self"));
  return return_digest(L, ZL_OK, &digest);
}

static int digest_text(lua_State *L) {
  const char *text = zl_string_argument(L, 1, "digest_text", "the text");
  const zl_digest digest = zl_digest_bytes(text, (int64_t)lua_objlen(L, 1));
  return return_digest(L, ZL_OK, &digest);
}

// digest_file(path, size)
static int digest_file(lua_State *L) {
  const char *path = zl_path_argument(L, 1, "digest_file");
  const int64_t size = lua_isnoneornil(L, 2)
                           ? -1
                           : zl_bounded_argument(L, 2, 0, ZL_MAX_SIZE, "digest_file", "the size");
  zl_digest digest;
  return return_digest(L, zl_digest_file(path, size, &digest), &digest);
}

static int pack_words(lua_State *L) {
  luaL_checktype(L, 1, LUA_TTABLE);
  const int count = (int)lua_objlen(L, 1);
  uint32_t *words = lua_newuserdata(L, count * sizeof *words);
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, 1, i + 1);
    words[i] = (uint32_t)zl_bounded_argument(L, -1, 0, UINT32_MAX, "pack_words", "each word");
    lua_pop(L, 1);
  }
  lua_pushlstring(L, (const char *)words, count * sizeof *words);
  return 1;
}

static int unpack_words(lua_State *L) {
  const char *bytes = zl_string_argument(L, 1, "unpack_words", "the bytes");
  uint32_t word;
  const int count = (int)(lua_objlen(L, 1) / sizeof word);
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    memcpy(&word, bytes + i * sizeof word, sizeof word);
    lua_pushnumber(L, word);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

// label_words(bytes, bounds) sets the top bit of the words from each odd bound up to the next, from
// 0. It also returns the highest word, as that was.
static int label_words(lua_State *L) {
  const char *bytes = zl_string_argument(L, 1, "label_words", "the bytes");
  luaL_checktype(L, 2, LUA_TTABLE);
  const int64_t count = (int64_t)(lua_objlen(L, 1) / sizeof(uint32_t));
  uint32_t *words = lua_newuserdata(L, count * sizeof *words), highest = 0;
  memcpy(words, bytes, count * sizeof *words);
  for (int64_t i = 0; i < count; i++) highest = words[i] > highest ? words[i] : highest;
  int64_t from = 0;
  for (int i = 1, bounds = (int)lua_objlen(L, 2); i <= bounds; i++) {
    lua_rawgeti(L, 2, i);
    const int64_t to = zl_bounded_argument(L, -1, from, count, "label_words", "each bound");
    lua_pop(L, 1);
    for (; i % 2 == 0 && from < to; from++) words[from] |= UINT32_C(1) << 31;
    from = to;
  }
  lua_pushlstring(L, (const char *)words, count * sizeof *words);
  lua_pushnumber(L, highest);
  return 2;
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
  zl_add_type(L, &tokens_type,
              (luaL_Reg[]){{"add", add},
                           {"add_words", add_words},
                           {"read", read_rows},
                           {"list", read_list},
                           {"digest", digest_tokens},
                           {"hashes", hashes},
                           {0}});
  zl_add_functions(L, (luaL_Reg[]){{"tokens", new_tokens},
                                   {"digest_text", digest_text},
                                   {"digest_file", digest_file},
                                   {"pack_words", pack_words},
                                   {"unpack_words", unpack_words},
                                   {"label_words", label_words},
                                   {"shuffle", shuffle},
                                   {0}});
}
