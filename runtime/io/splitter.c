#include "io/splitter.h"

#include <string.h>

#include "base/sizes.h"

#define WORDS_WITH_NUMBERS(numbers)                                     \
  "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|" numbers \
  "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

#define LEAD_AND_CAPITALS "[^\\r\\n\\p{L}\\p{N}]?[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define SMALL_LETTERS "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define WORDS_BY_CASE(ending, numbers)                                                   \
  LEAD_AND_CAPITALS "*" SMALL_LETTERS "+" ending "|" LEAD_AND_CAPITALS "+" SMALL_LETTERS \
                    "*" ending "|" numbers                                               \
                    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

// The library's Digits step goes by Unicode 17.
#define DIGIT "[\\p{N}\\x{11DE0}-\\x{11DE9}\\x{16FF4}-\\x{16FF6}]"

static const char *const patterns[] = {
    [ZL_GPT2_WORDS] =
        "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+",
    [ZL_QWEN_WORDS] = WORDS_WITH_NUMBERS("\\p{N}"),
    [ZL_LLAMA3_WORDS] = WORDS_WITH_NUMBERS("\\p{N}{1,3}"),
    [ZL_TEKKEN_WORDS] = WORDS_BY_CASE("", "\\p{N}"),
    [ZL_O200K_WORDS] = WORDS_BY_CASE("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "\\p{N}{1,3}"),
    [ZL_EACH_DIGIT] = DIGIT,
    [ZL_DIGIT_RUNS] = DIGIT "+",
    [ZL_WORD_END] = "\\p{L}[^\\p{L}\\p{M}']|\\p{N}[^\\p{N}]|\\S ",
};

// PCRE2's \s has U+180E too, and its tables may end at Unicode 14 where the library's have 16.
#define SPACES "\\t-\\r\\x{85}\\p{Z}"
#define NEW_CAPITALS "\\x{1C89}\\x{A7CB}-\\x{A7CC}\\x{A7DA}\\x{A7DC}\\x{10D50}-\\x{10D65}"
#define NEW_SMALL_LETTERS "\\x{1C8A}\\x{A7CD}\\x{A7DB}\\x{10D70}-\\x{10D85}\\x{1DF25}-\\x{1DF2A}"
#define NEW_CASELESS_LETTERS                                                            \
  "\\x{10D4E}\\x{10D6F}\\x{16D40}-\\x{16D42}\\x{16D6B}-\\x{16D6C}\\x{1E030}-\\x{1E06D}" \
  "\\x{1E4EB}\\x{105C0}-\\x{105F3}\\x{10D4A}-\\x{10D4D}\\x{10D4F}\\x{10EC2}-\\x{10EC4}" \
  "\\x{1123F}-\\x{11240}\\x{11380}-\\x{11389}\\x{1138B}\\x{1138E}\\x{11390}-\\x{113B5}" \
  "\\x{113B7}\\x{113D1}\\x{113D3}\\x{11BC0}-\\x{11BE0}\\x{11F02}\\x{11F04}-\\x{11F10}"  \
  "\\x{11F12}-\\x{11F33}\\x{1342F}\\x{13441}-\\x{13446}\\x{13460}-\\x{143FA}"           \
  "\\x{16100}-\\x{1611D}\\x{16D43}-\\x{16D6A}\\x{18CFF}\\x{1B132}\\x{1B155}"            \
  "\\x{1E4D0}-\\x{1E4EA}\\x{1E5D0}-\\x{1E5ED}\\x{1E5F0}\\x{2B739}\\x{2EBF0}-\\x{2EE5D}" \
  "\\x{31350}-\\x{323AF}"
#define NEW_MARKS                                                                       \
  "\\x{897}\\x{CF3}\\x{ECE}\\x{10D69}-\\x{10D6D}\\x{10EFC}-\\x{10EFF}\\x{11241}"        \
  "\\x{113B8}-\\x{113C0}\\x{113C2}\\x{113C5}\\x{113C7}-\\x{113CA}\\x{113CC}-\\x{113D0}" \
  "\\x{113D2}\\x{113E1}-\\x{113E2}\\x{11F00}-\\x{11F01}\\x{11F03}\\x{11F34}-\\x{11F3A}" \
  "\\x{11F3E}-\\x{11F42}\\x{11F5A}\\x{13440}\\x{13447}-\\x{13455}\\x{1611E}-\\x{1612F}" \
  "\\x{1E08F}\\x{1E4EC}-\\x{1E4EF}\\x{1E5EE}-\\x{1E5EF}"
static const char numbers[] =
    "\\p{N}"
    "\\x{10D40}-\\x{10D49}\\x{116D0}-\\x{116E3}\\x{11BF0}-\\x{11BF9}\\x{11F50}-\\x{11F59}"
    "\\x{16130}-\\x{16139}\\x{16D70}-\\x{16D79}\\x{1CCF0}-\\x{1CCF9}\\x{1D2C0}-\\x{1D2D3}"
    "\\x{1E4F0}-\\x{1E4F9}\\x{1E5F1}-\\x{1E5FA}";
static const struct {
  const char *name, *members;
} classes[] = {
    {"\\s", SPACES},
    {"\\S", "^" SPACES},
    {"\\p{L}", "\\p{L}" NEW_CAPITALS NEW_SMALL_LETTERS NEW_CASELESS_LETTERS},
    {"\\p{Lu}", "\\p{Lu}" NEW_CAPITALS},
    {"\\p{Ll}", "\\p{Ll}" NEW_SMALL_LETTERS},
    {"\\p{Lm}\\p{Lo}", "\\p{Lm}\\p{Lo}" NEW_CASELESS_LETTERS}, // only ever in brackets
    {"\\p{M}", "\\p{M}" NEW_MARKS},
    {"\\p{N}", numbers},
};

// A file may have CR and LF themselves, in place of their escapes.
static bool spells(zl_string regex, const char *pattern) {
  for (int64_t i = 0; i < regex.size; i++) {
    const zl_string itself = zl_string_part(regex, i, i + 1);
    const zl_string next = *itself.bytes == '\r'   ? ZL_STRING("\\r")
                           : *itself.bytes == '\n' ? ZL_STRING("\\n")
                                                   : itself;
    if (!*pattern || strncmp(pattern, next.bytes, next.size) != 0) return false;
    pattern += next.size;
  }
  return !*pattern;
}

int zl_pattern_find(zl_string regex) {
  for (int i = 0; i <= ZL_LAST_WORDS; i++)
    if (spells(regex, patterns[i])) return i;
  return -1;
}

static zl_status append(zl_bytes *bytes, const char *text) {
  return zl_bytes_append(bytes, (zl_string){text, (int64_t)strlen(text)});
}

// Spells out the classes.
static zl_status translate(const char *pattern, zl_bytes *translated) {
  bool in_brackets = false;
  while (*pattern) {
    int i = 0;
    while (i < ZL_COUNT(classes) && strncmp(pattern, classes[i].name, strlen(classes[i].name)) != 0)
      i++;
    if (i == ZL_COUNT(classes)) {
      in_brackets = *pattern == '[' || (in_brackets && *pattern != ']');
      ZL_TRY(zl_bytes_append(translated, (zl_string){pattern++, 1}));
      continue;
    }
    ZL_TRY(append(translated, in_brackets ? "" : "["));
    ZL_TRY(append(translated, classes[i].members));
    ZL_TRY(append(translated, in_brackets ? "" : "]"));
    pattern += strlen(classes[i].name);
  }
  return ZL_OK;
}

// Our own patterns fail only for want of memory.
static zl_status fail_with(int error) {
  PCRE2_UCHAR message[128];
  pcre2_get_error_message(error, message, sizeof message);
  return zl_fail(ZL_NO_MEMORY, "cannot split text into words: %s", (const char *)message);
}

zl_status zl_splitter_compile(zl_splitter *splitter, zl_pattern pattern) {
  zl_bytes source = {0};
  const zl_status status = translate(patterns[pattern], &source);
  int error = 0;
  PCRE2_SIZE offset;
  if (status == ZL_OK) {
    splitter->code =
        pcre2_compile((PCRE2_SPTR)source.items, source.count, PCRE2_UTF, &error, &offset, NULL);
  }
  free(source.items);
  ZL_TRY(status);
  if (!splitter->code) return fail_with(error);
  pcre2_jit_compile(splitter->code, PCRE2_JIT_COMPLETE); // where this fails, PCRE2 interprets
  splitter->context = pcre2_match_context_create(NULL);
  if (!splitter->context) return fail_with(PCRE2_ERROR_NOMEMORY);
  pcre2_set_match_limit(splitter->context, UINT32_MAX); // a long run of spaces takes many steps
  return ZL_OK;
}

void zl_splitter_clear(zl_splitter *splitter) {
  pcre2_code_free(splitter->code);
  pcre2_match_context_free(splitter->context);
}

zl_status zl_splitter_find(const zl_splitter *splitter, pcre2_match_data *scratch, zl_string text,
                           int64_t at, int64_t *start, int64_t *end) {
  const int result = pcre2_match(splitter->code, (PCRE2_SPTR)text.bytes, text.size, at,
                                 PCRE2_NO_UTF_CHECK, scratch, splitter->context);
  if (result < 0 && result != PCRE2_ERROR_NOMATCH) return fail_with(result);
  const PCRE2_SIZE *match = pcre2_get_ovector_pointer(scratch);
  *start = result < 0 ? text.size : (int64_t)match[0];
  *end = result < 0 ? text.size : (int64_t)match[1];
  return ZL_OK;
}
