// Encoding frozen weights, and decoding them for a product.
#include "families.h"
#include "packs.h"

namespace zl {
namespace {

__global__ void __launch_bounds__(BLOCK)
    encode(uint32_t *words, zl_dtype encoding, zl_blocks blocks, const float *x, int64_t count) {
  for (int64_t number = thread_number(); number * blocks.elements < count; number += thread_count())
    zl_encode(encoding, blocks, words, x, count, number);
}

__global__ void __launch_bounds__(BLOCK) decode(array out, const uint32_t *words, zl_dtype encoding,
                                                zl_blocks blocks, int64_t first, int64_t count) {
  __shared__ float levels[ZL_NF4_LEVEL_COUNT]; // in different banks, so lookups never conflict
  if (threadIdx.x == 0) {
    const float all[ZL_NF4_LEVEL_COUNT] = ZL_NF4_LEVELS;
#pragma unroll
    for (int i = 0; i < ZL_NF4_LEVEL_COUNT; i++) levels[i] = all[i];
  }
  __syncthreads();
  for (int64_t at = thread_number() * PACK; at < count; at += thread_count() * PACK) {
    int64_t number =
        encoding == ZL_NF4 ? (first + at) / ZL_NF4_BLOCK : (first + at) / blocks.elements;
    int64_t within = first + at - number * blocks.elements;
    const uint32_t *block = words + number * blocks.words;
    floats values = {};
    if (within % PACK == 0 && within + PACK <= blocks.elements) {
      const uint32_t *codes = block + 1 + within / PACK * (encoding == ZL_NF4 ? 1 : 2);
      uint32_t low = codes[0], high = encoding == ZL_NF4 ? 0 : codes[1];
      float scale = zl_block_scale(block);
      values = each([&](int i) {
        if (encoding == ZL_NF4) return levels[low >> 4 * i & 15] * scale;
        return (float)(int8_t)((i < 4 ? low : high) >> i % 4 * 8) * scale;
      });
    } else {
#pragma unroll
      for (int i = 0; i < PACK; i++, within++) {
        if (within == blocks.elements) within = 0, block += blocks.words;
        if (at + i < count) values.at[i] = zl_decode(encoding, levels, block, within);
      }
    }
    store(out, at, values, count - at);
  }
}

} // namespace

void run_encode(const zl_cuda_context &context, const zl_launch &work) {
  const zl_view &out = work.views[0];
  int64_t count = count_of(out);
  launch_threads(context, encode, divide_up(count, out.blocks.elements), (uint32_t *)out.data,
                 out.dtype, out.blocks, (const float *)work.views[1].data, count);
}

void run_decode(const zl_cuda_context &context, const zl_launch &work) {
  const zl_view &x = work.views[1];
  launch_threads(context, decode, packs_in(count_of(x)), array_of(work.views[0]),
                 (const uint32_t *)x.data, x.dtype, x.blocks, x.first, count_of(x));
}

} // namespace zl
