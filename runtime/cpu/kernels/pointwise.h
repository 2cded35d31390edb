// The pointwise kernels' arithmetic, on contiguous elements.
#pragma once

#include "backend/kernel.h"
#include "cpu/kernels/reals.h"

INLINE floats sigmoid(floats x) {
  return 1 / (1 + exponential(-x));
}

// The tanh form of GELU is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x^2)).
static const float GELU_LINEAR = 1.59576912F, GELU_CUBIC = 1.59576912F * 0.044715F;

INLINE floats gelu_tanh_gate(floats x) {
  return sigmoid(x * multiply_add(x * x, splat(GELU_CUBIC), splat(GELU_LINEAR)));
}

INLINE floats bell(floats x) {
  return exponential(-0.5F * x * x);
}

// The normal distribution function. Its tail is bell(x) times a polynomial in 1 / (1 + 0.3 |x|), a
// minimax fit with a relative error of 1.2e-7 wherever the tail is a normal float.
INLINE floats gelu_gate(floats x) {
  static const float fit[] = {0.0360887833F, -0.158933491F, 0.209345967F, -0.0564496927F,
                              0.130032405F,  0.0994651318F, 0.120826304F, 0.11962454F};
  floats t = 1 / multiply_add(magnitude(x), splat(0.3F), splat(1)), series = splat(fit[0]);
  for (int i = 1; i < 8; i++) series = multiply_add(series, t, splat(fit[i]));
  floats tail = series * t * bell(x);
  return choose(x < 0, tail, 1 - tail);
}

INLINE floats round_down(floats x) {
  for (int lane = 0; lane < LANES; lane++) x[lane] = floorf(x[lane]);
  return x;
}

INLINE masks is_nan(floats x) {
  return ~(x <= INFINITY);
}

// A kernel with one input ignores b. A backward kernel has dy in a and x in b.
INLINE floats float_result(zl_kernel kernel, floats a, floats b) {
  switch (kernel) {
    case ZL_KERNEL_NEG:
      return -a;
    case ZL_KERNEL_ABS:
      return magnitude(a);
    case ZL_KERNEL_SIGN:
      return choose(a > 0, splat(1), choose(a < 0, splat(-1), splat(0)));
    case ZL_KERNEL_FLOOR:
      return round_down(a);
    case ZL_KERNEL_EXP:
      return sleef_exp(a);
    case ZL_KERNEL_LOG:
      return sleef_log(a);
    case ZL_KERNEL_SQRT:
      return square_root(a);
    case ZL_KERNEL_SIN:
      return sleef_sin(a);
    case ZL_KERNEL_COS:
      return sleef_cos(a);
    case ZL_KERNEL_TANH:
      return sleef_tanh(a);
    case ZL_KERNEL_SIGMOID:
      return sigmoid(a);
    case ZL_KERNEL_RELU:
      return larger(splat(0), a);
    case ZL_KERNEL_SILU:
      return a * sigmoid(a);
    case ZL_KERNEL_GELU:
      return a * gelu_gate(a);
    case ZL_KERNEL_GELU_TANH:
      return a * gelu_tanh_gate(a);
    case ZL_KERNEL_RELU_BACKWARD:
      return choose(b <= 0, splat(0), a);
    case ZL_KERNEL_SILU_BACKWARD: {
      floats gate = sigmoid(b);
      return a * gate * multiply_add(b, 1 - gate, splat(1));
    }
    case ZL_KERNEL_GELU_BACKWARD:
      return a * multiply_add(b * 0.39894228F, bell(b), gelu_gate(b));
    case ZL_KERNEL_GELU_TANH_BACKWARD: {
      floats gate = gelu_tanh_gate(b);
      floats slope = multiply_add(b * b, splat(3 * GELU_CUBIC), splat(GELU_LINEAR));
      return a * multiply_add(b * gate * (1 - gate), slope, gate);
    }
    case ZL_KERNEL_ADD:
      return a + b;
    case ZL_KERNEL_SUB:
      return a - b;
    case ZL_KERNEL_MUL:
      return a * b;
    case ZL_KERNEL_DIV:
      return a / b;
    case ZL_KERNEL_POW:
      return choose(b == 2, a * a, sleef_pow(a, b));
    case ZL_KERNEL_MAXIMUM:
      return choose(is_nan(a), a, larger(a, b));
    default:
      return choose(is_nan(a), a, smaller(a, b));
  }
}

INLINE void map_reals_of(zl_kernel kernel, reals out, reals a, reals b, int64_t count) {
  for (int64_t i = 0; i < count; i += LANES) {
    const int64_t left = count - i;
    write_reals(out, i, float_result(kernel, read_reals(a, i, left), read_reals(b, i, left)), left);
  }
}

INLINE void map_reals(zl_kernel kernel, reals out, reals a, reals b, int64_t count) {
  if (out.are_halves || a.are_halves || b.are_halves) {
    map_reals_of(kernel, out, a, b, count);
  } else {
    map_reals_of(kernel, (reals){out.bytes, false}, (reals){a.bytes, false},
                 (reals){b.bytes, false}, count);
  }
}

static void compute_reals(zl_kernel kernel, reals out, reals a, reals b, int64_t count) {
  // The kernels of a training step get loops of their own; the others choose once per vector.
  switch (kernel) {
    case ZL_KERNEL_ADD:
      map_reals(ZL_KERNEL_ADD, out, a, b, count);
      break;
    case ZL_KERNEL_MUL:
      map_reals(ZL_KERNEL_MUL, out, a, b, count);
      break;
    case ZL_KERNEL_GELU_TANH:
      map_reals(ZL_KERNEL_GELU_TANH, out, a, b, count);
      break;
    case ZL_KERNEL_GELU_TANH_BACKWARD:
      map_reals(ZL_KERNEL_GELU_TANH_BACKWARD, out, a, b, count);
      break;
    default:
      map_reals_of(kernel, out, a, b, count);
  }
}

INLINE uint64_t integer_result(zl_kernel kernel, int64_t a, int64_t b) {
  switch (kernel) {
    case ZL_KERNEL_NEG:
      return -(uint64_t)a;
    case ZL_KERNEL_ABS:
      return a < 0 ? -(uint64_t)a : (uint64_t)a;
    case ZL_KERNEL_SIGN:
      return (uint64_t)((a > 0) - (a < 0));
    case ZL_KERNEL_ADD:
      return (uint64_t)a + (uint64_t)b;
    case ZL_KERNEL_SUB:
      return (uint64_t)a - (uint64_t)b;
    case ZL_KERNEL_MUL:
      return (uint64_t)a * (uint64_t)b;
    case ZL_KERNEL_MAXIMUM:
      return (uint64_t)greatest(a, b);
    default:
      return (uint64_t)least(a, b);
  }
}

static void compute_integers(zl_kernel kernel, int64_t *out, const int64_t *a, const int64_t *b,
                             int64_t count) {
  for (int64_t i = 0; i < count; i++) out[i] = (int64_t)integer_result(kernel, a[i], b[i]);
}

static void compare(zl_kernel kernel, zl_dtype dtype, uint8_t *out, const void *a, const void *b,
                    int64_t count) {
  // NE is the opposite of EQ, for NaN too.
  bool opposite = kernel == ZL_KERNEL_NE;
  bool below = kernel == ZL_KERNEL_LT || kernel == ZL_KERNEL_LE;
  bool above = kernel == ZL_KERNEL_GT || kernel == ZL_KERNEL_GE;
  bool equal = kernel != ZL_KERNEL_LT && kernel != ZL_KERNEL_GT;
  if (dtype == ZL_INT64) {
    const int64_t *x = a, *y = b;
    for (int64_t i = 0; i < count; i++) {
      out[i] = opposite ^ (x[i] < y[i] ? below : x[i] > y[i] ? above : equal);
    }
  } else {
    const float *x = a, *y = b;
    for (int64_t i = 0; i < count; i++) {
      out[i] =
          opposite ^ ((below & (x[i] < y[i])) | (above & (x[i] > y[i])) | (equal & (x[i] == y[i])));
    }
  }
}

INLINE void pick_sized(size_t size, char *out, const uint8_t *condition, const char *a,
                       const char *b, int64_t count) {
  for (size_t i = 0; i < (size_t)count; i++) {
    memmove(out + i * size, (condition[i] ? a : b) + i * size, size);
  }
}

static void pick(int64_t size, void *out, const uint8_t *condition, const void *a, const void *b,
                 int64_t count) {
  if (size == 4) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
      float yes = ((const float *)a)[i], no = ((const float *)b)[i];
      ((float *)out)[i] = condition[i] ? yes : no;
    }
  } else if (size == 8) {
    pick_sized(8, out, condition, a, b, count);
  } else if (size == 2) {
    pick_sized(2, out, condition, a, b, count);
  } else {
    pick_sized(1, out, condition, a, b, count);
  }
}

static int pointwise_views(zl_kernel kernel) {
  return kernel == ZL_KERNEL_WHERE ? 4 : kernel >= ZL_KERNEL_RELU_BACKWARD ? 3 : 2;
}

// `data` has `count` contiguous elements for each view of the launch.
static inline void compute_pointwise(const zl_launch *launch, void *const *data, int64_t count) {
  zl_kernel kernel = launch->kernel;
  zl_dtype out = launch->views[0].dtype, in = launch->views[1].dtype;
  const int last_view = pointwise_views(kernel) - 1;
  void *last = data[last_view];
  if (kernel == ZL_KERNEL_COPY) {
    convert(data[0], out, data[1], in, count);
  } else if (kernel == ZL_KERNEL_WHERE) {
    pick(zl_dtype_size(out), data[0], data[1], data[2], last, count);
  } else if (kernel >= ZL_KERNEL_EQ) {
    compare(kernel, in, data[0], data[1], last, count);
  } else if (out == ZL_INT64) {
    compute_integers(kernel, data[0], data[1], last, count);
  } else {
    compute_reals(kernel, (reals){data[0], out == ZL_BFLOAT16}, (reals){data[1], in == ZL_BFLOAT16},
                  (reals){last, launch->views[last_view].dtype == ZL_BFLOAT16}, count);
  }
}
