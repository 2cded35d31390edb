// cuBLASLt's matrix products, in column-major order, summed in float32.
#include <cublasLt.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstring>

#include "emulator.h"

using namespace emulator;

struct cublasLtContext {};

namespace {

// A layout, and then also an operand.
struct Matrix {
  const void *data;
  cudaDataType type;
  int64_t rows, columns, leading, stride; // as stored
  int32_t batches;
  bool transposed;

  size_t element_bytes() const {
    return type == CUDA_R_32F ? 4 : 2;
  }
  bool fits() const {
    return leading >= std::max<int64_t>(1, rows);
  }

  Range extent(bool written) const {
    if (stride < 0) fault("negative batch strides are not emulated");
    if (uintptr_t(data) % element_bytes()) fault("a product has a misaligned matrix");
    const int64_t count = (batches - 1) * stride + (columns - 1) * leading + rows;
    return {data, count * element_bytes(), written};
  }

  bool batches_overlap() const {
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

  int64_t height() const {
    return transposed ? columns : rows;
  }
  int64_t width() const {
    return transposed ? rows : columns;
  }
};

struct Operation {
  int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void *bias = nullptr;
};

struct Preference {
  uint64_t workspace = 0;
  uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  uint32_t alignments[4] = {256, 256, 256, 256};
};

// It serves only the problem that it was chosen for, and needs all that it was promised.
struct Algorithm {
  uint64_t problem, workspace;
  uint32_t alignments[4];
};

struct Problem {
  Matrix a, b, c;
  Operation operation;

  Problem(cublasLtMatmulDesc_t description, cublasLtMatrixLayout_t left,
          cublasLtMatrixLayout_t right, cublasLtMatrixLayout_t result)
      : a(*reinterpret_cast<Matrix *>(left)),
        b(*reinterpret_cast<Matrix *>(right)),
        c(*reinterpret_cast<Matrix *>(result)),
        operation(*reinterpret_cast<Operation *>(description)) {
    a.transposed = operation.transpose_a != CUBLAS_OP_N;
    b.transposed = operation.transpose_b != CUBLAS_OP_N;
  }

  bool has_bias() const {
    return operation.epilogue == CUBLASLT_EPILOGUE_BIAS;
  }

  cublasStatus_t check() const {
    if (!has_bias() && operation.epilogue != CUBLASLT_EPILOGUE_DEFAULT) {
      fault("cuBLASLt's epilogue %u is not emulated", operation.epilogue);
    }
    if (!a.fits() || !b.fits() || !c.fits() || a.height() != c.rows || b.width() != c.columns ||
        a.width() != b.height() || a.batches != c.batches || b.batches != c.batches ||
        std::min({c.rows, c.columns, a.width(), int64_t(c.batches)}) < 1) {
      return CUBLAS_STATUS_INVALID_VALUE;
    }
    if (c.batches > 65535) fault("a product has more batches than some kernels' grids can count");
    const bool known = a.type == CUDA_R_16F || a.type == CUDA_R_16BF || a.type == CUDA_R_32F;
    const bool served = known && a.type == b.type && (c.type == a.type || c.type == CUDA_R_32F);
    return served ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
  }

  uint64_t hash() const {
    uint64_t bits = operation.epilogue;
    for (const Matrix &m : {a, b, c}) {
      for (int64_t field : {int64_t(m.type), m.rows, m.columns, m.leading, m.stride,
                            int64_t(m.batches), int64_t(m.transposed)}) {
        bits = (bits ^ bits >> 29 ^ field) * 0x9e3779b97f4a7c15;
      }
    }
    return bits;
  }
};

constexpr int LANES = 8, TILE_ROWS = 2 * LANES, TILE_COLUMNS = 6, PANEL_ROWS = 16 * TILE_ROWS;
using Lanes = float __attribute__((vector_size(4 * LANES), aligned(4)));

inline float widen(float value) {
  return value;
}
inline float widen(__half value) {
  static const float *const table = [] {
    float *values = new float[1 << 16];
    for (int bits = 0; bits < 1 << 16; bits++) values[bits] = __half(__half_raw{uint16_t(bits)});
    return values;
  }();
  return table[__half_raw(value).x];
}
inline float widen(__nv_bfloat16 value) {
  const uint32_t bits = uint32_t(__nv_bfloat16_raw(value).x) << 16;
  float wide;
  memcpy(&wide, &bits, sizeof wide);
  return wide;
}

// Copies `count` rows (or columns) of `depth` elements into strips of STRIP, in which those of one
// depth are neighbours. The last strip is padded with zeros.
template <int STRIP, typename T>
void pack(const T *from, int64_t count, int64_t step, int64_t depth, int64_t depth_step,
          float *to) {
  for (int64_t first = 0; first < count; first += STRIP) {
    const int64_t present = std::min<int64_t>(STRIP, count - first);
    for (int64_t p = 0; p < depth; p++, to += STRIP) {
      const T *line = from + first * step + p * depth_step;
      for (int64_t i = 0; i < present; i++) to[i] = widen(line[i * step]);
      std::fill(to + present, to + STRIP, 0);
    }
  }
}

// One strip by another, into the columns of `tile`.
__attribute__((target_clones("avx", "default"))) void multiply(int64_t depth, const float *a,
                                                               const float *b, float *tile) {
  Lanes sums[TILE_COLUMNS][2] = {};
  for (int64_t p = 0; p < depth; p++, a += TILE_ROWS, b += TILE_COLUMNS) {
    const Lanes *column = reinterpret_cast<const Lanes *>(a);
#pragma GCC unroll 6
    for (int j = 0; j < TILE_COLUMNS; j++) {
      sums[j][0] += column[0] * b[j];
      sums[j][1] += column[1] * b[j];
    }
  }
#pragma GCC unroll 6
  for (int j = 0; j < TILE_COLUMNS; j++) {
    reinterpret_cast<Lanes *>(tile)[2 * j] = sums[j][0];
    reinterpret_cast<Lanes *>(tile)[2 * j + 1] = sums[j][1];
  }
}

// The bias has the type of the result.
template <typename T>
void store_tile(const Problem &job, const float *tile, int64_t row, int64_t column, float alpha,
                float beta, T *to) {
  const T *bias = job.has_bias() ? static_cast<const T *>(job.operation.bias) : nullptr;
  for (int64_t j = 0; j < std::min<int64_t>(TILE_COLUMNS, job.c.columns - column); j++) {
    for (int64_t i = 0; i < std::min<int64_t>(TILE_ROWS, job.c.rows - row); i++) {
      T &element = to[row + i + (column + j) * job.c.leading];
      float value = alpha * tile[i + j * TILE_ROWS];
      if (beta != 0) value += beta * widen(element);
      element = bias ? value + widen(bias[row + i]) : value;
    }
  }
}

void run(const Problem &job, float alpha, float beta) {
  const Matrix &a = job.a, &b = job.b, &c = job.c;
  const int64_t depth = a.width(), row_step = a.transposed ? a.leading : 1;
  std::vector<float> left(std::min<int64_t>(PANEL_ROWS, c.rows + TILE_ROWS) * depth);
  std::vector<float> right((c.columns + TILE_COLUMNS) * depth);
  float tile[TILE_ROWS * TILE_COLUMNS];
  for (int64_t batch = 0; batch < c.batches; batch++) {
    b.with(batch, [&](auto *from) {
      pack<TILE_COLUMNS>(from, c.columns, b.transposed ? 1 : b.leading, depth,
                         b.transposed ? b.leading : 1, right.data());
    });
    for (int64_t top = 0; top < c.rows; top += PANEL_ROWS) {
      const int64_t rows = std::min<int64_t>(PANEL_ROWS, c.rows - top);
      a.with(batch, [&](auto *from) {
        pack<TILE_ROWS>(from + top * row_step, rows, row_step, depth, a.transposed ? 1 : a.leading,
                        left.data());
      });
      for (int64_t j = 0; j < c.columns; j += TILE_COLUMNS) {
        for (int64_t i = 0; i < rows; i += TILE_ROWS) {
          multiply(depth, &left[i * depth], &right[j * depth], tile);
          c.with(batch, [&](auto *to) { store_tile(job, tile, top + i, j, alpha, beta, to); });
        }
      }
    }
  }
}

template <typename Handle, typename Object>
cublasStatus_t create(Handle *handle, Object object) {
  const Lock held = lock();
  counts.descriptors++;
  *handle = reinterpret_cast<Handle>(new Object(object));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Object>
cublasStatus_t destroy(void *handle) {
  if (!handle) return CUBLAS_STATUS_INVALID_VALUE;
  const Lock held = lock();
  counts.descriptors--;
  delete static_cast<Object *>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Field>
cublasStatus_t set(Field &field, const void *value, size_t bytes) {
  if (!value || bytes != sizeof field) return CUBLAS_STATUS_INVALID_VALUE;
  memcpy(&field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

} // namespace

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preferred, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int *found) {
  if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (wanted < 1) return CUBLAS_STATUS_INVALID_VALUE;
  if (c != d) fault("only products in place are emulated");
  const Problem job(operation, a, b, c);
  const Preference &preference = *reinterpret_cast<Preference *>(preferred);
  const Lock held = lock();
  counts.plans++;
  *found = 0;
  if (const cublasStatus_t refusal = job.check()) return refusal;
  if (preference.schemes & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) {
    fault("a product may be summed in place, or in the type of its result");
  }
  if (setting("ALGORITHMS", 2) <= job.has_bias()) return CUBLAS_STATUS_NOT_SUPPORTED;
  Algorithm algorithm = {job.hash(), preference.workspace, {}};
  std::copy_n(preference.alignments, 4, algorithm.alignments);
  results[0] = {};
  results[0].workspaceSize = algorithm.workspace;
  memcpy(&results[0].algo, &algorithm, sizeof algorithm);
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void *alpha, const void *A, cublasLtMatrixLayout_t a,
                              const void *B, cublasLtMatrixLayout_t b, const void *beta,
                              const void *C, cublasLtMatrixLayout_t c, void *D,
                              cublasLtMatrixLayout_t d, const cublasLtMatmulAlgo_t *chosen,
                              void *space, size_t space_bytes, cudaStream_t stream) {
  if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (C != D || c != d || !chosen) fault("only planned products in place are emulated");
  Problem job(operation, a, b, c);
  job.a.data = A, job.b.data = B, job.c.data = C;
  Algorithm algorithm;
  memcpy(&algorithm, chosen, sizeof algorithm);
  if (const cublasStatus_t refusal = job.check()) return refusal;
  if (!alpha || !beta || space_bytes < algorithm.workspace || uintptr_t(space) % 256) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }

  const Lock held = lock();
  counts.products++;
  load("LIBRARY", "cuBLASLt");
  if (algorithm.problem != job.hash()) fault("a product has the algorithm of another");
  const void *const operands[] = {A, B, C, D};
  for (int i = 0; i < 4; i++) {
    if (uintptr_t(operands[i]) % algorithm.alignments[i] == 0) continue;
    fault("a product's matrix is less aligned than its algorithm was promised");
  }
  if (job.c.batches_overlap()) fault("the results of a batched product overlap");
  Ranges touched = {job.c.extent(true), job.a.extent(false), job.b.extent(false)};
  if (job.has_bias()) {
    if (uintptr_t(job.operation.bias) % 16) fault("a product's bias is misaligned");
    touched.emplace_back(job.operation.bias, job.c.rows * job.c.element_bytes());
  }
  for (const Range &range : touched) check_access("a product", range, current_views);
  const Range workspace(space, space_bytes, true);
  if (workspace.bytes()) {
    check_access("a product's workspace", workspace, {});
    for (const Range &range : touched) {
      if (range.overlaps(workspace)) fault("a product's matrix lies in its workspace");
    }
    touched.push_back(workspace);
  }
  const float scale = *static_cast<const float *>(alpha), keep = *static_cast<const float *>(beta);
  submit(stream, "a product", touched, [=] {
    poison(workspace.address(), std::min<size_t>(workspace.bytes(), 4096));
    run(job, scale, keep);
    return true;
  });
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
  return create(handle, cublasLtContext());
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  if (Lock held = lock(); handle) wait_for_device(held);
  return destroy<cublasLtContext>(handle);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  return create(layout,
                Matrix{nullptr, type, int64_t(rows), int64_t(columns), leading, 0, 1, false});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy<Matrix>(layout);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void *value, size_t bytes) {
  Matrix &matrix = *reinterpret_cast<Matrix *>(layout);
  if (name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return set(matrix.batches, value, bytes);
  if (name == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET) return set(matrix.stride, value, bytes);
  fault("a layout's attribute %d is not emulated", name);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F) {
    fault("cuBLASLt's compute type %d, with scale type %d, is not emulated", compute, scale);
  }
  return create(operation, Operation());
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return destroy<Operation>(operation);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t description,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void *value, size_t bytes) {
  Operation &operation = *reinterpret_cast<Operation *>(description);
  if (name == CUBLASLT_MATMUL_DESC_TRANSA) return set(operation.transpose_a, value, bytes);
  if (name == CUBLASLT_MATMUL_DESC_TRANSB) return set(operation.transpose_b, value, bytes);
  if (name == CUBLASLT_MATMUL_DESC_EPILOGUE) return set(operation.epilogue, value, bytes);
  if (name == CUBLASLT_MATMUL_DESC_BIAS_POINTER) return set(operation.bias, value, bytes);
  fault("a product's attribute %d is not emulated", name);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) {
  return create(preference, Preference());
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy<Preference>(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preferred,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void *value, size_t bytes) {
  Preference &preference = *reinterpret_cast<Preference *>(preferred);
  const int operand = name - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
  if (operand >= 0 && operand < 4) return set(preference.alignments[operand], value, bytes);
  if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    return set(preference.workspace, value, bytes);
  if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return set(preference.schemes, value, bytes);
  fault("the preference %d is not emulated", name);
}

const char *cublasLtGetStatusString(cublasStatus_t status) {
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
