// Maps over contiguous operands. Those that a training step spends time in are each compiled alone.
#include "vectors.h"

#include "formats.h"
#include "formulas.h"

namespace zl {
namespace {

// Stands for whichever kernel the job names.
constexpr zl_kernel ANY_KERNEL = ZL_KERNEL_COUNT;

template <zl_kernel KERNEL>
constexpr int INPUTS = KERNEL == ZL_KERNEL_SWIGLU_BACKWARD ? 3
                       : KERNEL >= ZL_KERNEL_RELU_BACKWARD ? 2
                                                           : 1;

// How many packs of each input a thread takes.
template <zl_kernel KERNEL, typename In>
constexpr int DEPTH = In::DEPTH > INPUTS<KERNEL> ? In::DEPTH / INPUTS<KERNEL> : 1;

// Left to aim for more blocks, the compiler would save registers by putting loads off.
template <zl_kernel KERNEL, typename In, typename Out>
__global__ void __launch_bounds__(BLOCK, In::IS_HALF ? 4 : 3) map_vectors(const vectors job) {
  constexpr int PACKS = DEPTH<KERNEL, In>;
  int step = PACK * blockDim.x;
  bool rough = Out::is_half(job.out[0]);
  for (int64_t first = (int64_t)blockIdx.x * PACKS * step + PACK * threadIdx.x; first < job.count;
       first += PACKS * PACK * thread_count()) {
    int left = (int)least(job.count - first, PACKS * step);
    typename In::held held[PACKS][3] = {};
#pragma unroll
    for (int d = 0; d < PACKS; d++) {
#pragma unroll
      for (int k = 0; k < INPUTS<KERNEL>; k++) {
        if (d * step >= left || (KERNEL == ANY_KERNEL && !job.in[k].data)) continue;
        held[d][k] = In::fetch(job.in[k], first + d * step, left - d * step);
      }
    }
#pragma unroll
    for (int d = 0; d < PACKS; d++) {
      if (d * step >= left) break;
      auto input = [&](int k) { return In::unpack(job.in[k], held[d][k]); };
      auto put = [&](int k, const floats &values) {
        Out::put(job.out[k], first + d * step, values, left - d * step);
      };
      if constexpr (KERNEL == ZL_KERNEL_SWIGLU_BACKWARD) {
        auto [dgate, dup] =
            swiglu_gradients(input(0), input(1), input(2), rough && Out::is_half(job.out[1]));
        put(0, dgate);
        put(1, dup);
      } else {
        put(0, float_results(KERNEL == ANY_KERNEL ? job.kernel : KERNEL, input(0),
                             input(INPUTS<KERNEL> - 1), rough));
      }
    }
  }
}

template <zl_kernel KERNEL, typename In, typename Out = In>
void launch_map(const zl_cuda_context &context, const vectors &job) {
  launch_threads(context, map_vectors<KERNEL, In, Out>,
                 divide_up(job.count, PACK * DEPTH<KERNEL, In>), job);
}

template <typename Format>
auto map_for(zl_kernel kernel) {
  switch (kernel) {
    case ZL_KERNEL_ADD:
      return launch_map<ZL_KERNEL_ADD, Format>;
    case ZL_KERNEL_GELU:
      return launch_map<ZL_KERNEL_GELU, Format>;
    case ZL_KERNEL_GELU_BACKWARD:
      return launch_map<ZL_KERNEL_GELU_BACKWARD, Format>;
    case ZL_KERNEL_GELU_TANH:
      return launch_map<ZL_KERNEL_GELU_TANH, Format>;
    case ZL_KERNEL_GELU_TANH_BACKWARD:
      return launch_map<ZL_KERNEL_GELU_TANH_BACKWARD, Format>;
    case ZL_KERNEL_SWIGLU:
      return launch_map<ZL_KERNEL_SWIGLU, Format>;
    case ZL_KERNEL_SWIGLU_BACKWARD:
      return launch_map<ZL_KERNEL_SWIGLU_BACKWARD, Format>;
    default:
      return launch_map<ANY_KERNEL, Format>;
  }
}

template <zl_dtype HALF>
auto cast_for(zl_dtype out) {
  return out == HALF ? launch_map<ZL_KERNEL_COPY, whole<ZL_FLOAT32>, whole<HALF>>
                     : launch_map<ZL_KERNEL_COPY, whole<HALF>, whole<ZL_FLOAT32>>;
}

} // namespace

bool map_whole_vectors(const zl_cuda_context &context, const vectors &job) {
  zl_dtype out = job.out[0].dtype, in = job.in[0].dtype;
  bool casts = job.kernel == ZL_KERNEL_COPY && (out == ZL_FLOAT32) != (in == ZL_FLOAT32);
  if (job.count % PACK != 0 || (out != in && !casts) || !are_whole(out, {job.out[0], job.out[1]}) ||
      !are_whole(in, {job.in[0], job.in[1], job.in[2]})) {
    return false;
  }
  auto map = casts && (out == ZL_FLOAT16 || in == ZL_FLOAT16) ? cast_for<ZL_FLOAT16>(out)
             : casts                                          ? cast_for<ZL_BFLOAT16>(out)
             : out == ZL_FLOAT16  ? map_for<whole<ZL_FLOAT16>>(job.kernel)
             : out == ZL_BFLOAT16 ? map_for<whole<ZL_BFLOAT16>>(job.kernel)
                                  : map_for<whole<ZL_FLOAT32>>(job.kernel);
  map(context, job);
  return true;
}

void run_swiglu(const zl_cuda_context &context, const zl_launch &work) {
  const zl_view *views = work.views;
  vectors job = {work.kernel,
                 {array_of(views[0])},
                 {array_of(views[1]), array_of(views[2])},
                 count_of(views[0])};
  if (!map_whole_vectors(context, job)) launch_map<ZL_KERNEL_SWIGLU, loose>(context, job);
}

void run_swiglu_backward(const zl_cuda_context &context, const zl_launch &work) {
  const zl_view *views = work.views;
  vectors job = {work.kernel,
                 {array_of(views[0]), array_of(views[1])},
                 {array_of(views[2]), array_of(views[3]), array_of(views[4])},
                 count_of(views[0])};
  if (!map_whole_vectors(context, job)) launch_map<ZL_KERNEL_SWIGLU_BACKWARD, loose>(context, job);
}

} // namespace zl
