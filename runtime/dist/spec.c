#include "dist/spec.h"

#include <stdio.h>

#include "ops/rules.h"
#include "tensor/launch.h"

static zl_text list_text(const int *values, int count, int shift) {
  zl_shape list = {.rank = count};
  for (int i = 0; i < count; i++) list.size[i] = values[i] + (values[i] >= 0 ? shift : 0);
  return zl_shape_text(&list);
}

zl_text zl_spec_text(const zl_spec *spec) {
  zl_text text = {"Replicate"};
  if (spec->count == 0) return text;
  char sections[32] = "";
  if (spec->sections > 1) snprintf(sections, sizeof sections, ", in %d sections", spec->sections);
  snprintf(text.chars, sizeof text.chars, "Shard(dims %.48s, parts %.64s%s)",
           list_text(spec->dims, spec->count, 1).chars,
           list_text(spec->parts, spec->count, 0).chars, sections);
  return text;
}

zl_status zl_spec_check(const zl_spec *spec) {
  if (spec->count == 0) return ZL_OK;
  const int ranks = zl_group_ranks(spec->group).size;
  int64_t product = 1;
  for (int i = 0; i < spec->count; i++) {
    product = zl_min(product * spec->parts[i], (int64_t)INT32_MAX + 1);
    for (int earlier = 0; earlier < i; earlier++) {
      if (spec->dims[earlier] == spec->dims[i])
        return zl_fail(ZL_INVALID,
                       "%s names one dim twice; name it once, with the product of its parts",
                       zl_spec_text(spec).chars);
    }
  }
  if (product != ranks)
    return zl_fail(ZL_INVALID, "the parts of %s must multiply to the group's %d ranks",
                   zl_spec_text(spec).chars, ranks);
  if (spec->count > 1 && (spec->sections > 1 || spec->uneven))
    return zl_fail(ZL_INVALID, "only a spec of one dim can have sections or be uneven");
  return ZL_OK;
}

zl_spec zl_spec_fit(zl_scope *scope, zl_spec spec, const zl_shape *whole) {
  spec.whole = *whole;
  for (int i = 0; i < spec.count && zl_ok(scope); i++) {
    int64_t dim = spec.dims[i];
    zl_resolve_dim(scope, whole, &dim);
    spec.dims[i] = (int)dim;
    const int64_t pieces = (int64_t)spec.parts[i] * spec.sections;
    spec.uneven &= whole->size[dim] % pieces != 0;
    if (spec.uneven ? whole->size[dim] < pieces || spec.sections > 1
                    : whole->size[dim] % pieces != 0) {
      zl_refuse(scope,
                "dim %lld of shape %s does not divide into %lld parts; its size must be a multiple "
                "of that",
                (long long)dim + 1, zl_shape_text(whole).chars, (long long)pieces);
    }
  }
  if (zl_ok(scope)) zl_check(scope, zl_spec_check(&spec));
  return spec;
}

static int64_t boundary(const zl_spec *spec, int index, int rank, int after) {
  for (int later = spec->count - 1; later > index; later--) rank /= spec->parts[later];
  const int64_t parts = spec->parts[index];
  const int64_t digit = rank % parts + after;
  const int64_t section = spec->whole.size[spec->dims[index]] / spec->sections;
  return digit * (section / parts) + zl_min(digit, section % parts);
}

int64_t zl_tile_start(const zl_spec *spec, int index, int rank) {
  return boundary(spec, index, rank, 0);
}

zl_shape zl_tile_shape(const zl_spec *spec, int rank) {
  zl_shape shape = spec->whole;
  for (int i = 0; i < spec->count; i++)
    shape.size[spec->dims[i]] =
        spec->sections * (boundary(spec, i, rank, 1) - boundary(spec, i, rank, 0));
  return shape;
}

zl_shape zl_own_tile_shape(const zl_spec *spec) {
  return spec->count ? zl_tile_shape(spec, zl_group_ranks(spec->group).rank) : spec->whole;
}

void zl_tile_copy(zl_scope *scope, const zl_spec *spec, int rank, zl_window whole, zl_window tile,
                  bool into_tile) {
  if (!zl_ok(scope)) return;
  const zl_shape shape = zl_tile_shape(spec, rank);
  for (int section = 0; section < spec->sections; section++) {
    // A box with a corner in each, cut down to the rows that both windows hold.
    int64_t in_whole[ZL_MAX_DIMS] = {0};
    int64_t in_tile[ZL_MAX_DIMS] = {0};
    zl_shape box = shape;
    for (int i = 0; i < spec->count; i++) {
      const int dim = spec->dims[i];
      box.size[dim] /= spec->sections;
      in_whole[dim] =
          section * (spec->whole.size[dim] / spec->sections) + zl_tile_start(spec, i, rank);
      in_tile[dim] = section * box.size[dim];
    }
    in_whole[0] -= whole.first_row;
    in_tile[0] -= tile.first_row;
    const int64_t skipped = zl_max(0, -zl_min(in_whole[0], in_tile[0]));
    in_whole[0] += skipped;
    in_tile[0] += skipped;
    box.size[0] = zl_min(box.size[0] - skipped, zl_min(whole.rows->shape.size[0] - in_whole[0],
                                                       tile.rows->shape.size[0] - in_tile[0]));
    if (box.size[0] <= 0) continue;
    zl_tensor *parts[2] = {whole.rows, tile.rows};
    for (int dim = 0; dim < box.rank; dim++) {
      parts[0] = zl_slice(scope, parts[0], dim, in_whole[dim], box.size[dim]);
      parts[1] = zl_slice(scope, parts[1], dim, in_tile[dim], box.size[dim]);
    }
    zl_store(scope, parts[into_tile], parts[!into_tile], false);
  }
}
