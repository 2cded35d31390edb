// The module's entry. It opens the real back end and listens in on its table, which tells the
// emulator what CUDA's calls cannot: where each buffer ends, and what each launch may touch.
extern "C" {
#include "backend/module.h"

zl_module_open zl_open_unwatched_backend;
}

#include <map>
#include <thread>

#include "emulator.h"

using namespace emulator;

namespace {

auto &allocators = *new std::map<zl_allocator *, zl_allocator>;
auto &streams = *new std::map<zl_stream *, zl_stream>;
decltype(zl_backend::launch) unwatched_launch;
std::thread::id opener;

template <typename Table>
Table unwatched(const std::map<Table *, Table> &tables, Table *table) {
  const Lock held = lock();
  return tables.at(table);
}

zl_status allocate(zl_allocator *allocator, int64_t bytes, int64_t limit, void **address) {
  ZL_TRY(unwatched(allocators, allocator).allocate(allocator, bytes, limit, address));
  const Lock held = lock();
  if (bytes > 0) add_block({*address, size_t(bytes)});
  return ZL_OK;
}

void free_block(zl_allocator *allocator, void *address, int64_t bytes) {
  if (const Lock held = lock(); bytes > 0) remove_block({address, size_t(bytes)});
  unwatched(allocators, allocator).free(allocator, address, bytes);
}

zl_status synchronize(zl_stream *stream, uint64_t ticket) {
  zl_status status = ZL_OK;
  const bool waited =
      watch_polling([&] { status = unwatched(streams, stream).synchronize(stream, ticket); });
  const Lock held = lock();
  if (waited && std::this_thread::get_id() == opener) counts.waits++;
  return status;
}

zl_status launch(zl_backend *backend, const zl_launch *work) {
  current_launch = zl_kernels[work->kernel].name;
  for (int i = 0; i < ZL_MAX_VIEWS; i++) {
    const zl_view &view = work->views[i];
    if (!view.data || zl_shape_count(&view.shape) == 0) continue;
    int64_t last = 0;
    for (int dim = 0; dim < view.shape.rank; dim++) {
      last += (view.shape.size[dim] - 1) * view.stride[dim];
    }
    const int64_t bytes =
        zl_dtype_is_encoding(view.dtype)
            ? ((view.first + last) / view.blocks.elements + 1) * view.blocks.words * 4
            : (last + 1) * zl_dtype_size(view.dtype);
    current_views.emplace_back(view.data, bytes, i < zl_kernels[work->kernel].outputs);
  }
  const zl_status status = unwatched_launch(backend, work);
  current_launch = nullptr;
  current_views.clear();
  return status;
}

} // namespace

extern "C" __attribute__((visibility("default"))) zl_status zl_open_backend(
    const zl_module_host *host, zl_backend **result) {
  ZL_TRY(zl_open_unwatched_backend(host, result));
  zl_backend *backend = *result;
  const Lock held = lock();
  opener = std::this_thread::get_id();
  unwatched_launch = backend->launch;
  backend->launch = launch;
  for (zl_allocator *allocator : {backend->memory, backend->host_memory}) {
    allocators[allocator] = *allocator;
    allocator->allocate = allocate;
    allocator->free = free_block;
  }
  for (zl_stream *stream :
       {backend->compute, backend->collectives, backend->uploads, backend->downloads}) {
    streams[stream] = *stream;
    stream->synchronize = synchronize;
  }
  return ZL_OK;
}
