// The command line.
#pragma once

#include <stdbool.h>

enum { CLI_MAX_RANKS = 1024 };

typedef struct cli_action {
  char flag; // 'e' runs the text, 'l' requires it
  const char *text;
} cli_action;

typedef struct cli_options {
  int argc;
  char **argv;
  int script; // index in argv, or argc if there is no script
  int ranks;  // from -n, or 0
  bool script_is_stdin;
  bool interactive;
  bool wants_version;
  bool has_statement;
  int action_count;
  cli_action *actions; // in order; lasts as long as the process
} cli_options;

// Exits after --help, and on a mistake.
void cli_parse_options(cli_options *options, int argc, char **argv);
