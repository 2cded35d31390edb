// A parameter's values from Lua: where and in what precision they are kept, and restoring them.
#include "dist/parameter.h"

#include "chunk/group.h"
#include "chunk/master.h"
#include "native/native.h"
#include "ops/deferred.h"
#include "ops/ops.h"
#include "tensor/encoded.h"
#include "tensor/initializer.h"

static int is_sharded(lua_State *L) {
  lua_pushboolean(L, zl_tensor_argument(L, 1, "is_sharded", "the tensor")->storage->source != NULL);
  return 1;
}

// The parameter of halves that it is, or that it is an alias of.
static zl_parameter *whole_parameter(const zl_tensor *tensor) {
  return zl_tensor_is_whole_halves(tensor) ? (zl_parameter *)tensor->storage->source : NULL;
}

// The parameter's values in full precision.
static int master(lua_State *L) {
  zl_enter(L);
  zl_tensor *tensor = zl_tensor_argument(L, 1, "master", "self");
  zl_parameter *parameter = whole_parameter(tensor);
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  zl_tensor *values = parameter                   ? zl_master_of(&scope, parameter)
                      : zl_tensor_is_meta(tensor) ? tensor
                                                  : zl_alias(&scope, tensor);
  if (values && values != tensor && zl_tensor_is_encoded(tensor)) values->dtype = ZL_FLOAT32;
  if (parameter) values = zl_view_as(&scope, values, tensor->shape);
  if (values != tensor && zl_tensor_is_tiled(tensor))
    values = zl_whole_of(&scope, values, &tensor->spec);
  return zl_return_tensor(L, &scope, result, values);
}

static int has_master(lua_State *L) {
  const zl_tensor *tensor = zl_tensor_argument(L, 1, "has_master", "the tensor");
  lua_pushboolean(L, whole_parameter(tensor) && !zl_tensor_is_tiled(tensor));
  return 1;
}

// keep_narrow(parameter, half), for one that is about to be placed.
static int keep_narrow(lua_State *L) {
  zl_enter(L);
  const zl_tensor *tensor = zl_tensor_argument(L, 1, "z.shard", "the parameter");
  const zl_dtype dtype = zl_dtype_argument(L, 2, "z.shard");
  if (tensor->dtype != ZL_FLOAT32 || !zl_dtype_is_half(dtype) || tensor->storage->source ||
      zl_tensor_is_encoded(tensor))
    zl_error(L, "z.shard: only a float32 parameter outside any chunk can be kept as halves");
  tensor->storage->narrowed = true;
  tensor->storage->narrow_dtype = dtype;
  return 0;
}

// quantize(parameter, "nf4" or "int8"), for a whole matrix that is in no chunk.
static int quantize(lua_State *L) {
  zl_enter(L);
  zl_tensor *tensor = zl_tensor_argument(L, 1, "z.quantize", "the parameter");
  const zl_dtype encoding =
      ZL_NF4 + luaL_checkoption(L, 2, NULL, (const char *[]){"nf4", "int8", NULL});
  if (tensor->role != ZL_PARAMETER || tensor->shape.rank != 2 || zl_tensor_count(tensor) == 0 ||
      !zl_dtype_is_floating(tensor->dtype) || tensor->storage->source ||
      tensor->storage->narrowed || zl_tensor_is_tiled(tensor) || tensor->grad)
    zl_error(L, "z.quantize: %s is not a whole matrix of floats with no gradient",
             zl_tensor_label(tensor).chars);
  zl_scope scope = zl_begin(L);
  zl_parameter_encode(&scope, tensor, zl_quantized(&scope, tensor, encoding));
  zl_finish(L, &scope);
  return 0;
}

static int encoding_name(lua_State *L) {
  const zl_tensor *tensor = zl_tensor_argument(L, 1, "encoding", "the tensor");
  lua_pushstring(L, zl_tensor_is_encoded(tensor) ? zl_dtype_name(tensor->storage->dtype) : NULL);
  return 1;
}

// The words of an encoded tensor that is in no chunk, which may be written.
static int words(lua_State *L) {
  zl_enter(L);
  const zl_tensor *tensor = zl_tensor_argument(L, 1, "words", "the tensor");
  if (!zl_tensor_is_encoded(tensor) || tensor->storage->source) return 0;
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  return zl_return_tensor(L, &scope, result, zl_words_of(&scope, tensor));
}

// slab_length(parameter, slab), in its chunk's elements.
static int slab_length(lua_State *L) {
  const zl_tensor *tensor = zl_tensor_argument(L, 1, "slab_length", "the parameter");
  const int64_t count = zl_slabs_of(tensor->storage->runtime, &tensor->shape).count;
  lua_pushnumber(L,
                 (double)zl_slab_length(
                     tensor, zl_bounded_argument(L, 2, 1, count, "slab_length", "the slab") - 1));
  return 1;
}

// make_rows(meta matrix, first, count) returns the values that those rows would have.
static int make_rows(lua_State *L) {
  zl_enter(L);
  zl_tensor *meta = zl_tensor_argument(L, 1, "make_rows", "the tensor");
  if (meta->shape.rank != 2 || !zl_tensor_is_meta(meta) || zl_tensor_is_encoded(meta))
    zl_error(L, "make_rows: the tensor must be a meta matrix");
  const int64_t *size = meta->shape.size;
  const int64_t first = zl_bounded_argument(L, 2, 1, size[0], "make_rows", "first") - 1;
  const int64_t count = zl_bounded_argument(L, 3, 0, size[0] - first, "make_rows", "count");
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  zl_tensor *rows = zl_empty(&scope, ZL_FLOAT32, ZL_SHAPE(count, size[1]));
  zl_storage_export(&scope, meta, first * size[1], zl_as_vector(&scope, rows));
  return zl_return_tensor(L, &scope, result, rows);
}

// restore(parameter or buffer, meta tensor of its tile's shape)
static int restore(lua_State *L) {
  zl_enter(L);
  zl_tensor *tensor = zl_tensor_argument(L, 1, "restore", "the target");
  zl_tensor *values = zl_tensor_argument(L, 2, "restore", "the values");
  if (tensor->role == ZL_PLAIN || !zl_tensor_is_meta(values) ||
      !zl_shape_equal(&tensor->shape, &values->shape) ||
      ((zl_tensor_is_encoded(tensor) || zl_tensor_is_encoded(values)) &&
       tensor->storage->dtype != values->storage->dtype))
    zl_error(L, "restore: these values do not fit %s", zl_tensor_label(tensor).chars);
  zl_scope scope = zl_begin(L);
  if (zl_parameter_of(tensor)) {
    zl_parameter_restore(&scope, tensor, values);
  } else {
    zl_materialize(&scope, tensor);
    const zl_tensor *kept = zl_tensor_is_encoded(tensor) ? zl_words_of(&scope, tensor) : tensor;
    if (kept)
      zl_storage_export(&scope, values, 0, zl_storage_range(&scope, kept, 0, kept->storage->count));
    tensor->storage->version = ++scope.runtime->clock;
  }
  zl_finish(L, &scope);
  return 0;
}

// resized(matrix, rows, the dtype that new rows are rounded to)
static int resized(lua_State *L) {
  zl_enter(L);
  zl_tensor *matrix = zl_tensor_argument(L, 1, "resized", "the matrix");
  const int64_t rows = zl_bounded_argument(L, 2, 1, ZL_MAX_SIZE, "resized", "the rows");
  const zl_dtype rounding = zl_dtype_argument(L, 3, "resized");
  if (matrix->shape.rank != 2 || zl_tensor_count(matrix) == 0 || zl_tensor_is_tiled(matrix) ||
      !zl_dtype_is_floating(matrix->dtype))
    zl_error(L, "resized: %s is not a whole floating matrix", zl_tensor_label(matrix).chars);
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  return zl_return_tensor(L, &scope, result, zl_resized(&scope, matrix, rows, rounding));
}

// part_of(matrix, first row, rows, first column, step)
static int part_of(lua_State *L) {
  static const char caller[] = "part_of";
  zl_enter(L);
  zl_tensor *matrix = zl_tensor_argument(L, 1, caller, "the matrix");
  if (matrix->shape.rank != 2 || !zl_tensor_is_meta(matrix) || matrix->role != ZL_PLAIN)
    zl_error(L, "part_of: %s is not a plain meta matrix", zl_tensor_label(matrix).chars);
  const int64_t *size = matrix->shape.size;
  const int64_t first = zl_bounded_argument(L, 2, 1, size[0], caller, "the first row") - 1;
  const zl_range rows = {first, zl_bounded_argument(L, 3, 1, size[0] - first, caller, "the rows")};
  const int64_t step = zl_bounded_argument(L, 5, 1, size[1], caller, "the step");
  const int64_t column = zl_bounded_argument(L, 4, 1, step, caller, "the first column") - 1;
  if (size[1] % step != 0) zl_error(L, "part_of: the step must divide the columns");
  zl_handle *result = zl_push_handle(L, &zl_tensor_type);
  zl_scope scope = zl_begin(L);
  return zl_return_tensor(L, &scope, result, zl_part_of(&scope, matrix, rows, column, step));
}

static int is_unwritten(lua_State *L) {
  lua_pushboolean(L, zl_tensor_argument(L, 1, "is_unwritten", "the tensor")->storage->version == 0);
  return 1;
}

// chunk_ids(parameter) returns those of its first and last slab, or nothing.
static int chunk_ids(lua_State *L) {
  const zl_parameter *parameter =
      zl_parameter_of(zl_tensor_argument(L, 1, "chunk_ids", "the parameter"));
  if (!parameter || parameter->placed < parameter->slab_count) return 0;
  lua_pushnumber(L, (double)parameter->members[0].chunk->id);
  lua_pushnumber(L, (double)parameter->members[parameter->slab_count - 1].chunk->id);
  return 2;
}

void zl_open_parameter(lua_State *L) {
  zl_add_functions(L, (luaL_Reg[]){{"is_sharded", is_sharded},
                                   {"master", master},
                                   {"has_master", has_master},
                                   {"quantize", quantize},
                                   {"encoding", encoding_name},
                                   {"words", words},
                                   {"slab_length", slab_length},
                                   {"make_rows", make_rows},
                                   {"keep_narrow", keep_narrow},
                                   {"restore", restore},
                                   {"resized", resized},
                                   {"part_of", part_of},
                                   {"is_unwritten", is_unwritten},
                                   {"chunk_ids", chunk_ids},
                                   {0}});
}
