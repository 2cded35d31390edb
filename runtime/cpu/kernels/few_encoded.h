// A few rows times a transposed b that is encoded, as in generation. The words of b are transposed,
// and then decoded in registers. The sums have the order of matmul.h's patches.
#pragma once

#include "cpu/kernels/encoding.h"
#include "cpu/kernels/few_rows.h"

enum { STRETCH = ZL_NF4_BLOCK }; // of the inner dim, whose words are transposed together

// Whether no stretch lies across blocks.
static bool has_whole_stretches(const product *whole) {
  return whole->depth % STRETCH == 0 && whole->b.column_stride % whole->b.blocks.elements == 0 &&
         whole->b.blocks.elements % STRETCH == 0 && whole->b.first % STRETCH == 0 &&
         (whole->b.dtype == ZL_NF4 ||
          whole->b.first % whole->b.blocks.elements + whole->depth <= whole->b.blocks.elements);
}

typedef struct stretch {
  floats words[STRETCH / 4], scale; // a lane for each column
} stretch;

// `codes` are the first column's, and the others are `apart` words after them.
INLINE void load_stretch(zl_dtype encoding, stretch *to, const uint32_t *block,
                         const uint32_t *codes, int64_t apart) {
  const int count = STRETCH / codes_in_word(encoding);
  floats scale = {0};
#pragma GCC unroll 16
  for (int lane = 0; lane < LANES; lane++) scale[lane] = zl_block_scale(block + lane * apart);
  to->scale = scale;
  for (int at = 0; at + LANES <= count; at += LANES)
    load_columns(to->words + at, codes + at, ZL_FLOAT32, apart);
  if (count >= LANES) return;
  floats square[LANES];
#pragma GCC unroll 16
  for (int lane = 0; lane < LANES; lane++)
    square[lane] = load_part((const float *)codes + lane * apart, count);
  transpose_square(square);
  memcpy(to->words, square, count * sizeof *square);
}

INLINE void multiply_few_encoded_of(zl_dtype encoding, int rows, int groups, const product *whole,
                                    int64_t column, int64_t per_block) {
  const matrix b = matrix_from(whole->b, 0, column);
  const int64_t apart = b.column_stride / b.blocks.elements * b.blocks.words;
  const int each = codes_in_word(encoding), count = STRETCH / each;
  const uint32_t *block = block_of(b), *codes = block + 1 + b.first % b.blocks.elements / each;
  const int64_t step = encoding == ZL_NF4 ? count + 1 : count;
  const char *next = (const char *)(block + groups * LANES * apart);
  const float *a[FEW_ROWS];
  point_at_rows(rows, a, whole);
  floats sums[MOST_GROUPS][FEW_ROWS] = {0};
  for (int64_t inner = 0, start = 0; inner < whole->depth; codes += step) {
    stretch loaded[MOST_GROUPS];
    for (int group = 0; group < groups; group++) {
      const int64_t offset = (int64_t)group * LANES * apart;
      load_stretch(encoding, &loaded[group], (encoding == ZL_NF4 ? codes - 1 : block) + offset,
                   codes + offset, apart);
    }
    const int64_t share = (int64_t)sizeof *codes * groups * LANES * step;
    for (int64_t at = 0; at < share; at += CACHE_LINE) __builtin_prefetch(next + at, 0, 2);
    next += share;
    for (int word = 0; word < count; word++) {
#pragma GCC unroll 4
      for (int half = 0; half < each / 4; half++, inner += 4) {
#pragma GCC unroll 4
        for (int group = 0; group < groups; group++) {
          floats levels[4];
          four_levels(encoding, (words)loaded[group].words[word], half, levels);
#pragma GCC unroll 4
          for (int i = 0; i < 4; i++)
            add_step(rows, sums[group], a, inner + i, levels[i] * loaded[group].scale);
        }
      }
      if (inner < least(start + per_block, whole->depth)) continue;
#pragma GCC unroll 4
      for (int group = 0; group < groups; group++)
        store_sums(rows, sums[group], whole, column + (int64_t)group * LANES, start);
      start = inner;
    }
  }
}

INLINE int64_t multiply_few_encoded_as(zl_dtype encoding, const product *whole, int64_t per_block) {
  const int64_t width = whole->rows <= 2 ? MOST_GROUPS * LANES : LANES;
  int64_t column = 0;
  for (; column + width <= whole->columns; column += width) {
    if (whole->rows == 1) {
      multiply_few_encoded_of(encoding, 1, MOST_GROUPS, whole, column, per_block);
    } else if (whole->rows == 2) {
      multiply_few_encoded_of(encoding, 2, MOST_GROUPS, whole, column, per_block);
    } else if (whole->rows <= 4) {
      multiply_few_encoded_of(encoding, 4, 1, whole, column, per_block);
    } else {
      multiply_few_encoded_of(encoding, FEW_ROWS, 1, whole, column, per_block);
    }
  }
  return column;
}

// Returns how many columns it has done.
static __attribute__((noinline)) int64_t multiply_few_encoded(const product *whole,
                                                              int64_t per_block) {
  if (!has_whole_stretches(whole)) return 0;
  return whole->b.dtype == ZL_NF4 ? multiply_few_encoded_as(ZL_NF4, whole, per_block)
                                  : multiply_few_encoded_as(ZL_INT8, whole, per_block);
}
