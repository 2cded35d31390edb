// The runtime: everything that one Lua state's tensors share.
#pragma once

#include <limits.h>

#include "backend/module.h"
#include "comm/comm.h"
#include "dry/machine.h"
#include "memory/memory.h"
#include "memory/trace.h"
#include "tensor/context.h"

typedef struct zl_runtime zl_runtime;
typedef struct zl_tensor zl_tensor;
typedef struct zl_scope zl_scope;
typedef struct zl_node zl_node;
typedef struct zl_span zl_span;

// What the layers after the tape know of the backward pass that is running.
typedef struct zl_pass {
  uint64_t number; // no other has it
  double scale;    // the loss scale, or 1
  zl_round round;
} zl_pass;

// The micro-batches of a wave take turns at one stretch of the model, and then at the next.
typedef struct zl_turn {
  int64_t stretch; // counts them all
  bool more_follow;
  bool is_shared; // whether the stretch has other turns
} zl_turn;

typedef struct zl_panels zl_panels;

struct zl_op;
struct zl_attributes;

// Collectives on tensors so far, and the bytes that this rank sent in them.
typedef struct zl_traffic {
  int64_t all_reduces, all_gathers, all_to_alls, bytes_sent;
} zl_traffic;

struct zl_runtime {
  // These four are the dry machine's in a dry run. Without a device, each pair is one object.
  zl_backend *backend, *host;
  zl_memory *memory, *ram;
  zl_memory *real_ram; // in a dry run too, for parsers
  zl_comm *comm;
  zl_disk *disk;

  bool owns_process; // as zl_host has it
  bool device_chosen;
  char module_path[PATH_MAX];
  zl_module_host module_host;
  zl_backend *device; // NULL until it is opened
  zl_memory *device_memory;

  zl_dry dry;
  zl_memory *dry_memory, *dry_ram;

  uint64_t clock; // orders the births of storages and tape nodes, and writes
  zl_context outermost;
  zl_context *context; // the caller's, which the binding sets before each call
  zl_pass *pass;       // NULL outside backward
  zl_turn turn;
  zl_panels *panels;   // of the weights of this stretch
  bool meta;           // new initializers are kept instead of run
  const char *advisor; // the kind of callback now running, if it may not run ops
  zl_iterations iterations;
  int64_t test_grain;  // unless it is 0, the elements in a slab, a tile and a page
  double loss_scale;   // for float16; the optimizer moves it
  int64_t clean_steps; // since it last moved

  // How the dispatcher reaches dist/, which sets it before it tiles any tensor.
  zl_tensor *(*apply_to_tiles)(zl_scope *scope, const struct zl_op *op,
                               struct zl_attributes attributes, zl_tensor *const *inputs,
                               int count);
  zl_traffic traffic;
  bool has_stopped; // its streams, whose events are then gone
  int64_t launches[ZL_KERNEL_COUNT];
  zl_profile profile;
  const char *running; // the outermost op, or in backward the node, for the profile

  ZL_ARRAY(zl_tensor *) temporaries; // see scope.h
  int64_t live_tensors, live_nodes;
  int64_t lent_tensors; // to a host program
};

static inline zl_grain zl_grain_of(const zl_runtime *runtime) {
  zl_grain grain = runtime->backend->grain;
  if (runtime->test_grain) grain.slab = grain.tile = grain.page = runtime->test_grain;
  return grain;
}

// Whether it is inside backward, z.accumulate or z.recompute.
static inline bool zl_runtime_is_midway(const zl_runtime *runtime) {
  return runtime->pass || runtime->context->micro_batch->round.group ||
         runtime->context->segment_run;
}

// Collective. `communicator` is as for zl_mpi_open.
zl_status zl_runtime_open(const void *communicator, zl_runtime **runtime);
// Ends its work and its use of MPI. Call with no tensor alive. Pinned buffers keep their bytes.
void zl_runtime_stop(zl_runtime *runtime);
// Call after that, with no buffer alive.
void zl_runtime_close(zl_runtime *runtime);

// "cpu" or "cuda", while no tensor is alive.
zl_status zl_runtime_set_device(zl_runtime *runtime, const char *name);
// Unless a device has been set: a GPU if there is one that works, and else the CPU.
void zl_runtime_choose_device(zl_runtime *runtime);

// Waits for all submitted work.
zl_status zl_runtime_synchronize(zl_runtime *runtime);

// This rank's share of the memory that its host and its cgroup have free, with what it has already.
int64_t zl_runtime_fair_budget(const zl_runtime *runtime);

// What a dry run puts back when it ends.
typedef struct zl_dry_run {
  zl_backend *backend, *host;
  zl_memory *memory, *ram;
  zl_random random;
  zl_iterations iterations;
  double loss_scale;
  int64_t clean_steps;
} zl_dry_run;

// Until it ends, the runtime is rank 0 of `ranks` on the dry machine, and communicates nothing.
zl_status zl_dry_run_begin(zl_runtime *runtime, zl_dry_run *run, int ranks,
                           const zl_dry_rates *rates);
void zl_dry_run_end(zl_runtime *runtime, const zl_dry_run *run);

// The user's code, as the runtime calls it. Results are NULL or belong to the scope.
typedef struct zl_callback zl_callback;
struct zl_callback {
  void (*call)(zl_callback *callback, zl_scope *scope, zl_tensor *const *arguments,
               int argument_count, zl_tensor **results, int result_count);
  void (*release)(zl_callback *callback);
  // Of a gradient hook. While it is not held, only its leaf's handle keeps the user's code alive.
  void (*hold)(zl_callback *callback, bool held);
};

static inline void zl_callback_release(zl_callback *callback) {
  if (callback) callback->release(callback);
}
