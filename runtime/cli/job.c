#include "cli/job.h"

#include <dlfcn.h>
#include <err.h>
#include <math.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>

#include "cli/printable.h"
#include "zlua.h"

enum {
  NOTICE_SECONDS = 1,    // how long a failed rank listens for other failures
  REPORTER_SECONDS = 5,  // how long it then leaves the first of them to end the job
  FATAL_SECONDS = 3,     // how long the main thread has to meet a fatal notice as an error
  ABORT_SECONDS = 10,    // how long failing may take in all, since a peer may be unreachable
  FINALIZE_SECONDS = 60, // and finishing, once every rank has said that it is leaving
  POLL_MICROSECONDS = 2000,
};

// A process has one MPI, so it has one job.
static struct {
  bool started;
  bool closing;
  int closing_status;
  int rank;
  int size;
  MPI_Comm comm;
  MPI_Request offers;
  double offer;
  atomic_bool failing;
  int last_status;                  // for the alarm to exit with
  const char *_Atomic last_message; // and to print, if nobody has yet
} job = {.size = 1};

#ifdef __SANITIZE_ADDRESS__
// Open MPI leaks from plug-ins that it has unloaded by then, which no suppression can name.
ZL_API int __lsan_is_turned_off(void) {
  return job.started;
}
#endif

void cli_job_start(void) {
  unsetenv("EVENT_NOEPOLL"); // meant for mpirun; a rank of Open MPI 5 cannot start with it
  int provided;
  MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
  job.started = true;
  MPI_Comm_dup(MPI_COMM_WORLD, &job.comm);
  MPI_Comm_rank(job.comm, &job.rank);
  MPI_Comm_size(job.comm, &job.size);
  if (provided < MPI_THREAD_MULTIPLE) {
    cli_job_fail(NULL, EXIT_FAILURE, "this MPI was built without MPI_THREAD_MULTIPLE");
  }
}

const void *cli_job_communicator(void) {
  return job.started ? &job.comm : NULL;
}

int cli_job_size(void) {
  return job.size;
}

int cli_job_rank(void) {
  return job.rank;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

// Unlike sleep, it is not cut short by a signal.
static void rest(int seconds) {
  struct timespec left = {.tv_sec = seconds};
  while (nanosleep(&left, &left) != 0) continue;
}

// Sleeps where MPI_Wait would spin, since the wait may be for a person.
static bool await(MPI_Request *request, double deadline) {
  for (;;) {
    int done;
    MPI_Test(request, &done, MPI_STATUS_IGNORE);
    if (done) return true;
    if (now() > deadline) return false;
    usleep(POLL_MICROSECONDS);
  }
}

void cli_job_share(lua_State *L, int root) {
  if (job.size == 1) return;
  int size = (int)lua_objlen(L, -1); // Lua's strings stay below 2 GiB
  MPI_Request request;
  MPI_Ibcast(&size, 1, MPI_INT, root, job.comm, &request);
  await(&request, INFINITY);
  char *text = job.rank == root ? (char *)lua_tostring(L, -1) : lua_newuserdata(L, (size_t)size);
  MPI_Bcast(text, size, MPI_CHAR, root, job.comm);
  if (job.rank == root) return;
  lua_pushlstring(L, text, (size_t)size);
  lua_replace(L, -3);
  lua_pop(L, 1);
}

void cli_job_offer(double number) {
  job.offer = number;
  MPI_Iallreduce(MPI_IN_PLACE, &job.offer, 1, MPI_DOUBLE, MPI_MAX, job.comm, &job.offers);
}

bool cli_job_greatest(double seconds, double *number) {
  if (!await(&job.offers, now() + seconds)) return false;
  *number = job.offer;
  return true;
}

// Covers the first line only, since tracebacks hold addresses that differ between ranks.
static uint64_t hash_error(const char *message, int status) {
  return XXH64(message, strcspn(message, "\n"), (uint64_t)status);
}

static void on_alarm(int number) {
  (void)number;
  char *message = (char *)job.last_message;
  if (message) {
    struct iovec line[] = {{"zlua: ", 6}, {message, strlen(message)}, {"\n", 1}};
    (void)!writev(STDERR_FILENO, line, 3);
  }
  _exit(job.last_status);
}

// MPI may wait for ever on a host that has gone.
static void exit_within(int seconds, int status, const char *message) {
  job.last_status = status;
  job.last_message = message;
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm}, NULL);
  alarm((unsigned)seconds);
}

static void close_state(lua_State *L) {
  job.closing = true;
  if (L) lua_close(L);
}

void cli_job_finish(lua_State *L) {
  if (zl_close(L)) cli_job_fail(L, EXIT_FAILURE, zl_last_error());
  close_state(L);
  if (job.started) {
    fflush(NULL);
    exit_within(FINALIZE_SECONDS, EXIT_FAILURE, "this rank has finished, but MPI cannot end");
    MPI_Finalize();
    alarm(0);
  }
  if (fflush(stdout) != 0 || ferror(stdout)) errx(EXIT_FAILURE, "cannot write to standard output");
  exit(job.closing_status);
}

// What a failed rank tells the others. Those that have not failed never read it.
typedef struct notice {
  double time;
  uint64_t hash; // of the message and the status
  int rank;
  bool has_message;
} notice;

// The earliest failure is the likeliest cause of the rest, but a bare exit explains nothing.
static bool reports_before(const notice *a, const notice *b) {
  if (a->has_message != b->has_message) return a->has_message;
  return a->time != b->time ? a->time < b->time : a->rank < b->rank;
}

// Returns whether this rank is the one to report, and whether every rank failed in the same way.
static bool elect_reporter(int status, const char *message, bool *unanimous) {
  static notice own, other; // requests that never finish still point at these
  own = (notice){.time = now(), .rank = job.rank, .has_message = message != NULL};
  own.hash = hash_error(message ? message : "", status);
  MPI_Request request;
  for (int rank = 0; rank < job.size; rank++) {
    if (rank == job.rank) continue;
    MPI_Isend(&own, sizeof own, MPI_BYTE, rank, 0, job.comm, &request);
    MPI_Request_free(&request);
  }
  bool is_reporter = true;
  int alike = 1;
  for (int heard = 1; heard < job.size; heard++) {
    MPI_Irecv(&other, sizeof other, MPI_BYTE, MPI_ANY_SOURCE, 0, job.comm, &request);
    if (!await(&request, own.time + NOTICE_SECONDS)) break;
    if (reports_before(&other, &own)) is_reporter = false;
    alike += other.hash == own.hash;
  }
  *unanimous = alike == job.size;
  return is_reporter;
}

static int show_no_help(const char *file, const char *topic, int is_error, ...) {
  (void)file, (void)topic, (void)is_error;
  return 0;
}

// Open MPI's banner would bury the message. Its own switch for that has to be set from the start,
// and would hide the reasons for a failed MPI_Init too.
static void silence_abort_banner(void) {
  int (**show_help)(const char *, const char *, int, ...) = dlsym(RTLD_DEFAULT, "opal_show_help");
  if (show_help) *show_help = show_no_help;
}

// Returns if MPI was never started. Of two threads that fail, the second waits for the end.
static void report_and_abort(int status, const char *raw_message) {
  char *printable = raw_message ? cli_printable(raw_message) : NULL;
  const char *message = raw_message && !printable ? "out of memory" : printable;
  if (job.started) {
    while (atomic_exchange(&job.failing, true)) pause();
    exit_within(ABORT_SECONDS, status, message);
  }
  bool unanimous = true;
  if (job.size > 1 && !elect_reporter(status, message, &unanimous)) {
    // The reporter ends the job meanwhile. If it cannot, this rank speaks after all.
    rest(REPORTER_SECONDS);
  }
  job.last_message = NULL;
  // One write each, which other ranks cannot split.
  if (message && unanimous) {
    fprintf(stderr, "zlua: %s\n", message);
  } else if (message) {
    fprintf(stderr, "zlua: rank %d: %s\n", job.rank, message);
  } else if (!unanimous) {
    fprintf(stderr, "zlua: rank %d exited with status %d\n", job.rank, status);
  }
  if (job.started) {
    silence_abort_banner();
    MPI_Abort(MPI_COMM_WORLD, status);
  }
  free(printable);
}

void cli_job_fail(lua_State *L, int status, const char *message) {
  fflush(NULL);
  report_and_abort(status, message);
  close_state(L);
  exit(status);
}

static _Noreturn void *fail_later(void *message) {
  rest(FATAL_SECONDS);
  report_and_abort(EXIT_FAILURE, message);
  _exit(EXIT_FAILURE);
}

static void show_notice(const char *raw_text, int kind) {
  char *text = cli_printable(raw_text);
  if (!text) return;
  if (kind != ZL_NOTICE_PROGRESS) {
    if (!job.failing) fprintf(stderr, "zlua: %s\n", text);
  } else if (getenv("ZLUA_TERMINAL")) {
    fprintf(stderr, "\r\033[K%s", text);
  } else if (*text) {
    fprintf(stderr, "%s\n", text);
  }
  free(text);
}

void cli_job_notify(void *context, const char *text, int kind) {
  (void)context;
  if (kind != ZL_NOTICE_FATAL) {
    show_notice(text, kind);
    return;
  }
  // The caller may have yet to fail the collective that the main thread is in.
  char *copy = strdup(text);
  pthread_t thread;
  if (!copy || pthread_create(&thread, NULL, fail_later, copy) != 0) fail_later((char *)text);
  pthread_detach(thread);
}

void cli_job_exit(lua_State *L, int status) {
  if (job.closing) {
    if (status != 0) job.closing_status = status;
  } else if (status == 0) {
    cli_job_finish(L);
  } else {
    cli_job_fail(L, status, NULL);
  }
}
