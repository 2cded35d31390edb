#include "memory/dry.h"

#include <math.h>

#include "base/allocate.h"

#define DRY_OF(pointer, field) ZL_OWNER(pointer, zl_dry, field)

// A transfer's ticket is the time at which it ends.
static const double tickets_per_second = 1e6;

// What a transfer or a collective takes however small it is.
static const double disk_latency = 1e-4, network_latency = 3e-5;

static zl_status allocate(zl_allocator *allocator, int64_t bytes, int64_t limit, void **address) {
  (void)bytes, (void)limit;
  *address = allocator; // never read, but not NULL
  return ZL_OK;
}

static void free_nothing(zl_allocator *allocator, void *address, int64_t bytes) {
  (void)allocator, (void)address, (void)bytes;
}

static int64_t trim(zl_allocator *allocator, int64_t limit) {
  (void)allocator, (void)limit;
  return 0;
}

static double elements(const zl_view *view) {
  return (double)zl_shape_count(&view->shape);
}

// In the time of a large matrix product's flops: attention's small tiles are about half as fast.
static double flops_of(const zl_launch *launch) {
  const zl_view *views = launch->views;
  const double seen = launch->settings.causal ? 0.5 : 1;
  switch (launch->kernel) {
    case ZL_KERNEL_MATMUL:
      return 2 * elements(&views[0]) * (double)views[1].shape.size[2];
    case ZL_KERNEL_ATTENTION:
      return 2 * 4 * seen * elements(&views[0]) * (double)views[3].shape.size[2];
    case ZL_KERNEL_ATTENTION_BACKWARD:
      return 2 * 10 * seen * elements(&views[0]) * (double)views[1].shape.size[2];
    default:
      return 0;
  }
}

static zl_status launch_kernel(zl_backend *backend, const zl_launch *launch) {
  const bool on_host = backend->tier == ZL_TIER_RAM;
  zl_dry *dry = on_host ? DRY_OF(backend, host) : DRY_OF(backend, device);
  const double bandwidth =
      on_host && dry->has_device ? dry->rates.host_bytes : dry->rates.memory_bytes;
  double bytes = 0;
  for (int i = 0; i < ZL_MAX_VIEWS; i++)
    bytes += elements(&launch->views[i]) * (double)zl_dtype_size(launch->views[i].dtype);
  dry->flops += flops_of(launch);
  dry->seconds +=
      1 / dry->rates.launches + fmax(flops_of(launch) / dry->rates.flops, bytes / bandwidth);
  return ZL_OK;
}

// On a CPU a collective takes its time from the cores that compute.
static zl_status submit_collective(zl_transport *transport, zl_ranks ranks,
                                   const zl_collective *collective) {
  zl_dry *dry = DRY_OF(transport, transport);
  const double bytes =
      (double)collective->bytes * (collective->kind == ZL_BROADCAST ? 1 : ranks.size - 1);
  dry->network_bytes += bytes;
  dry->seconds += network_latency + bytes / dry->rates.network_bytes;
  return ZL_OK;
}

static zl_event ending_at(zl_dry *dry, double time) {
  return (zl_event){&dry->transfers, (uint64_t)fmin(time * tickets_per_second, 0x1p62)};
}

// Reads and writes share one queue.
static zl_status submit_transfer(zl_disk *disk, const zl_transfer *transfer, zl_event *done) {
  zl_dry *dry = DRY_OF(disk, disk);
  dry->disk_busy_until = fmax(dry->disk_busy_until, dry->seconds) + disk_latency +
                         (double)transfer->bytes / dry->rates.disk_bytes;
  *done = ending_at(dry, dry->disk_busy_until);
  *transfer->error = 0;
  return ZL_OK;
}

static double seconds(const zl_disk *disk) {
  return DRY_OF(disk, disk)->seconds;
}

static bool transfer_ended(zl_stream *stream, uint64_t ticket) {
  return DRY_OF(stream, transfers)->seconds >= (double)ticket / tickets_per_second;
}

static zl_status await_transfer(zl_stream *stream, uint64_t ticket) {
  zl_dry *dry = DRY_OF(stream, transfers);
  dry->seconds = fmax(dry->seconds, (double)ticket / tickets_per_second);
  return ZL_OK;
}

static zl_event record(zl_stream *stream) {
  (void)stream;
  return (zl_event){0};
}

static zl_status wait_for(zl_stream *stream, zl_event event) {
  (void)stream;
  return zl_event_synchronize(event);
}

static zl_status copy(zl_backend *backend, zl_stream *stream, void *to, const void *from,
                      int64_t bytes) {
  (void)to, (void)from;
  zl_dry *dry = DRY_OF(backend, device);
  double *busy_until =
      stream == &dry->uploads ? &dry->uploads_busy_until : &dry->downloads_busy_until;
  *busy_until = fmax(*busy_until, dry->seconds) + (double)bytes / dry->rates.link_bytes;
  return ZL_OK;
}

static zl_event record_upload(zl_stream *stream) {
  return ending_at(DRY_OF(stream, uploads), DRY_OF(stream, uploads)->uploads_busy_until);
}

static zl_event record_download(zl_stream *stream) {
  return ending_at(DRY_OF(stream, downloads), DRY_OF(stream, downloads)->downloads_busy_until);
}

void zl_dry_init(zl_dry *dry) {
  *dry = (zl_dry){
      .host = {.name = "cpu",
               .variant = "dry",
               .tier = ZL_TIER_RAM,
               .threads = 1,
               .dry = true,
               .memory = &dry->allocator,
               .compute = &dry->instant,
               .collectives = &dry->instant,
               .transport = &dry->transport,
               .launch = launch_kernel},
      .allocator = {allocate, free_nothing, trim},
      .transport = {.submit = submit_collective},
      .disk = {.folder = "a dry run", .submit = submit_transfer, .seconds = seconds},
      .instant = {.record = record, .wait = wait_for},
      .transfers = {.reached = transfer_ended, .synchronize = await_transfer},
      .uploads = {.record = record_upload, .wait = wait_for},
      .downloads = {.record = record_download, .wait = wait_for},
  };
  dry->device = dry->host;
  dry->device.name = "cuda";
  dry->device.tier = ZL_TIER_GPU;
  dry->device.takes_halves = true;
  dry->device.host_memory = &dry->allocator;
  dry->device.uploads = &dry->uploads;
  dry->device.downloads = &dry->downloads;
  dry->device.copy = copy;
}
