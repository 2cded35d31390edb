// The kernels that work per element: SwiGLU on vectors, and the others on views of any strides.
#include "layout.h"
#include "packs.h"

namespace zl {
namespace {

// A kernel with one input has it as both A and B.
enum { OUT, A, B, CONDITION, OPERANDS };

struct pointwise {
  zl_kernel kernel;
  array operand[OPERANDS];
  layout<OPERANDS> dims;
  int64_t pieces_per_line, pieces; // a piece is what a thread takes at once
};

struct piece {
  offsets<OPERANDS> start;
  int64_t left;
};

DEVICE piece find_piece(const pointwise &job, int64_t number, int width) {
  int64_t line = job.dims.rank > 1 ? number / job.pieces_per_line : 0;
  int64_t position = (number - line * job.pieces_per_line) * width;
  return {job.dims.locate(line, position), job.dims.size[0] - position};
}

DEVICE float sigmoid(float x) {
  return 1 / (1 + expf(-x));
}

// The tanh form of GELU is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x^2)).
constexpr float GELU_LINEAR = 1.59576912F, GELU_CUBIC = 1.59576912F * 0.044715F;

DEVICE float gelu_tanh_gate(float x) {
  return sigmoid(x * fmaf(x * x, GELU_CUBIC, GELU_LINEAR));
}

DEVICE float gelu_gate(float x) {
  return 0.5F * erfcf(-0.70710678F * x);
}

DEVICE float silu_slope(float x) {
  float gate = sigmoid(x);
  return gate * fmaf(x, 1 - gate, 1);
}

DEVICE float gelu_slope(float x) {
  return fmaf(x * 0.39894228F, expf(-0.5F * x * x), gelu_gate(x));
}

DEVICE float gelu_tanh_slope(float x) {
  float gate = gelu_tanh_gate(x);
  return fmaf(x * gate * (1 - gate), fmaf(x * x, 3 * GELU_CUBIC, GELU_LINEAR), gate);
}

// A backward kernel has dy in a and x in b.
DEVICE floats float_results(zl_kernel kernel, floats as, floats bs) {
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
      return unary([](float a) { return sigmoid(a); });
    case ZL_KERNEL_RELU:
      return unary([](float a) { return a < 0 ? 0 : a; });
    case ZL_KERNEL_SILU:
      return unary([](float a) { return a * sigmoid(a); });
    case ZL_KERNEL_GELU:
      return unary([](float a) { return a * gelu_gate(a); });
    case ZL_KERNEL_GELU_TANH:
      return unary([](float a) { return a * gelu_tanh_gate(a); });
    case ZL_KERNEL_RELU_BACKWARD:
      return binary([](float a, float b) { return b <= 0 ? 0 : a; });
    case ZL_KERNEL_SILU_BACKWARD:
      return binary([](float a, float b) { return a * silu_slope(b); });
    case ZL_KERNEL_GELU_BACKWARD:
      return binary([](float a, float b) { return a * gelu_slope(b); });
    case ZL_KERNEL_GELU_TANH_BACKWARD:
      return binary([](float a, float b) { return a * gelu_tanh_slope(b); });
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
    default:
      return as;
  }
}

__global__ void __launch_bounds__(BLOCK) map_floats(const pointwise job) {
  const int64_t *stride = job.dims.stride[0].of;
  for (int64_t number = thread_number(); number < job.pieces; number += thread_count()) {
    auto [start, left] = find_piece(job, number, PACK);
    floats a = load(job.operand[A], start.of[A], left, stride[A]), b = a;
    if (job.kernel >= ZL_KERNEL_RELU_BACKWARD) {
      b = load(job.operand[B], start.of[B], left, stride[B]);
    }
    store(job.operand[OUT], start.of[OUT], float_results(job.kernel, a, b), left, stride[OUT]);
  }
}

__global__ void __launch_bounds__(BLOCK) swiglu(array out, array gates, array ups, int64_t count) {
  for (int64_t at = PACK * thread_number(); at < count; at += PACK * thread_count()) {
    floats gate = load(gates, at, count - at), up = load(ups, at, count - at);
    floats values = each([&](int i) { return gate.at[i] * sigmoid(gate.at[i]) * up.at[i]; });
    store(out, at, values, count - at);
  }
}

__global__ void __launch_bounds__(BLOCK)
    swiglu_backward(array dgate, array dup, array dout, array gates, array ups, int64_t count) {
  for (int64_t at = PACK * thread_number(); at < count; at += PACK * thread_count()) {
    int64_t left = count - at;
    floats gradient = load(dout, at, left), gate = load(gates, at, left), up = load(ups, at, left);
    floats open = each([&](int i) { return sigmoid(gate.at[i]); });
    floats passed = each([&](int i) { return gradient.at[i] * open.at[i]; });
    floats slope = each([&](int i) { return fmaf(gate.at[i], 1 - open.at[i], 1); });
    store(dgate, at, each([&](int i) { return passed.at[i] * up.at[i] * slope.at[i]; }), left);
    store(dup, at, each([&](int i) { return passed.at[i] * gate.at[i]; }), left);
  }
}

// FILL, and COPY within one dtype, which keep every bit.
template <typename T>
__global__ void __launch_bounds__(BLOCK) move_bits(const pointwise job, T filling) {
  constexpr int N = sizeof(wide_word) / sizeof(T);
  const int64_t *stride = job.dims.stride[0].of;
  for (int64_t number = thread_number(); number < job.pieces; number += thread_count()) {
    auto [start, left] = find_piece(job, number, N);
    pack<T, N> values;
#pragma unroll
    for (int i = 0; i < N; i++) values.at[i] = filling;
    if (job.kernel == ZL_KERNEL_COPY) {
      values = load_pack<N>((const T *)job.operand[A].data + start.of[A], left, stride[A]);
    }
    store_pack((T *)job.operand[OUT].data + start.of[OUT], values, left, stride[OUT]);
  }
}

DEVICE float load_any(array from, int64_t offset) {
  if (from.dtype == ZL_BOOL) return ((const uint8_t *)from.data)[offset];
  if (from.dtype == ZL_INT64) return (float)((const int64_t *)from.data)[offset];
  return load_one(from, offset);
}

ANYWHERE void store_any(array to, int64_t offset, double value) {
  if (to.dtype == ZL_BOOL) {
    ((uint8_t *)to.data)[offset] = value != 0;
  } else if (to.dtype == ZL_INT64) {
    ((int64_t *)to.data)[offset] = to_int64(value);
  } else {
    store_one(to, offset, (float)value);
  }
}

template <typename T>
DEVICE bool compare(zl_kernel kernel, T a, T b) {
  switch (kernel) {
    case ZL_KERNEL_EQ:
      return a == b;
    case ZL_KERNEL_NE:
      return a != b;
    case ZL_KERNEL_LT:
      return a < b;
    case ZL_KERNEL_LE:
      return a <= b;
    case ZL_KERNEL_GT:
      return a > b;
    default:
      return a >= b;
  }
}

DEVICE uint64_t integer_result(zl_kernel kernel, int64_t a, int64_t b) {
  switch (kernel) {
    case ZL_KERNEL_NEG:
      return 0 - (uint64_t)a;
    case ZL_KERNEL_ABS:
      return a < 0 ? 0 - (uint64_t)a : (uint64_t)a;
    case ZL_KERNEL_SIGN:
      return (uint64_t)((a > 0) - (a < 0));
    case ZL_KERNEL_ADD:
      return (uint64_t)a + (uint64_t)b;
    case ZL_KERNEL_SUB:
      return (uint64_t)a - (uint64_t)b;
    case ZL_KERNEL_MUL:
      return (uint64_t)a * (uint64_t)b;
    case ZL_KERNEL_MAXIMUM:
      return (uint64_t)(a > b ? a : b);
    case ZL_KERNEL_MINIMUM:
      return (uint64_t)least(a, b);
    default:
      return (uint64_t)a;
  }
}

DEVICE float single_result(zl_kernel kernel, float a, float b) {
  switch (kernel) {
    case ZL_KERNEL_SIN:
      return sinf(a);
    case ZL_KERNEL_COS:
      return cosf(a);
    case ZL_KERNEL_POW:
      return b == 2 ? a * a : powf(a, b);
    default:
      return a;
  }
}

// An element to a thread: for integers and bools, and for the functions whose long code would
// cost map_floats its registers.
__global__ void __launch_bounds__(BLOCK) map_singly(const pointwise job) {
  array out = job.operand[OUT], a = job.operand[A], b = job.operand[B];
  bool compares = job.kernel >= ZL_KERNEL_EQ && job.kernel <= ZL_KERNEL_GE;
  for (int64_t number = thread_number(); number < job.pieces; number += thread_count()) {
    offsets<OPERANDS> at = find_piece(job, number, 1).start;
    bool takes_b = job.kernel == ZL_KERNEL_WHERE &&
                   !((const uint8_t *)job.operand[CONDITION].data)[at.of[CONDITION]];
    if (a.dtype == ZL_INT64 && job.kernel != ZL_KERNEL_COPY) {
      int64_t x = ((const int64_t *)a.data)[at.of[A]], y = ((const int64_t *)b.data)[at.of[B]];
      if (compares) {
        ((uint8_t *)out.data)[at.of[OUT]] = compare(job.kernel, x, y);
      } else {
        ((int64_t *)out.data)[at.of[OUT]] = takes_b ? y : (int64_t)integer_result(job.kernel, x, y);
      }
    } else {
      float x = load_any(a, at.of[A]), y = load_any(b, at.of[B]);
      if (compares) {
        ((uint8_t *)out.data)[at.of[OUT]] = compare(job.kernel, x, y);
      } else {
        store_any(out, at.of[OUT], takes_b ? y : single_result(job.kernel, x, y));
      }
    }
  }
}

// Lines follow the output through memory, and are as long as all the views allow.
layout<OPERANDS> merge_dims(const zl_view *views) {
  const zl_view &out = views[OUT];
  int order[ZL_MAX_DIMS];
  for (int dim = 0; dim < out.shape.rank; dim++) {
    int slot = dim;
    for (; slot > 0 && out.stride[order[slot - 1]] > out.stride[dim]; slot--) {
      order[slot] = order[slot - 1];
    }
    order[slot] = dim;
  }
  layout<OPERANDS> dims = {};
  for (int i = 0; i < out.shape.rank; i++) {
    int dim = order[i], last = dims.rank - 1;
    if (out.shape.size[dim] == 1) continue;
    bool continues = last >= 0;
    for (int view = 0; continues && view < OPERANDS; view++) {
      continues = views[view].stride[dim] == dims.stride[last].of[view] * dims.size[last];
    }
    if (continues) {
      dims.size[last] *= out.shape.size[dim];
    } else {
      dims.add_dim(out.shape, views, dim);
    }
  }
  if (dims.rank == 0) dims.size[dims.rank++] = 1;
  return dims;
}

pointwise job_of(const zl_launch &work) {
  bool picks = work.kernel == ZL_KERNEL_WHERE;
  int a = work.kernel == ZL_KERNEL_FILL ? 0 : picks ? 2 : 1;
  int b = work.kernel >= ZL_KERNEL_RELU_BACKWARD ? a + 1 : a;
  const zl_view views[OPERANDS] = {work.views[0], work.views[a], work.views[b], work.views[picks]};
  pointwise job = {work.kernel, {}, merge_dims(views), 0, 0};
  for (int view = 0; view < OPERANDS; view++) job.operand[view] = array_of(views[view]);
  return job;
}

template <typename Kernel, typename... Arguments>
void launch_pieces(const zl_cuda_context &context, Kernel kernel, int width, pointwise job,
                   Arguments... arguments) {
  job.pieces_per_line = divide_up(job.dims.size[0], width);
  job.pieces = job.pieces_per_line * job.dims.lines();
  launch_threads(context, kernel, job.pieces, job, arguments...);
}

template <typename T>
void launch_move(const zl_cuda_context &context, const pointwise &job, double value) {
  alignas(int64_t) unsigned char bytes[sizeof(int64_t)] = {};
  store_any({bytes, job.operand[OUT].dtype}, 0, value);
  T filling;
  memcpy(&filling, bytes, sizeof filling);
  launch_pieces(context, move_bits<T>, sizeof(wide_word) / sizeof(T), job, filling);
}

} // namespace

void run_pointwise(const zl_cuda_context &context, const zl_launch &work) {
  pointwise job = job_of(work);
  zl_kernel kernel = work.kernel;
  zl_dtype out = job.operand[OUT].dtype, in = job.operand[A].dtype;
  if (kernel == ZL_KERNEL_FILL || (kernel == ZL_KERNEL_COPY && out == in)) {
    auto move = out == ZL_BOOL      ? launch_move<uint8_t>
                : out == ZL_INT64   ? launch_move<uint64_t>
                : out == ZL_FLOAT32 ? launch_move<uint32_t>
                                    : launch_move<uint16_t>;
    move(context, job, work.settings.value);
  } else if (!zl_dtype_is_floating(out) || !zl_dtype_is_floating(in) || kernel == ZL_KERNEL_WHERE ||
             kernel == ZL_KERNEL_SIN || kernel == ZL_KERNEL_COS || kernel == ZL_KERNEL_POW) {
    launch_pieces(context, map_singly, 1, job);
  } else {
    launch_pieces(context, map_floats, PACK, job);
  }
}

void run_swiglu(const zl_cuda_context &context, const zl_launch &work) {
  const zl_view *views = work.views;
  int64_t count = count_of(views[0]);
  launch_threads(context, swiglu, packs_in(count), array_of(views[0]), array_of(views[1]),
                 array_of(views[2]), count);
}

void run_swiglu_backward(const zl_cuda_context &context, const zl_launch &work) {
  const zl_view *views = work.views;
  int64_t count = count_of(views[0]);
  launch_threads(context, swiglu_backward, packs_in(count), array_of(views[0]), array_of(views[1]),
                 array_of(views[2]), array_of(views[3]), array_of(views[4]), count);
}

} // namespace zl
