// Layer norm, and RMS norm as layer norm about a mean of 0.
//
// A row is taken by a team: the threads along a block's x. Each owns a pack of columns, and holds
// it in registers between passes. Narrow rows share a warp, as the teams
// along y. A WIDE row has more packs than a block has threads, and is fetched again for each pass.
#include "formats.h"
#include "reduce.h"

namespace zl {
namespace {

constexpr int MAX_TEAM = 512;

struct norm_stats {
  float mean, scale; // scale is 1 / deviation
};

struct norm {
  array x, weight;
  norm_stats *stats;
  int64_t rows, width;
  float share; // 1 / width
  bool uncentered;
};

norm norm_of(const zl_view &x, const zl_view &weight, const zl_view &stats, bool uncentered) {
  int64_t rows = x.shape.size[0], width = x.shape.size[1];
  return {array_of(x),      array_of(weight), (norm_stats *)stats.data, rows, width,
          1 / (float)width, uncentered};
}

dim3 teams_for(const norm &job) {
  int64_t packs = packs_in(job.width);
  if (packs > WARP) {
    return dim3((unsigned)zl_round_up(divide_up(packs, divide_up(packs, MAX_TEAM)), WARP));
  }
  unsigned team = power_of_two(packs, WARP);
  return dim3(team, block_size(team * divide_up(job.rows, 8)) / team);
}

bool is_wide(const norm &job) {
  return packs_in(job.width) > MAX_TEAM;
}

// Calls use(at, size) for each of this thread's packs of a row.
template <typename Format, bool WIDE, typename Use>
DEVICE void each_pack(int64_t width, Use use) {
#pragma unroll 1
  for (int64_t at = PACK * threadIdx.x; at < width; at += PACK * blockDim.x) {
    use(at, Format::size(width - at));
    if (!WIDE) break;
  }
}

// Calls use(r) for r from 0 to `count`, with r known at compile time.
template <int ROWS, typename Use>
DEVICE void each_row(int count, Use use) {
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    if (r < count) use(r);
  }
}

// Gives each thread of a team the team's N sums. Calls alternate between two sets of slots, by
// `turn`, so that one barrier is enough.
template <int N>
DEVICE pack<float, N> team_sums(pack<float, N> sums, int &turn) {
  struct alignas(N * sizeof(float)) slot {
    pack<float, N> sums;
  };
  __shared__ slot of_warp[2][MAX_TEAM / WARP];
#pragma unroll
  for (unsigned distance = WARP / 2; distance > 0; distance /= 2) {
    if (distance >= blockDim.x) continue;
#pragma unroll
    for (int i = 0; i < N; i++) sums.at[i] += __shfl_xor_sync(ALL_LANES, sums.at[i], distance);
  }
  if (blockDim.x <= WARP) return sums;
  turn ^= 1;
  if (lane_number() == 0) of_warp[turn][threadIdx.x / WARP].sums = sums;
  __syncthreads();
  sums = of_warp[turn][0].sums;
#pragma unroll 2
  for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) {
    slot term = of_warp[turn][warp];
#pragma unroll
    for (int i = 0; i < N; i++) sums.at[i] += term.sums.at[i];
  }
  return sums;
}

// `sum` plus the first `size` products.
DEVICE float add_products(float sum, const floats &a, const floats &b, int size) {
#pragma unroll
  for (int i = 0; i < PACK; i++) {
    if (i < size) sum = fmaf(a.at[i], b.at[i], sum);
  }
  return sum;
}

template <typename Format>
DEVICE floats load_or(array values, int64_t at, int64_t left, float absent) {
  return values.data ? Format::unpack(values, Format::fetch(values, at, left)) : splat(absent);
}

// A team takes several rows at once, so that their loads are in flight together.
template <typename Format, bool WIDE>
__global__ void __launch_bounds__(MAX_TEAM, 2)
    normalize(array out, const norm job, array bias, float eps) {
  constexpr int ROWS = Format::DEPTH;
  int turn = 0;
  for (int64_t band = blockIdx.x; band * blockDim.y * ROWS < job.rows; band += gridDim.x) {
    int64_t first = (band * blockDim.y + threadIdx.y) * ROWS;
    int count = (int)least(job.rows - first, ROWS);
    int64_t start = first * job.width;
    typename Format::held held[ROWS] = {};
    auto fetch = [&](int64_t at, int size) {
      each_row<ROWS>(
          count, [&](int r) { held[r] = Format::fetch(job.x, start + at + r * job.width, size); });
    };
    auto pass = [&](auto use) {
      each_pack<Format, WIDE>(job.width, [&](int64_t at, int size) {
        if (WIDE) fetch(at, size);
        use(at, size);
      });
    };
    if (!WIDE) each_pack<Format, WIDE>(job.width, fetch);
    pack<float, ROWS> means = {}, scales = {};
    auto centered = [&](int r) {
      floats x = Format::unpack(job.x, held[r]);
      return each([&](int i) { return x.at[i] - means.at[r]; });
    };

    // Two passes, since the mean of squares less the squared mean cancels.
    if (!job.uncentered) {
      pass([&](int64_t, int) {
        each_row<ROWS>(ROWS, [&](int r) {
          means.at[r] += fold(Format::unpack(job.x, held[r]), PACK, plus());
        });
      });
      means = team_sums(means, turn);
      // A true division, so that a constant row is centered to 0.
      each_row<ROWS>(count, [&](int r) { means.at[r] /= (float)job.width; });
    }
    pass([&](int64_t, int size) {
      each_row<ROWS>(ROWS, [&](int r) {
        floats x = centered(r);
        scales.at[r] = add_products(scales.at[r], x, x, size);
      });
    });
    scales = team_sums(scales, turn);
    each_row<ROWS>(count, [&](int r) {
      float variance = fmaf(scales.at[r], job.share, eps);
      scales.at[r] = Format::is_half(out) ? rsqrtf(variance) : 1 / sqrtf(variance);
      if (threadIdx.x == 0) job.stats[first + r] = {means.at[r], scales.at[r]};
    });
    pass([&](int64_t at, int size) {
      floats weights = load_or<Format>(job.weight, at, size, 1);
      floats biases = load_or<Format>(bias, at, size, 0);
      each_row<ROWS>(count, [&](int r) {
        floats x = centered(r);
        x = each([&](int i) { return fmaf(x.at[i] * scales.at[r], weights.at[i], biases.at[i]); });
        Format::put(out, start + at + r * job.width, x, size);
      });
    });
  }
}

struct norm_gradients {
  array dx, dout;
  array dweight, dbias; // [teams, width]: each team's part of these sums
  bool accumulate;
};

// Team t takes the rows t, t + teams and so on. The sums over them leave no registers for a second
// row, so that is only prefetched.
template <typename Format, typename DxFormat, bool WIDE>
__global__ void __launch_bounds__(MAX_TEAM, Format::IS_HALF && !WIDE ? 2 : 1)
    normalize_backward(const norm_gradients gradients, const norm job) {
  using PartFormat = typename Format::of_floats;
  array dx = gradients.dx, dout = gradients.dout;
  int teams = gridDim.x * blockDim.y, turn = 0;
  int64_t part = (blockIdx.x * blockDim.y + threadIdx.y) * job.width;
  floats dweight = {}, dbias = {};
  auto put_parts = [&](int64_t at, int size) {
    if (gradients.dweight.data) PartFormat::put(gradients.dweight, part + at, dweight, size);
    if (gradients.dbias.data) PartFormat::put(gradients.dbias, part + at, dbias, size);
  };
  if (WIDE) each_pack<Format, WIDE>(job.width, put_parts);

  for (int64_t first = blockIdx.x * blockDim.y; first < job.rows; first += teams) {
    int64_t row = first + threadIdx.y, start = row * job.width;
    bool exists = row < job.rows;
    norm_stats stats = exists ? job.stats[row] : norm_stats{};
    floats unit = {}, gradient = {}; // the normalized row, and its gradient
    typename DxFormat::held earlier = {};
    // Returns the pack of dout.
    auto read = [&](int64_t at, int size) {
      auto held_x = Format::fetch(job.x, start + at, size);
      auto held_dout = Format::fetch(dout, start + at, size);
      if (gradients.accumulate) earlier = DxFormat::fetch(dx, start + at, size);
      if (row + teams < job.rows) {
        int64_t next = start + at + teams * job.width;
        Format::prefetch(job.x, next);
        Format::prefetch(dout, next);
        if (gradients.accumulate) DxFormat::prefetch(dx, next);
      }
      floats weights = load_or<Format>(job.weight, at, size, 1);
      floats x = Format::unpack(job.x, held_x), incoming = Format::unpack(dout, held_dout);
      unit = each([&](int i) { return (x.at[i] - stats.mean) * stats.scale; });
      gradient = each([&](int i) { return incoming.at[i] * weights.at[i]; });
      return incoming;
    };

    pack<float, 2> sums = {}; // of the gradient, and of its part along the row
    each_pack<Format, WIDE>(exists ? job.width : 0, [&](int64_t at, int size) {
      if (WIDE) {
        dweight = load_or<PartFormat>(gradients.dweight, part + at, size, 0);
        dbias = load_or<PartFormat>(gradients.dbias, part + at, size, 0);
      }
      floats incoming = read(at, size);
      dweight = each([&](int i) { return fmaf(incoming.at[i], unit.at[i], dweight.at[i]); });
      dbias = each([&](int i) { return dbias.at[i] + incoming.at[i]; });
      sums = {sums.at[0] + fold(gradient, size, plus()),
              add_products(sums.at[1], gradient, unit, size)};
      if (WIDE) put_parts(at, size);
    });
    sums = team_sums(sums, turn);
    float mean = job.uncentered ? 0 : sums.at[0] * job.share, slope = -sums.at[1] * job.share;
    each_pack<Format, WIDE>(exists ? job.width : 0, [&](int64_t at, int size) {
      if (WIDE) read(at, size);
      floats values = DxFormat::unpack(dx, earlier);
      values = each([&](int i) {
        return fmaf(fmaf(unit.at[i], slope, gradient.at[i] - mean), stats.scale, values.at[i]);
      });
      DxFormat::put(dx, start + at, values, size);
    });
  }
  if (!WIDE) each_pack<Format, WIDE>(job.width, put_parts);
}

template <typename Format, typename DxFormat>
auto backward_for(const norm &job) {
  return is_wide(job) ? normalize_backward<Format, DxFormat, true>
                      : normalize_backward<Format, DxFormat, false>;
}

} // namespace

void run_layer_norm(const zl_cuda_context &context, const zl_launch &work) {
  enum { OUT, STATS, X, WEIGHT, BIAS };
  const zl_view *views = work.views;
  norm job = norm_of(views[X], views[WEIGHT], views[STATS], work.settings.uncentered);
  array out = array_of(views[OUT]), bias = array_of(views[BIAS]);
  dim3 block = teams_for(job);
  bool is_whole = job.width % PACK == 0 && are_whole(out.dtype, {out, job.x, job.weight, bias});
  with_format(out.dtype, is_whole, [&](auto format) {
    using Format = decltype(format);
    auto kernel = is_wide(job) ? normalize<Format, true> : normalize<Format, false>;
    launch_grid(context, kernel, divide_up(job.rows, block.y * Format::DEPTH), block, out, job,
                bias, (float)work.settings.eps);
  });
}

void run_layer_norm_backward(const zl_cuda_context &context, const zl_launch &work) {
  enum { DX, DWEIGHT, DBIAS, DOUT, X, STATS, WEIGHT };
  const zl_view *views = work.views;
  norm job = norm_of(views[X], views[WEIGHT], views[STATS], work.settings.uncentered);
  array dx = array_of(views[DX]), dweight = array_of(views[DWEIGHT]);
  array dbias = array_of(views[DBIAS]);
  norm_gradients gradients = {dx, array_of(views[DOUT]), dweight, dbias, work.settings.accumulate};
  int sums = !!dweight.data + !!dbias.data;
  dim3 block = teams_for(job);
  int64_t blocks = divide_up(job.rows, block.y * (sums ? 8 : 2));

  // Each team leaves a part, so there are no more than a large card runs at once. If the workspace
  // cannot hold even one, a lone team sums in place.
  constexpr int64_t PART_FLOATS = (ZL_CUDA_WORKSPACE_BYTES - COLUMN_SUM_BYTES) / sizeof(float);
  int64_t room = sums ? PART_FLOATS / (sums * block.y * job.width) : 0;
  int64_t most = zl_min(zl_max(room, 1), 128 * (2 * MAX_TEAM / (block.x * block.y)));
  if (sums) blocks = zl_min(blocks, most);
  int64_t teams = blocks * block.y;
  float *parts = (float *)((char *)context.workspace + COLUMN_SUM_BYTES);
  if (room && dweight.data) gradients.dweight = {parts, ZL_FLOAT32};
  if (room && dbias.data) gradients.dbias = {parts + (sums - 1) * teams * job.width, ZL_FLOAT32};

  zl_dtype dtype = job.x.dtype;
  bool dx_is_float = are_whole(ZL_FLOAT32, {dx});
  bool is_whole = job.width % PACK == 0 && are_whole(dtype, {job.x, gradients.dout, job.weight}) &&
                  are_whole(ZL_FLOAT32, {gradients.dweight, gradients.dbias}) &&
                  (dx_is_float || are_whole(dtype, {dx}));
  with_format(dtype, is_whole, [&](auto format) {
    using Format = decltype(format);
    auto kernel = dx_is_float ? backward_for<Format, typename Format::of_floats>(job)
                              : backward_for<Format, Format>(job);
    launch_grid(context, kernel, blocks, block, gradients, job);
  });
  if (!room) return;
  sum_columns(context, {dweight.data ? dweight : dbias, sums == 2 ? dbias : array{},
                        array{parts, ZL_FLOAT32}, sums, teams, job.width});
}

} // namespace zl
