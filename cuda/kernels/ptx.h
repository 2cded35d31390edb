// The PTX instructions that the tensor cores' kernels use, for sm_80 and later. The specs' emulator
// has its own definitions. A place in the block's dynamic shared memory is an offset in bytes.
#pragma once

#include <stdint.h>

#ifdef ZL_CUDA_EMULATED
#define PTX
#else
#define PTX static __device__ __forceinline__
#endif

namespace zl::ptx {

// The dynamic shared memory, aligned to 128 bytes.
PTX char *shared_memory();

// sums [16, 8] += a [16, 16] b [16, 8], in bfloat16 or else float16. The whole warp calls it. Lane
// l has sums[e] at row l / 4 + 8 * (e / 2), column 2 * (l % 4) + e % 2.
PTX void multiply_add(bool bfloat, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                      uint32_t b1);

// Four 8 x 8 matrices of halves. Lane 8 * i + j gives the place of row j of matrix i, which lands
// in matrices[i] across the warp.
PTX void load_matrices(uint32_t (&matrices)[4], int row);
PTX void load_transposed_matrices(uint32_t (&matrices)[4], int row);

// Starts a copy of 16 or 8 bytes to shared memory, or of zeros if not `valid`.
PTX void start_copy_16(int to, const void *from, bool valid);
PTX void start_copy_8(int to, const void *from, bool valid);
// Waits for this thread's copies only. A barrier must follow before others read them.
PTX void wait_for_copies();

// Within 2 ulps, and 0 in place of a subnormal number.
PTX float fast_exp2(float x);
PTX float fast_reciprocal(float x);

// Rounds to nearest even.
PTX uint32_t pack_halves(bool bfloat, float low, float high);

#ifndef ZL_CUDA_EMULATED

PTX char *shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return dynamic_shared;
}

PTX uint32_t shared_address(int place) {
  return (uint32_t)__cvta_generic_to_shared(shared_memory()) + place;
}

PTX void multiply_add(bool bfloat, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                      uint32_t b1) {
  if (bfloat) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

PTX void load_matrices(uint32_t (&matrices)[4], int row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

PTX void load_transposed_matrices(uint32_t (&matrices)[4], int row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

PTX void start_copy_16(int to, const void *from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(valid ? 16 : 0)
               : "memory");
}

PTX void start_copy_8(int to, const void *from, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(valid ? 8 : 0)
               : "memory");
}

PTX void wait_for_copies() {
  asm volatile("cp.async.wait_all;" : : : "memory");
}

PTX float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

PTX float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

PTX uint32_t pack_halves(bool bfloat, float low, float high) {
  uint32_t pair;
  if (bfloat) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

#endif

} // namespace zl::ptx

#undef PTX
