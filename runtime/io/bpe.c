#include "io/bpe.h"

#include <string.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/sizes.h"

// Bytes that do not print are spelled from U+0100 on: 0 to 0x20, then 0x7F to 0xA0, then 0xAD.
static int32_t character_of(uint8_t byte) {
  if (byte <= 0x20) return 0x100 + byte;
  if (byte >= 0x7F && byte <= 0xA0) return 0x121 + byte - 0x7F;
  return byte == 0xAD ? 0x143 : byte;
}

// -1 if it spells no byte.
static int byte_of(int32_t character) {
  const int byte = character < 0x100   ? character
                   : character < 0x121 ? character - 0x100
                   : character < 0x143 ? character - 0x121 + 0x7F
                                       : 0xAD;
  return character_of((uint8_t)byte) == character ? byte : -1;
}

// Writes one or two bytes, and returns how many.
static int spell(uint8_t byte, char *spelling) {
  const int32_t character = character_of(byte);
  spelling[0] = (char)(character < 0x80 ? character : 0xC0 | character >> 6);
  spelling[1] = (char)(0x80 | (character & 0x3F));
  return character < 0x80 ? 1 : 2;
}

static zl_string spelling_of(const zl_bpe *bpe, int64_t id) {
  const zl_token *token = &bpe->tokens.items[id];
  return (zl_string){zl_bytes_string(&bpe->spellings).bytes + token->start, token->size};
}

// Empties the table, with room for `count` items.
static zl_status reset_slots(zl_slots *slots, int64_t count) {
  free(slots->items);
  for (slots->count = 16; slots->count < 2 * count;) slots->count *= 2;
  slots->items = zl_allocate(slots->count, sizeof *slots->items);
  return slots->items ? ZL_OK : ZL_NO_MEMORY;
}

// These two return the item's slot, or else the empty one where it belongs.
static uint32_t *token_slot(const zl_bpe *bpe, zl_string spelling) {
  for (uint64_t hash = XXH3_64bits_withSeed(spelling.bytes, spelling.size, bpe->seed);; hash++) {
    uint32_t *slot = &bpe->token_slots.items[hash & (bpe->token_slots.count - 1)];
    if (!*slot) return slot;
    const zl_string held = spelling_of(bpe, *slot - 1);
    if (held.size == spelling.size && !memcmp(held.bytes, spelling.bytes, held.size)) return slot;
  }
}

static uint32_t *merge_slot(const zl_bpe *bpe, uint32_t left, uint32_t right) {
  for (uint64_t hash = (((uint64_t)left * ZL_MOST_TOKENS + right) * bpe->seed) >> 38;; hash++) {
    uint32_t *slot = &bpe->merge_slots.items[hash & (bpe->merge_slots.count - 1)];
    if (!*slot) return slot;
    const zl_merge *held = &bpe->merges.items[*slot - 1];
    if (held->left == left && held->right == right) return slot;
  }
}

void zl_bpe_start(zl_bpe *bpe) {
  const double now = zl_seconds();
  *bpe = (zl_bpe){.seed = XXH3_64bits(&now, sizeof now) | 1};
}

int64_t zl_bpe_cost(zl_bpe_sizes sizes) {
  const int64_t slots = 4 * sizeof(uint32_t); // a table is at least a quarter full
  return sizes.ids * (int64_t)sizeof(zl_token) + sizes.tokens * slots + sizes.spelling_bytes +
         sizes.merges * ((int64_t)sizeof(zl_merge) + slots);
}

zl_status zl_bpe_reserve(zl_bpe *bpe, zl_bpe_sizes sizes) {
  ZL_TRY(ZL_RESERVE(bpe->tokens, sizes.ids));
  ZL_TRY(ZL_RESERVE(bpe->spellings, sizes.spelling_bytes));
  ZL_TRY(ZL_RESERVE(bpe->merges, sizes.merges));
  return reset_slots(&bpe->token_slots, sizes.tokens);
}

int32_t zl_bpe_find(const zl_bpe *bpe, zl_string spelling) {
  return bpe->token_count ? (int32_t)*token_slot(bpe, spelling) - 1 : -1;
}

static zl_status make_room_for(zl_bpe *bpe, int64_t id) {
  ZL_TRY(ZL_RESERVE(bpe->tokens, id + 1 - bpe->tokens.count));
  while (bpe->tokens.count <= id) ZL_PUSH(bpe->tokens) = (zl_token){0};
  if (2 * bpe->token_count < bpe->token_slots.count) return ZL_OK;
  ZL_TRY(reset_slots(&bpe->token_slots, bpe->token_count + 1));
  for (int64_t i = 0; i < bpe->tokens.count; i++)
    if (bpe->tokens.items[i].exists) *token_slot(bpe, spelling_of(bpe, i)) = i + 1;
  return ZL_OK;
}

zl_status zl_bpe_add_token(zl_bpe *bpe, zl_string spelling, int64_t id) {
  if (id < 0 || id >= ZL_MOST_TOKENS) {
    return zl_fail(ZL_INVALID, "the id of \"%.*s\" must be a whole number from 0 to %d",
                   ZL_QUOTED(spelling), ZL_MOST_TOKENS - 1);
  }
  ZL_TRY(make_room_for(bpe, id));
  uint32_t *slot = token_slot(bpe, spelling);
  if (*slot) return zl_fail(ZL_INVALID, "the token \"%.*s\" occurs twice", ZL_QUOTED(spelling));
  if (bpe->tokens.items[id].exists)
    return zl_fail(ZL_INVALID, "two tokens have the id %lld", (long long)id);
  ZL_TRY(zl_bytes_append(&bpe->spellings, spelling));
  bpe->tokens.items[id] = (zl_token){
      .start = bpe->spellings.count - spelling.size, .size = spelling.size, .exists = true};
  *slot = id + 1;
  bpe->token_count++;
  return ZL_OK;
}

zl_status zl_bpe_add_merge(zl_bpe *bpe, zl_string left, zl_string right) {
  if (bpe->merges.count == ZL_MOST_TOKENS)
    return zl_fail(ZL_INVALID, "the merges are past the limit of %d", ZL_MOST_TOKENS);
  // The two are joined in the spare room after the spellings.
  const int64_t end = bpe->spellings.count;
  ZL_TRY(zl_bytes_append(&bpe->spellings, left));
  ZL_TRY(zl_bytes_append(&bpe->spellings, right));
  const zl_string joined =
      zl_string_part(zl_bytes_string(&bpe->spellings), end, bpe->spellings.count);
  bpe->spellings.count = end;
  const zl_string parts[] = {left, right, joined};
  int32_t ids[3];
  for (int i = 0; i < 3; i++) {
    ids[i] = zl_bpe_find(bpe, parts[i]);
    if (ids[i] >= 0) continue;
    return zl_fail(ZL_INVALID, "merge %lld needs \"%.*s\", which is not in the vocabulary",
                   (long long)bpe->merges.count + 1, ZL_QUOTED(parts[i]));
  }
  ZL_TRY(ZL_RESERVE(bpe->merges, 1));
  ZL_PUSH(bpe->merges) = (zl_merge){ids[0], ids[1], ids[2]};
  return ZL_OK;
}

zl_status zl_bpe_finish(zl_bpe *bpe) {
  for (int byte = 0; byte < ZL_COUNT(bpe->byte_ids); byte++) {
    char spelling[2];
    const int size = spell(byte, spelling);
    bpe->byte_ids[byte] = zl_bpe_find(bpe, (zl_string){spelling, size});
  }
  ZL_TRY(reset_slots(&bpe->merge_slots, bpe->merges.count));
  for (int64_t rank = 0; rank < bpe->merges.count; rank++)
    *merge_slot(bpe, bpe->merges.items[rank].left, bpe->merges.items[rank].right) = rank + 1;
  return ZL_OK;
}

void zl_bpe_clear(zl_bpe *bpe) {
  free(bpe->spellings.items);
  free(bpe->tokens.items);
  free(bpe->merges.items);
  free(bpe->token_slots.items);
  free(bpe->merge_slots.items);
}

// A word is a linked list of these.
typedef struct zl_symbol {
  int32_t id, previous, next;
  int32_t rank; // of its merge with the next, or -1
} symbol;

// Queues the merge of a symbol with the next, if there is one. The queue is a binary heap, by rank
// and then by position.
static zl_status offer(const zl_bpe *bpe, zl_bpe_scratch *scratch, int32_t position) {
  symbol *left = &scratch->symbols.items[position];
  left->rank = -1;
  if (left->next < 0) return ZL_OK;
  left->rank += (int32_t)*merge_slot(bpe, left->id, scratch->symbols.items[left->next].id);
  if (left->rank < 0) return ZL_OK;
  if (scratch->queue.count == scratch->queue.capacity) ZL_TRY(ZL_RESERVE(scratch->queue, 1));
  uint64_t *heap = scratch->queue.items;
  const uint64_t entry = (uint64_t)left->rank << 32 | position;
  int64_t at = scratch->queue.count++;
  for (; at > 0 && heap[(at - 1) / 2] > entry; at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
  heap[at] = entry;
  return ZL_OK;
}

static uint64_t take_earliest(zl_bpe_scratch *scratch) {
  uint64_t *heap = scratch->queue.items;
  const int64_t count = --scratch->queue.count;
  const uint64_t earliest = heap[0], last = heap[count];
  int64_t at = 0;
  for (int64_t child = 1; child < count; at = child, child = 2 * at + 1) {
    child += heap[child + 1] < heap[child];
    if (heap[child] >= last) break;
    heap[at] = heap[child];
  }
  heap[at] = last;
  return earliest;
}

static zl_status merge_all(const zl_bpe *bpe, zl_bpe_scratch *scratch) {
  symbol *symbols = scratch->symbols.items;
  scratch->queue.count = 0;
  for (int32_t i = 0; i < scratch->symbols.count; i++) ZL_TRY(offer(bpe, scratch, i));
  while (scratch->queue.count > 0) {
    const uint64_t entry = take_earliest(scratch);
    const int32_t position = (int32_t)(entry & UINT32_MAX);
    symbol *left = &symbols[position];
    if (left->rank != (int32_t)(entry >> 32)) continue; // the pair has changed since
    symbol *right = &symbols[left->next];
    left->id = (int32_t)bpe->merges.items[left->rank].id;
    left->next = right->next;
    right->rank = -1;
    if (left->next >= 0) symbols[left->next].previous = position;
    if (left->previous >= 0) ZL_TRY(offer(bpe, scratch, left->previous));
    ZL_TRY(offer(bpe, scratch, position));
  }
  return ZL_OK;
}

zl_status zl_bpe_encode(const zl_bpe *bpe, zl_string word, zl_bpe_scratch *scratch, zl_ids *ids) {
  ZL_TRY(ZL_RESERVE(*ids, word.size));
  if (bpe->ignore_merges) {
    ZL_TRY(ZL_RESERVE(scratch->spelling, 2 * word.size));
    int64_t size = 0;
    for (int64_t i = 0; i < word.size; i++)
      size += spell(word.bytes[i], scratch->spelling.items + size);
    const int32_t id = zl_bpe_find(bpe, (zl_string){scratch->spelling.items, size});
    if (id >= 0 && !bpe->tokens.items[id].literal) {
      ZL_PUSH(*ids) = id;
      return ZL_OK;
    }
  }
  scratch->symbols.count = 0;
  ZL_TRY(ZL_RESERVE(scratch->symbols, word.size));
  symbol *symbols = scratch->symbols.items;
  int32_t count = 0;
  for (int64_t i = 0; i < word.size; i++) {
    symbols[count] = (symbol){bpe->byte_ids[(uint8_t)word.bytes[i]], count - 1, count + 1, -1};
    count += symbols[count].id >= 0;
  }
  if (count == 0) return ZL_OK;
  symbols[count - 1].next = -1;
  scratch->symbols.count = count;
  ZL_TRY(merge_all(bpe, scratch));
  for (int32_t i = 0; i >= 0; i = symbols[i].next) ZL_PUSH(*ids) = symbols[i].id;
  return ZL_OK;
}

void zl_bpe_scratch_clear(zl_bpe_scratch *scratch) {
  free(scratch->symbols.items);
  free(scratch->queue.items);
  free(scratch->spelling.items);
}

zl_status zl_bpe_decode(const zl_bpe *bpe, int64_t id, zl_bytes *bytes) {
  const zl_string spelling = spelling_of(bpe, id);
  if (bpe->tokens.items[id].literal) return zl_bytes_append(bytes, spelling);
  ZL_TRY(ZL_RESERVE(*bytes, spelling.size));
  int64_t count = bytes->count;
  for (int64_t at = 0; at < spelling.size;) {
    const int byte = byte_of(zl_utf8_next(spelling, &at));
    if (byte < 0) return zl_bytes_append(bytes, spelling);
    bytes->items[count++] = (char)byte;
  }
  bytes->count = count;
  return ZL_OK;
}
