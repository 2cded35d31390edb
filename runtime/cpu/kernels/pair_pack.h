// Packs a product's operands as pairs. A pair is a 32-bit word of two bfloat16 elements that follow
// each other along the inner dim, which is what the processor's bfloat16 instructions multiply.
#pragma once

#include "cpu/kernels/encoding.h"
#include "cpu/kernels/transpose.h"

enum {
  SQUARE_DEPTH = 2 * LANES, // elements in a vector of pairs
  MOST_PACKED = 768,        // of an operand's lines, or elements of each, in one call
};

// Where the squares of LANES lines by LANES pairs go.
typedef struct pair_layout {
  float *pairs;
  bool by_line; // a vector holds pairs of one line, as a's do, and not a pair of each line
  int64_t vector_stride;
  int64_t group_lines, group_stride; // a power of 2 of lines lie together; for each, this far apart
} pair_layout;

INLINE floats load_some_halves(const char *from, int64_t left) {
  const __mmask32 present = left >= SQUARE_DEPTH ? ~0U : (1U << left) - 1;
  return (floats)_mm512_maskz_loadu_epi16(present, from);
}

// This rounding flushes subnormal numbers to zero, as the products would anyway.
INLINE floats round_to_halves(floats low, floats high) {
  return (floats)_mm512_cvtne2ps_pbh(high, low);
}

// The next pairs of one line, of which `left` elements remain.
INLINE floats pairs_along(zl_dtype dtype, const char *from, int64_t left) {
  if (dtype == ZL_BFLOAT16) return load_some_halves(from, left);
  const float *values = (const float *)from;
  return round_to_halves(load_left(values, left),
                         left > LANES ? load_left(values + LANES, left - LANES) : splat(0));
}

// A pair of each of the `left` lines that lie side by side. `second` is NULL past the inner dim.
INLINE floats pairs_across(zl_dtype dtype, const char *first, const char *second, int64_t left) {
  if (dtype == ZL_BFLOAT16 && second && left >= LANES)
    return (floats)(load_halves(first) | load_halves(second) << 16);
  const floats low = load_widened(first, dtype, left);
  const floats high = second ? load_widened(second, dtype, left) : splat(0);
  if (dtype == ZL_BFLOAT16) return (floats)((words)low >> 16 | (words)high);
  const words lanes = __builtin_convertvector(lane_numbers(), words);
  return (floats)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + LANES) << 16),
                                          (__m512i)round_to_halves(low, high));
}

// Past `lines` lines or `depth` elements, the square has zeros.
INLINE void pack_square(zl_dtype dtype, float *to, const pair_layout *layout, matrix from,
                        int64_t lines, int64_t depth) {
  const bool is_along = from.column_stride == 1;
  const int64_t step = (is_along ? from.row_stride : from.column_stride) * zl_dtype_size(dtype);
  const int64_t stride = layout->vector_stride;
  floats square[LANES];
  if (is_along) {
#pragma GCC unroll 16
    for (int64_t i = 0; i < LANES; i++)
      square[i] = i < lines ? pairs_along(dtype, from.bytes + i * step, depth) : splat(0);
  } else {
#pragma GCC unroll 16
    for (int64_t i = 0; i < LANES; i++) {
      const char *first = from.bytes + 2 * i * step;
      square[i] = 2 * i < depth
                      ? pairs_across(dtype, first, 2 * i + 1 < depth ? first + step : NULL, lines)
                      : splat(0);
    }
  }
  if (is_along != layout->by_line) transpose_square(square);
#pragma GCC unroll 16
  for (int64_t i = 0; i < LANES; i++) store(to + i * stride, square[i]);
}

// The square at the same place in the next strip.
INLINE void fetch_square(matrix from) {
  const bool is_along = from.column_stride == 1;
  const int64_t runs = is_along ? LANES : SQUARE_DEPTH;
  const int64_t step =
      (is_along ? from.row_stride : from.column_stride) * zl_dtype_size(from.dtype);
  if (!is_along && (uintptr_t)from.bytes % CACHE_LINE >= CACHE_LINE / 2) return; // the last did
#pragma GCC unroll 16
  for (int64_t run = runs; run < 2 * runs; run++) __builtin_prefetch(from.bytes + run * step, 0, 2);
}

// The part of an operand that is packed at once: squares that follow each other in its memory.
typedef struct pair_strip {
  int64_t line, lines, inner, depth;
  bool fetches; // the next strip meanwhile
} pair_strip;

INLINE void pack_strip_of(zl_dtype dtype, const pair_layout *layout, matrix from, pair_strip at) {
  from.dtype = dtype;
  const int64_t line_stride = layout->by_line ? layout->vector_stride : 1;
  const int64_t pair_stride = layout->by_line ? 1 : layout->vector_stride;
  for (int64_t line = 0; line < at.lines; line += LANES) {
    const int64_t within = (at.line + line) & (layout->group_lines - 1);
    float *to = layout->pairs + (at.line + line - within) * layout->group_stride +
                within * line_stride + at.inner / 2 * pair_stride;
    for (int64_t inner = 0; inner < at.depth; inner += SQUARE_DEPTH, to += LANES * pair_stride) {
      const matrix corner = matrix_from(from, line, inner);
      if (at.fetches) fetch_square(corner);
      if (at.lines - line >= LANES && at.depth - inner >= SQUARE_DEPTH) {
        pack_square(dtype, to, layout, corner, LANES, SQUARE_DEPTH);
      } else {
        pack_square(dtype, to, layout, corner, at.lines - line, at.depth - inner);
      }
    }
  }
}

static void pack_float_strip(const pair_layout *layout, matrix from, pair_strip at) {
  pack_strip_of(ZL_FLOAT32, layout, from, at);
}

// By way of floats, which stay in the cache.
static void pack_decoded_strip(const pair_layout *layout, matrix from, pair_strip at) {
  enum { RUN_STRIDE = MOST_PACKED + LANES };
  ALIGNED float runs[SQUARE_DEPTH * RUN_STRIDE];
  const bool is_along = from.column_stride == 1;
  const matrix source = is_along ? from : transposed(from);
  const int64_t count = is_along ? at.lines : at.depth, length = is_along ? at.depth : at.lines;
  for (int64_t run = 0; run < count; run++) {
    if (zl_dtype_is_encoding(from.dtype)) {
      decode_run(runs + run * RUN_STRIDE, matrix_from(source, run, 0), length);
    } else {
      widen(runs + run * RUN_STRIDE, matrix_from(source, run, 0).bytes, from.dtype, length);
    }
  }
  const matrix decoded = float_matrix(runs, RUN_STRIDE, 1);
  pack_float_strip(layout, is_along ? decoded : transposed(decoded), at);
}

// `from` is [lines, depth], so a product's b comes transposed. Whole squares are written.
static void pack_pairs(const pair_layout *layout, matrix from, int64_t lines, int64_t depth) {
  const bool is_along = from.column_stride == 1;
  const int64_t line_step = is_along ? LANES : lines, inner_step = is_along ? depth : SQUARE_DEPTH;
  for (int64_t line = 0; line < lines; line += line_step) {
    for (int64_t inner = 0; inner < depth; inner += inner_step) {
      const pair_strip at = {
          line, least(line_step, lines - line), inner, least(inner_step, depth - inner),
          from.dtype == ZL_BFLOAT16 && (line + line_step < lines || inner + inner_step < depth)};
      const matrix strip = matrix_from(from, line, inner);
      if (from.dtype == ZL_BFLOAT16) {
        pack_strip_of(ZL_BFLOAT16, layout, strip, at);
      } else if (from.dtype == ZL_FLOAT32) {
        pack_float_strip(layout, strip, at);
      } else {
        pack_decoded_strip(layout, strip, at);
      }
    }
  }
}
