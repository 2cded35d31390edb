// Taking a profile from Lua.
#include "bind/arguments.h"

static const char *const lane_names[ZL_PROFILE_LANE_COUNT] = {
    [ZL_PROFILE_COMPUTE] = "compute",
    [ZL_PROFILE_STALL] = "stall",
    [ZL_PROFILE_READS] = "reads",
    [ZL_PROFILE_WRITES] = "writes",
    [ZL_PROFILE_COLLECTIVES] = "collectives",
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
                                   {"profile_interval", profile_interval},
                                   {"profile_level", profile_level},
                                   {0}});
}
