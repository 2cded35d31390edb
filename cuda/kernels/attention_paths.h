// Attention's fused path, for the launches that zl_attention_is_fused accepts.
#pragma once

#include "families.h"
// After families.h, which gives the runtime's headers their C linkage.
#include "backend/attention.h"

namespace zl::fused {

void run_forward(const zl_cuda_context &context, const zl_launch &work);
void run_backward(const zl_cuda_context &context, const zl_launch &work);

} // namespace zl::fused
