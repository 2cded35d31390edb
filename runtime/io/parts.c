#include "io/parts.h"

#include <string.h>

#include "io/stored.h"
#include "tensor/initializer.h"

// An open file outlives its checkpoint's removal, but a process may have only about a thousand.
enum { PARTS_KEPT_OPEN = 64 };

typedef struct part {
  char *path;
  zl_watched_file watched; // if it is kept open
  int64_t stripe, offset;  // the last that was looked for, and where its piece is
} part;

struct zl_parts {
  int64_t references;
  zl_stripe *stripes;
  int64_t count;
  int ranks;
  part items[];
};

typedef struct part_reader {
  zl_initializer initializer;
  zl_parts *parts;
  zl_range stripes;
} part_reader;

static bool is_sound(const zl_stripe *stripe, int ranks) {
  const zl_ranks keepers = stripe->keepers;
  return keepers.first + (int64_t)keepers.stride * (keepers.size - 1) < ranks &&
         keepers.size % stripe->replicas == 0 &&
         zl_divide_up(stripe->offset + stripe->elements.count, stripe->share) <= keepers.size;
}

static zl_watched_file open_part(zl_scope *scope, const char *path) {
  zl_file *file = NULL;
  if (!zl_ok(scope) || !zl_check(scope, zl_file_open(path, &file))) return (zl_watched_file){0};
  const zl_watched_file watched = zl_watch_file(scope, file);
  zl_file_release(file);
  return watched;
}

zl_parts *zl_parts_open(zl_scope *scope, const char *const *paths, int ranks,
                        const zl_stripe *stripes, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    if (!is_sound(&stripes[i], ranks))
      zl_check(scope, zl_fail(ZL_IO, "the layout beside %s is not sound", paths[0]));
  }
  zl_parts *parts = zl_scope_allocate(scope, 1, sizeof *parts + ranks * sizeof(part));
  if (!parts) return NULL;
  *parts = (zl_parts){1, zl_scope_allocate(scope, count + 1, sizeof *stripes), count, ranks};
  if (parts->stripes) memcpy(parts->stripes, stripes, count * sizeof *stripes);
  for (int rank = 0; rank < ranks && zl_ok(scope); rank++) {
    parts->items[rank].path = zl_copy_string(paths[rank]);
    if (!parts->items[rank].path) zl_check(scope, ZL_NO_MEMORY);
    if (rank < PARTS_KEPT_OPEN) parts->items[rank].watched = open_part(scope, paths[rank]);
  }
  if (zl_ok(scope)) return parts;
  zl_parts_release(parts);
  return NULL;
}

void zl_parts_release(zl_parts *parts) {
  if (--parts->references > 0) return;
  for (int rank = 0; rank < parts->ranks; rank++) {
    zl_file_release(parts->items[rank].watched.file);
    free(parts->items[rank].path);
  }
  free(parts->stripes);
  free(parts);
}

// Counted from the stripe's first element.
static zl_range piece_of(const zl_stripe *stripe, int rank) {
  const zl_ranks keepers = stripe->keepers;
  const int keeper = (rank - keepers.first) / keepers.stride;
  if (keeper < 0 || keeper >= keepers.size || zl_rank_in_job(keepers, keeper) != rank)
    return (zl_range){0};
  const int64_t share = zl_share_of_rank(keeper, keepers.size, stripe->replicas);
  if (share >= zl_divide_up(stripe->offset + stripe->elements.count, stripe->share))
    return (zl_range){0};
  return zl_range_within((zl_range){0, stripe->elements.count},
                         (zl_range){share * stripe->share - stripe->offset, stripe->share});
}

static int keeper_of(const zl_stripe *stripe, int64_t element) {
  const int share = (int)((stripe->offset + element) / stripe->share);
  const int size = stripe->keepers.size;
  return zl_rank_in_job(stripe->keepers, zl_share_of_rank(share, size, size / stripe->replicas));
}

static int64_t piece_bytes(const zl_stripe *stripe, int rank) {
  return piece_of(stripe, rank).count * zl_dtype_size(stripe->dtype);
}

// Tensors are mostly read in the order of the file, so this seldom has far to go.
static int64_t find_piece(zl_parts *parts, int rank, int64_t stripe) {
  part *own = &parts->items[rank];
  while (own->stripe < stripe && own->offset < ZL_MAX_SIZE)
    own->offset += piece_bytes(&parts->stripes[own->stripe++], rank);
  while (own->stripe > stripe) own->offset -= piece_bytes(&parts->stripes[--own->stripe], rank);
  return own->offset;
}

// Reads from the piece that has the stripe's `element`, as far as both go. Returns how much.
static int64_t read_piece(zl_scope *scope, zl_parts *parts, int64_t index, int64_t element,
                          zl_tensor *vector) {
  const zl_stripe *stripe = &parts->stripes[index];
  const int rank = keeper_of(stripe, element);
  const zl_range piece = piece_of(stripe, rank);
  const int64_t count = zl_min(zl_tensor_count(vector), piece.first + piece.count - element);
  const part *own = &parts->items[rank];
  const zl_watched_file watched = own->watched.file ? own->watched : open_part(scope, own->path);
  const zl_stored stored = {watched.file, find_piece(parts, rank, index), stripe->dtype,
                            ZL_SHAPE(piece.count), false};
  zl_stored_read(scope, &stored, zl_slice(scope, vector, 0, 0, count), element - piece.first);
  zl_require_unchanged(scope, &watched);
  if (!own->watched.file) zl_file_release(watched.file);
  return count;
}

static void fill(const zl_initializer *initializer, zl_scope *scope, zl_tensor *vector,
                 int64_t first) {
  if (!zl_ok(scope)) return;
  const part_reader *self = (const part_reader *)initializer;
  const int64_t end = first + zl_tensor_count(vector);
  const int64_t mark = zl_scope_mark(scope);
  int64_t index = self->stripes.first;
  for (int64_t next = first; next < end && zl_ok(scope);) {
    const zl_range has = self->parts->stripes[index].elements;
    if (next >= has.first + has.count) {
      index++;
      continue;
    }
    zl_tensor *rest = zl_slice(scope, vector, 0, next - first, end - next);
    if (rest) next += read_piece(scope, self->parts, index, next - has.first, rest);
    zl_scope_unwind(scope, mark, NULL);
  }
}

static void destroy(zl_initializer *initializer) {
  zl_parts_release(((part_reader *)initializer)->parts);
  free(initializer);
}

zl_tensor *zl_parts_load(zl_scope *scope, zl_parts *parts, zl_range stripes, zl_dtype dtype,
                         zl_shape shape) {
  int64_t covered = 0;
  for (int64_t i = stripes.first; i < zl_min(stripes.first + stripes.count, parts->count); i++) {
    const zl_range has = parts->stripes[i].elements;
    if (has.first > covered) break;
    covered = zl_max(covered, has.first + has.count);
  }
  if (zl_check(scope, zl_shape_check(&shape)) && covered < zl_shape_count(&shape))
    zl_check(scope, zl_fail(ZL_IO, "the layout beside %s has a gap", parts->items[0].path));
  part_reader *self = zl_scope_allocate(scope, 1, sizeof *self);
  if (!self) return NULL;
  *self = (part_reader){{.references = 1, .fill = fill, .destroy = destroy}, parts, stripes};
  parts->references++;
  return zl_meta_create(scope, dtype, shape, &self->initializer);
}
