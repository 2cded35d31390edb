#include "cli/editor.h"

#include <dlfcn.h>
#include <err.h>
#include <histedit.h>
#include <limits.h>
#include <locale.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

enum { HISTORY_LINES = 1000 };

// Loaded on first use, since most runs have no prompt and a memory budget counts every library.
static struct {
  __typeof__(el_init) *init;
  __typeof__(el_set) *set;
  __typeof__(el_source) *source;
  __typeof__(el_resize) *resize;
  __typeof__(el_gets) *gets;
  __typeof__(el_line) *line;
  __typeof__(el_insertstr) *insert;
  __typeof__(history_init) *history_init;
  __typeof__(history) *history;
} libedit;

// A process has one terminal, so it has one editor.
static struct {
  EditLine *lines;
  History *history;
  char history_path[PATH_MAX];
  struct termios settings; // as they were before this line
  volatile sig_atomic_t is_editing;
  const char *prompt;
  cli_completer *complete;
  void *context;
  int ending; // SIGINT or SIGTSTP, if that signal's key ended the line
} editor;

static void load_libedit(void) {
  const struct {
    const char *name;
    void *pointer;
  } functions[] = {
      {"el_init", &libedit.init},        {"el_set", &libedit.set},
      {"el_source", &libedit.source},    {"el_resize", &libedit.resize},
      {"el_gets", &libedit.gets},        {"el_line", &libedit.line},
      {"el_insertstr", &libedit.insert}, {"history_init", &libedit.history_init},
      {"history", &libedit.history},
  };
  void *library = dlopen("libedit.so.2", RTLD_LAZY); // Debian's name for it
  if (!library) library = dlopen("libedit.so.0", RTLD_LAZY);
  for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
    void *function = library ? dlsym(library, functions[i].name) : NULL;
    if (!function) errx(EXIT_FAILURE, "the prompt needs libedit: %s", dlerror());
    memcpy(functions[i].pointer, &function, sizeof function);
  }
}

// Where the folder cannot be made, history lasts as long as the process.
static void find_history(void) {
  const char *state = getenv("XDG_STATE_HOME"), *home = getenv("HOME");
  char *path = editor.history_path;
  if (state && state[0] == '/') {
    snprintf(path, PATH_MAX, "%s/zlua/history", state);
  } else if (home) {
    snprintf(path, PATH_MAX, "%s/.local/state/zlua/history", home);
  }
  for (char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    mkdir(path, S_IRWXU);
    *slash = '/';
  }
}

static void remember(const char *line) {
  HistEvent event;
  if (!line[strspn(line, " \t")]) return;
  // Another prompt may have added to the file meanwhile.
  if (access(editor.history_path, R_OK | W_OK) == 0) {
    libedit.history(editor.history, &event, H_CLEAR);
    libedit.history(editor.history, &event, H_LOAD, editor.history_path);
  }
  libedit.history(editor.history, &event, H_ENTER, line);
  libedit.history(editor.history, &event, H_SAVE, editor.history_path);
}

static const char *get_prompt(EditLine *lines) {
  (void)lines;
  return editor.prompt;
}

static unsigned char on_tab(EditLine *lines, int key) {
  (void)key;
  const LineInfo *line = libedit.line(lines);
  char *before = strndup(line->buffer, (size_t)(line->cursor - line->buffer));
  char *answer = before ? editor.complete(editor.context, before) : NULL;
  char *listing = answer ? strchr(answer, '\n') : NULL;
  unsigned char action = CC_ERROR;
  if (listing && listing != answer) {
    *listing = '\0';
    libedit.insert(lines, answer);
    action = CC_REFRESH;
  } else if (listing && listing[1]) {
    puts(listing);
    action = CC_REDISPLAY;
  }
  free(before);
  free(answer);
  return action;
}

// Ctrl-C and Ctrl-Z are keys while a line is edited, so that no handler meets a raw terminal.
static unsigned char on_signal_key(EditLine *lines, int key) {
  (void)lines;
  editor.ending = key == CTRL('C') ? SIGINT : SIGTSTP;
  fputs(key == CTRL('C') ? "^C\n" : "^Z", stdout);
  return CC_EOF;
}

static void open_editor(void) {
  load_libedit();
  setlocale(LC_CTYPE, "C.UTF-8"); // in the C locale, libedit drops whatever is not ASCII
  EditLine *lines = editor.lines = libedit.init("zlua", stdin, stdout, stderr);
  editor.history = libedit.history_init();
  if (!lines || !editor.history) errx(EXIT_FAILURE, "out of memory");
  HistEvent event;
  find_history();
  libedit.history(editor.history, &event, H_SETSIZE, HISTORY_LINES);
  libedit.history(editor.history, &event, H_SETUNIQUE, 1);
  libedit.history(editor.history, &event, H_LOAD, editor.history_path);
  libedit.set(lines, EL_HIST, libedit.history, editor.history);
  libedit.set(lines, EL_PROMPT, get_prompt);
  libedit.set(lines, EL_EDITOR, "emacs");
  libedit.set(lines, EL_BIND, "^R", "em-inc-search-prev", NULL);
  libedit.set(lines, EL_BIND, "^W", "ed-delete-prev-word", NULL);
  libedit.source(lines, NULL); // before the keys below, which a change to vi's would unbind
  libedit.set(lines, EL_SETTY, "-d", "-isig", NULL);
  libedit.set(lines, EL_ADDFN, "zlua-complete", "Complete a name", on_tab);
  libedit.set(lines, EL_ADDFN, "zlua-signal", "Cancel or suspend", on_signal_key);
  libedit.set(lines, EL_BIND, "^I", "zlua-complete", NULL);
  libedit.set(lines, EL_BIND, "^C", "zlua-signal", NULL);
  libedit.set(lines, EL_BIND, "^Z", "zlua-signal", NULL);
}

static const char *edit(void) {
  editor.ending = 0;
  tcdrain(STDIN_FILENO); // a background job stops here, before it has seen the shell's settings
  tcgetattr(STDIN_FILENO, &editor.settings);
  if (!editor.lines) open_editor();
  libedit.resize(editor.lines);
  editor.is_editing = true;
  int count;
  const char *line = libedit.gets(editor.lines, &count);
  editor.is_editing = false;
  return line;
}

void cli_editor_abandon(void) {
  if (editor.is_editing) tcsetattr(STDIN_FILENO, TCSANOW, &editor.settings);
}

static cli_text read_plain(const char *prompt) {
  fputs(prompt, stdout);
  fflush(stdout);
  char *line = NULL;
  size_t capacity = 0;
  ssize_t size = getline(&line, &capacity, stdin);
  if (size >= 0) return (cli_text){CLI_LINE, (size_t)size, line};
  free(line);
  return (cli_text){CLI_END, 0, NULL};
}

cli_text cli_editor_read(const char *prompt, cli_completer *complete, void *context) {
  if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO)) return read_plain(prompt);
  editor.prompt = prompt;
  editor.complete = complete;
  editor.context = context;
  const char *line = edit();
  for (; editor.ending == SIGTSTP; line = edit()) {
    fflush(stdout);
    kill(0, SIGTSTP);
  }
  if (editor.ending) return (cli_text){CLI_CANCELLED, 0, NULL};
  char *copy = line ? strndup(line, strcspn(line, "\n")) : NULL;
  if (!copy) return (cli_text){CLI_END, 0, NULL};
  remember(copy);
  return (cli_text){CLI_LINE, strlen(copy), copy};
}
