// What lua/zlua/checkpoint saves with and loads from: each rank's own pieces of tensors.
#include "chunk/master.h"
#include "dist/parameter.h"
#include "io/parts.h"
#include "io/snapshot.h"
#include "native/io.h"
#include "tensor/encoded.h"
#include "tensor/initializer.h"
#include "tensor/launch.h"

static const char caller[] = "a checkpoint";

static void release_snapshot(void *snapshot) {
  zl_snapshot_release(snapshot);
}

static void release_parts(void *parts) {
  zl_parts_release(parts);
}

static const zl_type snapshot_type = {"zlua.Snapshot", release_snapshot};
static const zl_type parts_type = {"zlua.Parts", release_parts};

static bool is_all_of_storage(const zl_tensor *tensor) {
  return zl_tensor_is_contiguous(tensor) && zl_tensor_count(tensor) == tensor->storage->count;
}

// NULL unless the tensor is all of a parameter that is all in chunks.
static const zl_parameter *placed_parameter(const zl_tensor *tensor) {
  const zl_parameter *parameter = is_all_of_storage(tensor) ? zl_parameter_of(tensor) : NULL;
  return parameter && parameter->placed == parameter->slab_count ? parameter : NULL;
}

static bool is_kept_as_words(const zl_tensor *tensor) {
  return zl_tensor_is_encoded(tensor) && is_all_of_storage(tensor) &&
         (placed_parameter(tensor) || !tensor->storage->source);
}

static void set_list(lua_State *L, const char *key, const int *values, int count) {
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    lua_pushinteger(L, values[i]);
    lua_rawseti(L, -2, i + 1);
  }
  lua_setfield(L, -2, key);
}

static void set_tile(lua_State *L, const zl_tensor *tile) {
  const zl_spec *spec = &tile->spec;
  lua_newtable(L);
  zl_push_shape(L, &tile->shape);
  lua_setfield(L, -2, "shape");
  zl_set_number(L, "rank", zl_group_ranks(spec->group).rank);
  zl_set_number(L, "stride", zl_group_ranks(spec->group).stride);
  zl_set_number(L, "sections", spec->sections);
  set_list(L, "dims", spec->dims, spec->count);
  set_list(L, "parts", spec->parts, spec->count);
  lua_setfield(L, -2, "tile");
}

static void add_slab(lua_State *L, zl_range kept, int64_t offset, int64_t share) {
  lua_createtable(L, 0, 4);
  zl_set_number(L, "first", kept.first);
  zl_set_number(L, "count", kept.count);
  zl_set_number(L, "offset", offset);
  zl_set_number(L, "share", zl_max(share, 1));
  lua_rawseti(L, -2, (int)lua_objlen(L, -2) + 1);
}

// placement(tensor) returns a zlua.Keeping.
static int placement(lua_State *L) {
  const zl_runtime *runtime = zl_look(L)->runtime;
  const zl_tensor *tensor = zl_tensor_argument(L, 1, caller, "the tensor");
  const zl_parameter *parameter = placed_parameter(tensor);
  const int own = zl_group_ranks(zl_comm_world(runtime->comm)).rank;
  const zl_ranks keepers = parameter ? parameter->group->ranks : (zl_ranks){own, 1, 1, 0};
  lua_newtable(L);
  zl_set_number(L, "lead", keepers.first);
  zl_set_number(L, "stride", keepers.stride);
  zl_set_number(L, "keepers", keepers.size);
  zl_set_number(L, "rank", keepers.rank);
  zl_set_number(L, "elements", zl_tensor_count(tensor));
  zl_set_number(L, "replicas", parameter ? parameter->group->replicas : 1);
  if (is_kept_as_words(tensor)) zl_set_string(L, "encoding", zl_dtype_name(tensor->storage->dtype));
  zl_set_boolean(L, "is_gathered", !parameter && tensor->storage->source);
  if (zl_tensor_is_tiled(tensor)) set_tile(L, tensor);
  for (int64_t slab = 0; parameter && slab < parameter->slab_count; slab++) {
    const zl_member *member = &parameter->members[slab];
    const int64_t first = slab * parameter->weights.slab_elements;
    add_slab(L, (zl_range){zl_kept_range(tensor->storage, first, 1).first, member->count},
             member->offset, zl_chunk_share(member->chunk).count);
  }
  if (parameter) return 1;
  const zl_range all = {0, zl_tensor_count(tensor)};
  const zl_range kept =
      is_kept_as_words(tensor) ? zl_kept_range(tensor->storage, 0, all.count) : all;
  add_slab(L, kept, 0, kept.count);
  return 1;
}

// own_values(tensor, slab) returns this rank's piece of that slab of its placement.
static int own_values(lua_State *L) {
  zl_enter(L);
  zl_tensor *tensor = zl_tensor_argument(L, 1, caller, "the tensor");
  const zl_parameter *parameter = placed_parameter(tensor);
  const int64_t slab =
      zl_bounded_argument(L, 2, 1, parameter ? parameter->slab_count : 1, caller, "the slab") - 1;
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  if (parameter) {
    const zl_member *member = &parameter->members[slab];
    return zl_return_tensor(L, &scope, result, zl_own_piece(&scope, member, NULL));
  }
  zl_tensor *values = is_kept_as_words(tensor) ? zl_words_of(&scope, tensor) : tensor;
  if (values &&
      (!values->storage->buffer || values->storage->source || zl_tensor_is_encoded(values)))
    values = zl_copy(&scope, values);
  if (values) values = zl_packed_as(&scope, values, ZL_SHAPE(zl_tensor_count(values)));
  return zl_return_tensor(L, &scope, result, values);
}

static int new_snapshot(lua_State *L) {
  zl_runtime *runtime = zl_enter(L)->runtime;
  zl_handle *handle = zl_push_handle(L, &snapshot_type);
  zl_snapshot *snapshot = NULL;
  ZL_CHECK(L, zl_snapshot_create(runtime, &snapshot));
  handle->object = snapshot;
  return 1;
}

static zl_snapshot *snapshot_argument(lua_State *L) {
  zl_enter(L);
  return zl_object_argument(L, 1, &snapshot_type, caller, "self");
}

static int add_vector(lua_State *L) {
  zl_snapshot *snapshot = snapshot_argument(L);
  const zl_tensor *vector = zl_tensor_argument(L, 2, caller, "the vector");
  zl_scope scope = zl_begin(L);
  zl_snapshot_add(&scope, snapshot, vector);
  zl_finish(L, &scope);
  return 0;
}

// snapshot:start(run_ahead, path, receipt, companions...)
static int start(lua_State *L) {
  zl_snapshot *snapshot = snapshot_argument(L);
  zl_snapshot_files files = {.path = zl_path_argument(L, 3, caller),
                             .receipt = zl_path_argument(L, 4, caller)};
  for (int i = 0; i < ZL_COUNT(files.companions); i++)
    files.companions[i] = lua_toboolean(L, 5 + i) ? zl_path_argument(L, 5 + i, caller) : NULL;
  return zl_return_status(L, zl_snapshot_start(snapshot, files, lua_toboolean(L, 2)));
}

static int is_done(lua_State *L) {
  lua_pushboolean(L, zl_snapshot_is_done(snapshot_argument(L)));
  return 1;
}

static int finish(lua_State *L) {
  return zl_return_status(L, zl_snapshot_finish(snapshot_argument(L)));
}

static int abandon(lua_State *L) {
  snapshot_argument(L);
  zl_release_now(lua_touserdata(L, 1));
  return 0;
}

static int remove_later(lua_State *L) {
  zl_runtime *runtime = zl_enter(L)->runtime;
  ZL_CHECK(L, zl_remove_later(runtime, zl_path_argument(L, 1, caller)));
  return 0;
}

static int64_t item(lua_State *L, int index, int n, int64_t least, int64_t most) {
  lua_rawgeti(L, index, n);
  const int64_t value = zl_bounded_argument(L, -1, least, most, caller, "a number of its layout");
  lua_pop(L, 1);
  return value;
}

// { first, count, offset, share, lead, stride, keepers, replicas, dtype }
static zl_stripe stripe_fields(lua_State *L, int index, int ranks) {
  luaL_checktype(L, index, LUA_TTABLE);
  zl_stripe stripe = {
      .elements = {item(L, index, 1, 0, ZL_MAX_SIZE), item(L, index, 2, 0, ZL_MAX_SIZE)},
      .offset = item(L, index, 3, 0, ZL_MAX_SIZE),
      .share = item(L, index, 4, 1, ZL_MAX_SIZE),
      .keepers = {(int)item(L, index, 5, 0, ranks), (int)item(L, index, 6, 1, ranks),
                  (int)item(L, index, 7, 1, ranks), 0},
      .replicas = (int)item(L, index, 8, 1, ranks),
  };
  lua_rawgeti(L, index, 9);
  stripe.dtype = zl_dtype_argument(L, -1, caller);
  lua_pop(L, 1);
  return stripe;
}

// open_parts(paths, stripes)
static int open_parts(lua_State *L) {
  zl_enter(L);
  luaL_checktype(L, 1, LUA_TTABLE);
  luaL_checktype(L, 2, LUA_TTABLE);
  const int ranks = (int)lua_objlen(L, 1), count = (int)lua_objlen(L, 2);
  if (ranks == 0) zl_error(L, "a checkpoint has at least one part");
  const char **paths = lua_newuserdata(L, ranks * sizeof *paths);
  zl_stripe *stripes = lua_newuserdata(L, count * sizeof *stripes);
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, 2, i + 1);
    stripes[i] = stripe_fields(L, lua_gettop(L), ranks);
    lua_pop(L, 1);
  }
  zl_handle *handle = zl_push_handle(L, &parts_type);
  for (int rank = 0; rank < ranks; rank++) {
    lua_rawgeti(L, 1, rank + 1);
    paths[rank] = zl_path_argument(L, -1, caller);
    lua_pop(L, 1);
  }
  zl_scope scope = zl_begin(L);
  handle->object = zl_parts_open(&scope, paths, ranks, stripes, count);
  const zl_status status = zl_scope_close(&scope);
  return status == ZL_OK ? 1 : zl_return_failure(L, status);
}

static zl_shape list_argument(lua_State *L, int index, int64_t least, int64_t most) {
  luaL_checktype(L, index, LUA_TTABLE);
  zl_shape list = {.rank = (int)zl_min((int64_t)lua_objlen(L, index), ZL_MAX_DIMS)};
  for (int i = 0; i < list.rank; i++) list.size[i] = item(L, index, i + 1, least, most);
  return list;
}

static zl_shape shape_argument(lua_State *L, int index) {
  const zl_shape shape = list_argument(L, index, 0, ZL_MAX_SIZE);
  ZL_CHECK(L, zl_shape_check(&shape));
  return shape;
}

// parts:load(first stripe, stripes, dtype, shape, encoding or nil) returns a meta tensor.
static int load(lua_State *L) {
  zl_enter(L);
  zl_parts *parts = zl_object_argument(L, 1, &parts_type, caller, "self");
  const zl_range stripes = {zl_bounded_argument(L, 2, 1, INT32_MAX, caller, "the stripe") - 1,
                            zl_bounded_argument(L, 3, 0, INT32_MAX, caller, "the stripes")};
  const zl_dtype dtype = zl_dtype_argument(L, 4, caller);
  const zl_shape shape = shape_argument(L, 5);
  const int encoding = luaL_checkoption(L, 6, "", (const char *[]){"", "nf4", "int8", NULL});
  if (encoding && (shape.rank == 0 || zl_shape_count(&shape) == 0))
    zl_error(L, "an empty tensor has no encoding");
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  if (!encoding)
    return zl_return_tensor(L, &scope, result, zl_parts_load(&scope, parts, stripes, dtype, shape));
  const zl_blocks blocks = zl_blocks_of(ZL_NF4 + encoding - 1, shape.size[shape.rank - 1]);
  const zl_tensor *words =
      zl_parts_load(&scope, parts, stripes, ZL_FLOAT32,
                    ZL_SHAPE(zl_divide_up(zl_shape_count(&shape), blocks.elements), blocks.words));
  const zl_tensor *encoded =
      words ? zl_encoded(&scope, words, ZL_NF4 + encoding - 1, ZL_FLOAT32, shape) : NULL;
  return zl_return_tensor(L, &scope, result, encoded ? zl_decoded(&scope, encoded) : NULL);
}

// join_tiles(meta tensors, the whole's shape, dims from 0, parts, sections)
static int join_tiles(lua_State *L) {
  zl_enter(L);
  zl_spec spec = {.whole = shape_argument(L, 2),
                  .sections = (int)zl_bounded_argument(L, 5, 1, INT32_MAX, caller, "sections")};
  const zl_shape dims = list_argument(L, 3, 0, spec.whole.rank - 1);
  const zl_shape parts = list_argument(L, 4, 1, INT32_MAX);
  for (; spec.count < zl_min(dims.rank, parts.rank); spec.count++) {
    spec.dims[spec.count] = (int)dims.size[spec.count];
    spec.parts[spec.count] = (int)parts.size[spec.count];
  }
  const zl_tensor_list tiles = zl_list_argument(L, 1, -1, caller, "the tiles");
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  return zl_return_tensor(L, &scope, result, zl_joined_tiles(&scope, tiles, &spec));
}

void zl_open_checkpoint(lua_State *L) {
  zl_add_type(L, &snapshot_type,
              (luaL_Reg[]){{"add", add_vector},
                           {"start", start},
                           {"is_done", is_done},
                           {"finish", finish},
                           {"abandon", abandon},
                           {0}});
  zl_add_type(L, &parts_type, (luaL_Reg[]){{"load", load}, {0}});
  zl_add_functions(L, (luaL_Reg[]){{"placement", placement},
                                   {"own_values", own_values},
                                   {"snapshot", new_snapshot},
                                   {"remove_later", remove_later},
                                   {"open_parts", open_parts},
                                   {"join_tiles", join_tiles},
                                   {0}});
}
