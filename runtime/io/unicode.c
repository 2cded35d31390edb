#include "io/unicode.h"

#include <string.h>
#include <utf8proc.h>

#include "base/sizes.h"

typedef struct range {
  int32_t first, last;
} range;

static int compare_range(const void *character, const void *item) {
  const int32_t c = *(const int32_t *)character;
  return (c > ((const range *)item)->last) - (c < ((const range *)item)->first);
}

#define IS_AMONG(character, ranges) \
  (bsearch(&(character), ranges, ZL_COUNT(ranges), sizeof(range), compare_range) != NULL)

// The library normalizes by Unicode 9, so it leaves later marks where they are. U+11A7 is here
// because utf8proc takes it for a final consonant, and drops it.
static const range never_normalized[] = {
    {0x7FD, 0x7FD},     {0x897, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},
    {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x11A7, 0x11A7},
    {0x1715, 0x1715},   {0x1ABF, 0x1ACE},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},
    {0x105C0, 0x105F3}, {0x10D24, 0x10D27}, {0x10D69, 0x10D6D}, {0x10EAB, 0x10EAC},
    {0x10EFD, 0x10EFF}, {0x10F46, 0x10F50}, {0x10F82, 0x10F85}, {0x11070, 0x11070},
    {0x1133B, 0x1133B}, {0x11380, 0x113E2}, {0x1145E, 0x1145E}, {0x11839, 0x1183A},
    {0x11930, 0x11943}, {0x119E0, 0x119E0}, {0x11A34, 0x11A34}, {0x11A47, 0x11A47},
    {0x11A99, 0x11A99}, {0x11D42, 0x11D42}, {0x11D44, 0x11D45}, {0x11D97, 0x11D97},
    {0x11F41, 0x11F42}, {0x16100, 0x16139}, {0x16D40, 0x16D79}, {0x16FF0, 0x16FF1},
    {0x1E08F, 0x1E08F}, {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF},
    {0x1E4EC, 0x1E4EF}, {0x1E5EE, 0x1E5EF},
};

// The library's other word characters: joiners, circled letters, and those new in Unicode 16.
static const range other_word_characters[] = {
    {0x897, 0x897},     {0x1C89, 0x1C8A},   {0x200C, 0x200D},   {0x24B6, 0x24E9},
    {0xA7CB, 0xA7CD},   {0xA7DA, 0xA7DC},   {0x105C0, 0x105F3}, {0x10D40, 0x10D65},
    {0x10D69, 0x10D6D}, {0x10D6F, 0x10D85}, {0x10EC2, 0x10EC4}, {0x10EFC, 0x10EFC},
    {0x11380, 0x11389}, {0x1138B, 0x1138B}, {0x1138E, 0x1138E}, {0x11390, 0x113B5},
    {0x113B7, 0x113C0}, {0x113C2, 0x113C2}, {0x113C5, 0x113C5}, {0x113C7, 0x113CA},
    {0x113CC, 0x113D3}, {0x113E1, 0x113E2}, {0x116D0, 0x116E3}, {0x11BC0, 0x11BE0},
    {0x11BF0, 0x11BF9}, {0x11F5A, 0x11F5A}, {0x13460, 0x143FA}, {0x16100, 0x16139},
    {0x16D40, 0x16D6C}, {0x16D70, 0x16D79}, {0x18CFF, 0x18CFF}, {0x1CCF0, 0x1CCF9},
    {0x1E5D0, 0x1E5FA}, {0x1F130, 0x1F149}, {0x1F150, 0x1F169}, {0x1F170, 0x1F189},
    {0x2EBF0, 0x2EE5D},
};

zl_status zl_bytes_append(zl_bytes *bytes, zl_string more) {
  if (more.size == 0) return ZL_OK;
  ZL_TRY(ZL_RESERVE(*bytes, more.size));
  memcpy(bytes->items + bytes->count, more.bytes, more.size);
  bytes->count += more.size;
  return ZL_OK;
}

zl_status zl_bytes_append_replacing(zl_bytes *bytes, zl_string more, zl_string part,
                                    zl_string other) {
  for (const char *found; (found = memmem(more.bytes, more.size, part.bytes, part.size));) {
    ZL_TRY(zl_bytes_append(bytes, zl_string_part(more, 0, found - more.bytes)));
    ZL_TRY(zl_bytes_append(bytes, other));
    more = zl_string_part(more, found - more.bytes + part.size, more.size);
  }
  return zl_bytes_append(bytes, more);
}

int32_t zl_utf8_next(zl_string text, int64_t *at) {
  if (*at >= text.size) return -1;
  if ((uint8_t)text.bytes[*at] < 0x80) return (uint8_t)text.bytes[(*at)++];
  int32_t character = -1;
  const int64_t size =
      utf8proc_iterate((const uint8_t *)text.bytes + *at, text.size - *at, &character);
  if (size < 0) return -1;
  *at += size;
  return character;
}

int32_t zl_utf8_previous(zl_string text, int64_t *at) {
  if (*at == 0) return -1;
  int64_t start = *at - 1;
  while (start > zl_max(0, *at - 4) && zl_utf8_continues(text.bytes[start])) start--;
  int64_t end = start;
  const int32_t character = zl_utf8_next(text, &end);
  if (end != *at) return -1;
  *at = start;
  return character;
}

int64_t zl_utf8_valid_size(zl_string text) {
  int64_t at = 0;
  do {
    while (at < text.size && (uint8_t)text.bytes[at] < 0x80) at++;
  } while (zl_utf8_next(text, &at) >= 0);
  return at;
}

static bool in_categories(int32_t character, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(character);
  return category >= first && category <= last;
}

bool zl_is_space(int32_t character) {
  return (character >= '\t' && character <= '\r') || character == 0x85 ||
         in_categories(character, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool zl_is_word(int32_t character) {
  return in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
         utf8proc_category(character) == UTF8PROC_CATEGORY_PC ||
         IS_AMONG(character, other_word_characters);
}

bool zl_is_combining(int32_t character) {
  const bool hangul_vowel_or_final = character >= 0x1161 && character <= 0x11C2;
  return hangul_vowel_or_final ||
         in_categories(character, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME);
}

typedef ZL_ARRAY(int32_t) characters;

static int combining_class(int32_t character) {
  return utf8proc_get_property(character)->combining_class;
}

// A stable counting sort. utf8proc's own takes quadratic time on a long run of marks.
static zl_status sort_marks(int32_t *marks, int64_t count) {
  int32_t *sorted = zl_allocate(count, sizeof *sorted);
  if (!sorted) return ZL_NO_MEMORY;
  int64_t starts[UINT8_MAX + 2] = {0};
  for (int64_t i = 0; i < count; i++) starts[combining_class(marks[i]) + 1]++;
  for (int i = 1; i < ZL_COUNT(starts); i++) starts[i] += starts[i - 1];
  for (int64_t i = 0; i < count; i++) sorted[starts[combining_class(marks[i])]++] = marks[i];
  memcpy(marks, sorted, count * sizeof *marks);
  free(sorted);
  return ZL_OK;
}

// Appends the composed form of decomposed characters.
static zl_status compose(characters *run, zl_bytes *normal) {
  for (int64_t start = 0, end = 0; start < run->count; start = ++end) {
    bool ordered = true;
    for (int last = 0, next; end < run->count && (next = combining_class(run->items[end])); end++) {
      ordered = ordered && last <= next;
      last = next;
    }
    if (!ordered) ZL_TRY(sort_marks(run->items + start, end - start));
  }
  const int64_t count =
      utf8proc_normalize_utf32(run->items, run->count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  ZL_TRY(ZL_RESERVE(*normal, 4 * count));
  for (int64_t i = 0; i < count; i++)
    normal->count += utf8proc_encode_char(run->items[i], (uint8_t *)normal->items + normal->count);
  return ZL_OK;
}

// Normalizes the character at `*at` and those that may combine with it.
static zl_status normalize_run(zl_string text, int64_t *at, characters *run, zl_bytes *normal) {
  enum { LONGEST_DECOMPOSITION = 4 };
  int64_t end = *at;
  int32_t character = zl_utf8_next(text, &end);
  if (IS_AMONG(character, never_normalized)) {
    const zl_string itself = zl_string_part(text, *at, end);
    *at = end;
    return zl_bytes_append(normal, itself);
  }
  run->count = 0;
  do {
    ZL_TRY(ZL_RESERVE(*run, LONGEST_DECOMPOSITION));
    run->count += utf8proc_decompose_char(character, run->items + run->count, LONGEST_DECOMPOSITION,
                                          UTF8PROC_DECOMPOSE, NULL);
    *at = end;
    character = zl_utf8_next(text, &end);
  } while (zl_is_combining(character) && !IS_AMONG(character, never_normalized));
  return compose(run, normal);
}

zl_status zl_normalize(zl_string text, zl_bytes *normal) {
  enum { FIRST_MARK_LEAD = 0xCC }; // all before U+0300 is normal, unless a mark follows
  characters run = {0};
  zl_status status = ZL_OK;
  for (int64_t at = 0; at < text.size && status == ZL_OK;) {
    const int64_t start = at;
    while (at < text.size && (uint8_t)text.bytes[at] < FIRST_MARK_LEAD) at++;
    if (at > start && at < text.size) zl_utf8_previous(text, &at);
    status = zl_bytes_append(normal, zl_string_part(text, start, at));
    if (status == ZL_OK && at < text.size) status = normalize_run(text, &at, &run, normal);
  }
  free(run.items);
  return status;
}

static void spell(zl_spelling *spelling, int32_t code) {
  spelling->size += (int)utf8proc_encode_char(code, (uint8_t *)spelling->bytes + spelling->size);
}

zl_character zl_describe_character(int32_t code) {
  enum { REPLACEMENT = 0xFFFD, DOTTED_I = 0x130, LONGEST_FOLD = 3 };
  if (!utf8proc_codepoint_valid(code)) code = REPLACEMENT;
  zl_character character = {.category = utf8proc_category_string(code)};
  // Folding spells out the small letters whose capitals are several, such as the German sharp s.
  int32_t folded[LONGEST_FOLD] = {code};
  const int64_t count =
      code == DOTTED_I || utf8proc_category(code) == UTF8PROC_CATEGORY_LL
          ? utf8proc_decompose_char(code, folded, LONGEST_FOLD, UTF8PROC_CASEFOLD, NULL)
          : 1;
  const bool is_spelt = count > 1 && count <= LONGEST_FOLD;
  if (code != DOTTED_I) spell(&character.lower, utf8proc_tolower(code));
  for (int i = 0; is_spelt && i < count; i++) {
    if (code == DOTTED_I) {
      spell(&character.lower, folded[i]);
    } else {
      spell(&character.upper, utf8proc_toupper(folded[i]));
      spell(&character.title, i == 0 ? utf8proc_totitle(folded[i]) : folded[i]);
    }
  }
  if (character.upper.size == 0) {
    spell(&character.upper, utf8proc_toupper(code));
    spell(&character.title, utf8proc_totitle(code));
  }
  return character;
}
