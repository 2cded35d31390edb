#include "tensor/scope.h"

#include "tensor/tensor.h"

zl_scope zl_scope_open(zl_runtime *runtime) {
  return (zl_scope){runtime, ZL_OK, runtime->temporaries.count, false};
}

zl_status zl_scope_close(zl_scope *scope) {
  zl_scope_unwind(scope, scope->base, NULL);
  return scope->status;
}

void *zl_scope_allocate(zl_scope *scope, int64_t count, size_t size) {
  void *memory = zl_ok(scope) ? zl_allocate(count, size) : NULL;
  if (!memory) zl_check(scope, ZL_NO_MEMORY);
  return memory;
}

zl_tensor *zl_scope_adopt(zl_scope *scope, zl_tensor *tensor) {
  if (tensor && zl_ok(scope) && zl_check(scope, ZL_RESERVE(scope->runtime->temporaries, 1))) {
    return ZL_PUSH(scope->runtime->temporaries) = tensor;
  }
  zl_tensor_release(tensor);
  return NULL;
}

int64_t zl_scope_mark(const zl_scope *scope) {
  return scope->runtime->temporaries.count;
}

zl_tensor *zl_scope_unwind(zl_scope *scope, int64_t mark, zl_tensor *keep) {
  zl_runtime *runtime = scope->runtime;
  zl_tensor_retain(keep);
  while (runtime->temporaries.count > mark) {
    zl_tensor_release(runtime->temporaries.items[--runtime->temporaries.count]);
  }
  return zl_scope_adopt(scope, keep);
}
