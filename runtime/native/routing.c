// What nn.Experts needs of the runtime: sorting rows by expert, and keeping what a micro-batch
// computes apart from which experts the other ranks needed.
#include "chunk/fetcher.h"
#include "native/native.h"
#include "tensor/launch.h"
#include "tensor/random.h"

static const char caller[] = "nn.Experts";

// A plan must fit the worst that can happen: every row chooses one expert, and all are needed.
static void imagine_choices(int64_t *choices, int64_t rows, int64_t each, int64_t experts) {
  for (int64_t i = 0, next = 0; i < rows * each; i++)
    choices[i] = i % each == 0 || experts == 1 ? 0 : 1 + next++ % (experts - 1);
}

// Fills `counts`, and makes two tensors: the row of each choice in order of expert, and each
// choice's place in that order.
static void sort_choices(zl_scope *scope, zl_tensor *choices, int64_t experts, int64_t *counts,
                         zl_tensor *sorted[2]) {
  const int64_t total = zl_tensor_count(choices), each = choices->shape.size[1];
  zl_check_indices(scope, choices, experts, NULL, "nn.Experts: the choice");
  int64_t *places = zl_scope_allocate(scope, 2 * total + experts, sizeof *places);
  if (!places) return;
  int64_t *taken = places + total, *next = taken + total;
  if (scope->runtime->backend->dry) imagine_choices(places, choices->shape.size[0], each, experts);
  zl_read_integers(scope, choices, places);
  for (int64_t i = 0; i < total; i++) counts[places[i]]++;
  for (int64_t expert = 1; expert < experts; expert++)
    next[expert] = next[expert - 1] + counts[expert - 1];
  for (int64_t i = 0; i < total; i++) {
    places[i] = next[places[i]]++;
    taken[places[i]] = i / each;
  }
  sorted[0] = zl_empty(scope, ZL_INT64, ZL_SHAPE(total));
  sorted[1] = zl_empty(scope, ZL_INT64, choices->shape);
  zl_tensor_write(scope, sorted[0], taken);
  zl_tensor_write(scope, sorted[1], places);
  free(places);
}

// route(choices, experts) returns those two tensors and the counts. It waits for a device once.
static int route(lua_State *L) {
  zl_enter(L);
  zl_tensor *choices = zl_tensor_argument(L, 1, caller, "the choices");
  const int experts = (int)zl_bounded_argument(L, 2, 1, 1 << 20, caller, "the number of experts");
  if (choices->dtype != ZL_INT64 || choices->shape.rank != 2 || zl_tensor_is_tiled(choices))
    zl_error(L, "%s: the choices must be int64, and not split over ranks", caller);
  int64_t *counts = lua_newuserdata(L, experts * sizeof *counts);
  for (int i = 0; i < experts; i++) counts[i] = 0;
  zl_handle *results[] = {zl_push_handle(L, &zl_tensor_type), zl_push_handle(L, &zl_tensor_type)};
  zl_scope scope = zl_begin(L);
  zl_tensor *sorted[2] = {NULL};
  sort_choices(&scope, choices, experts, counts, sorted);
  if (zl_ok(&scope)) zl_hand_over(zl_look(L), results[0], sorted[0]);
  zl_return_tensor(L, &scope, results[1], sorted[1]);
  lua_createtable(L, experts, 0);
  for (int i = 0; i < experts; i++) {
    lua_pushnumber(L, (double)counts[i]);
    lua_rawseti(L, -2, i + 1);
  }
  return 3;
}

// The ranks that must use a parameter if this one does, or nothing if it may do so alone.
static int fellow_users(lua_State *L) {
  const zl_runtime *runtime = zl_look(L)->runtime;
  const zl_parameter *parameter = zl_parameter_of(zl_tensor_argument(L, 1, caller, "a parameter"));
  if (!parameter || (parameter->group->stage == 0 && !runtime->context->recording)) return 0;
  zl_push_handle(L, &zl_group_type)->object = parameter->group->process_group;
  return 1;
}

// withhold(parameters, withheld)
static int withhold(lua_State *L) {
  zl_enter(L);
  const bool withheld = zl_boolean_argument(L, 2, caller, "withheld");
  const zl_tensor_list list = zl_list_argument(L, 1, -1, caller, "the parameters");
  for (int i = 0; i < list.count; i++) {
    const zl_parameter *parameter = zl_parameter_of(list.items[i]);
    if (parameter) zl_fetcher_withhold(parameter, withheld);
  }
  return 0;
}

// Gives a gradient of zeros to those that train and have none. In a chunk it takes no bytes.
static int give_zero_gradients(lua_State *L) {
  zl_enter(L);
  const zl_tensor_list list = zl_list_argument(L, 1, -1, caller, "the parameters");
  zl_scope scope = zl_begin(L);
  for (int i = 0; i < list.count && zl_ok(&scope); i++) {
    zl_tensor *tensor = list.items[i];
    if (!tensor->requires_grad || tensor->grad) continue;
    if (zl_parameter_of(tensor)) {
      zl_parameter_of(tensor)->has_gradient = true;
      continue;
    }
    zl_tensor *zeros = zl_filled(&scope, ZL_FLOAT32, tensor->shape, 0);
    if (!zl_ok(&scope)) break;
    zl_buffer_set_kind(zeros->storage->buffer, ZL_KIND_GRADIENT);
    tensor->grad = zl_tensor_retain(zeros);
  }
  zl_finish(L, &scope);
  return 0;
}

// fork_draws() counts as one draw, and returns a mark. take_fork(mark, n) then starts the n-th of
// many series of draws, none of which moves another, and take_fork(mark) goes on after them.
static int fork_draws(lua_State *L) {
  lua_pushnumber(L, (double)zl_enter(L)->runtime->context->random->ordinal++);
  return 1;
}

static int take_fork(lua_State *L) {
  zl_random *random = zl_enter(L)->runtime->context->random;
  zl_random_take_fork(random, luaL_checkinteger(L, 1), luaL_optinteger(L, 2, 0));
  return 0;
}

// Whether this is a rank without a micro-batch, which repeats another's to keep in step.
static int is_stand_in(lua_State *L) {
  const zl_round round = zl_look(L)->runtime->context->micro_batch->round;
  lua_pushboolean(L, round.group && zl_group_ranks(round.group).rank >= round.contributors);
  return 1;
}

void zl_open_routing(lua_State *L) {
  zl_add_functions(L, (luaL_Reg[]){{"route", route},
                                   {"fellow_users", fellow_users},
                                   {"withhold", withhold},
                                   {"give_zero_gradients", give_zero_gradients},
                                   {"fork_draws", fork_draws},
                                   {"take_fork", take_fork},
                                   {"is_stand_in", is_stand_in},
                                   {0}});
}
