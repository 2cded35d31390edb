#include "base/fault.h"

#include <errno.h>
#include <stddef.h>

const char *const zl_gate_names[] = {"none", "allocate", "read", "write", "fsync", "rename", NULL};
_Atomic zl_gate zl_armed_gate;

static _Atomic int64_t calls, failing_call;

int64_t zl_fault_arm(zl_gate gate, int64_t nth) {
  zl_armed_gate = ZL_GATE_NONE;
  const int64_t before = atomic_exchange(&calls, 0);
  failing_call = nth;
  zl_armed_gate = gate;
  return before;
}

bool zl_fault_count(zl_gate gate) {
  if (++calls != failing_call) return false;
  errno = gate == ZL_GATE_ALLOCATE ? ENOMEM : gate == ZL_GATE_WRITE ? ENOSPC : EIO;
  return true;
}
