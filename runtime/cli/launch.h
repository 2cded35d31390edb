// `zlua -n N`, and what a process can tell about how it was started.
#pragma once

#include <stdbool.h>

#include "cli/options.h"

typedef struct cli_origin {
  bool is_rank;     // started by mpirun or another launcher
  bool is_own_rank; // and that was `zlua -n`
  bool has_user;    // the prompt, not a script, is what standard input holds by default
} cli_origin;

// Call first. Restores the arguments that cli_launch passed, and sets ZLUA_TERMINAL to the width
// of the user's terminal, or removes it if their standard output is not known to be one.
cli_origin cli_find_origin(int argc, char **argv);

// Replaces this process with mpirun, which so inherits its terminal, signals and exit status.
_Noreturn void cli_launch(const cli_options *options, const cli_origin *origin);
