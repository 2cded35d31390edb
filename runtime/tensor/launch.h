// Reaching a tensor's bytes: acquire its slabs, which may gather them; pin; work; unpin; release.
// Nothing here is recorded on the tape.
#pragma once

#include "tensor/tensor.h"

typedef struct zl_operand {
  zl_tensor *tensor; // NULL if absent
  zl_access access;
  zl_view view; // filled in by zl_acquire

  zl_tensor *joined; // a copy from its first element to its last, if those lie across slabs or are
                     // kept narrower
  bool acquired;
} zl_operand;

// One use of several tensors, with as many pins for it to fill in. If it returns true, the views
// are good for work on the lane, and zl_release must follow before the scope unwinds.
bool zl_acquire(zl_scope *scope, zl_lane lane, zl_operand *operands, zl_pin *pins, int count);
void zl_release(zl_scope *scope, zl_lane lane, zl_operand *operands, const zl_pin *pins, int count);

bool zl_spans_slabs(const zl_tensor *tensor);

// Makes any number of reads of a slab, none included, count as one use of its parameter, so that
// ranks with different data agree. Read the result, and then let go of it, even if it is NULL.
zl_tensor *zl_hold(zl_scope *scope, zl_tensor *tensor);
void zl_let_go(zl_scope *scope, zl_tensor *held);

// Launches a kernel on tensors in the order that backend/kernel.h gives. `settings` may be NULL.
void zl_run(zl_scope *scope, zl_kernel kernel, const zl_settings *settings,
            zl_tensor *const *tensors, int count);

#define ZL_RUN(scope, kernel, settings, ...)                    \
  zl_run(scope, kernel, settings, (zl_tensor *[]){__VA_ARGS__}, \
         sizeof((zl_tensor *[]){__VA_ARGS__}) / sizeof(zl_tensor *))

void zl_fill(zl_scope *scope, zl_tensor *tensor, double value);
zl_tensor *zl_filled(zl_scope *scope, zl_dtype dtype, zl_shape shape, double value);

// Stores `value`, of the same shape, in `tensor`, or with `accumulate` adds it.
void zl_store(zl_scope *scope, zl_tensor *tensor, zl_tensor *value, bool accumulate);

// The tensor itself if it has that dtype, and else a copy.
zl_tensor *zl_as(zl_scope *scope, zl_tensor *tensor, zl_dtype dtype);

// A contiguous copy.
zl_tensor *zl_copy_as(zl_scope *scope, zl_tensor *tensor, zl_dtype dtype);
zl_tensor *zl_copy(zl_scope *scope, zl_tensor *tensor);

// A contiguous tensor of that shape with the same elements: a view if possible, else a copy.
zl_tensor *zl_packed_as(zl_scope *scope, zl_tensor *tensor, zl_shape shape);
zl_tensor *zl_packed(zl_scope *scope, zl_tensor *tensor);

// Moves all the elements, in row order, to or from the caller's memory. Only a contiguous tensor
// can be written.
void zl_tensor_read(zl_scope *scope, zl_tensor *tensor, void *bytes);
void zl_tensor_write(zl_scope *scope, zl_tensor *tensor, const void *bytes);

// Reads int64 of any strides with no kernel, so that a device is not waited for if the host made
// them. A dry run leaves `values` as they are.
void zl_read_integers(zl_scope *scope, zl_tensor *tensor, int64_t *values);

// Refuses int64 indices outside [0, limit), other than `*except`. `what` is, say, "token id".
void zl_check_indices(zl_scope *scope, zl_tensor *indices, int64_t limit, const int64_t *except,
                      const char *what);
