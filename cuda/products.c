// cuBLASLt reads by columns, so it is asked for out^T = b^T a^T, along whose rows the bias runs.
#include "products.h"

#include <cublasLt.h>
#include <string.h>

#include "base/allocate.h"
#include "base/sizes.h"

#define TRY_CUBLAS(call)                                  \
  do {                                                    \
    const cublasStatus_t refusal = (call);                \
    if (refusal != CUBLAS_STATUS_SUCCESS) return refusal; \
  } while (0)

// Tensor cores need no more. A buffer's address varies with the budget and the layout, but only by
// multiples of this, so neither can change an algorithm.
enum { FULL_ALIGNMENT = 16 };

// Each shape has one set, in which the plan that was used longest ago gives way.
enum { SET_BITS = 7, SETS = 1 << SET_BITS, PLANS_IN_SET = 8 };

enum { LEFT, RIGHT, OUT, OPERANDS };

typedef struct operand_key {
  int64_t dtype, transposed, leading, batch_stride, alignment;
} operand_key;

// All that an algorithm depends on. It has no padding, so it compares as bytes.
typedef struct plan_key {
  zl_product_shape shape;
  operand_key operands[OPERANDS];
  int64_t has_bias;
} plan_key;

typedef struct plan {
  plan_key key;
  cublasLtMatmulDesc_t operation; // NULL if cuBLASLt has no algorithm
  cublasLtMatrixLayout_t layouts[OPERANDS];
  cublasLtMatmulAlgo_t algorithm;
  uint64_t last_use;
} plan;

struct zl_products {
  cublasLtHandle_t library;
  cublasLtMatmulPreference_t preference;
  cudaStream_t stream;
  void *workspace;
  uint64_t uses;
  plan plans[SETS][PLANS_IN_SET];
};

static operand_key key_of_operand(const zl_matrices *batch, int64_t batches) {
  const int64_t stride = batches > 1 ? batch->batch_stride : 0;
  const int64_t offsets = (intptr_t)batch->data | FULL_ALIGNMENT |
                          (batch->leading | stride) * zl_dtype_size(batch->dtype);
  return (operand_key){batch->dtype, batch->transposed, batch->leading, stride, offsets & -offsets};
}

static plan_key key_of(const zl_product *product) {
  const int64_t batches = product->shape.batches;
  return (plan_key){product->shape,
                    {[LEFT] = key_of_operand(&product->b, batches),
                     [RIGHT] = key_of_operand(&product->a, batches),
                     [OUT] = key_of_operand(&product->out, batches)},
                    product->bias != NULL};
}

static size_t set_of(const plan_key *key) {
  uint64_t words[sizeof *key / sizeof(uint64_t)];
  memcpy(words, key, sizeof words);
  uint64_t hash = 0;
  for (int i = 0; i < ZL_COUNT(words); i++) hash = (hash + words[i]) * 0x9e3779b97f4a7c15;
  return hash >> (64 - SET_BITS);
}

// Leaves a plan that says there is no algorithm.
static void give_up(plan *old) {
  if (old->operation) cublasLtMatmulDescDestroy(old->operation);
  for (int i = 0; i < OPERANDS; i++) {
    if (old->layouts[i]) cublasLtMatrixLayoutDestroy(old->layouts[i]);
  }
  *old = (plan){.key = old->key, .last_use = old->last_use};
}

static cublasStatus_t describe_operand(plan *made, int index, int64_t rows, int64_t columns) {
  const operand_key *operand = &made->key.operands[index];
  const cudaDataType type = operand->dtype == ZL_FLOAT32   ? CUDA_R_32F
                            : operand->dtype == ZL_FLOAT16 ? CUDA_R_16F
                                                           : CUDA_R_16BF;
  const int32_t batches = (int32_t)made->key.shape.batches;
  cublasLtMatrixLayout_t *layout = &made->layouts[index];
  TRY_CUBLAS(cublasLtMatrixLayoutCreate(layout, type, operand->transposed ? columns : rows,
                                        operand->transposed ? rows : columns, operand->leading));
  TRY_CUBLAS(cublasLtMatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batches,
                                              sizeof batches));
  return cublasLtMatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                          &operand->batch_stride, sizeof operand->batch_stride);
}

static cublasStatus_t set_option(const plan *made, cublasLtMatmulDescAttributes_t option,
                                 int32_t value) {
  return cublasLtMatmulDescSetAttribute(made->operation, option, &value, sizeof value);
}

static cublasStatus_t set_bias(const plan *made, const void *bias) {
  return cublasLtMatmulDescSetAttribute(made->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                                        (const void *)&bias, sizeof bias);
}

static cublasStatus_t describe(const zl_products *products, plan *made) {
  const plan_key *key = &made->key;
  TRY_CUBLAS(describe_operand(made, LEFT, key->shape.columns, key->shape.depth));
  TRY_CUBLAS(describe_operand(made, RIGHT, key->shape.depth, key->shape.rows));
  TRY_CUBLAS(describe_operand(made, OUT, key->shape.columns, key->shape.rows));
  // This compute type never rounds to TF32.
  TRY_CUBLAS(cublasLtMatmulDescCreate(&made->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  TRY_CUBLAS(set_option(made, CUBLASLT_MATMUL_DESC_TRANSA,
                        key->operands[LEFT].transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
  TRY_CUBLAS(set_option(made, CUBLASLT_MATMUL_DESC_TRANSB,
                        key->operands[RIGHT].transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
  if (!key->has_bias) return CUBLAS_STATUS_SUCCESS;
  TRY_CUBLAS(set_option(made, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
  // The heuristic looks at this pointer's alignment, so it is shown a stand-in with the least.
  return set_bias(made, (char *)products->workspace + FULL_ALIGNMENT);
}

static cublasStatus_t prefer(const zl_products *products,
                             cublasLtMatmulPreferenceAttributes_t option, uint32_t value) {
  return cublasLtMatmulPreferenceSetAttribute(products->preference, option, &value, sizeof value);
}

static cublasStatus_t choose_algorithm(const zl_products *products, plan *made) {
  const operand_key *operands = made->key.operands;
  TRY_CUBLAS(describe(products, made));
  TRY_CUBLAS(
      prefer(products, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, operands[LEFT].alignment));
  TRY_CUBLAS(
      prefer(products, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, operands[RIGHT].alignment));
  TRY_CUBLAS(prefer(products, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, operands[OUT].alignment));
  TRY_CUBLAS(prefer(products, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, operands[OUT].alignment));
  cublasLtMatmulHeuristicResult_t best;
  int found = 0;
  TRY_CUBLAS(cublasLtMatmulAlgoGetHeuristic(
      products->library, made->operation, made->layouts[LEFT], made->layouts[RIGHT],
      made->layouts[OUT], made->layouts[OUT], products->preference, 1, &best, &found));
  if (found == 0 || best.state != CUBLAS_STATUS_SUCCESS) return CUBLAS_STATUS_NOT_SUPPORTED;
  made->algorithm = best.algo;
  return CUBLAS_STATUS_SUCCESS;
}

// cuBLASLt has both answers for a size or an alignment that it does not serve.
static bool is_declined(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE;
}

static cublasStatus_t find_plan(zl_products *products, const plan_key *key, plan **found) {
  plan *set = products->plans[set_of(key)];
  plan *oldest = set;
  for (plan *known = set; known < set + PLANS_IN_SET; known++) {
    *found = known;
    if (memcmp(&known->key, key, sizeof *key) == 0) return CUBLAS_STATUS_SUCCESS;
    if (known->last_use < oldest->last_use) oldest = known;
  }
  *found = oldest;
  give_up(oldest);
  oldest->key = *key;
  return choose_algorithm(products, oldest);
}

static cublasStatus_t run(const zl_products *products, const plan *chosen,
                          const zl_product *product) {
  const float kept = product->accumulate ? 1 : 0;
  if (product->bias) TRY_CUBLAS(set_bias(chosen, product->bias));
  return cublasLtMatmul(products->library, chosen->operation, &product->scale, product->b.data,
                        chosen->layouts[LEFT], product->a.data, chosen->layouts[RIGHT], &kept,
                        product->out.data, chosen->layouts[OUT], product->out.data,
                        chosen->layouts[OUT], &chosen->algorithm, products->workspace,
                        ZL_PRODUCT_WORKSPACE_BYTES, products->stream);
}

// The epilogue reads a bias in the dtype of out, and some of its kernels assume full alignment.
static bool fits_epilogue(const zl_product *product) {
  return product->out.dtype == product->a.dtype && (uintptr_t)product->bias % FULL_ALIGNMENT == 0;
}

zl_status zl_products_submit(zl_products *products, const zl_product *product, bool *taken) {
  *taken = false;
  if (product->shape.depth == 0 || (product->bias && !fits_epilogue(product))) return ZL_OK;
  const plan_key key = key_of(product);
  plan *chosen = NULL;
  cublasStatus_t status = find_plan(products, &key, &chosen);
  chosen->last_use = ++products->uses;
  if (status == CUBLAS_STATUS_SUCCESS)
    status = chosen->operation ? run(products, chosen, product) : CUBLAS_STATUS_NOT_SUPPORTED;
  *taken = status == CUBLAS_STATUS_SUCCESS;
  if (*taken) return ZL_OK;
  give_up(chosen);
  if (is_declined(status)) return ZL_OK;
  *chosen = (plan){0}; // a passing failure must not choose another kernel for good
  return zl_fail(ZL_IO, "cuBLASLt could not multiply [%lld, %lld] by [%lld, %lld]: %s",
                 (long long)key.shape.rows, (long long)key.shape.depth, (long long)key.shape.depth,
                 (long long)key.shape.columns, cublasLtGetStatusString(status));
}

// A linear layer's three products, in each precision. Their values do not matter.
zl_status zl_products_rehearse(zl_products *products, int multiprocessors, void *scratch) {
  enum { LONGEST_SIDE = 2048 }; // two such matrices of float32 fill the scratch
  const int64_t side = zl_min(zl_round_up(16L * multiprocessors, 64), LONGEST_SIDE);
  const zl_dtype dtypes[] = {ZL_FLOAT32, ZL_FLOAT16, ZL_BFLOAT16};
  void *result = (char *)scratch + ZL_PRODUCT_WORKSPACE_BYTES / 2;
  for (int i = 0; i < ZL_COUNT(dtypes); i++) {
    const zl_matrices plain = {scratch, dtypes[i], side, 0, false};
    const zl_matrices turned = {scratch, dtypes[i], side, 0, true};
    const zl_matrices out = {result, dtypes[i], side, 0, false};
    const zl_matrices gradient = {result, ZL_FLOAT32, side, 0, false};
    const zl_product_shape shape = {1, side, side, side};
    const zl_product layer[] = {{out, plain, turned, shape, scratch, 1, false},
                                {out, plain, plain, shape, NULL, 1, false},
                                {gradient, turned, plain, shape, NULL, 1, true}};
    bool taken = false;
    for (int j = 0; j < ZL_COUNT(layer); j++)
      ZL_TRY(zl_products_submit(products, &layer[j], &taken));
  }
  return ZL_OK;
}

static cublasStatus_t start(zl_products *products) {
  const uint64_t bytes = ZL_PRODUCT_WORKSPACE_BYTES;
  TRY_CUBLAS(cublasLtCreate(&products->library));
  TRY_CUBLAS(cublasLtMatmulPreferenceCreate(&products->preference));
  TRY_CUBLAS(cublasLtMatmulPreferenceSetAttribute(
      products->preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &bytes, sizeof bytes));
  // A sum that is split keeps its parts in float32, and adds them in a pass of its own.
  return prefer(products, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
}

zl_status zl_products_open(cudaStream_t stream, void *workspace, zl_products **products) {
  zl_products *opened = zl_allocate(1, sizeof *opened);
  if (!opened) return ZL_NO_MEMORY;
  opened->stream = stream;
  opened->workspace = workspace;
  const cublasStatus_t status = start(opened);
  if (status == CUBLAS_STATUS_SUCCESS) {
    *products = opened;
    return ZL_OK;
  }
  zl_products_close(opened);
  return zl_fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ZL_NO_MEMORY : ZL_IO,
                 "cuBLASLt cannot start: %s", cublasLtGetStatusString(status));
}

void zl_products_close(zl_products *products) {
  if (!products) return;
  for (int set = 0; set < SETS; set++) {
    for (int i = 0; i < PLANS_IN_SET; i++) give_up(&products->plans[set][i]);
  }
  if (products->preference) cublasLtMatmulPreferenceDestroy(products->preference);
  if (products->library) cublasLtDestroy(products->library);
  free(products);
}
