#include "ops/rules.h"

#include <float.h>

void zl_require_dtype(zl_scope *scope, const zl_tensor *tensor, zl_dtype dtype, const char *what) {
  if (!tensor || tensor->dtype == dtype) return;
  zl_refuse(scope, "%s must be %s, not %s; convert it with :to(\"%s\")", what, zl_dtype_name(dtype),
            zl_dtype_name(tensor->dtype), zl_dtype_name(dtype));
}

void zl_require_rank(zl_scope *scope, const zl_tensor *tensor, int least, int most,
                     const char *what) {
  if (!tensor || (tensor->shape.rank >= least && tensor->shape.rank <= most)) return;
  zl_refuse(scope, "%s must have %s%d dim%s, but its shape is %s", what,
            least == most ? "" : "at least ", least, least == 1 ? "" : "s",
            zl_shape_text(&tensor->shape).chars);
}

void zl_require_shape(zl_scope *scope, const zl_tensor *tensor, zl_shape shape, const char *what) {
  if (!tensor || zl_shape_equal(&tensor->shape, &shape)) return;
  zl_refuse(scope, "%s must have shape %s, not %s", what, zl_shape_text(&shape).chars,
            zl_shape_text(&tensor->shape).chars);
}

void zl_require_probability(zl_scope *scope, double value, const char *what) {
  if (!(value >= 0 && value <= 1)) zl_refuse(scope, "%s must be from 0 to 1, not %g", what, value);
}

void zl_require_floating(zl_scope *scope, const zl_tensor *tensor, const char *what) {
  if (tensor && !zl_dtype_is_floating(tensor->dtype))
    zl_require_dtype(scope, tensor, ZL_FLOAT32, what);
}

zl_dtype zl_arithmetic_dtype(zl_dtype a, zl_dtype b) {
  if (a != b && zl_dtype_is_half(a) && zl_dtype_is_half(b)) return ZL_FLOAT32;
  return (zl_dtype)zl_max(ZL_INT64, zl_max(a, b));
}

zl_dtype zl_operands_dtype(const zl_tensor *a, const zl_tensor *b) {
  const bool floats = zl_dtype_is_floating(a->dtype) && zl_dtype_is_floating(b->dtype);
  if (floats && (a->shape.rank == 0) != (b->shape.rank == 0))
    return a->shape.rank == 0 ? b->dtype : a->dtype;
  return zl_arithmetic_dtype(a->dtype, b->dtype);
}

// As the user wrote it.
static long long from_one(int64_t position) {
  return position < 0 ? position : position + 1;
}

void zl_resolve_dim(zl_scope *scope, const zl_shape *shape, int64_t *dim) {
  if (*dim < -shape->rank || *dim >= shape->rank) {
    zl_refuse(scope, "shape %s has no dim %lld", zl_shape_text(shape).chars, from_one(*dim));
    *dim = 0;
  }
  if (*dim < 0) *dim += shape->rank;
}

void zl_resolve_position(zl_scope *scope, const zl_shape *shape, int64_t dim, int64_t last,
                         int64_t *position) {
  if (*position < -shape->size[dim] || *position > last) {
    zl_refuse(scope, "dim %lld of shape %s has no position %lld", from_one(dim),
              zl_shape_text(shape).chars, from_one(*position));
  }
  if (*position < 0) *position += shape->size[dim];
}

zl_shape zl_broadcast_shapes(zl_scope *scope, const zl_shape *a, const zl_shape *b) {
  zl_shape result = a->rank > b->rank ? *a : *b;
  const zl_shape *shorter = a->rank > b->rank ? b : a;
  for (int dim = 0; dim < shorter->rank; dim++) {
    int64_t *size = &result.size[dim + result.rank - shorter->rank];
    if (*size == 1) *size = shorter->size[dim];
    if (shorter->size[dim] != 1 && shorter->size[dim] != *size) {
      zl_refuse(scope, "shapes %s and %s do not broadcast", zl_shape_text(a).chars,
                zl_shape_text(b).chars);
    }
  }
  return result;
}

void zl_require_broadcast(zl_scope *scope, const zl_shape *from, const zl_shape *to) {
  const zl_shape both = zl_broadcast_shapes(scope, from, to);
  if (zl_shape_equal(&both, to)) return;
  zl_refuse(scope, "shape %s does not broadcast to %s", zl_shape_text(from).chars,
            zl_shape_text(to).chars);
}

zl_shape zl_shape_without(zl_shape shape, int64_t dim) {
  for (; dim + 1 < shape.rank; dim++) shape.size[dim] = shape.size[dim + 1];
  if (shape.rank > 0) shape.rank--;
  return shape;
}

zl_shape zl_shape_with(zl_scope *scope, zl_shape shape, int64_t size) {
  if (shape.rank == ZL_MAX_DIMS) {
    zl_refuse(scope, "a tensor has at most %d dims", ZL_MAX_DIMS);
  } else {
    shape.size[shape.rank++] = size;
  }
  return shape;
}

zl_shape zl_shape_around(const zl_shape *shape, int64_t dim) {
  return ZL_SHAPE(zl_shape_product(shape, 0, (int)dim), shape->size[dim],
                  zl_shape_product(shape, (int)dim + 1, shape->rank));
}

void zl_resolve_softcap(zl_scope *scope, double *softcap) {
  if (*softcap == INFINITY) {
    *softcap = 0;
  } else if (!(*softcap > 0)) {
    zl_refuse(scope, "softcap must be above 0, not %g", *softcap);
  } else if (*softcap < FLT_MIN || *softcap > FLT_MAX) {
    zl_refuse(scope, "a softcap of %g is outside the range of float32", *softcap);
  }
}
