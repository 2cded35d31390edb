// What downloads need from C. Redirects, retries and the cache are in lua/zlua/io/.
#include "io/http.h"

#include "native/io.h"

enum { LONGEST_WAIT = 86400 }; // seconds

typedef struct delivery {
  zl_binding *binding;
  int function; // in the registry
  bool is_body;
  const char *bytes;
  size_t size;
} delivery;

static int call_receiver(lua_State *L) {
  const delivery *piece = lua_touserdata(L, 1);
  lua_rawgeti(L, LUA_REGISTRYINDEX, piece->function);
  lua_pushlstring(L, piece->bytes, piece->size);
  lua_pushboolean(L, piece->is_body);
  lua_call(L, 2, 0);
  return 0;
}

static zl_status receive(void *context, bool is_body, const char *bytes, size_t size) {
  delivery *piece = context;
  *piece = (delivery){piece->binding, piece->function, is_body, bytes, size};
  return zl_protect(piece->binding, call_receiver, piece);
}

// The value stays on the stack, which keeps the text alive.
static const char *text_option(lua_State *L, const char *key) {
  if (!zl_push_option(L, 2, key)) return NULL;
  return zl_string_argument(L, lua_gettop(L), "http_send", key);
}

static int http_send(lua_State *L) {
  const char *caller = "http_send";
  static const char *const keys[] = {"head", "token", "range", "ca_file", "ca_folder", "timeout"};
  zl_look(L);
  zl_http_request request = {.url = zl_string_argument(L, 1, caller, "the URL"),
                             .receive = receive};
  zl_function_argument(L, 3, caller, "the receiver");
  zl_check_options(L, 2, caller, keys, ZL_COUNT(keys));
  request.token = text_option(L, "token");
  request.range = text_option(L, "range");
  request.ca_file = text_option(L, "ca_file");
  request.ca_folder = text_option(L, "ca_folder");
  request.is_head = zl_push_option(L, 2, "head") && lua_toboolean(L, -1);
  request.timeout = zl_push_option(L, 2, "timeout")
                        ? zl_bounded_argument(L, lua_gettop(L), 1, LONGEST_WAIT, caller, "timeout")
                        : LONGEST_WAIT;
  char *redirect = lua_newuserdata(L, ZL_URL_SIZE);
  lua_pushvalue(L, 3);
  delivery piece = {.function = luaL_ref(L, LUA_REGISTRYINDEX)};
  piece.binding = zl_look(L);
  request.context = &piece;
  const zl_status status = zl_http_send(&request, redirect);
  luaL_unref(L, LUA_REGISTRYINDEX, piece.function);
  if (status != ZL_OK) {
    zl_return_failure(L, status);
    lua_pushboolean(L, status == ZL_IO);
    return 3;
  }
  lua_pushstring(L, redirect);
  return 1;
}

static int file_sha256(lua_State *L) {
  zl_look(L);
  char text[ZL_SHA256_TEXT_SIZE];
  const zl_status status = zl_path_sha256(zl_path_argument(L, 1, "file_sha256"), text);
  if (status != ZL_OK) return zl_return_failure(L, status);
  lua_pushstring(L, text);
  return 1;
}

void zl_open_http(lua_State *L) {
  zl_add_functions(L, (luaL_Reg[]){{"http_send", http_send},
                                   {"file_sha256", file_sha256},

                                   {0}});
}
