// The socket between `zlua -n` and each of its ranks. Through it a rank gets the user's own
// standard files, so that what the ranks write comes out in the order in which they wrote it.
// Only the shell's foreground job may read a terminal, so the launcher does that for rank 0.
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "cli/editor.h"

// The launcher's side. Returns a listening socket, whose address is put in the environment.
int cli_link_listen(void);

// Waits for a rank. Returns its link, and its process id.
int cli_link_accept(int listener, pid_t *rank);

// Gives the rank the standard files, which lets it go on. Returns whether it needs cli_link_serve.
bool cli_link_welcome(int link);

// Reads the terminal whenever the rank asks, until the rank has gone.
void cli_link_serve(int link);

// The rank's side. Returns the launcher's address, or NULL, and hides it from child processes.
const char *cli_link_take_address(void);

// Takes over the launcher's output, and its input too if asked, and follows its signals.
void cli_link_join(const char *launcher, bool takes_input);

// cli_editor_read, in the launcher if that has this process's terminal.
cli_text cli_link_read_line(const char *prompt, cli_completer *complete, void *context);
