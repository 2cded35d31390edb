// How calls fail. A failing call returns a status and leaves a message for its thread.
#pragma once

typedef enum zl_status {
  ZL_OK = 0,
  ZL_INVALID,     // bad input; nothing was changed
  ZL_NO_MEMORY,   // the system, or an allocator, refused bytes
  ZL_OVER_BUDGET, // the work needs a larger budget
  ZL_IO,          // a file could not be read or written
  ZL_RANKS,       // ranks disagree or cannot be reached; the job cannot go on
  ZL_CALLBACK,    // the user's code failed, and its caller holds the error
} zl_status;

enum { ZL_MESSAGE_SIZE = 2048 };

// Replaces the message. The arguments may include zl_message() itself.
void zl_set_message(const char *format, ...) __attribute__((format(printf, 1, 2)));

// The last failure on this thread.
const char *zl_message(void);

#define zl_fail(status, ...) (zl_set_message(__VA_ARGS__), (status))

#define ZL_TRY(call)                    \
  do {                                  \
    const zl_status tried_ = (call);    \
    if (tried_ != ZL_OK) return tried_; \
  } while (0)

// For cleanup that must run after a failure: the earlier failure wins.
static inline zl_status zl_first_failure(zl_status earlier, zl_status later) {
  return earlier != ZL_OK ? earlier : later;
}
