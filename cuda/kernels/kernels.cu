// From a kernel's id to its family.
#include "families.h"

namespace zl {
namespace {

zl_status run(const zl_cuda_context &context, const zl_launch &work) {
  switch (work.kernel) {
    case ZL_KERNEL_MATMUL:
      return run_matmul(context, work);
    case ZL_KERNEL_ATTENTION:
      return run_attention(context, work);
    case ZL_KERNEL_ATTENTION_BACKWARD:
      return run_attention_backward(context, work);
    case ZL_KERNEL_ARANGE:
    case ZL_KERNEL_UNIFORM:
    case ZL_KERNEL_NORMAL:
    case ZL_KERNEL_DROPOUT:
      run_draw(context, work);
      break;
    case ZL_KERNEL_SUM:
      run_sum(context, work);
      break;
    case ZL_KERNEL_CUMSUM:
      run_cumsum(context, work);
      break;
    case ZL_KERNEL_ARGSORT:
      run_argsort(context, work);
      break;
    case ZL_KERNEL_SOFTMAX:
    case ZL_KERNEL_LOG_SOFTMAX:
      run_softmax(context, work);
      break;
    case ZL_KERNEL_GATHER:
    case ZL_KERNEL_SCATTER_ADD:
      run_indexed(context, work);
      break;
    case ZL_KERNEL_EMBEDDING:
      run_embedding(context, work);
      break;
    case ZL_KERNEL_EMBEDDING_BACKWARD:
      run_embedding_backward(context, work);
      break;
    case ZL_KERNEL_ENCODE:
      run_encode(context, work);
      break;
    case ZL_KERNEL_DECODE:
      run_decode(context, work);
      break;
    case ZL_KERNEL_SWIGLU:
      run_swiglu(context, work);
      break;
    case ZL_KERNEL_SWIGLU_BACKWARD:
      run_swiglu_backward(context, work);
      break;
    case ZL_KERNEL_LAYER_NORM:
      run_layer_norm(context, work);
      break;
    case ZL_KERNEL_LAYER_NORM_BACKWARD:
      run_layer_norm_backward(context, work);
      break;
    case ZL_KERNEL_ROPE:
      run_rope(context, work);
      break;
    case ZL_KERNEL_LOSS_SCAN:
      run_loss_scan(context, work);
      break;
    case ZL_KERNEL_LOSS:
      run_loss(context, work);
      break;
    case ZL_KERNEL_LOSS_BACKWARD:
      run_loss_backward(context, work);
      break;
    case ZL_KERNEL_ORDERED_SUM:
      run_ordered_sum(context, work);
      break;
    case ZL_KERNEL_SUM_SQUARES:
      run_sum_squares(context, work);
      break;
    case ZL_KERNEL_ADAMW:
      run_adamw(context, work);
      break;
    case ZL_KERNEL_SGD:
      run_sgd(context, work);
      break;
    default:
      if (work.kernel > ZL_KERNEL_WHERE) {
        return zl_fail(ZL_INVALID, "the CUDA back end lacks kernel %d", work.kernel);
      }
      run_pointwise(context, work);
  }
  return ZL_OK;
}

} // namespace
} // namespace zl

zl_status zl_cuda_launch(const zl_cuda_context *context, const zl_launch *work) {
  zl_status status = zl::run(*context, *work);
  cudaError_t error = cudaGetLastError();
  if (error == cudaSuccess) return status;
  return zl_fail(ZL_IO, "CUDA could not start a kernel: %s", cudaGetErrorString(error));
}
