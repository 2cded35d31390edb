// UTF-8 text, as the `tokenizers` library classes and normalizes it.
#pragma once

#include <stdbool.h>

#include "base/allocate.h"

// Borrowed bytes.
typedef struct zl_span {
  const char *bytes;
  int64_t size;
} zl_span;

typedef ZL_ARRAY(char) zl_bytes;

static inline zl_span zl_span_part(zl_span text, int64_t start, int64_t end) {
  return (zl_span){text.bytes + start, end - start};
}

static inline zl_span zl_bytes_span(const zl_bytes *bytes) {
  return (zl_span){bytes->items ? bytes->items : "", bytes->count};
}

zl_status zl_bytes_append(zl_bytes *bytes, zl_span more);

// The offset of the first byte that is not part of a valid character, or else the size.
int64_t zl_utf8_valid_size(zl_span text);

static inline bool zl_utf8_continues(char byte) {
  return (byte & 0xC0) == 0x80;
}

// These two move `*at` over a character and return it, or return -1 at an end or a bad byte.
int32_t zl_utf8_next(zl_span text, int64_t *at);
int32_t zl_utf8_previous(zl_span text, int64_t *at);

bool zl_is_space(int32_t character);
bool zl_is_word(int32_t character);
// Whether NFC might join it to what comes before, or move it.
bool zl_is_combining(int32_t character);

// Appends the NFC form of valid text.
zl_status zl_normalize(zl_span text, zl_bytes *normal);
