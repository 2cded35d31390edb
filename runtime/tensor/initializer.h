// Initializers, and the meta tensors that keep one instead of values.
#pragma once

#include "tensor/tensor.h"

// NULL is harmless.
void zl_initializer_release(zl_initializer *initializer);

// The `destroy` of one that owns nothing.
void zl_initializer_free(zl_initializer *initializer);

// Takes over the initializer, which may be NULL if the scope has failed.
zl_tensor *zl_meta_create(zl_scope *scope, zl_dtype dtype, zl_shape shape,
                          zl_initializer *initializer);

// Likewise, but the tensor is filled unless the runtime is in meta mode.
zl_tensor *zl_initialized(zl_scope *scope, zl_dtype dtype, zl_shape shape,
                          zl_initializer *initializer);

// Fills with a kernel that takes only `out`.
zl_initializer *zl_kernel_initializer(zl_scope *scope, zl_kernel kernel,
                                      const zl_settings *settings);

// The random numbers that a meta tensor will be filled from, or NULL if no kernel fills it.
zl_draw *zl_meta_draw(const zl_tensor *tensor);

// The meta tensor that a pointwise kernel would make of `a` and `b`: one meta, the other a number.
zl_tensor *zl_meta_combine(zl_scope *scope, zl_kernel kernel, zl_tensor *a, zl_tensor *b);

// A meta tensor whose initializer, which it takes over, is built on another's.
zl_tensor *zl_meta_derive(zl_scope *scope, const zl_tensor *meta, zl_dtype dtype, zl_shape shape,
                          zl_initializer *initializer);

// A copy in another dtype: meta if `tensor` is.
zl_tensor *zl_converted(zl_scope *scope, zl_tensor *tensor, zl_dtype dtype);

// A tensor with a storage of its own and the same values: meta if `tensor` is.
zl_tensor *zl_duplicate(zl_scope *scope, zl_tensor *tensor);

// Writes a storage's own elements, from `first` on, into a contiguous vector of any dtype,
// whether the tensor is meta or not. Of an encoded one, it writes words.
void zl_storage_export(zl_scope *scope, zl_tensor *tensor, int64_t first, zl_tensor *vector);

// Gives a meta tensor its values. Any other is left alone.
void zl_materialize(zl_scope *scope, zl_tensor *tensor);
