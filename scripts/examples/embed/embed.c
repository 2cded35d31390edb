// A C program that owns the data and the loop, and has zlua fit y = 2a - 3b + 1 to them.
//
//   cmake -B build && cmake --build build && build/embed model.lua
//   cc embed.c $(pkg-config --cflags --libs zlua) -o embed && ./embed model.lua
// For a prefix such as ~/.local, give cc -Wl,-rpath,$HOME/.local/lib as well.
#include <dlpack/dlpack.h>
#include <stdio.h>
#include <string.h>
#include <zlua.h>

// With no deleter, since the caller keeps the values.
static DLManagedTensor matrix(float *values, int64_t shape[2]) {
  const DLManagedTensor tensor = {
      {values, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0}, NULL, NULL};
  return tensor;
}

static int train(struct lua_State *L) {
  float x[] = {0, 0, 0, 1, 1, 0, 1, 1}, y[] = {1, -2, 3, 0};
  int64_t x_shape[] = {4, 2}, y_shape[] = {4, 1};
  DLManagedTensor inputs = matrix(x, x_shape), targets = matrix(y, y_shape);
  const zl_value arguments[] = {{&inputs, 0}, {&targets, 0}, {NULL, 0.3}};
  for (int step = 1; step <= 200; step++) {
    zl_value loss;
    if (zl_call_function(L, "step", arguments, 3, &loss, 1)) return 1;
    if (step % 100 == 0 || step == 1) printf("step %d: loss %.4f\n", step, loss.number);
  }
  return 0;
}

static int predict(struct lua_State *L, float a, float b) {
  float x[] = {a, b};
  int64_t shape[] = {1, 2};
  DLManagedTensor input = matrix(x, shape);
  zl_value value = {&input, 0};
  if (zl_call_function(L, "predict", &value, 1, &value, 1)) return 1;
  printf("f(%g, %g) = %.2f\n", a, b, *(const float *)value.tensor->dl_tensor.data);
  value.tensor->deleter(value.tensor);
  return 0;
}

int main(int argc, char **argv) {
  zl_host host;
  memset(&host, 0, sizeof host);
  host.size = sizeof host;
  host.ram_budget = 16 << 20;

  struct lua_State *L = zl_open(NULL, &host);
  const int failed = !L || zl_run_file(L, argc > 1 ? argv[1] : "model.lua", NULL, 0) || train(L) ||
                     predict(L, 5, 2);
  if (failed) fprintf(stderr, "embed: %s\n", zl_last_error());
  return zl_close(L) || failed;
}
