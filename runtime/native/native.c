#include "native/native.h"

#include "bind/context.h"

void zl_open_native(lua_State *L) {
  static void (*const parts[])(lua_State *) = {
      zl_open_autograd,    zl_open_checkpoint, zl_open_chunk,     zl_open_containers,
      zl_open_context,     zl_open_csv,        zl_open_dist,      zl_open_dry,
      zl_open_http,        zl_open_io,         zl_open_json,      zl_open_memory,
      zl_open_ops,         zl_open_optimizer,  zl_open_parameter, zl_open_pieces,
      zl_open_profile,     zl_open_regex,      zl_open_routing,   zl_open_runtime,
      zl_open_safetensors, zl_open_spec,       zl_open_tensor,    zl_open_tokenizer,
      zl_open_tokens,
  };
  for (int i = 0; i < ZL_COUNT(parts); i++) parts[i](L);
}
