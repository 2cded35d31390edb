// ARGSORT. A block takes a line: it finds the K-th best element by bisection, collects the
// positions that are no worse in the output, and sorts them there.
#include "lines.h"

namespace zl {
namespace {

struct sort_line {
  array x;
  bool largest, nan_first;
  int64_t start, length, stride; // in x; the output has the same stride
};

// An integer that is smaller for a better element.
DEVICE int64_t sort_key(const sort_line &line, int64_t position) {
  int64_t offset = line.start + position * line.stride, key;
  if (line.x.dtype == ZL_INT64) {
    key = ((const int64_t *)line.x.data)[offset];
  } else {
    const int64_t above_all = (int64_t)1 << 31;
    float value = load_one(line.x, offset), size = fabsf(value);
    if (isnan(value) && line.nan_first) return -2 * above_all;
    int32_t bits;
    memcpy(&bits, &size, sizeof bits);
    key = isnan(value) ? above_all : value < 0 ? -bits : bits;
  }
  return line.largest ? ~key : key;
}

// Where an element stands in the order, in which no two are equal.
struct standing {
  int64_t key, position;
};

DEVICE standing standing_of(const sort_line &line, int64_t position) {
  return {sort_key(line, position), position};
}

DEVICE bool is_before(standing a, standing b) {
  return a.key < b.key || (a.key == b.key && a.position < b.position);
}

struct smaller {
  __device__ int64_t operator()(int64_t a, int64_t b) const {
    return least(a, b);
  }
};

DEVICE standing find_best(const sort_line &line) {
  standing best = {INT64_MAX, INT64_MAX};
  for (int64_t i = threadIdx.x; i < line.length; i += blockDim.x) {
    standing next = standing_of(line, i);
    if (is_before(next, best)) best = next;
  }
  int64_t key = block_reduce(best.key, smaller());
  return {key, block_reduce(best.key == key ? best.position : INT64_MAX, smaller())};
}

DEVICE int64_t count_up_to(const sort_line &line, standing bound) {
  int64_t count = 0;
  for (int64_t i = threadIdx.x; i < line.length; i += blockDim.x) {
    count += !is_before(bound, standing_of(line, i));
  }
  return block_reduce(count, plus());
}

// A standing with exactly `kept` elements at or before it.
DEVICE standing find_bound(const sort_line &line, int64_t kept) {
  if (kept == line.length) return {INT64_MAX, INT64_MAX};
  if (kept == 1) return find_best(line);
  int64_t top = line.x.dtype == ZL_INT64 ? INT64_MAX : (int64_t)1 << 32;
  standing low = {~top, 0}, high = {top, line.length - 1};
  for (;;) {
    // Keys are narrowed down first, and then the positions of those that tie.
    bool by_key = low.key < high.key;
    standing middle = high;
    if (by_key) {
      middle.key = low.key + (int64_t)(((uint64_t)high.key - (uint64_t)low.key) / 2);
    } else {
      middle.position = (low.position + high.position) / 2;
    }
    int64_t count = count_up_to(line, middle);
    if (count == kept) return middle;
    if (count > kept) {
      high = middle;
    } else if (by_key) {
      low.key = middle.key + 1;
    } else {
      low.position = middle.position + 1;
    }
  }
}

// One layer of a bitonic network whose comparisons all point one way, so any count will do.
DEVICE void order_pairs(const sort_line &line, int64_t *out, int64_t kept, int64_t flipped_bits) {
  for (int64_t slot = threadIdx.x; slot < kept; slot += blockDim.x) {
    int64_t partner = slot ^ flipped_bits;
    if (partner < slot || partner >= kept) continue;
    int64_t a = out[slot * line.stride], b = out[partner * line.stride];
    if (is_before(standing_of(line, a), standing_of(line, b))) continue;
    out[slot * line.stride] = b;
    out[partner * line.stride] = a;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(BLOCK) sort_lines(int64_t *all_out, lines outputs, array x,
                                                    lines inputs, bool largest, bool nan_first) {
  __shared__ unsigned long long filled;
  int64_t kept = outputs.length;
  for (int64_t number = blockIdx.x; number < inputs.count; number += gridDim.x) {
    sort_line line = {x, largest, nan_first, inputs.start(number), inputs.length, inputs.stride};
    int64_t *out = all_out + outputs.start(number);
    standing bound = find_bound(line, kept);
    if (threadIdx.x == 0) filled = 0;
    __syncthreads();
    for (int64_t i = threadIdx.x; i < line.length; i += blockDim.x) {
      if (is_before(bound, standing_of(line, i))) continue;
      out[(int64_t)atomicAdd(&filled, 1ULL) * line.stride] = i;
    }
    __syncthreads();
    for (int64_t run = 1; run < kept; run *= 2) {
      order_pairs(line, out, kept, 2 * run - 1);
      for (int64_t distance = run / 2; distance > 0; distance /= 2) {
        order_pairs(line, out, kept, distance);
      }
    }
  }
}

} // namespace

void run_argsort(const zl_cuda_context &context, const zl_launch &work) {
  lines inputs = lines_of(work.views[1]);
  launch_blocks(context, sort_lines, inputs.count, divide_up(inputs.length, 4),
                (int64_t *)work.views[0].data, lines_of(work.views[0]), array_of(work.views[1]),
                inputs, work.settings.largest, work.settings.nan_first);
}

} // namespace zl
