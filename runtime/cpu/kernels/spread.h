// Spreads independent items over threads. No result may depend on how they are split.
#pragma once

#include <fenv.h>

#include "cpu/kernels.h"
#include "cpu/kernels/vector.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

// Does the items from `first` up to, but not including, `end`.
typedef void range_task(const void *job, int64_t first, int64_t end);

// Costs are in units of adding two floats in cache, about a tenth of a nanosecond.
enum {
  THREAD_COST = 1 << 15, // less than this is not worth waking a thread for
  PIECE_COST = 1 << 22,  // longer work is dealt out in such pieces, in case a thread is held up
};

// Runs a task with IEEE defaults (round to nearest, subnormals kept), whatever the host program
// has set on this thread.
static void run_range(range_task *task, const void *job, int64_t first, int64_t end) {
#ifdef __x86_64__
  const unsigned defaults = 0x1f80, raised_flags = 0x3f;
  unsigned saved = _mm_getcsr();
  bool differs = (saved & ~raised_flags) != defaults;
  if (differs) _mm_setcsr(defaults);
  task(job, first, end);
  if (differs) _mm_setcsr(saved);
#else
  fenv_t saved;
  fegetenv(&saved);
  fesetenv(FE_DFL_ENV);
  task(job, first, end);
  fesetenv(&saved);
#endif
}

// How many of the threads work of this cost can keep busy.
static int useful_threads(const zl_team *team, double cost) {
  return (int)fmax(1, fmin(zl_team_size(team), cost / THREAD_COST));
}

typedef struct ranges {
  range_task *task;
  const void *job;
  int64_t size, longer; // the first `longer` pieces have one more item
} ranges;

static void run_piece(void *context, int64_t piece) {
  const ranges *all = context;
  int64_t first = piece * all->size + least(piece, all->longer);
  run_range(all->task, all->job, first, first + all->size + (piece < all->longer));
}

static void spread(range_task *task, const void *job, int64_t count, int64_t item_cost,
                   zl_team *team) {
  if (count == 0) return;
  double cost = (double)count * (double)item_cost;
  int64_t threads = least(useful_threads(team, cost), count);
  int64_t each = threads == 1 ? 1 : (int64_t)fmin(1 + cost / PIECE_COST / (double)threads, 1024);
  int64_t pieces = least(count, threads * each);
  zl_team_run(team, run_piece, &(ranges){task, job, count / pieces, count % pieces}, pieces);
}

// Per-element kernels on [n] spread runs of this many elements.
enum { RUN = 1024 };

static int64_t count_of(const zl_view *view) {
  return view->data ? zl_shape_count(&view->shape) : 0;
}

// The address of an element. An empty or absent view has none.
INLINE float *floats_at(const zl_view *view, int64_t offset) {
  return view->data ? (float *)view->data + offset : NULL;
}
