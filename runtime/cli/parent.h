// What `zlua -n` does while its ranks run: it stands for the job towards the shell.
#pragma once

// Runs mpirun's command line and passes signals on to its ranks. Exits with mpirun's status.
_Noreturn void cli_parent_run(char **command, int rank_count);
