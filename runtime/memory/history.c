#include "memory/history.h"

#include <xxhash.h>

#include "memory/manager.h"

static zl_buffer **bucket_of(const zl_history *history, int64_t key) {
  return &history->holders[key & (history->bucket_count - 1)];
}

zl_buffer *zl_history_holder(const zl_history *history, int64_t key) {
  zl_buffer *buffer = history->holders ? *bucket_of(history, key) : NULL;
  while (buffer && buffer->key != key) buffer = buffer->next_holder;
  return buffer;
}

static void hold(zl_history *history, zl_buffer *buffer, int64_t key) {
  buffer->key = key;
  buffer->forecast_epoch = -1;
  buffer->next_holder = *bucket_of(history, key);
  *bucket_of(history, key) = buffer;
  history->holder_count++;
}

void zl_history_remove(zl_history *history, zl_buffer *buffer) {
  if (!buffer->key) return;
  zl_buffer **link = bucket_of(history, buffer->key);
  while (*link != buffer) link = &(*link)->next_holder;
  *link = buffer->next_holder;
  history->holder_count--;
}

static zl_status reserve_holders(zl_memory *memory, int count) {
  zl_history *history = &memory->history;
  if (history->holder_count + count <= history->bucket_count) return ZL_OK;
  const int64_t bucket_count = zl_max(1024, 4 * history->bucket_count);
  zl_buffer **holders = zl_allocate(bucket_count, sizeof(zl_buffer *));
  if (!holders) return ZL_NO_MEMORY;
  free(history->holders);
  history->holders = holders;
  history->bucket_count = bucket_count;
  history->holder_count = 0;
  for (zl_buffer *buffer = memory->oldest; buffer; buffer = buffer->newer) {
    if (buffer->key) hold(history, buffer, buffer->key);
  }
  return ZL_OK;
}

// `key` is 0 for a buffer that has no predecessor.
static void give_key(zl_history *history, zl_buffer *buffer, int64_t key) {
  zl_buffer *predecessor = key ? zl_history_holder(history, key) : NULL;
  if (predecessor) {
    zl_history_remove(history, predecessor);
    hold(history, predecessor, ++history->keys_minted);
  }
  hold(history, buffer, key ? key : ++history->keys_minted);
}

zl_chapter *zl_history_current(zl_history *history) {
  const int name = history->iterations->current;
  zl_chapter *chapter = &history->chapters[name];
  const int64_t iteration = history->iterations->ended[name];
  if (chapter->shapes.iteration == iteration) return chapter;
  // One odd iteration, such as the first after an evaluation, does not replace a settled order.
  const bool repeated = zl_track_repeats(&chapter->shapes);
  const bool adopt = repeated || !chapter->has_held;
  chapter->has_held = repeated;
  zl_track_turn(&chapter->shapes, iteration, adopt);
  zl_track_turn(&chapter->keys, iteration, adopt);
  const zl_log spent = adopt ? chapter->known : chapter->recording;
  if (adopt) chapter->known = chapter->recording;
  chapter->recording = (zl_log){.uses = spent.uses, .touches = spent.touches};
  chapter->recording.uses.count = chapter->recording.touches.count = 0;
  history->epoch++;
  history->period = NULL;
  return chapter;
}

static int64_t shape_of(const zl_pin *pins, int count) {
  uint64_t hash = 0;
  for (int i = 0; i < count; i++) {
    const zl_buffer *buffer = pins[i].buffer;
    if (!buffer) continue;
    const zl_kind kind = buffer->seen.kind;
    const bool lasting =
        (kind == ZL_KIND_PARAMETER || kind == ZL_KIND_OPTIMIZER) && !buffer->temporary;
    const int64_t words[] = {kind == ZL_KIND_ACTIVATION ? 0 : buffer->seen.bytes, kind,
                             pins[i].access, !buffer->key, lasting ? buffer->identity : 0};
    hash = XXH3_64bits_withSeed(words, sizeof words, hash);
  }
  return (int64_t)(hash >> 2);
}

// A loop that never ends an iteration must not eat the budget with its own record.
static bool has_room_to_record(const zl_memory *memory, const zl_chapter *chapter) {
  enum { BYTES_PER_TOUCH = 128, LEAST_TOUCHES = 1 << 15, MOST_TOUCHES = 1 << 21 };
  const int64_t affordable = memory->stats.budget / 8 / BYTES_PER_TOUCH;
  return chapter->recording.touches.count < zl_min(zl_max(affordable, LEAST_TOUCHES), MOST_TOUCHES);
}

static zl_status reserve_use(zl_chapter *chapter, int count) {
  ZL_TRY(ZL_RESERVE(chapter->shapes.recording, 1));
  ZL_TRY(ZL_RESERVE(chapter->recording.uses, 1));
  ZL_TRY(ZL_RESERVE(chapter->keys.recording, count));
  return ZL_RESERVE(chapter->recording.touches, count);
}

zl_status zl_history_begin_use(zl_memory *memory, const zl_pin *pins, int count) {
  zl_history *history = &memory->history;
  if (history->period)
    history->period->seconds = memory->disk->seconds(memory->disk) - history->period_began;
  history->period = NULL;
  zl_chapter *chapter = zl_history_current(history);
  zl_log *log = has_room_to_record(memory, chapter) ? &chapter->recording : NULL;
  ZL_TRY(reserve_holders(memory, count));
  if (log) ZL_TRY(reserve_use(chapter, count));

  const int64_t shape = shape_of(pins, count);
  const int64_t expected = chapter->shapes.cursor;
  const int64_t position = zl_track_follow(&chapter->shapes, shape);
  history->epoch += position != expected || chapter != history->last_chapter;
  history->last_chapter = chapter;
  history->now++;
  if (log) {
    ZL_PUSH(chapter->shapes.recording) = shape;
    history->period = &ZL_PUSH(log->uses);
    *history->period = (zl_period){.first_touch = log->touches.count};
    history->period_began = memory->disk->seconds(memory->disk);
  }
  int64_t before =
      position == ZL_NEVER ? ZL_NEVER : chapter->known.uses.items[position].first_touch;
  for (int i = 0; i < count; i++) {
    zl_buffer *buffer = pins[i].buffer;
    if (!buffer) continue;
    const bool birth = !buffer->key;
    const int64_t inherited =
        before < chapter->keys.known.count ? chapter->keys.known.items[before++] : 0;
    if (birth) give_key(history, buffer, inherited);
    buffer->seen.last_use = history->now;
    buffer->seen.changed = true;
    buffer->forecast_epoch = -1;
    if (!log) continue;
    ZL_PUSH(chapter->keys.recording) = buffer->key;
    ZL_PUSH(log->touches) = (zl_touch){.bytes = buffer->seen.bytes,
                                       .use = (int32_t)log->uses.count - 1,
                                       .kind = buffer->seen.kind,
                                       .write = pins[i].access == ZL_WRITE,
                                       .birth = birth};
  }
  return ZL_OK;
}

void zl_history_end_use(zl_memory *memory) {
  zl_history *history = &memory->history;
  int64_t live = 0;
  for (zl_kind kind = 0; kind < ZL_KIND_COUNT; kind++) live += memory->live[kind];
  zl_log *log = &zl_history_current(history)->recording;
  log->peak_live = zl_max(log->peak_live, live);
  if (!history->period) return;
  history->period->other_bytes = memory->live[ZL_KIND_ACTIVATION];
  history->period->model_bytes = live - memory->live[ZL_KIND_ACTIVATION];
  history->period_began = memory->disk->seconds(memory->disk);
}

// The next touch of a key at or after `from`, going round, unless that is its successor's birth.
static int64_t next_touch(zl_chapter *chapter, int64_t key, int64_t from) {
  int64_t touch = zl_track_find(&chapter->keys, key, from);
  if (touch == ZL_NEVER) touch = zl_track_find(&chapter->keys, key, 0);
  return touch == ZL_NEVER || chapter->known.touches.items[touch].birth ? ZL_NEVER : touch;
}

int64_t zl_history_next_use(zl_history *history, zl_buffer *buffer) {
  if (buffer->forecast_epoch == history->epoch && buffer->seen.next_use > history->now)
    return buffer->seen.next_use;
  zl_chapter *chapter = &history->chapters[history->iterations->current];
  const zl_log *log = &chapter->known;
  const int64_t cursor = chapter->shapes.cursor;
  const int64_t touch = next_touch(
      chapter, buffer->key, cursor < log->uses.count ? log->uses.items[cursor].first_touch : 0);
  int64_t next_use = ZL_NEVER;
  if (touch != ZL_NEVER) {
    const int64_t use = log->touches.items[touch].use;
    next_use = history->now + 1 + use - cursor + (use < cursor ? log->uses.count : 0);
  }
  buffer->seen.changed |= next_use != buffer->seen.next_use;
  buffer->forecast_epoch = history->epoch;
  return buffer->seen.next_use = next_use;
}

const zl_log *zl_history_upcoming(zl_chapter *chapter) {
  zl_log *log = &chapter->known;
  for (int64_t i = 0; i < log->touches.count && !log->has_deaths; i++) {
    log->touches.items[i].death =
        next_touch(chapter, chapter->keys.known.items[i], i + 1) == ZL_NEVER;
  }
  log->has_deaths = true;
  return log;
}

int64_t zl_history_bytes(const zl_history *history) {
  size_t bytes = 0;
  for (int name = 0; name < ZL_MAX_ITERATION_NAMES; name++) {
    const zl_log *log = &history->chapters[name].recording;
    bytes += log->uses.capacity * (sizeof(zl_period) + 2 * sizeof(int64_t));
    bytes += log->touches.capacity * (sizeof(zl_touch) + 2 * sizeof(int64_t));
  }
  return 2 * (int64_t)bytes;
}

void zl_history_forget(zl_history *history) {
  for (int name = 0; name < ZL_MAX_ITERATION_NAMES; name++) {
    zl_chapter *chapter = &history->chapters[name];
    chapter->has_held = false;
    zl_track_close(&chapter->shapes);
    zl_track_close(&chapter->keys);
    zl_log *const logs[] = {&chapter->recording, &chapter->known};
    for (int i = 0; i < 2; i++) {
      free(logs[i]->uses.items);
      free(logs[i]->touches.items);
      *logs[i] = (zl_log){0};
    }
  }
  history->period = NULL;
  history->epoch++;
}

void zl_history_close(zl_history *history) {
  zl_history_forget(history);
  free(history->holders);
}

zl_history *zl_memory_history(zl_memory *memory) {
  return &memory->history;
}

const char *zl_history_name(const zl_history *history, int64_t key) {
  const zl_buffer *buffer = zl_history_holder(history, key);
  return buffer ? buffer->name : NULL;
}
