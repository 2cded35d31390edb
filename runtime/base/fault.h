// Faults on purpose, for the specs. Every allocation, read, write, fsync and rename passes a gate,
// and one gate at a time can be armed to fail its Nth call. That holds for the whole process, since
// the gates are passed on any thread, and by code that has no runtime.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef enum zl_gate {
  ZL_GATE_NONE,
  ZL_GATE_ALLOCATE,
  ZL_GATE_READ,
  ZL_GATE_WRITE,
  ZL_GATE_FSYNC,
  ZL_GATE_RENAME,
} zl_gate;

extern const char *const zl_gate_names[]; // ends with NULL
extern _Atomic zl_gate zl_armed_gate;

// Makes the gate's `nth` call from now fail, counting from 1; 0 only counts. Returns how many calls
// the gate that was armed before has had.
int64_t zl_fault_arm(zl_gate gate, int64_t nth);

bool zl_fault_count(zl_gate gate);

// Whether this call must fail, in which case errno is set as the system would.
static inline bool zl_gate_fails(zl_gate gate) {
  return atomic_load_explicit(&zl_armed_gate, memory_order_relaxed) == gate && zl_fault_count(gate);
}
