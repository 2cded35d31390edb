// Runs a grid: one block at a time, whose threads are fibers, and checks each access they make.
//
// Kernels are compiled with -fsanitize=thread only for the call that it puts before each load and
// store. The functions called are those at the end of this file, not the sanitizer's.
#include <link.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <numeric>

#include "emulator.h"
#include "launch.h"

// Kernels see these as constants, which they are to any one fiber.
extern "C" {
uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
int warpSize = 32;

// Saves this context in `from`, and resumes `to`.
void zl_switch_fiber(void **from, void *to);
}

asm(R"(
  .pushsection .text
zl_switch_fiber:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  ret
  .popsection
)");

namespace emulator {
namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024;
constexpr size_t MAX_ARGUMENT_BYTES = 32764;
constexpr size_t STACK_BYTES = (128 << 10) + 320; // the odd size spreads stacks over cache sets
// Of dynamic shared memory: what any kernel may have, and what a consumer card gives one that asks.
constexpr int USUAL_SHARED_BYTES = 48 << 10, MAX_SHARED_BYTES = 99 << 10;

enum Stop { NOT_STARTED, AT_BARRIER, AT_WARP_BARRIER, AT_SHUFFLE, AT_INSTRUCTION, EXITED };

struct Copy {
  char *to;
  const void *from;
  size_t bytes;
};

struct Thread {
  uint3 index;
  unsigned number;
  Stop stop;
  int line;
  char *stack;
  void *context;
  uint64_t bits;
  unsigned source;
  void (*instruction)(void *const *lanes);
  void *operands;
};

// The last write and an unordered read of one byte of shared memory.
struct Touch {
  uint64_t time : 54, thread : 10;
};
struct Shadow {
  Touch write, read;
};

// The library that holds the kernels. Its zeroed part has their __shared__ variables.
Range image, shared;
Shadow *shadows;

// The second half is there to catch what runs past the first.
alignas(128) char dynamic_shared[2 * MAX_SHARED_BYTES];
auto &shared_limits = *new std::map<const void *, int>;
auto *const unfinished_copies = new std::vector<Copy>[MAX_THREADS];

// Time passes at each barrier, and at the start of each block.
uint64_t now, block_start, block_barrier, warp_barrier[MAX_THREADS / WARP];

const Kernel *kernel;
const Ranges *views;
Range arguments, allowed[8]; // the device memory that was last checked
unsigned next_allowed;

Thread threads[MAX_THREADS];
char *free_stacks[MAX_THREADS];
unsigned free_stack_count;

// The threads of a warp hand over to each other, and the last to the scheduler.
Thread *queue[WARP + 1], **next_in_queue;
void *scheduler;
__attribute__((tls_model("initial-exec"))) thread_local Thread *current;

int find_image(dl_phdr_info *info, size_t, void *) {
  for (int i = 0; i < info->dlpi_phnum; i++) {
    const auto &segment = info->dlpi_phdr[i];
    const char *begin = reinterpret_cast<char *>(info->dlpi_addr + segment.p_vaddr);
    const Range zeroed(begin + segment.p_filesz, segment.p_memsz - segment.p_filesz);
    if (segment.p_type != PT_LOAD || !zeroed.holds({&now, sizeof now})) continue;
    shared = zeroed;
    image.begin = info->dlpi_addr;
    image.end = zeroed.begin;
    return 1;
  }
  return 0;
}

void *map(size_t bytes) {
  void *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (address == MAP_FAILED) fault("no memory for a block's threads");
  return address;
}

void prepare() {
  dl_iterate_phdr(find_image, nullptr);
  shadows = static_cast<Shadow *>(map(shared.bytes() * sizeof(Shadow)));
  char *stacks = static_cast<char *>(map(MAX_THREADS * STACK_BYTES));
  for (unsigned i = 0; i < MAX_THREADS; i++) free_stacks[i] = stacks + i * STACK_BYTES;
  free_stack_count = MAX_THREADS;
}

const char *who() {
  static char text[400];
  snprintf(text, sizeof text, "%.300s (block %u, %u, %u, thread %u)", kernel->name, blockIdx.x,
           blockIdx.y, blockIdx.z, current->number);
  return text;
}

void run_fiber();

void hand_over(void **from) {
  Thread *next = current = *next_in_queue++;
  if (!next) return zl_switch_fiber(from, scheduler);
  threadIdx = next->index;
  if (next->stop == NOT_STARTED) {
    next->stack = free_stacks[--free_stack_count];
    void **top = reinterpret_cast<void **>(next->stack + STACK_BYTES);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void *>(run_fiber);
    next->context = top - 8;
  }
  zl_switch_fiber(from, next->context);
}

// Threads that meet no barrier follow each other on one stack, with no switch.
void run_fiber() {
  for (;;) {
    kernel->run_thread(kernel->arguments);
    Thread *ended = current, *next = *next_in_queue;
    ended->stop = EXITED;
    ended->line = 0;
    if (!next || next->stop != NOT_STARTED) {
      free_stacks[free_stack_count++] = ended->stack;
      hand_over(&ended->context);
    }
    next_in_queue++;
    next->stack = ended->stack;
    threadIdx = next->index;
    current = next;
  }
}

void stop_at(Stop stop, unsigned mask, int line) {
  if (mask != ~0u) fault("%s: only full masks are emulated, at line %d", who(), line);
  current->stop = stop;
  current->line = line;
  hand_over(&current->context);
}

void check_converged(const Thread &a, const Thread &b) {
  const bool same_instruction = a.stop != AT_INSTRUCTION || a.instruction == b.instruction;
  if (a.stop == b.stop && a.line == b.line && same_instruction) return;
  const char *const stops[] = {"",          "__syncthreads",        "__syncwarp",
                               "a shuffle", "a warp's instruction", "its end"};
  fault("%s diverges: thread %u is at %s (line %d), and thread %u at %s (line %d)", kernel->name,
        a.number, stops[a.stop], a.line, b.number, stops[b.stop], b.line);
}

// Runs until the block's next barrier, so that warps are as far apart as they may be.
void run_warp(Thread *lanes, unsigned count) {
  for (;;) {
    const unsigned draw = random_below(WARP * WARP), stride = draw / WARP | 1;
    Thread **end = queue;
    for (unsigned i = 0; i < WARP; i++) {
      const unsigned lane = (draw + i * stride) % WARP;
      if (lane < count) *end++ = &lanes[lane];
    }
    *end = nullptr;
    next_in_queue = queue;
    hand_over(&scheduler);

    for (unsigned i = 1; i < count; i++) check_converged(lanes[0], lanes[i]);
    if (lanes->stop == AT_WARP_BARRIER) {
      warp_barrier[lanes->number / WARP] = ++now;
    } else if (lanes->stop == AT_SHUFFLE) {
      uint64_t given[WARP];
      if (count < WARP) poison(given, sizeof given);
      for (unsigned i = 0; i < count; i++) given[i] = lanes[i].bits;
      for (unsigned i = 0; i < count; i++) lanes[i].bits = given[lanes[i].source % WARP];
    } else if (lanes->stop == AT_INSTRUCTION) {
      if (count < WARP) fault("%s gives a warp's instruction to %u threads", kernel->name, count);
      void *operands[WARP];
      for (unsigned i = 0; i < WARP; i++) operands[i] = lanes[i].operands;
      lanes->instruction(operands);
    } else {
      return;
    }
  }
}

// Visits 0 to count - 1 in a seeded order.
template <typename Visit>
void in_any_order(uint64_t count, Visit visit) {
  uint64_t stride = 1 + random_below(count), index = random_below(count);
  while (std::gcd(stride, count) != 1) stride++;
  for (uint64_t i = 0; i < count; i++) visit(index = (index + stride) % count);
}

uint3 position(uint64_t number, dim3 size) {
  return {unsigned(number % size.x), unsigned(number / size.x % size.y),
          unsigned(number / size.x / size.y)};
}

uint64_t volume(dim3 size) {
  return uint64_t(size.x) * size.y * size.z;
}

void run_grid() {
  if (!shadows) prepare();
  arguments = {kernel->arguments, kernel->argument_bytes};
  for (Range &range : allowed) range = {};
  const unsigned count = volume(blockDim);
  for (unsigned i = 0; i < count; i++) {
    threads[i].number = i;
    threads[i].index = position(i, blockDim);
  }
  in_any_order(volume(gridDim), [&](uint64_t block) {
    blockIdx = position(block, gridDim);
    block_start = now + 1;
    for (unsigned i = 0; i < count; i++) threads[i].stop = NOT_STARTED;
    for (unsigned i = 0; i < count && kernel->shared_bytes > 0; i++) unfinished_copies[i].clear();
    while (threads[0].stop != EXITED) {
      block_barrier = ++now;
      in_any_order((count + WARP - 1) / WARP, [&](unsigned warp) {
        run_warp(threads + warp * WARP, std::min(WARP, count - warp * WARP));
      });
      for (unsigned i = WARP; i < count; i += WARP) check_converged(threads[0], threads[i]);
    }
  });
}

bool is_ordered(Touch touch) {
  const unsigned warp = current->number / WARP;
  return touch.time < block_barrier || touch.thread == current->number ||
         (touch.thread / WARP == warp && touch.time < warp_barrier[warp]);
}

void check_order(Touch touch, const char *verb, const char *earlier_verb) {
  if (is_ordered(touch)) return;
  fault("race in shared memory: %s %s what thread %u %s, with no barrier", who(), verb,
        unsigned(touch.thread), earlier_verb);
}

void check_shared(const Range &access, bool atomic) {
  const uintptr_t place = access.begin - uintptr_t(dynamic_shared);
  if (place < sizeof dynamic_shared && place + access.bytes() > size_t(kernel->shared_bytes)) {
    fault("%s is out of bounds: %zu bytes at %zu of %d of shared memory", who(), access.bytes(),
          place, kernel->shared_bytes);
  }
  const Touch touch = {now, current->number};
  Shadow *shadow = shadows + (access.begin - shared.begin);
  for (const Shadow *end = shadow + access.bytes(); shadow < end; shadow++) {
    check_order(shadow->write, access.written ? "writes" : "reads", "wrote");
    if (access.written && !atomic) {
      check_order(shadow->read, "writes", "read");
      shadow->write = touch;
    } else {
      if (shadow->write.time < block_start) fault("%s reads unwritten shared memory", who());
      if (is_ordered(shadow->read)) shadow->read = touch;
    }
  }
}

__attribute__((noinline)) void check_new(const Range &access) {
  Thread *const thread = current;
  const char *name = who();
  current = nullptr; // the linker may have taken library templates from an instrumented file
  allowed[next_allowed++ % std::size(allowed)] = check_access(name, access, *views);
  current = thread;
}

inline void check(const void *address, size_t bytes, bool written, bool atomic = false) {
  if (!current) return;
  const Range access(address, bytes, written);
  if (access.begin - uintptr_t(current->stack) < STACK_BYTES || arguments.holds(access)) return;
  for (const Range &range : allowed) {
    if (range.allows(access)) return;
  }
  if (shared.holds(access)) return check_shared(access, atomic);
  if (!image.allows(access)) check_new(access);
}

char *checked_place(int place, size_t bytes, bool written) {
  if (place < 0 || place >= MAX_SHARED_BYTES || place % bytes) {
    fault("%s has a stray or misaligned address: %zu bytes at %d of shared memory", who(), bytes,
          place);
  }
  check_shared({dynamic_shared + place, bytes, written}, false);
  return dynamic_shared + place;
}

} // namespace

void launch(const Kernel &launched, dim3 grid, dim3 block, cudaStream_t stream) {
  if (volume(grid) == 0 || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 ||
      volume(block) == 0 || volume(block) > MAX_THREADS || block.z > 64 ||
      launched.argument_bytes > MAX_ARGUMENT_BYTES) {
    fail(cudaErrorInvalidConfiguration);
    return;
  }
  const Lock held = lock();
  const auto limit = shared_limits.find(launched.function);
  if (launched.shared_bytes > (limit == shared_limits.end() ? USUAL_SHARED_BYTES : limit->second)) {
    fail(cudaErrorInvalidValue);
    return;
  }
  counts.kernels++;
  std::vector<max_align_t> copy(launched.argument_bytes / sizeof(max_align_t) + 1);
  memcpy(copy.data(), launched.arguments, launched.argument_bytes);
  const char *name = current_launch ? current_launch : launched.name;
  load("KERNEL", name);
  submit(stream, name, current_views, [=, launch_views = current_views] {
    Kernel queued = launched;
    queued.name = name;
    queued.arguments = copy.data();
    kernel = &queued;
    views = &launch_views;
    gridDim = grid;
    blockDim = block;
    run_grid();
    return true;
  });
}

void synchronize_block(int line) {
  stop_at(AT_BARRIER, ~0u, line);
}

void synchronize_warp(unsigned mask, int line) {
  stop_at(AT_WARP_BARRIER, mask, line);
}

uint64_t shuffle(unsigned mask, uint64_t bits, unsigned source, int line) {
  Thread *const thread = current;
  thread->bits = bits;
  thread->source = source;
  stop_at(AT_SHUFFLE, mask, line);
  return thread->bits;
}

void run_in_warp(void (*instruction)(void *const *lanes), void *operands) {
  current->instruction = instruction;
  current->operands = operands;
  stop_at(AT_INSTRUCTION, ~0u, 0);
}

bool any_in_warp(unsigned mask, bool vote, int line) {
  current->operands = &vote;
  current->instruction = [](void *const *lanes) {
    bool any = false;
    for (unsigned i = 0; i < WARP; i++) any |= *static_cast<bool *>(lanes[i]);
    for (unsigned i = 0; i < WARP; i++) *static_cast<bool *>(lanes[i]) = any;
  };
  stop_at(AT_INSTRUCTION, mask, line);
  return vote;
}

unsigned lane() {
  return current->number % WARP;
}

uint64_t atomic_add(void *address, uint64_t value, size_t bytes) {
  if (uintptr_t(address) % bytes) fault("%s adds at a misaligned address", who());
  check(address, bytes, true, true);
  uint64_t old = 0;
  memcpy(&old, address, bytes);
  value += old;
  memcpy(address, &value, bytes);
  return old;
}

char *dynamic_shared_memory() {
  return dynamic_shared;
}

void read_shared(void *into, int place, size_t bytes) {
  memcpy(into, checked_place(place, bytes, false), bytes);
}

void start_copy(int place, const void *from, size_t bytes) {
  if (uintptr_t(from) % bytes) fault("%s copies from a misaligned address", who());
  if (from) check(from, bytes, false);
  char *to = checked_place(place, bytes, true);
  Shadow *shadow = shadows + (uintptr_t(to) - shared.begin);
  for (size_t i = 0; i < bytes; i++) shadow[i].write = {};
  unfinished_copies[current->number].push_back({to, from, bytes});
}

void finish_copies() {
  std::vector<Copy> &copies = unfinished_copies[current->number];
  for (const Copy &copy : copies) {
    check_shared({copy.to, copy.bytes, true}, false);
    copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
  }
  copies.clear();
}

} // namespace emulator

cudaError_t cudaFuncSetAttribute(const void *function, cudaFuncAttribute attribute, int value) {
  using namespace emulator;
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) {
    fault("a kernel's attribute %d is not emulated", attribute);
  }
  if (value < 0 || value > MAX_SHARED_BYTES) return fail(cudaErrorInvalidValue);
  const Lock held = lock();
  shared_limits[function] = value;
  return cudaSuccess;
}

// clang-format off
#define HOOKS(read, write, bytes)                                                  \
  void read(void *address) { emulator::check(address, bytes, false); }             \
  void write(void *address) { emulator::check(address, bytes, true); }

extern "C" {
HOOKS(__tsan_read1, __tsan_write1, 1)
HOOKS(__tsan_read2, __tsan_write2, 2)
HOOKS(__tsan_read4, __tsan_write4, 4)
HOOKS(__tsan_read8, __tsan_write8, 8)
HOOKS(__tsan_read16, __tsan_write16, 16)
void __tsan_read_range(void *address, size_t bytes) { emulator::check(address, bytes, false); }
void __tsan_write_range(void *address, size_t bytes) { emulator::check(address, bytes, true); }
void __tsan_init() {}
}
// clang-format on
