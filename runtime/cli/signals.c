#include "cli/signals.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#include "cli/editor.h"
#include "cli/job.h"

enum { MOST_INTERRUPTS = 2 };

// Handlers run on any thread.
static struct {
  pid_t launcher;
  atomic_bool is_polled; // the script has asked
  atomic_bool wants_stop;
  atomic_int presses; // of Ctrl-C, that asked for a stop
  void (*_Atomic interrupt)(void);
  atomic_int interrupts;
} signals;

void cli_die_by(int number) {
  cli_editor_abandon();
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, number);
  signal(number, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &set, NULL);
  raise(number);
  _exit(128 + number); // a container's first process is immune
}

static void say_once(const char *text) {
  if (cli_job_rank() == 0) (void)!write(STDERR_FILENO, text, strlen(text));
}

static void on_signal(int number, siginfo_t *info, void *context) {
  (void)context;
  int saved_errno = errno;
  bool is_passed_on = signals.launcher && info->si_pid == signals.launcher;
  // A scheduler may signal the launcher and the ranks together, which is one press and not two.
  bool is_press = number == SIGINT && (is_passed_on || !signals.launcher);
  void (*interrupt)(void) = signals.interrupt;
  if (signals.is_polled && !(is_press && signals.presses++ > 0)) {
    signals.wants_stop = true;
    if (is_press) say_once("\nzlua: stopping; a second Ctrl-C exits at once\n");
  } else if (is_press && interrupt && signals.interrupts++ < MOST_INTERRUPTS) {
    interrupt();
  } else if (is_passed_on) {
    sigqueue(signals.launcher, CLI_END_SIGNAL, (union sigval){.sival_int = number});
  } else {
    cli_die_by(number);
  }
  errno = saved_errno;
}

static void catch_signals(void) {
  struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_RESTART};
  sigaction(SIGINT, &action, NULL);
  sigaction(SIGTERM, &action, NULL);
  sigaction(SIGUSR1, &action, NULL);
}

// A reader such as `head` has had enough. If this rank died of it, mpirun would report a crash.
static void on_broken_pipe(int number) {
  if (sigqueue(signals.launcher, CLI_END_SIGNAL, (union sigval){.sival_int = number}) != 0) {
    cli_die_by(number);
  }
  for (;;) pause();
}

void cli_signals_follow(pid_t launcher) {
  signals.launcher = launcher;
  sigaction(SIGPIPE, &(struct sigaction){.sa_handler = on_broken_pipe}, NULL);
  catch_signals();
}

static void do_nothing(int number) {
  (void)number;
}

// Unlike SIG_IGN, a handler does not pass to the programs that a script starts.
void cli_survive_file_limit(void) {
  sigaction(SIGXFSZ, &(struct sigaction){.sa_handler = do_nothing, .sa_flags = SA_RESTART}, NULL);
}

void cli_signals_prompt(void (*interrupt)(void)) {
  signals.is_polled = signals.wants_stop = false;
  signals.presses = signals.interrupts = 0;
  signals.interrupt = interrupt;
  catch_signals();
}

int cli_signals_interrupts(void) {
  return signals.interrupts;
}

int cli_wants_stop(void *context) {
  (void)context;
  if (!atomic_exchange(&signals.is_polled, true)) catch_signals();
  return signals.wants_stop;
}
