// The ranks of this job, as the executable sees them: starting, sharing input, and ending. A
// process that no launcher started is a job of one rank, and never touches MPI.
#pragma once

#include <lua.h>
#include <stdbool.h>

void cli_job_start(void);
int cli_job_rank(void);
int cli_job_size(void);
// For zl_host.
const void *cli_job_communicator(void);

// Replaces the string on top of each rank's stack with the root's.
void cli_job_share(lua_State *L, int root);

// Each rank offers a number, without waiting. All must learn the greatest before they offer again.
void cli_job_offer(double number);
// Returns false if some rank has still not offered after that many seconds.
bool cli_job_greatest(double seconds, double *number);

// Closes L and ends this rank successfully, once the others have finished too.
_Noreturn void cli_job_finish(lua_State *L);

// Ends the whole job. One of the ranks that fail together prints its message, which may be NULL.
_Noreturn void cli_job_fail(lua_State *L, int status, const char *message);

// For zl_host. Prints the text, or if it is fatal, ends the job with it unless the main thread
// does so within a few seconds.
void cli_job_notify(void *context, const char *text, int kind);

// Finishes or fails by `status`. Returns only to a finalizer that runs while L is being closed,
// whose status is kept for the end.
void cli_job_exit(lua_State *L, int status);
