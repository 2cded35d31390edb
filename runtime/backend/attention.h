// How a GPU runs ATTENTION and ATTENTION_BACKWARD: by fused kernels on its tensor cores, or by a
// general path of matrix products. Its back end follows this, and a dry run prices it.
#pragma once

#include "backend/kernel.h"

enum {
  ZL_ATTENTION_SCRATCH_BYTES = 64 << 20,
  ZL_ATTENTION_SPLIT_BYTES = 24 << 20,    // of that, the most for one sequence's partial dk and dv
  ZL_ATTENTION_MOST_KEYS = 1 << 21,       // or queries, so that a grid holds their tiles
  ZL_ATTENTION_MOST_HEADS = 1 << 30,      // of all the sequences in one grid
  ZL_ATTENTION_LARGEST_SOFTCAP = 1 << 10, // the fused tanh is off by 1e-7, which the cap multiplies
};

typedef struct zl_attention_sizes {
  int64_t batch, heads, groups, queries, keys, width;
} zl_attention_sizes;

static inline zl_attention_sizes zl_attention_sizes_of(const zl_launch *launch) {
  const zl_view *q = &launch->views[launch->kernel == ZL_KERNEL_ATTENTION ? 2 : 4];
  const int64_t *size = q[0].shape.size, *key_size = q[1].shape.size;
  const zl_attention_sizes sizes = {size[0], size[1], key_size[1], size[2], key_size[2], size[3]};
  return sizes;
}

// How many blocks share the heads of a group, for dk and dv. With few groups there would be too few
// to fill a GPU, so this gives one sequence about 512 blocks of 64 keys. It sets the order of a
// sum, so it depends on neither the batch nor the card.
static inline int64_t zl_attention_splits(const zl_launch *launch) {
  const zl_attention_sizes sizes = zl_attention_sizes_of(launch);
  const int64_t sharing = sizes.heads / sizes.groups;
  const int64_t blocks = sizes.groups * zl_divide_up(sizes.keys, 64);
  const int64_t bytes = sizes.groups * 2 * sizes.keys * sizes.width * 4;
  const int64_t wanted = zl_min(sharing, zl_min(512 / blocks, ZL_ATTENTION_SPLIT_BYTES / bytes));
  // No more runs of heads than it takes to keep them that short.
  return wanted > 1 ? zl_divide_up(sharing, zl_divide_up(sharing, wanted)) : 1;
}

// What the fused backward needs for one sequence: any partial dk and dv, two floats for each query
// of each head, and each key's last query.
static inline int64_t zl_attention_scratch_bytes(const zl_launch *launch) {
  const zl_attention_sizes sizes = zl_attention_sizes_of(launch);
  const int64_t splits = zl_attention_splits(launch);
  const int64_t partial = splits > 1 ? sizes.groups * splits * 2 * sizes.keys * sizes.width : 0;
  return 4 * (partial + 2 * sizes.heads * sizes.queries + sizes.keys);
}

// Whether each row of a view of halves starts at a multiple of 16 bytes. Buffers and slabs do, so
// that depends on the view's offset and strides alone.
static inline bool zl_attention_rows_are_aligned(const zl_view *view) {
  bool aligned = (uintptr_t)view->data % 16 == 0;
  for (int dim = 0; dim < 3; dim++) {
    if (view->shape.size[dim] > 1 && view->stride[dim] % 8 != 0) aligned = false;
  }
  return aligned;
}

static inline bool zl_attention_is_fused(const zl_launch *launch) {
  const zl_attention_sizes sizes = zl_attention_sizes_of(launch);
  const zl_settings *settings = &launch->settings;
  const zl_dtype dtype = launch->views[0].dtype;
  if (dtype != ZL_BFLOAT16 && dtype != ZL_FLOAT16) return false;
  if (sizes.width != 64 && sizes.width != 96 && sizes.width != 128 && sizes.width != 256)
    return false;
  if (settings->dropout > 0 || settings->softcap > ZL_ATTENTION_LARGEST_SOFTCAP) return false;
  // A row's largest product must be its largest score, and -inf must stay so when it is scaled.
  if (!(settings->scale >= 0x1p-64 && settings->scale <= 0x1p32)) return false;
  if (settings->softcap > 0 && settings->softcap < 0x1p-64) return false;
  if (sizes.batch * sizes.heads * sizes.queries == 0 || sizes.keys == 0) return false;
  if (zl_max(sizes.queries, sizes.keys) > ZL_ATTENTION_MOST_KEYS) return false;
  for (int i = 0; i < ZL_MAX_VIEWS; i++) {
    const zl_view *view = &launch->views[i];
    if (view->shape.rank == 4 && !zl_attention_rows_are_aligned(view)) return false;
  }
  return zl_attention_scratch_bytes(launch) <= ZL_ATTENTION_SCRATCH_BYTES;
}

// How many sequences the fused kernels take at once. A sequence's bits do not depend on it.
static inline int64_t zl_attention_sequences(const zl_launch *launch) {
  const zl_attention_sizes sizes = zl_attention_sizes_of(launch);
  const int64_t most = launch->kernel == ZL_KERNEL_ATTENTION
                           ? ZL_ATTENTION_MOST_HEADS / sizes.heads
                           : ZL_ATTENTION_SCRATCH_BYTES / zl_attention_scratch_bytes(launch);
  return zl_divide_up(sizes.batch, zl_divide_up(sizes.batch, most));
}

// An estimate for the general path, which takes tiles of about 256 rows by 256 keys, from as many
// groups as its scratch holds.
static inline int64_t zl_attention_general_launches(const zl_launch *launch) {
  const zl_attention_sizes sizes = zl_attention_sizes_of(launch);
  const bool forward = launch->kernel == ZL_KERNEL_ATTENTION;
  const int64_t side = 256, tile_bytes = (forward ? 8 : 16) * side * (side + 2 * sizes.width);
  const int64_t rounds =
      zl_divide_up(sizes.batch * sizes.groups, zl_max(1, ZL_ATTENTION_SCRATCH_BYTES / tile_bytes));
  int64_t seen = launch->settings.causal ? sizes.keys - sizes.queries / 2 : sizes.keys;
  if (launch->settings.window > 0) seen = zl_min(seen, launch->settings.window + side / 2);
  const int64_t row_tiles = zl_divide_up(sizes.heads / sizes.groups * sizes.queries, side);
  const int64_t tiles = row_tiles * zl_divide_up(seen, side);
  return rounds *
         (forward ? 5 * tiles + 2 * row_tiles : 8 * tiles + 4 * zl_divide_up(sizes.keys, side) + 1);
}

// The CUDA launches that it makes: exactly, if it is fused.
static inline int64_t zl_attention_launches(const zl_launch *launch) {
  if (!zl_attention_is_fused(launch)) return zl_attention_general_launches(launch);
  const int64_t rounds =
      zl_divide_up(zl_attention_sizes_of(launch).batch, zl_attention_sequences(launch));
  if (launch->kernel == ZL_KERNEL_ATTENTION) return rounds;
  return rounds * (zl_attention_splits(launch) > 1 ? 4 : 3);
}
