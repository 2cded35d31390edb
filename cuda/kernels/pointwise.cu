// The kernels that work per element, on views of any strides.
#include "formats.h"
#include "formulas.h"
#include "layout.h"
#include "vectors.h"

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

__global__ void __launch_bounds__(BLOCK) map_floats(const pointwise job) {
  const int64_t *stride = job.dims.stride[0].of;
  array out = job.operand[OUT], a = job.operand[A], b = job.operand[B];
  for (int64_t number = thread_number(); number < job.pieces; number += thread_count()) {
    auto [start, left] = find_piece(job, number, PACK);
    loose::held as = loose::fetch(a, start.of[A], left, stride[A]), bs = {};
    if (job.kernel >= ZL_KERNEL_RELU_BACKWARD) bs = loose::fetch(b, start.of[B], left, stride[B]);
    floats results =
        float_results(job.kernel, loose::unpack(a, as), loose::unpack(b, bs), loose::is_half(out));
    store(out, start.of[OUT], results, left, stride[OUT]);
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

bool is_contiguous(const pointwise &job) {
  const int64_t *stride = job.dims.stride[0].of;
  return job.dims.rank == 1 && stride[OUT] == 1 && stride[A] == 1 && stride[B] == 1;
}

vectors vectors_of(const pointwise &job) {
  array b = job.kernel >= ZL_KERNEL_RELU_BACKWARD ? job.operand[B] : array{};
  return {job.kernel, {job.operand[OUT]}, {job.operand[A], b}, job.dims.size[0]};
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
  } else if (!is_contiguous(job) || !map_whole_vectors(context, vectors_of(job))) {
    launch_pieces(context, map_floats, PACK, job);
  }
}

} // namespace zl
