// What the maps over floats compute. `rough` says that the result is stored as a half, which allows
// errors far below its spacing. Without them, these kernels would wait on arithmetic.
#pragma once

#include "exponentials.h"

namespace zl {

DEVICE float sigmoid(float x, bool rough) {
  float sum = 1 + exponential(-x, rough);
  return rough ? ptx::fast_reciprocal(sum) : 1 / sum;
}

// The tanh form of GELU is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x^2)).
constexpr float GELU_LINEAR = 1.59576912F, GELU_CUBIC = 1.59576912F * 0.044715F;

DEVICE float gelu_tanh_gate(float x, bool rough) {
  return sigmoid(x * fmaf(x * x, GELU_CUBIC, GELU_LINEAR), rough);
}

DEVICE float bell(float x, bool rough) {
  return exponential(-0.5F * x * x, rough);
}

// The normal distribution's share below x.
DEVICE float gelu_gate(float x, bool rough) {
  if (!rough) return 0.5F * erfcf(-0.70710678F * x);
  // A minimax fit of the tail over the bell, within 5e-6 of it until the bell underflows.
  float t = ptx::fast_reciprocal(fmaf(0.305F, fabsf(x), 1));
  float fit = fmaf(fmaf(-0.0764249435F, t, 0.200225709F), t, -0.00235439011F);
  fit = fmaf(fmaf(fmaf(fit, t, 0.139684579F), t, 0.116884766F), t, 0.12198636F);
  float tail = fit * t * bell(x, rough);
  return x < 0 ? tail : 1 - tail;
}

DEVICE float silu_slope(float x, bool rough) {
  float gate = sigmoid(x, rough);
  return gate * fmaf(x, 1 - gate, 1);
}

DEVICE float gelu_slope(float x, bool rough) {
  return fmaf(x * 0.39894228F, bell(x, rough), gelu_gate(x, rough));
}

DEVICE float gelu_tanh_slope(float x, bool rough) {
  float gate = gelu_tanh_gate(x, rough);
  return fmaf(x * gate * (1 - gate), fmaf(x * x, 3 * GELU_CUBIC, GELU_LINEAR), gate);
}

// A backward kernel has dy in a and x in b.
DEVICE floats float_results(zl_kernel kernel, floats as, floats bs, bool rough) {
  auto unary = [&](auto compute) { return each([&](int i) { return compute(as.at[i]); }); };
  auto binary = [&](auto compute) {
    return each([&](int i) { return compute(as.at[i], bs.at[i]); });
  };
  switch (kernel) {
    case ZL_KERNEL_NEG:
      return unary([](float a) { return -a; });
    case ZL_KERNEL_ABS:
      return unary([](float a) { return fabsf(a); });
    case ZL_KERNEL_SIGN:
      return unary([](float a) { return (float)((a > 0) - (a < 0)); });
    case ZL_KERNEL_FLOOR:
      return unary([](float a) { return floorf(a); });
    case ZL_KERNEL_EXP:
      return unary([](float a) { return expf(a); });
    case ZL_KERNEL_LOG:
      return unary([](float a) { return logf(a); });
    case ZL_KERNEL_SQRT:
      return unary([](float a) { return sqrtf(a); });
    case ZL_KERNEL_TANH:
      return unary([](float a) { return tanhf(a); });
    case ZL_KERNEL_SIGMOID:
      return unary([&](float a) { return sigmoid(a, rough); });
    case ZL_KERNEL_RELU:
      return unary([](float a) { return a < 0 ? 0 : a; });
    case ZL_KERNEL_SILU:
      return unary([&](float a) { return a * sigmoid(a, rough); });
    case ZL_KERNEL_GELU:
      return unary([&](float a) { return a * gelu_gate(a, rough); });
    case ZL_KERNEL_GELU_TANH:
      return unary([&](float a) { return a * gelu_tanh_gate(a, rough); });
    case ZL_KERNEL_RELU_BACKWARD:
      return binary([](float a, float b) { return b <= 0 ? 0 : a; });
    case ZL_KERNEL_SILU_BACKWARD:
      return binary([&](float a, float b) { return a * silu_slope(b, rough); });
    case ZL_KERNEL_GELU_BACKWARD:
      return binary([&](float a, float b) { return a * gelu_slope(b, rough); });
    case ZL_KERNEL_GELU_TANH_BACKWARD:
      return binary([&](float a, float b) { return a * gelu_tanh_slope(b, rough); });
    case ZL_KERNEL_ADD:
      return binary([](float a, float b) { return a + b; });
    case ZL_KERNEL_SUB:
      return binary([](float a, float b) { return a - b; });
    case ZL_KERNEL_MUL:
      return binary([](float a, float b) { return a * b; });
    case ZL_KERNEL_DIV:
      return binary([](float a, float b) { return a / b; });
    case ZL_KERNEL_MAXIMUM:
      return binary([](float a, float b) { return isnan(a) || a > b ? a : b; });
    case ZL_KERNEL_MINIMUM:
      return binary([](float a, float b) { return isnan(a) || a < b ? a : b; });
    case ZL_KERNEL_SWIGLU:
      return binary([&](float a, float b) { return a * sigmoid(a, rough) * b; });
    default:
      return as;
  }
}

struct gate_and_up {
  floats gate, up;
};

DEVICE gate_and_up swiglu_gradients(floats dout, floats gate, floats up, bool rough) {
  floats open = each([&](int i) { return sigmoid(gate.at[i], rough); });
  floats passed = each([&](int i) { return dout.at[i] * open.at[i]; });
  floats slope = each([&](int i) { return fmaf(gate.at[i], 1 - open.at[i], 1); });
  return {each([&](int i) { return passed.at[i] * up.at[i] * slope.at[i]; }),
          each([&](int i) { return passed.at[i] * gate.at[i]; })};
}

} // namespace zl
