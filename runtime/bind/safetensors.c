// safetensors files from Lua.
#include "io/safetensors.h"

#include "bind/io.h"

static void release_archive(void *archive) {
  zl_safetensors_close(archive);
}

static const zl_type archive_type = {"zlua.Safetensors", release_archive};

static void push_entry(lua_State *L, const zl_safetensors_entry *entry) {
  lua_newtable(L);
  lua_pushstring(L, entry->name);
  lua_setfield(L, -2, "name");
  lua_newtable(L);
  for (int dim = 0; dim < entry->shape.rank; dim++) {
    lua_pushnumber(L, (double)entry->shape.size[dim]);
    lua_rawseti(L, -2, dim + 1);
  }
  lua_setfield(L, -2, "shape");
}

// Returns the archive and a list of its entries.
static int open_archive(lua_State *L) {
  zl_enter(L);
  const char *path = zl_path_argument(L, 1, "open_safetensors");
  zl_handle *handle = zl_push_handle(L, &archive_type);
  zl_safetensors *archive;
  const zl_status status = zl_safetensors_open(path, &archive);
  if (status != ZL_OK) return zl_return_failure(L, status);
  handle->object = archive;
  lua_newtable(L);
  for (int i = 0; i < archive->count; i++) {
    push_entry(L, &archive->entries[i]);
    lua_rawseti(L, -2, i + 1);
  }
  return 2;
}

static int64_t entry_argument(lua_State *L, int index, const zl_safetensors *archive) {
  return zl_bounded_argument(L, index, 1, archive->count, "safetensors", "the entry") - 1;
}

// archive:load(entry, transposed, dtype)
static int load(lua_State *L) {
  zl_enter(L);
  const zl_safetensors *archive = zl_object_argument(L, 1, &archive_type, "load", "self");
  const int64_t entry = entry_argument(L, 2, archive);
  const bool transposed = lua_toboolean(L, 3);
  const zl_dtype dtype = lua_isnoneornil(L, 4) ? ZL_DTYPE_COUNT : zl_dtype_argument(L, 4, "load");
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  zl_tensor *tensor = zl_safetensors_load(&scope, archive, entry, transposed, dtype);
  if (!zl_ok(&scope)) return zl_return_failure(L, zl_scope_close(&scope));
  return zl_return_tensor(L, &scope, result, tensor);
}

// archive:equal(entry, entry)
static int equal(lua_State *L) {
  zl_enter(L);
  const zl_safetensors *archive = zl_object_argument(L, 1, &archive_type, "equal", "self");
  bool same;
  ZL_CHECK(L, zl_safetensors_compare(archive, entry_argument(L, 2, archive),
                                     entry_argument(L, 3, archive), &same));
  lua_pushboolean(L, same);
  return 1;
}

// save_safetensors(path or false, names, tensors, transposed), the last three being lists.
static int save(lua_State *L) {
  static const char caller[] = "save_safetensors";
  zl_enter(L);
  const char *path = lua_toboolean(L, 1) ? zl_path_argument(L, 1, caller) : NULL;
  luaL_checktype(L, 2, LUA_TTABLE);
  luaL_checktype(L, 4, LUA_TTABLE);
  const zl_tensor_list list = zl_list_argument(L, 3, -1, caller, "the tensors");
  zl_named_tensor *tensors = lua_newuserdata(L, list.count * sizeof *tensors);
  lua_createtable(L, list.count, 0); // keeps the names alive
  for (int i = 0; i < list.count; i++) {
    lua_rawgeti(L, 2, i + 1);
    lua_rawgeti(L, 4, i + 1);
    tensors[i] = (zl_named_tensor){zl_string_argument(L, -2, caller, "each name"), list.items[i],
                                   lua_toboolean(L, -1)};
    lua_pop(L, 1);
    lua_rawseti(L, -2, i + 1);
  }
  zl_scope scope = zl_begin(L);
  const zl_status written = zl_safetensors_save(&scope, path, tensors, list.count);
  zl_finish(L, &scope);
  if (written != ZL_OK) return zl_return_failure(L, written);
  lua_pushboolean(L, true);
  return 1;
}

void zl_open_safetensors(lua_State *L) {
  zl_add_type(L, &archive_type, (luaL_Reg[]){{"load", load}, {"equal", equal}, {0}});
  zl_add_functions(
      L, (luaL_Reg[]){{"open_safetensors", open_archive}, {"save_safetensors", save}, {0}});
}
