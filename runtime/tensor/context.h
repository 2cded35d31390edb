// What an op takes from the code around it: whether it is recorded, the module calls and the
// recomputed segment that it is inside, and its micro-batch with that one's random numbers.
//
// A context starts as a copy of the one that it is entered from, and keeps that one alive. So it
// can be put aside, as with a coroutine that has yielded, while others come and go.
#pragma once

#include "backend/random.h"
#include "comm/comm.h"

typedef struct zl_random {
  uint64_t seed;
  uint64_t draws;                      // made outside micro-batches, and the same on every rank
  uint64_t step, micro_batch, ordinal; // what dropout, and any draw in a micro-batch, is keyed by
  uint64_t dealt, evaluated; // micro-batches trained on in this step, and evaluated so far
  bool in_micro_batch;
  int replica; // stands for the micro-batch outside any: the same on ranks that share their samples
} zl_random;

// One round of z.accumulate: the group's first `contributors` ranks have a micro-batch.
typedef struct zl_round {
  zl_group *group; // NULL outside z.accumulate, where gradients are averaged over ranks
  int contributors;
  bool last;
} zl_round;

typedef struct zl_micro_batch {
  zl_round round;
  bool in_wave;    // with others
  int64_t stretch; // how often it has given way to them
  int64_t index;   // in z.accumulate's list, from 1
  uint64_t born;   // on the runtime's clock
} zl_micro_batch;

// One run of a recomputed segment: see recompute.h.
typedef struct zl_segment_run {
  struct zl_segment_run *outer;
  struct zl_segment *segment;
  bool replay;
  int64_t saves, draws;
  uint64_t began; // of a replay, on the runtime's clock
} zl_segment_run;

typedef struct zl_context zl_context;
struct zl_context {
  int64_t references;
  zl_context *outer;
  int depth;
  bool recording;
  int64_t mode; // means something only to the front end; a segment is replayed in its first one
  struct zl_span *span;
  // Each of these is in `own`, of this context or an outer one.
  zl_random *random;
  zl_micro_batch *micro_batch; // all zeros outside any
  zl_segment_run *segment_run; // or NULL
  struct {
    zl_random random;
    zl_micro_batch micro_batch;
    zl_segment_run segment_run;
  } own;
};

// The outermost one, which must not move afterwards.
void zl_context_init(zl_context *context);

// A copy of `outer` for the caller to change. The caller owns one reference.
zl_status zl_context_create(zl_context *outer, zl_context **context);
zl_context *zl_context_retain(zl_context *context);
// NULL is harmless.
void zl_context_release(zl_context *context);
