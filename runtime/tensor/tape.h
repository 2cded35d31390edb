// The tape: a node for each recorded op, with what its backward needs.
// It saves views and versions, never addresses.
#pragma once

#include "tensor/tensor.h"

// Where one tensor's gradient collects during a backward pass.
typedef struct zl_sink {
  zl_shape shape;
  zl_dtype dtype; // that of a node's result; a leaf's gradient is always float32
  zl_tensor *gradient;
  bool owned;      // nothing else sees the gradient, so it may be written in place
  int64_t written; // slabs are written in order; this many hold a value
  // Of a node's result that has only been given slices so far: the rest holds nothing yet.
  bool partial;
  int dim;
  zl_range given;
  // Of a leaf:
  zl_tensor *leaf;
  const zl_pass *pass;
  struct zl_sink *earlier, *later; // those of a wave's other passes; the first until it is added
  bool finished;
  int64_t uses;     // by nodes that have not run yet
  int64_t unscaled; // slabs divided by the loss scale
  int64_t done;     // slabs handed to the leaf's source
} zl_sink;

// One input. It leads to a node's result, to a leaf, or nowhere if no gradient is wanted.
typedef struct zl_edge {
  zl_node *node;
  int output;
  zl_tensor *leaf;
  zl_sink *sink; // the leaf's, during backward
  zl_shape shape;
} zl_edge;

typedef struct zl_saved {
  zl_tensor *tensor;
  uint64_t version;
  struct zl_segment *segment; // if set, the tensor was dropped, and this can recompute it
  int64_t slot;
  bool spent;
} zl_saved;

// Gives each wanted input its gradient. `gradients` has one for each result.
typedef void zl_backward(zl_scope *scope, zl_node *node, zl_tensor *const *gradients);

struct zl_node {
  int64_t references;
  zl_runtime *runtime;
  uint64_t born;
  char name[40];
  zl_backward *backward;
  zl_callback *callback; // for a backward written by the user
  void *state;           // the backward's own bytes
  zl_span *span;
  int64_t stretch; // of its micro-batch
  int input_count, output_count;
  zl_edge *inputs;
  zl_sink *outputs;
  ZL_ARRAY(zl_saved) saved;
  const zl_pass *pass; // that has it now, or NULL
  bool retained;       // for another after that
  zl_node *next_released;
};

// A stretch of the tape, such as one call of a module, with callbacks for when backward passes it.
struct zl_span {
  int64_t references;
  zl_span *outer;
  int depth;
  zl_callback *enter, *leave;
};

// Whether an op on these tensors, which may be NULL, belongs on the tape.
bool zl_tape_wants(const zl_runtime *runtime, zl_tensor *const *inputs, int count);

// The caller owns one reference.
zl_node *zl_node_create(zl_scope *scope, const char *name, zl_backward *backward,
                        zl_tensor *const *inputs, int input_count, int output_count,
                        size_t state_size);
// NULL is harmless.
void zl_node_release(zl_node *node);

// Makes a new tensor or view the node's result. One that is not floating gets no gradient.
void zl_node_attach(zl_node *node, int output, zl_tensor *tensor);

static inline bool zl_wants(const zl_node *node, int input) {
  return node && input < node->input_count &&
         (node->inputs[input].node || node->inputs[input].leaf);
}

// Saves the next tensor for backward; a NULL one only takes up its position. Without a node it
// does nothing.
void zl_save(zl_scope *scope, zl_node *node, zl_tensor *tensor);
// Recomputes the tensor if it was dropped, and refuses it if it has been written since.
zl_tensor *zl_load(zl_scope *scope, zl_node *node, int64_t position);
// Frees a saved tensor that this pass is done with.
void zl_forget(zl_node *node, int64_t position);
// Refuses a node that zl_load is already known to refuse.
void zl_node_check_saved(zl_scope *scope, const zl_node *node);

// A new context, whose ops belong to a new span. That takes over the callbacks.
zl_context *zl_span_begin(zl_scope *scope, zl_callback *enter, zl_callback *leave);
// NULL is harmless to these two.
zl_span *zl_span_retain(zl_span *span);
void zl_span_release(zl_span *span);
