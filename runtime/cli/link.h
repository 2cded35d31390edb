// The socket between `zlua -n` and each of its ranks. Through it a rank gets the user's own
// standard files, so that what the ranks write comes out in the order in which they wrote it.
#pragma once

#include <stdbool.h>
#include <sys/types.h>

// The launcher's side. Returns a listening socket, whose address is put in the environment.
int cli_link_listen(void);

// Waits for a rank. Returns its link, and its process id.
int cli_link_accept(int listener, pid_t *rank);

// Gives the rank the standard files, which lets it go on.
void cli_link_welcome(int link);

// The rank's side. Returns the launcher's address, or NULL, and hides it from child processes.
const char *cli_link_take_address(void);

// Takes over the launcher's output, and its input too if asked, and follows its signals.
void cli_link_join(const char *launcher, bool takes_input);
