// The optimizer userdata, which lua/zlua/optim wraps and checks the options of.
#include "chunk/optimizer.h"

#include "native/native.h"

static void release_optimizer(void *optimizer) {
  zl_optimizer_release(optimizer);
}

static const zl_type optimizer_type = {"zlua.Stepper", release_optimizer};

static double number_field(lua_State *L, int index, const char *key) {
  const double value =
      zl_push_option(L, index, key) ? zl_number_argument(L, -1, "optimizer", key) : 0;
  lua_pop(L, 1);
  return value;
}

// stepper{ adam, beta1, beta2, eps, nesterov }
static int new_optimizer(lua_State *L) {
  zl_enter(L);
  const bool adam = zl_push_option(L, 1, "adam");
  const zl_update_rule rule = {
      .beta1 = number_field(L, 1, "beta1"),
      .beta2 = number_field(L, 1, "beta2"),
      .eps = number_field(L, 1, "eps"),
      .nesterov = zl_push_option(L, 1, "nesterov") && lua_toboolean(L, -1),
  };
  zl_handle *handle = zl_push_handle(L, &optimizer_type);
  zl_optimizer *optimizer = NULL;
  ZL_CHECK(L, zl_optimizer_create(adam ? ZL_KERNEL_ADAMW : ZL_KERNEL_SGD, &rule, &optimizer));
  handle->object = optimizer;
  return 1;
}

static zl_optimizer *self_of(lua_State *L) {
  return zl_object_argument(L, 1, &optimizer_type, "optimizer", "self");
}

// add(parameter, group)
static int add(lua_State *L) {
  zl_enter(L);
  zl_tensor *parameter = zl_tensor_argument(L, 2, "optimizer", "each parameter");
  const int group = (int)zl_bounded_argument(L, 3, 1, INT32_MAX, "optimizer", "the group");
  ZL_CHECK(L, zl_optimizer_add(self_of(L), parameter, group - 1));
  return 0;
}

// measure() returns the norm, and the position of a parameter whose gradient is not finite.
static int measure(lua_State *L) {
  zl_enter(L);
  zl_optimizer *optimizer = self_of(L);
  zl_scope scope = zl_begin(L);
  const zl_step_result result = zl_optimizer_measure(&scope, optimizer);
  zl_finish(L, &scope);
  lua_pushnumber(L, result.norm);
  if (result.not_finite < 0) return 1;
  lua_pushnumber(L, (double)result.not_finite + 1);
  return 2;
}

// update(list of { lr, weight_decay }, the gradient's scale)
static int update(lua_State *L) {
  zl_enter(L);
  zl_optimizer *optimizer = self_of(L);
  luaL_checktype(L, 2, LUA_TTABLE);
  const double scale = zl_number_argument(L, 3, "optimizer", "the scale");
  const int count = (int)lua_objlen(L, 2);
  zl_rates *rates = lua_newuserdata(L, count * sizeof *rates);
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, 2, i + 1);
    rates[i] = (zl_rates){number_field(L, lua_gettop(L), "lr"),
                          number_field(L, lua_gettop(L), "weight_decay")};
    lua_pop(L, 1);
  }
  zl_scope scope = zl_begin(L);
  zl_optimizer_update(&scope, optimizer, rates, count, scale);
  zl_finish(L, &scope);
  return 0;
}

static int run(lua_State *L, void (*part)(zl_scope *, zl_optimizer *)) {
  zl_enter(L);
  zl_optimizer *optimizer = self_of(L);
  zl_scope scope = zl_begin(L);
  part(&scope, optimizer);
  zl_finish(L, &scope);
  return 0;
}

static int finish(lua_State *L) {
  return run(L, zl_optimizer_finish);
}

static int zero_grad(lua_State *L) {
  return run(L, zl_optimizer_zero_grad);
}

static int64_t index_argument(lua_State *L) {
  return zl_bounded_argument(L, 2, 1, zl_optimizer_count(self_of(L)), "optimizer", "the index") - 1;
}

static int moment_argument(lua_State *L) {
  const int moments = zl_optimizer_moments(self_of(L));
  return (int)zl_bounded_argument(L, 3, 1, moments, "optimizer", "the moment") - 1;
}

// steps(index, new count or nil) returns the count.
static int steps(lua_State *L) {
  zl_enter(L);
  int64_t *count = zl_optimizer_steps(self_of(L), index_argument(L));
  if (!lua_isnoneornil(L, 3))
    *count = zl_bounded_argument(L, 3, 0, ZL_MAX_SIZE, "optimizer", "the steps");
  lua_pushnumber(L, (double)*count);
  return 1;
}

// moment(index, moment, slab) returns this rank's piece.
static int moment(lua_State *L) {
  zl_enter(L);
  const int64_t index = index_argument(L);
  const int which = moment_argument(L);
  const int64_t slab = zl_bounded_argument(L, 4, 1, ZL_MAX_SIZE, "optimizer", "the slab") - 1;
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  return zl_return_tensor(L, &scope, result,
                          zl_optimizer_moment(&scope, self_of(L), index, which, slab));
}

// restore(index, moment, meta tensor)
static int restore(lua_State *L) {
  zl_enter(L);
  const int64_t index = index_argument(L);
  const int which = moment_argument(L);
  zl_tensor *values = zl_tensor_argument(L, 4, "optimizer", "the values");
  zl_scope scope = zl_begin(L);
  zl_optimizer_restore(&scope, self_of(L), index, which, values);
  zl_finish(L, &scope);
  return 0;
}

static int loss_scale(lua_State *L) {
  const zl_runtime *runtime = zl_look(L)->runtime;
  lua_pushnumber(L, runtime->loss_scale);
  lua_pushnumber(L, (double)runtime->clean_steps);
  return 2;
}

static int set_loss_scale(lua_State *L) {
  zl_runtime *runtime = zl_enter(L)->runtime;
  const double scale = zl_number_argument(L, 1, "the loss scale", "its value");
  runtime->clean_steps = zl_bounded_argument(L, 2, 0, ZL_MAX_SIZE, "the loss scale", "its age");
  runtime->loss_scale = scale;
  return 0;
}

void zl_open_optimizer(lua_State *L) {
  zl_add_type(L, &optimizer_type,
              (luaL_Reg[]){{"add", add},
                           {"measure", measure},
                           {"update", update},
                           {"finish", finish},
                           {"zero_grad", zero_grad},
                           {"steps", steps},
                           {"moment", moment},
                           {"restore", restore},
                           {0}});
  zl_add_functions(L, (luaL_Reg[]){{"stepper", new_optimizer},
                                   {"loss_scale", loss_scale},
                                   {"set_loss_scale", set_loss_scale},
                                   {0}});
}
