#include "io/bpe.h"

#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/sizes.h"

enum { JOINT_HASH_BITS = 21, JOINT_BYTES = (1 << JOINT_HASH_BITS) / 8 };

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

zl_string zl_bpe_spelling(const zl_bpe *bpe, int64_t id) {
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
    const zl_string held = zl_bpe_spelling(bpe, *slot - 1);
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
  *bpe = (zl_bpe){.seed = XXH3_64bits(&now, sizeof now) | 1, .unknown = -1};
}

int64_t zl_bpe_cost(zl_bpe_sizes sizes) {
  const int64_t slots = 4 * sizeof(uint32_t); // a table is at least a quarter full
  return sizes.ids * (int64_t)sizeof(zl_token) + sizes.tokens * slots + sizes.spelling_bytes +
         sizes.merges * ((int64_t)sizeof(zl_merge) + slots) + JOINT_BYTES;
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
    if (bpe->tokens.items[i].exists) *token_slot(bpe, zl_bpe_spelling(bpe, i)) = i + 1;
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
  bpe->tokens.items[ids[0]].merges = bpe->tokens.items[ids[1]].merges = true;
  return ZL_OK;
}

// Whatever two tokens grow into, a merge across their border meets at the same two characters. So
// where no merge does, the two sides are merged apart, whether or not it is the end of a word.
static uint64_t joint_of(const zl_bpe *bpe, int64_t left, int64_t right) {
  const zl_string before = zl_bpe_spelling(bpe, left);
  int64_t end = before.size, start = 0;
  const uint64_t last = (uint32_t)zl_utf8_previous(before, &end);
  const uint64_t first = (uint32_t)zl_utf8_next(zl_bpe_spelling(bpe, right), &start);
  return ((last << JOINT_HASH_BITS ^ first) * 0x9E3779B97F4A7C15U) >> (64 - JOINT_HASH_BITS);
}

static bool may_join(const zl_bpe *bpe, int64_t left, int64_t right) {
  if (!bpe->tokens.items[left].merges || !bpe->tokens.items[right].merges) return false;
  const uint64_t joint = joint_of(bpe, left, right);
  return bpe->joints[joint / 8] >> joint % 8 & 1;
}

static zl_status note_joints(zl_bpe *bpe) {
  bpe->joints = zl_allocate(JOINT_BYTES, 1);
  if (!bpe->joints) return ZL_NO_MEMORY;
  for (int64_t rank = 0; rank < bpe->merges.count; rank++) {
    const uint64_t joint =
        joint_of(bpe, bpe->merges.items[rank].left, bpe->merges.items[rank].right);
    bpe->joints[joint / 8] |= 1 << joint % 8;
  }
  return ZL_OK;
}

// The model's own token, or -1.
static int32_t find_own(const zl_bpe *bpe, zl_string spelling) {
  const int32_t id = zl_bpe_find(bpe, spelling);
  return id >= 0 && bpe->tokens.items[id].literal ? -1 : id;
}

zl_status zl_bpe_finish(zl_bpe *bpe) {
  bpe->spells_all = true;
  for (int byte = 0; byte < ZL_COUNT(bpe->byte_ids); byte++) {
    char spelling[sizeof "<0x00>"];
    const int size = bpe->is_byte_level ? spell(byte, spelling)
                                        : snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
    const bool has_bytes = bpe->is_byte_level || bpe->byte_fallback;
    bpe->byte_ids[byte] = has_bytes ? zl_bpe_find(bpe, (zl_string){spelling, size}) : -1;
    // Gemma 2 has a tab, and no byte for one.
    const bool is_character =
        !bpe->is_byte_level && zl_bpe_find(bpe, (zl_string){&(char){(char)byte}, 1}) >= 0;
    bpe->spells_all &= bpe->byte_ids[byte] >= 0 || is_character;
  }
  if (!bpe->is_byte_level) ZL_TRY(note_joints(bpe));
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
  free(bpe->joints);
}

bool zl_bpe_can_cut(const zl_bpe *bpe, zl_string left, zl_string right) {
  int32_t last = find_own(bpe, left), first = find_own(bpe, right);
  if (bpe->spells_all && last < 0) last = bpe->byte_ids[(uint8_t)left.bytes[left.size - 1]];
  if (bpe->spells_all && first < 0) first = bpe->byte_ids[(uint8_t)right.bytes[0]];
  return last >= 0 && first >= 0 && !may_join(bpe, last, first);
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

// Merges the symbols so far, and moves them to the ids.
static zl_status finish_symbols(const zl_bpe *bpe, zl_bpe_scratch *scratch, zl_ids *ids) {
  if (scratch->symbols.count == 0) return ZL_OK;
  symbol *symbols = scratch->symbols.items;
  symbols[scratch->symbols.count - 1].next = -1;
  ZL_TRY(merge_all(bpe, scratch));
  for (int32_t i = 0; i >= 0; i = symbols[i].next) ZL_PUSH(*ids) = symbols[i].id;
  scratch->symbols.count = 0;
  return ZL_OK;
}

static void push_symbol(zl_bpe_scratch *scratch, int32_t id) {
  const int32_t position = (int32_t)scratch->symbols.count;
  if (id >= 0) ZL_PUSH(scratch->symbols) = (symbol){id, position - 1, position + 1, -1};
}

// Merging short stretches keeps the time linear in a text that nothing splits into words.
static zl_status add_symbol(const zl_bpe *bpe, int32_t id, zl_bpe_scratch *scratch, zl_ids *ids) {
  const int64_t count = scratch->symbols.count;
  if (count > 0 && !may_join(bpe, scratch->symbols.items[count - 1].id, id))
    ZL_TRY(finish_symbols(bpe, scratch, ids));
  push_symbol(scratch, id);
  return ZL_OK;
}

static bool has_bytes_for(const zl_bpe *bpe, zl_string character) {
  for (int64_t i = 0; i < character.size; i++)
    if (bpe->byte_ids[(uint8_t)character.bytes[i]] < 0) return false;
  return true;
}

static zl_status encode_characters(const zl_bpe *bpe, zl_string word, zl_bpe_scratch *scratch,
                                   zl_ids *ids) {
  bool owes_unknown = false; // as in the library, bytes that follow it go before it
  for (int64_t at = 0, end = 0; zl_utf8_next(word, &end) >= 0; at = end) {
    const zl_string character = zl_string_part(word, at, end);
    const int32_t id = find_own(bpe, character);
    if (id < 0 && has_bytes_for(bpe, character)) {
      for (int64_t i = at; i < end; i++)
        ZL_TRY(add_symbol(bpe, bpe->byte_ids[(uint8_t)word.bytes[i]], scratch, ids));
      continue;
    }
    if (owes_unknown && (id >= 0 || !bpe->fuses_unknown))
      ZL_TRY(add_symbol(bpe, bpe->unknown, scratch, ids));
    owes_unknown = id < 0 && bpe->unknown >= 0;
    if (id >= 0) ZL_TRY(add_symbol(bpe, id, scratch, ids));
  }
  if (owes_unknown) ZL_TRY(add_symbol(bpe, bpe->unknown, scratch, ids));
  return finish_symbols(bpe, scratch, ids);
}

static zl_status encode_bytes(const zl_bpe *bpe, zl_string word, zl_bpe_scratch *scratch,
                              zl_ids *ids) {
  if (bpe->ignore_merges) {
    ZL_TRY(ZL_RESERVE(scratch->spelling, 2 * word.size));
    int64_t size = 0;
    for (int64_t i = 0; i < word.size; i++)
      size += spell(word.bytes[i], scratch->spelling.items + size);
    const int32_t id = find_own(bpe, (zl_string){scratch->spelling.items, size});
    if (id >= 0) {
      ZL_PUSH(*ids) = id;
      return ZL_OK;
    }
  }
  for (int64_t i = 0; i < word.size; i++)
    push_symbol(scratch, bpe->byte_ids[(uint8_t)word.bytes[i]]);
  return finish_symbols(bpe, scratch, ids);
}

zl_status zl_bpe_encode(const zl_bpe *bpe, zl_string word, zl_bpe_scratch *scratch, zl_ids *ids) {
  scratch->symbols.count = 0;
  ZL_TRY(ZL_RESERVE(scratch->symbols, word.size));
  ZL_TRY(ZL_RESERVE(*ids, word.size));
  return (bpe->is_byte_level ? encode_bytes : encode_characters)(bpe, word, scratch, ids);
}

void zl_bpe_scratch_clear(zl_bpe_scratch *scratch) {
  free(scratch->symbols.items);
  free(scratch->queue.items);
  free(scratch->spelling.items);
}

zl_status zl_bpe_decode(const zl_bpe *bpe, int64_t id, zl_bytes *bytes) {
  const zl_string spelling = zl_bpe_spelling(bpe, id);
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
