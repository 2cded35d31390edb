// Process groups and collectives from Lua.
#include <string.h>

#include "dist/collectives.h"
#include "native/native.h"
#include "tensor/initializer.h"

static zl_group *group_argument(lua_State *L, const char *caller) {
  return zl_object_argument(L, 1, &zl_group_type, caller, "group");
}

static zl_tensor *value_argument(lua_State *L, const char *caller) {
  zl_tensor *tensor = zl_tensor_argument(L, 2, caller, "the value");
  if (zl_tensor_is_tiled(tensor))
    zl_error(L, "%s: the tensor is sharded; give it t:tile(), or use t:redistribute", caller);
  return tensor;
}

// process_group(size, stride), or with no arguments all the ranks.
static int process_group(lua_State *L) {
  zl_binding *binding = zl_look(L);
  zl_group *group = zl_comm_world(binding->runtime->comm);
  if (!lua_isnone(L, 1)) {
    const int size = (int)zl_bounded_argument(L, 1, 1, INT32_MAX, "z.dist.Group", "the size");
    const int stride = (int)zl_bounded_argument(L, 2, 1, INT32_MAX, "z.dist.Group", "the stride");
    ZL_CHECK(L, zl_comm_group(binding->runtime->comm, size, stride, &group));
  }
  zl_push_handle(L, &zl_group_type)->object = group;
  return 1;
}

static int group_rank(lua_State *L) {
  zl_look(L);
  lua_pushinteger(L, zl_group_ranks(group_argument(L, "rank")).rank);
  return 1;
}

// The ranks that have the same place in their own groups of this shape.
static int group_across(lua_State *L) {
  const zl_runtime *runtime = zl_look(L)->runtime;
  const zl_ranks ranks = zl_group_ranks(group_argument(L, "across"));
  const int world = zl_group_ranks(zl_comm_world(runtime->comm)).size;
  if (ranks.stride != 1)
    zl_error(
        L,
        "parameters that are to be sharded can be tiled only over consecutive ranks: a Group's tp");
  zl_group *group = NULL;
  ZL_CHECK(L, zl_comm_group(runtime->comm, world / ranks.size, ranks.size, &group));
  zl_push_handle(L, &zl_group_type)->object = group;
  return 1;
}

static int group_size(lua_State *L) {
  zl_look(L);
  lua_pushinteger(L, zl_group_ranks(group_argument(L, "size")).size);
  return 1;
}

// gather_numbers(group, numbers, purpose) returns one list of every rank's, in order of rank.
static int gather_numbers(lua_State *L) {
  zl_enter(L);
  zl_group *group = group_argument(L, "gather_numbers");
  luaL_checktype(L, 2, LUA_TTABLE);
  const char *purpose = luaL_checkstring(L, 3);
  const int64_t count = (int64_t)lua_objlen(L, 2);
  const int64_t total = count * zl_group_ranks(group).size;
  double *numbers = lua_newuserdata(L, (total + count) * sizeof *numbers);
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, 2, i + 1);
    numbers[total + i] = zl_number_argument(L, -1, purpose, "each value");
    lua_pop(L, 1);
  }
  ZL_CHECK(L, zl_group_gather_values(group, numbers + total, numbers,
                                     count * (int64_t)sizeof *numbers, purpose));
  lua_createtable(L, (int)total, 0);
  for (int i = 0; i < total; i++) {
    lua_pushnumber(L, numbers[i]);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

// share_text(text, purpose) returns that of the first rank whose text is not empty.
static int share_text(lua_State *L) {
  zl_group *world = zl_comm_world(zl_enter(L)->runtime->comm);
  const zl_ranks ranks = zl_group_ranks(world);
  size_t length = 0;
  const char *text = luaL_checklstring(L, 1, &length);
  const char *purpose = luaL_checkstring(L, 2);
  size_t *lengths = lua_newuserdata(L, ranks.size * sizeof *lengths);
  ZL_CHECK(L, zl_group_gather_values(world, &length, lengths, sizeof length, purpose));
  int root = 0;
  while (root + 1 < ranks.size && lengths[root] == 0) root++;
  char *shared = lua_newuserdata(L, lengths[root]);
  if (root == ranks.rank) memcpy(shared, text, length);
  if (lengths[root] > 0)
    ZL_CHECK(L, zl_group_share_values(world, shared, (int64_t)lengths[root], root, purpose));
  lua_pushlstring(L, shared, lengths[root]);
  return 1;
}

// Gives a meta tensor the random numbers that it has on the group's first rank.
static int agree_on_draw(lua_State *L) {
  zl_enter(L);
  zl_group *group = group_argument(L, "z.shard");
  const zl_tensor *tensor = zl_tensor_argument(L, 2, "z.shard", "the tensor");
  zl_draw *own = zl_meta_draw(tensor);
  ZL_CHECK(L, zl_group_share_values(group, own ? own : &(zl_draw){0}, sizeof *own, 0,
                                    "agree on a meta tensor's values"));
  return 0;
}

static int all_gather(lua_State *L) {
  zl_enter(L);
  zl_group *group = group_argument(L, "all_gather");
  zl_tensor *tensor = value_argument(L, "all_gather");
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  return zl_return_tensor(L, &scope, result, zl_all_gather(&scope, group, tensor));
}

static int all_reduce(lua_State *L) {
  static const zl_kernel kernels[] = {ZL_KERNEL_ADD, ZL_KERNEL_MAXIMUM, ZL_KERNEL_MINIMUM};
  zl_enter(L);
  zl_group *group = group_argument(L, "all_reduce");
  zl_tensor *tensor = value_argument(L, "all_reduce");
  const zl_kernel kernel =
      kernels[luaL_checkoption(L, 3, NULL, (const char *[]){"sum", "max", "min", NULL})];
  const bool unordered = lua_toboolean(L, 4) && kernel == ZL_KERNEL_ADD;
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  return zl_return_tensor(L, &scope, result,
                          unordered ? zl_all_reduce_unordered(&scope, group, tensor)
                                    : zl_all_reduce(&scope, group, tensor, kernel));
}

static int broadcast(lua_State *L) {
  zl_enter(L);
  zl_group *group = group_argument(L, "broadcast");
  zl_tensor *tensor = value_argument(L, "broadcast");
  const int root =
      (int)zl_bounded_argument(L, 3, 0, zl_group_ranks(group).size - 1, "broadcast", "root");
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  return zl_return_tensor(L, &scope, result, zl_broadcast_from(&scope, group, tensor, root));
}

// set_waits{ timeout, patience, silence }, in seconds.
static int set_waits(lua_State *L) {
  zl_heartbeat *heartbeat = zl_comm_heartbeat(zl_enter(L)->runtime->comm);
  static const char *const names[ZL_LIMIT_COUNT] = {
      [ZL_PATIENCE] = "patience", [ZL_TIMEOUT] = "timeout", [ZL_SILENCE] = "silence"};
  for (zl_wait_limit limit = 0; limit < ZL_LIMIT_COUNT; limit++) {
    if (zl_push_option(L, 1, names[limit]))
      zl_heartbeat_set_limit(heartbeat, limit,
                             zl_number_argument(L, -1, "z.dist.configure", names[limit]));
  }
  return 0;
}

static int place_on_host(lua_State *L) {
  lua_pushinteger(L, zl_comm_cores(zl_look(L)->runtime->comm).rank);
  return 1;
}

static int check_counts(lua_State *L) {
  const zl_check_counts counts = zl_comm_check_counts(zl_look(L)->runtime->comm);
  lua_newtable(L);
  zl_set_number(L, "checks", counts.checks);
  zl_set_number(L, "messages", counts.messages);
  zl_set_number(L, "awaited", counts.awaited);
  return 1;
}

void zl_open_dist(lua_State *L) {
  zl_add_type(L, &zl_group_type, (luaL_Reg[]){{"rank", group_rank}, {"size", group_size}, {0}});
  zl_add_functions(L, (luaL_Reg[]){{"process_group", process_group},
                                   {"across", group_across},
                                   {"gather_numbers", gather_numbers},
                                   {"agree_on_draw", agree_on_draw},
                                   {"share_text", share_text},
                                   {"place_on_host", place_on_host},
                                   {"set_waits", set_waits},
                                   {"check_counts", check_counts},
                                   {"all_gather", all_gather},
                                   {"all_reduce", all_reduce},
                                   {"broadcast", broadcast},
                                   {0}});
}
