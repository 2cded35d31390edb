// Handlers do all the work here, so that the main line is free to wait for anything.
#include "cli/parent.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/link.h"
#include "cli/options.h"
#include "cli/signals.h"

// The one signal left open to mpirun, which answers it by killing the ranks and tidying up.
#define ABORT_SIGNAL SIGHUP

static struct {
  pid_t mpirun;
  pid_t ranks[CLI_MAX_RANKS];
  int rank_count;
  volatile sig_atomic_t joined;
  volatile sig_atomic_t ended_by; // a signal, or 0
} parent;

static void signal_ranks(int number) {
  for (int i = 0; i < parent.joined; i++) kill(parent.ranks[i], number);
}

static void end_job(int number) {
  if (parent.ended_by) return; // told twice, mpirun leaves without its ranks
  parent.ended_by = number;
  kill(parent.mpirun, ABORT_SIGNAL);
}

static void follow_mpirun(void) {
  int status;
  if (waitpid(parent.mpirun, &status, WNOHANG) != parent.mpirun) return;
  if (parent.ended_by) cli_die_by(parent.ended_by);
  cli_editor_abandon();
  _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

static void suspend(void) {
  signal_ranks(SIGSTOP);
  struct sigaction handler;
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGTSTP);
  sigaction(SIGTSTP, &(struct sigaction){.sa_handler = SIG_DFL}, &handler);
  raise(SIGTSTP);
  sigprocmask(SIG_UNBLOCK, &set, NULL); // returns once the shell has resumed the job
  sigaction(SIGTSTP, &handler, NULL);
  signal_ranks(SIGCONT);
}

static void on_signal(int number, siginfo_t *info, void *context) {
  (void)context;
  int saved_errno = errno;
  if (number == SIGCHLD) {
    follow_mpirun();
  } else if (number == SIGTSTP) {
    suspend();
  } else if (number == CLI_END_SIGNAL) {
    end_job(info->si_code == SI_QUEUE ? info->si_value.sival_int : number);
  } else if (parent.joined < parent.rank_count) {
    end_job(number);
  } else {
    signal_ranks(number);
  }
  errno = saved_errno;
}

static const int handled[] = {SIGINT, SIGTERM, SIGUSR1, SIGTSTP, CLI_END_SIGNAL, SIGCHLD};

// mpirun would answer most signals by killing the ranks, whether they come from the terminal or
// from a scheduler that signals every process. It keeps the mask that it inherits, and clears it
// for the ranks.
static _Noreturn void become_mpirun(char **command, sigset_t blocked, pid_t launcher) {
  sigdelset(&blocked, SIGCHLD);
  sigaddset(&blocked, SIGCONT);
  sigaddset(&blocked, SIGQUIT);
  sigprocmask(SIG_SETMASK, &blocked, NULL);
  signal(ABORT_SIGNAL, SIG_DFL);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO); // rank 0 gets ours directly
  prctl(PR_SET_PDEATHSIG, ABORT_SIGNAL);
  if (getppid() == launcher) execvp(command[0], command);
  warn("-n needs Open MPI's mpirun");
  _exit(EXIT_FAILURE);
}

void cli_parent_run(char **command, int rank_count) {
  enum { HANDLED_COUNT = sizeof handled / sizeof *handled };
  struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_RESTART};
  sigemptyset(&action.sa_mask);
  for (int i = 0; i < HANDLED_COUNT; i++) sigaddset(&action.sa_mask, handled[i]);
  sigprocmask(SIG_BLOCK, &action.sa_mask, NULL);
  for (int i = 0; i < HANDLED_COUNT; i++) sigaction(handled[i], &action, NULL);

  int listener = cli_link_listen();
  pid_t self = getpid();
  parent.rank_count = rank_count;
  parent.mpirun = fork();
  if (parent.mpirun < 0) err(EXIT_FAILURE, "cannot start mpirun");
  if (parent.mpirun == 0) become_mpirun(command, action.sa_mask, self);
  sigprocmask(SIG_UNBLOCK, &action.sa_mask, NULL);

  int reader = -1;
  // A rank may be running its script the moment that the last has its files, so it counts first.
  while (parent.joined < rank_count) {
    int link = cli_link_accept(listener, &parent.ranks[parent.joined]);
    parent.joined++;
    if (cli_link_welcome(link)) {
      reader = link;
    } else {
      close(link);
    }
  }
  close(listener);
  if (reader >= 0) cli_link_serve(reader);
  for (;;) pause();
}
