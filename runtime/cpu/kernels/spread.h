// Spreads independent items over threads. No result may depend on how they are split.
#pragma once

#include <fenv.h>
#include <omp.h>
#include <stdatomic.h>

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
static int useful_threads(int threads, double cost) {
  return cost >= (double)threads * THREAD_COST ? threads
                                               : (int)greatest(1, (int)(cost / THREAD_COST));
}

static void spread(range_task *task, const void *job, int64_t count, int64_t item_cost,
                   int threads) {
  if (count == 0) return;
  double cost = (double)count * (double)item_cost;
  int64_t team = least(useful_threads(threads, cost), count);
  if (team == 1) {
    run_range(task, job, 0, count);
    return;
  }
  int64_t pieces = least(count, team * (int64_t)fmin(1 + cost / PIECE_COST / (double)team, 1024));
  int64_t size = count / pieces, longer = count % pieces;
  _Atomic int64_t dealt = 0;
  // The whole team starts even if some have no piece, since OpenMP ends the threads it leaves out.
#pragma omp parallel num_threads(threads)
  {
    // A thread's first piece is fixed, so that short kernels find their rows in its cache.
    int64_t started = omp_get_num_threads();
    for (int64_t piece = omp_get_thread_num(); piece < pieces;) {
      int64_t first = piece * size + least(piece, longer);
      run_range(task, job, first, first + size + (piece < longer));
      piece = pieces <= started ? pieces : started + atomic_fetch_add(&dealt, 1);
    }
  }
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
