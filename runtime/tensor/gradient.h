// How a node's backward hands gradients to its inputs. Each call is for a wanted input.
#pragma once

#include "tensor/tape.h"

// Adds a gradient of the input's shape. It may be a view, and is not written to.
void zl_give(zl_scope *scope, zl_node *node, int input, zl_tensor *gradient);

// Adds the gradient of the input's slice from `start` along `dim`. Slices that follow each other
// need no zeros beneath them, and no copy if they already lie side by side.
void zl_give_slice(zl_scope *scope, zl_node *node, int input, int dim, int64_t start,
                   zl_tensor *gradient);

// Where a kernel should put the input's gradient, in `dtype` or float32: if it can, straight into
// the sum so far. A kernel that can add passes `accumulate`, and adds if that is set.
// zl_gradient_written must follow.
zl_tensor *zl_gradient_target(zl_scope *scope, zl_node *node, int input, zl_dtype dtype,
                              bool *accumulate);
void zl_gradient_written(zl_scope *scope, zl_node *node, int input, zl_tensor *target);

// The backward of a node whose result is its input.
void zl_pass_on(zl_scope *scope, zl_node *node, zl_tensor *const *gradients);

// The input's whole gradient so far, contiguous and zero at first, for the caller to add to.
// If `wide`, it is float32.
zl_tensor *zl_gradient(zl_scope *scope, zl_node *node, int input, bool wide);

// One slab of it in float32, for a kernel to write straight into: added to if `*accumulate`, else
// overwritten. The caller takes every slab in order, and says when each is written, so that it can
// be reduced.
zl_tensor *zl_gradient_slab(zl_scope *scope, zl_node *node, int input, int64_t slab,
                            bool *accumulate);
void zl_gradient_slab_written(zl_scope *scope, zl_node *node, int input, int64_t slab);

// For the backward pass itself.
void zl_sink_add(zl_scope *scope, zl_sink *sink, zl_tensor *gradient);
// Zeroes what no slice has reached.
void zl_sink_complete(zl_scope *scope, zl_sink *sink);
// Runs a leaf's hook on its complete gradient, and hands that to its source or, after those
// of earlier passes, adds it to its grad.
void zl_sink_finish(zl_scope *scope, zl_sink *sink);
void zl_sink_clear(zl_sink *sink);
