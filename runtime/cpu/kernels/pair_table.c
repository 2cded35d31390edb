// The kernels that multiply in bfloat16. The build compiles this file as it does table.c.
#define ZL_PAIRS

#include "cpu/kernels.h"
#include "cpu/kernels/attention.h"
#include "cpu/kernels/attention_backward.h"
#include "cpu/kernels/matmul.h"

const zl_cpu_kernels ZL_KERNEL_TABLE = {{
    [ZL_KERNEL_MATMUL] = run_matmul,
    [ZL_KERNEL_PACK] = run_pack,
    [ZL_KERNEL_ATTENTION] = run_attention,
    [ZL_KERNEL_ATTENTION_BACKWARD] = run_attention_backward,
}};
