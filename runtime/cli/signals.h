// What SIGINT (Ctrl-C), SIGTERM and SIGUSR1 do to a process that runs Lua. They end it, which needs
// no help from a compiled loop, until the script asks whether it should stop.
#pragma once

#include <sys/types.h>

// Sent by a rank to `zlua -n`, to end the job quietly. Its value is the signal to end by.
#define CLI_END_SIGNAL SIGUSR2

// Makes this a rank of the `zlua -n` with that process id, which passes its signals on.
void cli_signals_follow(pid_t launcher);

// For zl_host. From the first call on, signals only make it true; a second Ctrl-C still exits.
int cli_wants_stop(void *context);

// Call before each line at the prompt, and with NULL after the last. Forgets what earlier lines
// asked and were told. Ctrl-C then calls `interrupt`, in the handler, until a third ends the
// process.
void cli_signals_prompt(void (*interrupt)(void));

// How often `interrupt` has been called since.
int cli_signals_interrupts(void);

// Ends this process as the signal does by default. Safe in a handler.
_Noreturn void cli_die_by(int number);

// From now on, a write past `ulimit -f` fails as one to a full disk does, instead of killing us.
void cli_survive_file_limit(void);
