// Pools, chunk groups, chunks and fetchers from Lua. The last three all keep their group alive.
#include <string.h>

#include "chunk/group.h"
#include "chunk/reduce.h"
#include "native/native.h"
#include "native/scheduler.h"

static void release_pool(void *pool) {
  zl_pool_release(pool);
}

static void release_group(void *group) {
  zl_chunk_group_release(group);
}

static void release_chunk(void *chunk) {
  zl_chunk_group_release(((zl_chunk *)chunk)->group);
}

static const zl_type pool_type = {"zlua.Pool", release_pool};
static const zl_type group_type = {"zlua.ChunkGroup", release_group};
static const zl_type chunk_type = {"zlua.Chunk", release_chunk};
static const zl_type fetcher_type = {"zlua.Fetcher", release_group};

static void add_private_block(lua_State *L, zl_pool *pool, int request) {
  zl_check_options(L, request, "z.chunk.Pool", (const char *[]){"size", "dtype"}, 2);
  const zl_dtype dtype =
      zl_push_option(L, request, "dtype") ? zl_dtype_argument(L, -1, "z.chunk.Pool") : ZL_FLOAT32;
  zl_push_option(L, request, "size");
  ZL_CHECK(L, zl_pool_add_private(
                  pool, zl_size_argument(L, -1, "z.chunk.Pool", "a private block's size"), dtype));
}

static int new_pool(lua_State *L) {
  static const char caller[] = "z.chunk.Pool";
  zl_enter(L);
  lua_settop(L, 1);
  zl_check_options(L, 1, caller, (const char *[]){"block_size", "blocks", "private"}, 3);
  const int64_t blocks = zl_push_option(L, 1, "blocks")
                             ? zl_bounded_argument(L, -1, 0, ZL_MAX_SIZE, caller, "blocks")
                             : 0;
  const int64_t bytes = zl_push_option(L, 1, "block_size") || blocks > 0
                            ? zl_size_argument(L, -1, caller, "block_size")
                            : 0;
  if (zl_push_option(L, 1, "private") && !lua_istable(L, -1))
    zl_type_error(L, -1, caller, "private", "a list of { size, dtype }");
  const int requests = lua_gettop(L);
  zl_handle *handle = zl_push_handle(L, &pool_type);
  zl_pool *pool = NULL;
  ZL_CHECK(L, zl_pool_create(bytes, blocks, &pool));
  handle->object = pool;
  for (int i = 1; i <= (int)lua_objlen(L, requests); i++) {
    lua_rawgeti(L, requests, i);
    add_private_block(L, pool, requests + 2);
    lua_settop(L, requests + 1);
  }
  return 1;
}

static int pool_info(lua_State *L) {
  const zl_pool *pool = zl_object_argument(L, 1, &pool_type, "info", "self");
  int64_t taken = 0;
  for (int64_t i = 0; i < pool->private_blocks.count; i++)
    taken += pool->private_blocks.items[i].taken;
  lua_newtable(L);
  zl_set_number(L, "block_size", pool->block_bytes);
  zl_set_number(L, "blocks", pool->blocks);
  zl_set_number(L, "blocks_used", pool->blocks_used);
  zl_set_number(L, "private", pool->private_blocks.count);
  zl_set_number(L, "private_used", taken);
  return 1;
}

static int new_group(lua_State *L) {
  static const char caller[] = "z.chunk.Group";
  zl_binding *binding = zl_enter(L);
  lua_settop(L, 2);
  zl_pool *pool = zl_object_argument(L, 1, &pool_type, caller, "the pool");
  zl_check_options(L, 2, caller,
                   (const char *[]){"group", "stage", "dtype", "ordered", "update", "replicas"}, 6);
  zl_group *ranks = zl_push_option(L, 2, "group")
                        ? zl_object_argument(L, -1, &zl_group_type, caller, "group")
                        : zl_comm_world(binding->runtime->comm);
  const int stage =
      zl_push_option(L, 2, "stage") ? (int)zl_bounded_argument(L, -1, 0, 3, caller, "stage") : 3;
  const int replicas = zl_push_option(L, 2, "replicas")
                           ? (int)zl_bounded_argument(L, -1, 1, INT32_MAX, caller, "replicas")
                           : 1;
  const zl_dtype precision =
      zl_push_option(L, 2, "dtype") ? zl_dtype_argument(L, -1, caller) : ZL_FLOAT32;
  if (!zl_dtype_is_floating(precision)) zl_type_error(L, -1, caller, "dtype", "a floating one");
  const bool ordered =
      !zl_push_option(L, 2, "ordered") || zl_boolean_argument(L, -1, caller, "ordered");
  const char *update =
      zl_push_option(L, 2, "update") ? zl_string_argument(L, -1, caller, "update") : "gpu";
  const bool streams = !strcmp(update, "gpu");
  if (!streams && strcmp(update, "cpu") != 0)
    zl_type_error(L, -1, caller, "update", "\"gpu\" or \"cpu\"");
  zl_handle *handle = zl_push_handle(L, &group_type);
  zl_chunk_group *group = NULL;
  ZL_CHECK(L, zl_chunk_group_create(
                  binding->runtime, pool,
                  (zl_group_options){ranks, replicas, stage, precision, ordered, streams}, &group));
  handle->object = group;
  return 1;
}

static zl_chunk_group *group_argument(lua_State *L, const char *caller) {
  return zl_object_argument(L, 1, &group_type, caller, "self");
}

// The ranks that a chunk group is spread over.
static int group_ranks(lua_State *L) {
  lua_pushinteger(L, group_argument(L, "z.memory.plan")->ranks.size);
  return 1;
}

static void hand_over_chunk(zl_handle *handle, zl_chunk *chunk) {
  handle->object = chunk;
  if (chunk) chunk->group->references++;
}

// A parameter, or { parameter, slab }.
static zl_placement placement_argument(lua_State *L, int index, const char *caller) {
  if (!lua_istable(L, index))
    return (zl_placement){zl_tensor_argument(L, index, caller, "each parameter"), ZL_ALL_SLABS};
  lua_rawgeti(L, index, 1);
  lua_rawgeti(L, index, 2);
  const zl_placement placement = {
      zl_tensor_argument(L, -2, caller, "each parameter"),
      zl_bounded_argument(L, -1, 1, ZL_MAX_SIZE, caller, "the slab") - 1};
  lua_pop(L, 2);
  return placement;
}

static int allocate(lua_State *L) {
  zl_enter(L);
  lua_settop(L, 3);
  zl_chunk_group *group = group_argument(L, "allocate");
  if (!lua_istable(L, 2)) zl_type_error(L, 2, "allocate", "the parameters", "a list");
  zl_check_options(L, 3, "allocate", (const char *[]){"size", "fused"}, 2);
  const int64_t bytes =
      zl_push_option(L, 3, "size") ? zl_size_argument(L, -1, "allocate", "size") : -1;
  const bool fused =
      zl_push_option(L, 3, "fused") && zl_boolean_argument(L, -1, "allocate", "fused");
  const int count = (int)lua_objlen(L, 2);
  zl_placement *placements = lua_newuserdata(L, count * sizeof *placements);
  zl_handle *handle = zl_push_handle(L, &chunk_type);
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, 2, i + 1);
    placements[i] = placement_argument(L, lua_gettop(L), "allocate");
    lua_pop(L, 1);
  }
  zl_scope scope = zl_begin(L);
  hand_over_chunk(handle, zl_chunk_allocate(&scope, group, placements, count, bytes, fused));
  zl_finish(L, &scope);
  return 1;
}

static int append(lua_State *L) {
  zl_enter(L);
  zl_chunk *chunk = zl_object_argument(L, 1, &chunk_type, "append", "self");
  const zl_placement placement = placement_argument(L, 2, "append");
  zl_scope scope = zl_begin(L);
  zl_chunk_append(&scope, chunk, placement);
  zl_finish(L, &scope);
  return 0;
}

// `group` may be NULL for any.
static zl_parameter *parameter_argument(lua_State *L, int index, const zl_chunk_group *group,
                                        const char *caller) {
  const zl_tensor *tensor = zl_tensor_argument(L, index, caller, "the parameter");
  zl_parameter *parameter = zl_parameter_of(tensor);
  if (!parameter || (group && parameter->group != group)) {
    zl_error(L, "%s: %s is in no chunk%s", caller, zl_tensor_label(tensor).chars,
             group ? " of this group" : "; z.shard places a model's parameters");
  }
  return parameter;
}

static int chunks_of_parameter(lua_State *L) {
  zl_look(L);
  const zl_parameter *parameter = parameter_argument(L, 2, group_argument(L, "chunk"), "chunk");
  luaL_checkstack(L, (int)zl_min(parameter->slab_count + LUA_MINSTACK, INT32_MAX),
                  "too many slabs");
  for (int64_t slab = 0; slab < parameter->slab_count; slab++) {
    if (parameter->members[slab].chunk)
      hand_over_chunk(zl_push_handle(L, &chunk_type), parameter->members[slab].chunk);
  }
  return (int)parameter->placed;
}

static int all_chunks(lua_State *L) {
  zl_look(L);
  const zl_chunk_group *group = group_argument(L, "chunks");
  lua_newtable(L);
  for (int i = 0; i < group->chunks.count; i++) {
    hand_over_chunk(zl_push_handle(L, &chunk_type), group->chunks.items[i]);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

static int group_pool(lua_State *L) {
  zl_pool *pool = group_argument(L, "pool")->pool;
  zl_push_handle(L, &pool_type)->object = pool;
  pool->references++;
  return 1;
}

static int group_stats(lua_State *L) {
  const zl_chunk_stats stats = group_argument(L, "stats")->stats;
  lua_newtable(L);
  zl_set_number(L, "gathers", stats.gathers);
  zl_set_number(L, "prefetched", stats.prefetched);
  zl_set_number(L, "evictions", stats.evictions);
  zl_set_number(L, "reduces", stats.reduces);
  return 1;
}

// group:VERB(chunk)
static int drive(lua_State *L, const char *verb, void (*action)(zl_scope *, zl_chunk *)) {
  zl_enter(L);
  const zl_chunk_group *group = group_argument(L, verb);
  zl_chunk *chunk = zl_object_argument(L, 2, &chunk_type, verb, "the chunk");
  if (chunk->group != group) zl_error(L, "%s: the chunk belongs to another group", verb);
  zl_scope scope = zl_begin(L);
  action(&scope, chunk);
  zl_finish(L, &scope);
  return 0;
}

static void release_by_hand(zl_scope *scope, zl_chunk *chunk) {
  zl_fetcher_require_idle(scope, chunk, "release");
  if (zl_ok(scope) && !chunk->fused) zl_fetcher_let_go(scope, chunk);
}

static void reduce_by_hand(zl_scope *scope, zl_chunk *chunk) {
  zl_fetcher_require_idle(scope, chunk, "reduce");
  if (chunk->blocks && chunk->blocks->expected > 0)
    zl_refuse(scope, "cannot reduce chunk %lld: backward has not completed its gradients",
              (long long)chunk->id);
  zl_chunk_reduce(scope, chunk);
}

static int group_access(lua_State *L) {
  return drive(L, "access", zl_fetcher_access);
}

static int group_release(lua_State *L) {
  return drive(L, "release", release_by_hand);
}

static int group_reduce(lua_State *L) {
  return drive(L, "reduce", reduce_by_hand);
}

static int transition(lua_State *L) {
  zl_enter(L);
  zl_parameter *parameter = parameter_argument(L, 2, group_argument(L, "transition"), "transition");
  const zl_state state = (zl_state)luaL_checkoption(L, 3, NULL, zl_state_names);
  zl_scope scope = zl_begin(L);
  zl_fetcher_transition(&scope, parameter, state);
  zl_finish(L, &scope);
  return 0;
}

static int chunk_info(lua_State *L) {
  const zl_chunk *chunk = zl_object_argument(L, 1, &chunk_type, "info", "self");
  lua_newtable(L);
  zl_set_number(L, "id", chunk->id);
  zl_set_number(L, "elements", chunk->size);
  zl_set_number(L, "used", chunk->used);
  zl_set_number(L, "valid",
                zl_member_within(&(zl_member){.count = chunk->used}, zl_chunk_share(chunk)).count);
  zl_set_string(L, "dtype", zl_dtype_name(chunk->dtype));
  zl_set_boolean(L, "fused", chunk->fused);
  zl_set_boolean(L, "gathered", chunk->whole != NULL);
  lua_newtable(L);
  for (int i = 0; i < chunk->members.count; i++) {
    lua_pushstring(L, chunk->members.items[i]->parameter->name.chars);
    lua_rawseti(L, -2, i + 1);
  }
  lua_setfield(L, -2, "parameters");
  return 1;
}

static int new_fetcher(lua_State *L) {
  zl_enter(L);
  lua_settop(L, 2);
  zl_chunk_group *group = zl_object_argument(L, 1, &group_type, "z.chunk.Fetcher", "the group");
  zl_push_handle(L, &fetcher_type)->object = group;
  group->references++;
  zl_scheduler *scheduler = zl_new_scheduler(L, 2);
  zl_scope scope = zl_begin(L);
  zl_fetcher_attach(&scope, group, scheduler);
  zl_finish(L, &scope);
  return 1;
}

// hint(parameters, wanted) passes over those that are in none of the fetcher's chunks.
static int hint(lua_State *L) {
  zl_enter(L);
  const zl_chunk_group *group = zl_object_argument(L, 1, &fetcher_type, "hint", "self");
  const bool wanted = zl_boolean_argument(L, 3, "hint", "wanted");
  const zl_tensor_list list = zl_list_argument(L, 2, -1, "hint", "the parameters");
  zl_scope scope = zl_begin(L);
  for (int i = 0; i < list.count; i++) {
    zl_parameter *parameter = zl_parameter_of(list.items[i]);
    if (parameter && parameter->group == group) zl_fetcher_hint(&scope, parameter, wanted);
  }
  zl_finish(L, &scope);
  return 0;
}

static int clear_hints(lua_State *L) {
  zl_enter(L);
  zl_chunk_group *group = zl_object_argument(L, 1, &fetcher_type, "clear_hints", "self");
  zl_scope scope = zl_begin(L);
  zl_fetcher_clear_hints(&scope, group);
  zl_finish(L, &scope);
  return 0;
}

static int parameter_state(lua_State *L) {
  lua_pushstring(L, zl_state_names[zl_parameter_state(parameter_argument(L, 1, NULL, "state"))]);
  return 1;
}

static int keep(lua_State *L, const char *caller, bool kept) {
  zl_enter(L);
  zl_parameter *parameter = parameter_argument(L, 1, NULL, caller);
  zl_scope scope = zl_begin(L);
  zl_fetcher_keep(&scope, parameter, kept);
  zl_finish(L, &scope);
  return 0;
}

static int gather_parameter(lua_State *L) {
  return keep(L, "gather", true);
}

static int release_parameter(lua_State *L) {
  return keep(L, "release", false);
}

void zl_open_chunk(lua_State *L) {
  zl_add_type(L, &pool_type, (luaL_Reg[]){{"info", pool_info}, {0}});
  zl_add_type(L, &chunk_type, (luaL_Reg[]){{"info", chunk_info}, {"append", append}, {0}});
  zl_add_type(L, &fetcher_type, (luaL_Reg[]){{0}});
  zl_add_type(L, &group_type,
              (luaL_Reg[]){{"allocate", allocate},
                           {"chunk", chunks_of_parameter},
                           {"chunks", all_chunks},
                           {"pool", group_pool},
                           {"stats", group_stats},
                           {"access", group_access},
                           {"release", group_release},
                           {"reduce", group_reduce},
                           {"transition", transition},
                           {0}});
  zl_add_functions(L, (luaL_Reg[]){{"pool", new_pool},
                                   {"chunk_group", new_group},
                                   {"chunk_group_ranks", group_ranks},
                                   {"fetcher", new_fetcher},
                                   {"hint", hint},
                                   {"clear_hints", clear_hints},

                                   {"state", parameter_state},
                                   {"gather", gather_parameter},
                                   {"release", release_parameter},
                                   {0}});
}
