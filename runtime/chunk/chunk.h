// Chunks, the parameters in them, and the chunk group that owns both.
//
// A chunk packs slabs of parameters end to end, and each rank owns one *share* of it. The ranks
// form one or more *replicas*, and each rank of a replica has one *portion*, which holds its share
// and those of its counterparts in the other replicas. With one replica, the two are the same.
//
// The stage says how much of each array a rank keeps: its share of the optimizer's state from 1,
// and of the gradient from 2, and its portion of the weights from 3. An array is stale once only
// the rank's own share has been brought up to date, and is then gathered in place before it is
// read.
//
// All that decides a collective here follows from the sequence of ops, and so is the same on every
// rank. The exception is whether a parameter got a gradient, which the ranks agree on before use.
//
// A chunk's weights and its gradient each go through states of their own:
//
//   scattered  no `whole`                        -> gathered (zl_chunk_gather), owing (a step)
//   gathered   `whole` has the newest weights    -> scattered (zl_chunk_drop), owing (a step)
//   owing      no `whole`; `owed` has an update  -> scattered (zl_update_settle)
//
//   clear      no `gradient`                     -> open (zl_reduce_begin)
//   open       each pass fills one of `blocks`   -> travelling (zl_chunk_reduce), a block at a
//                                                   time; or as before if a pass fails
//   travelling among the group's `reduces`       -> summed (add_parts)
//   summed     `gradient` has the sum so far     -> open again, or clear (zl_chunk_clear_gradients)
//
// In every state, as zl_chunk_check asserts after each move in a sanitized build:
//
//   - a gathered chunk owes nothing and is not stale, and only one that nothing uses is releasable
//   - `users` counts its members' pins, those that rest in compute and those that the user keeps
//   - the pool's blocks in use are the public ones of the gathered chunks; a wave may overdraw it
//   - blocks are in the order of their passes
//   - only a summed gradient is stale
#pragma once

#include "chunk/pool.h"
#include "chunk/scheduler.h"
#include "tensor/pages.h"

// A slab is in `compute` while an op has it. Otherwise it rests in one of these.
typedef enum zl_state {
  ZL_FREE,                // its chunk is not gathered
  ZL_HOLD,                // gathered, by zl_chunk_gather
  ZL_COMPUTE,             // rested in only by hand
  ZL_HOLD_AFTER_BACKWARD, // backward has used it, and will again or is not done with its gradient
  ZL_READY_FOR_REDUCE,    // its local gradient is complete; the reduce moves it on
  ZL_STATE_COUNT,
} zl_state;

extern const char *const zl_state_names[ZL_STATE_COUNT + 1];

typedef struct zl_chunk zl_chunk;
typedef struct zl_chunk_group zl_chunk_group;
typedef struct zl_parameter zl_parameter;

// One slab in its chunk.
typedef struct zl_member {
  zl_parameter *parameter;
  zl_chunk *chunk; // NULL until it is placed
  int64_t index;   // among the chunk's members
  int64_t offset, count;
  int pins;
  zl_state state;
} zl_member;

struct zl_parameter {
  zl_source weights, gradients;
  zl_chunk_group *group;
  zl_storage *storage; // NULL once the parameter is gone; its place in the chunk stays
  zl_text name;
  zl_shape shape;
  uint64_t identity;
  bool has_gradient;
  bool kept; // gathered by the user
  int64_t slab_count, placed;
  zl_member members[];
};

// A chunk's local gradient in one backward pass.
typedef struct zl_block {
  struct zl_block *next;
  zl_pass pass;
  zl_tensor *values; // NULL until it is first written
  int64_t expected;  // members whose gradient the pass has yet to complete
  int64_t members;   // that the chunk had
  bool written[];
} zl_block;

struct zl_chunk {
  zl_chunk_group *group;
  int64_t id;           // from 1
  zl_dtype dtype;       // what ops see
  zl_dtype given_dtype; // what its parameters had before they were placed
  int64_t size, used;   // in elements; the size is a multiple of the ranks
  bool fused;
  bool trains; // some member required a gradient when it was placed
  ZL_ARRAY(zl_member *) members;

  zl_tensor *weights;
  zl_tensor *master; // float32, for the share that this rank updates, if the weights are halves
  bool weights_stale;
  struct zl_update *owed; // settled before the weights are next read or written
  zl_tensor *whole;       // NULL unless gathered; may be `weights` itself

  int64_t users;      // members in compute or kept, any of which holds it gathered
  int64_t hints;      // modules that would like it kept
  uint64_t first_use; // by an op, on the runtime's clock
  int64_t wanted_in;  // the stretch of a wave in which a later micro-batch will use it too
  bool withheld;      // from prefetching, as an expert's is until it has been chosen
  bool releasable;    // as the scheduler was last told

  zl_block *blocks;    // of the passes that have reached it since its last reduce, in their order
  zl_tensor *gradient; // the sum of the reduced blocks, or NULL
  bool gradient_stale;
  zl_tensor *subtotal; // unordered: a replica's own sum of the portion, yet to join the others'
  zl_tensor *squares;  // for each member, the exact sum of squares of its share of that, or NULL

  int64_t mark; // free for an optimizer to use within one call
};

// A reduce whose pieces are on their way.
typedef struct zl_reduce {
  zl_chunk *chunk;
  zl_tensor *parts;
  zl_tensor *own;   // this rank's part, if the others' came without it
  int own_place;    // among them
  int contributors; // the first so many ranks' parts count
  int divisor;
  bool is_subtotal;
  zl_round round;
} zl_reduce;

typedef struct zl_chunk_stats {
  int64_t gathers, prefetched, evictions, reduces;
} zl_chunk_stats;

struct zl_chunk_group {
  int64_t references;
  zl_runtime *runtime;
  zl_group *process_group;
  zl_ranks ranks;
  int replicas;
  zl_group *replica, *counterparts; // this rank's
  int stage;
  zl_dtype precision;   // what float32 parameters become
  bool ordered;         // or else gradients are summed as is fastest
  bool streams_updates; // through a device, when their state is not all on it
  zl_pool *pool;
  ZL_ARRAY(zl_chunk *) chunks;
  ZL_ARRAY(zl_parameter *) parameters;

  zl_scheduler *scheduler;     // NULL while the group is driven by hand
  zl_trace trace;              // of chunk ids
  ZL_ARRAY(zl_reduce) reduces; // oldest first
  bool in_pass;
  bool agreed; // on every parameter's has_gradient
  zl_chunk_stats stats;
  // The master last read whole, so that a chunk's members share a gather.
  struct {
    zl_tensor *whole;
    const zl_chunk *chunk;
  } gathered;
};

static inline zl_range zl_chunk_share_of(const zl_chunk *chunk, int rank) {
  const zl_chunk_group *group = chunk->group;
  const int64_t count = chunk->size / group->ranks.size;
  return (zl_range){zl_share_of_rank(rank, group->ranks.size, group->replicas) * count, count};
}

static inline zl_range zl_chunk_share(const zl_chunk *chunk) {
  return zl_chunk_share_of(chunk, chunk->group->ranks.rank);
}

static inline zl_range zl_chunk_portion(const zl_chunk *chunk) {
  const int size = chunk->group->ranks.size / chunk->group->replicas;
  return (zl_range){chunk->group->ranks.rank % size * (chunk->size / size), chunk->size / size};
}

enum { ZL_STAGE_OF_STATE = 1, ZL_STAGE_OF_GRADIENT = 2, ZL_STAGE_OF_WEIGHTS = 3 };

// What this rank keeps of an array that is sharded from `stage` on.
static inline zl_range zl_chunk_extent(const zl_chunk *chunk, int stage) {
  if (chunk->group->stage < stage) return (zl_range){0, chunk->size};
  return stage == ZL_STAGE_OF_WEIGHTS ? zl_chunk_portion(chunk) : zl_chunk_share(chunk);
}

static inline zl_range zl_member_within(const zl_member *member, zl_range range) {
  return zl_range_within((zl_range){member->offset, member->count}, range);
}

// Views a range in one of the chunk's arrays: a whole one, a portion or a share.
zl_tensor *zl_chunk_view(zl_scope *scope, const zl_chunk *chunk, const zl_tensor *array,
                         zl_range range);
// A new array for the chunk. `role` is for its name, as in "replica of".
zl_tensor *zl_chunk_array(zl_scope *scope, const zl_chunk *chunk, const char *role, zl_kind kind,
                          zl_dtype dtype, int64_t count);
// One of float32 that is summed or updated a page at a time: see tensor/pages.h.
zl_tensor *zl_chunk_pages(zl_scope *scope, const zl_chunk *chunk, const char *role, zl_kind kind,
                          int64_t length, int copies);
// One that lasts only for a use or a pass, and so has no home.
zl_tensor *zl_chunk_temporary(zl_scope *scope, const zl_chunk *chunk, const char *role,
                              zl_kind kind, zl_dtype dtype);
// Fills what this rank keeps of a member in an array, which may be NULL, that is sharded from
// `stage` on. The member's values are those of the tensor from element `first` on.
void zl_member_fill(zl_scope *scope, const zl_member *member, zl_tensor *array, int stage,
                    zl_tensor *values, int64_t first);
// Stores a reference to `tensor`, which may be NULL, in place of the one there.
void zl_chunk_keep(zl_tensor **field, zl_tensor *tensor);

// "verb chunk 3 (blocks.1.weight and 2 more)"
zl_text zl_chunk_purpose(const zl_chunk *chunk, const char *verb);

static inline bool zl_chunk_takes_public_block(const zl_chunk *chunk) {
  return !chunk->fused && chunk->group->stage >= ZL_STAGE_OF_WEIGHTS;
}

// Starts filling `whole`, which may be `array`, with each rank's share of that. A share goes to
// another replica once, and not once for each of its ranks.
void zl_chunk_gather_shares(zl_scope *scope, const zl_chunk *chunk, const zl_tensor *array,
                            zl_tensor *whole, const char *verb);
// Starts gathering the weights. The caller has seen to a block.
void zl_chunk_gather(zl_scope *scope, zl_chunk *chunk);
void zl_chunk_drop(zl_chunk *chunk);
void zl_chunk_group_release(zl_chunk_group *group);
// Does nothing if it has none.
void zl_chunk_free_first_block(zl_chunk *chunk);
void zl_chunk_check(const zl_chunk *chunk);

// NULL unless the tensor is a parameter with a slab in some chunk.
zl_parameter *zl_parameter_of(const zl_tensor *tensor);
// Of any tensor. For a sharded parameter, the ranks agree on it after zl_gradients_finish.
bool zl_has_gradient(const zl_tensor *tensor);
zl_state zl_parameter_state(const zl_parameter *parameter);
// Refuses a parameter that has a slab in no chunk.
void zl_parameter_require_placed(zl_scope *scope, const zl_parameter *parameter);
