// Asserts what manager.h says of every state.
#include <assert.h>

#include "base/checked.h"
#include "memory/manager.h"

void zl_buffer_check(const zl_buffer *buffer) {
  if (!ZL_CHECKED || buffer->memory->stopped) return;
  const bool on_disk = buffer->disk_offset >= 0;
  const bool is_moving = buffer->leaving || buffer->motion != ZL_STILL;
  assert(!is_moving || (buffer->address && buffer->listed));
  assert(buffer->pins >= 0 && buffer->references >= buffer->pins);
  assert(buffer->pins == 0 || !buffer->leaving);
  assert(buffer->memory->lower ? !on_disk : !buffer->backing);
  assert(buffer->seen.dirty == (!on_disk && !buffer->backing));
  assert(buffer->motion == ZL_STILL || on_disk);
  assert(!buffer->born || buffer->address || !buffer->seen.dirty);
  assert(buffer->born || !buffer->address || buffer->references == 0);
}

void zl_memory_check(const zl_memory *memory) {
  enum { MOST_BUFFERS = 256 }; // or the checks would take time quadratic in a model's size
  if (!ZL_CHECKED || memory->stopped || memory->stats.buffers > MOST_BUFFERS) return;
  int64_t used = 0, leaving = 0, pinned = 0, pins = 0, live = 0;
  for (int64_t i = 0; i < memory->addressed.count; i++) {
    const zl_buffer *buffer = memory->addressed.items[i];
    assert(buffer->address &&
           (i == 0 || memory->addressed.items[i - 1]->seen.id < buffer->seen.id));
    used += buffer->seen.bytes;
    leaving += buffer->leaving ? buffer->seen.bytes : 0;
  }
  for (const zl_buffer *buffer = memory->oldest; buffer; buffer = buffer->newer) {
    zl_buffer_check(buffer);
    pins += buffer->pins;
    pinned += buffer->pins > 0 ? buffer->seen.bytes : 0;
    live += buffer->born ? buffer->seen.bytes : 0;
  }
  for (zl_kind kind = 0; kind < ZL_KIND_COUNT; kind++) live -= memory->live[kind];
  assert(used == memory->stats.tiers[memory->backend->tier].used && leaving == memory->leaving);
  assert(pins == memory->stats.pins && pinned == memory->pinned && live == 0);
}
