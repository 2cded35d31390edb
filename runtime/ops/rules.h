// Checks that shape rules share. Each fails the scope with what was wrong.
#pragma once

#include <math.h>

#include "tensor/op.h"

// `what` names the argument. A NULL tensor passes.
void zl_require_dtype(zl_scope *scope, const zl_tensor *tensor, zl_dtype dtype, const char *what);
void zl_require_floating(zl_scope *scope, const zl_tensor *tensor, const char *what);
void zl_require_rank(zl_scope *scope, const zl_tensor *tensor, int least, int most,
                     const char *what);
void zl_require_shape(zl_scope *scope, const zl_tensor *tensor, zl_shape shape, const char *what);
void zl_require_probability(zl_scope *scope, double value, const char *what);

// The dtype of arithmetic on the two, which is never bool.
zl_dtype zl_arithmetic_dtype(zl_dtype a, zl_dtype b);
// Likewise, but as in PyTorch a lone number does not widen a tensor of floats.
zl_dtype zl_operands_dtype(const zl_tensor *a, const zl_tensor *b);

// Turns a dim that may count from the end into one of the shape's, or into 0 if it fails.
void zl_resolve_dim(zl_scope *scope, const zl_shape *shape, int64_t *dim);
// Likewise for a position along a dim, from 0 up to `last`.
void zl_resolve_position(zl_scope *scope, const zl_shape *shape, int64_t dim, int64_t last,
                         int64_t *position);

zl_shape zl_broadcast_shapes(zl_scope *scope, const zl_shape *a, const zl_shape *b);
void zl_require_broadcast(zl_scope *scope, const zl_shape *from, const zl_shape *to);

zl_shape zl_shape_without(zl_shape shape, int64_t dim);
// Adds a last dim.
zl_shape zl_shape_with(zl_scope *scope, zl_shape shape, int64_t size);

// [before, along, after] for a dim.
zl_shape zl_shape_around(const zl_shape *shape, int64_t dim);

#define ZL_SOFTCAP \
  { "softcap", ZL_ARG_NUMBER, ZL_NAMED, ZL_FIELD(softcap), INFINITY }
// Checks that option, and makes it 0 if there is no cap, as kernels take it.
void zl_resolve_softcap(zl_scope *scope, double *softcap);
