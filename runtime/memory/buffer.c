// Buffers' lifetimes, and what their owners say of them.
#include "cpu/heap.h"
#include "memory/manager.h"

void zl_victims_remove(zl_buffer *buffer) {
  if (buffer->victim) buffer->memory->victims.buffers.items[buffer->victim - 1] = NULL;
  buffer->victim = 0;
}

void zl_forget_advice(zl_buffer *buffer) {
  zl_policy *policy = buffer->memory->policy;
  if (buffer->seen.note) policy->forget(policy, &buffer->seen);
  buffer->seen.note = 0;
  zl_victims_remove(buffer);
  buffer->home = ZL_TIER_COUNT;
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
  zl_forget_advice(buffer);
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

void zl_buffer_withhold(zl_buffer *buffer, zl_withholder by, bool withheld) {
  buffer->withheld_by = withheld ? buffer->withheld_by | by : buffer->withheld_by & ~by;
}

bool zl_buffer_is_pinned(const zl_buffer *buffer) {
  return buffer->pins > 0;
}

zl_buffer *zl_buffer_backing(const zl_buffer *buffer) {
  return buffer->backing;
}

int64_t zl_buffer_id(const zl_buffer *buffer) {
  return buffer->seen.id;
}

zl_tier zl_buffer_tier(const zl_buffer *buffer) {
  return zl_tier_of(buffer);
}

void zl_buffer_forget_contents(zl_buffer *buffer) {
  if (buffer->address || !buffer->born) return;
  zl_discard(buffer);
  zl_account(buffer, 1);
}
