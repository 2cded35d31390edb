// Buffers' lifetimes, and pins.
#include <assert.h>

#include "cpu/heap.h"
#include "memory/manager.h"

const char *const zl_kind_names[] = {"parameter", "gradient", "optimizer", "activation", NULL};
const char *const zl_tier_names[] = {"gpu", "ram", "disk", NULL};

zl_status zl_memory_open(zl_backend *backend, zl_disk *disk, const zl_iterations *iterations,
                         zl_memory **memory) {
  zl_memory *opened = zl_allocate(1, sizeof *opened);
  if (!opened) return ZL_NO_MEMORY;
  opened->backend = backend;
  opened->allocator = backend->memory;
  opened->disk = disk;
  opened->history.iterations = iterations;
  opened->moving_end = &opened->moving;
  opened->stats.budget = opened->stats.capacity = ZL_MAX_SIZE;
  *memory = opened;
  return ZL_OK;
}

void zl_memory_stop(zl_memory *memory) {
  if (!memory) return;
  zl_moves_abandon(memory);
  if (memory->backend->tier == ZL_TIER_RAM) zl_memory_set_policy(memory, NULL);
}

void zl_memory_close(zl_memory *memory) {
  if (!memory) return;
  if (memory->lower) memory->lower->upper = NULL;
  zl_history_close(&memory->history);
  free(memory->disk_gaps.ranges.items);
  free(memory->candidates.items);
  free(memory->addressed.items);
  free(memory);
}

void zl_memory_set_reclaimer(zl_memory *memory, zl_reclaimer *reclaimer, void *context) {
  memory->reclaimer = reclaimer;
  memory->reclaimer_context = context;
}

static void forget_advice(zl_buffer *buffer) {
  zl_policy *policy = buffer->memory->policy;
  if (buffer->seen.note) policy->forget(policy, &buffer->seen);
  buffer->seen.note = 0;
  buffer->home = ZL_TIER_COUNT;
}

void zl_memory_set_policy(zl_memory *memory, zl_policy *policy) {
  zl_policy *old = memory->policy;
  for (; memory; memory = memory->upper) {
    for (zl_buffer *buffer = memory->oldest; buffer; buffer = buffer->newer) forget_advice(buffer);
    memory->policy = policy;
  }
  if (old) old->release(old);
}

const zl_memory_stats *zl_memory_get_stats(zl_memory *memory) {
  zl_moves_poll(memory);
  return &memory->stats;
}

void zl_memory_forget_traces(zl_memory *memory) {
  for (; memory; memory = memory->lower) zl_history_forget(&memory->history);
}

void zl_memory_reset(zl_memory *memory) {
  zl_memory_settle(memory);
  for (zl_buffer *buffer = memory->oldest; buffer; buffer = buffer->newer) zl_discard(buffer);
  memory->stats = (zl_memory_stats){
      .buffers = memory->stats.buffers, .budget = ZL_MAX_SIZE, .capacity = ZL_MAX_SIZE};
  memory->disk_gaps.ranges.count = memory->disk_gaps.bytes = 0;
  zl_history_forget(&memory->history);
}

zl_status zl_buffer_create(zl_memory *memory, int64_t bytes, zl_kind kind, zl_buffer **buffer) {
  zl_buffer *created = zl_allocate(1, sizeof *created);
  if (!created) return ZL_NO_MEMORY;
  created->seen = (zl_candidate){
      .id = ++memory->ids, .bytes = zl_heap_footprint(zl_max(bytes, 1)), .kind = kind};
  created->seen.dirty = true;
  created->identity = created->seen.id;
  created->memory = memory;
  created->references = 1;
  created->home = ZL_TIER_COUNT;
  created->disk_offset = -1;
  created->older = memory->newest;
  *(memory->newest ? &memory->newest->newer : &memory->oldest) = created;
  memory->newest = created;
  memory->stats.buffers++;
  *buffer = created;
  return ZL_OK;
}

zl_buffer *zl_buffer_retain(zl_buffer *buffer) {
  buffer->references++;
  return buffer;
}

void zl_buffer_release(zl_buffer *buffer) {
  if (!buffer || --buffer->references > 0) return;
  zl_memory *memory = buffer->memory;
  *(buffer->older ? &buffer->older->newer : &memory->oldest) = buffer->newer;
  *(buffer->newer ? &buffer->newer->older : &memory->newest) = buffer->older;
  memory->stats.buffers--;
  forget_advice(buffer);
  zl_history_remove(&memory->history, buffer);
  zl_retire(buffer);
}

void zl_buffer_set_kind(zl_buffer *buffer, zl_kind kind) {
  zl_account(buffer, -1);
  buffer->seen.kind = kind;
  zl_account(buffer, 1);
}

zl_status zl_buffer_set_name(zl_buffer *buffer, const char *name) {
  char *copy = zl_copy_string(name);
  if (!copy) return ZL_NO_MEMORY;
  free(buffer->name);
  buffer->seen.name = buffer->name = copy;
  buffer->seen.changed = true;
  return ZL_OK;
}

void zl_buffer_set_temporary(zl_buffer *buffer, bool temporary) {
  buffer->temporary = temporary;
}

void zl_buffer_spare(zl_buffer *buffer) {
  buffer->spared = true;
}

void zl_buffer_withhold(zl_buffer *buffer, bool withheld) {
  buffer->withheld = withheld;
}

bool zl_buffer_is_pinned(const zl_buffer *buffer) {
  return buffer->pins > 0;
}

zl_buffer *zl_buffer_backing(const zl_buffer *buffer) {
  return buffer->backing;
}

zl_stream *zl_lane_stream(const zl_memory *memory, zl_lane lane) {
  const zl_backend *backend = (memory->upper ? memory->upper : memory)->backend;
  return (zl_stream *const[]){backend->compute, backend->collectives, backend->uploads,
                              backend->downloads, NULL}[lane];
}

// Returns the bytes that have yet to be brought in for it.
static int64_t add_pin(zl_buffer *buffer) {
  zl_memory *memory = buffer->memory;
  memory->stats.pins++;
  if (zl_buffer_retain(buffer)->pins++ > 0) return 0;
  zl_stay(buffer);
  memory->pinned += buffer->seen.bytes;
  memory->stats.peak_pinned = zl_max(memory->stats.peak_pinned, memory->pinned);
  memory->stats.prefetch_hits += buffer->prefetched;
  memory->stats.misses += buffer->born && !buffer->address;
  buffer->prefetched = false;
  return buffer->address ? 0 : buffer->seen.bytes;
}

static void remove_pin(zl_buffer *buffer) {
  assert(buffer->pins > 0);
  buffer->memory->stats.pins--;
  if (--buffer->pins == 0) buffer->memory->pinned -= buffer->seen.bytes;
}

// In a profile the host waits in the compute stream's place, so that a stall has its own time.
static zl_status await(const zl_buffer *buffer, zl_stream *stream, zl_event event) {
  if (!event.stream) return ZL_OK;
  const bool is_timed = zl_profiling(buffer->memory->backend->profile) &&
                        stream == zl_lane_stream(buffer->memory, ZL_LANE_COMPUTE);
  return stream && !is_timed ? stream->wait(stream, event) : zl_observe_wait(buffer, event);
}

static zl_status make_ready(zl_stream *stream, zl_pin *pin) {
  zl_buffer *buffer = pin->buffer;
  if (buffer->motion == ZL_LOADING || (buffer->motion == ZL_STORING && pin->access == ZL_WRITE))
    ZL_TRY(zl_moves_await(buffer));
  ZL_TRY(zl_moves_failure(buffer->memory));
  pin->address = buffer->memory->backend->dry ? NULL : (char *)buffer->address + pin->offset;
  if (pin->access == ZL_READ) return await(buffer, stream, buffer->written);
  for (zl_lane lane = 0; lane < ZL_LANE_HOST; lane++)
    ZL_TRY(await(buffer, stream, buffer->used[lane]));
  zl_make_dirty(buffer);
  return ZL_OK;
}

// Packed, the allocator takes no more than each buffer needs.
static zl_status allocate_all(zl_memory *memory, const zl_pin *pins, int count, bool packed) {
  for (int i = 0; i < count; i++) {
    zl_buffer *buffer = pins[i].buffer;
    if (!buffer || buffer->address) continue;
    const int64_t least =
        packed ? memory->allocator->trim(memory->allocator, 0) + buffer->seen.bytes : ZL_MAX_SIZE;
    ZL_TRY(zl_bring_in(buffer, zl_min(least, memory->stats.capacity)));
  }
  return ZL_OK;
}

static zl_status evict_own(zl_memory *memory, const zl_pin *pins, int count) {
  zl_status status = ZL_OK;
  for (int i = 0; i < count; i++) {
    if (pins[i].buffer && --pins[i].buffer->pins == 0 && status == ZL_OK)
      status = zl_buffer_evict(pins[i].buffer);
  }
  if (status == ZL_OK) status = zl_memory_settle(memory);
  for (int i = 0; i < count; i++) {
    if (!pins[i].buffer) continue;
    pins[i].buffer->pins++;
    zl_stay(pins[i].buffer);
  }
  return status;
}

// An arena's free bytes may be in pieces. Then more is evicted, and at last the use's own buffers.
static zl_status find_addresses(zl_memory *memory, const zl_pin *pins, int count, int64_t missing) {
  zl_status status = allocate_all(memory, pins, count, false);
  if (!memory->upper && !memory->lower) return status;
  for (bool evicted = true; status == ZL_NO_MEMORY && evicted;) {
    ZL_TRY(zl_evict_more(memory, missing, &evicted));
    if (!evicted) ZL_TRY(evict_own(memory, pins, count));
    status = allocate_all(memory, pins, count, !evicted);
  }
  return status == ZL_NO_MEMORY ? ZL_OVER_BUDGET : status;
}

static zl_status bring_in_all(zl_memory *memory, zl_lane lane, zl_pin *pins, int count,
                              int64_t missing) {
  ZL_TRY(zl_history_begin_use(memory, pins, count));
  ZL_TRY(zl_make_room(memory, missing));
  ZL_TRY(find_addresses(memory, pins, count, missing));
  ZL_TRY(zl_look_ahead(memory));
  const double stalled = memory->stats.stall_seconds;
  for (int i = 0; i < count; i++) {
    if (pins[i].buffer) ZL_TRY(make_ready(zl_lane_stream(memory, lane), &pins[i]));
  }
  // Writes that ended during the wait have left room for more loads.
  if (memory->stats.stall_seconds > stalled) ZL_TRY(zl_look_ahead(memory));
  zl_history_end_use(memory);
  zl_observe_levels(memory);
  return ZL_OK;
}

zl_status zl_memory_pin(zl_memory *memory, zl_lane lane, zl_pin *pins, int count) {
  for (int i = 0; i < count; i++) {
    if (!pins[i].buffer || pins[i].buffer->memory == memory) continue;
    return zl_fail(ZL_INVALID, "%s",
                   memory->backend->dry ? "a dry run can use only the tensors that it makes itself"
                                        : "this tensor was made in a dry run, and has no values");
  }
  if (memory->lower && lane == ZL_LANE_HOST) return zl_pin_below(memory, pins, count);
  zl_budget_refresh(memory);
  zl_moves_poll(memory);
  ZL_TRY(zl_moves_failure(memory));
  int64_t missing = 0;
  for (int i = 0; i < count; i++) missing += pins[i].buffer ? add_pin(pins[i].buffer) : 0;
  const zl_status status = bring_in_all(memory, lane, pins, count, missing);
  for (int i = 0; i < count && status != ZL_OK; i++) {
    if (pins[i].buffer) remove_pin(pins[i].buffer);
    zl_buffer_release(pins[i].buffer);
  }
  zl_memory_check(memory);
  return status;
}

zl_status zl_memory_unpin(zl_memory *memory, zl_lane lane, const zl_pin *pins, int count) {
  zl_stream *stream = zl_lane_stream(memory, lane);
  const zl_event event = stream ? stream->record(stream) : (zl_event){0};
  zl_status status = ZL_OK;
  for (int i = 0; i < count; i++) {
    zl_buffer *buffer = pins[i].buffer;
    if (!buffer) continue;
    if (stream) buffer->used[lane] = event;
    if (pins[i].access == ZL_WRITE) buffer->written = event;
    remove_pin(buffer);
    if (status == ZL_OK && buffer->pins == 0 && buffer->references > 1)
      status = zl_after_use(buffer);
    zl_buffer_release(buffer);
  }
  zl_memory_check(memory);
  return status;
}
