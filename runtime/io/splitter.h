// Splitting text into words. Only known patterns are taken: another might mean something else to
// PCRE2 than to the library's Oniguruma, or take more than linear time.
#pragma once

#include "io/unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

typedef enum zl_pattern {
  ZL_GPT2_WORDS,
  ZL_QWEN_WORDS,
  ZL_LLAMA3_WORDS,
  ZL_TEKKEN_WORDS,
  ZL_O200K_WORDS,
  ZL_LAST_WORDS = ZL_O200K_WORDS,
  ZL_EACH_DIGIT,
  ZL_DIGIT_RUNS,
  ZL_WORD_END, // two characters between which all of the word patterns split, in any context
} zl_pattern;

// The word pattern that a file spells so, or -1.
int zl_pattern_find(zl_string regex);

typedef struct zl_splitter {
  pcre2_code *code;
  pcre2_match_context *context;
} zl_splitter;

// Clear it even after a failure.
zl_status zl_splitter_compile(zl_splitter *splitter, zl_pattern pattern);
void zl_splitter_clear(zl_splitter *splitter);

// Finds the first match in valid text from `at` on. With none, both ends are the text's.
zl_status zl_splitter_find(const zl_splitter *splitter, pcre2_match_data *scratch, zl_string text,
                           int64_t at, int64_t *start, int64_t *end);
