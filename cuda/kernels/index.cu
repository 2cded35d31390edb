// Kernels that follow indices. One thread makes all the additions to an element, in their order.
#include "layout.h"
#include "packs.h"

namespace zl {
namespace {

enum { OUT, X, INDEX, INDEXED_VIEWS };

// Lines run along the dim that the index picks along.
struct indexed {
  array out, x;
  const int64_t *index;
  layout<INDEXED_VIEWS> dims;
  int64_t lines;
};

template <typename T>
DEVICE void copy_element(array to, int64_t to_offset, array from, int64_t from_offset) {
  ((T *)to.data)[to_offset] = ((const T *)from.data)[from_offset];
}

__global__ void __launch_bounds__(BLOCK) gather(const indexed job) {
  int64_t length = job.dims.size[0];
  for (int64_t item = thread_number(); item < job.lines * length; item += thread_count()) {
    int64_t position = item % length;
    offsets<INDEXED_VIEWS> at = job.dims.locate(item / length, position);
    int64_t from = at.of[X] + (job.index[at.of[INDEX]] - position) * job.dims.stride[0].of[X];
    if (job.out.dtype == ZL_BOOL) {
      copy_element<uint8_t>(job.out, at.of[OUT], job.x, from);
    } else if (job.out.dtype == ZL_INT64) {
      copy_element<int64_t>(job.out, at.of[OUT], job.x, from);
    } else {
      store_one(job.out, at.of[OUT], load_one(job.x, from));
    }
  }
}

__global__ void __launch_bounds__(BLOCK) scatter_add(const indexed job) {
  const int64_t *stride = job.dims.stride[0].of;
  for (int64_t line = thread_number(); line < job.lines; line += thread_count()) {
    offsets<INDEXED_VIEWS> at = job.dims.locate(line, 0);
    for (int64_t i = 0; i < job.dims.size[0]; i++) {
      int64_t picked = job.index[at.of[INDEX] + i * stride[INDEX]];
      ((float *)job.out.data)[at.of[OUT] + picked * stride[OUT]] +=
          load_one(job.x, at.of[X] + i * stride[X]);
    }
  }
}

struct lookup {
  const int64_t *ids;
  int64_t count, first, rows, width;

  // The table's row for id number i, or -1 if it has none.
  __device__ int64_t row(int64_t i) const {
    int64_t found = ids[i] - first;
    return found >= 0 && found < rows ? found : -1;
  }
};

lookup lookup_of(const zl_launch &work, const zl_view &table) {
  return {(const int64_t *)work.views[2].data, count_of(work.views[2]), work.settings.first,
          table.shape.size[0], table.shape.size[1]};
}

__global__ void __launch_bounds__(BLOCK) embed(array out, array table, lookup job) {
  int64_t packs = packs_in(job.width);
  for (int64_t item = thread_number(); item < job.count * packs; item += thread_count()) {
    int64_t i = item / packs, row = job.row(i), at = item % packs * PACK, left = job.width - at;
    if (row >= 0) store(out, i * job.width + at, load(table, row * job.width + at, left), left);
  }
}

constexpr int64_t STRIP = WARP * PACK, MAX_OWNERS = 1024;

// Rows are dealt to `owners`, a power of two. A warp takes a strip of columns for one owner: it
// reads all the ids, a warpful at a time, and adds those that are its own.
__global__ void __launch_bounds__(BLOCK)
    embed_backward(float *dtable, array dout, lookup job, int64_t owners) {
  int lane = lane_number();
  for (int64_t item = warp_number(); item < owners * divide_up(job.width, STRIP);
       item += warp_count()) {
    int64_t owner = item % owners, at = item / owners * STRIP + lane * PACK, left = job.width - at;
    for (int64_t first = 0; first < job.count; first += WARP) {
      int64_t row = first + lane < job.count ? job.row(first + lane) : -1;
      bool owns = row >= 0 && (row & (owners - 1)) == owner;
      unsigned owned = warp_reduce((unsigned)owns << lane, plus());
      for (int64_t i = first; owned && left > 0; i++, owned >>= 1) {
        if (!(owned & 1)) continue;
        float *target = dtable + job.row(i) * job.width + at;
        floats sum = load_pack<PACK>(target, left), term = load(dout, i * job.width + at, left);
        store_pack(target, each([&](int j) { return sum.at[j] + term.at[j]; }), left);
      }
    }
  }
}

} // namespace

void run_indexed(const zl_cuda_context &context, const zl_launch &work) {
  const zl_view *views = work.views;
  const zl_shape &shape = views[INDEX].shape;
  indexed job = {
      array_of(views[OUT]), array_of(views[X]), (const int64_t *)views[INDEX].data, {}, 0};
  if (shape.rank == 0) {
    job.dims.size[job.dims.rank++] = 1;
  } else {
    job.dims.add_dim(shape, views, work.settings.dim);
  }
  for (int dim = shape.rank - 1; dim >= 0; dim--) {
    if (dim != work.settings.dim) job.dims.add_dim(shape, views, dim);
  }
  job.lines = job.dims.lines();
  if (work.kernel == ZL_KERNEL_GATHER) {
    launch_threads(context, gather, count_of(views[INDEX]), job);
  } else {
    launch_threads(context, scatter_add, job.lines, job);
  }
}

void run_embedding(const zl_cuda_context &context, const zl_launch &work) {
  lookup job = lookup_of(work, work.views[1]);
  launch_threads(context, embed, job.count * packs_in(job.width), array_of(work.views[0]),
                 array_of(work.views[1]), job);
}

void run_embedding_backward(const zl_cuda_context &context, const zl_launch &work) {
  lookup job = lookup_of(work, work.views[0]);
  int64_t owners = 1;
  while (owners < zl_min(zl_min(job.count / 16, job.rows), MAX_OWNERS)) owners *= 2;
  launch_warps(context, embed_backward, owners * divide_up(job.width, STRIP),
               (float *)work.views[0].data, array_of(work.views[1]), job, owners);
}

} // namespace zl
