// The tape from Lua: gradients, hooks and ops with their own backward.
#include "chunk/reduce.h"
#include "dist/transform.h"
#include "native/native.h"
#include "tensor/backward.h"

static int requires_grad(lua_State *L) {
  zl_look(L);
  zl_tensor *tensor = zl_tensor_argument(L, 1, "requires_grad", "self");
  if (lua_isnone(L, 2)) {
    lua_pushboolean(L, tensor->requires_grad);
    return 1;
  }
  const bool wanted = zl_boolean_argument(L, 2, "requires_grad", "the setting");
  if (wanted && !zl_dtype_is_floating(tensor->dtype))
    zl_error(L, "requires_grad: an %s tensor has no gradient", zl_dtype_name(tensor->dtype));
  if (!wanted && tensor->node)
    zl_error(L, "requires_grad: this tensor is an op's result; use detach instead");
  if (wanted && tensor->role == ZL_PARAMETER) ZL_CHECK(L, zl_require_wide(tensor));
  tensor->requires_grad = wanted;
  lua_settop(L, 1);
  return 1;
}

static int backward(lua_State *L) {
  zl_enter(L);
  lua_settop(L, 3);
  const int options = lua_istable(L, 2) ? 2 : 3;
  zl_tensor *root = zl_tensor_argument(L, 1, "backward", "self");
  zl_tensor *gradient =
      options == 2 || lua_isnil(L, 2) ? NULL : zl_tensor_argument(L, 2, "backward", "the gradient");
  zl_check_options(L, options, "backward", (const char *[]){"retain_graph"}, 1);
  const bool retain = zl_push_option(L, options, "retain_graph") &&
                      zl_boolean_argument(L, -1, "backward", "retain_graph");
  zl_scope scope = zl_begin(L);
  if (zl_tensor_is_tiled(gradient) ||
      (gradient && zl_tensor_is_tiled(root) && zl_shape_equal(&gradient->shape, &root->spec.whole)))
    gradient = zl_redistribute(&scope, gradient, root->spec);
  if (zl_ok(&scope))
    zl_backward_passes(&scope, &(zl_root){root, gradient, scope.runtime->context}, 1, retain);
  zl_finish(L, &scope);
  return 0;
}

static int grad(lua_State *L) {
  zl_enter(L);
  zl_tensor *tensor = zl_tensor_argument(L, 1, "grad", "self");
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  zl_parameter *sharded = zl_parameter_of(tensor);
  zl_tensor *gradient = sharded        ? zl_parameter_gradient(&scope, sharded)
                        : tensor->grad ? zl_alias(&scope, tensor->grad)
                                       : NULL;
  return zl_return_tensor(L, &scope, result, zl_as_tile(&scope, gradient, &tensor->spec));
}

// The handle keeps the function, in its environment. The function must refer to the handle, which
// then lasts for as long as another user of the tensor holds the hook.
static int set_gradient_hook(lua_State *L) {
  zl_enter(L);
  lua_settop(L, 2);
  zl_tensor *tensor = zl_tensor_argument(L, 1, "hook", "self");
  if (tensor->node)
    zl_error(L,
             "hook: this tensor is an op's result, and only parameters and other leaves have "
             "gradient hooks");
  lua_createtable(L, 1, 0);
  lua_pushvalue(L, 2);
  lua_rawseti(L, -2, 1);
  zl_callback *hook = lua_isnil(L, 2) ? NULL : zl_new_weak_callback(L, 2);
  lua_setfenv(L, 1);
  if (hook) hook->hold(hook, tensor->users > 1);
  zl_callback_release(tensor->gradient_hook);
  tensor->gradient_hook = hook;
  return 0;
}

static int is_meta_mode(lua_State *L) {
  lua_pushboolean(L, zl_look(L)->runtime->meta);
  return 1;
}

// with_meta(meta, body, ...) returns what its body returns.
static int with_meta(lua_State *L) {
  zl_runtime *runtime = zl_enter(L)->runtime;
  zl_function_argument(L, 2, "z.init", "the body");
  const bool before = runtime->meta;
  runtime->meta = lua_toboolean(L, 1);
  const zl_status status = zl_call_rest(L, 2);
  runtime->meta = before;
  zl_raise_if(L, status);
  return lua_gettop(L) - 1;
}

// A list that may have gaps, with its length in `n`.
static zl_tensor_list packed_list(lua_State *L, int index, const char *name, const char *what) {
  enum { MOST_TENSORS = 1000 };
  zl_push_option(L, index, "n");
  const int count = (int)zl_bounded_argument(L, -1, 0, MOST_TENSORS, name, "the number of values");
  lua_pop(L, 1);
  return zl_list_argument(L, index, count, name, what);
}

// record_function(name, backward, inputs, saved, outputs) returns the outputs, on the tape.
static int record_function(lua_State *L) {
  zl_binding *binding = zl_enter(L);
  const char *name = zl_string_argument(L, 1, "z.Function", "name");
  const zl_tensor_list inputs = packed_list(L, 3, name, "the inputs");
  const zl_tensor_list saved = packed_list(L, 4, name, "what is saved");
  const zl_tensor_list outputs = zl_list_argument(L, 5, -1, name, "forward's results");
  luaL_checkstack(L, outputs.count + LUA_MINSTACK, "too many results");
  for (int i = 0; i < outputs.count; i++) zl_push_handle(L, &zl_tensor_type);
  zl_callback *callback = zl_new_callback(L, 2);
  zl_scope scope = zl_begin(L);
  zl_record_function(&scope, name, callback, inputs, saved, outputs);
  for (int i = 0; i < outputs.count && zl_ok(&scope); i++)
    zl_hand_over(binding, lua_touserdata(L, i - outputs.count), outputs.items[i]);
  zl_finish(L, &scope);
  return outputs.count;
}

// A hook is the function that removes it, kept in the userdata's environment.
static const zl_type hook_type = {"zlua.Hook", NULL};

static int new_hook(lua_State *L) {
  zl_function_argument(L, 1, "hook", "the remover");
  zl_handle *handle = zl_push_handle(L, &hook_type);
  handle->object = handle;
  lua_createtable(L, 1, 0);
  lua_pushvalue(L, 1);
  lua_rawseti(L, -2, 1);
  lua_setfenv(L, -2);
  return 1;
}

static int remove_hook(lua_State *L) {
  zl_object_argument(L, 1, &hook_type, "remove", "self");
  lua_getfenv(L, 1);
  lua_rawgeti(L, -1, 1);
  lua_pushnil(L);
  lua_rawseti(L, -3, 1);
  if (!lua_isnil(L, -1)) lua_call(L, 0, 0);
  return 0;
}

void zl_open_autograd(lua_State *L) {
  zl_add_type(L, &hook_type, (luaL_Reg[]){{"remove", remove_hook}, {0}});
  zl_add_functions(L, (luaL_Reg[]){{"requires_grad", requires_grad},
                                   {"backward", backward},
                                   {"grad", grad},
                                   {"set_gradient_hook", set_gradient_hook},
                                   {"is_meta_mode", is_meta_mode},
                                   {"with_meta", with_meta},
                                   {"record_function", record_function},
                                   {"hook", new_hook},
                                   {0}});
}
