// Contexts from Lua. Each `enter` function returns a mark for `leave`, and zlua.execution pairs
// them.
#include "bind/context.h"

#include "bind/arguments.h"
#include "tensor/backward.h"
#include "tensor/panels.h"
#include "tensor/random.h"
#include "tensor/recompute.h"

// A finalizer may still run ops after the main coroutine's has gone, as the state closes.
static void release_carrier(void *object) {
  zl_carrier *carrier = object;
  if (carrier == carrier->binding->main_carrier) carrier->binding->main_thread = NULL;
  zl_context_release(carrier->context);
  free(carrier);
}

static void release_context(void *context) {
  zl_context_release(context);
}

static const zl_type carrier_type = {"zlua.Carrier", release_carrier};
static const zl_type micro_batch_type = {"zlua.MicroBatchContext", release_context};

// Leaves the table of carriers on the stack, and the running coroutine's or nil above it.
static zl_carrier *push_carrier(lua_State *L, const zl_binding *binding) {
  lua_rawgeti(L, LUA_REGISTRYINDEX, binding->carriers);
  lua_pushthread(L);
  lua_rawget(L, -2);
  const zl_handle *handle = lua_touserdata(L, -1);
  return handle ? handle->object : NULL;
}

static bool is_active(lua_State *thread) {
  lua_Debug frame;
  return lua_status(thread) == 0 && lua_getstack(thread, 0, &frame);
}

// The coroutine that an active one is waiting for: the upvalue of coroutine.wrap's function, or
// coroutine.resume's argument. It is NULL if the host resumed that from C.
static lua_State *resumed_by(lua_State *thread) {
  lua_Debug frame;
  if (!lua_getstack(thread, 0, &frame) || !lua_checkstack(thread, 2)) return NULL;
  const int top = lua_gettop(thread);
  lua_getinfo(thread, "f", &frame);
  if (!lua_getupvalue(thread, -1, 1)) lua_getlocal(thread, &frame, 1);
  lua_State *resumed = lua_tothread(thread, -1);
  lua_settop(thread, top);
  return resumed;
}

static int resumes_between(lua_State *outer, const lua_State *inner) {
  enum { UNKNOWN = 1 << 16 };
  int count = 0;
  for (; outer && outer != inner && count < UNKNOWN; count++) outer = resumed_by(outer);
  return outer ? count : UNKNOWN;
}

// That of the nearest coroutine which has one, among those that are waiting in a resume.
static zl_context *inherited(lua_State *L, const zl_binding *binding) {
  zl_context *context = &binding->runtime->outermost;
  lua_State *nearest = NULL;
  lua_rawgeti(L, LUA_REGISTRYINDEX, binding->carriers);
  for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
    const zl_carrier *carrier = ((zl_handle *)lua_touserdata(L, -1))->object;
    lua_State *thread = lua_tothread(L, -2);
    if (!carrier || !carrier->context || !is_active(thread)) continue;
    if (nearest && resumes_between(nearest, L) <= resumes_between(thread, L)) continue;
    nearest = thread;
    context = carrier->context;
  }
  lua_pop(L, 1);
  return context;
}

zl_context *zl_context_of(lua_State *L, zl_binding *binding) {
  zl_carrier *carrier = binding->main_carrier;
  if (L != binding->main_thread) {
    carrier = push_carrier(L, binding);
    lua_pop(L, 2);
    if (!carrier || !carrier->context) return inherited(L, binding);
  }
  return carrier->context ? carrier->context : &binding->runtime->outermost;
}

static zl_carrier *push_own_carrier(lua_State *L, zl_binding *binding) {
  zl_carrier *carrier = push_carrier(L, binding);
  if (!carrier) {
    lua_pop(L, 1);
    zl_handle *handle = zl_push_handle(L, &carrier_type);
    lua_createtable(L, 0, 4); // weak, since a module may hold the coroutine that is inside it
    lua_pushliteral(L, "v");
    lua_setfield(L, -2, "__mode");
    lua_pushvalue(L, -1);
    lua_setmetatable(L, -2);
    lua_setfenv(L, -2);
    handle->object = carrier = zl_allocate(1, sizeof *carrier);
    if (carrier) carrier->binding = binding;
    zl_raise_if(L, carrier ? ZL_OK : ZL_NO_MEMORY);
    const bool is_main = lua_pushthread(L);
    lua_pushvalue(L, -2);
    lua_rawset(L, -4);
    if (is_main) binding->main_thread = L, binding->main_carrier = carrier;
  }
  lua_remove(L, -2);
  return carrier;
}

zl_carrier *zl_own_carrier(lua_State *L, zl_binding *binding) {
  if (L == binding->main_thread) return binding->main_carrier;
  zl_carrier *carrier = push_own_carrier(L, binding);
  lua_pop(L, 1);
  return carrier;
}

static int carried(lua_State *L) {
  push_own_carrier(L, zl_look(L));
  lua_getfenv(L, -1);
  return 1;
}

// With stack to spare, so that an overflow cannot come between entering and leaving.
static zl_carrier *prepare_to_enter(lua_State *L) {
  enum { SPARE_SLOTS = 100 };
  luaL_checkstack(L, SPARE_SLOTS, "too many nested calls");
  return zl_own_carrier(L, zl_enter(L));
}

// Takes over the context, unless making it failed.
static int carry(lua_State *L, zl_carrier *carrier, zl_scope *scope, zl_context *context) {
  if (!zl_ok(scope)) zl_context_release(context);
  zl_finish(L, scope);
  zl_context_release(carrier->context);
  carrier->context = context;
  lua_pushinteger(L, carrier->depth++);
  return 1;
}

static int enter_no_grad(lua_State *L) {
  zl_carrier *carrier = prepare_to_enter(L);
  zl_scope scope = zl_begin(L);
  zl_context *context = NULL;
  if (zl_check(&scope, zl_context_create(scope.runtime->context, &context)))
    context->recording = false;
  return carry(L, carrier, &scope, context);
}

static int enter_mode(lua_State *L) {
  const int64_t mode = zl_integer_argument(L, 1, "enter_mode", "the mode");
  zl_carrier *carrier = prepare_to_enter(L);
  zl_scope scope = zl_begin(L);
  zl_context *context = NULL;
  if (zl_check(&scope, zl_context_create(scope.runtime->context, &context))) context->mode = mode;
  return carry(L, carrier, &scope, context);
}

static int current_mode(lua_State *L) {
  lua_pushnumber(L, (double)zl_context_of(L, zl_look(L))->mode);
  return 1;
}

// enter_segment(the function that runs it again)
static int enter_segment(lua_State *L) {
  zl_carrier *carrier = prepare_to_enter(L);
  zl_callback *replay = zl_new_callback(L, 1);
  zl_scope scope = zl_begin(L);
  return carry(L, carrier, &scope, zl_segment_begin(&scope, replay));
}

// enter_span(the functions for when backward enters it, and leaves it)
static int enter_span(lua_State *L) {
  zl_carrier *carrier = prepare_to_enter(L);
  zl_callback *enter = zl_new_callback(L, 1);
  zl_callback *leave = zl_try_callback(L, 2);
  if (!leave) {
    zl_callback_release(enter);
    zl_raise_if(L, ZL_NO_MEMORY);
  }
  zl_scope scope = zl_begin(L);
  return carry(L, carrier, &scope, zl_span_begin(&scope, enter, leave));
}

static zl_context *micro_batch_argument(lua_State *L, int index) {
  return zl_object_argument(L, index, &micro_batch_type, "z.accumulate", "a micro-batch");
}

static int enter_micro_batch(lua_State *L) {
  zl_carrier *carrier = prepare_to_enter(L);
  zl_context *context = zl_context_retain(micro_batch_argument(L, 1));
  zl_scope scope = zl_begin(L);
  return carry(L, carrier, &scope, context);
}

// leave(mark) also leaves any context that a stack overflow kept from being left.
static int leave(lua_State *L) {
  zl_binding *binding = zl_look(L);
  zl_carrier *carrier = zl_own_carrier(L, binding);
  const lua_Integer mark = luaL_checkinteger(L, 1);
  while (carrier->context && carrier->depth > mark) {
    zl_context *left = carrier->context;
    carrier->context = --carrier->depth > 0 ? zl_context_retain(left->outer) : NULL;
    zl_segment_end(binding->runtime, left);
    zl_context_release(left);
  }
  zl_look(L);
  return 0;
}

static int is_recording(lua_State *L) {
  lua_pushboolean(L, zl_look(L)->runtime->context->recording);
  return 1;
}

// deal(count) numbers a call's micro-batches.
static int deal(lua_State *L) {
  const zl_runtime *runtime = zl_enter(L)->runtime;
  const int64_t count = zl_bounded_argument(L, 1, 0, ZL_MAX_SIZE, "deal", "count");
  if (count > 0 && (runtime->context->micro_batch->round.group || runtime->pass))
    zl_error(L, "z.accumulate cannot run inside %s", runtime->pass ? "backward" : "itself");
  lua_pushnumber(L, (double)zl_random_deal(runtime->context, count));
  return 1;
}

// micro_batch(number, group, contributors, last, in_wave, index)
static int micro_batch(lua_State *L) {
  zl_enter(L);
  const int64_t number = zl_integer_argument(L, 1, "z.accumulate", "the number");
  zl_group *group = zl_object_argument(L, 2, &zl_group_type, "z.accumulate", "group");
  const int contributors =
      (int)zl_bounded_argument(L, 3, 1, zl_group_ranks(group).size, "z.accumulate", "contributors");
  const zl_micro_batch own = {.round = {group, contributors, lua_toboolean(L, 4)},
                              .in_wave = lua_toboolean(L, 5),
                              .index = lua_tointeger(L, 6),
                              .born = ++zl_look(L)->runtime->clock};
  zl_handle *handle = zl_push_handle(L, &micro_batch_type);
  zl_context *context = NULL;
  zl_raise_if(L, zl_context_create(zl_look(L)->runtime->context, &context));
  context->own.micro_batch = own;
  context->micro_batch = &context->own.micro_batch;
  zl_random_branch(context, number);
  handle->object = context;
  return 1;
}

static int end_micro_batch(lua_State *L) {
  zl_look(L);
  zl_random_rejoin(micro_batch_argument(L, 1));
  zl_release_now(lua_touserdata(L, 1));
  return 0;
}

// Begins the micro-batch's next stretch and returns true, unless it is inside a segment.
static int next_stretch(lua_State *L) {
  const zl_context *context = zl_look(L)->runtime->context;
  context->micro_batch->stretch += !context->segment_run;
  lua_pushboolean(L, !context->segment_run);
  return 1;
}

// take_turn(is_first, is_last), of the micro-batches that run one stretch.
static int take_turn(lua_State *L) {
  zl_runtime_take_turn(zl_look(L)->runtime, lua_toboolean(L, 1), lua_toboolean(L, 2));
  return 0;
}

// backward_wave(micro-batches, their losses)
static int backward_wave(lua_State *L) {
  zl_enter(L);
  luaL_checktype(L, 1, LUA_TTABLE);
  const zl_tensor_list losses = zl_list_argument(L, 2, -1, "z.accumulate", "the losses");
  zl_root *roots = lua_newuserdata(L, losses.count * sizeof *roots);
  for (int i = 0; i < losses.count; i++) {
    lua_rawgeti(L, 1, i + 1);
    roots[i] = (zl_root){losses.items[i], NULL, micro_batch_argument(L, lua_gettop(L))};
    lua_pop(L, 1);
  }
  zl_scope scope = zl_begin(L);
  zl_backward_passes(&scope, roots, losses.count, false);
  zl_finish(L, &scope);
  return 0;
}

void zl_open_context(lua_State *L) {
  zl_add_type(L, &carrier_type, (luaL_Reg[]){{0}});
  zl_add_type(L, &micro_batch_type, (luaL_Reg[]){{"finish", end_micro_batch}, {0}});
  zl_add_functions(L, (luaL_Reg[]){{"carried", carried},
                                   {"enter_no_grad", enter_no_grad},
                                   {"enter_mode", enter_mode},
                                   {"mode", current_mode},
                                   {"enter_segment", enter_segment},
                                   {"enter_span", enter_span},
                                   {"enter_micro_batch", enter_micro_batch},
                                   {"leave", leave},
                                   {"is_recording", is_recording},
                                   {"deal", deal},
                                   {"micro_batch", micro_batch},
                                   {"next_stretch", next_stretch},
                                   {"take_turn", take_turn},
                                   {"backward_wave", backward_wave},
                                   {0}});
}
