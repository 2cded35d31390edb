#include "tensor/exchange.h"

#include <pthread.h>

#include "tensor/launch.h"

enum { DL_BOOL = 6 }; // named from DLPack 0.8 on

static const DLDataType data_types[ZL_DTYPE_COUNT] = {
    [ZL_BOOL] = {DL_BOOL, 8, 1},      [ZL_INT64] = {kDLInt, 64, 1},
    [ZL_FLOAT16] = {kDLFloat, 16, 1}, [ZL_BFLOAT16] = {kDLBfloat, 16, 1},
    [ZL_FLOAT32] = {kDLFloat, 32, 1},
};

typedef struct loan {
  DLManagedTensor managed;
  struct loan *next;
  zl_memory *memory;
  zl_pin pin;
  zl_view view;
} loan;

struct zl_exports {
  zl_runtime *runtime;
  pthread_mutex_t mutex; // guards what follows, and the runtime once that has stopped
  loan *_Atomic returned;
  bool has_stopped;
};

zl_status zl_exports_open(zl_runtime *runtime, zl_exports **exports) {
  *exports = zl_allocate(1, sizeof **exports);
  if (!*exports) return ZL_NO_MEMORY;
  (*exports)->runtime = runtime;
  pthread_mutex_init(&(*exports)->mutex, NULL);
  return ZL_OK;
}

static zl_status end_loans(zl_exports *exports, loan *list) {
  zl_status status = ZL_OK;
  while (list) {
    loan *ended = list;
    list = ended->next;
    status = zl_first_failure(status, zl_memory_unpin(ended->memory, ZL_LANE_HOST, &ended->pin, 1));
    exports->runtime->live_tensors--;
    exports->runtime->lent_tensors--;
    free(ended);
  }
  return status;
}

// Unpinning asks the policy, whose Lua may run a deleter, so the mutex is not held meanwhile.
zl_status zl_exports_collect(zl_exports *exports) {
  if (!exports->returned) return ZL_OK;
  pthread_mutex_lock(&exports->mutex);
  loan *list = exports->returned;
  exports->returned = NULL;
  pthread_mutex_unlock(&exports->mutex);
  return end_loans(exports, list);
}

zl_status zl_exports_synchronize(zl_exports *exports) {
  return exports->runtime->lent_tensors > 0
             ? zl_stream_synchronize(exports->runtime->backend->compute)
             : ZL_OK;
}

static void unlock_or_close(zl_exports *exports) {
  if (exports->has_stopped) {
    end_loans(exports, exports->returned);
    exports->returned = NULL;
  }
  const bool is_last = exports->has_stopped && exports->runtime->lent_tensors == 0;
  pthread_mutex_unlock(&exports->mutex);
  if (!is_last) return;
  zl_runtime_close(exports->runtime);
  pthread_mutex_destroy(&exports->mutex);
  free(exports);
}

void zl_exports_close(zl_exports *exports) {
  zl_runtime_stop(exports->runtime);
  pthread_mutex_lock(&exports->mutex);
  exports->has_stopped = true;
  unlock_or_close(exports);
}

static void give_back(DLManagedTensor *managed) {
  loan *lent = ZL_OWNER(managed, loan, managed);
  zl_exports *exports = managed->manager_ctx;
  pthread_mutex_lock(&exports->mutex);
  lent->next = exports->returned;
  exports->returned = lent;
  unlock_or_close(exports);
}

static DLDevice device_of(const zl_backend *backend) {
  return backend->tier == ZL_TIER_GPU ? (DLDevice){kDLCUDA, backend->index} : (DLDevice){kDLCPU, 0};
}

DLManagedTensor *zl_export(zl_scope *scope, zl_exports *exports, zl_tensor *tensor) {
  zl_runtime *runtime = scope->runtime;
  if (runtime->backend->dry) zl_refuse(scope, "a dry run's tensors have no values to share");
  // When a replica is dropped is a shared decision, which no deleter may have a part in.
  if (zl_ok(scope) && (tensor->storage->source || tensor->storage->narrowed))
    tensor = zl_copy(scope, tensor);
  loan *lent = zl_scope_allocate(scope, 1, sizeof *lent);
  zl_operand operand = {.tensor = tensor, .access = ZL_READ};
  if (!lent || !zl_acquire(scope, ZL_LANE_COMPUTE, &operand, &lent->pin, 1)) {
    free(lent);
    return NULL;
  }
  lent->memory = runtime->memory;
  lent->view = operand.view;
  lent->managed = (DLManagedTensor){
      .dl_tensor = {.data = lent->view.data,
                    .device = device_of(runtime->backend),
                    .ndim = lent->view.shape.rank,
                    .dtype = data_types[lent->view.dtype],
                    .shape = lent->view.shape.size,
                    .strides = lent->view.stride},
      .manager_ctx = exports,
      .deleter = give_back,
  };
  runtime->live_tensors++; // so the device cannot change under it
  exports->runtime->lent_tensors++;
  if (zl_check(scope, zl_exports_synchronize(exports))) return &lent->managed;
  end_loans(exports, lent);
  return NULL;
}

static zl_status find_dtype(DLDataType type, zl_dtype *dtype) {
  for (*dtype = 0; *dtype < ZL_DTYPE_COUNT; ++*dtype) {
    const DLDataType own = data_types[*dtype];
    if (type.code == own.code && type.bits == own.bits && type.lanes == own.lanes) return ZL_OK;
  }
  return zl_fail(
      ZL_INVALID,
      "a tensor of DLPack's type code %d, with %d bits and %d lanes, is none of float32, "
      "float16, bfloat16, int64 and bool",
      type.code, type.bits, type.lanes);
}

static zl_status view_of(const DLTensor *foreign, zl_view *view) {
  ZL_TRY(find_dtype(foreign->dtype, &view->dtype));
  if (foreign->ndim < 0 || foreign->ndim > ZL_MAX_DIMS)
    return zl_fail(ZL_INVALID, "a tensor has 0 to %d dims, not %d", ZL_MAX_DIMS, foreign->ndim);
  if (foreign->ndim > 0 && !foreign->shape) return zl_fail(ZL_INVALID, "the tensor has no shape");
  zl_shape *shape = &view->shape;
  for (shape->rank = 0; shape->rank < foreign->ndim; shape->rank++)
    shape->size[shape->rank] = foreign->shape[shape->rank];
  ZL_TRY(zl_shape_check(shape));
  if (zl_shape_count(shape) == 0) return ZL_OK;
  for (int dim = 0; dim < shape->rank; dim++) {
    view->stride[dim] = foreign->strides && shape->size[dim] > 1
                            ? foreign->strides[dim]
                            : zl_shape_product(shape, dim + 1, shape->rank);
    if (view->stride[dim] < 0) return zl_fail(ZL_INVALID, "the tensor has a negative stride");
  }
  if (!foreign->data) return zl_fail(ZL_INVALID, "the tensor's data is NULL");
  view->data = (char *)foreign->data + foreign->byte_offset;
  if ((uintptr_t)view->data % zl_dtype_size(view->dtype) != 0)
    return zl_fail(ZL_INVALID, "the tensor's data is not aligned to the size of an element");
  return ZL_OK;
}

// The back end that can read that device's memory.
static zl_status find_reader(zl_runtime *runtime, DLDevice device, zl_backend **reader) {
  zl_runtime_choose_device(runtime);
  const bool is_ram = device.device_type == kDLCPU || device.device_type == kDLCUDAHost;
  const DLDevice own = device_of(runtime->backend);
  *reader = is_ram ? runtime->host : runtime->backend;
  if (is_ram || (device.device_type == own.device_type && device.device_id == own.device_id))
    return ZL_OK;
  return zl_fail(ZL_INVALID,
                 "the tensor is on device %d of DLPack's type %d, and zlua computes on %s %d; move "
                 "it there or to RAM",
                 device.device_id, device.device_type, runtime->backend->name, own.device_id);
}

zl_tensor *zl_import(zl_scope *scope, const DLTensor *foreign) {
  zl_launch copy = {.kernel = ZL_KERNEL_COPY};
  zl_backend *reader = NULL;
  if (!zl_check(scope, view_of(foreign, &copy.views[1])) ||
      !zl_check(scope, find_reader(scope->runtime, foreign->device, &reader)))
    return NULL;
  const zl_lane lane = reader == scope->runtime->host ? ZL_LANE_HOST : ZL_LANE_COMPUTE;
  zl_operand operand = {.tensor = zl_empty(scope, copy.views[1].dtype, copy.views[1].shape),
                        .access = ZL_WRITE};
  zl_pin pin;
  if (copy.views[1].data && zl_acquire(scope, lane, &operand, &pin, 1)) {
    copy.views[0] = operand.view;
    if (zl_check(scope, reader->launch(reader, &copy)))
      zl_check(scope, zl_stream_synchronize(reader->compute));
    zl_release(scope, lane, &operand, &pin, 1);
  }
  return zl_ok(scope) ? operand.tensor : NULL;
}
