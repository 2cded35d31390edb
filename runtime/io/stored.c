#include "io/stored.h"

#include <sys/stat.h>

#include "tensor/initializer.h"
#include "tensor/launch.h"

// A piece is held three times over: as bytes, as a tensor, and transposed.
enum { PIECE_ELEMENTS = 1 << 19 };

// Whole rows of the tensor, as the runs of bytes that they make in the file.
typedef struct piece {
  int64_t offset, runs, run_bytes, stride;
} piece;

// A tensor that is not transposed is taken as rows of one element.
static int64_t row_width(const zl_stored *stored) {
  return stored->transposed ? stored->shape.size[1] : 1;
}

static int64_t piece_rows(const zl_scope *scope, const zl_stored *stored) {
  return zl_max(1, zl_min(PIECE_ELEMENTS, zl_grain_of(scope->runtime).slab) / row_width(stored));
}

static piece piece_at(const zl_stored *stored, int64_t row, int64_t rows) {
  const int64_t size = zl_dtype_size(stored->dtype);
  const int64_t width = row_width(stored);
  const int64_t all_rows = zl_shape_count(&stored->shape) / width;
  if (rows == all_rows) return (piece){stored->offset, 1, rows * width * size, 0};
  return (piece){stored->offset + row * size, width, rows * size, all_rows * size};
}

static zl_tensor *read_rows(zl_scope *scope, const zl_stored *stored, int64_t row, int64_t rows) {
  piece at = piece_at(stored, row, rows);
  if (scope->runtime->backend->dry) at.runs = 0;
  char *bytes = zl_scope_allocate(scope, at.runs * at.run_bytes, 1);
  for (int64_t run = 0; run < at.runs && zl_ok(scope); run++) {
    zl_check(scope, zl_file_read(stored->file, at.offset + run * at.stride, at.run_bytes,
                                 bytes + run * at.run_bytes));
  }
  zl_tensor *columns = zl_empty(scope, stored->dtype, ZL_SHAPE(row_width(stored), rows));
  zl_tensor_write(scope, columns, bytes);
  free(bytes);
  return zl_packed_as(scope, zl_swap_dims(scope, columns, 0, 1),
                      ZL_SHAPE(rows * row_width(stored)));
}

typedef struct stored_initializer {
  zl_initializer initializer;
  zl_stored stored;
  zl_watched_file watched;
} stored_initializer;

static void inspect(zl_scope *scope, const zl_file *file, struct stat *about) {
  if (zl_ok(scope) && fstat(file->descriptor, about) != 0)
    zl_check(scope, zl_path_fail("read", file->path));
}

zl_watched_file zl_watch_file(zl_scope *scope, zl_file *file) {
  struct stat now = {0};
  inspect(scope, file, &now);
  zl_file_retain(file);
  return (zl_watched_file){file, now.st_size, now.st_mtim};
}

void zl_require_unchanged(zl_scope *scope, const zl_watched_file *watched) {
  struct stat now = {0};
  inspect(scope, watched->file, &now);
  const struct timespec then = watched->modified;
  if (zl_ok(scope) && (now.st_size != watched->size || now.st_mtim.tv_sec != then.tv_sec ||
                       now.st_mtim.tv_nsec != then.tv_nsec)) {
    zl_check(scope, zl_fail(ZL_IO, "cannot read %s: it has changed since it was opened",
                            watched->file->path));
  }
}

void zl_stored_read(zl_scope *scope, const zl_stored *stored, zl_tensor *vector, int64_t first) {
  if (!zl_ok(scope)) return;
  const int64_t width = row_width(stored);
  const int64_t end = first + zl_tensor_count(vector);
  const int64_t mark = zl_scope_mark(scope);
  for (int64_t next = first; next < end && zl_ok(scope);) {
    const int64_t row = next / width;
    const int64_t rows = zl_min(piece_rows(scope, stored), zl_divide_up(end, width) - row);
    const int64_t count = zl_min(end, (row + rows) * width) - next;
    zl_tensor *values =
        zl_slice(scope, read_rows(scope, stored, row, rows), 0, next % width, count);
    zl_store(scope, zl_slice(scope, vector, 0, next - first, count), values, false);
    zl_scope_unwind(scope, mark, NULL);
    next += count;
  }
}

static void fill(const zl_initializer *initializer, zl_scope *scope, zl_tensor *vector,
                 int64_t first) {
  const stored_initializer *self = (const stored_initializer *)initializer;
  zl_stored_read(scope, &self->stored, vector, first);
  zl_require_unchanged(scope, &self->watched);
}

static void destroy(zl_initializer *initializer) {
  zl_file_release(((stored_initializer *)initializer)->stored.file);
  free(initializer);
}

zl_tensor *zl_stored_load(zl_scope *scope, const zl_stored *stored, zl_dtype dtype) {
  stored_initializer *self = zl_scope_allocate(scope, 1, sizeof *self);
  if (!self) return NULL;
  *self = (stored_initializer){.initializer = {.references = 1, .fill = fill, .destroy = destroy},
                               .stored = *stored,
                               .watched = zl_watch_file(scope, stored->file)};
  return zl_initialized(scope, dtype, stored->shape, &self->initializer);
}

void zl_stored_write(zl_scope *scope, const zl_stored *stored, zl_tensor *rows, int64_t first_row) {
  if (!zl_ok(scope) || zl_tensor_count(rows) == 0) return;
  const int64_t width = row_width(stored);
  const int64_t count = zl_tensor_count(rows) / width;
  const piece at = piece_at(
      stored, first_row * zl_shape_product(&stored->shape, 1, stored->shape.rank) / width, count);
  zl_tensor *matrix = zl_packed_as(scope, rows, ZL_SHAPE(count, width));
  char *bytes = zl_scope_allocate(scope, at.runs * at.run_bytes, 1);
  zl_tensor_read(scope, zl_as(scope, zl_swap_dims(scope, matrix, 0, 1), stored->dtype), bytes);
  for (int64_t run = 0; run < at.runs && zl_ok(scope); run++) {
    zl_check(scope, zl_file_write(stored->file, at.offset + run * at.stride, at.run_bytes,
                                  bytes + run * at.run_bytes));
  }
  free(bytes);
}
