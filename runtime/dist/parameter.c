#include "dist/parameter.h"

#include "dist/collectives.h"
#include "dist/transform.h"
#include "ops/ops.h"
#include "ops/rules.h"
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
    const int64_t most =
        zl_max(1, zl_min(zl_grain_of(scope->runtime).slab, zl_cpu_grain.slab) / 4 / whole_width);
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

static void destroy(zl_initializer *initializer) {
  free(initializer);
}

static zl_tensor *own_tile(zl_scope *scope, zl_tensor *whole, const zl_spec *spec) {
  if (!zl_ok(scope)) return NULL;
  if (!zl_tensor_is_meta(whole)) return zl_cut_tile(scope, whole, spec);
  tile_initializer *self = zl_scope_allocate(scope, 1, sizeof *self);
  if (!self) return NULL;
  *self = (tile_initializer){{.references = 1, .fill = fill_tile, .destroy = destroy}, *spec};
  return zl_meta_derive(scope, whole, whole->dtype, zl_own_tile_shape(spec), &self->initializer);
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
  zl_tensor *values = cuts ? own_tile(scope, parameter, &spec) : parameter;
  if (dtype != parameter->dtype) values = zl_converted(scope, values, dtype);
  if (values && parameter->storage->name)
    zl_check(scope, zl_tensor_set_name(values, parameter->storage->name));
  if (!values || !zl_ok(scope)) return;
  if (values->storage->buffer) zl_buffer_set_kind(values->storage->buffer, ZL_KIND_PARAMETER);
  zl_tensor_swap_values(parameter, zl_as_tile(scope, values, cuts ? &spec : &parameter->spec));
  // The ranks of a tile's group work on the same samples, so they must draw the same dropout masks.
  if (cuts) scope->runtime->context->random->replica = zl_group_ranks(spec.group).first;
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
