// Lines from standard input: through libedit on a terminal, and plain otherwise.
#pragma once

#include <stddef.h>

// A line that was read, or a message between a rank and `zlua -n`.
typedef struct cli_text {
  enum {
    CLI_END, // of the input, or of the link
    CLI_LINE,
    CLI_CANCELLED, // a line that Ctrl-C cut short
    CLI_PROMPT,    // a rank asks for a line
    CLI_READ,      // or for whatever has been typed
    CLI_COMPLETE,  // the text before the cursor, or the answer to that
  } kind;
  size_t size;
  char *bytes; // followed by a zero, or NULL; the receiver frees them
} cli_text;

// Given the text before the cursor, returns what to insert, a newline, and what to list below. The
// caller frees that, which may be NULL.
typedef char *cli_completer(void *context, const char *before);

cli_text cli_editor_read(const char *prompt, cli_completer *complete, void *context);

// Undoes the terminal's settings if a line is being edited. Safe in a handler.
void cli_editor_abandon(void);
