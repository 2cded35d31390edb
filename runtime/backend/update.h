// Optimizer steps per element. Only IEEE + - * / and sqrt touch an element, so every back end
// that compiles this without fused multiply-adds gets the same bits.
#pragma once

#include <math.h>
#include <string.h>

#include "backend/kernel.h"
#include "backend/portable.h"

// A rule's factors, rounded once. The host works them out.
typedef struct zl_update_factors {
  float gradient_scale, lr, weight_decay, beta1, beta2, eps;
  float shrink, mean_rate, variance_rate, step_size, deviation_scale; // AdamW's
  bool nesterov;
} zl_update_factors;

static inline zl_update_factors zl_sgd_factors(const zl_update_rule *rule) {
  zl_update_factors factors;
  memset(&factors, 0, sizeof factors);
  factors.gradient_scale = (float)rule->gradient_scale;
  factors.lr = (float)rule->lr;
  factors.weight_decay = (float)rule->weight_decay;
  factors.beta1 = (float)rule->beta1;
  factors.nesterov = rule->nesterov;
  return factors;
}

static inline zl_update_factors zl_adamw_factors(const zl_update_rule *rule) {
  zl_update_factors factors;
  memset(&factors, 0, sizeof factors);
  factors.gradient_scale = (float)rule->gradient_scale;
  factors.beta2 = (float)rule->beta2;
  factors.eps = (float)rule->eps;
  factors.shrink = (float)(1 - rule->lr * rule->weight_decay);
  factors.mean_rate = (float)(1 - rule->beta1);
  factors.variance_rate = (float)(1 - rule->beta2);
  factors.step_size = (float)(rule->lr / (1 - pow(rule->beta1, (double)rule->step)));
  factors.deviation_scale = (float)(1 / sqrt(1 - pow(rule->beta2, (double)rule->step)));
  return factors;
}

// An element's weight and state. SGD keeps its momentum in `mean`.
typedef struct zl_update_element {
  float weight, mean, variance;
} zl_update_element;

ZL_PORTABLE zl_update_element zl_adamw_step(const zl_update_factors *factors, float weight,
                                            float mean, float variance, float gradient) {
  gradient *= factors->gradient_scale;
  mean += factors->mean_rate * (gradient - mean);
  variance = variance * factors->beta2 + factors->variance_rate * gradient * gradient;
  float deviation = sqrtf(variance) * factors->deviation_scale + factors->eps;
  zl_update_element next = {weight * factors->shrink - factors->step_size * mean / deviation, mean,
                            variance};
  return next;
}

// Without momentum, pass 0 for it.
ZL_PORTABLE zl_update_element zl_sgd_step(const zl_update_factors *factors, float weight,
                                          float momentum, float gradient) {
  gradient = gradient * factors->gradient_scale + factors->weight_decay * weight;
  momentum = momentum * factors->beta1 + gradient;
  float direction = factors->nesterov ? gradient + factors->beta1 * momentum : momentum;
  zl_update_element next = {weight - factors->lr * direction, momentum, 0};
  return next;
}
