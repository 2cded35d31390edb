#include "cli/options.h"

#include <err.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { USAGE_STATUS = 2, OPTION_HELP = 256, OPTION_VERSION };

static const char help[] =
    "usage: zlua [options] [script [arguments]]\n"
    "       zlua test|doctor [arguments]\n"
    "\n"
    "Runs a Lua script, or opens a prompt. A script that is not in this folder is looked for\n"
    "among those that come with zlua: try 'zlua train.lua --help'.\n"
    "\n"
    "  -n RANKS    run on that many ranks of this host\n"
    "  -e CODE     run CODE\n"
    "  -l MODULE   require MODULE\n"
    "  -i          open the prompt after the script\n"
    "  -           read the script from standard input\n"
    "  --          end the options\n"
    "  --version   print the version, and what zlua finds on this machine\n"
    "  --help      print this text\n";

static int parse_ranks(const char *text) {
  char *end;
  long ranks = strtol(text, &end, 10);
  if (*end || ranks < 1 || ranks > CLI_MAX_RANKS) {
    errx(USAGE_STATUS, "-n needs a number of ranks from 1 to %d, not '%s'", CLI_MAX_RANKS, text);
  }
  return (int)ranks;
}

void cli_parse_options(cli_options *options, int argc, char **argv) {
  static const struct option long_options[] = {
      {"help", no_argument, NULL, OPTION_HELP},
      {"version", no_argument, NULL, OPTION_VERSION},
      {0},
  };
  *options = (cli_options){.argc = argc, .argv = argv};
  options->actions = calloc((size_t)argc, sizeof *options->actions);
  if (!options->actions) errx(EXIT_FAILURE, "out of memory");
  for (;;) {
    const char *word = argv[optind];
    int flag = getopt_long(argc, argv, "+:e:l:n:i", long_options, NULL);
    switch (flag) {
      case -1:
        options->script = optind;
        options->script_is_stdin = word && strcmp(word, "-") == 0;
        return;
      case 'e':
      case 'l':
        options->has_statement |= flag == 'e';
        options->actions[options->action_count++] = (cli_action){(char)flag, optarg};
        break;
      case 'n':
        options->ranks = parse_ranks(optarg);
        break;
      case 'i':
        options->interactive = true;
        break;
      case OPTION_HELP:
        fputs(help, stdout);
        exit(EXIT_SUCCESS);
      case OPTION_VERSION:
        options->wants_version = true;
        break;
      case ':':
        errx(USAGE_STATUS, "option '%s' needs a value; see 'zlua --help'", word);
      default:
        errx(USAGE_STATUS, "unknown option '%s'; see 'zlua --help'", word);
    }
  }
}
