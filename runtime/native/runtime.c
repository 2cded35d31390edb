// The runtime's own state from Lua, and the checks that zlua's Lua modules share with C.
#include <string.h>

#include "base/clock.h"

#include "cpu/backend.h"
#include "native/native.h"
#include "tensor/random.h"

static int census(lua_State *L) {
  zl_runtime *runtime = zl_enter(L)->runtime;
  const zl_memory_stats *stats = zl_memory_get_stats(runtime->memory);
  lua_newtable(L);
  zl_set_number(L, "tensors", runtime->live_tensors);
  zl_set_number(L, "nodes", runtime->live_nodes);
  zl_set_number(L, "buffers", stats->buffers);
  zl_set_number(
      L, "pins",
      stats->pins +
          (runtime->ram != runtime->memory ? zl_memory_get_stats(runtime->ram)->pins : 0));
  return 1;
}

static int machine(lua_State *L) {
  zl_runtime *runtime = zl_look(L)->runtime;
  zl_runtime_choose_device(runtime);
  lua_newtable(L);
  zl_set_number(L, "threads", runtime->host->threads);
  zl_set_number(L, "ranks_on_host", zl_comm_cores(runtime->comm).ranks);
  zl_set_number(L, "idle_cores", zl_comm_cores(runtime->comm).idle);
  zl_set_string(L, "device", runtime->backend->name);
  zl_set_string(L, "instruction_set", runtime->host->variant);
  zl_set_boolean(L, "multiplies_bfloat16", runtime->host->multiplies_bfloat16);
  zl_set_string(L, "gpu", runtime->backend != runtime->host ? runtime->backend->variant : NULL);
  return 1;
}

// How often each kernel has been launched, by name; and how many ran inside a product.
static int launches(lua_State *L) {
  const zl_runtime *runtime = zl_look(L)->runtime;
  lua_newtable(L);
  for (zl_kernel kernel = 0; kernel < ZL_KERNEL_COUNT; kernel++)
    zl_set_number(L, zl_kernels[kernel].name, runtime->launches[kernel]);
  lua_pushnumber(L, (double)runtime->host->sequels);
  return 2;
}

static void require_no_tensors(lua_State *L, const char *option) {
  zl_binding *binding = zl_look(L);
  zl_collect_garbage(binding);
  ZL_CHECK(L, zl_runtime_synchronize(binding->runtime));
  if (zl_memory_get_stats(binding->runtime->memory)->buffers > 0 ||
      binding->runtime->live_tensors > 0) {
    zl_error(L, "configure: %s can only change while no tensor is alive", option);
  }
}

// All but `threads` are switches for tests.
static int configure(lua_State *L) {
  zl_binding *binding = zl_enter(L);
  zl_runtime *runtime = binding->runtime;
  if (runtime->backend->dry) return 0;
  zl_check_options(
      L, 1, "configure",
      (const char *[]){"threads", "instruction_set", "late", "slab_elements", "cuda_module"}, 5);
  if (zl_push_option(L, 1, "cuda_module")) {
    snprintf(runtime->module_path, sizeof runtime->module_path, "%s",
             zl_string_argument(L, -1, "configure", "cuda_module"));
  }
  if (zl_push_option(L, 1, "threads"))
    runtime->host->threads =
        (int)zl_bounded_argument(L, -1, 1, ZL_MAX_THREADS, "z.set_threads", "the count");
  if (zl_push_option(L, 1, "instruction_set")) {
    ZL_CHECK(L, zl_cpu_use_instruction_set(
                    runtime->host, zl_string_argument(L, -1, "configure", "instruction_set")));
  }
  if (zl_push_option(L, 1, "late")) {
    require_no_tensors(L, "late");
    zl_spill_run_late(runtime->disk, lua_toboolean(L, -1));
    ZL_CHECK(L, zl_cpu_run_late(runtime->host, lua_toboolean(L, -1)));
  }
  if (zl_push_option(L, 1, "slab_elements")) {
    require_no_tensors(L, "slab_elements");
    runtime->test_grain = lua_toboolean(L, -1) ? zl_bounded_argument(L, -1, 1, ZL_MAX_SIZE,
                                                                     "configure", "slab_elements")
                                               : 0;
  }
  return 0;
}

static int set_device(lua_State *L) {
  zl_binding *binding = zl_enter(L);
  const char *name = zl_string_argument(L, 1, "z.set_device", "the device");
  if (strcmp(name, binding->runtime->backend->name) != 0) zl_collect_garbage(zl_look(L));
  ZL_CHECK(L, zl_runtime_set_device(binding->runtime, name));
  return 0;
}

static int seed(lua_State *L) {
  const int64_t value = zl_integer_argument(L, 1, "z.seed", "the seed");
  zl_random_seed(zl_enter(L)->runtime->context->random, (uint64_t)value);
  return 0;
}

enum { RANDOM_FIELDS = 6 };

static uint64_t *random_field(zl_random *random, int index) {
  return (uint64_t *[RANDOM_FIELDS]){&random->seed,    &random->draws, &random->step,
                                     &random->ordinal, &random->dealt, &random->evaluated}[index];
}

// As a list of whole numbers. Checkpoints store it, so it may only grow at its end.
static int random_state(lua_State *L) {
  zl_random *random = zl_look(L)->runtime->context->random;
  lua_newtable(L);
  for (int i = 0; i < RANDOM_FIELDS; i++) {
    lua_pushnumber(L, (double)(int64_t)*random_field(random, i));
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

static int set_random_state(lua_State *L) {
  zl_random *current = zl_enter(L)->runtime->context->random;
  zl_random random = *current;
  luaL_checktype(L, 1, LUA_TTABLE);
  for (int i = 0; i < RANDOM_FIELDS; i++) {
    lua_rawgeti(L, 1, i + 1);
    *random_field(&random, i) = (uint64_t)zl_integer_argument(L, -1, "the random state", "a field");
  }
  *current = random;
  return 0;
}

// iteration(name, body, ...), with names numbered from 1.
static int iteration(lua_State *L) {
  zl_binding *binding = zl_enter(L);
  zl_iterations *iterations = &binding->runtime->iterations;
  const int name = (int)zl_bounded_argument(L, 1, 1, ZL_MAX_ITERATION_NAMES - 1, "z.iteration",
                                            "the number of different names");
  zl_function_argument(L, 2, "z.iteration", "the body");
  const int outer = iterations->current;
  iterations->current = name;
  const zl_status status = zl_call_rest(L, 2);
  iterations->ended[name]++;
  iterations->current = outer;
  zl_raise_if(L, status);
  return lua_gettop(L) - 1;
}

static int slab_elements(lua_State *L) {
  lua_pushnumber(L, (double)zl_grain_of(zl_look(L)->runtime).slab);
  return 1;
}

static int wants_stop(lua_State *L) {
  const zl_host *host = &zl_look(L)->host;
  lua_pushboolean(L, host->wants_stop && host->wants_stop(host->context));
  return 1;
}

static int seconds(lua_State *L) {
  lua_pushnumber(L, zl_seconds());
  return 1;
}

// A signal ends it early.
static int sleep_seconds(lua_State *L) {
  enum { DAY = 86400 };
  const double wait = zl_number_argument(L, 1, "sleep", "the seconds");
  if (!(wait >= 0 && wait <= DAY)) zl_type_error(L, 1, "sleep", "the seconds", "from 0 to a day's");
  const struct timespec duration = zl_timespec(wait);
  nanosleep(&duration, NULL);
  return 0;
}

static int fail(lua_State *L) {
  zl_error(L, "%s", luaL_checkstring(L, 1));
}

// type_error(value, caller, what, expected)
static int type_error(lua_State *L) {
  zl_type_error(L, 1, luaL_checkstring(L, 2), luaL_checkstring(L, 3), luaL_checkstring(L, 4));
}

// check_options(options, caller, key...)
static int check_options(lua_State *L) {
  enum { MOST_KEYS = 64 };
  const char *keys[MOST_KEYS];
  const int count = (int)zl_min(zl_max(lua_gettop(L) - 2, 0), MOST_KEYS);
  for (int i = 0; i < count; i++) keys[i] = luaL_checkstring(L, 3 + i);
  zl_check_options(L, 1, luaL_checkstring(L, 2), keys, count);
  return 0;
}

// size(value, caller, what)
static int size(lua_State *L) {
  lua_pushnumber(L, (double)zl_size_argument(L, 1, luaL_checkstring(L, 2), luaL_checkstring(L, 3)));
  return 1;
}

static int size_text(lua_State *L) {
  lua_pushstring(L, zl_size_text(zl_size_argument(L, 1, "z.memory.format", "the size")).chars);
  return 1;
}

void zl_open_runtime(lua_State *L) {
  zl_add_functions(L, (luaL_Reg[]){{"census", census},
                                   {"machine", machine},
                                   {"launches", launches},
                                   {"configure", configure},
                                   {"set_device", set_device},
                                   {"seed", seed},
                                   {"random_state", random_state},
                                   {"set_random_state", set_random_state},
                                   {"iteration", iteration},
                                   {"slab_elements", slab_elements},
                                   {"wants_stop", wants_stop},
                                   {"seconds", seconds},
                                   {"sleep", sleep_seconds},
                                   {"fail", fail},
                                   {"type_error", type_error},
                                   {"check_options", check_options},
                                   {"size", size},
                                   {"size_text", size_text},
                                   {0}});
}
