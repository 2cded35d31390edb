// `zlua -n N`, and what a process can tell about how it was started.
#pragma once

#include <stdbool.h>

#include "cli/options.h"

typedef struct cli_origin {
  bool is_rank;         // started by mpirun or another launcher
  int tasks;            // copies that a scheduler started together, which MPI should have joined
  const char *launcher; // its address, if that was `zlua -n`
  bool has_user;        // the prompt, not a script, is what standard input holds by default
} cli_origin;

// Call first. Restores the arguments that cli_launch passed, and sets ZLUA_TERMINAL to the width
// of the user's terminal, or removes it if their standard output is not known to be one.
cli_origin cli_find_origin(int argc, char **argv);

// Runs the same command line on several ranks, and exits as they do.
_Noreturn void cli_launch(const cli_options *options, const cli_origin *origin);
