// Small CUDA programs, each with a correct form and a faulty one.
//
//   self_test CASE [faulty]     the status is 0 if the result is right
#include <cublasLt.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <initializer_list>

#include "../../../cuda/kernels/ptx.h"
#include "../../../cuda/launch.h"
#include "emulator.h"

namespace {

constexpr int N = 128;
bool faulty;
cudaStream_t stream, other_stream;

void expect(bool holds, const char *complaint = "wrong result") {
  if (holds) return;
  fprintf(stderr, "%s\n", complaint);
  _exit(1);
}

void check(cudaError_t error) {
  expect(error == cudaSuccess, cudaGetErrorString(error));
}

void check(cublasStatus_t status) {
  expect(status == CUBLAS_STATUS_SUCCESS, cublasLtGetStatusString(status));
}

void check(ncclResult_t result) {
  expect(result == ncclSuccess, ncclGetErrorString(result));
}

template <typename T = float>
T *fresh(int count = N) {
  T *address;
  check(cudaMalloc(&address, count * sizeof(T)));
  return address;
}

float *pinned() {
  float *address = new float[N]();
  check(cudaHostRegister(address, N * sizeof(float), cudaHostRegisterDefault));
  return address;
}

template <typename T>
__global__ void count_up(T *out, int count, int first) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = float(first + i);
}

template <typename T = float>
T *counted(int first = 0) {
  T *address = fresh<T>();
  launch(count_up<T>, 2, N / 2, stream, address, N, first);
  return address;
}

float fetch(const float *address, cudaStream_t on = stream) {
  float value = 0;
  check(cudaMemcpyAsync(&value, address, sizeof value, cudaMemcpyDeviceToHost, on));
  return value;
}

enum Flaw { NONE, NO_BARRIER, DIVERGENT_BARRIER, DIVERGENT_SHUFFLE, UNWRITTEN };

__global__ void sum(float *out, const __nv_bfloat16 *x, Flaw flaw) {
  __shared__ float warps[N / 32];
  float value = x[threadIdx.x];
  for (int step = 16; step > 0; step /= 2) {
    if (flaw == DIVERGENT_SHUFFLE && threadIdx.x == 5) break;
    value += __shfl_down_sync(~0u, value, step);
  }
  if (threadIdx.x % 32 == 0 && flaw != UNWRITTEN) warps[threadIdx.x / 32] = value;
  if (flaw != NO_BARRIER && (flaw != DIVERGENT_BARRIER || threadIdx.x < 64)) __syncthreads();
  if (threadIdx.x == 0) *out = warps[0] + warps[1] + warps[2] + warps[3];
}

template <Flaw flaw>
void reduction() {
  float *out = fresh();
  launch(sum, 1, N, stream, out, counted<__nv_bfloat16>(), faulty ? flaw : NONE);
  expect(fetch(out) == N * (N - 1) / 2);
}

void event() {
  const float *x = counted();
  cudaEvent_t written;
  check(cudaEventCreateWithFlags(&written, cudaEventDisableTiming));
  check(cudaEventRecord(written, stream));
  if (!faulty) check(cudaStreamWaitEvent(other_stream, written, 0));
  expect(fetch(x + 7, other_stream) == 7);
}

// The upload must end before its source changes.
void late_upload() {
  float *host = pinned(), *x = fresh();
  host[0] = 1;
  check(cudaMemcpyAsync(x, host, sizeof(float), cudaMemcpyHostToDevice, stream));
  cudaEvent_t uploaded;
  check(cudaEventCreateWithFlags(&uploaded, cudaEventDisableTiming));
  check(cudaEventRecord(uploaded, stream));
  while (cudaEventQuery(uploaded) == cudaErrorNotReady && !faulty) continue;
  host[0] = 2;
  expect(fetch(x) == 1);
}

void race() {
  float *x = fresh(), *host = pinned();
  check(cudaMemcpyAsync(host, x, sizeof(float), cudaMemcpyDeviceToHost, stream));
  if (!faulty) check(cudaStreamSynchronize(stream));
  check(cudaMemcpyAsync(x, pinned(), sizeof(float), cudaMemcpyHostToDevice, other_stream));
}

void overrun() {
  float *x = fresh(N - 1);
  launch(count_up<float>, 1, N, stream, x, faulty ? N : N - 1, 0);
  expect(fetch(x + 7) == 7);
}

// As module.cpp describes a launch on one block of an arena.
void view_overrun() {
  float *x = fresh();
  emulator::add_block({x, N * sizeof(float)});
  emulator::current_views = {{x, 10 * sizeof(float), true}};
  launch(count_up<float>, 1, N, stream, x, faulty ? 11 : 10, 0);
  expect(fetch(x + 7) == 7);
}

void freed_block() {
  float *x = counted();
  emulator::add_block({x, 64});
  if (faulty) emulator::remove_block({x, 64});
  fetch(x);
}

void reused_block() {
  float *x = counted();
  if (faulty) emulator::add_block({x, 64});
  expect(fetch(x + 7) == 7);
}

// A second wait for the same work is none.
void waits() {
  counted();
  check(cudaStreamSynchronize(stream));
  if (faulty) counted();
  check(cudaStreamSynchronize(stream));
  expect(emulator::counts.waits == 1);
}

void fresh_memory() {
  const float value = fetch(faulty ? fresh() : counted());
  expect(value == value);
}

void host_access() {
  const float *x = counted();
  check(cudaStreamSynchronize(stream));
  expect((faulty ? x[7] : fetch(x + 7)) == 7);
}

void host_pointer() {
  float host[N];
  launch(count_up<float>, 1, N, stream, faulty ? host : fresh(), N, 0);
  check(cudaStreamSynchronize(stream));
}

__global__ void last_of_four(float *out, const float *x) {
  const float4 four = *reinterpret_cast<const float4 *>(x);
  *out = four.w;
}

void alignment() {
  float *out = fresh();
  launch(last_of_four, 1, 1, stream, out, counted() + (faulty ? 2 : 4));
  expect(fetch(out) == 7);
}

void launch_limit() {
  launch(count_up<float>, dim3(1, faulty ? 65536 : 65535), 1, stream, fresh(), 0, 0);
  check(cudaGetLastError());
}

// Each thread reads what another copied.
__global__ void mirror(float *out, const float *x, int place, bool waits) {
  zl::ptx::start_copy_16(place + 16 * threadIdx.x, x + 4 * threadIdx.x, threadIdx.x > 0);
  if (waits) zl::ptx::wait_for_copies();
  __syncthreads();
  out[threadIdx.x] = ((const float *)(zl::ptx::shared_memory() + place))[N - 1 - 4 * threadIdx.x];
}

void late_copy(int place, int shared_bytes, bool waits) {
  float *out = fresh();
  launch_sharing(mirror, 1, N / 4, shared_bytes, stream, out, counted(), place, waits);
  check(cudaGetLastError());
  expect(fetch(out) == N - 1 && fetch(out + N / 4 - 1) == 0);
}

void shared_limit() {
  const auto nothing = [](const void *) {};
  const emulator::Kernel unasked = {"", &N, sizeof N, nothing, &N, (48 << 10) + faulty};
  emulator::launch(unasked, 1, 1, stream);
  check(cudaGetLastError());
}

// out [16, 16] <- a b^T, or a b if b is loaded transposed, where both are [16, 16].
__global__ void square(float *out, const uint16_t *a, const uint16_t *b, bool bfloat,
                       bool transposed, int absent_lane) {
  const int lane = threadIdx.x;
  zl::ptx::start_copy_16(16 * lane, a + 8 * lane, true);
  zl::ptx::start_copy_16(512 + 16 * lane, b + 8 * lane, true);
  zl::ptx::wait_for_copies();
  __syncwarp();
  uint32_t left[4], right[4];
  zl::ptx::load_matrices(left, lane % 16 * 32 + lane / 16 * 16);
  if (transposed) {
    zl::ptx::load_transposed_matrices(right, 512 + lane % 16 * 32 + lane / 16 * 16);
  } else {
    zl::ptx::load_matrices(right, 512 + (lane % 8 + lane / 16 * 8) * 32 + lane / 8 % 2 * 16);
  }
  for (int half = 0; half < 2; half++) {
    float sums[4] = {};
    if (lane == absent_lane) continue;
    zl::ptx::multiply_add(bfloat, sums, left, right[2 * half], right[2 * half + 1]);
    for (int i = 0; i < 4; i++) {
      out[(lane / 4 + i / 2 * 8) * 16 + 8 * half + lane % 4 * 2 + i % 2] = sums[i];
    }
  }
}

// Element i of a is i, and of b i - 99, which either kind of half holds exactly.
template <typename Half>
void tensor_core(bool transposed) {
  Half *a = fresh<Half>(256), *b = fresh<Half>(256);
  float *out = fresh(256);
  launch(count_up<Half>, 1, 256, stream, a, 256, 0);
  launch(count_up<Half>, 1, 256, stream, b, 256, -99);
  launch_sharing(square, 1, 32, 1024, stream, out, (const uint16_t *)a, (const uint16_t *)b,
                 std::is_same_v<Half, __nv_bfloat16>, transposed, faulty ? 5 : -1);
  for (int row = 0; row < 16; row++) {
    for (int column = 0; column < 16; column++) {
      int sum = 0;
      for (int i = 0; i < 16; i++) {
        sum += (16 * row + i) * ((transposed ? 16 * i + column : 16 * column + i) - 99);
      }
      expect(fetch(out + 16 * row + column) == float(sum));
    }
  }
}

void capacity() {
  size_t free_bytes, total;
  check(cudaMemGetInfo(&free_bytes, &total));
  fresh<char>(free_bytes + faulty);
}

// [0 1 2; 3 4 5] by [0 3; 1 4; 2 5] is [5 14; 14 50].
void product(int lda, cudaDataType result_type, int shift = 0) {
  cublasLtHandle_t library;
  cublasLtMatmulDesc_t operation;
  cublasLtMatrixLayout_t a, b, c;
  cublasLtMatmulPreference_t preference;
  const cublasOperation_t transposed = CUBLAS_OP_T;
  const uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  check(cublasLtCreate(&library));
  check(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  check(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, 4));
  check(cublasLtMatrixLayoutCreate(&a, CUDA_R_16BF, 3, 2, lda));
  check(cublasLtMatrixLayoutCreate(&b, CUDA_R_16BF, 3, 2, 3));
  check(cublasLtMatrixLayoutCreate(&c, result_type, 2, 2, 2));
  check(cublasLtMatmulPreferenceCreate(&preference));
  check(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                             &schemes, 4));
  cublasLtMatmulHeuristicResult_t best;
  int found;
  check(
      cublasLtMatmulAlgoGetHeuristic(library, operation, a, b, c, c, preference, 1, &best, &found));
  const __nv_bfloat16 *x = counted<__nv_bfloat16>();
  float *out = fresh() + shift;
  const float one = 1, zero = 0;
  check(cublasLtMatmul(library, operation, &one, x, a, x, b, &zero, out, c, out, c, &best.algo,
                       nullptr, 0, stream));
  expect(fetch(out) == 5 && fetch(out + 1) == 14 && fetch(out + 2) == 14 && fetch(out + 3) == 50);
}

// Rank r's element i is 1000 r + i.
void run_rank(ncclUniqueId id, int rank, int count, bool sum_first) {
  ncclComm_t comm;
  check(ncclCommInitRank(&comm, 2, id, rank));
  float *x = counted(1000 * rank), *gathered = fresh(), *summed = fresh(), *piece = fresh(),
        *exchanged = fresh();
  if (sum_first) check(ncclAllReduce(x, summed, 4, ncclFloat32, ncclSum, comm, stream));
  check(ncclAllGather(x, gathered, count, ncclFloat32, comm, stream));
  if (!sum_first) check(ncclAllReduce(x, summed, 4, ncclFloat32, ncclSum, comm, stream));
  check(ncclReduceScatter(x, piece, 4, ncclFloat32, ncclSum, comm, stream));
  check(ncclGroupStart());
  for (int peer : {0, 1}) {
    check(ncclSend(x + peer, 1, ncclFloat32, peer, comm, stream));
    check(ncclRecv(exchanged + peer, 1, ncclFloat32, peer, comm, stream));
  }
  check(ncclGroupEnd());
  check(ncclBroadcast(x, x, 4, ncclFloat32, 1, comm, stream));

  cudaEvent_t done;
  check(cudaEventCreateWithFlags(&done, cudaEventDisableTiming));
  check(cudaEventRecord(done, stream));
  while (cudaEventQuery(done) == cudaErrorNotReady) {
    ncclResult_t state;
    check(ncclCommGetAsyncError(comm, &state));
    check(state);
    usleep(10);
  }
  expect(fetch(gathered + 1) == 1 && fetch(gathered + 5) == 1001 && fetch(summed + 3) == 1006);
  expect(fetch(piece) == 1000 + 8 * rank && fetch(exchanged + 1) == 1000 + rank);
  expect(fetch(x + 2) == 1002);
  check(ncclCommDestroy(comm));
}

// The parent ends both ranks when one fails, as mpirun would.
void two_ranks(int second_count, bool second_sums_first) {
  ncclUniqueId id;
  check(ncclGetUniqueId(&id));
  pid_t ranks[2];
  for (int rank : {0, 1}) {
    if ((ranks[rank] = fork()) > 0) continue;
    expect(ranks[rank] == 0, "cannot fork");
    run_rank(id, rank, rank ? second_count : 4, rank && second_sums_first);
    _exit(0);
  }
  int first = 0, second = 0;
  const pid_t ended = wait(&first);
  if (first) kill(ranks[ended == ranks[0]], SIGKILL);
  wait(&second);
  expect(!first && !second, "a rank failed");
}

void await_call(ncclComm_t comm) {
  ncclResult_t state = ncclInProgress;
  while (state == ncclInProgress) check(ncclCommGetAsyncError(comm, &state));
  check(state);
}

enum class Misuse { UNREADY, UNQUEUED, ABORTED_IN_CALL, ABORTED, UNCLEARED };

template <Misuse misuse>
void non_blocking() {
  const auto makes = [](Misuse mistake) { return faulty && mistake == misuse; };
  ncclUniqueId id;
  check(ncclGetUniqueId(&id));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm;
  expect(ncclCommInitRankConfig(&comm, 1, id, 0, &config) == ncclInProgress);
  if (!makes(Misuse::UNREADY)) await_call(comm);
  float *x = counted(0), *gathered = fresh();
  check(ncclGroupStart());
  check(ncclAllGather(x, gathered, 4, ncclFloat32, comm, stream));
  if (makes(Misuse::ABORTED_IN_CALL)) check(ncclCommAbort(comm));
  const ncclResult_t result = ncclGroupEnd();
  expect(result == ncclInProgress, ncclGetLastError(comm));
  if (makes(Misuse::ABORTED)) check(ncclCommAbort(comm));
  if (!makes(Misuse::UNQUEUED)) await_call(comm);
  check(cudaStreamSynchronize(stream));
  expect(fetch(gathered + 3) == 3);
  int size;
  if (!makes(Misuse::UNCLEARED)) check(ncclCommCount(comm, &size));
  check(ncclGetUniqueId(&id));
  check(ncclCommInitRank(&comm, 1, id, 0));
}

const struct {
  const char *name;
  void (*run)();
} cases[] = {
    {"barrier", reduction<NO_BARRIER>},
    {"divergent-barrier", reduction<DIVERGENT_BARRIER>},
    {"divergent-shuffle", reduction<DIVERGENT_SHUFFLE>},
    {"unwritten-shared", reduction<UNWRITTEN>},
    {"event", event},
    {"late-upload", late_upload},
    {"race", race},
    {"overrun", overrun},
    {"view-overrun", view_overrun},
    {"freed-block", freed_block},
    {"reused-block", reused_block},
    {"waits", waits},
    {"fresh-memory", fresh_memory},
    {"host-access", host_access},
    {"host-pointer", host_pointer},
    {"alignment", alignment},
    {"launch", launch_limit},
    {"late-copy", [] { late_copy(0, 4 * N, !faulty); }},
    {"copy-alignment", [] { late_copy(faulty ? 8 : 16, 8 * N, true); }},
    {"shared-overrun", [] { late_copy(0, 4 * N - faulty, true); }},
    {"shared-limit", shared_limit},
    {"raised-shared-limit", [] { late_copy(98 << 10, (99 << 10) + faulty, true); }},
    {"tensor-core-bfloat16", [] { tensor_core<__nv_bfloat16>(false); }},
    {"tensor-core-float16", [] { tensor_core<__half>(true); }},
    {"capacity", capacity},
    {"leading-dimension", [] { product(faulty ? 2 : 3, CUDA_R_32F); }},
    {"product-alignment", [] { product(3, CUDA_R_32F, faulty); }},
    {"product-types", [] { product(3, faulty ? CUDA_R_16F : CUDA_R_32F); }},
    {"collective-count", [] { two_ranks(faulty ? 5 : 4, false); }},
    {"collective-order", [] { two_ranks(4, faulty); }},
    {"unready-communicator", non_blocking<Misuse::UNREADY>},
    {"unqueued-collective", non_blocking<Misuse::UNQUEUED>},
    {"abort-in-call", non_blocking<Misuse::ABORTED_IN_CALL>},
    {"aborted-communicator", non_blocking<Misuse::ABORTED>},
    {"uncleared-call", non_blocking<Misuse::UNCLEARED>},
};

} // namespace

int main(int count, char **words) {
  faulty = count > 2;
  int devices;
  check(cudaGetDeviceCount(&devices));
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check(cudaStreamCreateWithFlags(&other_stream, cudaStreamNonBlocking));
  for (const auto &known : cases) {
    if (count < 2 || strcmp(known.name, words[1]) != 0) continue;
    known.run();
    _exit(0); // the cases free nothing, which a leak check would mind
  }
  expect(false, "no such case");
}
