// A host program for host_spec.lua, which runs one case of it at a time. A case that holds prints
// nothing, so anything that the library prints shows too.
#include <dirent.h>
#include <dlpack/dlpack.h>
#include <lauxlib.h>
#include <lualib.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "zlua.h"

static void expect(bool holds, const char *claim, int line) {
  if (holds) return;
  fprintf(stderr, "host.c:%d: %s\nthe last error: %s\n", line, claim, zl_last_error());
  _exit(1);
}

#define EXPECT(claim) expect(claim, #claim, __LINE__)
#define FAILS(failure, text) EXPECT((failure) && strstr(zl_last_error(), text))
#define RUN(L, source) EXPECT(zl_run_string(L, source, NULL, 0) == 0)
#define HOST(...) (&(zl_host){.size = sizeof(zl_host), __VA_ARGS__})

enum { MIB = 1 << 20 };

static const char *argument; // of the case
static _Atomic int deleted;

static void count_deletion(DLManagedTensor *tensor) {
  (void)tensor;
  deleted++;
}

#define FLOATS(values, ...)                                                                       \
  (&(DLManagedTensor){.dl_tensor = {.data = (values),                                             \
                                    .device = {kDLCPU, 0},                                        \
                                    .ndim = sizeof((int64_t[]){__VA_ARGS__}) / (sizeof(int64_t)), \
                                    .dtype = {kDLFloat, 32, 1},                                   \
                                    .shape = (int64_t[]){__VA_ARGS__}},                           \
                      .deleter = count_deletion})

static lua_State *open_with(lua_State *L, const zl_host *host) {
  L = zl_open(L, host);
  EXPECT(L != NULL);
  RUN(L,
      "z = require 'zlua'\n"
      "local init = os.getenv('LUA_INIT')\n" // by which the specs choose late streams or a GPU
      "assert(loadstring(init or ''))()\n"
      "function same(...) return ... end\n"
      "function pins() return require('zlua.native').census().pins end");
  return L;
}

static void evaluate(lua_State *L, const char *expression) {
  const char *define = "value = assert(loadstring('return ' .. ...))()";
  EXPECT(zl_run_string(L, define, &expression, 1) == 0);
  lua_getglobal(L, "value");
  RUN(L, "value = nil");
}

static double number(lua_State *L, const char *expression) {
  evaluate(L, expression);
  EXPECT(lua_isnumber(L, -1));
  const double value = lua_tonumber(L, -1);
  lua_pop(L, 1);
  return value;
}

static DLManagedTensor *take(lua_State *L, const char *expression) {
  evaluate(L, expression);
  DLManagedTensor *tensor = zl_take_tensor(L, -1);
  lua_pop(L, 1);
  return tensor;
}

static const float *floats_of(const DLManagedTensor *tensor) {
  EXPECT(tensor != NULL);
  return tensor->dl_tensor.data;
}

static void *run_deleter(void *tensor) {
  ((DLManagedTensor *)tensor)->deleter(tensor);
  return NULL;
}

static void delete_on_a_thread(DLManagedTensor *tensor) {
  pthread_t thread;
  EXPECT(pthread_create(&thread, NULL, run_deleter, tensor) == 0);
  pthread_join(thread, NULL);
}

static void scripts(void) {
  lua_State *L = open_with(NULL, NULL);
  const char *words[] = {"a b", "2"};
  EXPECT(!zl_run_string(L, "assert(... == 'a b' and arg[2] == '2' and #arg == 2)", words, 2));
  EXPECT(!zl_run_file(L, argument, words, 2));
  EXPECT(number(L, "from_file") == 2);
  FAILS(zl_run_file(L, "/no/such.lua", NULL, 0), "cannot open /no/such.lua");
  FAILS(zl_run_string(L, "x = = 1", NULL, 0), "(string):1: unexpected symbol");
  FAILS(zl_run_string(L, "z.ones(2, 3):matmul(z.ones(2, 3))", NULL, 0), "(string):1: matmul");
  EXPECT(strstr(zl_last_error(), "stack traceback"));
  FAILS(zl_run_string(L, "error({})", NULL, 0), "a table value");
  FAILS(zl_run_string(L, "local function f() return 1 + f() end f()", NULL, 0), "stack overflow");
  FAILS(zl_run_string(L, "os.exit(3)", NULL, 0), "exited with status 3");
  RUN(L, "os.exit(0) error('went on')");
  FAILS(zl_run_string(L, NULL, NULL, 0), "NULL");
  FAILS(zl_run_string(L, "", NULL, 1), "NULL");
  FAILS(zl_run_string(NULL, "", NULL, 0), "NULL");
  EXPECT(lua_gettop(L) == 0 && zl_close(L) == 0);
}

static void functions(void) {
  lua_State *L = open_with(NULL, NULL);
  RUN(L, "job = { step = function(x, by) return x * by, x:sum():item(), true end }");
  zl_value results[4];
  const zl_value arguments[] = {{.tensor = FLOATS(((float[]){1, 2, 3}), 3)}, {.number = 10}};
  EXPECT(!zl_call_function(L, "job.step", arguments, 2, results, 3) && deleted == 1);
  EXPECT(floats_of(results[0].tensor)[2] == 30 && results[1].number == 6);
  EXPECT(!results[1].tensor && results[2].number == 1);
  run_deleter(results[0].tensor);

  FAILS(zl_call_function(L, "job.step", arguments, 2, results, 4), "result 4 must be a tensor");
  EXPECT(deleted == 2 && !results[0].tensor && number(L, "pins()") == 0);
  FAILS(zl_call_function(L, "job.stop", arguments, 2, NULL, 0), "no global function 'job.stop'");
  FAILS(zl_call_function(L, "job.step", arguments, 1, NULL, 0), "nil");
  FAILS(zl_call_function(L, "job.step", arguments, 2, NULL, 1), "NULL");
  FAILS(zl_call_function(L, NULL, arguments, 2, NULL, 0), "no name");
  EXPECT(deleted == 6 && lua_gettop(L) == 0 && zl_close(L) == 0);
}

static void imports(void) {
  lua_State *L = open_with(NULL, NULL);
  float values[] = {0, 1, 2, 3, 4, 5, 6};
  DLManagedTensor *given = FLOATS(values, 3, 2);
  given->dl_tensor.strides = (int64_t[]){1, 3};
  given->dl_tensor.byte_offset = sizeof(float);
  EXPECT(!zl_push_tensor(L, given) && deleted == 1 && lua_gettop(L) == 1);
  lua_setglobal(L, "t");
  values[6] = 0;
  RUN(L, "assert(t:eq(z.tensor { { 1, 4 }, { 2, 5 }, { 3, 6 } }):sum():item() == 6)");
  EXPECT(!zl_push_tensor(L, FLOATS(NULL, 0, 2)));
  lua_pop(L, 1);

  const DLManagedTensor good = *given;
#define REFUSES(change, text) \
  *given = good;              \
  given->dl_tensor.change;    \
  FAILS(zl_push_tensor(L, given), text)
  REFUSES(dtype.bits = 64, "none of float32");
  REFUSES(ndim = 9, "not 9");
  REFUSES(shape = NULL, "no shape");
  REFUSES(shape = ((int64_t[]){-1, 2}), "negative size");
  REFUSES(shape = ((int64_t[]){INT64_MAX, 2}), "too large");
  REFUSES(strides = ((int64_t[]){-1, 3}), "negative stride");
  REFUSES(data = NULL, "NULL");
  REFUSES(byte_offset = 1, "aligned");
  REFUSES(device.device_type = kDLVulkan, "move it");
  FAILS(zl_push_tensor(L, NULL), "NULL");
  EXPECT(deleted == 11 && lua_gettop(L) == 0 && zl_close(L) == 0);
}

// Through its own exports, so that it needs no access to the device's memory.
static void round_trips(void) {
  const struct {
    const char *name;
    int code, bits;
  } types[] = {{"float32", kDLFloat, 32},
               {"float16", kDLFloat, 16},
               {"bfloat16", kDLBfloat, 16},
               {"int64", kDLInt, 64},
               {"bool", 6, 8}};
  lua_State *L = open_with(NULL, NULL);
  lua_State *other = open_with(NULL, NULL);
  const bool on_gpu = number(L, "z.machine().gpu and 1 or 0") == 1;
  EXPECT(on_gpu == (argument != NULL));
  const char *make = "t = z.tensor({ { 1, 0, 3 }, { 0, 5, 6 } }, { dtype = ... }):transpose(1, 2)";
  for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
    EXPECT(!zl_run_string(L, make, &types[i].name, 1));
    EXPECT(!zl_run_string(other, make, &types[i].name, 1));
    DLManagedTensor *lent = take(L, "t");
    const DLTensor *seen = &lent->dl_tensor;
    EXPECT(floats_of(lent) && seen->device.device_type == (on_gpu ? kDLCUDA : kDLCPU));
    EXPECT(seen->dtype.code == types[i].code && seen->dtype.bits == types[i].bits);
    EXPECT(seen->ndim == 2 && seen->shape[0] == 3 && seen->strides[1] == 3);
    EXPECT(number(L, "pins()") == 1 && !zl_push_tensor(other, lent) && number(L, "pins()") == 0);
    lua_setglobal(other, "u");
    RUN(other, "assert(u:dtype() == t:dtype() and u:eq(t):sum():item() == 6)");
  }
  EXPECT(!zl_push_tensor(other, FLOATS(((float[]){4, 5}), 2)));
  lua_setglobal(other, "u");
  EXPECT(number(other, "u:sum():item()") == 9);

  DLManagedTensor *survivor = take(L, "z.ones(5000) * 2");
  EXPECT(survivor && zl_close(L) == 0 && !zl_push_tensor(other, survivor));
  lua_setglobal(other, "u");
  EXPECT(number(other, "u:sum():item()") == 10000 && zl_close(other) == 0);
}

static void exports(void) {
  lua_State *L = open_with(NULL, HOST(.ram_budget = 5 * MIB, .spill_dir = argument));
  RUN(L, "t = z.ones(2 ^ 19) * 7");
  DLManagedTensor *first = take(L, "t");
  DLManagedTensor *second = take(L, "t:narrow(1, 3, 10)");
  EXPECT(floats_of(first)[0] == 7 && floats_of(second) == floats_of(first) + 2);
  run_deleter(second);
  RUN(L, "t:copy_(z.tensor(8))");
  EXPECT(floats_of(first)[1] == 8);
  RUN(L,
      "t = nil local kept = {} for i = 1, 8 do kept[i] = z.ones(2 ^ 18) end\n"
      "assert(z.memory.stats().evictions > 0)");
  const char *crowd = "z.ones(2 ^ 19):neg():sum():item()";
  FAILS(zl_run_string(L, crowd, NULL, 0), "budget of 5 MiB");
  EXPECT(floats_of(first)[(1 << 19) - 1] == 8);
  delete_on_a_thread(first);
  RUN(L, crowd);

  RUN(L, "layer = z.nn.Linear(3, 2) layer.bias:requires_grad(false):copy_(z.tensor { 4, 5 })");
  RUN(L, "z.shard(layer, { stage = 3 })");
  DLManagedTensor *bias = take(L, "layer.bias");
  EXPECT(floats_of(bias)[1] == 5);
  RUN(L, "x = z.ones(2):requires_grad(true) y = x:exp()");
  run_deleter(take(L, "y"));
  RUN(L, "y:sum():backward()"); // an export is not a write
  DLManagedTensor *empty = take(L, "z.zeros(0, 3)");
  EXPECT(!floats_of(empty) && empty->dl_tensor.shape[1] == 3);
  FAILS(!take(L, "5"), "must be a tensor");
  FAILS(!take(L, "z.init({ device = 'meta' }, function() return z.nn.Linear(1, 1) end).bias"),
        "meta");
  for (int index = -1; index <= 1; index++) FAILS(!zl_take_tensor(L, index), "no index");

  DLManagedTensor *large = take(L, "z.ones(2 ^ 18)");
  EXPECT(zl_close(L) == 0 && floats_of(bias)[0] == 4 && floats_of(large)[1000] == 1);
  run_deleter(bias);
  run_deleter(empty);
  delete_on_a_thread(large);
}

static char heard[256];

static void listen(void *context, const char *text, int kind) {
  snprintf(context, sizeof heard, "%d %s", kind, text);
}

static int always(void *context) {
  return context == heard;
}

static void options(void) {
  lua_State *L = open_with(NULL, HOST(.ram_budget = 3 * MIB, .spill_dir = argument, .threads = 3,
                                      .context = heard, .notify = listen, .wants_stop = always));
  EXPECT(number(L, "z.memory.stats().capacity") == 3 * MIB);
  EXPECT(number(L, "z.machine().threads") == 3);
  EXPECT(!zl_run_string(L, "assert(require('zlua.native').spill_space() == ...)", &argument, 1));
  RUN(L, "assert(z.stop_requested()) require('zlua.native').notify('half', true)");
  EXPECT(!strcmp(heard, "2 half"));
  RUN(L,
      "local failed = { is_passing = true, failure = 'lost', headers = { ['retry-after'] = '0' } "
      "}\n"
      "require('zlua.io.http').retry('a file', function() return failed end)");
  EXPECT(!strcmp(heard, "0 a file: lost; trying again in 0 s"));
  FAILS(!zl_open(L, NULL), "already");
  EXPECT(zl_close(L) == 0 && zl_close(NULL) == 0);

  FAILS(!zl_open(NULL, &(zl_host){0}), "sizeof(zl_host)");
  FAILS(!zl_open(NULL, HOST(.spill_dir = "/no/such")), "/no/such");
  FAILS(!zl_open(NULL, HOST(.ram_budget = -1)), "ram");
  FAILS(!zl_open(NULL, HOST(.ram_budget = MIB, .owns_process = true)), "rest of the process");
  FAILS(!zl_open(NULL, HOST(.gpu_budget = MIB)), "no gpu tier");
  FAILS(!zl_open(NULL, HOST(.threads = -1)), "threads");
  FAILS(!zl_open(NULL, HOST(.communicator = &(MPI_Comm){MPI_COMM_WORLD})), "MPI is not running");
  struct {
    zl_host host;
    int64_t invented;
  } later = {.host.size = sizeof later};
  EXPECT(zl_close(open_with(NULL, &later.host)) == 0);
  later.invented = 1;
  FAILS(!zl_open(NULL, &later.host), "too old");
}

static int doubled_in_c(lua_State *L) {
  DLManagedTensor *tensor = zl_take_tensor(L, 1);
  float value = 2 * floats_of(tensor)[0];
  run_deleter(tensor);
  EXPECT(!zl_push_tensor(L, FLOATS(&value, 1)));
  return 1;
}

static int close_too_soon(lua_State *L) {
  FAILS(zl_close(L), "inside a call");
  return 0;
}

static void own_state(void) {
  lua_State *L = luaL_newstate();
  FAILS(zl_run_string(L, "", NULL, 0), "zl_open first");
  FAILS(!zl_open(L, NULL), "luaL_openlibs");
  lua_close(L);

  L = luaL_newstate();
  luaL_openlibs(L);
  lua_pushliteral(L, "mine");
  EXPECT(
      !luaL_dostring(L, "exit, names = os.exit, {} for name in pairs(_G) do names[name] = 1 end"));
  EXPECT(zl_open(L, NULL) == L);
  EXPECT(!luaL_dostring(L, "for name in pairs(_G) do assert(names[name] and exit == os.exit) end"));
  lua_register(L, "doubled", doubled_in_c);
  RUN(L, "coroutine.wrap(function() t = doubled(require('zlua').tensor { 21 }) end)()");
  EXPECT(number(L, "t:item()") == 42);
  EXPECT(zl_close(L) == 0 && zl_close(L) == 0 && lua_gettop(L) == 1);
  EXPECT(!luaL_dostring(L, "assert(t:item() == 42)"));
  lua_close(L);

  L = open_with(NULL, NULL);
  lua_register(L, "close", close_too_soon);
  RUN(L, "close()");
  EXPECT(zl_close(L) == 0);
}

static const char training[] =
    "z.seed(tonumber((...)))\n"
    "local model = z.nn.Linear(128, 128)\n"
    "z.shard(model, { stage = 3, chunk_size = 16384 })\n"
    "local optimizer, x = z.optim.AdamW(model, { lr = 0.01, clip = 1 }), z.randn(64, 128)\n"
    "for _ = 1, 20 do\n"
    "  loss = z.accumulate({ 1, 2 }, function(by) return z.mse_loss(model(x), x * by) end)\n"
    "  optimizer:step()\n"
    "end\n"
    "loss = type(loss) == 'number' and loss or loss:item()";

typedef struct job {
  const char *seed;
  const MPI_Comm *communicator;
  double loss, ranks;
} job;

static void *train(void *context) {
  job *work = context;
  lua_State *L = open_with(
      NULL, HOST(.communicator = work->communicator, .ram_budget = MIB / 2, .threads = 2));
  EXPECT(!zl_run_string(L, training, &work->seed, 1));
  work->loss = number(L, "loss");
  work->ranks = number(L, "z.dist.size()");
  EXPECT(number(L, "z.memory.stats().budget") * 2 == MIB && zl_close(L) == 0);
  return NULL;
}

// Each must get the bits that it gets alone on one rank.
static void train_together(job *jobs, int count) {
  pthread_t threads[4];
  for (int i = 0; i < count; i++) EXPECT(!pthread_create(&threads[i], NULL, train, &jobs[i]));
  for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
  for (int i = 0; i < count; i++) {
    job alone = {.seed = jobs[i].seed};
    train(&alone);
    EXPECT(alone.ranks == 1 && alone.loss == jobs[i].loss);
  }
  EXPECT(jobs[0].loss != jobs[1].loss);
}

static int count_entries(const char *path) {
  int count = 0;
  DIR *folder = opendir(path);
  while (folder && readdir(folder)) count++;
  if (folder) closedir(folder);
  return count;
}

static void threads(void) {
#ifdef __SANITIZE_THREAD__
  const int tasks = count_entries("/proc/self/task") + 1; // the sanitizer starts one of its own
#else
  const int tasks = count_entries("/proc/self/task");
#endif
  const int files = count_entries("/proc/self/fd");
  struct sigaction before[NSIG] = {0};
  for (int i = 1; i < NSIG; i++) sigaction(i, NULL, &before[i]);
  train_together((job[]){{.seed = "1"}, {.seed = "2"}, {.seed = "3"}, {.seed = "1"}}, 4);
  for (int i = 1; i < NSIG; i++) {
    struct sigaction after = {0};
    sigaction(i, NULL, &after);
    EXPECT(after.sa_handler == before[i].sa_handler);
  }
  // The system may list a thread for a moment after it has been joined.
  for (int i = 0; i < 500 && count_entries("/proc/self/task") > tasks; i++) usleep(10000);
  EXPECT(count_entries("/proc/self/task") == tasks && count_entries("/proc/self/fd") == files);
  int has_mpi = 0;
  MPI_Initialized(&has_mpi);
  EXPECT(!has_mpi);
}

// On three ranks.
static void communicators(void) {
  int level = 0;
  int rank = 0;
  MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm world = MPI_COMM_WORLD;
  MPI_Comm part;
  MPI_Comm_rank(world, &rank);
  MPI_Comm_split(world, rank > 0, rank, &part);
  job jobs[] = {{.seed = "1", .communicator = &world}, {.seed = "2", .communicator = &part}};
  train_together(jobs, 2);
  EXPECT(jobs[0].ranks == 3 && jobs[1].ranks == (rank > 0 ? 2 : 1));

  FAILS(!zl_open(NULL, HOST(.communicator = &world, .spill_dir = rank == 1 ? "/no/such" : NULL)),
        rank == 1 ? "/no/such" : "on rank 1");
  FAILS(!zl_open(NULL, HOST(.communicator = &(MPI_Comm){MPI_COMM_NULL})), "MPI_COMM_NULL");

  lua_State *L = open_with(NULL, HOST(.communicator = &world));
  DLManagedTensor *whole =
      take(L, "z.arange(6):to('float32'):redistribute(z.dist.Shard({ 1 }, { 3 }))");
  EXPECT(floats_of(whole)[5] == 5 && whole->dl_tensor.shape[0] == 6);
  if (rank == 2) FAILS(zl_run_string(L, "z.dist.barrier()", NULL, 0), "ranks disagree");
  FAILS(zl_close(L), "leave the job");

  int sum = 0;
  MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, world);
  EXPECT(sum == 3);
  MPI_Comm_free(&part);
  MPI_Finalize();
  run_deleter(whole);
}

int main(int argc, char **argv) {
  const struct {
    const char *name;
    void (*run)(void);
  } cases[] = {{"scripts", scripts},     {"functions", functions},
               {"imports", imports},     {"round_trips", round_trips},
               {"exports", exports},     {"options", options},
               {"own_state", own_state}, {"communicators", communicators},
               {"threads", threads}};
  argument = argc > 2 ? argv[2] : NULL;
  for (size_t i = 0; argc > 1 && i < sizeof cases / sizeof *cases; i++) {
    if (strcmp(argv[1], cases[i].name) != 0) continue;
    cases[i].run();
    return 0;
  }
  return 2;
}
