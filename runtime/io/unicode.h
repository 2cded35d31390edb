// UTF-8 text, as the `tokenizers` library classes and normalizes it.
#pragma once

#include <stdbool.h>
#include <string.h>

#include "base/allocate.h"

// Borrowed bytes.
typedef struct zl_string {
  const char *bytes;
  int64_t size;
} zl_string;

#define ZL_STRING(literal) ((zl_string){literal, sizeof(literal) - 1})

typedef ZL_ARRAY(char) zl_bytes;

static inline zl_string zl_string_part(zl_string text, int64_t start, int64_t end) {
  return (zl_string){text.bytes + start, end - start};
}

static inline bool zl_string_starts(zl_string text, zl_string start) {
  return text.size >= start.size && !memcmp(text.bytes, start.bytes, start.size);
}

static inline zl_string zl_bytes_string(const zl_bytes *bytes) {
  return (zl_string){bytes->items ? bytes->items : "", bytes->count};
}

zl_status zl_bytes_append(zl_bytes *bytes, zl_string more);
// With `other` in place of each `part`, which is not empty.
zl_status zl_bytes_append_replacing(zl_bytes *bytes, zl_string more, zl_string part,
                                    zl_string other);

// The offset of the first byte that is not part of a valid character, or else the size.
int64_t zl_utf8_valid_size(zl_string text);

static inline bool zl_utf8_continues(char byte) {
  return (byte & 0xC0) == 0x80;
}

// These two move `*at` over a character and return it, or return -1 at an end or a bad byte.
int32_t zl_utf8_next(zl_string text, int64_t *at);
int32_t zl_utf8_previous(zl_string text, int64_t *at);

bool zl_is_space(int32_t character);
bool zl_is_word(int32_t character);
// Whether NFC might join it to what comes before, or move it.
bool zl_is_combining(int32_t character);

// Appends the NFC form of valid text.
zl_status zl_normalize(zl_string text, zl_bytes *normal);

typedef struct zl_spelling {
  char bytes[16];
  int size;
} zl_spelling;

typedef struct zl_character {
  const char *category; // such as "Lu"
  zl_spelling lower, upper, title;
} zl_character;

// What is no character is described as U+FFFD.
zl_character zl_describe_character(int32_t code);
