// 64-bit size arithmetic, and sizes as people write them.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

#define ZL_KIB ((int64_t)1 << 10)
#define ZL_MIB ((int64_t)1 << 20)
#define ZL_GIB ((int64_t)1 << 30)

// No count of bytes or elements exceeds this, so sums of a few of them cannot overflow and a Lua
// number holds each exactly.
#define ZL_MAX_SIZE ((int64_t)1 << 52)

#define ZL_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

static inline int64_t zl_min(int64_t a, int64_t b) {
  return a < b ? a : b;
}

static inline int64_t zl_max(int64_t a, int64_t b) {
  return a > b ? a : b;
}

static inline int64_t zl_divide_up(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

static inline int64_t zl_round_up(int64_t a, int64_t multiple) {
  return zl_divide_up(a, multiple) * multiple;
}

// False if the product is past ZL_MAX_SIZE.
static inline bool zl_multiply(int64_t a, int64_t b, int64_t *product) {
  return !__builtin_mul_overflow(a, b, product) && *product <= ZL_MAX_SIZE;
}

// A short string returned by value, for use inside one call to zl_fail.
typedef struct zl_text {
  char chars[192];
} zl_text;

// "512 B", "1.5 GiB"
zl_text zl_size_text(int64_t bytes);

// Reads "4096", "1.5GiB" or "200 MB". KiB, MiB, GiB and TiB are powers of 1024, as are K, M, G
// and T alone; KB, MB, GB and TB are powers of 1000.
zl_status zl_size_parse(const char *text, int64_t *bytes);
