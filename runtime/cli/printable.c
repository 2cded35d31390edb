#include "cli/printable.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// Returns the length of the character that starts here. A byte that starts none reads as a NUL.
static int decode(const unsigned char *bytes, uint32_t *code) {
  static const uint32_t least[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
  *code = bytes[0] < 0x80 ? bytes[0] : 0;
  if (bytes[0] < 0xC0 || bytes[0] >= 0xF8) return 1;
  const int length = bytes[0] < 0xE0 ? 2 : bytes[0] < 0xF0 ? 3 : 4;
  uint32_t value = bytes[0] & (0x7F >> length);
  for (int i = 1; i < length; i++) {
    if ((bytes[i] & 0xC0) != 0x80) return 1;
    value = value << 6 | (bytes[i] & 0x3F);
  }
  if (value < least[length] || value > 0x10FFFF || (value >= 0xD800 && value <= 0xDFFF)) return 1;
  *code = value;
  return length;
}

char *cli_printable(const char *text) {
  char *copy = malloc(strlen(text) + 1);
  if (!copy) return NULL;
  char *end = copy;
  while (*text) {
    uint32_t code = 0;
    const int length = decode((const unsigned char *)text, &code);
    if (code == '\n' || code == '\t' || (code >= ' ' && code <= '~') || code >= 0xA0) {
      end = mempcpy(end, text, (size_t)length);
    } else {
      *end++ = '?';
    }
    text += length;
  }
  *end = '\0';
  return copy;
}
