#include "chunk/fetcher.h"

#include "chunk/master.h"
#include "tensor/launch.h"

// Runs after a failure too, so that the scheduler's picture stays true.
static void tell_scheduler(zl_scope *scope, zl_chunk *chunk) {
  zl_scheduler *scheduler = chunk->group->scheduler;
  const bool releasable = scheduler && chunk->whole && zl_chunk_takes_public_block(chunk) &&
                          chunk->users == 0 && chunk->hints == 0;
  if (releasable == chunk->releasable || !scheduler) return;
  chunk->releasable = releasable;
  zl_check(scope, scheduler->notify(scheduler, chunk->id, releasable));
}

void zl_fetcher_invalidate(zl_scope *scope, zl_chunk *chunk) {
  zl_chunk_drop(chunk);
  tell_scheduler(scope, chunk);
  zl_chunk_check(chunk);
}

void zl_fetcher_note_update(zl_scope *scope, zl_chunk *chunk) {
  chunk->weights_stale |= zl_chunk_extent(chunk, ZL_STAGE_OF_STATE).count <
                          zl_chunk_extent(chunk, ZL_STAGE_OF_WEIGHTS).count;
  zl_fetcher_invalidate(scope, chunk);
}

bool zl_fetcher_let_go(zl_scope *scope, zl_chunk *chunk) {
  if (chunk->users == 0) zl_fetcher_invalidate(scope, chunk);
  return !chunk->whole;
}

static zl_chunk *named_by_scheduler(zl_scope *scope, const zl_chunk_group *group, int64_t id) {
  if (id >= 1 && id <= group->chunks.count) return group->chunks.items[id - 1];
  zl_refuse(scope, "the scheduler named chunk %lld, but the chunks are 1 to %lld", (long long)id,
            (long long)group->chunks.count);
  return NULL;
}

static zl_chunk *choose_victim(zl_scope *scope, zl_chunk_group *group) {
  int64_t id = 0;
  if (!group->scheduler || !zl_ok(scope) ||
      !zl_check(scope, group->scheduler->victim(group->scheduler, &group->trace, &id)) || id == 0)
    return NULL;
  zl_chunk *victim = named_by_scheduler(scope, group, id);
  if (victim && !victim->releasable)
    zl_refuse(scope, "the scheduler's victim, chunk %lld, is not releasable", (long long)id);
  return zl_ok(scope) ? victim : NULL;
}

static void note_turn(zl_chunk *chunk) {
  const zl_turn turn = chunk->group->runtime->turn;
  chunk->wanted_in = turn.more_follow ? turn.stretch : 0;
}

static bool is_wanted_by_wave(const zl_chunk *chunk) {
  return chunk->wanted_in > 0 && chunk->wanted_in == chunk->group->runtime->turn.stretch;
}

// Gathers a chunk that will be needed `distance` uses from now, unless that would take the block
// of one that is needed sooner. A stretch of a wave overdraws the pool rather than gather twice.
static void gather_if_room(zl_scope *scope, zl_chunk *chunk, int64_t distance) {
  zl_chunk_group *group = chunk->group;
  if (chunk->whole || !zl_ok(scope)) return;
  while (zl_chunk_takes_public_block(chunk) && group->pool->blocks_used >= group->pool->blocks) {
    zl_chunk *victim = choose_victim(scope, group);
    if (victim && is_wanted_by_wave(victim)) {
      if (distance > 0) return;
      break;
    }
    if (!victim || zl_trace_distance(&group->trace, victim->id) <= distance) return;
    zl_fetcher_invalidate(scope, victim);
    group->stats.evictions++;
  }
  zl_chunk_gather(scope, chunk);
  tell_scheduler(scope, chunk);
  zl_chunk_check(chunk);
}

void zl_fetcher_clear_hints(zl_scope *scope, zl_chunk_group *group) {
  for (int64_t i = 0; i < group->chunks.count; i++) {
    group->chunks.items[i]->hints = 0;
    tell_scheduler(scope, group->chunks.items[i]);
  }
}

void zl_fetcher_access(zl_scope *scope, zl_chunk *chunk) {
  gather_if_room(scope, chunk, 0);
  if (chunk->whole) return;
  zl_fetcher_clear_hints(scope, chunk->group);
  gather_if_room(scope, chunk, 0);
  if (chunk->whole) return;
  zl_refuse(scope,
            "no block is free to %s: all %lld public blocks are in use; release a chunk, or give "
            "the pool more blocks",
            zl_chunk_purpose(chunk, "gather").chars, (long long)chunk->group->pool->blocks);
}

static void prefetch(zl_scope *scope, zl_chunk_group *group) {
  int64_t ids[ZL_LOOKAHEAD];
  const int upcoming = zl_trace_upcoming(&group->trace, ids, ZL_LOOKAHEAD);
  int count = 0;
  bool missing = false;
  for (int i = 0; i < upcoming; i++) {
    const zl_chunk *chunk = group->chunks.items[ids[i] - 1];
    if (chunk->withheld) continue;
    ids[count++] = ids[i];
    missing |= !chunk->whole;
  }
  if (!missing || !zl_ok(scope) ||
      !zl_check(scope, group->scheduler->prefetch(group->scheduler, ids, &count)))
    return;
  for (int i = 0; i < count && zl_ok(scope); i++) {
    zl_chunk *chunk = named_by_scheduler(scope, group, ids[i]);
    if (!chunk || chunk->whole) continue;
    gather_if_room(scope, chunk, zl_trace_distance(&group->trace, chunk->id));
    group->stats.prefetched += chunk->whole != NULL;
  }
}

static void add_users(zl_scope *scope, zl_chunk *chunk, int count) {
  chunk->users += count;
  tell_scheduler(scope, chunk);
}

void zl_fetcher_rest(zl_scope *scope, zl_member *member, zl_state state) {
  const int users = (state == ZL_COMPUTE) - (member->state == ZL_COMPUTE);
  member->state = state;
  add_users(scope, member->chunk, users);
  zl_chunk_check(member->chunk);
}

zl_place zl_fetcher_acquire(zl_source *source, zl_scope *scope, int64_t slab, zl_access access) {
  zl_parameter *parameter = (zl_parameter *)source;
  zl_chunk_group *group = parameter->group;
  zl_parameter_require_placed(scope, parameter);
  if (!zl_ok(scope)) return (zl_place){0};
  zl_member *member = &parameter->members[slab];
  zl_chunk *chunk = member->chunk;
  // At stage 0 a use never leads to a collective, so one rank may run the model by itself. Nor
  // does a use inside another.
  if (group->stage > 0 && member->pins == 0) {
    zl_check(scope, zl_group_note_use(group->process_group, parameter->identity + slab,
                                      parameter->name.chars));
  }
  bool moved = false;
  if (group->scheduler) zl_check(scope, zl_trace_use(&group->trace, chunk->id, &moved));
  note_turn(chunk);
  if (!chunk->first_use) chunk->first_use = ++scope->runtime->clock;
  member->pins++;
  add_users(scope, chunk, 1);
  zl_fetcher_access(scope, chunk);
  if (moved) prefetch(scope, group);
  if (zl_ok(scope))
    return (zl_place){chunk->whole->storage->buffer, member->offset * zl_dtype_size(chunk->dtype)};
  zl_fetcher_release(source, scope, slab, access);
  return (zl_place){0};
}

void zl_fetcher_release(zl_source *source, zl_scope *scope, int64_t slab, zl_access access) {
  zl_member *member = &((zl_parameter *)source)->members[slab];
  zl_chunk *chunk = member->chunk;
  if (access == ZL_WRITE && chunk->whole != chunk->weights) {
    const zl_range own = zl_member_within(member, zl_chunk_portion(chunk));
    zl_store(scope, zl_chunk_view(scope, chunk, chunk->weights, own),
             zl_chunk_view(scope, chunk, chunk->whole, own), false);
  }
  if (access == ZL_WRITE) zl_master_follow(scope, member);
  if (chunk->group->scheduler && chunk->group->in_pass && member->state == ZL_HOLD)
    member->state = ZL_HOLD_AFTER_BACKWARD;
  member->pins--;
  add_users(scope, chunk, -1);
  zl_chunk_check(chunk);
}

void zl_fetcher_hint(zl_scope *scope, zl_parameter *parameter, bool wanted) {
  zl_chunk *chunk = parameter->members[0].chunk;
  if (parameter->slab_count > 1) return;
  chunk->hints = zl_max(0, chunk->hints + (wanted ? 1 : -1));
  tell_scheduler(scope, chunk);
  if (!wanted) return;
  note_turn(chunk);
  gather_if_room(scope, chunk, 0);
}

void zl_fetcher_withhold(const zl_parameter *parameter, bool withheld) {
  for (int64_t slab = 0; slab < parameter->slab_count; slab++) {
    zl_chunk *chunk = parameter->members[slab].chunk;
    if (!chunk) continue;
    chunk->withheld = withheld;
    zl_buffer_withhold(chunk->weights->storage->buffer, ZL_BY_ROUTING, withheld);
  }
}

static void set_kept(zl_scope *scope, zl_parameter *parameter, bool kept) {
  if (parameter->kept == kept) return;
  parameter->kept = kept;
  for (int64_t slab = 0; slab < parameter->slab_count; slab++)
    add_users(scope, parameter->members[slab].chunk, kept ? 1 : -1);
}

void zl_fetcher_keep(zl_scope *scope, zl_parameter *parameter, bool kept) {
  zl_parameter_require_placed(scope, parameter);
  if (!zl_ok(scope)) return;
  set_kept(scope, parameter, kept);
  for (int64_t slab = 0; slab < parameter->slab_count && zl_ok(scope); slab++) {
    if (kept) {
      zl_fetcher_access(scope, parameter->members[slab].chunk);
    } else {
      zl_fetcher_let_go(scope, parameter->members[slab].chunk);
    }
  }
  if (!zl_ok(scope)) set_kept(scope, parameter, false);
}

void zl_fetcher_transition(zl_scope *scope, zl_parameter *parameter, zl_state to) {
  static const bool legal[ZL_STATE_COUNT][ZL_STATE_COUNT] = {
      [ZL_FREE] = {[ZL_HOLD] = true, [ZL_COMPUTE] = true},
      [ZL_HOLD] = {[ZL_FREE] = true, [ZL_COMPUTE] = true},
      [ZL_COMPUTE] = {[ZL_HOLD] = true, [ZL_HOLD_AFTER_BACKWARD] = true},
      [ZL_HOLD_AFTER_BACKWARD] = {[ZL_COMPUTE] = true, [ZL_READY_FOR_REDUCE] = true},
      [ZL_READY_FOR_REDUCE] = {[ZL_HOLD] = true},
  };
  const zl_state from = zl_parameter_state(parameter);
  zl_parameter_require_placed(scope, parameter);
  if (from != to && !legal[from][to])
    zl_refuse(scope, "%s cannot move from %s to %s", parameter->name.chars, zl_state_names[from],
              zl_state_names[to]);
  if (!zl_ok(scope)) return;
  for (int64_t slab = 0; slab < parameter->slab_count; slab++)
    zl_fetcher_rest(scope, &parameter->members[slab], to);
}

void zl_fetcher_require_idle(zl_scope *scope, const zl_chunk *chunk, const char *verb) {
  for (int64_t i = 0; i < chunk->members.count; i++) {
    const zl_member *member = chunk->members.items[i];
    if (member->pins == 0 && member->state != ZL_COMPUTE) continue;
    zl_refuse(scope, "cannot %s chunk %lld while %s is in compute", verb, (long long)chunk->id,
              member->parameter->name.chars);
  }
}

void zl_fetcher_attach(zl_scope *scope, zl_chunk_group *group, zl_scheduler *scheduler) {
  if (group->scheduler) {
    scheduler->release(scheduler);
    zl_refuse(scope, "this chunk group already has a fetcher");
    return;
  }
  group->scheduler = scheduler;
  zl_fetcher_clear_hints(scope, group);
}
