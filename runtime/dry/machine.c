#include "dry/machine.h"

#include <math.h>

#include "base/allocate.h"
#include "base/clock.h"
#include "base/process.h"

#define DRY_OF(pointer, field) ZL_OWNER(pointer, zl_dry, field)

static const double tickets_per_second = 1e8, seconds_between_measures = 0.005;

// What a transfer or a collective takes however small it is.
static const double disk_latency = 1e-4, network_latency = 3e-5;
// Each hop of a ring, within a host and between two, as NCCL's own model of itself has them.
static const double near_hop_latency = 3.4e-6, far_hop_latency = 14e-6;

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

void zl_dry_catch_up(zl_dry *dry) {
  const double now = zl_seconds();
  dry->host_seconds += now - dry->real_clock;
  if (dry->rates.waits_for_host) dry->seconds += now - dry->real_clock;
  dry->real_clock = now;
  if (now < dry->measured_at + seconds_between_measures) return;
  dry->measured_at = now;
  dry->peak_resident = zl_max(dry->peak_resident, zl_resident_bytes());
}

double zl_dry_horizon(const zl_dry *dry) {
  return fmax(dry->seconds, dry->compute.busy_until);
}

// Without a lane, the program does the work itself.
static void spend(zl_dry *dry, zl_dry_lane *lane, double seconds) {
  zl_dry_catch_up(dry);
  if (lane) {
    lane->busy_until = fmax(lane->busy_until, dry->seconds) + seconds;
  } else {
    dry->seconds += seconds;
  }
}

static zl_status launch_kernel(zl_backend *backend, const zl_launch *launch) {
  const bool on_host = backend->tier == ZL_TIER_RAM;
  zl_dry *dry = on_host ? DRY_OF(backend, host) : DRY_OF(backend, device);
  const zl_dry_rates *rates = &dry->rates;
  const zl_work work = zl_work_of(launch, &backend->grain);
  const double bandwidth = on_host && dry->has_device ? rates->host_bytes : rates->memory_bytes;
  const double launches = on_host ? 1 : (double)work.launches;
  dry->flops += work.operations;
  if (on_host != dry->has_device) dry->launches += launches;
  if (!on_host) dry->host_seconds += launches / rates->launches;
  dry->seconds += launches / rates->launches;
  spend(dry,
        !on_host          ? &dry->compute
        : dry->has_device ? &dry->updates
                          : NULL,
        fmax(work.operations / rates->operations[work.pace], work.bytes / bandwidth));
  return ZL_OK;
}

// NCCL's gathers and sums go round rings, which enter each host once, through each of its cards in
// turn. All else goes straight to each peer. On a CPU a collective takes its time from the cores.
static zl_status submit_collective(zl_transport *transport, zl_ranks ranks,
                                   const zl_collective *collective) {
  zl_dry *dry = DRY_OF(transport, transport);
  const zl_collective_kind kind = collective->kind;
  const bool is_ring = dry->has_device && kind != ZL_ALL_TO_ALL && kind != ZL_ALL_TO_OTHERS;
  const double peers = ranks.size - 1;
  const double near =
      (double)zl_min(ranks.size, zl_divide_up(dry->rates.ranks_per_host, ranks.stride));
  const double far_peers = is_ring && near < ranks.size ? peers / near : ranks.size - near;
  const double bytes = (double)collective->bytes * (kind == ZL_BROADCAST ? 1 : peers);
  const double far_bytes = bytes * far_peers / fmax(peers, 1);
  const double hops = (peers - far_peers) * near_hop_latency + far_peers * far_hop_latency;
  dry->network_bytes += bytes;
  dry->far_network_bytes += far_bytes;
  spend(dry, dry->has_device ? &dry->collectives : NULL,
        fmax(network_latency, is_ring ? hops : 0) +
            fmax((bytes - far_bytes) / dry->rates.network_bytes,
                 far_bytes / dry->rates.far_network_bytes));
  return ZL_OK;
}

static double time_of(uint64_t ticket) {
  return (double)ticket / tickets_per_second;
}

static zl_event record(zl_stream *stream) {
  const zl_dry_lane *lane = (zl_dry_lane *)stream;
  return (zl_event){stream, (uint64_t)fmin(lane->busy_until * tickets_per_second, 0x1p62)};
}

static zl_status hold_back(zl_stream *stream, zl_event event) {
  zl_dry_lane *lane = (zl_dry_lane *)stream;
  lane->busy_until = fmax(lane->busy_until, time_of(event.ticket));
  return ZL_OK;
}

static bool reached(zl_stream *stream, uint64_t ticket) {
  return ((zl_dry_lane *)stream)->dry->seconds >= time_of(ticket);
}

static zl_status synchronize(zl_stream *stream, uint64_t ticket) {
  zl_dry *dry = ((zl_dry_lane *)stream)->dry;
  zl_dry_catch_up(dry);
  dry->seconds = fmax(dry->seconds, time_of(ticket));
  return ZL_OK;
}

static zl_event record_nothing(zl_stream *stream) {
  (void)stream;
  return (zl_event){0};
}

static zl_status wait_in_line(zl_stream *stream, zl_event event) {
  (void)stream;
  return zl_event_synchronize(event);
}

// Reads and writes share one queue.
static zl_status submit_transfer(zl_disk *disk, const zl_transfer *transfer, zl_event *done) {
  zl_dry *dry = DRY_OF(disk, disk);
  hold_back(&dry->transfers.stream, transfer->after);
  spend(dry, &dry->transfers, disk_latency + (double)transfer->bytes / dry->rates.disk_bytes);
  *done = record(&dry->transfers.stream);
  *transfer->error = 0;
  return ZL_OK;
}

static double seconds(const zl_disk *disk) {
  return DRY_OF(disk, disk)->seconds;
}

static zl_status copy(zl_backend *backend, zl_stream *stream, void *to, const void *from,
                      int64_t bytes) {
  (void)to, (void)from;
  zl_dry *dry = DRY_OF(backend, device);
  dry->host_seconds += 1 / dry->rates.launches;
  dry->seconds += 1 / dry->rates.launches;
  spend(dry, (zl_dry_lane *)stream, (double)bytes / dry->rates.link_bytes);
  return ZL_OK;
}

void zl_dry_start(zl_dry *dry, const zl_dry_rates *rates) {
  dry->rates = *rates;
  dry->has_device = dry->transport.sums = rates->link_bytes > 0;
  dry->host.compute = dry->has_device ? &dry->updates.stream : &dry->in_line;
  dry->seconds = zl_dry_horizon(dry);
  zl_dry_lane *const lanes[] = {&dry->collectives, &dry->uploads, &dry->downloads, &dry->updates,
                                &dry->transfers};
  for (int i = 0; i < ZL_COUNT(lanes); i++) dry->seconds = fmax(dry->seconds, lanes[i]->busy_until);
  dry->real_clock = zl_seconds();
  dry->peak_resident = 0;
  dry->measured_at = 0;
}

void zl_dry_init(zl_dry *dry) {
  const zl_dry_lane lane = {{record, hold_back, reached, synchronize, NULL, NULL}, dry, 0};
  *dry = (zl_dry){
      .host = {.name = "cpu",
               .variant = "dry",
               .tier = ZL_TIER_RAM,
               .grain = zl_cpu_grain,
               .threads = 1,
               .dry = true,
               .memory = &dry->allocator,
               .compute = &dry->in_line,
               .collectives = &dry->in_line,
               .transport = &dry->transport,
               .launch = launch_kernel},
      .allocator = {allocate, free_nothing, trim, .is_hollow = true},
      .transport = {.submit = submit_collective},
      .disk = {.folder = "a dry run", .submit = submit_transfer, .seconds = seconds},
      .in_line = {.record = record_nothing, .wait = wait_in_line},
      .compute = lane,
      .collectives = lane,
      .uploads = lane,
      .downloads = lane,
      .updates = lane,
      .transfers = lane,
  };
  dry->device = dry->host;
  dry->device.name = "cuda";
  dry->device.tier = ZL_TIER_GPU;
  dry->device.grain = zl_gpu_grain;
  dry->device.takes_halves = true;
  dry->device.host_memory = &dry->allocator;
  dry->device.compute = &dry->compute.stream;
  dry->device.collectives = &dry->collectives.stream;
  dry->device.uploads = &dry->uploads.stream;
  dry->device.downloads = &dry->downloads.stream;
  dry->device.copy = copy;
}
