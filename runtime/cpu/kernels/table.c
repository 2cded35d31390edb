// Every CPU kernel. The build compiles this file once for each instruction set, naming the table
// with ZL_KERNEL_TABLE. The families are headers so that all their names can stay static.
#include "cpu/kernels.h"
#include "cpu/kernels/attention.h"
#include "cpu/kernels/attention_backward.h"
#include "cpu/kernels/draw.h"
#include "cpu/kernels/encoding.h"
#include "cpu/kernels/index.h"
#include "cpu/kernels/matmul.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/optimize.h"
#include "cpu/kernels/reduce.h"
#include "cpu/kernels/rope.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/sort.h"
#include "cpu/kernels/strided.h"
#include "cpu/kernels/swiglu.h"

const zl_cpu_kernels ZL_KERNEL_TABLE = {{
    [ZL_KERNEL_COPY] = run_pointwise,
    [ZL_KERNEL_FILL] = run_fill,
    [ZL_KERNEL_NEG] = run_pointwise,
    [ZL_KERNEL_ABS] = run_pointwise,
    [ZL_KERNEL_SIGN] = run_pointwise,
    [ZL_KERNEL_FLOOR] = run_pointwise,
    [ZL_KERNEL_EXP] = run_pointwise,
    [ZL_KERNEL_LOG] = run_pointwise,
    [ZL_KERNEL_SQRT] = run_pointwise,
    [ZL_KERNEL_SIN] = run_pointwise,
    [ZL_KERNEL_COS] = run_pointwise,
    [ZL_KERNEL_TANH] = run_pointwise,
    [ZL_KERNEL_SIGMOID] = run_pointwise,
    [ZL_KERNEL_RELU] = run_pointwise,
    [ZL_KERNEL_SILU] = run_pointwise,
    [ZL_KERNEL_GELU] = run_pointwise,
    [ZL_KERNEL_GELU_TANH] = run_pointwise,
    [ZL_KERNEL_RELU_BACKWARD] = run_pointwise,
    [ZL_KERNEL_SILU_BACKWARD] = run_pointwise,
    [ZL_KERNEL_GELU_BACKWARD] = run_pointwise,
    [ZL_KERNEL_GELU_TANH_BACKWARD] = run_pointwise,
    [ZL_KERNEL_ADD] = run_pointwise,
    [ZL_KERNEL_SUB] = run_pointwise,
    [ZL_KERNEL_MUL] = run_pointwise,
    [ZL_KERNEL_DIV] = run_pointwise,
    [ZL_KERNEL_POW] = run_pointwise,
    [ZL_KERNEL_MAXIMUM] = run_pointwise,
    [ZL_KERNEL_MINIMUM] = run_pointwise,
    [ZL_KERNEL_EQ] = run_pointwise,
    [ZL_KERNEL_NE] = run_pointwise,
    [ZL_KERNEL_LT] = run_pointwise,
    [ZL_KERNEL_LE] = run_pointwise,
    [ZL_KERNEL_GT] = run_pointwise,
    [ZL_KERNEL_GE] = run_pointwise,
    [ZL_KERNEL_WHERE] = run_pointwise,
    [ZL_KERNEL_ARANGE] = run_draw,
    [ZL_KERNEL_UNIFORM] = run_draw,
    [ZL_KERNEL_NORMAL] = run_draw,
    [ZL_KERNEL_DROPOUT] = run_draw,
    [ZL_KERNEL_SUM] = run_sum,
    [ZL_KERNEL_CUMSUM] = run_cumsum,
    [ZL_KERNEL_ARGSORT] = run_argsort,
    [ZL_KERNEL_SOFTMAX] = run_softmax,
    [ZL_KERNEL_LOG_SOFTMAX] = run_softmax,
    [ZL_KERNEL_GATHER] = run_indexed,
    [ZL_KERNEL_SCATTER_ADD] = run_indexed,
    [ZL_KERNEL_EMBEDDING] = run_embedding,
    [ZL_KERNEL_EMBEDDING_BACKWARD] = run_embedding_backward,
    [ZL_KERNEL_MATMUL] = run_matmul,
    [ZL_KERNEL_PACK] = run_pack,
    [ZL_KERNEL_ENCODE] = run_encode,
    [ZL_KERNEL_DECODE] = run_decode,
    [ZL_KERNEL_SWIGLU] = run_swiglu,
    [ZL_KERNEL_SWIGLU_BACKWARD] = run_swiglu,
    [ZL_KERNEL_LAYER_NORM] = run_layer_norm,
    [ZL_KERNEL_LAYER_NORM_BACKWARD] = run_layer_norm_backward,
    [ZL_KERNEL_ROPE] = run_rope,
    [ZL_KERNEL_ATTENTION] = run_attention,
    [ZL_KERNEL_ATTENTION_BACKWARD] = run_attention_backward,
    [ZL_KERNEL_LOSS_SCAN] = run_loss_scan,
    [ZL_KERNEL_LOSS] = run_loss,
    [ZL_KERNEL_LOSS_BACKWARD] = run_loss_backward,
    [ZL_KERNEL_ORDERED_SUM] = run_ordered_sum,
    [ZL_KERNEL_SUM_SQUARES] = run_sum_squares,
    [ZL_KERNEL_ADAMW] = run_adamw,
    [ZL_KERNEL_SGD] = run_sgd,
}};
