// A product is one call of cuBLASLt. If that declines it with its bias, the bias is added first,
// and if it declines it altogether, a slow kernel of our own serves.
#include "matmul.h"
#include "packs.h"

namespace zl {
namespace {

// cuBLASLt's kernels may count batches along a dim of their grid that ends at 65,535.
constexpr int64_t MOST_BATCHES = 1 << 15;

// A stride means nothing where the size is 1, but cuBLASLt checks it.
matrices matrices_of(const zl_view &view) {
  const int64_t *size = view.shape.size, *stride = view.stride;
  bool transposed = size[2] > 1 && stride[2] != 1;
  int outer = transposed ? 2 : 1, inner = transposed ? 1 : 2;
  return {view.data, view.dtype, size[outer] > 1 ? stride[outer] : size[inner], stride[0],
          transposed};
}

DEVICE int64_t offset_in(const matrices &batch, int64_t matrix, int64_t row, int64_t column) {
  return matrix * batch.batch_stride +
         (batch.transposed ? column * batch.leading + row : row * batch.leading + column);
}

DEVICE float element_of(const matrices &batch, int64_t matrix, int64_t row, int64_t column) {
  return load_one({batch.data, batch.dtype}, offset_in(batch, matrix, row, column));
}

// A thread for each element of out. It leaves the bias out.
__global__ void multiply_plainly(zl_product job) {
  const product_shape &shape = job.shape;
  const int64_t count = shape.batches * shape.rows * shape.columns;
  for (int64_t i = thread_number(); i < count; i += thread_count()) {
    int64_t column = i % shape.columns, line = i / shape.columns;
    int64_t row = line % shape.rows, matrix = line / shape.rows;
    float sum = 0;
    for (int64_t k = 0; k < shape.depth; k++) {
      sum = fmaf(element_of(job.a, matrix, row, k), element_of(job.b, matrix, k, column), sum);
    }
    sum *= job.scale;
    if (job.accumulate) sum += element_of(job.out, matrix, row, column);
    store_one({job.out.data, job.out.dtype}, offset_in(job.out, matrix, row, column), sum);
  }
}

// Leaves a product that has no bias and adds to out. That costs a half one more rounding.
void add_bias_first(const zl_cuda_context &context, zl_product &job) {
  const zl_shape shape = {3, {job.shape.batches, job.shape.rows, job.shape.columns}};
  zl_launch work = {};
  work.kernel = job.accumulate ? ZL_KERNEL_ADD : ZL_KERNEL_COPY;
  work.views[0] = {
      job.out.data, job.out.dtype, shape, {job.out.batch_stride, job.out.leading, 1}, {}, 0};
  work.views[1] = {const_cast<void *>(job.bias), job.a.dtype, shape, {0, 0, 1}, {}, 0};
  if (job.accumulate) work.views[2] = work.views[0];
  run_pointwise(context, work);
  job.bias = nullptr;
  job.accumulate = true;
}

zl_status multiply_some(const zl_cuda_context &context, zl_product job) {
  bool taken = false;
  ZL_TRY(zl_products_submit(context.products, &job, &taken));
  if (!taken && job.bias) {
    add_bias_first(context, job);
    ZL_TRY(zl_products_submit(context.products, &job, &taken));
  }
  if (taken) return ZL_OK;
  launch_threads(context, multiply_plainly, job.shape.batches * job.shape.rows * job.shape.columns,
                 job);
  return ZL_OK;
}

matrices from_matrix(matrices batch, int64_t first) {
  batch.data = (char *)batch.data + first * batch.batch_stride * zl_dtype_size(batch.dtype);
  return batch;
}

zl_status multiply_all(const zl_cuda_context &context, const zl_product &job) {
  for (int64_t first = 0; first < job.shape.batches; first += MOST_BATCHES) {
    zl_product some = job;
    some.out = from_matrix(job.out, first);
    some.a = from_matrix(job.a, first);
    some.b = from_matrix(job.b, first);
    some.shape.batches = least(MOST_BATCHES, job.shape.batches - first);
    ZL_TRY(multiply_some(context, some));
  }
  return ZL_OK;
}

} // namespace

zl_status multiply(const zl_cuda_context &context, matrices out, matrices a, matrices b,
                   product_shape shape, bool accumulate) {
  return multiply_all(context, {out, a, b, shape, nullptr, 1, accumulate});
}

zl_status run_matmul(const zl_cuda_context &context, const zl_launch &work) {
  const zl_view &out = work.views[0], &a = work.views[1], &b = work.views[2], &bias = work.views[3];
  product_shape shape = {out.shape.size[0], out.shape.size[1], out.shape.size[2], a.shape.size[2]};
  float scale = work.settings.scaled ? (float)work.settings.scale : 1;
  return multiply_all(context, {matrices_of(out), matrices_of(a), matrices_of(b), shape, bias.data,
                                scale, work.settings.accumulate});
}

} // namespace zl
