// safetensors files from Lua.
#include "io/safetensors.h"

#include "dist/parameter.h"
#include "io/stored_nf4.h"
#include "native/io.h"

static void release_archive(void *archive) {
  zl_safetensors_close(archive);
}

static const zl_type archive_type = {"zlua.Safetensors", release_archive};

static void push_entry(lua_State *L, const zl_safetensors_entry *entry) {
  lua_newtable(L);
  zl_set_string(L, "name", entry->name);
  zl_set_string(L, "dtype", entry->dtype == ZL_DTYPE_COUNT ? NULL : zl_dtype_name(entry->dtype));
  zl_push_shape(L, &entry->shape);
  lua_setfield(L, -2, "shape");
}

// Returns the archive and a list of its entries.
static int open_archive(lua_State *L) {
  zl_enter(L);
  const char *path = zl_path_argument(L, 1, "open_safetensors");
  zl_handle *handle = zl_push_handle(L, &archive_type);
  zl_safetensors *archive;
  const zl_status status = zl_safetensors_open(path, zl_look(L)->runtime->real_ram, &archive);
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

// load_nf4(parameter, block, nested block, nested offset, then an archive and an entry for each
// part, or two nils) gives the parameter that matrix.
static int load_nf4(lua_State *L) {
  static const char caller[] = "load_nf4";
  zl_enter(L);
  zl_tensor *parameter = zl_tensor_argument(L, 1, caller, "the parameter");
  zl_stored_nf4 stored = {
      .shape = *zl_whole_shape(parameter),
      .block = zl_bounded_argument(L, 2, ZL_NF4_BLOCK, INT32_MAX, caller, "block"),
      .nested_block = zl_bounded_argument(L, 3, 1, INT32_MAX, caller, "nested block"),
      .nested_offset = (float)luaL_checknumber(L, 4)};
  for (int part = 0, at = 5; part < ZL_NF4_PART_COUNT; part++, at += 2) {
    if (part > ZL_NF4_ABSMAX && lua_isnoneornil(L, at)) continue;
    const zl_safetensors *archive = zl_object_argument(L, at, &archive_type, caller, "a part");
    stored.parts[part] = (zl_stored_part){archive, entry_argument(L, at + 1, archive)};
  }
  if (stored.shape.rank != 2 || parameter->storage->source)
    zl_error(L, "%s: the parameter must be a matrix in no chunk", caller);
  if (stored.block % ZL_NF4_BLOCK != 0) zl_error(L, "%s: block must be a multiple of 64", caller);
  zl_scope scope = zl_begin(L);
  zl_parameter_encode(&scope, parameter, zl_stored_nf4_load(&scope, &stored));
  return zl_return_status(L, zl_scope_close(&scope));
}

// archive:bytes(entry, most) returns its first bytes as a string.
static int first_bytes(lua_State *L) {
  const zl_safetensors *archive = zl_object_argument(L, 1, &archive_type, "bytes", "self");
  const zl_safetensors_entry *entry = &archive->entries[entry_argument(L, 2, archive)];
  const int64_t count =
      zl_min(entry->bytes, zl_bounded_argument(L, 3, 0, 1 << 20, "bytes", "most"));
  char *bytes = lua_newuserdata(L, count);
  const zl_status status = zl_file_read(archive->file, entry->offset, count, bytes);
  if (status != ZL_OK) return zl_return_failure(L, status);
  lua_pushlstring(L, bytes, count);
  return 1;
}

// archive:equal(entry, other_archive, other_entry)
static int equal(lua_State *L) {
  zl_enter(L);
  const zl_safetensors *archive = zl_object_argument(L, 1, &archive_type, "equal", "self");
  const zl_safetensors *other = zl_object_argument(L, 3, &archive_type, "equal", "the other");
  bool same;
  ZL_CHECK(L, zl_safetensors_compare(archive, entry_argument(L, 2, archive), other,
                                     entry_argument(L, 4, other), &same));
  lua_pushboolean(L, same);
  return 1;
}

static zl_safetensors_entry entry_fields(lua_State *L, int index, const char *caller) {
  zl_safetensors_entry entry = {0};
  luaL_checktype(L, index, LUA_TTABLE);
  zl_push_option(L, index, "name");
  entry.name = (char *)zl_path_argument(L, -1, caller);
  zl_push_option(L, index, "dtype");
  entry.dtype = zl_dtype_argument(L, -1, caller);
  zl_push_option(L, index, "shape");
  luaL_checktype(L, -1, LUA_TTABLE);
  entry.shape.rank = (int)zl_min((int64_t)lua_objlen(L, -1), ZL_MAX_DIMS);
  for (int dim = 0; dim < entry.shape.rank; dim++) {
    lua_rawgeti(L, -1, dim + 1);
    entry.shape.size[dim] = zl_integer_argument(L, -1, caller, "a size");
    lua_pop(L, 1);
  }
  lua_pop(L, 2);
  return entry;
}

// create_safetensors(path, list of { name, dtype, shape })
static int create(lua_State *L) {
  static const char caller[] = "create_safetensors";
  zl_enter(L);
  lua_settop(L, 2);
  const char *path = zl_path_argument(L, 1, caller);
  luaL_checktype(L, 2, LUA_TTABLE);
  const int count = (int)lua_objlen(L, 2);
  zl_safetensors_entry *entries = lua_newuserdata(L, count * sizeof *entries);
  lua_createtable(L, count, 0); // keeps the names alive
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, 2, i + 1);
    entries[i] = entry_fields(L, 5, caller);
    lua_rawseti(L, 4, i + 1);
    lua_pop(L, 1);
  }
  zl_handle *handle = zl_push_handle(L, &archive_type);
  zl_safetensors *archive = NULL;
  const zl_status status = zl_safetensors_create(path, entries, count, &archive);
  handle->object = archive;
  return status == ZL_OK ? 1 : zl_return_failure(L, status);
}

// archive:write(entry, transposed, rows, first_row)
static int write_rows(lua_State *L) {
  zl_enter(L);
  const zl_safetensors *archive = zl_object_argument(L, 1, &archive_type, "write", "self");
  const int64_t entry = entry_argument(L, 2, archive);
  zl_tensor *rows = zl_tensor_argument(L, 4, "write", "the rows");
  const int64_t first = zl_bounded_argument(L, 5, 1, ZL_MAX_SIZE, "write", "the first row") - 1;
  zl_scope scope = zl_begin(L);
  zl_safetensors_write(&scope, archive, entry, lua_toboolean(L, 3), rows, first);
  return zl_return_status(L, zl_scope_close(&scope));
}

static int close_archive(lua_State *L) {
  zl_enter(L);
  const zl_safetensors *archive = zl_object_argument(L, 1, &archive_type, "close", "self");
  const zl_status status = zl_file_flush(archive->file);
  zl_release_now(lua_touserdata(L, 1));
  return zl_return_status(L, status);
}

void zl_open_safetensors(lua_State *L) {
  zl_add_type(L, &archive_type,
              (luaL_Reg[]){{"load", load},
                           {"bytes", first_bytes},
                           {"equal", equal},
                           {"write", write_rows},
                           {"close", close_archive},
                           {0}});
  zl_add_functions(L, (luaL_Reg[]){{"open_safetensors", open_archive},
                                   {"create_safetensors", create},
                                   {"load_nf4", load_nf4},
                                   {0}});
}
