// The module's entry, and the table that it returns.
#include <stdarg.h>
#include <stdio.h>

#include "arena.h"
#include "cpu/heap.h"
#include "kernels/kernels.h"
#include "overhead.h"
#include "pinned.h"
#include "transport.h"

enum { COMPUTE, COLLECTIVES, UPLOADS, DOWNLOADS };

// Kernels are short and many, so one event serves this many. A copy or a collective has its own.
enum { KERNELS_FOR_A_MARK = 8 };

enum { COUNTER_BYTES = ZL_CUDA_COUNTERS * sizeof(unsigned) };
enum { WORKSPACES_BYTES = ZL_CUDA_WORKSPACE_BYTES + COUNTER_BYTES + ZL_PRODUCT_WORKSPACE_BYTES };

typedef struct cuda_backend {
  zl_backend backend;
  zl_cuda_device device;
  zl_cuda_stream streams[ZL_CUDA_STREAMS];
  zl_cuda_context context;
  void *product_workspace;
  zl_nvml *nvml;
  zl_overhead overhead;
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
static zl_status obtain_device_memory(void *context, int64_t bytes, void **address) {
  zl_cuda_device *device = &((cuda_backend *)context)->device;
  ZL_TRY(zl_cuda_enter(device));
  device->may_have_grown = true; // by the driver's rounding
  const cudaError_t error = cudaMalloc(address, bytes);
  if (error != cudaErrorMemoryAllocation) return zl_cuda_check(device, error, "allocate");
  cudaGetLastError();
  *address = NULL;
  return ZL_OK;
}

static zl_status obtain_host_memory(void *context, int64_t bytes, void **address) {
  zl_cuda_device *device = &((cuda_backend *)context)->device;
  device->may_have_grown = true; // by its page tables
  return zl_pinned_obtain(device, bytes, address);
}

// CUDA's documentation allows its frees to wait for the device, but does not promise it.
static void drain(cuda_backend *cuda) {
  cudaSetDevice(cuda->device.index);
  for (int i = 0; i < ZL_CUDA_STREAMS; i++) {
    if (cuda->streams[i].handle) cudaStreamSynchronize(cuda->streams[i].handle);
  }
}

static void release_device_memory(void *context, void *address, int64_t bytes) {
  (void)bytes;
  drain(context);
  cudaFree(address);
}

static void release_host_memory(void *context, void *address, int64_t bytes) {
  drain(context);
  zl_pinned_release(address, bytes);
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

static void measure(zl_backend *backend) {
  cuda_backend *cuda = (cuda_backend *)backend;
  zl_overhead_refresh(&cuda->overhead, WORKSPACES_BYTES + cuda->device_arena.held);
  backend->reserve = WORKSPACES_BYTES + cuda->overhead.bound;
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
  zl_products_close(cuda->context.products);
  zl_nvml_close(cuda->nvml);
  cudaFree(cuda->context.workspace);
  cudaFree(cuda->context.counters);
  cudaFree(cuda->product_workspace);
  for (int i = 0; i < ZL_CUDA_STREAMS; i++) {
    zl_stream *stream = &cuda->streams[i].stream;
    if (stream->close) stream->close(stream);
  }
  cudaGetLastError();
  free(cuda);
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
  ZL_TRY(zl_cuda_check(&cuda->device,
                       cudaMalloc(&cuda->product_workspace, ZL_PRODUCT_WORKSPACE_BYTES),
                       "hold cuBLASLt's workspace"));
  return zl_products_open(context->stream, cuda->product_workspace, &context->products);
}

// Most of what CUDA loads on first use is loaded now, so that both budgets see it from the start.
static zl_status measure_overhead(cuda_backend *cuda) {
  ZL_TRY(zl_products_rehearse(cuda->context.products, cuda->device.properties.multiProcessorCount,
                              cuda->context.workspace));
  return zl_overhead_start(&cuda->overhead, &cuda->device, cuda->nvml, WORKSPACES_BYTES);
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
      .measure = measure,
      .copy = copy,
      .launch = launch_kernel,
      .stop = stop,
      .close = close_backend,
  };
  for (int i = 0; i < ZL_CUDA_STREAMS; i++) {
    ZL_TRY(zl_cuda_stream_open(&cuda->device, i, i == COMPUTE ? KERNELS_FOR_A_MARK : 1,
                               &cuda->streams[i]));
  }
  // Before the workspaces, whose room it borrows.
  if (host->owns_process) cuda->nvml = zl_nvml_open(&cuda->device);
  ZL_TRY(open_context(cuda));
  if (host->owns_process) ZL_TRY(measure_overhead(cuda));
  measure(&cuda->backend);
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  ZL_TRY(zl_cuda_check(&cuda->device, cudaMemGetInfo(&free_bytes, &total_bytes),
                       "measure its memory"));
  cuda->backend.available = (int64_t)free_bytes + WORKSPACES_BYTES + cuda->overhead.first;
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
