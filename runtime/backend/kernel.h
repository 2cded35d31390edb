// The kernels that a back end implements, and what each is given. kernel.c has their table.
//
// Each comment lists the views in order, written ones first, before the arrow. A view is contiguous
// unless the comment says otherwise; one marked `?` may be absent. The op layer has checked shapes
// and indices, so a kernel cannot fail, and it never allocates. It is not launched when all that it
// writes is empty, but what it reads may be.
//
// Arithmetic on halves is float32, rounded to nearest even when it is stored. MATMUL's a, b and
// bias have one dtype, and out has that or float32; the four-dim views of attention have one dtype.
//
// Results depend on values and shapes alone: never on the thread count, on alignment or, for the
// kernels marked "per element", on where in a view an element lies.
#pragma once

#include "backend/grain.h"
#include "backend/view.h"

typedef enum zl_kernel {
  // Per element. All views have one shape and any strides. `out` may be one of the inputs.
  ZL_KERNEL_COPY, // out <- x, from any dtype to any: floats round to even, int64 truncates
  ZL_KERNEL_FILL, // out <- `value`, in any dtype
  // out <- x. NEG, ABS and SIGN also take int64.
  ZL_KERNEL_NEG,
  ZL_KERNEL_ABS,
  ZL_KERNEL_SIGN,
  ZL_KERNEL_FLOOR,
  ZL_KERNEL_EXP,
  ZL_KERNEL_LOG,
  ZL_KERNEL_SQRT,
  ZL_KERNEL_SIN,
  ZL_KERNEL_COS,
  ZL_KERNEL_TANH,
  ZL_KERNEL_SIGMOID,
  ZL_KERNEL_RELU,
  ZL_KERNEL_SILU,
  ZL_KERNEL_GELU,
  ZL_KERNEL_GELU_TANH,
  // dx <- dy, x
  ZL_KERNEL_RELU_BACKWARD,
  ZL_KERNEL_SILU_BACKWARD,
  ZL_KERNEL_GELU_BACKWARD,
  ZL_KERNEL_GELU_TANH_BACKWARD,
  // out <- a, b. All but DIV and POW also take int64, which wraps. MAXIMUM and MINIMUM keep NaN.
  ZL_KERNEL_ADD,
  ZL_KERNEL_SUB,
  ZL_KERNEL_MUL,
  ZL_KERNEL_DIV,
  ZL_KERNEL_POW,
  ZL_KERNEL_MAXIMUM,
  ZL_KERNEL_MINIMUM,
  // out (bool) <- a, b, both float32 or both int64
  ZL_KERNEL_EQ,
  ZL_KERNEL_NE,
  ZL_KERNEL_LT,
  ZL_KERNEL_LE,
  ZL_KERNEL_GT,
  ZL_KERNEL_GE,
  ZL_KERNEL_WHERE, // out <- condition (bool), a, b, in any one dtype

  // Per element, on [n], where element i is element `first` + i of the whole tensor.
  ZL_KERNEL_ARANGE,  // out (also int64) <- `value` + element * `step`
  ZL_KERNEL_UNIFORM, // out <- `draw`, in [0, 1)
  ZL_KERNEL_NORMAL,  // out <- `draw`
  ZL_KERNEL_DROPOUT, // out <- x / (1 - `dropout`), or 0 if `draw`'s uniform < `dropout`

  // Along the middle dim of x [A, N, B].
  ZL_KERNEL_SUM,     // out [A, 1, B] <- x; also int64
  ZL_KERNEL_CUMSUM,  // out [A, N, B] <- x; also int64
  ZL_KERNEL_ARGSORT, // out [A, K, B] (int64) <- x (also int64): where the K smallest are, or with
                     // `largest` the K largest, best first; ties keep their order. NaN is above
                     // all numbers, unless `nan_first` puts it before them in either direction.
  ZL_KERNEL_SOFTMAX, // out [A, N, B] <- x
  ZL_KERNEL_LOG_SOFTMAX, // out [A, N, B] <- x

  // All views have one rank and any strides; `index` (int64) picks along `dim`.
  ZL_KERNEL_GATHER,      // out <- x, index, in any dtype; out has the shape of index
  ZL_KERNEL_SCATTER_ADD, // out += source, index, in index order; source has the shape of index

  // table [V, C] holds the rows from `first` on; ids [N] (int64) outside it are passed over.
  ZL_KERNEL_EMBEDDING,          // out [N, C] <- table, ids
  ZL_KERNEL_EMBEDDING_BACKWARD, // dtable += dout [N, C], ids, in order of N

  // out [G, M, N] <- a [G, M, K], b [G, K, N], bias? [N]. With `scaled`, the product is multiplied
  // by `scale` before the bias is added. With `accumulate`, all that is added to out.
  // Rows of out are contiguous. Either the rows or the columns of a are, and likewise of b, and
  // they do not overlap. G has any stride, 0 included.
  // On a back end that does not take halves, b may be other halves than a, or encoded. It is
  // converted as it is read, and the result has the bits that a copy in a's dtype would give.
  // With `packed`, b is what PACK has made.
  ZL_KERNEL_MATMUL,
  // The CPU's alone. out [1, K, N] <- b [1, K, N], as for MATMUL, laid out as its products want it.
  // The storage of out has zl_packed_depth(K) rows, and columns up to a multiple of
  // ZL_PACKED_WIDTH.
  ZL_KERNEL_PACK,

  // On [n]: see backend/encoding.h.
  ZL_KERNEL_ENCODE, // out (encoded, from the start of a block) <- x
  ZL_KERNEL_DECODE, // out <- x (encoded)

  // Per element, on [n].
  ZL_KERNEL_SWIGLU,          // out <- gate, up
  ZL_KERNEL_SWIGLU_BACKWARD, // dgate, dup <- dout, gate, up

  // With `uncentered`, both take the mean to be 0, which makes them RMS norm.
  // out [N, C], stats [N, 2] (mean, 1 / deviation) <- x, weight? [C], bias? [C], `eps`
  ZL_KERNEL_LAYER_NORM,
  // dx [N, C], dweight? [C], dbias? [C] <- dout, x, stats, weight?. With `accumulate`, dx is added
  // to; dweight and dbias never are.
  ZL_KERNEL_LAYER_NORM_BACKWARD,

  // out [B, H, T, D] <- x, cos, sin, which are both [T, D / 2] or both [B, T, D / 2].
  // Only D is contiguous in out and x.
  // Turns elements i and i + D / 2 together, or with `inverse` turns them back.
  ZL_KERNEL_ROPE,

  // out [B, H, T, D], lse [B, H, T] <- q [B, H, T, D], k [B, G, S, D], v [B, G, S, D],
  // positions? [B, T] (int64), `scale`.
  // Only D is contiguous in the four-dim views, whose rows do not overlap. Head h reads group
  // h / (H / G). S > 0. With `causal`, S >= T and query t sees the keys up to t + S - T.
  // Then it may also be kept to the last `window` of those, unless that is 0, and to the last
  // positions[t] + 1, which is at least 1 and at most 1 more than the query before has.
  // Unless `softcap` is 0, a scaled score x becomes softcap * tanh(x / softcap).
  // `dropout` acts on the probabilities, as the elements from `first` on of a [B, H, T, S] tensor
  // that is never held.
  ZL_KERNEL_ATTENTION,
  // dq, dk, dv <- dout, q, k, v, out, lse, positions?
  ZL_KERNEL_ATTENTION_BACKWARD,

  // Cross-entropy over tiles of classes. logits [N, V] holds the classes from `first` on; labels
  // [N] is int64; stats [N, 3] has each row's maximum, its sum of exp(logit - maximum), and the
  // label's logit. A row labelled `ignore` has a loss and a gradient of exactly 0.
  ZL_KERNEL_LOSS_SCAN, // stats <- logits, labels; with `accumulate`, merged with earlier tiles
  ZL_KERNEL_LOSS,      // loss [N] <- stats, labels
  // dlogits <- logits, stats, labels, dloss [N]; dlogits may be logits. Unless `softcap` is 0, the
  // logits have been capped as attention's scores are, and dlogits is for what they were before.
  ZL_KERNEL_LOSS_BACKWARD,

  // Per element. total [n] <- parts [P, n], whose rows have any stride, and own? [n], which is one
  // more part that comes before row `first`. With a `value` of 1, the parts are added one at a
  // time,
  // in order, to total if `accumulate` and else to the first part. With any other, their ordered
  // sum is divided by `value`, and that is stored or added.
  ZL_KERNEL_ORDERED_SUM,
  // sums [R, ZL_EXACT_WORDS] (int64) += the squares in each of the first R `ranges` of x [n],
  // exactly: see backend/exact_sum.h
  ZL_KERNEL_SUM_SQUARES,
  // Per element, on [n], with `update`. A `fresh` state is read as zeros, whatever it holds.
  // `rounded` gets the new weight too.
  ZL_KERNEL_ADAMW, // weight, rounded?, mean, variance <- gradient
  ZL_KERNEL_SGD,   // weight, rounded?, momentum? <- gradient

  ZL_KERNEL_COUNT,
} zl_kernel;

// Element e of a draw is word e % 4 of Philox4x32-10, keyed by `seed`, at counter (e / 4, stream).
typedef struct zl_draw {
  uint64_t seed, stream;
} zl_draw;

// One optimizer step, as PyTorch defines it, on gradient * `gradient_scale`.
typedef struct zl_update_rule {
  double lr, weight_decay, gradient_scale;
  double beta1, beta2, eps; // SGD's momentum is beta1
  bool nesterov;
  bool fresh;
  int64_t step; // from 1, for Adam's bias correction
} zl_update_rule;

enum { ZL_PACKED_WIDTH = 64 };

// The spare rows keep the panels out of each other's cache sets.
static inline int64_t zl_packed_depth(int64_t depth) {
  return zl_round_up(depth, 32) + 2;
}

enum { ZL_MAX_RANGES = 32 };

// What a kernel takes besides views. Each reads only the fields that its comment names.
typedef struct zl_settings {
  bool accumulate, scaled, causal, largest, nan_first, uncentered, inverse, packed;
  bool expects_sequel; // a hint that a kernel on each element of this product may come next
  int dim;
  int64_t first, ignore, window;
  double value, step, eps, scale, softcap, dropout;
  zl_draw draw;
  union {
    zl_update_rule update;
    zl_range ranges[ZL_MAX_RANGES];
  };
} zl_settings;

enum { ZL_MAX_VIEWS = 10 };

typedef struct zl_launch {
  zl_kernel kernel;
  zl_settings settings;
  zl_view views[ZL_MAX_VIEWS];
  const struct zl_launch *sequel; // the CPU's own: see cpu/sequel.h
} zl_launch;

// What sets the speed of a kernel's arithmetic. A machine has a rate for each.
typedef enum zl_pace {
  ZL_PACE_PRODUCT,
  ZL_PACE_HALF_PRODUCT,
  ZL_PACE_MISALIGNED_PRODUCT, // of halves, against the grain's width
  ZL_PACE_ATTENTION,
  ZL_PACE_FUSED_ATTENTION,
  ZL_PACE_FUSED_ATTENTION_BACKWARD,
  ZL_PACE_COUNT,
} zl_pace;

typedef struct zl_work {
  double operations; // 0 if memory alone bounds it
  zl_pace pace;
  double bytes;     // read and written
  int64_t launches; // that a GPU makes of it
} zl_work;

// What a view may be: a bit for each dtype, and these.
enum {
  // A back end without `takes_halves` gets float32 copies of halves, except as these say.
  ZL_ALWAYS_NARROW = 1 << ZL_ENCODINGS_END,
  ZL_NARROW_BFLOAT16 = ZL_ALWAYS_NARROW << 1,
  // Likewise, if it `multiplies_bfloat16` and the kernel's leading view is that.
  ZL_PAIRED = ZL_ALWAYS_NARROW << 2,
  // It reads a weight that is kept narrower than its tensor without a copy.
  ZL_AS_KEPT = ZL_ALWAYS_NARROW << 3,
};

typedef struct zl_kernel_info {
  const char *name;
  int outputs; // how many of its views, from the first, it writes
  unsigned accepts[ZL_MAX_VIEWS];
  bool keeps_outputs; // it reads them, or leaves parts as they are, even without `accumulate`
  // Corrects one launch that moves each view once. NULL if that is right.
  void (*count_work)(const zl_launch *launch, const zl_grain *grain, zl_work *work);
  const char *activity; // for the profile, if it may fall due inside any op and is no part of it
  int leading_view;     // whose dtype is that of its products, if it has any
} zl_kernel_info;

extern const zl_kernel_info zl_kernels[ZL_KERNEL_COUNT];

zl_work zl_work_of(const zl_launch *launch, const zl_grain *grain);
