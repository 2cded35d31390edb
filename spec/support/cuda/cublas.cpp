// cuBLAS's matrix products, in column-major order, summed in float32.
#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstring>

#include "emulator.h"

using namespace emulator;

struct cublasContext {
  cudaStream_t stream = nullptr;
  Range workspace;
  bool tf32 = false;
};

namespace {

struct Matrix {
  const void *data;
  cudaDataType type;
  int64_t rows, columns, leading, stride; // as stored
  bool transposed;

  size_t element_bytes() const {
    return type == CUDA_R_32F ? 4 : 2;
  }
  bool fits() const {
    return leading >= std::max<int64_t>(1, rows);
  }

  Range extent(int64_t batches, bool written) const {
    if (stride < 0) fault("negative batch strides are not emulated");
    if (uintptr_t(data) % element_bytes()) fault("a product has a misaligned matrix");
    const int64_t count = (batches - 1) * stride + (columns - 1) * leading + rows;
    return {data, count * element_bytes(), written};
  }

  bool batches_overlap(int64_t batches) const {
    for (int64_t batch = 1; batch < batches; batch++) {
      const int64_t column = batch * stride / leading, row = batch * stride % leading;
      if (row < rows ? column < columns : leading - row < rows && column + 1 < columns) return true;
    }
    return false;
  }

  // Calls `visit` with a typed pointer to one batch.
  template <typename Visit>
  void with(int64_t batch, Visit visit) const {
    void *base = const_cast<void *>(data);
    if (type == CUDA_R_32F) visit(static_cast<float *>(base) + batch * stride);
    if (type == CUDA_R_16F) visit(static_cast<__half *>(base) + batch * stride);
    if (type == CUDA_R_16BF) visit(static_cast<__nv_bfloat16 *>(base) + batch * stride);
  }

  // Writes op(this) with `height` floats to a column.
  void unpack(int64_t batch, int64_t height, bool tf32, std::vector<float> &to) const {
    const int64_t down = transposed ? height : 1, across = transposed ? 1 : height;
    with(batch, [&](auto *from) {
      for (int64_t j = 0; j < columns; j++) {
        for (int64_t i = 0; i < rows; i++) to[i * down + j * across] = from[i + j * leading];
      }
    });
    if (!tf32) return;
    for (float &value : to) {
      uint32_t bits;
      memcpy(&bits, &value, 4);
      bits &= ~0x1fffu;
      memcpy(&value, &bits, 4);
    }
  }
};

constexpr int TILE_ROWS = 8, TILE_COLUMNS = 8;
using Column = float __attribute__((vector_size(4 * TILE_ROWS), aligned(4)));

// m and n are whole numbers of tiles.
__attribute__((target_clones("avx", "default"))) void multiply(int64_t m, int64_t n, int64_t k,
                                                               const float *a, const float *b,
                                                               float *c) {
  for (int64_t j = 0; j < n; j += TILE_COLUMNS) {
    for (int64_t i = 0; i < m; i += TILE_ROWS) {
      Column sums[TILE_COLUMNS] = {};
      for (int64_t p = 0; p < k; p++) {
        const Column column = *reinterpret_cast<const Column *>(a + i + p * m);
#pragma GCC unroll 8
        for (int t = 0; t < TILE_COLUMNS; t++) sums[t] += column * b[p + (j + t) * k];
      }
      for (int t = 0; t < TILE_COLUMNS; t++) memcpy(c + i + (j + t) * m, &sums[t], sizeof(Column));
    }
  }
}

void run(const Matrix &a, const Matrix &b, const Matrix &c, int64_t k, int64_t batches, float alpha,
         float beta, bool tf32) {
  const int64_t m = (c.rows + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS;
  const int64_t n = (c.columns + TILE_COLUMNS - 1) / TILE_COLUMNS * TILE_COLUMNS;
  std::vector<float> left(m * k), right(k * n), product(m * n);
  for (int64_t batch = 0; batch < batches; batch++) {
    a.unpack(batch, m, tf32, left);
    b.unpack(batch, k, tf32, right);
    multiply(m, n, k, left.data(), right.data(), product.data());
    c.with(batch, [&](auto *to) {
      for (int64_t j = 0; j < c.columns; j++) {
        for (int64_t i = 0; i < c.rows; i++) {
          auto &element = to[i + j * c.leading];
          const float scaled = alpha * product[i + j * m];
          element = beta == 0 ? scaled : scaled + beta * float(element);
        }
      }
    });
  }
}

Matrix operand(const void *data, cudaDataType type, cublasOperation_t operation, int64_t rows,
               int64_t columns, int64_t leading, int64_t stride) {
  const bool transposed = operation != CUBLAS_OP_N;
  if (transposed) std::swap(rows, columns);
  return {data, type, rows, columns, leading, stride, transposed};
}

} // namespace

cublasStatus_t cublasGemmStridedBatchedEx_64(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int64_t m, int64_t n,
    int64_t k, const void *alpha, const void *A, cudaDataType Atype, int64_t lda, long long strideA,
    const void *B, cudaDataType Btype, int64_t ldb, long long strideB, const void *beta, void *C,
    cudaDataType Ctype, int64_t ldc, long long strideC, int64_t batches,
    cublasComputeType_t compute, cublasGemmAlgo_t) {
  if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  const Matrix a = operand(A, Atype, transa, m, k, lda, strideA);
  const Matrix b = operand(B, Btype, transb, k, n, ldb, strideB);
  const Matrix c = operand(C, Ctype, CUBLAS_OP_N, m, n, ldc, strideC);
  if (m < 0 || n < 0 || k < 0 || batches < 0 || transa > CUBLAS_OP_C || transb > CUBLAS_OP_C ||
      !a.fits() || !b.fits() || !c.fits() || !alpha || !beta) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const bool fast = compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  if (!fast && compute != CUBLAS_COMPUTE_32F && compute != CUBLAS_COMPUTE_32F_PEDANTIC) {
    fault("cuBLAS's compute type %d is not emulated", compute);
  }
  const bool halves = Atype == CUDA_R_16F || Atype == CUDA_R_16BF;
  if (Atype != Btype || (Ctype != Atype && Ctype != CUDA_R_32F) ||
      (halves ? fast : Atype != CUDA_R_32F)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  if (m == 0 || n == 0 || batches == 0) return CUBLAS_STATUS_SUCCESS;

  const Lock held = lock();
  counts.products++;
  if (c.batches_overlap(batches)) fault("the results of a batched product overlap");
  Ranges touched = {c.extent(batches, true)};
  if (k > 0) touched.insert(touched.end(), {a.extent(batches, false), b.extent(batches, false)});
  for (const Range &range : touched) check_access("a product", range, current_views);
  const Range workspace = handle->workspace;
  if (workspace.bytes()) {
    check_access("a product's workspace", workspace, {});
    for (const Range &range : touched) {
      if (range.overlaps(workspace)) fault("a product's matrix lies in its workspace");
    }
    touched.push_back(workspace);
  }
  const bool tf32 = !halves && (fast || (handle->tf32 && compute == CUBLAS_COMPUTE_32F));
  const float scale = *static_cast<const float *>(alpha), keep = *static_cast<const float *>(beta);
  submit(handle->stream, "a product", touched, [=] {
    poison(workspace.address(), std::min<size_t>(workspace.bytes(), 4096));
    run(a, b, c, k, batches, scale, keep, tf32);
    return true;
  });
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n, int k,
    const void *alpha, const void *A, cudaDataType Atype, int lda, long long strideA, const void *B,
    cudaDataType Btype, int ldb, long long strideB, const void *beta, void *C, cudaDataType Ctype,
    int ldc, long long strideC, int batches, cublasComputeType_t compute, cublasGemmAlgo_t algo) {
  return cublasGemmStridedBatchedEx_64(handle, transa, transb, m, n, k, alpha, A, Atype, lda,
                                       strideA, B, Btype, ldb, strideB, beta, C, Ctype, ldc,
                                       strideC, batches, compute, algo);
}

cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t transa,
                               cublasOperation_t transb, int64_t m, int64_t n, int64_t k,
                               const void *alpha, const void *A, cudaDataType Atype, int64_t lda,
                               const void *B, cudaDataType Btype, int64_t ldb, const void *beta,
                               void *C, cudaDataType Ctype, int64_t ldc,
                               cublasComputeType_t compute, cublasGemmAlgo_t algo) {
  return cublasGemmStridedBatchedEx_64(handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B,
                                       Btype, ldb, 0, beta, C, Ctype, ldc, 0, 1, compute, algo);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void *alpha,
                            const void *A, cudaDataType Atype, int lda, const void *B,
                            cudaDataType Btype, int ldb, const void *beta, void *C,
                            cudaDataType Ctype, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t algo) {
  return cublasGemmEx_64(handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta,
                         C, Ctype, ldc, compute, algo);
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  Lock held = lock();
  wait_for_device(held);
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  // cuBLAS would go back to a pool of its own, which no budget counts.
  if (handle->workspace.bytes()) fault("cublasSetStream drops the workspace that was set");
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes) {
  if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (uintptr_t(workspace) % 256) return CUBLAS_STATUS_INVALID_VALUE;
  handle->workspace = {workspace, bytes, true};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  handle->tf32 =
      (mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) == CUBLAS_TF32_TENSOR_OP_MATH;
  return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS:
      return "success";
    case CUBLAS_STATUS_NOT_INITIALIZED:
      return "the library was not initialized";
    case CUBLAS_STATUS_INVALID_VALUE:
      return "an unsupported value or parameter was passed to the function";
    case CUBLAS_STATUS_NOT_SUPPORTED:
      return "the requested functionality is not supported";
    default:
      return "unknown status";
  }
}
