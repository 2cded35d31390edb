// The tokenizer from Lua.
#include "io/tokenizer.h"

#include <malloc.h>
#include <string.h>

#include "base/sizes.h"
#include "native/io.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed ids are little-endian");

static void release_tokenizer(void *tokenizer) {
  zl_tokenizer_close(tokenizer);
}

static const zl_type tokenizer_type = {"zlua.Bpe", release_tokenizer};

// Owns a call's results while Lua may raise.
typedef struct results {
  zl_bytes bytes;
  int64_t count;
  zl_ids ids[];
} results;

static void release_results(void *object) {
  results *held = object;
  for (int64_t i = 0; i < held->count; i++) free(held->ids[i].items);
  free(held->bytes.items);
  free(held);
}

static const zl_type results_type = {"zlua.BpeResults", release_results};

static zl_handle *push_results(lua_State *L, int64_t count) {
  zl_handle *owner = zl_push_handle(L, &results_type);
  results *held = zl_allocate(1, sizeof *held + count * sizeof(zl_ids));
  if (!held) zl_error(L, "out of memory for tokens");
  held->count = count;
  owner->object = held;
  return owner;
}

static const zl_tokenizer *self_argument(lua_State *L, const char *caller) {
  zl_look(L);
  return zl_object_argument(L, 1, &tokenizer_type, caller, "self");
}

static zl_string text_argument(lua_State *L, int index, const char *caller, const char *what) {
  const char *bytes = zl_string_argument(L, index, caller, what);
  return (zl_string){bytes, (int64_t)lua_objlen(L, index)};
}

static int open_tokenizer(lua_State *L) {
  zl_enter(L);
  const char *path = zl_path_argument(L, 1, "open_tokenizer");
  const zl_string listed = lua_isnoneornil(L, 2)
                               ? (zl_string){"[]", 2}
                               : text_argument(L, 2, "open_tokenizer", "the listed tokens");
  zl_handle *handle = zl_push_handle(L, &tokenizer_type);
  zl_tokenizer *tokenizer;
  const zl_status status =
      zl_tokenizer_open(path, listed, zl_look(L)->runtime->real_ram, &tokenizer);
  if (status != ZL_OK) return zl_return_failure(L, status);
  handle->object = tokenizer;
  lua_pushboolean(L, tokenizer->is_amended);
  return 2;
}

static void push_ids(lua_State *L, const zl_ids *ids) {
  lua_createtable(L, (int)ids->count, 0);
  for (int i = 0; i < ids->count; i++) {
    lua_pushnumber(L, ids->items[i]);
    lua_rawseti(L, -2, i + 1);
  }
}

static int byte_cost(lua_State *L) {
  lua_pushnumber(L, zl_tokenizer_byte_cost(self_argument(L, "byte_cost")));
  return 1;
}

// bpe:encode(texts, packed, befores) returns a list of ids for each text, or a string of them.
static int encode(lua_State *L) {
  const zl_tokenizer *tokenizer = self_argument(L, "encode");
  if (!lua_istable(L, 2)) zl_type_error(L, 2, "encode", "the texts", "a list of strings");
  const bool packed = lua_toboolean(L, 3);
  const bool has_befores = lua_istable(L, 4);
  const int count = (int)lua_objlen(L, 2);
  zl_passage *passages = lua_newuserdata(L, count * sizeof *passages);
  zl_handle *owner = push_results(L, count);
  zl_ids *ids = ((results *)owner->object)->ids;
  // No finalizer can run from here until they are encoded, so the tables keep the strings alive.
  int64_t bytes = 0;
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, 2, i + 1);
    passages[i] = (zl_passage){.text = text_argument(L, lua_gettop(L), "encode", "each text")};
    bytes += passages[i].text.size;
    lua_pop(L, 1);
    if (!has_befores) continue;
    lua_rawgeti(L, 4, i + 1);
    if (!lua_isnil(L, -1))
      passages[i].before = text_argument(L, lua_gettop(L), "encode", "what a text follows");
    lua_pop(L, 1);
  }
  const zl_backend *host = zl_look(L)->runtime->host;
  zl_team_resize(host->team, host->threads);
  const zl_status status = zl_tokenizer_encode(tokenizer, passages, count, host->team, ids);
  if (status != ZL_OK) {
    zl_release_now(owner);
    return zl_return_failure(L, status);
  }
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    if (packed) {
      lua_pushlstring(L, ids[i].items ? (char *)ids[i].items : "", ids[i].count * sizeof(uint32_t));
    } else {
      push_ids(L, &ids[i]);
    }
    lua_rawseti(L, -2, i + 1);
  }
  zl_release_now(owner);
  if (bytes >= ZL_MIB) malloc_trim(0); // what stays resident counts against the budget
  return 1;
}

// bpe:decode(ids, special, is_spelling)
static int decode(lua_State *L) {
  const zl_tokenizer *tokenizer = self_argument(L, "decode");
  if (!lua_istable(L, 2)) zl_type_error(L, 2, "decode", "the ids", "a list");
  zl_decoding decoding = {.special = lua_toboolean(L, 3), .is_spelling = lua_toboolean(L, 4)};
  zl_handle *owner = push_results(L, 0);
  zl_bytes *bytes = &((results *)owner->object)->bytes;
  for (int i = 1, count = (int)lua_objlen(L, 2); i <= count; i++) {
    lua_rawgeti(L, 2, i);
    const int64_t id = zl_bounded_argument(L, -1, 0, ZL_MAX_SIZE, "decode", "each id");
    lua_pop(L, 1);
    zl_raise_if(L, zl_tokenizer_decode(tokenizer, id, &decoding, bytes));
  }
  lua_pushlstring(L, zl_bytes_string(bytes).bytes, bytes->count);
  zl_release_now(owner);
  return 1;
}

// bpe:cut(packed, places) returns the pieces between places in what the ids spell, and that
// spelling. A token that is partly in an even piece is put in it.
static int cut(lua_State *L) {
  const zl_tokenizer *tokenizer = self_argument(L, "cut");
  const zl_string packed = text_argument(L, 2, "cut", "the ids");
  if (!lua_istable(L, 3)) zl_type_error(L, 3, "cut", "the places", "a list");
  const int count = (int)lua_objlen(L, 3);
  zl_handle *owner = push_results(L, 0);
  zl_bytes *spelling = &((results *)owner->object)->bytes;
  lua_createtable(L, count + 1, 0);
  zl_decoding decoding = {.special = true, .is_spelling = true};
  int64_t at = 0, previous = 0;
  for (int i = 1; i <= count + 1; i++) {
    lua_rawgeti(L, 3, i);
    const int64_t place =
        i > count ? INT64_MAX : zl_bounded_argument(L, -1, 0, ZL_MAX_SIZE, "cut", "each place");
    lua_pop(L, 1);
    const int64_t first = at;
    for (uint32_t id; at + (int64_t)sizeof id <= packed.size; at += sizeof id) {
      const int64_t before = spelling->count;
      if (before >= place || place <= previous) break;
      memcpy(&id, packed.bytes + at, sizeof id);
      zl_raise_if(L, zl_tokenizer_decode(tokenizer, id, &decoding, spelling));
      if (i % 2 == 1 && spelling->count > place) {
        spelling->count = before;
        break;
      }
    }
    previous = place;
    lua_pushlstring(L, packed.bytes + first, at - first);
    lua_rawseti(L, -2, i);
  }
  lua_pushlstring(L, zl_bytes_string(spelling).bytes, spelling->count);
  zl_release_now(owner);
  return 2;
}

static int size(lua_State *L) {
  lua_pushnumber(L, (double)self_argument(L, "size")->bpe.tokens.count);
  return 1;
}

static int find_id(lua_State *L) {
  const zl_tokenizer *tokenizer = self_argument(L, "id");
  const int32_t id = zl_bpe_find(&tokenizer->bpe, text_argument(L, 2, "id", "the token"));
  lua_pushnumber(L, id);
  if (id < 0) lua_pushnil(L);
  return 1;
}

static int affixes(lua_State *L) {
  const zl_tokenizer *tokenizer = self_argument(L, "affixes");
  push_ids(L, &tokenizer->before);
  push_ids(L, &tokenizer->after);
  return 2;
}

// bpe:safe_cut(text, is_alone)
static int safe_cut(lua_State *L) {
  const zl_tokenizer *tokenizer = self_argument(L, "safe_cut");
  const zl_string text = text_argument(L, 2, "safe_cut", "the text");
  int64_t cut;
  ZL_CHECK(L, zl_tokenizer_last_cut(tokenizer, text, lua_toboolean(L, 3), &cut));
  lua_pushnumber(L, (double)cut);
  return 1;
}

// describe_character(code) returns its category, and it in lower, upper and title case.
static int describe_character(lua_State *L) {
  const int64_t code = zl_bounded_argument(L, 1, 0, INT32_MAX, "describe_character", "the code");
  const zl_character character = zl_describe_character((int32_t)code);
  lua_pushstring(L, character.category);
  const zl_spelling *cases[] = {&character.lower, &character.upper, &character.title};
  for (int i = 0; i < ZL_COUNT(cases); i++) lua_pushlstring(L, cases[i]->bytes, cases[i]->size);
  return 1 + ZL_COUNT(cases);
}

void zl_open_tokenizer(lua_State *L) {
  zl_add_type(L, &results_type, (luaL_Reg[]){{0}});
  zl_add_type(L, &tokenizer_type,
              (luaL_Reg[]){{"encode", encode},
                           {"decode", decode},
                           {"cut", cut},
                           {"size", size},
                           {"byte_cost", byte_cost},
                           {"id", find_id},
                           {"affixes", affixes},
                           {"safe_cut", safe_cut},
                           {0}});
  zl_add_functions(
      L, (luaL_Reg[]){
             {"open_tokenizer", open_tokenizer}, {"describe_character", describe_character}, {0}});
}
