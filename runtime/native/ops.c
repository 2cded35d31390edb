// Each op's Lua function, derived from its descriptor.
#include "ops/ops.h"

#include <math.h>
#include <string.h>

#include "native/native.h"

typedef struct parsed_call {
  const zl_op *op;
  zl_attributes attributes;
  zl_tensor_list inputs;
  zl_tensor *tensors[ZL_MAX_ARGUMENTS];
  double numbers[ZL_MAX_ARGUMENTS]; // of the operands that were given as numbers
  unsigned number_mask;
  bool integer_operand, floating_operand;
} parsed_call;

static void *field_of(parsed_call *call, const zl_argument *argument) {
  return (char *)&call->attributes + argument->field;
}

static void read_operand(lua_State *L, parsed_call *call, const zl_argument *argument, int index) {
  const int input = call->inputs.count++;
  call->tensors[input] = zl_to_object(L, index, &zl_tensor_type);
  if (call->tensors[input]) {
    *(zl_dtype_is_floating(call->tensors[input]->dtype) ? &call->floating_operand
                                                        : &call->integer_operand) = true;
    return;
  }
  if (lua_type(L, index) != LUA_TNUMBER && !lua_isboolean(L, index)) {
    zl_type_error(L, index, call->op->name, argument->name, "a tensor or a number");
  }
  const double number = lua_isboolean(L, index) ? lua_toboolean(L, index) : lua_tonumber(L, index);
  call->numbers[input] = number;
  call->number_mask |= 1U << input;
  call->floating_operand |= number != floor(number) || fabs(number) > 2 * (double)ZL_MAX_SIZE;
}

// From a table at `index`, or else from the `count` values there.
static void read_list(lua_State *L, parsed_call *call, const zl_argument *argument, int index,
                      int count) {
  const char *caller = call->op->name;
  zl_shape *list = field_of(call, argument);
  const bool table = count == 1 && lua_istable(L, index);
  const size_t length = table ? lua_objlen(L, index) : (size_t)count;
  if (length > ZL_MAX_DIMS) zl_error(L, "%s: a tensor has at most %d dims", caller, ZL_MAX_DIMS);
  for (list->rank = 0; list->rank < (int)length; list->rank++) {
    if (table) {
      lua_rawgeti(L, index, list->rank + 1);
    } else {
      lua_pushvalue(L, index + list->rank);
    }
    list->size[list->rank] = argument->type == ZL_ARG_SHAPE
                                 ? zl_integer_argument(L, -1, caller, "a size")
                                 : zl_position_argument(L, -1, caller, "a dim");
    lua_pop(L, 1);
  }
}

static void read_argument(lua_State *L, parsed_call *call, const zl_argument *argument, int index,
                          int count) {
  const char *caller = call->op->name;
  void *field = field_of(call, argument);
  switch (argument->type) {
    case ZL_ARG_TENSOR:
      call->tensors[call->inputs.count++] = zl_tensor_argument(L, index, caller, argument->name);
      break;
    case ZL_ARG_OPERAND:
      read_operand(L, call, argument, index);
      break;
    case ZL_ARG_TENSORS:
      call->inputs = zl_list_argument(L, index, -1, caller, argument->name);
      if (call->inputs.count == 0) zl_error(L, "%s: the list of tensors is empty", caller);
      break;
    case ZL_ARG_POSITION:
      *(int64_t *)field = zl_position_argument(L, index, caller, argument->name);
      break;
    case ZL_ARG_POSITIONS:
    case ZL_ARG_SHAPE:
      read_list(L, call, argument, index, count);
      break;
    case ZL_ARG_INTEGER:
      *(int64_t *)field = zl_integer_argument(L, index, caller, argument->name);
      break;
    case ZL_ARG_NUMBER:
      *(double *)field = zl_number_argument(L, index, caller, argument->name);
      break;
    case ZL_ARG_BOOLEAN:
      *(bool *)field = zl_boolean_argument(L, index, caller, argument->name);
      break;
    case ZL_ARG_DTYPE:
      *(zl_dtype *)field = zl_dtype_argument(L, index, caller);
      break;
    case ZL_ARG_APPROXIMATION: {
      const char *form = lua_type(L, index) == LUA_TSTRING ? lua_tostring(L, index) : "";
      *(bool *)field = !strcmp(form, "tanh");
      if (!*(bool *)field && strcmp(form, "none") != 0)
        zl_type_error(L, index, caller, argument->name, "\"none\" or \"tanh\"");
    }
  }
}

static void use_fallback(parsed_call *call, const zl_argument *argument) {
  void *field = field_of(call, argument);
  switch (argument->type) {
    case ZL_ARG_TENSOR:
      call->inputs.count++;
      break;
    case ZL_ARG_POSITION:
    case ZL_ARG_INTEGER:
      *(int64_t *)field = (int64_t)argument->fallback;
      break;
    case ZL_ARG_NUMBER:
      *(double *)field = argument->fallback;
      break;
    case ZL_ARG_BOOLEAN:
      *(bool *)field = argument->fallback != 0;
      break;
    case ZL_ARG_DTYPE:
      *(zl_dtype *)field = (zl_dtype)argument->fallback;
      break;
    default:
      break;
  }
}

// Returns the index of the options, which are a last table with no list in it, or 0.
static int find_options(lua_State *L, const zl_op *op) {
  const int top = lua_gettop(L);
  if (top == 0 || !lua_istable(L, top) || lua_objlen(L, top) > 0) return 0;
  if (top == 1 && op->arguments[0].type == ZL_ARG_TENSORS) return 0;
  const char *keys[ZL_MAX_ARGUMENTS];
  int count = 0;
  for (const zl_argument *argument = op->arguments; argument->name; argument++) {
    if (argument->use != ZL_REQUIRED) keys[count++] = argument->name;
  }
  zl_check_options(L, top, op->name, keys, count);
  return top;
}

static void parse(lua_State *L, parsed_call *call) {
  const int options = find_options(L, call->op);
  int last = options ? options - 1 : lua_gettop(L);
  while (last > 0 && lua_isnil(L, last)) last--;
  lua_pushnil(L);
  const int missing = lua_gettop(L);
  int next = 1;
  for (const zl_argument *argument = call->op->arguments; argument->name; argument++) {
    const bool positional = argument->use != ZL_NAMED;
    const bool takes_rest =
        (argument->type == ZL_ARG_SHAPE || argument->type == ZL_ARG_POSITIONS) &&
        (!argument[1].name || argument[1].use == ZL_NAMED);
    const int count = takes_rest ? (int)zl_max(0, last - next + 1) : 1;
    const int index = positional && next <= last ? next : missing;
    if (positional) next += count;
    if (argument->use == ZL_REQUIRED || !lua_isnil(L, index)) {
      read_argument(L, call, argument, index, count);
    } else if (options && zl_push_option(L, options, argument->name)) {
      read_argument(L, call, argument, lua_gettop(L), 1);
    } else {
      use_fallback(call, argument);
    }
  }
  if (next <= last)
    zl_error(L, "%s: takes at most %d arguments and a table of options, not %d", call->op->name,
             next - 1, last);
}

static int call_op(lua_State *L) {
  zl_enter(L);
  parsed_call call = {.op = lua_touserdata(L, lua_upvalueindex(2))};
  call.inputs.items = call.tensors;
  parse(L, &call);
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  // As in PyTorch, a whole number does not turn integers into floats.
  const zl_dtype dtype = call.integer_operand && !call.floating_operand ? ZL_INT64 : ZL_FLOAT32;
  for (int i = 0; call.number_mask >> i; i++) {
    if (call.number_mask >> i & 1)
      call.tensors[i] = zl_filled(&scope, dtype, (zl_shape){0}, call.numbers[i]);
  }
  return zl_return_tensor(
      L, &scope, result,
      zl_apply(&scope, call.op, &call.attributes, call.inputs.items, call.inputs.count));
}

// `native.ops` has the functions, and `native.differentiable` says which have a backward.
void zl_open_ops(lua_State *L) {
  lua_settop(L, 2);
  lua_newtable(L);
  lua_newtable(L);
  for (const zl_op *const *const *family = zl_op_families; *family; family++) {
    for (const zl_op *const *op = *family; *op; op++) {
      lua_pushvalue(L, 1);
      lua_pushlightuserdata(L, (void *)*op);
      lua_pushcclosure(L, call_op, 2);
      lua_setfield(L, -3, (*op)->name);
      lua_pushboolean(L, (*op)->backward != NULL);
      lua_setfield(L, -2, (*op)->name);
    }
  }
  lua_setfield(L, 2, "differentiable");
  lua_setfield(L, 2, "ops");
}
