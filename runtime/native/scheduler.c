// A scheduler written in Lua. It deals in chunk ids, so it does not keep its group alive.
#include "native/scheduler.h"

#include <math.h>

#include "native/native.h"

enum { ADD = 1, REMOVE, VICTIM, PREFETCH, NEXT_USE };
static const char *const function_names[] = {
    [ADD] = "add", [REMOVE] = "remove", [VICTIM] = "victim", [PREFETCH] = "prefetch"};

typedef struct lua_scheduler {
  zl_scheduler scheduler;
  zl_binding *binding;
  int functions;    // in the registry: a list in the order above
  zl_trace **trace; // next_use's upvalue, set only while victim runs
} lua_scheduler;

typedef struct question {
  const lua_scheduler *scheduler;
  int function;
  int64_t *ids;
  int count;
} question;

static int next_use(lua_State *L) {
  zl_trace *trace = *(zl_trace **)lua_touserdata(L, lua_upvalueindex(1));
  if (!trace) zl_error(L, "next_use can only be called while a victim is being chosen");
  const int64_t distance =
      zl_trace_distance(trace, zl_integer_argument(L, 1, "next_use", "the chunk id"));
  lua_pushnumber(L, distance == ZL_NEVER ? INFINITY : (double)distance);
  return 1;
}

static void read_chunks(lua_State *L, question *asked) {
  if (!lua_istable(L, -1) && !lua_isnil(L, -1))
    zl_type_error(L, -1, "prefetch", "the result", "a list of chunk ids");
  asked->count = lua_isnil(L, -1) ? 0 : (int)zl_min((int64_t)lua_objlen(L, -1), ZL_LOOKAHEAD);
  for (int i = 0; i < asked->count; i++) {
    lua_rawgeti(L, -1, i + 1);
    asked->ids[i] = zl_integer_argument(L, -1, "prefetch", "each chunk id");
    lua_pop(L, 1);
  }
}

static int put_question(lua_State *L) {
  question *asked = lua_touserdata(L, 1);
  lua_rawgeti(L, LUA_REGISTRYINDEX, asked->scheduler->functions);
  lua_rawgeti(L, 2, asked->function);
  if (asked->function == VICTIM) {
    lua_rawgeti(L, 2, NEXT_USE);
  } else if (asked->function == PREFETCH) {
    lua_createtable(L, asked->count, 0);
    for (int i = 0; i < asked->count; i++) {
      lua_pushnumber(L, (double)asked->ids[i]);
      lua_rawseti(L, -2, i + 1);
    }
  } else {
    lua_pushnumber(L, (double)*asked->ids);
  }
  lua_call(L, 1, 1);
  if (asked->function == VICTIM && !lua_isnil(L, -1))
    *asked->ids = zl_bounded_argument(L, -1, 1, ZL_MAX_SIZE, "victim", "the chunk id");
  if (asked->function == PREFETCH) read_chunks(L, asked);
  return 0;
}

static zl_status ask(question *asked) {
  const zl_status status =
      zl_ask_advisor(asked->scheduler->binding, "scheduler", put_question, asked);
  return status == ZL_OK ? ZL_OK
                         : zl_fail(ZL_INVALID, "the scheduler's %s failed: %s",
                                   function_names[asked->function], zl_message());
}

static zl_status notify(zl_scheduler *scheduler, int64_t id, bool releasable) {
  return ask(&(question){(lua_scheduler *)scheduler, releasable ? ADD : REMOVE, &id, 1});
}

static zl_status victim(zl_scheduler *scheduler, zl_trace *trace, int64_t *id) {
  const lua_scheduler *self = (lua_scheduler *)scheduler;
  *self->trace = trace;
  const zl_status status = ask(&(question){self, VICTIM, id, 1});
  *self->trace = NULL;
  return status;
}

static zl_status prefetch(zl_scheduler *scheduler, int64_t *ids, int *count) {
  question asked = {(lua_scheduler *)scheduler, PREFETCH, ids, *count};
  const zl_status status = ask(&asked);
  *count = asked.count;
  return status;
}

static void release(zl_scheduler *scheduler) {
  const lua_scheduler *self = (lua_scheduler *)scheduler;
  luaL_unref(self->binding->L, LUA_REGISTRYINDEX, self->functions);
  free(scheduler);
}

zl_scheduler *zl_new_scheduler(lua_State *L, int index) {
  zl_binding *binding = zl_look(L);
  if (!lua_istable(L, index))
    zl_type_error(L, index, "z.chunk.Fetcher", "the scheduler",
                  "a table of add, remove, victim and prefetch");
  lua_createtable(L, NEXT_USE, 0);
  for (int function = ADD; function <= PREFETCH; function++) {
    lua_getfield(L, index, function_names[function]);
    zl_function_argument(L, -1, "the scheduler", function_names[function]);
    lua_rawseti(L, -2, function);
  }
  zl_trace **trace = lua_newuserdata(L, sizeof(zl_trace *));
  *trace = NULL;
  lua_pushcclosure(L, next_use, 1);
  lua_rawseti(L, -2, NEXT_USE);
  int functions = 0;
  lua_scheduler *self = zl_anchor(L, sizeof *self, &functions);
  *self = (lua_scheduler){{notify, victim, prefetch, release}, binding, functions, trace};
  return &self->scheduler;
}
