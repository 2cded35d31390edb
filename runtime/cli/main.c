// The zlua executable.
#include <errno.h>
#include <lauxlib.h>
#include <limits.h>
#include <lualib.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/call.h"
#include "cli/job.h"
#include "cli/launch.h"
#include "cli/link.h"
#include "cli/options.h"
#include "cli/repl.h"
#include "cli/signals.h"
#include "zlua.h"

typedef struct invocation {
  cli_options options;
  cli_origin origin;
} invocation;

static void check(lua_State *L, int status) {
  if (status == LUA_OK) return;
  const char *message = lua_tostring(L, -1);
  cli_job_fail(L, EXIT_FAILURE, message ? message : "(the error has no message)");
}

static void run_text(lua_State *L, const char *text, const char *name) {
  check(L, luaL_loadbuffer(L, text, strlen(text), name));
  check(L, cli_call(L, 0, 0));
}

static void require_module(lua_State *L, const char *name) {
  lua_getglobal(L, "require");
  lua_pushstring(L, name);
  check(L, cli_call(L, 1, 0));
}

// os.exit, which has to take the other ranks into account.
static int exit_job(lua_State *L) {
  lua_Integer status = lua_isboolean(L, 1) ? !lua_toboolean(L, 1) : luaL_optinteger(L, 1, 0);
  // Only the low byte reaches the shell, and 256 must not read as success.
  cli_job_exit(L, (uint8_t)status ? (uint8_t)status : status != 0);
  return 0;
}

static void open_libraries(lua_State *L) {
  luaL_openlibs(L);
  lua_getglobal(L, "os");
  lua_pushcfunction(L, exit_job);
  lua_setfield(L, -2, "exit");
  lua_pop(L, 1);
  const zl_host host = {.size = sizeof host,
                        .communicator = cli_job_communicator(),
                        .owns_process = true,
                        .notify = cli_job_notify,
                        .wants_stop = cli_wants_stop};
  if (!zl_open(L, &host)) cli_job_fail(L, EXIT_FAILURE, zl_last_error());
}

// Returns the path of the script called `name`, which the stack keeps alive.
static const char *find_script(lua_State *L, const char *name) {
  const char *extension = strrchr(name, '.');
  if (name[0] == '/' || access(name, F_OK) == 0 || !extension || strcmp(extension, ".lua") != 0)
    return name;
  check(L, luaL_loadstring(L, "return require('zlua.native').shipped('scripts/' .. ...)"));
  lua_pushstring(L, name);
  check(L, cli_call(L, 1, 1));
  return lua_isnil(L, -1) ? name : lua_tostring(L, -1);
}

static void search_beside(lua_State *L, const char *script) {
  char folder[PATH_MAX];
  if (!realpath(script, folder)) return;
  *strrchr(folder, '/') = '\0';
  if (strpbrk(folder, LUA_PATHSEP LUA_PATH_MARK)) return; // package.path cannot spell these
  lua_getglobal(L, "package");
  lua_pushfstring(L, "%s/?.lua;%s/?/init.lua;", folder, folder);
  lua_getfield(L, -2, "path");
  lua_concat(L, 2);
  lua_setfield(L, -2, "path");
  lua_pop(L, 1);
}

static void set_arg(lua_State *L, const cli_options *options, const char *script) {
  lua_newtable(L);
  for (int i = 0; i < options->argc; i++) {
    lua_pushstring(L, script && i == options->script ? script : options->argv[i]);
    lua_rawseti(L, -2, i - options->script);
  }
  lua_setglobal(L, "arg");
}

static void run_lua_init(lua_State *L) {
  const char *init = getenv("LUA_INIT");
  if (!init) return;
  if (init[0] == '@') {
    check(L, luaL_loadfile(L, init + 1));
    check(L, cli_call(L, 0, 0));
  } else {
    run_text(L, init, "=LUA_INIT");
  }
}

// A missing name with no extension was more likely meant as a command.
static void check_exists(lua_State *L, const char *script) {
  if (strpbrk(script, "./") || access(script, F_OK) == 0) return;
  const char *format = "there is no file or command '%s'; see 'zlua --help'";
  cli_job_fail(L, EXIT_FAILURE, lua_pushfstring(L, format, script));
}

// Runs the file, or standard input if it is NULL.
static void run_script(lua_State *L, const cli_options *options, const char *script) {
  if (script) check_exists(L, script);
  check(L, script ? luaL_loadfile(L, script) : cli_load_stdin(L));
  int count = 0;
  for (int i = options->script + 1; i < options->argc; i++, count++) {
    luaL_checkstack(L, 2, "too many arguments");
    lua_pushstring(L, options->argv[i]);
  }
  check(L, cli_call(L, count, 0));
}

// A file of that name comes first, but many projects have a folder called test.
static bool is_command(const char *name) {
  struct stat file;
  if (stat(name, &file) == 0 && !S_ISDIR(file.st_mode)) return false;
  return strcmp(name, "test") == 0 || strcmp(name, "doctor") == 0;
}

// Exits with the status that the command returns.
static void run_command(lua_State *L, const cli_options *options) {
  lua_pushcfunction(L, exit_job);
  lua_getglobal(L, "require");
  lua_pushfstring(L, "zlua.commands.%s", options->argv[options->script]);
  check(L, cli_call(L, 1, 1));
  lua_newtable(L);
  for (int i = options->script + 1; i < options->argc; i++) {
    lua_pushstring(L, options->argv[i]);
    lua_rawseti(L, -2, i - options->script);
  }
  check(L, cli_call(L, 1, 1));
  lua_call(L, 1, 0);
}

static int run(lua_State *L) {
  const invocation *invoked = lua_touserdata(L, 1);
  const cli_options *options = &invoked->options;
  bool has_script = options->script < options->argc;
  bool has_work = has_script || options->has_statement || options->interactive;

  open_libraries(L);
  if (options->wants_version) {
    run_text(L, "os.exit(require 'zlua.commands.doctor' { '--brief' })", "=--version");
  }
  const char *script = NULL;
  bool has_command = has_script && is_command(options->argv[options->script]);
  if (has_script && !has_command && !options->script_is_stdin) {
    script = find_script(L, options->argv[options->script]);
    search_beside(L, script);
  }
  set_arg(L, options, script);
  run_lua_init(L);
  for (int i = 0; i < options->action_count; i++) {
    const cli_action *action = &options->actions[i];
    if (action->flag == 'e') {
      run_text(L, action->text, "=(command line)");
    } else {
      require_module(L, action->text);
    }
  }
  if (has_command) run_command(L, options);
  if (has_script || (!has_work && !invoked->origin.has_user)) run_script(L, options, script);
  if (options->interactive || (!has_work && invoked->origin.has_user)) cli_repl(L);
  return 0;
}

// Each task would otherwise do all the work as rank 0 of 1, and write the same files.
static void check_joined(const invocation *invoked) {
  if (invoked->origin.tasks <= 1 || cli_job_size() > 1 || invoked->options.wants_version) return;
  char message[160];
  snprintf(message, sizeof message,
           "Slurm started %d tasks, but MPI cannot join them into one job; use srun --mpi=pmix",
           invoked->origin.tasks);
  cli_job_fail(NULL, EXIT_FAILURE, message);
}

int main(int argc, char **argv) {
  static invocation invoked;
  program_invocation_short_name = "zlua";
  // Whole lines, at once: ranks share the user's output, and a pipe may be feeding a log.
  setvbuf(stdout, NULL, _IOLBF, 0);
  cli_survive_file_limit();
  invoked.origin = cli_find_origin(argc, argv);
  cli_parse_options(&invoked.options, argc, argv);
  if (invoked.options.ranks && !invoked.origin.launcher) {
    cli_launch(&invoked.options, &invoked.origin);
  }
  if (invoked.origin.is_rank) cli_job_start();
  check_joined(&invoked);
  if (invoked.origin.launcher) cli_link_join(invoked.origin.launcher, cli_job_rank() == 0);

  lua_State *L = luaL_newstate();
  if (!L) cli_job_fail(NULL, EXIT_FAILURE, "out of memory");
  check(L, lua_cpcall(L, run, &invoked));
  cli_job_finish(L);
}
