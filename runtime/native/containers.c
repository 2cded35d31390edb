// What lua/zlua/data needs to stream a file: its decompressed bytes, and the rows in its JSON.
#include "base/shipped.h"
#include "io/inflow.h"
#include "io/json_rows.h"
#include "native/io.h"

static void release_inflow(void *inflow) {
  zl_inflow_close(inflow);
}

static const zl_type inflow_type = {"zlua.Inflow", release_inflow};
static const zl_type rows_type = {"zlua.JsonRows", free};

static int open_inflow(lua_State *L) {
  const char *path = zl_path_argument(L, 1, "open_inflow");
  zl_handle *handle = zl_push_handle(L, &inflow_type);
  zl_inflow *inflow = NULL;
  const zl_status status = zl_inflow_open(path, zl_look(L)->runtime->real_ram, &inflow);
  handle->object = inflow;
  return status == ZL_OK ? 1 : zl_return_failure(L, status);
}

static zl_inflow *inflow_of(lua_State *L) {
  zl_look(L);
  return zl_object_argument(L, 1, &inflow_type, "Inflow", "self");
}

static int read_inflow(lua_State *L) {
  char bytes[1 << 14];
  int64_t count = 0;
  const zl_status status = zl_inflow_read(inflow_of(L), bytes, sizeof bytes, &count);
  if (status != ZL_OK) return zl_return_failure(L, status);
  lua_pushlstring(L, bytes, count);
  return 1;
}

static int inflow_size(lua_State *L) {
  const int64_t size = zl_inflow_size(inflow_of(L));
  if (size >= 0) lua_pushnumber(L, (double)size);
  return size >= 0;
}

static int inflow_cost(lua_State *L) {
  lua_pushnumber(L, (double)zl_inflow_cost(inflow_of(L)));
  return 1;
}

static int close_inflow(lua_State *L) {
  zl_look(L);
  zl_release_now(luaL_checkudata(L, 1, inflow_type.name));
  return 0;
}

static zl_string text_argument(lua_State *L, int index, const char *caller) {
  const char *bytes = zl_string_argument(L, index, caller, "the text");
  return (zl_string){bytes, (int64_t)lua_objlen(L, index)};
}

// Returns the size of the text's valid start, and the newlines in that.
static int valid_utf8(lua_State *L) {
  const zl_string text = text_argument(L, 1, "valid_utf8");
  const int64_t valid = zl_utf8_valid_size(text);
  int64_t newlines = 0;
  for (int64_t i = 0; i < valid; i++) newlines += text.bytes[i] == '\n';
  lua_pushnumber(L, (double)valid);
  lua_pushnumber(L, (double)newlines);
  return 2;
}

// json_rows(by_line, longest)
static int new_rows(lua_State *L) {
  const bool by_line = lua_toboolean(L, 1);
  const int64_t longest = zl_integer_argument(L, 2, "json_rows", "the limit");
  zl_handle *handle = zl_push_handle(L, &rows_type);
  zl_json_rows *rows = handle->object = zl_allocate(1, sizeof *rows);
  if (!rows) return zl_return_failure(L, ZL_NO_MEMORY);
  *rows = (zl_json_rows){.by_line = by_line, .longest = longest, .line = 1};
  return 1;
}

// rows:next(block, used)
static int next_row(lua_State *L) {
  zl_json_rows *rows = zl_object_argument(L, 1, &rows_type, "next", "self");
  const zl_string block = text_argument(L, 2, "next");
  int64_t at = zl_bounded_argument(L, 3, 0, block.size, "next", "the bytes used");
  zl_string part = {0};
  const bool was_in_row = rows->in_row;
  const zl_status status = zl_json_rows_next(rows, block, &at, &part);
  if (status != ZL_OK) {
    const int count = zl_return_failure(L, status);
    lua_pushnumber(L, (double)rows->line);
    return count + 1;
  }
  lua_pushnumber(L, (double)at);
  if (part.size == 0 && !was_in_row) return 1;
  lua_pushnumber(L, (double)(at - part.size + 1));
  lua_pushnumber(L, (double)rows->first_line);
  lua_pushnumber(L, (double)rows->index);
  lua_pushnumber(L, (double)rows->extent.size);
  lua_pushnumber(L, (double)rows->extent.cost);
  lua_pushboolean(L, !rows->in_row);
  return 7;
}

static int rows_are_closed(lua_State *L) {
  const zl_json_rows *rows = zl_object_argument(L, 1, &rows_type, "is_closed", "self");
  lua_pushboolean(L, !rows->in_row && rows->place == ZL_OUTSIDE_ARRAY);
  return 1;
}

static int parquet_reader(lua_State *L) {
  lua_pushfstring(L, "%s/zlua_parquet", zl_library_folder());
  return 1;
}

void zl_open_containers(lua_State *L) {
  zl_add_type(L, &inflow_type,
              (luaL_Reg[]){{"read", read_inflow},
                           {"size", inflow_size},
                           {"cost", inflow_cost},
                           {"close", close_inflow},
                           {0}});
  zl_add_type(L, &rows_type, (luaL_Reg[]){{"next", next_row}, {"is_closed", rows_are_closed}, {0}});
  zl_add_functions(L, (luaL_Reg[]){{"open_inflow", open_inflow},
                                   {"valid_utf8", valid_utf8},
                                   {"json_rows", new_rows},
                                   {"parquet_reader", parquet_reader},
                                   {0}});
}
