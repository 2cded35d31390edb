// Taking a profile from Lua.
#include "base/team.h"
#include "native/native.h"

static const char *const lane_names[ZL_PROFILE_LANE_COUNT] = {
    [ZL_PROFILE_COMPUTE] = "compute",
    [ZL_PROFILE_STALL] = "stall",
    [ZL_PROFILE_READS] = "reads",
    [ZL_PROFILE_WRITES] = "writes",
    [ZL_PROFILE_COLLECTIVES] = "collectives",
    [ZL_PROFILE_UPLOADS] = "uploads",
    [ZL_PROFILE_DOWNLOADS] = "downloads",
    [ZL_PROFILE_DEVICE_COLLECTIVES] = "gpu collectives",
    [ZL_PROFILE_HOST] = "host",
    [ZL_PROFILE_WAVES] = "waves",
    [ZL_PROFILE_TURNS] = "turns",
    [ZL_PROFILE_PLACE] = "place"};

static int start_profile(lua_State *L) {
  zl_runtime *runtime = zl_enter(L)->runtime;
  if (runtime->profile.is_on) zl_error(L, "profile:run cannot be called inside another");
  zl_profile_clear(&runtime->profile);
  runtime->profile.is_on = true;
  zl_memory_observe(runtime->memory);
  return 0;
}

static int stop_profile(lua_State *L) {
  zl_profile *profile = &zl_look(L)->runtime->profile;
  zl_profile_stop(profile);
  lua_pushnumber(L, (double)profile->dropped);
  return 1;
}

// The time so far in which several threads had work.
static int shared_seconds(lua_State *L) {
  lua_pushnumber(L, zl_team_shared_seconds(zl_look(L)->runtime->host->team));
  return 1;
}

// A dry run's back end has none.
static zl_profile *running_profile(lua_State *L) {
  return zl_look(L)->runtime->backend->profile;
}

static int profile_now(lua_State *L) {
  lua_pushnumber(L, zl_profile_now(running_profile(L)));
  return 1;
}

// profile_pass(what profile_now gave, the pass, its wave's micro-batches)
static int profile_pass(lua_State *L) {
  static const char *const passes[] = {"forward", "backward", NULL};
  const double began = luaL_checknumber(L, 1);
  const char *pass = passes[luaL_checkoption(L, 2, NULL, passes)];
  const char *name = luaL_checkstring(L, 3);
  zl_profile *profile = running_profile(L);
  if (profile) zl_profile_add(profile, ZL_PROFILE_WAVES, began, name, pass, 0);
  return 0;
}

// profile_turn(what profile_now gave, the micro-batch, the stretch), of a forward pass.
static int profile_turn(lua_State *L) {
  const double began = luaL_checknumber(L, 1);
  const int64_t micro_batch = luaL_checkinteger(L, 2);
  const int64_t stretch = luaL_checkinteger(L, 3);
  zl_profile *profile = running_profile(L);
  if (profile) zl_profile_add_turn(profile, began, "forward", micro_batch, stretch);
  return 0;
}

static zl_profile *stopped_profile(lua_State *L) {
  zl_profile *profile = &zl_look(L)->runtime->profile;
  if (profile->is_on) zl_error(L, "the profile is still being taken");
  return profile;
}

// profile_interval(number) returns its lane, name, detail, begin, end and bytes, or nothing.
static int profile_interval(lua_State *L) {
  const zl_profile *profile = stopped_profile(L);
  const int64_t index = zl_bounded_argument(L, 1, 1, ZL_MAX_SIZE, "profile", "the number") - 1;
  if (index >= profile->intervals.count) return 0;
  const zl_interval interval = profile->intervals.items[index];
  lua_pushstring(L, lane_names[interval.lane]);
  lua_pushstring(L, interval.name);
  lua_pushstring(L, interval.detail);
  lua_pushnumber(L, interval.begin);
  lua_pushnumber(L, interval.end);
  lua_pushnumber(L, (double)interval.bytes);
  return 6;
}

// profile_level(number) returns its time and the bytes by tier and kind, or nothing.
static int profile_level(lua_State *L) {
  const zl_profile *profile = stopped_profile(L);
  const int64_t index = zl_bounded_argument(L, 1, 1, ZL_MAX_SIZE, "profile", "the number") - 1;
  if (index >= profile->levels.count) return 0;
  const zl_level level = profile->levels.items[index];
  lua_pushnumber(L, level.time);
  lua_newtable(L);
  for (zl_tier tier = 0; tier < ZL_TIER_COUNT; tier++) {
    lua_newtable(L);
    for (zl_kind kind = 0; kind < ZL_KIND_COUNT; kind++)
      zl_set_number(L, zl_kind_names[kind], level.bytes[tier][kind]);
    lua_setfield(L, -2, zl_tier_names[tier]);
  }
  return 2;
}

void zl_open_profile(lua_State *L) {
  zl_add_functions(L, (luaL_Reg[]){{"start_profile", start_profile},
                                   {"stop_profile", stop_profile},
                                   {"shared_seconds", shared_seconds},
                                   {"profile_now", profile_now},
                                   {"profile_pass", profile_pass},
                                   {"profile_turn", profile_turn},
                                   {"profile_interval", profile_interval},
                                   {"profile_level", profile_level},
                                   {0}});
}
