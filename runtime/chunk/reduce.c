#include "chunk/reduce.h"

#include <assert.h>
#include <limits.h>
#include <string.h>

#include "backend/exact_sum.h"
#include "chunk/fetcher.h"
#include "dist/collectives.h"
#include "tensor/launch.h"

// Reduces left to travel while backward goes on. Each holds a block and its pieces meanwhile.
enum { REDUCES_IN_FLIGHT = 2 };

static zl_parameter *owner(zl_source *gradients) {
  return ZL_OWNER(gradients, zl_parameter, gradients);
}

// Where the running pass's block is, or would go.
static zl_block **link_to_block(zl_chunk *chunk) {
  const uint64_t pass = chunk->group->runtime->pass->number;
  zl_block **link = &chunk->blocks;
  while (*link && (*link)->pass.number != pass) link = &(*link)->next;
  return link;
}

static zl_tensor *values_of(zl_scope *scope, const zl_chunk *chunk, zl_block *block) {
  if (!block->values)
    zl_chunk_keep(&block->values,
                  zl_chunk_temporary(scope, chunk, "gradient of", ZL_KIND_GRADIENT, ZL_FLOAT32));
  return block->values;
}

static zl_place acquire_block(zl_source *source, zl_scope *scope, int64_t slab, zl_access access) {
  (void)access;
  const zl_member *member = &owner(source)->members[slab];
  zl_block *block = *link_to_block(member->chunk);
  assert(block);
  const zl_tensor *values = values_of(scope, member->chunk, block);
  if (!zl_ok(scope)) return (zl_place){0};
  return (zl_place){values->storage->buffer, member->offset * zl_dtype_size(ZL_FLOAT32)};
}

static void detach_block(zl_source *source) {
  zl_chunk_group_release(owner(source)->group);
}

static const zl_source_methods block_methods = {.acquire = acquire_block, .detach = detach_block};

// Adds to the sums of the members from `*first` on that lie in a page of the share, many at a
// launch.
static void measure_page(zl_scope *scope, const zl_chunk *chunk, zl_tensor *squares, zl_range page,
                         int64_t *first) {
  zl_member *const *members = chunk->members.items;
  while (*first < chunk->members.count &&
         members[*first]->offset + members[*first]->count <= page.first)
    ++*first;
  for (int64_t next = *first;;) {
    zl_settings settings = {0};
    int count = 0;
    for (; count < ZL_MAX_RANGES && next < chunk->members.count &&
           members[next]->offset < page.first + page.count;
         count++) {
      settings.ranges[count] = zl_member_within(members[next++], page);
      settings.ranges[count].first -= page.first;
    }
    if (count == 0) return;
    ZL_RUN(scope, ZL_KERNEL_SUM_SQUARES, &settings,
           zl_slice(scope, squares, 0, next - count, count),
           zl_chunk_view(scope, chunk, chunk->gradient, page));
  }
}

static void measure(zl_scope *scope, zl_chunk *chunk) {
  zl_tensor *squares =
      zl_filled(scope, ZL_INT64, ZL_SHAPE(chunk->members.count, ZL_EXACT_WORDS), 0);
  const zl_range share = zl_chunk_share(chunk);
  const zl_tensor *own =
      chunk->gradient ? zl_chunk_view(scope, chunk, chunk->gradient, share) : NULL;
  int64_t first = 0;
  for (zl_range page = {0}; own && zl_next_page(own, (zl_range){0, share.count}, &page);)
    measure_page(scope, chunk, squares, (zl_range){share.first + page.first, page.count}, &first);
  // On its way to the host before the loss is, so that one wait for the device brings both.
  if (zl_ok(scope) && zl_check(scope, zl_buffer_write_back(squares->storage->buffer)))
    zl_chunk_keep(&chunk->squares, squares);
}

zl_tensor *zl_member_squares(zl_scope *scope, const zl_member *member) {
  if (!member->chunk->squares) measure(scope, member->chunk);
  return zl_slice(scope, member->chunk->squares, 0, member->index, 1);
}

// One that is gathered in place must be in one piece.
static zl_tensor *empty_gradient(zl_scope *scope, const zl_chunk *chunk) {
  const int64_t count = zl_chunk_extent(chunk, ZL_STAGE_OF_GRADIENT).count;
  return count == zl_chunk_share(chunk).count
             ? zl_chunk_pages(scope, chunk, "gradient of", ZL_KIND_GRADIENT, count, 1)
             : zl_chunk_array(scope, chunk, "gradient of", ZL_KIND_GRADIENT, ZL_FLOAT32, count);
}

// `parts` has the pieces that every rank of `among` sends this one, or their sum.
static void exchange(zl_scope *scope, zl_reduce *reduce, zl_group *among, zl_tensor *values) {
  const zl_chunk *chunk = reduce->chunk;
  const zl_chunk_group *group = chunk->group;
  const zl_ranks ranks = zl_group_ranks(among);
  const int64_t count = zl_tensor_count(values) / ranks.size;
  // float16 has too small a range, now that the loss scale has been divided out.
  const zl_dtype dtype = !group->ordered && chunk->dtype == ZL_BFLOAT16 ? ZL_BFLOAT16 : ZL_FLOAT32;
  const bool is_summed = !group->ordered && scope->runtime->backend->transport->sums;
  const zl_text purpose = zl_chunk_purpose(chunk, "reduce");
  zl_tensor *sent = zl_as(scope, values, dtype);
  reduce->parts = zl_chunk_array(scope, chunk, "gradient pieces of", ZL_KIND_GRADIENT, dtype,
                                 is_summed ? count : (ranks.size - 1) * count);
  if (reduce->parts) zl_buffer_set_temporary(reduce->parts->storage->buffer, true);
  if (is_summed) {
    zl_collect(scope, among, ZL_REDUCE_SCATTER, sent, reduce->parts, 0, purpose.chars);
    return;
  }
  const int replicas = group->ordered ? group->replicas : 1;
  reduce->own_place = ranks.rank;
  reduce->own =
      zl_slice(scope, values, 0, zl_share_of_rank(ranks.rank, ranks.size, replicas) * count, count);
  zl_deal_shares(scope, among, replicas, sent, reduce->parts, purpose.chars);
}

static void start_reduce(zl_scope *scope, zl_reduce reduce, zl_group *among, zl_tensor *values) {
  zl_chunk_group *group = reduce.chunk->group;
  if (!zl_ok(scope) || !zl_check(scope, ZL_RESERVE(group->reduces, 1))) return;
  reduce.parts = values;
  if (zl_group_ranks(among).size > 1) exchange(scope, &reduce, among, values);
  if (!zl_ok(scope)) return;
  zl_tensor_retain(reduce.parts);
  zl_tensor_retain(reduce.own);
  ZL_PUSH(group->reduces) = reduce;
}

static void reduce_subtotal(zl_scope *scope, zl_chunk *chunk, zl_round round) {
  const zl_reduce reduce = {chunk, .contributors = INT_MAX, .divisor = 1, .round = round};
  if (chunk->subtotal) start_reduce(scope, reduce, chunk->group->counterparts, chunk->subtotal);
  if (zl_ok(scope)) zl_chunk_keep(&chunk->subtotal, NULL);
}

// Adds the parts to that range of `*sum`, or else makes `empty` their sum.
static void sum_parts(zl_scope *scope, const zl_reduce *reduce, zl_range range, zl_tensor **sum,
                      zl_tensor *empty) {
  const zl_settings settings = {
      .accumulate = !empty, .value = reduce->divisor, .first = reduce->own_place};
  const int64_t pieces = zl_tensor_count(reduce->parts) / range.count;
  const bool adds_own = reduce->own && reduce->own_place < reduce->contributors;
  zl_tensor *parts =
      zl_slice(scope, zl_view_as(scope, reduce->parts, ZL_SHAPE(pieces, range.count)), 0, 0,
               zl_min(pieces, reduce->contributors - adds_own));
  const zl_tensor *total = zl_chunk_view(scope, reduce->chunk, empty ? empty : *sum, range);
  for (zl_range page = {0}; zl_next_page(total, (zl_range){0, range.count}, &page);) {
    ZL_RUN(scope, ZL_KERNEL_ORDERED_SUM, &settings,
           zl_slice(scope, total, 0, page.first, page.count),
           zl_as(scope, zl_slice(scope, parts, 1, page.first, page.count), ZL_FLOAT32),
           adds_own ? zl_slice(scope, reduce->own, 0, page.first, page.count) : NULL);
  }
  if (empty && zl_ok(scope)) zl_chunk_keep(sum, empty);
}

static void add_to_subtotal(zl_scope *scope, const zl_reduce *reduce) {
  zl_chunk *chunk = reduce->chunk;
  const zl_range portion = zl_chunk_portion(chunk);
  sum_parts(scope, reduce, portion, &chunk->subtotal,
            chunk->subtotal ? NULL
                            : zl_chunk_array(scope, chunk, "replica's gradient of",
                                             ZL_KIND_GRADIENT, ZL_FLOAT32, portion.count));
  if (reduce->round.last) reduce_subtotal(scope, chunk, reduce->round);
}

static void add_parts(zl_scope *scope, const zl_reduce *reduce) {
  zl_chunk *chunk = reduce->chunk;
  const zl_range share = zl_chunk_share(chunk);
  // A lone block is its own sum, unless more will come that should meet it a page at a time.
  const bool more_come = reduce->round.group && !reduce->round.last;
  if (chunk->group->ranks.size == 1 && !chunk->gradient &&
      !(more_come && share.count > zl_grain_of(scope->runtime).page)) {
    zl_chunk_keep(&chunk->gradient, reduce->parts);
    zl_buffer_set_temporary(reduce->parts->storage->buffer, false);
  } else {
    sum_parts(scope, reduce, share, &chunk->gradient,
              chunk->gradient ? NULL : empty_gradient(scope, chunk));
  }
  chunk->gradient_stale =
      chunk->gradient && zl_chunk_extent(chunk, ZL_STAGE_OF_GRADIENT).count > share.count;
  zl_chunk_keep(&chunk->squares, NULL);
  // The step will want the norm, and by then the gradient may have left the cache, or RAM.
  if (reduce->round.last ||
      (!reduce->round.group && zl_memory_is_spilling(scope->runtime->memory, ZL_KIND_GRADIENT)))
    measure(scope, chunk);
  zl_chunk_check(chunk);
}

static void complete_reduces(zl_scope *scope, zl_chunk_group *group, int64_t keep) {
  const int64_t mark = zl_scope_mark(scope);
  while (group->reduces.count > keep && zl_ok(scope)) {
    const zl_reduce oldest = group->reduces.items[0];
    memmove(group->reduces.items, group->reduces.items + 1, --group->reduces.count * sizeof oldest);
    if (oldest.own) zl_scope_adopt(scope, oldest.own);
    if (zl_scope_adopt(scope, oldest.parts))
      (oldest.is_subtotal ? add_to_subtotal : add_parts)(scope, &oldest);
    zl_scope_unwind(scope, mark, NULL);
  }
}

static void forget_first_block(zl_scope *scope, zl_chunk *chunk) {
  zl_chunk_free_first_block(chunk);
  for (int64_t i = 0; i < chunk->members.count; i++) {
    zl_member *member = chunk->members.items[i];
    if (member->state > ZL_COMPUTE)
      zl_fetcher_rest(scope, member, chunk->whole ? ZL_HOLD : ZL_FREE);
  }
}

static zl_tensor *complete_values(zl_scope *scope, const zl_chunk *chunk, zl_block *block) {
  zl_tensor *values = values_of(scope, chunk, block);
  zl_fill(scope, zl_slice(scope, values, 0, chunk->used, chunk->size - chunk->used), 0);
  for (int64_t i = 0; i < chunk->members.count; i++) {
    const zl_member *member = chunk->members.items[i];
    const bool written = i < block->members && block->written[i];
    if (!written) zl_fill(scope, zl_slice(scope, values, 0, member->offset, member->count), 0);
    member->parameter->has_gradient |= written;
  }
  return values;
}

// In order, every micro-batch's gradient goes to the owners by itself. Otherwise each replica sums
// its own, and only those sums go between replicas.
static void reduce_first_block(zl_scope *scope, zl_chunk *chunk) {
  zl_chunk_group *group = chunk->group;
  const int64_t mark = zl_scope_mark(scope);
  const zl_round round = chunk->blocks->pass.round;
  const int contributors = round.group ? round.contributors : group->ranks.size;
  zl_tensor *values = complete_values(scope, chunk, chunk->blocks);
  if (!group->ordered && group->ranks.rank >= contributors) zl_fill(scope, values, 0);
  const zl_reduce reduce = {chunk, .contributors = group->ordered ? contributors : INT_MAX,
                            .divisor = round.group ? 1 : group->ranks.size,
                            .is_subtotal = !group->ordered && group->replicas > 1, .round = round};
  start_reduce(scope, reduce, reduce.is_subtotal ? group->replica : group->process_group, values);
  group->agreed = false;
  group->stats.reduces++;
  forget_first_block(scope, chunk);
  if (chunk->fused) zl_fetcher_let_go(scope, chunk);
  zl_scope_unwind(scope, mark, NULL);
  complete_reduces(scope, group, group->ranks.size > 1 ? REDUCES_IN_FLIGHT : 0);
}

void zl_chunk_reduce(zl_scope *scope, zl_chunk *chunk) {
  while (chunk->blocks && chunk->blocks->expected == 0 && zl_ok(scope))
    reduce_first_block(scope, chunk);
}

static void reduce_all(zl_scope *scope, zl_chunk_group *group) {
  for (int64_t i = 0; i < group->chunks.count; i++) zl_chunk_reduce(scope, group->chunks.items[i]);
  complete_reduces(scope, group, 0);
}

zl_tensor *zl_reduce_begin(zl_source *source, zl_scope *scope) {
  zl_parameter *parameter = (zl_parameter *)source;
  zl_chunk_group *group = parameter->group;
  const zl_round round = scope->runtime->pass->round;
  zl_parameter_require_placed(scope, parameter);
  if (round.group && round.group != group->process_group) {
    zl_refuse(scope,
              "%s is sharded over another process group than z.accumulate deals to; give both the "
              "same group",
              parameter->name.chars);
  }
  if (!group->in_pass) reduce_all(scope, group); // what was left unreduced by hand
  zl_tensor *gradient = zl_hollow(scope, ZL_FLOAT32, parameter->shape);
  if (!gradient) return NULL;
  group->in_pass = true;
  for (int64_t slab = 0; slab < parameter->slab_count; slab++) {
    zl_chunk *chunk = parameter->members[slab].chunk;
    zl_block **link = link_to_block(chunk);
    if (!*link) {
      *link = zl_scope_allocate(scope, 1, sizeof **link + chunk->members.count * sizeof(bool));
      if (!*link) return NULL;
      **link = (zl_block){.pass = *scope->runtime->pass, .members = chunk->members.count};
    }
    (*link)->expected++;
    zl_chunk_check(chunk);
  }
  parameter->gradients = (zl_source){&block_methods, source->slab_elements};
  gradient->storage->source = &parameter->gradients;
  group->references++;
  return gradient;
}

void zl_reduce_done(zl_source *source, zl_scope *scope, int64_t slab, bool written) {
  zl_member *member = &((zl_parameter *)source)->members[slab];
  zl_chunk *chunk = member->chunk;
  zl_block *block = *link_to_block(chunk);
  assert(block);
  block->written[member->index] = written;
  block->expected--;
  if (!chunk->group->scheduler) return;
  zl_fetcher_rest(scope, member, ZL_READY_FOR_REDUCE);
  zl_chunk_reduce(scope, chunk);
}

void zl_reduce_end(zl_source *source, zl_scope *scope) {
  zl_chunk_group *group = ((zl_parameter *)source)->group;
  if (!group->in_pass) return;
  group->in_pass = false;
  if (group->scheduler) reduce_all(scope, group);
  for (int64_t i = 0; i < group->chunks.count && (group->scheduler || !zl_ok(scope)); i++) {
    do {
      forget_first_block(scope, group->chunks.items[i]);
    } while (group->chunks.items[i]->blocks);
  }
}

void zl_gradients_finish(zl_scope *scope, zl_chunk_group *group) {
  if (group->in_pass)
    zl_refuse(scope, "the gradients of a sharded model are not complete until backward returns");
  reduce_all(scope, group);
  for (int64_t i = 0; i < group->chunks.count && !group->ordered; i++) {
    const int64_t mark = zl_scope_mark(scope);
    reduce_subtotal(scope, group->chunks.items[i], (zl_round){0});
    zl_scope_unwind(scope, mark, NULL);
    complete_reduces(scope, group, i + 1 < group->chunks.count ? REDUCES_IN_FLIGHT : 0);
  }
  if (group->agreed) return;
  const int64_t count = group->parameters.count;
  bool *flags = zl_scope_allocate(scope, count * (1 + group->ranks.size), sizeof *flags);
  if (!flags) return;
  for (int64_t i = 0; i < count; i++) flags[i] = group->parameters.items[i]->has_gradient;
  group->agreed =
      zl_check(scope, zl_group_gather_values(group->process_group, flags, flags + count, count,
                                             "agree on which parameters have gradients"));
  for (int64_t i = 0; i < count * group->ranks.size; i++)
    group->parameters.items[i % count]->has_gradient |= flags[count + i];
  free(flags);
}

void zl_chunk_refresh_gradient(zl_scope *scope, zl_chunk *chunk) {
  if (!chunk->gradient_stale) return;
  zl_chunk_gather_shares(scope, chunk, chunk->gradient, chunk->gradient, "gather the gradient of");
  chunk->gradient_stale = !zl_ok(scope);
}

zl_tensor *zl_parameter_gradient(zl_scope *scope, zl_parameter *parameter) {
  zl_gradients_finish(scope, parameter->group);
  if (!parameter->has_gradient) return NULL;
  zl_tensor *gradient = zl_empty(scope, ZL_FLOAT32, parameter->shape);
  const int64_t mark = zl_scope_mark(scope);
  for (int64_t slab = 0; slab < parameter->slab_count && zl_ok(scope); slab++) {
    const zl_member *member = &parameter->members[slab];
    zl_chunk *chunk = member->chunk;
    zl_tensor *whole = chunk->gradient;
    zl_chunk_refresh_gradient(scope, chunk);
    if (whole && whole->shape.size[0] < chunk->size) {
      whole = zl_empty(scope, ZL_FLOAT32, ZL_SHAPE(chunk->size));
      zl_chunk_gather_shares(scope, chunk, chunk->gradient, whole, "gather the gradient of");
    }
    zl_tensor *target =
        zl_storage_range(scope, gradient, slab * parameter->weights.slab_elements, member->count);
    if (whole) {
      zl_store_pages(scope, target, zl_slice(scope, whole, 0, member->offset, member->count));
    } else { // a pass failed before it reached this slab
      zl_fill(scope, target, 0);
    }
    zl_scope_unwind(scope, mark, NULL);
  }
  return gradient;
}

bool zl_chunk_has_gradients(const zl_chunk *chunk) {
  for (int64_t i = 0; i < chunk->members.count; i++) {
    if (chunk->members.items[i]->parameter->has_gradient) return true;
  }
  return false;
}

void zl_chunk_clear_gradients(zl_scope *scope, zl_chunk *chunk) {
  zl_chunk_keep(&chunk->squares, NULL);
  if (!zl_chunk_has_gradients(chunk)) {
    zl_chunk_keep(&chunk->gradient, NULL);
    chunk->gradient_stale = false;
  }
  for (int64_t i = 0; i < chunk->members.count && chunk->gradient; i++) {
    const zl_member *member = chunk->members.items[i];
    if (member->parameter->has_gradient) continue;
    zl_fill(scope,
            zl_chunk_view(scope, chunk, chunk->gradient,
                          zl_member_within(member, zl_chunk_extent(chunk, ZL_STAGE_OF_GRADIENT))),
            0);
  }
}
