#pragma once

#include "memory/trace.h"

enum { ZL_LOOKAHEAD = 8 };

// Gives advice on chunks, by id. It hears of each that becomes, or stops being, releasable.
typedef struct zl_scheduler zl_scheduler;
struct zl_scheduler {
  zl_status (*notify)(zl_scheduler *scheduler, int64_t id, bool releasable);
  // Leaves `*id` 0 if it has no victim.
  zl_status (*victim)(zl_scheduler *scheduler, zl_trace *trace, int64_t *id);
  // Replaces the upcoming chunks, at most ZL_LOOKAHEAD, with those to gather now.
  zl_status (*prefetch)(zl_scheduler *scheduler, int64_t *ids, int *count);
  void (*release)(zl_scheduler *scheduler);
};
