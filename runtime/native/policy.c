// A placement policy written in Lua. Each buffer keeps one candidate table, which is updated only
// when it has changed, since a victim is chosen among hundreds, hundreds of times a step.
#include "native/policy.h"

#include <math.h>
#include <string.h>

#include "native/native.h"

// SCORE is for a `victim` that z.policy.highest made.
enum { VICTIM = 1, PREFETCH, ROOM, HOME, AFTER_USE, SCORE };
static const char *const function_names[] = {
    [VICTIM] = "victim", [PREFETCH] = "prefetch",   [ROOM] = "room",
    [HOME] = "home",     [AFTER_USE] = "after_use", [SCORE] = "victim"};

typedef struct lua_policy {
  zl_policy policy;
  zl_binding *binding;
  int functions; // in the registry: a list in the order above
  char name[128];
  bool has_score;
} lua_policy;

typedef struct question {
  const lua_policy *policy;
  int function;
  zl_candidate **candidates;
  int count;
  const zl_request *request; // or NULL
  int64_t answer;
} question;

static void set_time(lua_State *L, const char *key, int64_t use) {
  lua_pushnumber(L, use == ZL_NEVER ? INFINITY : (double)use);
  lua_setfield(L, -2, key);
}

static void push_candidate(lua_State *L, zl_candidate *candidate) {
  if (!candidate->note) {
    lua_createtable(L, 0, 8);
    candidate->note = luaL_ref(L, LUA_REGISTRYINDEX);
    candidate->changed = true;
  }
  lua_rawgeti(L, LUA_REGISTRYINDEX, candidate->note);
  if (!candidate->changed) return;
  zl_set_number(L, "id", candidate->id);
  zl_set_number(L, "bytes", candidate->bytes);
  zl_set_string(L, "name", candidate->name ? candidate->name : zl_kind_names[candidate->kind]);
  zl_set_string(L, "kind", zl_kind_names[candidate->kind]);
  zl_set_string(L, "tier", zl_tier_names[candidate->tier]);
  zl_set_boolean(L, "dirty", candidate->dirty);
  set_time(L, "last_use", candidate->last_use);
  set_time(L, "next_use", candidate->next_use);
  candidate->changed = false;
}

static void push_request(lua_State *L, const zl_request *request) {
  lua_createtable(L, 0, 8);
  zl_set_string(L, "tier", zl_tier_names[request->tier]);
  zl_set_number(L, "bytes", request->bytes);
  zl_set_number(L, "free", request->free);
  zl_set_number(L, "capacity", request->capacity);
  zl_set_number(L, "other_growth", request->other_growth);
  set_time(L, "now", request->now);
  set_time(L, "iteration_end", request->iteration_end);
  zl_set_boolean(L, "warmup", request->warmup);
}

// Which of the candidates the value on top of the stack is.
static int find_candidate(lua_State *L, const question *asked, const char *what) {
  for (int i = 0; i < asked->count; i++) {
    lua_rawgeti(L, LUA_REGISTRYINDEX, asked->candidates[i]->note);
    const bool same = lua_rawequal(L, -1, -2);
    lua_pop(L, 1);
    if (same) return i;
  }
  zl_type_error(L, lua_gettop(L), function_names[asked->function], what,
                "one of the candidates that it was given");
}

// Moves the chosen ones to the front of the list, in the order given.
static void read_prefetches(lua_State *L, question *asked) {
  if (!lua_isnil(L, -1) && !lua_istable(L, -1))
    zl_type_error(L, -1, "prefetch", "the result", "a list of candidates");
  for (int i = 1; lua_istable(L, -1) && i <= (int)lua_objlen(L, -1); i++) {
    lua_rawgeti(L, -1, i);
    const int found = find_candidate(L, asked, "each item");
    lua_pop(L, 1);
    if (found < asked->answer) continue;
    zl_candidate *chosen = asked->candidates[found];
    asked->candidates[found] = asked->candidates[asked->answer];
    asked->candidates[asked->answer++] = chosen;
  }
}

// No preference is the fastest tier.
static int64_t read_tier(lua_State *L) {
  if (lua_isnil(L, -1)) return 0;
  for (zl_tier tier = 0; tier < ZL_TIER_COUNT && lua_type(L, -1) == LUA_TSTRING; tier++) {
    if (!strcmp(lua_tostring(L, -1), zl_tier_names[tier])) return tier;
  }
  zl_type_error(L, -1, "home", "the result", "\"gpu\", \"ram\" or \"disk\"");
}

static int put_question(lua_State *L) {
  question *asked = lua_touserdata(L, 1);
  lua_rawgeti(L, LUA_REGISTRYINDEX, asked->policy->functions);
  lua_rawgeti(L, 2, asked->function);
  const bool listed = asked->function == VICTIM || asked->function == PREFETCH;
  if (listed) lua_createtable(L, asked->count, 0);
  for (int i = 0; i < asked->count; i++) {
    push_candidate(L, asked->candidates[i]);
    if (listed) lua_rawseti(L, -2, i + 1);
  }
  if (asked->request) push_request(L, asked->request);
  lua_call(L, lua_gettop(L) - 3, 1);
  switch (asked->function) {
    case VICTIM:
      asked->answer = !lua_isnil(L, -1);
      if (asked->answer)
        asked->candidates[0] = asked->candidates[find_candidate(L, asked, "the result")];
      break;
    case PREFETCH:
      read_prefetches(L, asked);
      break;
    case ROOM:
      asked->answer = lua_isnil(L, -1) ? 0 : zl_size_argument(L, -1, "room", "the result");
      break;
    case HOME:
      asked->answer = read_tier(L);
      break;
    default:
      asked->answer = lua_toboolean(L, -1);
  }
  return 0;
}

// Of equal ones, the first registered.
static int highest_first(const void *a, const void *b) {
  const zl_candidate *left = *(zl_candidate *const *)a;
  const zl_candidate *right = *(zl_candidate *const *)b;
  if (left->score != right->score) return left->score > right->score ? -1 : 1;
  return left->id < right->id ? -1 : 1;
}

static int rank_candidates(lua_State *L) {
  enum { FUNCTIONS = 2, FUNCTION, REQUEST };
  question *asked = lua_touserdata(L, 1);
  lua_rawgeti(L, LUA_REGISTRYINDEX, asked->policy->functions);
  lua_rawgeti(L, FUNCTIONS, SCORE);
  push_request(L, asked->request);
  for (int i = 0; i < asked->count; i++) {
    zl_candidate *candidate = asked->candidates[i];
    lua_pushvalue(L, FUNCTION);
    push_candidate(L, candidate);
    lua_pushvalue(L, REQUEST);
    lua_call(L, 2, 1);
    candidate->score = !lua_toboolean(L, -1) ? NAN : zl_number_argument(L, -1, "victim", "a score");
    if (candidate->score > -INFINITY) asked->candidates[asked->answer++] = candidate;
    lua_pop(L, 1);
  }
  qsort(asked->candidates, asked->answer, sizeof(zl_candidate *), highest_first);
  return 0;
}

static zl_status ask(question *asked) {
  const zl_status status =
      zl_ask_advisor(asked->policy->binding, "policy",
                     asked->function == SCORE ? rank_candidates : put_question, asked);
  return status == ZL_OK
             ? ZL_OK
             : zl_fail(ZL_INVALID, "the policy '%s' failed in %s: %s", asked->policy->name,
                       function_names[asked->function], zl_message());
}

static zl_status victims(zl_policy *policy, zl_candidate **candidates, int *count,
                         const zl_request *request) {
  const lua_policy *self = (lua_policy *)policy;
  question asked = {self, self->has_score ? SCORE : VICTIM, candidates, *count, request, 0};
  ZL_TRY(ask(&asked));
  *count = (int)asked.answer;
  return ZL_OK;
}

static zl_status prefetch(zl_policy *policy, zl_candidate **upcoming, int *count,
                          const zl_request *request) {
  question asked = {(lua_policy *)policy, PREFETCH, upcoming, *count, request, 0};
  ZL_TRY(ask(&asked));
  *count = (int)asked.answer;
  return ZL_OK;
}

static zl_status room(zl_policy *policy, const zl_request *request, int64_t *bytes) {
  question asked = {(lua_policy *)policy, ROOM, NULL, 0, request, 0};
  ZL_TRY(ask(&asked));
  *bytes = asked.answer;
  return ZL_OK;
}

static zl_status home(zl_policy *policy, zl_candidate *candidate, zl_tier *tier) {
  question asked = {(lua_policy *)policy, HOME, &candidate, 1, NULL, 0};
  ZL_TRY(ask(&asked));
  *tier = (zl_tier)asked.answer;
  return ZL_OK;
}

static zl_status after_use(zl_policy *policy, zl_candidate *candidate, bool *evict) {
  question asked = {(lua_policy *)policy, AFTER_USE, &candidate, 1, NULL, 0};
  ZL_TRY(ask(&asked));
  *evict = asked.answer;
  return ZL_OK;
}

static void forget(zl_policy *policy, zl_candidate *candidate) {
  luaL_unref(((lua_policy *)policy)->binding->L, LUA_REGISTRYINDEX, candidate->note);
}

static void release(zl_policy *policy) {
  const lua_policy *self = (lua_policy *)policy;
  luaL_unref(self->binding->L, LUA_REGISTRYINDEX, self->functions);
  free(policy);
}

zl_policy *zl_new_policy(lua_State *L, int index, const char *name, int score) {
  zl_binding *binding = zl_look(L);
  luaL_checktype(L, index, LUA_TTABLE);
  bool has[AFTER_USE + 1] = {false};
  lua_createtable(L, SCORE, 0);
  for (int function = VICTIM; function <= AFTER_USE; function++) {
    lua_getfield(L, index, function_names[function]);
    has[function] = !lua_isnil(L, -1);
    if (has[function] || function == VICTIM)
      zl_function_argument(L, lua_gettop(L), name, function_names[function]);
    lua_rawseti(L, -2, function);
  }
  lua_pushvalue(L, score);
  lua_rawseti(L, -2, SCORE);
  int functions = 0;
  lua_policy *self = zl_anchor(L, sizeof *self, &functions);
  self->policy = (zl_policy){self->name,
                             victims,
                             has[PREFETCH] ? prefetch : NULL,
                             has[ROOM] ? room : NULL,
                             has[HOME] ? home : NULL,
                             has[AFTER_USE] ? after_use : NULL,
                             forget,
                             release};
  self->binding = binding;
  self->has_score = !lua_isnil(L, score);
  self->functions = functions;
  snprintf(self->name, sizeof self->name, "%s", name);
  return &self->policy;
}
