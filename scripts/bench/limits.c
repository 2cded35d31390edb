// bench_limits THREADS prints, as JSON, the FMA peak in FLOP/s and memory's bandwidth in bytes a
// second. Each is the best of a few short trials, since it is meant as a ceiling.
#include "cpu/kernels/vector.h"
#include "support.h"

enum {
  CHAINS = 12, // enough to hide the latency of two units, and few enough for 16 registers
  CHAIN_LENGTH = 1 << 23,
  STREAM_FLOATS = 1 << 27, // 512 MiB, well past the caches
  TRIALS = 5,
};

typedef struct work {
  float *values;
  int64_t each; // floats of a thread
} work;

static void multiply_and_add(void *job, int64_t piece) {
  const work *all = job;
  float *own = all->values + piece * all->each;
  const floats factor = load(own), term = load(own + LANES);
  floats sums[CHAINS];
  for (int64_t i = 0; i < CHAINS; i++) sums[i] = load(own + (2 + i) * LANES);
  for (int step = 0; step < CHAIN_LENGTH; step++) {
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++) sums[i] = multiply_add(sums[i], factor, term);
  }
  for (int64_t i = 0; i < CHAINS; i++) store(own + (2 + i) * LANES, sums[i]);
}

// Reads and writes four arrays in place, as an optimizer does.
static void stream(void *job, int64_t piece) {
  const work *all = job;
  float *own = all->values + piece * all->each;
  const int64_t length = all->each / 4 - LANES; // so that the arrays are in different cache sets
  for (int64_t i = 0; i < length; i += LANES) {
    for (int array = 0; array < 4; array++) {
      float *at = own + array * length + i;
      store(at, -load(at));
    }
  }
}

static double least_seconds(zl_team *team, zl_piece_task *task, work *job) {
  double best = INFINITY;
  for (int trial = 0; trial < TRIALS; trial++) {
    const double began = zl_seconds();
    zl_team_run(team, task, job, zl_team_size(team));
    best = fmin(best, zl_seconds() - began);
  }
  return best;
}

int main(int count, char **arguments) {
  if (count != 2) errx(1, "usage: bench_limits THREADS");
  const int64_t threads = count_from(arguments[1]);
  zl_team *team = team_of(threads);
  work job = {noise(STREAM_FLOATS), STREAM_FLOATS / threads / 1024 * 1024};
  const double flops = 2.0 * LANES * CHAINS * CHAIN_LENGTH * (double)threads;
  const double bytes = 2.0 * sizeof(float) * (double)((job.each - 4 * LANES) * threads);
  printf("{\"fma\": %.0f, ", flops / least_seconds(team, multiply_and_add, &job));
  printf("\"memory\": %.0f}\n", bytes / least_seconds(team, stream, &job));
}
