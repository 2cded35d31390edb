// The innermost loop of a product of pairs: on AMX's tiles, or on AVX-512's dot products.
#pragma once

#include "cpu/kernels/lookahead.h"

#ifdef __AMX_BF16__
// A patch's rows of a stay in the first-level cache over a block's depth.
enum { PATCH_ROWS = 32, PATCH_VECTORS = 2, BAND_ROWS = 32, BLOCK_DEPTH = 512 };
#else
enum { PATCH_ROWS = 6, PATCH_VECTORS = 4, BAND_ROWS = 48, BLOCK_DEPTH = 768 };
#endif
enum { PANEL = PATCH_VECTORS * LANES }; // b is packed in panels of a patch's width

typedef struct patch_sums {
  floats at[PATCH_ROWS][PATCH_VECTORS];
} patch_sums;

// a has PATCH_ROWS rows of `squares` vectors of pairs. b has PANEL pairs for each of a row's.
typedef struct pair_patch {
  const char *a;
  const float *b;
  int64_t a_stride; // in bytes
  int64_t squares, vectors;
  int64_t rows; // whose sums are wanted
} pair_patch;

// Of the next band of a, the next block of b, and what the patch will add to and write.
typedef struct lookaheads {
  lookahead a, b, before, out;
} lookaheads;

// A patch does this once for every square.
INLINE void fetch_lines(lookaheads *ahead) {
#pragma GCC unroll 2
  for (int i = 0; i < 2; i++) {
    fetch_line(&ahead->a);
    fetch_line(&ahead->b);
    fetch_line(&ahead->before);
    fetch_line(&ahead->out);
  }
}

#ifdef __AMX_BF16__

// Tiles 0 to 3 hold the sums, 4 and 5 are a's, and 6 and 7 are b's. All have 16 rows of 64 bytes.
INLINE void begin_products(void) {
  static const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } shapes = {.palette = 1,
              .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
              .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
  _tile_loadconfig(&shapes);
}

// So that the system need not save the tiles when it switches threads.
INLINE void end_products(void) {
  _tile_release();
}

// The compiler does not know that the tile instructions read and write memory.
INLINE void order_memory(void) {
  __asm__ volatile("" ::: "memory");
}

static void sum_patch(patch_sums *sums, const pair_patch *patch, lookaheads *ahead) {
  const bool is_wide = patch->vectors > 1;
  const int64_t a_stride = patch->a_stride, b_stride = PANEL * sizeof(float);
  const char *a = patch->a;
  const float *b = patch->b;
  order_memory();
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t left = patch->squares; left > 0; left--) {
    fetch_lines(ahead);
    _tile_loadd(4, a, a_stride);
    _tile_stream_loadd(6, b, b_stride);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(5, a + LANES * a_stride, a_stride);
    _tile_dpbf16ps(2, 5, 6);
    if (is_wide) {
      _tile_stream_loadd(7, b + LANES, b_stride);
      _tile_dpbf16ps(1, 4, 7);
      _tile_dpbf16ps(3, 5, 7);
    }
    a += sizeof(floats);
    b += (ptrdiff_t)LANES * PANEL;
  }
  _tile_stored(0, &sums->at[0][0], sizeof sums->at[0]);
  _tile_stored(1, &sums->at[0][1], sizeof sums->at[0]);
  _tile_stored(2, &sums->at[LANES][0], sizeof sums->at[0]);
  _tile_stored(3, &sums->at[LANES][1], sizeof sums->at[0]);
  order_memory();
}

#else

INLINE void begin_products(void) {}
INLINE void end_products(void) {}

INLINE void sum_patch_of(int rows, int vectors, patch_sums *sums, const pair_patch *patch,
                         lookaheads *ahead) {
  floats held[PATCH_ROWS][PATCH_VECTORS];
#pragma GCC unroll 24
  for (int i = 0; i < rows * vectors; i++) held[i / vectors][i % vectors] = splat(0);
  const int64_t a_stride = patch->a_stride;
  const char *a = patch->a;
  const float *b = patch->b;
  for (int64_t left = patch->squares; left > 0; left--) {
    fetch_lines(ahead);
#pragma GCC unroll 2
    for (int step = 0; step < LANES; step++, a += sizeof(float), b += PANEL) {
#pragma GCC unroll 8
      for (int64_t row = 0; row < rows; row++) {
        int32_t pair;
        memcpy(&pair, a + row * a_stride, sizeof pair);
        const __m512bh factor = (__m512bh)_mm512_set1_epi32(pair);
#pragma GCC unroll 4
        for (int64_t v = 0; v < vectors; v++)
          held[row][v] = _mm512_dpbf16_ps(held[row][v], factor, (__m512bh)load(b + v * LANES));
      }
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < rows * vectors; i++)
    sums->at[i / vectors][i % vectors] = held[i / vectors][i % vectors];
}

static __attribute__((noinline)) void sum_patch(patch_sums *sums, const pair_patch *patch,
                                                lookaheads *ahead) {
  if (patch->vectors == PATCH_VECTORS && patch->rows == 1) { // as in generation
    sum_patch_of(1, PATCH_VECTORS, sums, patch, ahead);
  } else if (patch->vectors == PATCH_VECTORS) {
    sum_patch_of(PATCH_ROWS, PATCH_VECTORS, sums, patch, ahead);
  } else if (patch->vectors == 3) {
    sum_patch_of(PATCH_ROWS, 3, sums, patch, ahead);
  } else if (patch->vectors == 2) {
    sum_patch_of(PATCH_ROWS, 2, sums, patch, ahead);
  } else {
    sum_patch_of(PATCH_ROWS, 1, sums, patch, ahead);
  }
}

#endif
