#include "dist/parameter.h"

#include "dist/collectives.h"
#include "dist/transform.h"
#include "ops/ops.h"
#include "ops/rules.h"
#include "tensor/encoded.h"
#include "tensor/initializer.h"

typedef struct tile_initializer {
  zl_initializer initializer;
  zl_spec spec;
} tile_initializer;

// The row of the whole that a row of this rank's tile is, and how many more follow it in both.
static int64_t whole_row(const zl_spec *spec, int64_t row, int64_t *run) {
  const int64_t rows = zl_own_tile_shape(spec).size[0];
  *run = rows - row;
  for (int i = 0; i < spec->count; i++) {
    if (spec->dims[i] != 0) continue;
    const int64_t section = rows / spec->sections;
    *run = section - row % section;
    return row / section * (spec->whole.size[0] / spec->sections) +
           zl_tile_start(spec, i, zl_group_ranks(spec->group).rank) + row % section;
  }
  return row;
}

static int64_t rows_at_once(const zl_scope *scope, int64_t width) {
  return zl_max(1, zl_min(zl_grain_of(scope->runtime).slab, zl_cpu_grain.slab) / 4 / width);
}

// Makes a few whole rows at a time, so that a tile has the values that the whole would have had.
static void fill_tile(const zl_initializer *initializer, zl_scope *scope, zl_tensor *vector,
                      int64_t first) {
  if (!zl_ok(scope) || zl_tensor_count(vector) == 0) return;
  const zl_spec *spec = &((const tile_initializer *)initializer)->spec;
  zl_shape whole = spec->whole;
  zl_shape tile = zl_own_tile_shape(spec);
  const int64_t whole_width = zl_shape_product(&whole, 1, whole.rank);
  const int64_t width = zl_shape_product(&tile, 1, tile.rank);
  const int64_t end = first + zl_tensor_count(vector);
  const int64_t mark = zl_scope_mark(scope);
  for (int64_t next = first; next < end && zl_ok(scope);) {
    const int64_t row = next / width;
    int64_t run = 0;
    const int64_t source_row = whole_row(spec, row, &run);
    const int64_t most = rows_at_once(scope, whole_width);
    whole.size[0] = tile.size[0] = zl_min(zl_min(run, most), zl_divide_up(end, width) - row);
    zl_tensor *rows = zl_empty(scope, vector->dtype, whole);
    zl_tensor *own = zl_empty(scope, vector->dtype, tile);
    initializer->base->fill(initializer->base, scope, zl_as_vector(scope, rows),
                            source_row * whole_width);
    zl_tile_copy(scope, spec, zl_group_ranks(spec->group).rank, (zl_window){rows, source_row},
                 (zl_window){own, row}, true);
    const int64_t count = zl_min(end, (row + tile.size[0]) * width) - next;
    zl_store(scope, zl_slice(scope, vector, 0, next - first, count),
             zl_slice(scope, zl_as_vector(scope, own), 0, next % width, count), false);
    zl_scope_unwind(scope, mark, NULL);
    next += count;
  }
}

static zl_tensor *own_tile(zl_scope *scope, zl_tensor *whole, const zl_spec *spec) {
  if (!zl_ok(scope)) return NULL;
  if (!zl_tensor_is_meta(whole)) return zl_cut_tile(scope, whole, spec);
  tile_initializer *self = zl_scope_allocate(scope, 1, sizeof *self);
  if (!self) return NULL;
  *self = (tile_initializer){{.references = 1, .fill = fill_tile, .destroy = zl_initializer_free},
                             *spec};
  return zl_meta_derive(scope, whole, whole->dtype, zl_own_tile_shape(spec), &self->initializer);
}

typedef struct tile_joiner {
  zl_initializer initializer;
  zl_spec spec;
  int count;
  zl_tensor *tiles[];
} tile_joiner;

static void copy_from_tile(zl_scope *scope, const tile_joiner *self, int rank, zl_window whole) {
  const zl_spec *spec = &self->spec;
  zl_tensor *tile = self->tiles[rank];
  zl_shape shape = tile->shape;
  int cut = 0;
  while (cut < spec->count && spec->dims[cut] != 0) cut++;
  const int sections = cut < spec->count ? spec->sections : 1;
  const int64_t start = cut < spec->count ? zl_tile_start(spec, cut, rank) : 0;
  const int64_t length = shape.size[0] / sections;
  for (int section = 0; section < sections; section++) {
    const zl_range has = {section * (spec->whole.size[0] / sections) + start, length};
    const zl_range both =
        zl_range_within(has, (zl_range){whole.first_row, whole.rows->shape.size[0]});
    if (both.count == 0) continue;
    shape.size[0] = both.count;
    const zl_window own = {zl_empty(scope, tile->dtype, shape),
                           section * length + both.first - has.first};
    zl_storage_export(scope, tile, own.first_row * zl_shape_product(&shape, 1, shape.rank),
                      zl_as_vector(scope, own.rows));
    zl_tile_copy(scope, spec, rank, whole, own, false);
  }
}

static void fill_joined(const zl_initializer *initializer, zl_scope *scope, zl_tensor *vector,
                        int64_t first) {
  if (!zl_ok(scope) || zl_tensor_count(vector) == 0) return;
  const tile_joiner *self = (const tile_joiner *)initializer;
  zl_shape shape = self->spec.whole;
  const int64_t width = zl_shape_product(&shape, 1, shape.rank);
  const int64_t end = first + zl_tensor_count(vector);
  const int64_t mark = zl_scope_mark(scope);
  for (int64_t next = first; next < end && zl_ok(scope);) {
    const int64_t row = next / width;
    shape.size[0] = zl_min(rows_at_once(scope, width), zl_divide_up(end, width) - row);
    zl_tensor *rows = zl_empty(scope, vector->dtype, shape);
    for (int rank = 0; rank < self->count && zl_ok(scope); rank++)
      copy_from_tile(scope, self, rank, (zl_window){rows, row});
    const int64_t count = zl_min(end, (row + shape.size[0]) * width) - next;
    zl_store(scope, zl_slice(scope, vector, 0, next - first, count),
             zl_slice(scope, zl_as_vector(scope, rows), 0, next % width, count), false);
    zl_scope_unwind(scope, mark, NULL);
    next += count;
  }
}

static void destroy_joiner(zl_initializer *initializer) {
  tile_joiner *self = (tile_joiner *)initializer;
  for (int rank = 0; rank < self->count; rank++) zl_tensor_release(self->tiles[rank]);
  free(self);
}

static bool are_tiles(zl_tensor_list tiles, const zl_spec *spec) {
  int64_t count = 1;
  for (int i = 0; i < spec->count && count <= tiles.count; i++) count *= spec->parts[i];
  bool fit = spec->count > 0 && count == tiles.count;
  for (int rank = 0; rank < tiles.count && fit; rank++) {
    const zl_shape shape = zl_tile_shape(spec, rank);
    const zl_tensor *tile = tiles.items[rank];
    fit = tile && zl_tensor_is_meta(tile) && !zl_tensor_is_encoded(tile) &&
          tile->storage->initializer->fill != fill_joined && zl_shape_equal(&tile->shape, &shape);
  }
  return fit;
}

zl_tensor *zl_joined_tiles(zl_scope *scope, zl_tensor_list tiles, const zl_spec *spec) {
  if (!are_tiles(tiles, spec))
    zl_refuse(scope, "these are not the tiles of a tensor of %s",
              zl_shape_text(&spec->whole).chars);
  tile_joiner *self = zl_scope_allocate(scope, 1, sizeof *self + tiles.count * sizeof(zl_tensor *));
  if (!self) return NULL;
  *self = (tile_joiner){
      {.references = 1, .fill = fill_joined, .destroy = destroy_joiner}, *spec, tiles.count};
  for (int rank = 0; rank < tiles.count; rank++)
    self->tiles[rank] = zl_tensor_retain(tiles.items[rank]);
  return zl_meta_create(scope, tiles.items[0]->dtype, spec->whole, &self->initializer);
}

// Cuts int8's rows, each of which keeps its scale.
typedef struct row_cutter {
  zl_block_initializer blocks;
  zl_spec spec; // of the words after the scales
} row_cutter;

static zl_tensor *cut_rows(zl_scope *scope, zl_tensor *rows, zl_spec spec) {
  if (!zl_ok(scope)) return NULL;
  spec.whole.size[0] = rows->shape.size[0];
  const int64_t width = zl_own_tile_shape(&spec).size[1];
  zl_tensor *own = zl_empty(scope, ZL_FLOAT32, ZL_SHAPE(spec.whole.size[0], 1 + width));
  zl_store(scope, zl_slice(scope, own, 1, 0, 1), zl_slice(scope, rows, 1, 0, 1), false);
  zl_tensor *codes = zl_copy(scope, zl_slice(scope, rows, 1, 1, spec.whole.size[1]));
  if (zl_ok(scope))
    zl_store(scope, zl_slice(scope, own, 1, 1, width), zl_cut_tile(scope, codes, &spec), false);
  return own;
}

static zl_tensor *make_cut_rows(const zl_block_initializer *initializer, zl_scope *scope,
                                zl_range rows) {
  const zl_spec *spec = &((const row_cutter *)initializer)->spec;
  const zl_initializer *base = initializer->initializer.base;
  const int64_t words = 1 + spec->whole.size[1];
  zl_tensor *whole = zl_empty(scope, ZL_FLOAT32, ZL_SHAPE(rows.count, words));
  base->fill(base, scope, zl_as_vector(scope, whole), rows.first * words);
  return cut_rows(scope, whole, *spec);
}

static zl_tensor *own_part_of_rows(zl_scope *scope, zl_tensor *words, zl_spec spec) {
  spec.whole.size[1] /= 4;
  if (!zl_ok(scope) || !zl_tensor_is_meta(words)) return cut_rows(scope, words, spec);
  const int64_t own = 1 + zl_own_tile_shape(&spec).size[1];
  row_cutter *self = zl_scope_allocate(scope, 1, sizeof *self);
  if (!self) return NULL;
  *self = (row_cutter){{{.references = 1, .fill = zl_fill_blocks, .destroy = zl_initializer_free},
                        own,
                        zl_blocks_in_piece(scope->runtime, 4 * spec.whole.size[1]),
                        make_cut_rows},
                       spec};
  return zl_meta_derive(scope, words, ZL_FLOAT32, ZL_SHAPE(spec.whole.size[0], own),
                        &self->blocks.initializer);
}

const char *zl_encoded_misfit(const zl_tensor *parameter, const zl_spec *spec) {
  if (!zl_tensor_is_encoded(parameter) || spec->count == 0 || zl_group_ranks(spec->group).size == 1)
    return NULL;
  const bool is_nf4 = parameter->storage->dtype == ZL_NF4, cuts_rows = spec->dims[0] == 1;
  if (spec->count > 1 || (cuts_rows && spec->uneven))
    return "a quantized matrix can be cut only by whole rows, or evenly within each";
  const int64_t run =
      zl_whole_shape(parameter)->size[1] / (cuts_rows ? spec->parts[0] * spec->sections : 1);
  if (is_nf4 && run % ZL_NF4_BLOCK != 0)
    return "a rank's part of each row must be a multiple of NF4's 64 elements; use a smaller tp, "
           "or int8";
  return !is_nf4 && cuts_rows && run % 4 != 0
             ? "a rank's part of each row must be a multiple of 4 elements of int8"
             : NULL;
}

// A tile has the very codes and scales that the whole has.
static zl_tensor *own_encoded_tile(zl_scope *scope, const zl_tensor *whole, const zl_spec *spec) {
  const char *misfit = zl_encoded_misfit(whole, spec);
  if (misfit) zl_refuse(scope, "%s cannot be cut: %s", zl_tensor_label(whole).chars, misfit);
  if (!zl_ok(scope)) return NULL;
  if (zl_group_ranks(spec->group).size == 1) return zl_alias(scope, whole);
  const zl_storage *storage = whole->storage;
  zl_tensor *words = zl_words_of(scope, whole);
  if (storage->dtype == ZL_INT8 && spec->dims[0] == 1) {
    words = own_part_of_rows(scope, words, *spec);
  } else {
    zl_spec of_words = *spec;
    of_words.whole.size[1] = zl_kept_range(storage, 0, whole->shape.size[1]).count;
    words = own_tile(scope, zl_view_as(scope, words, of_words.whole), &of_words);
  }
  zl_tensor *tile = zl_encoded(scope, words, storage->dtype, whole->dtype, zl_own_tile_shape(spec));
  if (tile) tile->storage->version = storage->version;
  return tile;
}

static void take_values(zl_scope *scope, zl_tensor *parameter, zl_tensor *values,
                        const zl_spec *spec) {
  if (values && parameter->storage->name)
    zl_check(scope, zl_tensor_set_name(values, parameter->storage->name));
  if (!values || !zl_ok(scope)) return;
  if (values->storage->buffer) zl_buffer_set_kind(values->storage->buffer, ZL_KIND_PARAMETER);
  zl_tensor_swap_values(parameter, zl_as_tile(scope, values, spec));
}

void zl_parameter_encode(zl_scope *scope, zl_tensor *parameter, zl_tensor *encoded) {
  if (!zl_ok(scope)) return;
  const zl_spec spec = parameter->spec;
  encoded->dtype = parameter->dtype;
  encoded->storage->version = parameter->storage->version;
  take_values(scope, parameter, spec.count > 0 ? own_encoded_tile(scope, encoded, &spec) : encoded,
              &spec);
  if (zl_ok(scope)) parameter->requires_grad = false;
}

void zl_parameter_convert(zl_scope *scope, zl_tensor *parameter, zl_dtype dtype, zl_spec spec) {
  spec = zl_spec_fit(scope, spec, zl_whole_shape(parameter));
  const bool cuts = spec.count > 0 && !zl_spec_equal(&spec, &parameter->spec);
  if (!cuts && dtype == parameter->dtype) return;
  const char *problem = NULL;
  if (cuts && zl_tensor_is_tiled(parameter)) problem = "already has another spec";
  if (parameter->grad || scope->runtime->pass) problem = "has a gradient, which would be lost";
  if (parameter->storage->source) problem = "is already in a chunk; lay a model out before z.shard";
  if (parameter->role != ZL_PARAMETER) problem = "is not a parameter";
  if (problem) zl_refuse(scope, "%s %s", zl_tensor_label(parameter).chars, problem);
  const bool is_encoded = zl_tensor_is_encoded(parameter);
  zl_tensor *values = parameter;
  if (cuts)
    values =
        is_encoded ? own_encoded_tile(scope, parameter, &spec) : own_tile(scope, parameter, &spec);
  if (dtype != parameter->dtype)
    values = is_encoded ? zl_alias(scope, values) : zl_converted(scope, values, dtype);
  if (!zl_ok(scope)) return;
  values->dtype = dtype;
  take_values(scope, parameter, values, cuts ? &spec : &parameter->spec);
  // The ranks of a tile's group work on the same samples, so they must draw the same dropout masks.
  if (cuts && zl_ok(scope))
    scope->runtime->context->random->replica = zl_group_ranks(spec.group).first;
}

typedef struct whole_source {
  zl_source source;
  zl_spec spec;
  zl_tensor *tile;
  zl_tensor *slab; // the last that was put together
  int64_t slab_index;
} whole_source;

// Each element is one rank's and zero on the others, so their sum is exact.
static zl_tensor *assemble(zl_scope *scope, const whole_source *self, int64_t slab) {
  const int64_t rows = zl_slabs_of(scope->runtime, &self->spec.whole).rows;
  zl_shape shape = self->spec.whole;
  shape.size[0] = zl_min(rows, shape.size[0] - slab * rows);
  zl_tensor *own =
      zl_filled(scope, zl_arithmetic_dtype(self->tile->dtype, self->tile->dtype), shape, -0.0);
  const zl_slabs pieces = zl_slabs_of(scope->runtime, &self->tile->shape);
  for (int64_t piece = 0; piece < pieces.count; piece++) {
    const zl_window tile = {zl_slab(scope, self->tile, piece), piece * pieces.rows};
    zl_tile_copy(scope, &self->spec, zl_group_ranks(self->spec.group).rank,
                 (zl_window){own, slab * rows}, tile, false);
  }
  return zl_as(scope, zl_all_reduce(scope, self->spec.group, own, ZL_KERNEL_ADD),
               self->tile->dtype);
}

static zl_place acquire(zl_source *source, zl_scope *scope, int64_t slab, zl_access access) {
  whole_source *self = (whole_source *)source;
  if (access == ZL_WRITE) zl_refuse(scope, "master weights are read-only; write to the parameter");
  if (!self->slab || self->slab_index != slab) {
    zl_tensor_release(self->slab);
    self->slab = NULL;
    zl_tensor *assembled = assemble(scope, self, slab);
    self->slab = zl_ok(scope) ? zl_tensor_retain(assembled) : NULL;
    self->slab_index = slab;
  }
  const zl_tensor *kept = zl_scope_adopt(scope, zl_tensor_retain(self->slab));
  return (zl_place){kept ? kept->storage->buffer : NULL, 0};
}

static void detach(zl_source *source) {
  whole_source *self = (whole_source *)source;
  zl_tensor_release(self->tile);
  zl_tensor_release(self->slab);
  free(self);
}

zl_tensor *zl_whole_of(zl_scope *scope, zl_tensor *tile, const zl_spec *spec) {
  static const zl_source_methods methods = {.acquire = acquire, .detach = detach};
  zl_tensor *whole = zl_ok(scope) ? zl_hollow(scope, tile->dtype, spec->whole) : NULL;
  whole_source *self = zl_scope_allocate(scope, 1, sizeof *self);
  if (!self || !whole) {
    free(self);
    return NULL;
  }
  const int64_t elements = zl_max(1, zl_slabs_of(scope->runtime, &spec->whole).elements);
  *self =
      (whole_source){.source = {&methods, elements}, .spec = *spec, .tile = zl_tensor_retain(tile)};
  whole->storage->source = &self->source;
  return whole;
}
