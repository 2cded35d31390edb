// A scope owns the tensors made in it and remembers its first failure.
//
// Every function that takes a scope does nothing, and returns NULL, once the scope has failed, and
// accepts such a NULL as a tensor. So a formula is written as nested calls with one check at the
// end. A returned tensor lives until the scope closes or unwinds; retain it to keep it longer.
// Scopes nest: only the innermost open one may be used.
#pragma once

#include "tensor/runtime.h"

struct zl_scope {
  zl_runtime *runtime;
  zl_status status;
  int64_t base;
  bool on_host; // kernels run on the CPU, in RAM, whatever the runtime's device
};

zl_scope zl_scope_open(zl_runtime *runtime);
zl_status zl_scope_close(zl_scope *scope);

static inline bool zl_ok(const zl_scope *scope) {
  return scope->status == ZL_OK;
}

// Notes a status, and returns whether the scope is still sound.
static inline bool zl_check(zl_scope *scope, zl_status status) {
  scope->status = zl_first_failure(scope->status, status);
  return zl_ok(scope);
}

// Fails the scope with a message about bad input.
#define zl_refuse(scope, ...) \
  ((void)(zl_ok(scope) && zl_check(scope, zl_fail(ZL_INVALID, __VA_ARGS__))))

// Zeroed memory for the caller to free, or NULL.
void *zl_scope_allocate(zl_scope *scope, int64_t count, size_t size);

// Takes over one reference.
zl_tensor *zl_scope_adopt(zl_scope *scope, zl_tensor *tensor);

// Unwinding releases the tensors made since the mark, except `keep`, which it returns.
int64_t zl_scope_mark(const zl_scope *scope);
zl_tensor *zl_scope_unwind(zl_scope *scope, int64_t mark, zl_tensor *keep);
