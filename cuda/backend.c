// The module's entry, and the table that it returns.
#include <stdarg.h>
#include <stdio.h>

#include "arena.h"
#include "cpu/heap.h"
#include "kernels/kernels.h"
#include "transport.h"

enum { COMPUTE, COLLECTIVES, UPLOADS, DOWNLOADS, STREAMS };

enum { COUNTER_BYTES = ZL_CUDA_COUNTERS * sizeof(unsigned) };
// What NVIDIA advises for Hopper, and more than older cards need.
enum { CUBLAS_WORKSPACE_BYTES = 32 << 20 };
enum { RESERVE_BYTES = ZL_CUDA_WORKSPACE_BYTES + CUBLAS_WORKSPACE_BYTES + COUNTER_BYTES };

typedef struct cuda_backend {
  zl_backend backend;
  zl_cuda_device device;
  zl_cuda_stream streams[STREAMS];
  zl_cuda_context context;
  void *cublas_workspace;
  zl_arena device_arena, host_arena;
} cuda_backend;

static void (*_Atomic set_host_message)(const char *text);

void zl_set_message(const char *format, ...) {
  char text[ZL_MESSAGE_SIZE];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  set_host_message(text);
}

// Running out of memory does not harm the device.
static zl_status check_allocation(cuda_backend *cuda, cudaError_t error, void **address) {
  if (error != cudaErrorMemoryAllocation) return zl_cuda_check(&cuda->device, error, "allocate");
  cudaGetLastError();
  *address = NULL;
  return ZL_OK;
}

static zl_status obtain_device_memory(void *context, int64_t bytes, void **address) {
  cuda_backend *cuda = context;
  ZL_TRY(zl_cuda_enter(&cuda->device));
  return check_allocation(cuda, cudaMalloc(address, bytes), address);
}

static zl_status obtain_host_memory(void *context, int64_t bytes, void **address) {
  cuda_backend *cuda = context;
  ZL_TRY(zl_cuda_enter(&cuda->device));
  return check_allocation(cuda, cudaHostAlloc(address, bytes, cudaHostAllocDefault), address);
}

// CUDA's documentation allows its frees to wait for the device, but does not promise it.
static void drain(cuda_backend *cuda) {
  cudaSetDevice(cuda->device.index);
  for (int i = 0; i < STREAMS; i++) {
    if (cuda->streams[i].handle) cudaStreamSynchronize(cuda->streams[i].handle);
  }
}

static void release_device_memory(void *context, void *address) {
  drain(context);
  cudaFree(address);
}

static void release_host_memory(void *context, void *address) {
  drain(context);
  cudaFreeHost(address);
}

static const zl_arena_source device_source = {"GPU memory", 256, 256, obtain_device_memory,
                                              release_device_memory};
static const zl_arena_source host_source = {"pinned RAM", 64, ZL_HEAP_PAGE, obtain_host_memory,
                                            release_host_memory};

static zl_status copy(zl_backend *backend, zl_stream *stream, void *to, const void *from,
                      int64_t bytes) {
  zl_cuda_device *device = &((cuda_backend *)backend)->device;
  const enum cudaMemcpyKind direction =
      stream == backend->uploads ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
  ZL_TRY(zl_cuda_enter(device));
  return zl_cuda_check(
      device, cudaMemcpyAsync(to, from, bytes, direction, ((zl_cuda_stream *)stream)->handle),
      "copy");
}

static zl_status launch_kernel(zl_backend *backend, const zl_launch *launch) {
  cuda_backend *cuda = (cuda_backend *)backend;
  ZL_TRY(zl_cuda_enter(&cuda->device));
  return zl_cuda_launch(&cuda->context, launch);
}

// Only a collective can last forever, so with those aborted the streams run out.
static void stop(zl_backend *backend) {
  cuda_backend *cuda = (cuda_backend *)backend;
  zl_cuda_fail(&cuda->device, ZL_INVALID, "the cuda back end has stopped");
  cudaSetDevice(cuda->device.index);
  zl_cuda_transport_close(backend->transport);
  backend->transport = NULL;
  drain(cuda);
}

static void close_backend(zl_backend *backend) {
  cuda_backend *cuda = (cuda_backend *)backend;
  stop(backend);
  zl_arena_close(&cuda->device_arena);
  zl_arena_close(&cuda->host_arena);
  if (cuda->context.cublas) cublasDestroy(cuda->context.cublas);
  cudaFree(cuda->context.workspace);
  cudaFree(cuda->context.counters);
  cudaFree(cuda->cublas_workspace);
  for (int i = 0; i < STREAMS; i++) {
    zl_stream *stream = &cuda->streams[i].stream;
    if (stream->close) stream->close(stream);
  }
  cudaGetLastError();
  free(cuda);
}

static zl_status check_cublas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return ZL_OK;
  return zl_fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ZL_NO_MEMORY : ZL_IO,
                 "cuBLAS cannot start: %s", cublasGetStatusString(status));
}

static zl_status open_context(cuda_backend *cuda) {
  zl_cuda_context *context = &cuda->context;
  context->stream = cuda->streams[COMPUTE].handle;
  ZL_TRY(zl_cuda_check(&cuda->device, cudaMalloc(&context->workspace, ZL_CUDA_WORKSPACE_BYTES),
                       "hold the kernels' workspace"));
  ZL_TRY(zl_cuda_check(&cuda->device, cudaMalloc((void **)&context->counters, COUNTER_BYTES),
                       "hold the kernels' counters"));
  ZL_TRY(zl_cuda_check(&cuda->device,
                       cudaMemsetAsync(context->counters, 0, COUNTER_BYTES, context->stream),
                       "clear the kernels' counters"));
  ZL_TRY(zl_cuda_check(&cuda->device, cudaMalloc(&cuda->cublas_workspace, CUBLAS_WORKSPACE_BYTES),
                       "hold cuBLAS's workspace"));
  ZL_TRY(check_cublas(cublasCreate(&context->cublas)));
  // In this order: setting the stream resets the workspace.
  ZL_TRY(check_cublas(cublasSetStream(context->cublas, context->stream)));
  ZL_TRY(check_cublas(
      cublasSetWorkspace(context->cublas, cuda->cublas_workspace, CUBLAS_WORKSPACE_BYTES)));
  // The default never rounds to TF32, and the flag keeps partial sums of halves in float32.
  return check_cublas(cublasSetMathMode(
      context->cublas, CUBLAS_DEFAULT_MATH | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
}

static zl_status start(const zl_module_host *host, cuda_backend *cuda) {
  cuda->device_arena = zl_arena_make(&device_source, cuda);
  cuda->host_arena = zl_arena_make(&host_source, cuda);
  cuda->backend = (zl_backend){
      .name = "cuda",
      .variant = cuda->device.properties.name,
      .tier = ZL_TIER_GPU,
      .grain = zl_gpu_grain,
      .threads = 1,
      .takes_halves = true,
      .memory = &cuda->device_arena.allocator,
      .compute = &cuda->streams[COMPUTE].stream,
      .collectives = &cuda->streams[COLLECTIVES].stream,
      .host_memory = &cuda->host_arena.allocator,
      .uploads = &cuda->streams[UPLOADS].stream,
      .downloads = &cuda->streams[DOWNLOADS].stream,
      .index = cuda->device.index,
      .reserve = RESERVE_BYTES,
      .copy = copy,
      .launch = launch_kernel,
      .stop = stop,
      .close = close_backend,
  };
  for (int i = 0; i < STREAMS; i++) ZL_TRY(zl_cuda_stream_open(&cuda->device, &cuda->streams[i]));
  ZL_TRY(open_context(cuda));
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  ZL_TRY(zl_cuda_check(&cuda->device, cudaMemGetInfo(&free_bytes, &total_bytes),
                       "measure its memory"));
  cuda->backend.available = (int64_t)free_bytes + RESERVE_BYTES;
  return zl_cuda_transport_open(host, &cuda->streams[COLLECTIVES], &cuda->backend.transport);
}

__attribute__((visibility("default"))) zl_module_open zl_open_backend;

zl_status zl_open_backend(const zl_module_host *host, zl_backend **backend) {
  set_host_message = host->set_message;
  if (host->version != ZL_MODULE_VERSION) {
    return zl_fail(ZL_INVALID,
                   "the cuda back end has version %d, and this zlua needs %d: build them together",
                   ZL_MODULE_VERSION, host->version);
  }
  cuda_backend *cuda = zl_allocate(1, sizeof *cuda);
  if (!cuda) return ZL_NO_MEMORY;
  zl_status status = zl_cuda_device_open(host, &cuda->device);
  if (status != ZL_OK) {
    free(cuda);
    return status;
  }
  status = start(host, cuda);
  if (status == ZL_OK) {
    *backend = &cuda->backend;
  } else {
    close_backend(&cuda->backend);
  }
  return status;
}
