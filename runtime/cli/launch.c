#include "cli/launch.h"

#include <err.h>
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "cli/link.h"
#include "cli/parent.h"

// Set for the ranks of `zlua -n`, whose own standard input is never a terminal.
#define INPUT_VARIABLE "ZLUA_LAUNCH_INPUT"
#define TERMINAL_VARIABLE "ZLUA_TERMINAL"

// mpirun takes ":" and "--mca" for itself even after the program's name, so each argument travels
// behind this character.
#define ARGUMENT_GUARD '+'

static char *format_number(const char *prefix, int number) {
  char *text;
  if (asprintf(&text, "%s%d", prefix, number) < 0) errx(EXIT_FAILURE, "out of memory");
  return text;
}

static void publish_terminal_width(void) {
  struct winsize size;
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0) return;
  char *width = format_number("", size.ws_col ? size.ws_col : 80);
  setenv(TERMINAL_VARIABLE, width, 1);
  free(width);
}

// A batch script has SLURM_NTASKS too, but only the tasks of a step have this variable. Under
// mpirun they are its daemons, and under `srun --pty` one is a shell in which the user starts what
// they like.
static int count_tasks(void) {
  const char *count = getenv("SLURM_STEP_NUM_TASKS");
  if (!count || getenv("OMPI_COMM_WORLD_SIZE") || getenv("SLURM_PTY_PORT")) return 1;
  return (int)strtol(count, NULL, 10);
}

cli_origin cli_find_origin(int argc, char **argv) {
  const char *input = getenv(INPUT_VARIABLE);
  if (input) {
    cli_origin origin = {.is_rank = true, .launcher = cli_link_take_address()};
    origin.has_user = strcmp(input, "terminal") == 0;
    unsetenv(INPUT_VARIABLE);
    for (int i = 1; i < argc; i++) argv[i] += argv[i][0] == ARGUMENT_GUARD;
    return origin;
  }
  bool is_rank = getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_RANK");
  unsetenv(TERMINAL_VARIABLE);
  if (!is_rank) publish_terminal_width();
  return (cli_origin){
      .is_rank = is_rank, .tasks = count_tasks(), .has_user = is_rank || isatty(STDIN_FILENO)};
}

static int count_cores(void) {
  cpu_set_t mask;
  return sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : 1;
}

// Open MPI 5 can stand in for 4 under a program that was built with it, so the header cannot tell.
static bool is_before_open_mpi_5(void) {
  static const char name[] = "Open MPI v";
  char version[MPI_MAX_LIBRARY_VERSION_STRING] = "";
  int length;
  MPI_Get_library_version(version, &length);
  return strncmp(version, name, strlen(name)) == 0 && strtol(version + strlen(name), NULL, 10) < 5;
}

// Open MPI's shared memory is in files, and an mpirun that cannot make them may never exit.
static void check_file_limit(void) {
  enum { SEGMENT_MIB = 4 };
  struct rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur <= (rlim_t)SEGMENT_MIB << 20)
    errx(EXIT_FAILURE, "-n needs files of more than %d MiB for Open MPI; raise ulimit -f",
         SEGMENT_MIB);
}

void cli_launch(const cli_options *options, const cli_origin *origin) {
  if (origin->is_rank) errx(EXIT_FAILURE, "-n starts mpirun itself: use one or the other");
  check_file_limit();
  setenv(INPUT_VARIABLE, origin->has_user ? "terminal" : "file", 1);
  // One host needs shared memory only, and looking for networks slows every start.
  setenv("OMPI_MCA_pml", "ob1", 0);
  setenv("OMPI_MCA_btl", "self,vader", 0);
  // Otherwise mpirun sleeps for a second or two before it stops a failed job.
  setenv("OMPI_MCA_odls_base_sigkill_timeout", "0", 0);
  // With epoll, mpirun's event library sometimes warns of closed sockets as a job is stopped.
  // Without it, version 5 may never end a failed job.
  if (is_before_open_mpi_5()) setenv("EVENT_NOEPOLL", "1", 0);

  char *self = realpath("/proc/self/exe", NULL);
  if (!self) err(EXIT_FAILURE, "cannot find its own executable");
  // Unbound ranks share our affinity mask, which the library divides among them. Told the true
  // number of cores, Open MPI yields while it waits if there are more ranks than that.
  char *host = format_number("localhost:", count_cores());
  char *ranks = format_number("", options->ranks);
  // clang-format off
  char *launcher[] = {
      "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--host", host,
      "-n", ranks, self,
  };
  // clang-format on
  size_t count = sizeof launcher / sizeof *launcher;
  char **command = calloc(count + (size_t)options->argc, sizeof *command);
  if (!command) errx(EXIT_FAILURE, "out of memory");
  memcpy(command, launcher, sizeof launcher);
  for (int i = 1; i < options->argc; i++) {
    if (asprintf(&command[count++], "%c%s", ARGUMENT_GUARD, options->argv[i]) < 0) {
      errx(EXIT_FAILURE, "out of memory");
    }
  }
  cli_parent_run(command, options->ranks);
}
