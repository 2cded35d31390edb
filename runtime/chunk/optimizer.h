// The optimizer step, on sharded and plain parameters. A rank updates what it keeps state for.
#pragma once

#include "tensor/tensor.h"

typedef struct zl_optimizer zl_optimizer;

// `rule` gives the betas, eps and Nesterov.
zl_status zl_optimizer_create(zl_kernel kernel, const zl_update_rule *rule,
                              zl_optimizer **optimizer);
void zl_optimizer_release(zl_optimizer *optimizer);

// `group` indexes the rates that each step is given. The caller adds no parameter twice.
zl_status zl_optimizer_add(zl_optimizer *optimizer, zl_tensor *parameter, int group);

typedef struct zl_rates {
  double lr, weight_decay;
} zl_rates;

typedef struct zl_step_result {
  double norm;
  int64_t not_finite; // the first parameter with such a gradient, which skips the step; or -1
} zl_step_result;

// The parts of a step, all collective. A skipped step has no update, and an open rule has its own.
zl_step_result zl_optimizer_measure(zl_scope *scope, zl_optimizer *optimizer);
void zl_optimizer_update(zl_scope *scope, zl_optimizer *optimizer, const zl_rates *rates,
                         int group_count, double gradient_scale);
void zl_optimizer_finish(zl_scope *scope, zl_optimizer *optimizer);

// Collective. Clears the gradients, as finishing a step does.
void zl_optimizer_zero_grad(zl_scope *scope, zl_optimizer *optimizer);

// For checkpoints. Parameters count from 0 in the order they were added.
int64_t zl_optimizer_count(const zl_optimizer *optimizer);
int zl_optimizer_moments(const zl_optimizer *optimizer);
// The updates that a parameter has had. With none, its moments are undefined.
int64_t *zl_optimizer_steps(zl_optimizer *optimizer, int64_t index);
// What lies in this rank's share of a slab. A parameter that is not sharded is one piece.
zl_tensor *zl_optimizer_moment(zl_scope *scope, zl_optimizer *optimizer, int64_t index, int moment,
                               int64_t slab);
// From a meta tensor, of which each rank makes only its share.
void zl_optimizer_restore(zl_scope *scope, zl_optimizer *optimizer, int64_t index, int moment,
                          zl_tensor *values);
