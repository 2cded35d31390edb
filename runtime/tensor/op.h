// An op's one declaration, and the dispatcher that runs every op from it.
#pragma once

#include <stddef.h>

#include "tensor/gradient.h"
#include "tensor/launch.h"

// An op's arguments other than tensors. Dims and positions count from 0, or if negative from the
// end; the shape rule resolves them.
typedef struct zl_attributes {
  zl_shape list; // a shape, or some dims
  int64_t dim, other_dim, start, length, step, ignore, window;
  double value, end, increment, eps, scale, softcap, dropout;
  bool keepdim, causal, largest, nan_first, approximate;
  zl_dtype dtype; // ZL_DTYPE_COUNT if the user gave none
  zl_draw draw;
  // For an op on one tile of a dim, such as some heads or part of a vocabulary: the dim's whole
  // size, which is otherwise 0, where the tile starts, and how the tiles' partial results merge.
  int64_t whole_size, tile_start;
  zl_tensor *(*merge)(zl_scope *scope, const struct zl_attributes *attributes, zl_tensor *partial,
                      zl_tensor *labels);
  zl_spec spec;
} zl_attributes;

typedef enum zl_argument_type {
  ZL_ARG_TENSOR,
  ZL_ARG_OPERAND,   // a tensor or a number
  ZL_ARG_TENSORS,   // a list
  ZL_ARG_POSITION,  // a dim or an index, which Lua counts from 1
  ZL_ARG_POSITIONS, // one, or a list
  ZL_ARG_SHAPE,     // several integers, or a list
  ZL_ARG_INTEGER,
  ZL_ARG_NUMBER,
  ZL_ARG_BOOLEAN,
  ZL_ARG_APPROXIMATION, // "none" or "tanh", as a boolean
  ZL_ARG_DTYPE,
} zl_argument_type;

typedef enum zl_argument_use {
  ZL_REQUIRED,
  ZL_OPTIONAL, // by position, or by name in the options table
  ZL_NAMED,    // only in the options table, which comes last
} zl_argument_use;

typedef struct zl_argument {
  const char *name;
  zl_argument_type type;
  zl_argument_use use;
  size_t field; // where in zl_attributes it goes, unless it is a tensor
  double fallback;
} zl_argument;

#define ZL_FIELD(name) offsetof(zl_attributes, name)
#define ZL_TENSOR(label) \
  { .name = (label), .type = ZL_ARG_TENSOR }
#define ZL_INPUT ZL_TENSOR("input")
#define ZL_DIM \
  { "dim", ZL_ARG_POSITION, ZL_REQUIRED, ZL_FIELD(dim), 0 }

// What an op does with a tensor that is cut over ranks. dist/rules.c has a rule for each.
typedef enum zl_tiling {
  ZL_TILES_REFUSED,
  ZL_TILES_POINTWISE,
  ZL_TILES_ALIKE, // pointwise, without broadcasting
  ZL_TILES_DROPOUT,
  ZL_TILES_COPY,
  ZL_TILES_REORDER,
  ZL_TILES_RESHAPE,
  ZL_TILES_NARROW,
  ZL_TILES_SELECT,
  ZL_TILES_ROWS, // it works along the last dim, with whole parameters
  ZL_TILES_ROPE,
  ZL_TILES_ATTENTION,
  ZL_TILES_LINEAR,
  ZL_TILES_ADAPTED,
  ZL_TILES_EMBEDDING,
  ZL_TILES_HEAD,
  ZL_TILING_COUNT,
} zl_tiling;

typedef struct zl_op zl_op;

typedef struct zl_call {
  const zl_op *op;
  zl_attributes attributes;
  zl_tensor *const *inputs; // an optional one may be NULL; backward has only what was saved
  int input_count;
  zl_shape shape; // the result's
  zl_dtype dtype;
  zl_node *node; // NULL unless the call is recorded
} zl_call;

enum { ZL_MAX_ARGUMENTS = 10 }; // with the empty one that ends them

struct zl_op {
  const char *name;
  zl_argument arguments[ZL_MAX_ARGUMENTS];
  // Checks the inputs and sets the result's shape and dtype, which start as the first input's.
  void (*rule)(zl_scope *scope, zl_call *call);
  // Launches the kernels, saves what backward needs, and returns a new tensor or view.
  zl_tensor *(*forward)(zl_scope *scope, const zl_call *call);
  // NULL if the op has no gradient. Other ops may be used: nothing is recorded.
  void (*backward)(zl_scope *scope, const zl_call *call, zl_tensor *gradient);
  zl_kernel kernel; // for ops that share their functions
  bool takes_meta;
  zl_tiling tiles;
};

// Checks, runs and records an op. `attributes` may be NULL.
zl_tensor *zl_apply(zl_scope *scope, const zl_op *op, const zl_attributes *attributes,
                    zl_tensor *const *inputs, int count);

// Likewise, but takes each tile as a whole tensor. It is for the rules of ops on tiles.
zl_tensor *zl_apply_locally(zl_scope *scope, const zl_op *op, const zl_attributes *attributes,
                            zl_tensor *const *inputs, int count);

#define ZL_APPLY(scope, op, attributes, ...)                    \
  zl_apply(scope, op, attributes, (zl_tensor *[]){__VA_ARGS__}, \
           sizeof((zl_tensor *[]){__VA_ARGS__}) / sizeof(zl_tensor *))

// An empty tensor as the rule described it.
static inline zl_tensor *zl_result(zl_scope *scope, const zl_call *call) {
  return zl_empty(scope, call->dtype, call->shape);
}
