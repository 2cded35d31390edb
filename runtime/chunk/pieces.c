#include "chunk/pieces.h"

#include <stdio.h>

#include "chunk/fetcher.h"
#include "chunk/master.h"
#include "chunk/reduce.h"
#include "chunk/update.h"
#include "dist/collectives.h"
#include "ops/ops.h"
#include "tensor/launch.h"

bool zl_require_pieces(zl_scope *scope, const zl_tensor *parameter) {
  const zl_parameter *sharded = zl_parameter_of(parameter);
  zl_check(scope, zl_require_wide(parameter));
  if (zl_runtime_is_midway(scope->runtime))
    zl_refuse(scope, "an optimizer cannot run inside backward, z.accumulate or z.recompute");
  if (sharded) {
    zl_parameter_require_placed(scope, sharded);
  } else if (!parameter->storage->buffer || parameter->storage->source ||
             parameter->dtype != ZL_FLOAT32 || !zl_tensor_is_contiguous(parameter)) {
    zl_refuse(scope, "%s is neither sharded nor float32", zl_tensor_label(parameter).chars);
  }
  return zl_ok(scope);
}

zl_ranks zl_keepers_of(const zl_tensor *parameter) {
  const zl_parameter *sharded = zl_parameter_of(parameter);
  return sharded && sharded->group->stage >= ZL_STAGE_OF_STATE ? sharded->group->ranks
                                                               : (zl_ranks){.size = 1};
}

int64_t zl_piece_count(const zl_tensor *parameter) {
  const zl_parameter *sharded = zl_parameter_of(parameter);
  return sharded ? sharded->slab_count : 1;
}

zl_range zl_piece_of(const zl_tensor *parameter, int64_t slab, int keeper) {
  const zl_parameter *sharded = zl_parameter_of(parameter);
  if (!sharded) return (zl_range){0, zl_tensor_count(parameter)};
  const zl_member *member = &sharded->members[slab];
  const zl_range piece = zl_keepers_of(parameter).size > 1
                             ? zl_member_within(member, zl_chunk_share_of(member->chunk, keeper))
                             : (zl_range){member->offset, member->count};
  const int64_t within = piece.count > 0 ? piece.first - member->offset : 0;
  return (zl_range){slab * sharded->weights.slab_elements + within, piece.count};
}

static zl_tensor *part(zl_scope *scope, const zl_tensor *vector, zl_range range) {
  return zl_slice(scope, vector, 0, range.first, range.count);
}

// This rank's piece in one of the chunk's arrays, which may be NULL.
static zl_tensor *own_piece(zl_scope *scope, const zl_member *member, const zl_tensor *array) {
  const zl_range own = zl_member_within(member, zl_chunk_extent(member->chunk, ZL_STAGE_OF_STATE));
  return array ? zl_chunk_view(scope, member->chunk, array, own) : NULL;
}

// NULL stands for zeros.
static zl_tensor *kept_piece(zl_scope *scope, zl_tensor *parameter, int64_t slab, zl_lent lent) {
  const zl_parameter *sharded = zl_parameter_of(parameter);
  if (!sharded) {
    zl_tensor *plain = lent == ZL_LENT_WEIGHTS ? parameter : parameter->grad;
    return plain ? zl_as_vector(scope, plain) : NULL;
  }
  const zl_member *member = &sharded->members[slab];
  zl_chunk *chunk = member->chunk;
  zl_update_settle(scope, &chunk->owed);
  if (lent == ZL_LENT_WEIGHTS)
    return own_piece(scope, member, chunk->master ? chunk->master : chunk->weights);
  if (chunk->group->stage < ZL_STAGE_OF_STATE) zl_chunk_refresh_gradient(scope, chunk);
  return own_piece(scope, member, chunk->gradient);
}

static void read_into(zl_scope *scope, zl_tensor *vector, zl_tensor *parameter, int64_t slab,
                      zl_lent lent) {
  zl_tensor *kept = kept_piece(scope, parameter, slab, lent);
  if (kept) {
    zl_store_pages(scope, vector, kept);
  } else {
    zl_fill(scope, vector, 0);
  }
}

static int64_t own_count(const zl_tensor *parameter, int64_t slab) {
  return zl_piece_of(parameter, slab, zl_keepers_of(parameter).rank).count;
}

zl_tensor *zl_piece_read(zl_scope *scope, zl_tensor *parameter, int64_t slab, zl_lent lent) {
  zl_tensor *piece = zl_empty(scope, ZL_FLOAT32, ZL_SHAPE(own_count(parameter, slab)));
  read_into(scope, piece, parameter, slab, lent);
  return piece;
}

static bool require_vector(zl_scope *scope, const zl_tensor *tensor, int64_t count) {
  if (!tensor || tensor->dtype != ZL_FLOAT32 || !tensor->storage->buffer ||
      tensor->storage->source || tensor->shape.rank != 1 || tensor->shape.size[0] != count)
    zl_refuse(scope, "an optimizer's piece must be %lld elements of float32", (long long)count);
  return zl_ok(scope);
}

void zl_piece_write(zl_scope *scope, zl_tensor *parameter, int64_t slab, zl_tensor *weights) {
  if (!require_vector(scope, weights, own_count(parameter, slab))) return;
  const zl_parameter *sharded = zl_parameter_of(parameter);
  parameter->storage->version = ++scope->runtime->clock;
  if (!sharded) {
    zl_store(scope, zl_as_vector(scope, parameter), weights, false);
    return;
  }
  const zl_member *member = &sharded->members[slab];
  zl_chunk *chunk = member->chunk;
  zl_update_settle(scope, &chunk->owed);
  zl_master_ensure(scope, chunk);
  zl_master_invalidate(chunk);
  if (chunk->master) zl_store_pages(scope, own_piece(scope, member, chunk->master), weights);
  zl_store(scope, own_piece(scope, member, chunk->weights), weights, false);
  zl_fetcher_note_update(scope, chunk);
}

// One slab of each of a round's parameters, on its way between its keepers and its owner.
typedef struct exchange {
  zl_tensor_list round;
  int64_t slab, width;
  zl_tensor *by_owner, *by_keeper; // rows of `width`: this rank's pieces, and its parameter's
} exchange;

static zl_tensor *dealt_to(const exchange *self, int owner) {
  zl_tensor *parameter = self->round.items[owner];
  return parameter && self->slab < zl_piece_count(parameter) ? parameter : NULL;
}

static zl_tensor *first_of(zl_tensor_list round) {
  for (int i = 0; i < round.count; i++) {
    if (round.items[i]) return round.items[i];
  }
  return NULL;
}

// Returns this rank's place in it, or -1.
static int check_round(zl_scope *scope, zl_tensor_list round) {
  const zl_tensor *first = first_of(round);
  bool fits = first != NULL;
  for (int i = 0; i < round.count && fits; i++) {
    const zl_tensor *parameter = round.items[i];
    fits = !parameter ||
           (zl_require_pieces(scope, parameter) && zl_keepers_of(parameter).size == round.count &&
            zl_keepers_of(parameter).rank == zl_keepers_of(first).rank);
  }
  if (!fits) zl_refuse(scope, "a round must have a place for each keeper of its parameters");
  return zl_ok(scope) ? zl_keepers_of(first).rank : -1;
}

// Returns false after the last slab.
static bool begin_exchange(zl_scope *scope, exchange *self) {
  const int keepers = self->round.count;
  bool is_left = false;
  self->width = 0;
  for (int owner = 0; owner < keepers; owner++) {
    const zl_tensor *parameter = dealt_to(self, owner);
    is_left |= parameter != NULL;
    for (int keeper = 0; parameter && keeper < keepers; keeper++)
      self->width = zl_max(self->width, zl_piece_of(parameter, self->slab, keeper).count);
  }
  if (!is_left) return false;
  self->by_owner = zl_filled(scope, ZL_FLOAT32, ZL_SHAPE(keepers * self->width), 0);
  self->by_keeper = keepers > 1 ? zl_filled(scope, ZL_FLOAT32, ZL_SHAPE(keepers * self->width), 0)
                                : self->by_owner;
  return zl_ok(scope);
}

static zl_tensor *row(zl_scope *scope, const exchange *self, const zl_tensor *rows, int rank,
                      int64_t count) {
  return part(scope, rows, (zl_range){rank * self->width, count});
}

static void swap_rows(zl_scope *scope, const exchange *self, zl_tensor *from, zl_tensor *to) {
  if (from == to) return;
  zl_text purpose;
  const zl_parameter *first = zl_parameter_of(first_of(self->round));
  snprintf(purpose.chars, sizeof purpose.chars, "deal %.100s to the optimizer", first->name.chars);
  zl_collect(scope, first->group->process_group, ZL_ALL_TO_ALL, from, to, 0, purpose.chars);
}

zl_tensor *zl_round_read(zl_scope *scope, zl_tensor_list round, zl_lent lent) {
  const int rank = check_round(scope, round);
  if (rank < 0) return NULL;
  zl_tensor *own = round.items[rank];
  zl_tensor *whole = own ? zl_empty(scope, ZL_FLOAT32, ZL_SHAPE(zl_tensor_count(own))) : NULL;
  const int64_t mark = zl_scope_mark(scope);
  for (exchange at = {.round = round}; begin_exchange(scope, &at); at.slab++) {
    for (int owner = 0; owner < round.count; owner++) {
      zl_tensor *parameter = dealt_to(&at, owner);
      if (parameter)
        read_into(scope, row(scope, &at, at.by_owner, owner, own_count(parameter, at.slab)),
                  parameter, at.slab, lent);
    }
    swap_rows(scope, &at, at.by_owner, at.by_keeper);
    for (int keeper = 0; own && dealt_to(&at, rank) && keeper < round.count; keeper++) {
      const zl_range piece = zl_piece_of(own, at.slab, keeper);
      zl_store(scope, part(scope, whole, piece), row(scope, &at, at.by_keeper, keeper, piece.count),
               false);
    }
    zl_scope_unwind(scope, mark, NULL);
  }
  return whole;
}

void zl_round_write(zl_scope *scope, zl_tensor_list round, zl_tensor *weights) {
  const int rank = check_round(scope, round);
  if (rank < 0) return;
  const zl_tensor *own = round.items[rank];
  if (own && !require_vector(scope, weights, zl_tensor_count(own))) return;
  const int64_t mark = zl_scope_mark(scope);
  for (exchange at = {.round = round}; begin_exchange(scope, &at); at.slab++) {
    for (int keeper = 0; own && dealt_to(&at, rank) && keeper < round.count; keeper++) {
      const zl_range piece = zl_piece_of(own, at.slab, keeper);
      zl_store(scope, row(scope, &at, at.by_keeper, keeper, piece.count),
               part(scope, weights, piece), false);
    }
    swap_rows(scope, &at, at.by_keeper, at.by_owner);
    for (int owner = 0; owner < round.count; owner++) {
      zl_tensor *parameter = dealt_to(&at, owner);
      if (parameter)
        zl_piece_write(scope, parameter, at.slab,
                       row(scope, &at, at.by_owner, owner, own_count(parameter, at.slab)));
    }
    zl_scope_unwind(scope, mark, NULL);
  }
}
