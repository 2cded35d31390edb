// What zl_cuda_launch hands each kernel to. Those without a status fail only in cudaGetLastError.
#pragma once

#include "kernels.h"

namespace zl {

void run_pointwise(const zl_cuda_context &context, const zl_launch &work);
void run_draw(const zl_cuda_context &context, const zl_launch &work);
void run_sum(const zl_cuda_context &context, const zl_launch &work);
void run_cumsum(const zl_cuda_context &context, const zl_launch &work);
void run_argsort(const zl_cuda_context &context, const zl_launch &work);
void run_softmax(const zl_cuda_context &context, const zl_launch &work);
void run_indexed(const zl_cuda_context &context, const zl_launch &work);
void run_embedding(const zl_cuda_context &context, const zl_launch &work);
void run_embedding_backward(const zl_cuda_context &context, const zl_launch &work);
zl_status run_matmul(const zl_cuda_context &context, const zl_launch &work);
void run_encode(const zl_cuda_context &context, const zl_launch &work);
void run_decode(const zl_cuda_context &context, const zl_launch &work);
void run_swiglu(const zl_cuda_context &context, const zl_launch &work);
void run_swiglu_backward(const zl_cuda_context &context, const zl_launch &work);
void run_layer_norm(const zl_cuda_context &context, const zl_launch &work);
void run_layer_norm_backward(const zl_cuda_context &context, const zl_launch &work);
void run_rope(const zl_cuda_context &context, const zl_launch &work);
zl_status run_attention(const zl_cuda_context &context, const zl_launch &work);
zl_status run_attention_backward(const zl_cuda_context &context, const zl_launch &work);
void run_loss_scan(const zl_cuda_context &context, const zl_launch &work);
void run_loss(const zl_cuda_context &context, const zl_launch &work);
void run_loss_backward(const zl_cuda_context &context, const zl_launch &work);
void run_ordered_sum(const zl_cuda_context &context, const zl_launch &work);
void run_sum_squares(const zl_cuda_context &context, const zl_launch &work);
void run_adamw(const zl_cuda_context &context, const zl_launch &work);
void run_sgd(const zl_cuda_context &context, const zl_launch &work);

inline void clear(const zl_cuda_context &context, const zl_view &view) {
  zl_launch fill = {};
  fill.kernel = ZL_KERNEL_FILL;
  fill.views[0] = view;
  run_pointwise(context, fill);
}

} // namespace zl
