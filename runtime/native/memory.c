// The buffer manager from Lua: budgets, statistics and the trace.
#include "base/process.h"
#include "cpu/heap.h"
#include "memory/history.h"
#include "native/io.h"
#include "native/policy.h"
#include "tensor/launch.h"

static void set_seconds(lua_State *L, const char *key, double value) {
  lua_pushnumber(L, value);
  lua_setfield(L, -2, key);
}

static void push_tier(lua_State *L, const zl_tier_stats *stats) {
  lua_newtable(L);
  zl_set_number(L, "used", stats->used);
  zl_set_number(L, "peak", stats->peak);
  for (zl_kind kind = 0; kind < ZL_KIND_COUNT; kind++)
    zl_set_number(L, zl_kind_names[kind], stats->bytes[kind]);
  lua_newtable(L);
  for (zl_kind kind = 0; kind < ZL_KIND_COUNT; kind++)
    zl_set_number(L, zl_kind_names[kind], stats->peak_bytes[kind]);
  lua_setfield(L, -2, "peaks");
}

// The budget of one manager, and its traffic with the tier below.
static void set_manager(lua_State *L, zl_memory_stats stats) {
  const struct {
    const char *key;
    int64_t value;
  } fields[] = {
      {"budget", stats.budget},
      {"reserve", stats.reserve},
      {"capacity", stats.capacity},
      {"peak_pinned", stats.peak_pinned},

      {"evictions", stats.evictions},
      {"loads", stats.loads},
      {"stores", stats.stores},
      {"bytes_read", stats.bytes_read},
      {"bytes_written", stats.bytes_written},
      {"prefetch_hits", stats.prefetch_hits},
      {"misses", stats.misses},
  };
  for (int i = 0; i < ZL_COUNT(fields); i++) zl_set_number(L, fields[i].key, fields[i].value);
  set_seconds(L, "stall_seconds", stats.stall_seconds);
}

static int memory_stats(lua_State *L) {
  const zl_binding *binding = zl_look(L);
  zl_runtime *runtime = binding->runtime->advisor ? binding->runtime : zl_enter(L)->runtime;
  lua_newtable(L);
  if (runtime->memory != runtime->ram) {
    const zl_memory_stats gpu = *zl_memory_get_stats(runtime->memory);
    push_tier(L, &gpu.tiers[ZL_TIER_GPU]);
    set_manager(L, gpu);
    lua_setfield(L, -2, zl_tier_names[ZL_TIER_GPU]);
  }
  const zl_memory_stats stats = *zl_memory_get_stats(runtime->ram);
  for (zl_tier tier = ZL_TIER_RAM; tier < ZL_TIER_COUNT; tier++) {
    push_tier(L, &stats.tiers[tier]);
    lua_setfield(L, -2, zl_tier_names[tier]);
  }
  set_manager(L, stats);
  zl_set_number(L, "spill_file", stats.spill_file);
  zl_set_number(L, "trace_bytes", zl_history_bytes(zl_memory_history(runtime->memory)));
  if (runtime->backend->dry) {
    zl_dry_catch_up(&runtime->dry);
    set_seconds(L, "seconds", zl_dry_horizon(&runtime->dry));
    set_seconds(L, "host_seconds", runtime->dry.host_seconds);
    zl_set_number(L, "peak_resident", runtime->dry.peak_resident);
    set_seconds(L, "launches", runtime->dry.launches);
    set_seconds(L, "flops", runtime->dry.flops);
    set_seconds(L, "bytes_sent", runtime->dry.network_bytes);
    set_seconds(L, "bytes_sent_far", runtime->dry.far_network_bytes);
    const int64_t peak =
        stats.tiers[ZL_TIER_RAM].peak; // and about half the heap's slack gets mapped
    zl_set_number(L, "held", zl_min(stats.capacity, (peak + zl_heap_most_held(peak)) / 2));
  } else {
    zl_set_number(L, "held", zl_memory_held(runtime->ram));
    zl_set_number(L, "resident", zl_resident_bytes());
    zl_set_number(L, "peak_resident", zl_peak_resident_bytes());
  }
  return 1;
}

// least_reserve(a resident size to assume, or nil)
static int least_reserve(lua_State *L) {
  const int64_t resident = lua_isnoneornil(L, 1) ? 0 : zl_size_argument(L, 1, "a plan", "resident");
  lua_pushnumber(L, (double)zl_memory_least_reserve(zl_enter(L)->runtime->ram, resident));
  return 1;
}

// make_way(bytes, most). A policy or a finalizer is called in the middle of an op, which nothing
// may disturb.
static int make_way(lua_State *L) {
  const zl_runtime *runtime = zl_look(L)->runtime;
  const int64_t bytes = zl_bounded_argument(L, 1, 0, ZL_MAX_SIZE, "make_way", "the bytes");
  const int64_t most = zl_bounded_argument(L, 2, bytes, ZL_MAX_SIZE, "make_way", "the most");
  return zl_return_status(
      L, runtime->advisor ? ZL_OK : zl_memory_make_way(runtime->real_ram, bytes, most));
}

static int headroom(lua_State *L) {
  lua_pushnumber(L, (double)zl_memory_headroom(zl_look(L)->runtime->real_ram));
  return 1;
}

// set_budget(bytes or nil for a fair share, reserve or nil for the usual one)
static int set_budget(lua_State *L) {
  zl_binding *binding = zl_enter(L);
  if (!lua_isnoneornil(L, 1)) zl_collect_garbage(zl_look(L));
  zl_runtime *runtime = binding->runtime;
  const int64_t budget = lua_isnoneornil(L, 1)
                             ? zl_runtime_fair_budget(runtime)
                             : zl_size_argument(L, 1, "z.memory.configure", "ram");
  int64_t reserve = binding->host.owns_process && !runtime->backend->dry ? ZL_MEASURED_RESERVE : 0;
  if (!lua_isnoneornil(L, 2)) reserve = zl_size_argument(L, 2, "z.memory.configure", "reserve");

  ZL_CHECK(L, zl_memory_set_budget(runtime->ram, budget, reserve));
  return 0;
}

static int set_gpu_budget(lua_State *L) {
  zl_binding *binding = zl_enter(L);
  zl_runtime *runtime = binding->runtime;
  const int64_t budget = zl_size_argument(L, 1, "z.memory.configure", "gpu");
  zl_runtime_choose_device(runtime);
  const zl_backend *backend = runtime->backend;
  if (backend == runtime->host)
    zl_error(L, "z.memory.configure: there is no gpu tier, since the device is the CPU");
  if (!backend->dry && budget > backend->available) {
    zl_error(L, "z.memory.configure: a GPU budget of %s is more than the %s that the GPU has free",
             zl_size_text(budget).chars, zl_size_text(backend->available).chars);
  }
  zl_collect_garbage(zl_look(L));
  ZL_CHECK(L, zl_memory_set_budget(runtime->memory, budget, backend->reserve));
  return 0;
}

// set_policy(table, name, the score by which its `victim` chooses or nil)
static int set_policy(lua_State *L) {
  zl_binding *binding = zl_enter(L);
  lua_settop(L, 3);
  zl_memory_set_policy(binding->runtime->ram, zl_new_policy(L, 1, luaL_checkstring(L, 2), 3));
  return 0;
}

// spill_space(folder or nil) moves the spill file, and returns its folder and the bytes free there.
static int spill_space(lua_State *L) {
  zl_binding *binding = zl_enter(L);
  zl_runtime *runtime = binding->runtime;
  if (!lua_isnoneornil(L, 1)) {
    const char *folder = zl_string_argument(L, 1, "z.memory.configure", "spill_dir");
    if (runtime->backend->dry) zl_error(L, "z.memory.configure: a dry run has no spill folder");
    zl_collect_garbage(zl_look(L));
    ZL_CHECK(L, zl_memory_settle(runtime->memory));
    const int64_t spilled = zl_memory_get_stats(runtime->ram)->tiers[ZL_TIER_DISK].used;
    if (spilled > 0)
      zl_error(L, "z.memory.configure: spill_dir cannot change while %s is spilled to %s",
               zl_size_text(spilled).chars, runtime->disk->folder);
    const zl_status status = zl_spill_locate(runtime->disk, folder);
    if (status != ZL_OK) return zl_return_failure(L, status);
  }
  int64_t bytes = 0;
  ZL_CHECK(L, zl_spill_free_bytes(runtime->disk, &bytes));
  lua_pushstring(L, runtime->disk->folder);
  lua_pushnumber(L, (double)bytes);
  return 2;
}

// set_link_rates(to the disk, to a GPU)
static int set_link_rates(lua_State *L) {
  const zl_runtime *runtime = zl_enter(L)->runtime;
  zl_memory_set_link_rate(runtime->ram, zl_number_argument(L, 1, "rates", "disk"));
  if (runtime->memory != runtime->ram)
    zl_memory_set_link_rate(runtime->memory, zl_number_argument(L, 2, "rates", "link"));
  return 0;
}

// copy_in_ram(to, from) is work for the CPU, whatever the device.
static int copy_in_ram(lua_State *L) {
  zl_enter(L);
  zl_tensor *to = zl_tensor_argument(L, 1, "rates", "the target");
  zl_tensor *from = zl_tensor_argument(L, 2, "rates", "the source");
  zl_scope scope = zl_begin(L);
  scope.on_host = true;
  if (!zl_shape_equal(&to->shape, &from->shape)) zl_refuse(&scope, "the shapes differ");
  zl_store(&scope, to, from, false);
  zl_finish(L, &scope);
  return 0;
}

static int settle(lua_State *L) {
  zl_binding *binding = zl_enter(L);
  ZL_CHECK(L, zl_runtime_synchronize(binding->runtime));
  return 0;
}

static int forget_traces(lua_State *L) {
  zl_memory_forget_traces(zl_enter(L)->runtime->memory);
  return 0;
}

static void push_touch(lua_State *L, const zl_touch *touch, int64_t key, const char *name) {
  lua_createtable(L, 0, 6);
  zl_set_string(L, "name", name ? name : zl_kind_names[touch->kind]);
  zl_set_number(L, "id", key);
  zl_set_number(L, "bytes", touch->bytes);
  zl_set_string(L, "kind", zl_kind_names[touch->kind]);
  zl_set_boolean(L, "write", touch->write);
  zl_set_boolean(L, "new", touch->birth);
}

static int push_trace(lua_State *L) {
  zl_history *history = zl_memory_history(((zl_binding *)lua_touserdata(L, 1))->runtime->memory);
  const zl_chapter *chapter = zl_history_current(history);
  const zl_log *log = &chapter->known;
  lua_createtable(L, (int)log->uses.count, 0);
  for (int64_t use = 0, touch = 0; use < log->uses.count; use++) {
    lua_newtable(L);
    set_seconds(L, "seconds", log->uses.items[use].seconds);
    zl_set_number(L, "model_bytes", log->uses.items[use].model_bytes);
    zl_set_number(L, "other_bytes", log->uses.items[use].other_bytes);
    for (int i = 1; touch < log->touches.count && log->touches.items[touch].use == use; touch++) {
      const int64_t key = chapter->keys.known.items[touch];
      push_touch(L, &log->touches.items[touch], key, zl_history_name(history, key));
      lua_rawseti(L, -2, i++);
    }
    lua_rawseti(L, -2, (int)use + 1);
  }
  lua_setfield(L, LUA_REGISTRYINDEX, "zlua.trace");
  return 0;
}

// trace(name number). Finalizers may run while it is copied out, so they may not run ops meanwhile.
static int trace(lua_State *L) {
  zl_binding *binding = zl_enter(L);
  zl_iterations *iterations = &binding->runtime->iterations;
  const int current = iterations->current;
  iterations->current =
      (int)zl_bounded_argument(L, 1, 0, ZL_MAX_ITERATION_NAMES - 1, "z.memory.trace", "the name");
  const zl_status status = zl_ask_advisor(binding, "finalizer", push_trace, binding);
  iterations->current = current;
  zl_raise_if(L, status);
  lua_getfield(L, LUA_REGISTRYINDEX, "zlua.trace");
  lua_pushnil(L);
  lua_setfield(L, LUA_REGISTRYINDEX, "zlua.trace");
  return 1;
}

// use(tensors, writes, body, ...): `writes` is a list of booleans.
static int use(lua_State *L) {
  zl_enter(L);
  zl_function_argument(L, 3, "z.memory.use", "the body");
  luaL_checktype(L, 2, LUA_TTABLE);
  const zl_tensor_list list = zl_list_argument(L, 1, -1, "z.memory.use", "the tensors");
  lua_replace(L, 1);
  zl_operand *operands = lua_newuserdata(L, list.count * (sizeof *operands + sizeof(zl_pin)));
  zl_pin *pins = (zl_pin *)(operands + list.count);
  for (int i = 0; i < list.count; i++) {
    lua_rawgeti(L, 2, i + 1);
    operands[i] =
        (zl_operand){.tensor = list.items[i], .access = lua_toboolean(L, -1) ? ZL_WRITE : ZL_READ};
    lua_pop(L, 1);
  }
  lua_replace(L, 2);
  zl_scope scope = zl_begin(L);
  if (zl_acquire(&scope, ZL_LANE_COMPUTE, operands, pins, list.count)) {
    zl_check(&scope, zl_call_rest(L, 3));
    zl_release(&scope, ZL_LANE_COMPUTE, operands, pins, list.count);
  }

  zl_finish(L, &scope);
  return lua_gettop(L) - 2;
}

static int tier(lua_State *L) {
  zl_look(L);
  const zl_storage *storage = zl_tensor_argument(L, 1, "tier", "self")->storage;
  zl_source *source = storage->source;
  if (source ? !source->methods->tier : !storage->buffer) return 0;
  lua_pushstring(
      L, zl_tier_names[source ? source->methods->tier(source) : zl_buffer_tier(storage->buffer)]);
  return 1;
}

static zl_buffer *buffer_argument(lua_State *L, const char *caller) {
  const zl_storage *storage = zl_tensor_argument(L, 1, caller, "the tensor")->storage;
  if (!storage->buffer) zl_error(L, "%s: the tensor must have bytes of its own", caller);
  return storage->buffer;
}

// evict(tensor, to_disk)
static int evict(lua_State *L) {
  zl_enter(L);
  zl_buffer *buffer = buffer_argument(L, "evict");
  ZL_CHECK(L, zl_buffer_evict(buffer));
  if (lua_toboolean(L, 2) && zl_buffer_backing(buffer))
    ZL_CHECK(L, zl_buffer_evict(zl_buffer_backing(buffer)));
  return 0;
}

void zl_open_memory(lua_State *L) {
  zl_add_functions(L, (luaL_Reg[]){{"memory_stats", memory_stats},
                                   {"least_reserve", least_reserve},
                                   {"make_way", make_way},
                                   {"headroom", headroom},
                                   {"set_budget", set_budget},
                                   {"set_gpu_budget", set_gpu_budget},
                                   {"set_policy", set_policy},
                                   {"spill_space", spill_space},
                                   {"set_link_rates", set_link_rates},
                                   {"copy_in_ram", copy_in_ram},
                                   {"settle", settle},
                                   {"forget_traces", forget_traces},
                                   {"trace", trace},
                                   {"use", use},
                                   {"tier", tier},
                                   {"evict", evict},
                                   {0}});
}
