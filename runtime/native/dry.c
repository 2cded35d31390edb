// Dry runs from Lua, and the stand-ins with which a trace is replayed in one.
#include <math.h>

#include "native/native.h"

// placeholder(bytes, kind, name, temporary) stands for one buffer of a trace. It is not the
// collector's business, since `discard` frees it.
static int placeholder(lua_State *L) {
  zl_enter(L);
  const int64_t bytes = zl_size_argument(L, 1, "a trace", "bytes");
  const zl_kind kind = (zl_kind)luaL_checkoption(L, 2, NULL, zl_kind_names);
  const char *name = luaL_checkstring(L, 3);
  const bool temporary = lua_toboolean(L, 4);
  zl_handle *handle = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  zl_tensor *tensor = zl_empty(&scope, ZL_BOOL, ZL_SHAPE(bytes));
  if (tensor && zl_check(&scope, zl_tensor_set_name(tensor, name))) {
    zl_buffer_set_kind(tensor->storage->buffer, kind);
    zl_buffer_set_temporary(tensor->storage->buffer, temporary);
  }
  handle->object = zl_tensor_retain(tensor);
  zl_finish(L, &scope);
  return 1;
}

static int discard(lua_State *L) {
  zl_enter(L);
  zl_tensor_argument(L, 1, "discard", "the tensor");
  zl_release_now(lua_touserdata(L, 1));
  return 0;
}

static int spend(lua_State *L) {
  zl_look(L)->runtime->dry.seconds += zl_number_argument(L, 1, "a trace", "seconds");
  return 0;
}

// A fallback of NAN makes it required.
static double rate_field(lua_State *L, const char *key, double fallback) {
  double rate = fallback;
  if (zl_push_option(L, 2, key) || isnan(fallback)) {
    rate = zl_number_argument(L, -1, "rates", key);
    if (!(rate > 0)) zl_type_error(L, -1, "rates", key, "above 0");
  }
  lua_pop(L, 1);
  return rate;
}

enum { MOST_RANKS = 1 << 20 };

// As zlua.Rates describes them.
static zl_dry_rates read_rates(lua_State *L) {
  const double flops = rate_field(L, "flops", NAN);
  const double half = rate_field(L, "half_flops", flops);
  const double attention = rate_field(L, "attention_flops", half / 2);
  const double network = rate_field(L, "network", NAN);
  const double link = rate_field(L, "link", 0);
  return (zl_dry_rates){
      .operations = {[ZL_PACE_PRODUCT] = flops,
                     [ZL_PACE_HALF_PRODUCT] = half,
                     [ZL_PACE_MISALIGNED_PRODUCT] = rate_field(L, "misaligned_flops", half),
                     [ZL_PACE_ATTENTION] = flops / 2, // its small tiles are about half as fast
                     [ZL_PACE_FUSED_ATTENTION] = attention,
                     [ZL_PACE_FUSED_ATTENTION_BACKWARD] =
                         rate_field(L, "attention_backward_flops", attention)},
      .memory_bytes = rate_field(L, "memory", NAN),
      .disk_bytes = rate_field(L, "disk", NAN),
      .network_bytes = network,
      .far_network_bytes = rate_field(L, "far_network", network),
      .ranks_per_host = (int)ceil(fmin(rate_field(L, "ranks_per_host", MOST_RANKS), MOST_RANKS)),
      .link_bytes = link,
      .host_bytes = link > 0 ? rate_field(L, "host_memory", NAN) : 0,
      .launches = rate_field(L, "launches", NAN),
  };
}

// dry_run(ranks, rates, waits_for_host, body, ...) imagines a GPU if the rates have one's `link`.
static int dry_run(lua_State *L) {
  zl_binding *binding = zl_enter(L);
  const int ranks = (int)zl_bounded_argument(L, 1, 1, MOST_RANKS, "a dry run", "ranks");
  zl_dry_rates rates = read_rates(L);
  rates.waits_for_host = lua_toboolean(L, 3);
  zl_function_argument(L, 4, "a dry run", "the body");
  zl_dry_run run;
  binding->raised = ZL_OK;
  ZL_CHECK(L, zl_dry_run_begin(binding->runtime, &run, ranks, &rates));
  const zl_status status = zl_call_rest(L, 4);
  zl_dry_run_end(binding->runtime, &run);
  zl_raise_if(L, status);
  return lua_gettop(L) - 3;
}

// Whether the runtime's last error, since a dry run began, was for want of a larger budget.
static int was_over_budget(lua_State *L) {
  lua_pushboolean(L, zl_look(L)->raised == ZL_OVER_BUDGET);
  return 1;
}

static int is_dry(lua_State *L) {
  lua_pushboolean(L, zl_look(L)->runtime->backend->dry);
  return 1;
}

void zl_open_dry(lua_State *L) {
  zl_add_functions(L, (luaL_Reg[]){{"placeholder", placeholder},
                                   {"discard", discard},
                                   {"spend", spend},
                                   {"dry_run", dry_run},
                                   {"is_dry", is_dry},
                                   {"was_over_budget", was_over_budget},
                                   {0}});
}
