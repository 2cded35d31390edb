// How a tensor is laid out over a process group. The tensor itself holds only this rank's tile, and
// its gradient is laid out likewise. Only dist/ gives a spec any meaning.
#pragma once

#include "backend/view.h"
#include "comm/comm.h"

// All zeros is replicated, in no particular group.
typedef struct zl_spec {
  zl_group *group;
  int count; // of dims that are cut; the first is the most significant digit of a rank
  int dims[ZL_MAX_DIMS], parts[ZL_MAX_DIMS];
  // Both only with one dim. It may be this many equal sections, each cut by itself, as q, k and v
  // are in one matrix. And its tiles may differ in size by one, as a vocabulary's must.
  int sections;
  bool uneven;
  zl_shape whole; // of the tensor that it is on
} zl_spec;

// Whether they cut the same dims alike in the same group.
static inline bool zl_spec_equal(const zl_spec *a, const zl_spec *b) {
  bool equal =
      a->group == b->group && a->count == b->count && (a->count == 0 || a->sections == b->sections);
  for (int i = 0; i < a->count && equal; i++)
    equal = a->dims[i] == b->dims[i] && a->parts[i] == b->parts[i];
  return equal;
}
