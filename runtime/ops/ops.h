// Every op, by family, and shorthands for writing one op's backward in terms of others.
#pragma once

#include "tensor/op.h"

// Each ends with NULL, and so does the list of them.
extern const zl_op *const zl_create_ops[];
extern const zl_op *const zl_view_ops[];
extern const zl_op *const zl_unary_ops[];
extern const zl_op *const zl_binary_ops[];
extern const zl_op *const zl_reduce_ops[];
extern const zl_op *const zl_index_ops[];
extern const zl_op *const zl_matmul_ops[];
extern const zl_op *const zl_linear_ops[];
extern const zl_op *const zl_norm_ops[];
extern const zl_op *const zl_attention_ops[];
extern const zl_op *const zl_loss_ops[];
extern const zl_op *const *const zl_op_families[];

zl_tensor *zl_number(zl_scope *scope, double value);
// Pointwise, with broadcasting and promotion.
zl_tensor *zl_unary(zl_scope *scope, zl_kernel kernel, zl_tensor *x);
zl_tensor *zl_binary(zl_scope *scope, zl_kernel kernel, zl_tensor *a, zl_tensor *b);
zl_tensor *zl_where(zl_scope *scope, zl_tensor *condition, zl_tensor *a, zl_tensor *b);

static inline zl_tensor *zl_mul(zl_scope *scope, zl_tensor *a, zl_tensor *b) {
  return zl_binary(scope, ZL_KERNEL_MUL, a, b);
}

static inline zl_tensor *zl_div(zl_scope *scope, zl_tensor *a, zl_tensor *b) {
  return zl_binary(scope, ZL_KERNEL_DIV, a, b);
}

static inline zl_tensor *zl_sub(zl_scope *scope, zl_tensor *a, zl_tensor *b) {
  return zl_binary(scope, ZL_KERNEL_SUB, a, b);
}

// Sums down to a shape that broadcasts to the tensor's. A sum of halves is float32.
zl_tensor *zl_sum_to(zl_scope *scope, zl_tensor *tensor, zl_shape shape);

// Gives an input that was broadcast its share of a gradient of the result's shape.
void zl_give_summed(zl_scope *scope, const zl_call *call, int input, zl_tensor *gradient);

// out [M, N] = scale · a [M, K] · b [K, N] + bias, or with `accumulate` out += that. Also takes
// stacks of matrices, [G, M, N]. The rows of out must be contiguous, and its dtype that of b or
// float32; a and the bias are converted to b's.
void zl_multiply_with(zl_scope *scope, zl_tensor *out, zl_tensor *a, zl_tensor *b, zl_tensor *bias,
                      zl_settings settings);
void zl_multiply_into(zl_scope *scope, zl_tensor *out, zl_tensor *a, zl_tensor *b, double scale,
                      bool accumulate);

// The dtype in which to add up that many products that are wanted in `dtype`: each addition rounds.
static inline zl_dtype zl_sum_dtype(zl_dtype dtype, int64_t products) {
  enum { MOST_ROUNDINGS = 4 };
  return products > MOST_ROUNDINGS ? ZL_FLOAT32 : dtype;
}

// As a contiguous matrix whose rows are the last dim.
zl_tensor *zl_as_rows(zl_scope *scope, zl_tensor *tensor);
// As a contiguous vector.
zl_tensor *zl_as_vector(zl_scope *scope, zl_tensor *tensor);

// The shape rule of input · weightᵀ, for the first two inputs.
void zl_linear_rule(zl_scope *scope, zl_call *call);

// Resolves the shape that a reshape asks for. It looks only at the input's shape.
void zl_reshape_rule(zl_scope *scope, zl_call *call);

const zl_op *zl_op_named(const char *name);
