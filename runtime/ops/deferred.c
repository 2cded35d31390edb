#include "ops/deferred.h"

#include "ops/ops.h"
#include "tensor/initializer.h"

enum { PIECE_ELEMENTS = 1 << 19 }; // fixes the order of the mean's sum

typedef struct resized {
  zl_initializer initializer;
  zl_tensor *old;
  zl_dtype rounding;
  zl_tensor *mean; // found when first needed, so only by the ranks that have new rows
} resized;

static zl_tensor *mean_row(zl_scope *scope, zl_tensor *matrix) {
  const int64_t rows = matrix->shape.size[0];
  const int64_t width = matrix->shape.size[1];
  const int64_t most = zl_max(1, PIECE_ELEMENTS / width);
  zl_tensor *total = zl_filled(scope, ZL_FLOAT32, ZL_SHAPE(1, 1, width), 0);
  const int64_t mark = zl_scope_mark(scope);
  for (int64_t row = 0; row < rows && zl_ok(scope); row += most) {
    zl_tensor *piece = zl_empty(scope, ZL_FLOAT32, ZL_SHAPE(1, zl_min(most, rows - row), width));
    zl_tensor *sum = zl_empty_like(scope, total);
    zl_storage_export(scope, matrix, row * width, zl_as_vector(scope, piece));
    ZL_RUN(scope, ZL_KERNEL_SUM, NULL, sum, piece);
    zl_store(scope, total, sum, true);
    zl_scope_unwind(scope, mark, NULL);
  }
  return zl_binary(scope, ZL_KERNEL_DIV, zl_as_vector(scope, total),
                   zl_number(scope, (double)rows));
}

static void fill_resized(const zl_initializer *initializer, zl_scope *scope, zl_tensor *vector,
                         int64_t first) {
  if (!zl_ok(scope)) return;
  resized *self = (resized *)initializer;
  const int64_t width = self->old->shape.size[1];
  const int64_t count = zl_tensor_count(vector);
  const int64_t kept = zl_max(0, zl_min(count, zl_tensor_count(self->old) - first));
  if (kept > 0) zl_storage_export(scope, self->old, first, zl_slice(scope, vector, 0, 0, kept));
  if (kept < count && !self->mean) {
    zl_tensor *mean = zl_as(scope, mean_row(scope, self->old), self->rounding);
    if (zl_ok(scope)) self->mean = zl_tensor_retain(mean);
  }
  const int64_t mark = zl_scope_mark(scope);
  for (int64_t next = kept; next < count && zl_ok(scope);) {
    const int64_t column = (first + next) % width;
    const int64_t run = zl_min(width - column, count - next);
    const zl_shape shape = ZL_SHAPE(run == width ? (count - next) / width : 1, run);
    zl_tensor *target = zl_slice(scope, vector, 0, next, zl_shape_count(&shape));
    zl_store(scope, zl_view_as(scope, target, shape),
             zl_broadcast(scope, zl_slice(scope, self->mean, 0, column, run), shape), false);
    zl_scope_unwind(scope, mark, NULL);
    next += zl_shape_count(&shape);
  }
}

static void destroy_resized(zl_initializer *initializer) {
  resized *self = (resized *)initializer;
  zl_tensor_release(self->old);
  zl_tensor_release(self->mean);
  free(self);
}

zl_tensor *zl_resized(zl_scope *scope, zl_tensor *matrix, int64_t rows, zl_dtype rounding) {
  const zl_shape shape = ZL_SHAPE(rows, matrix->shape.size[1]);
  zl_tensor *old = zl_duplicate(scope, matrix);
  resized *self = zl_ok(scope) ? zl_scope_allocate(scope, 1, sizeof *self) : NULL;
  if (!self) return NULL;
  *self =
      (resized){.initializer = {.references = 1, .fill = fill_resized, .destroy = destroy_resized},
                .old = zl_tensor_retain(old),
                .rounding = rounding};
  if (zl_tensor_is_meta(old))
    return zl_meta_derive(scope, old, old->dtype, shape, &self->initializer);
  return zl_meta_create(scope, old->dtype, shape, &self->initializer);
}

typedef struct part {
  zl_initializer initializer;
  zl_tensor *matrix;
  zl_range rows;
  int64_t column, step;
} part;

static void fill_part(const zl_initializer *initializer, zl_scope *scope, zl_tensor *vector,
                      int64_t first) {
  if (!zl_ok(scope)) return;
  const part *self = (const part *)initializer;
  const int64_t count = self->rows.count * (self->matrix->shape.size[1] / self->step);
  const int64_t mark = zl_scope_mark(scope);
  zl_materialize(scope, self->matrix);
  zl_tensor *rows = zl_slice(scope, self->matrix, 0, self->rows.first, self->rows.count);
  zl_tensor *own =
      zl_slice(scope, zl_view_as(scope, rows, ZL_SHAPE(count, self->step)), 1, self->column, 1);
  zl_store(scope, zl_view_as(scope, vector, ZL_SHAPE(zl_tensor_count(vector), 1)),
           zl_slice(scope, own, 0, first, zl_tensor_count(vector)), false);
  zl_scope_unwind(scope, mark, NULL);
}

static void destroy_part(zl_initializer *initializer) {
  zl_tensor_release(((part *)initializer)->matrix);
  free(initializer);
}

zl_tensor *zl_part_of(zl_scope *scope, zl_tensor *matrix, zl_range rows, int64_t column,
                      int64_t step) {
  part *self = zl_scope_allocate(scope, 1, sizeof *self);
  if (!self) return NULL;
  *self = (part){.initializer = {.references = 1, .fill = fill_part, .destroy = destroy_part},
                 .matrix = zl_tensor_retain(matrix),
                 .rows = rows,
                 .column = column,
                 .step = step};
  return zl_meta_create(scope, matrix->dtype, ZL_SHAPE(rows.count, matrix->shape.size[1] / step),
                        &self->initializer);
}
