#include "io/added_tokens.h"

#include <string.h>

#include "base/sizes.h"

zl_status zl_added_tokens_add(zl_added_tokens *tokens, zl_added_token token) {
  const zl_status status =
      token.text.count - tokens->lead <= ZL_LONGEST_ADDED_TOKEN
          ? ZL_RESERVE(tokens->sorted, 1)
          : zl_fail(ZL_INVALID, "the added token %u is past the limit of %d bytes", token.id,
                    ZL_LONGEST_ADDED_TOKEN);
  if (status != ZL_OK) {
    free(token.text.items);
    return status;
  }
  ZL_PUSH(tokens->sorted) = token;
  tokens->starts[(uint8_t)token.text.items[tokens->lead]] = true;
  tokens->longest = zl_max(tokens->longest, token.text.count);
  tokens->looks_around = tokens->looks_around || token.single_word || token.rstrip;
  return ZL_OK;
}

static int compare(const void *first, const void *second) {
  const zl_bytes *a = &((const zl_added_token *)first)->text;
  const zl_bytes *b = &((const zl_added_token *)second)->text;
  const int order = memcmp(a->items, b->items, zl_min(a->count, b->count));
  return order ? order : (int)(a->count - b->count);
}

zl_status zl_added_tokens_finish(zl_added_tokens *tokens) {
  zl_added_token *sorted = tokens->sorted.items;
  if (!sorted) return ZL_OK;
  qsort(sorted, tokens->sorted.count, sizeof *sorted, compare);
  for (int64_t i = 1; i < tokens->sorted.count; i++) {
    if (compare(&sorted[i - 1], &sorted[i]) != 0) continue;
    return zl_fail(ZL_INVALID, "the added token \"%.*s\" occurs twice", (int)sorted[i].text.count,
                   sorted[i].text.items);
  }
  return ZL_OK;
}

void zl_added_tokens_clear(zl_added_tokens *tokens) {
  for (int64_t i = 0; i < tokens->sorted.count; i++) free(tokens->sorted.items[i].text.items);
  free(tokens->sorted.items);
}

// The first token in [low, high) whose byte at `depth` is at least `byte`.
static const zl_added_token *lower_bound(const zl_added_token *low, const zl_added_token *high,
                                         int64_t depth, int byte) {
  while (low < high) {
    const zl_added_token *middle = low + (high - low) / 2;
    if ((uint8_t)middle->text.items[depth] < byte) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The longest token that has its lead, unchecked, before `at`, or NULL. `undecided` is whether more
// text could give a longer one.
static const zl_added_token *longest_at(const zl_added_tokens *tokens, zl_string text, int64_t at,
                                        bool *undecided) {
  *undecided = false;
  if (!tokens->starts[(uint8_t)text.bytes[at]]) return NULL;
  const zl_added_token *low = tokens->sorted.items, *high = low + tokens->sorted.count;
  const zl_added_token *longest = NULL;
  for (int64_t depth = tokens->lead; low < high && at < text.size; depth++, at++) {
    const int byte = (uint8_t)text.bytes[at];
    low = lower_bound(low, high, depth, byte);
    high = lower_bound(low, high, depth, byte + 1);
    if (low < high && low->text.count == depth + 1) longest = low++;
  }
  *undecided = low < high;
  return longest;
}

static bool touches_word(zl_string text, int64_t start, int64_t end) {
  return zl_is_word(zl_utf8_previous(text, &start)) || zl_is_word(zl_utf8_next(text, &end));
}

const zl_added_token *zl_added_tokens_next(const zl_added_tokens *tokens, zl_added_search *search,
                                           zl_string *plain) {
  const zl_string text = search->text;
  while (tokens->longest > 0 && search->at + tokens->lead < text.size) {
    bool undecided;
    const zl_added_token *token = longest_at(tokens, text, search->at + tokens->lead, &undecided);
    if (token && memcmp(token->text.items, text.bytes + search->at, tokens->lead) != 0)
      token = NULL;
    int64_t start = search->at;
    search->at += token ? token->text.count : 1;
    int64_t end = search->at;
    if (!token || (token->single_word && touches_word(text, start, end))) continue;
    if (token->lstrip) {
      for (int64_t i = start; i > search->taken && zl_is_space(zl_utf8_previous(text, &i));)
        start = i;
      start = zl_max(start, search->taken);
    }
    // As in the library, the search goes on inside this white space, so its end is remembered.
    if (token->rstrip) {
      end = zl_max(end, search->spaces_end);
      for (int64_t i = end; zl_is_space(zl_utf8_next(text, &i));) end = i;
      search->spaces_end = end;
    }
    *plain = zl_string_part(text, zl_min(search->taken, start), start);
    search->taken = end;
    if (start < end) return token;
  }
  *plain = zl_string_part(text, search->taken, text.size);
  return NULL;
}

bool zl_added_tokens_straddle(const zl_added_tokens *tokens, zl_string text, int64_t cut) {
  if (tokens->longest == 0) return false;
  const int64_t margin = tokens->looks_around; // such a token may not even touch the cut
  for (int64_t at = zl_max(0, cut - tokens->longest); at < cut + margin + tokens->lead; at++) {
    if (at == text.size) return true;
    bool undecided;
    const zl_added_token *token = longest_at(tokens, text, at, &undecided);
    if (undecided || (token && at - tokens->lead + token->text.count + margin > cut)) return true;
  }
  return false;
}
