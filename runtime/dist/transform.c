#include "dist/transform.h"

#include "dist/collectives.h"
#include "dist/rules.h"
#include "ops/ops.h"

zl_tensor *zl_as_tile(zl_scope *scope, zl_tensor *tile, const zl_spec *spec) {
  scope->runtime->apply_to_tiles = zl_apply_to_tiles;
  if (tile) tile->spec = *spec;
  return tile;
}

zl_tensor *zl_cut_tile(zl_scope *scope, zl_tensor *whole, const zl_spec *spec) {
  zl_tensor *tile = zl_ok(scope) ? zl_empty(scope, whole->dtype, zl_own_tile_shape(spec)) : NULL;
  zl_tile_copy(scope, spec, zl_group_ranks(spec->group).rank, (zl_window){whole, 0},
               (zl_window){tile, 0}, true);
  return tile;
}

// Rank 0's tile is the largest, and the others are padded to it on the way.
static zl_tensor *join(zl_scope *scope, zl_tensor *tile, const zl_spec *spec) {
  const int dim = spec->dims[0];
  zl_tensor *padded = tile;
  if (spec->uneven) {
    padded = zl_filled(scope, tile->dtype, zl_tile_shape(spec, 0), 0);
    zl_store(scope, zl_slice(scope, padded, dim, 0, tile->shape.size[dim]), tile, false);
  }
  zl_tensor *tiles = zl_all_gather(scope, spec->group, zl_as_vector(scope, padded));
  zl_tensor *whole = zl_empty(scope, tile->dtype, spec->whole);
  for (int rank = 0; rank < zl_group_ranks(spec->group).size; rank++) {
    zl_tensor *theirs =
        zl_view_as(scope, zl_slice(scope, tiles, 0, rank, 1), zl_tile_shape(spec, 0));
    zl_tile_copy(scope, spec, rank, (zl_window){whole, 0}, (zl_window){theirs, 0}, false);
  }
  return whole;
}

static bool is_simple(const zl_spec *spec) {
  return spec->count == 1 && spec->sections == 1 && !spec->uneven;
}

// Each rank sends each other only the block that the two tiles have in common.
static zl_tensor *exchange(zl_scope *scope, zl_tensor *tile, const zl_spec *from,
                           const zl_spec *to) {
  const int ranks = zl_group_ranks(to->group).size;
  zl_shape block = tile->shape;
  block.size[to->dims[0]] /= ranks;
  zl_tensor *sent = zl_empty(scope, tile->dtype, ZL_SHAPE(ranks, zl_shape_count(&block)));
  zl_tensor *received = zl_empty_like(scope, sent);
  zl_tensor *result = zl_empty(scope, tile->dtype, zl_own_tile_shape(to));
  for (int rank = 0; rank < ranks; rank++) {
    const int64_t size = block.size[to->dims[0]];
    zl_store(scope, zl_view_as(scope, zl_slice(scope, sent, 0, rank, 1), block),
             zl_slice(scope, tile, to->dims[0], rank * size, size), false);
  }
  scope->runtime->traffic.all_to_alls++;
  zl_collect(scope, to->group, ZL_ALL_TO_ALL, sent, received, 0, zl_spec_text(to).chars);
  for (int rank = 0; rank < ranks; rank++) {
    const int64_t size = block.size[from->dims[0]];
    zl_store(scope, zl_slice(scope, result, from->dims[0], rank * size, size),
             zl_view_as(scope, zl_slice(scope, received, 0, rank, 1), block), false);
  }
  return result;
}

// A gradient is laid out as its tensor is, so backward is the same move in reverse.
static zl_tensor *move(zl_scope *scope, zl_tensor *tile, const zl_spec *from, const zl_spec *to) {
  if ((from->count == 0 && to->count == 0) || zl_spec_equal(from, to)) return zl_alias(scope, tile);
  if (is_simple(from) && is_simple(to)) return exchange(scope, tile, from, to);
  zl_tensor *whole = from->count ? join(scope, tile, from) : tile;
  return to->count ? zl_cut_tile(scope, whole, to) : whole;
}

typedef struct move_record {
  zl_spec from, to;
} move_record;

static void move_back(zl_scope *scope, zl_node *node, zl_tensor *const *gradients) {
  const move_record *record = node->state;
  zl_give(scope, node, 0, move(scope, gradients[0], &record->to, &record->from));
}

// Puts a result on the tape. Returns the node's state, or NULL if it is not recorded.
static void *record(zl_scope *scope, const char *name, zl_backward *backward, zl_tensor *input,
                    zl_tensor *result, size_t state_size) {
  if (!result || !zl_ok(scope) || !zl_dtype_is_floating(result->dtype) ||
      !zl_tape_wants(scope->runtime, &input, 1))
    return NULL;
  zl_node *node = zl_node_create(scope, name, backward, &input, 1, 1, state_size);
  if (!node) return NULL;
  zl_node_attach(node, 0, result);
  void *state = node->state; // the result keeps the node
  zl_node_release(node);
  return state;
}

zl_tensor *zl_redistribute(zl_scope *scope, zl_tensor *tensor, zl_spec spec) {
  if (!zl_require_values(scope, tensor)) return NULL;
  move_record specs = {tensor->spec, zl_spec_fit(scope, spec, zl_whole_shape(tensor))};
  if (specs.from.group && spec.group && specs.from.group != spec.group) {
    zl_refuse(scope,
              "the tensor and the spec are in different process groups; go through "
              "z.dist.Replicate(), which is in none");
  }
  zl_tensor *result = zl_ok(scope) ? move(scope, tensor, &specs.from, &specs.to) : NULL;
  move_record *state = record(scope, "redistribute", move_back, tensor, result, sizeof specs);
  if (state) *state = specs;
  return zl_as_tile(scope, result, &specs.to);
}

zl_tensor *zl_tile_of(zl_scope *scope, zl_tensor *tensor) {
  zl_tensor *tile = zl_require_values(scope, tensor) ? zl_alias(scope, tensor) : NULL;
  record(scope, "tile", zl_pass_on, tensor, tile, 0);
  return tile;
}

static void sum_gradients(zl_scope *scope, zl_node *node, zl_tensor *const *gradients) {
  zl_give(scope, node, 0,
          zl_all_reduce(scope, *(zl_group **)node->state, gradients[0], ZL_KERNEL_ADD));
}

zl_tensor *zl_share_with(zl_scope *scope, zl_group *group, zl_tensor *tensor) {
  zl_tensor *shared = zl_require_values(scope, tensor) ? zl_alias(scope, tensor) : NULL;
  zl_group **state = record(scope, "share", sum_gradients, tensor, shared, sizeof(zl_group *));
  if (state) *state = group;
  return shared;
}

zl_tensor *zl_sum_over(zl_scope *scope, zl_group *group, zl_tensor *tensor) {
  zl_tensor *sum = zl_all_reduce(scope, group, tensor, ZL_KERNEL_ADD);
  record(scope, "sum over ranks", zl_pass_on, tensor, sum, 0);
  return sum;
}
