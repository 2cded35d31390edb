// A placement policy: advice on where this rank keeps its own buffers. Times count uses.
#pragma once

#include "memory/memory.h"

typedef struct zl_candidate {
  int64_t id, bytes;
  const char *name;
  zl_kind kind;
  zl_tier tier;
  bool dirty;
  int64_t last_use, next_use; // the second is ZL_NEVER if unknown
  bool changed;               // since the policy last cleared this
  int note;                   // the policy's own, 0 at first; see `forget`
  double score;               // its own too
} zl_candidate;

typedef struct zl_request {
  zl_tier tier;
  int64_t bytes, free, capacity;
  int64_t now, iteration_end; // the second is ZL_NEVER in warm-up
  bool warmup;
  int64_t other_growth; // of all but model data, until the next use is over
} zl_request;

// Only `victims`, `forget` and `release` must be set.
struct zl_policy {
  const char *name;
  // Leaves in the list those that may go, best first: none, one, or as many as it can rank.
  zl_status (*victims)(zl_policy *policy, zl_candidate **candidates, int *count,
                       const zl_request *request);
  // Leaves in the list those to bring in, most urgent first.
  zl_status (*prefetch)(zl_policy *policy, zl_candidate **upcoming, int *count,
                        const zl_request *request);
  // How many bytes to keep free beyond the request.
  zl_status (*room)(zl_policy *policy, const zl_request *request, int64_t *bytes);
  // Asked once for each buffer of model data, after its first use.
  zl_status (*home)(zl_policy *policy, zl_candidate *candidate, zl_tier *tier);
  zl_status (*after_use)(zl_policy *policy, zl_candidate *candidate, bool *evict);
  // A candidate with a note is gone, or is no longer this policy's.
  void (*forget)(zl_policy *policy, zl_candidate *candidate);
  void (*release)(zl_policy *policy);
};
