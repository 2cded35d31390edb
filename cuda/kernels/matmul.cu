// cuBLAS picks its algorithm by shapes, strides and the alignment of its pointers. So a product
// repeats its bits only while its operands keep their offsets from a multiple of 256 bytes.
#include "matmul.h"

namespace zl {
namespace {

cudaDataType type_of(const matrices &batch) {
  if (batch.dtype == ZL_FLOAT32) return CUDA_R_32F;
  return batch.dtype == ZL_FLOAT16 ? CUDA_R_16F : CUDA_R_16BF;
}

cublasOperation_t operation_of(const matrices &batch) {
  return batch.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

// A stride means nothing where the size is 1, but cuBLAS checks it.
matrices matrices_of(const zl_view &view) {
  const int64_t *size = view.shape.size, *stride = view.stride;
  bool transposed = size[2] > 1 && stride[2] != 1;
  int outer = transposed ? 2 : 1, inner = transposed ? 1 : 2;
  return {view.data, view.dtype, size[outer] > 1 ? stride[outer] : size[inner], stride[0],
          transposed};
}

// out <- bias, or with `accumulate` out += bias, which costs a half one more rounding.
void spread_bias(const zl_cuda_context &context, const zl_view &out, const zl_view &bias,
                 bool accumulate) {
  zl_launch work = {};
  work.kernel = accumulate ? ZL_KERNEL_ADD : ZL_KERNEL_COPY;
  work.views[0] = work.views[2] = out;
  work.views[1] = {bias.data, bias.dtype, out.shape, {0, 0, 1}};
  run_pointwise(context, work);
}

zl_status multiply_scaled(const zl_cuda_context &context, matrices out, matrices a, matrices b,
                          product_shape shape, float scale, bool accumulate) {
  const float kept = accumulate ? 1 : 0;
  // cuBLAS reads by columns, so it is asked for out^T = b^T a^T.
  cublasStatus_t status =
      shape.batches == 1
          ? cublasGemmEx_64(context.cublas, operation_of(b), operation_of(a), shape.columns,
                            shape.rows, shape.depth, &scale, b.data, type_of(b), b.leading, a.data,
                            type_of(a), a.leading, &kept, out.data, type_of(out), out.leading,
                            CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT)
          : cublasGemmStridedBatchedEx_64(
                context.cublas, operation_of(b), operation_of(a), shape.columns, shape.rows,
                shape.depth, &scale, b.data, type_of(b), b.leading, b.batch_stride, a.data,
                type_of(a), a.leading, a.batch_stride, &kept, out.data, type_of(out), out.leading,
                out.batch_stride, shape.batches, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  if (status == CUBLAS_STATUS_SUCCESS) return ZL_OK;
  return zl_fail(ZL_IO, "cuBLAS could not multiply [%lld, %lld] by [%lld, %lld]: %s",
                 (long long)shape.rows, (long long)shape.depth, (long long)shape.depth,
                 (long long)shape.columns, cublasGetStatusString(status));
}

} // namespace

zl_status multiply(const zl_cuda_context &context, matrices out, matrices a, matrices b,
                   product_shape shape, bool accumulate) {
  return multiply_scaled(context, out, a, b, shape, 1, accumulate);
}

zl_status run_matmul(const zl_cuda_context &context, const zl_launch &work) {
  const zl_view &out = work.views[0], &a = work.views[1], &b = work.views[2], &bias = work.views[3];
  product_shape shape = {out.shape.size[0], out.shape.size[1], out.shape.size[2], a.shape.size[2]};
  if (bias.data) spread_bias(context, out, bias, work.settings.accumulate);
  bool adds = bias.data || work.settings.accumulate;
  if (shape.depth > 0) {
    float scale = work.settings.scaled ? (float)work.settings.scale : 1;
    return multiply_scaled(context, matrices_of(out), matrices_of(a), matrices_of(b), shape, scale,
                           adds);
  }
  if (!adds) clear(context, out);
  return ZL_OK;
}

} // namespace zl
