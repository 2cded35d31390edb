// A model of AMX for processors that lack it, to be preloaded. It grants the permission to use the
// tiles, and carries out each tile instruction when that traps, as Intel's manual defines it. So
// the code under test is the very code that ships. What would fault on a real processor aborts.
#include <dlfcn.h>
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>
#include <xmmintrin.h>

enum { TILES = 8, ROWS = 16, WORDS = 16 };

typedef struct tile_shapes {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} tile_shapes;

static _Thread_local struct {
  tile_shapes shapes;
  uint32_t tiles[TILES][ROWS][WORDS];
} unit __attribute__((tls_model("initial-exec")));

static _Atomic bool is_permitted;
_Atomic long amx_model_products; // so that a spec can tell that the model ran

static void require(bool holds, const char *fault) {
  if (holds) return;
  fprintf(stderr, "AMX model: %s\n", fault);
  abort();
}

typedef struct instruction {
  int opcode, prefix, reg, rm, third; // the prefix is 0, or 1 for 66, 2 for F3 and 3 for F2
  bool has_memory;
  intptr_t base, index; // the index is scaled, and is a tile's stride
  int length;
} instruction;

static intptr_t register_value(const greg_t *registers, int number) {
  static const int places[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                               REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                               REG_R12, REG_R13, REG_R14, REG_R15};
  return registers[places[number]];
}

// Three bytes of VEX, the opcode, ModRM, and perhaps SIB and a displacement.
static instruction decode(const uint8_t *code, const greg_t *registers) {
  require(code[0] == 0xc4 && (code[1] & 31) == 2 && !(code[2] & 0x84), "an unknown instruction");
  const int high_index = code[1] & 0x40 ? 0 : 8;
  const int high_base = code[1] & 0x20 ? 0 : 8;
  const int mode = code[4] >> 6;
  instruction found = {.opcode = code[3],
                       .prefix = code[2] & 3,
                       .reg = code[4] >> 3 & 7,
                       .rm = code[4] & 7,
                       .third = ~code[2] >> 3 & 15,
                       .has_memory = mode != 3,
                       .length = 5};
  if (!found.has_memory) return found;
  int base = found.rm;
  if (found.rm == 4) {
    const int sib = code[found.length++];
    const int index = (sib >> 3 & 7) + high_index;
    if (index != 4) found.index = register_value(registers, index) * (1 << (sib >> 6));
    base = sib & 7;
  }
  const bool has_base = mode != 0 || base != 5;
  int32_t displacement = 0;
  if (mode == 1) {
    displacement = (code[found.length++] ^ 128) - 128;
  } else if (mode == 2 || !has_base) {
    memcpy(&displacement, code + found.length, sizeof displacement);
    found.length += sizeof displacement;
  }
  found.base = displacement + (has_base        ? register_value(registers, base + high_base)
                               : found.rm == 5 ? (intptr_t)code + found.length
                                               : 0);
  return found;
}

static void *address(intptr_t value) {
  return (void *)value; // NOLINT(performance-no-int-to-ptr)
}

static void configure(const tile_shapes *shapes) {
  memset(&unit, 0, sizeof unit);
  if (!shapes) return;
  static const uint8_t zeros[sizeof shapes->reserved];
  require(shapes->palette == 1 && !memcmp(shapes->reserved, zeros, sizeof zeros), "a bad palette");
  for (int i = 0; i < 16; i++) {
    require(shapes->row_bytes[i] <= (i < TILES ? 4 * WORDS : 0) &&
                shapes->rows[i] <= (i < TILES ? ROWS : 0) &&
                !shapes->rows[i] == !shapes->row_bytes[i],
            "a bad shape");
  }
  unit.shapes = *shapes;
}

static int rows_of(int tile) {
  require(is_permitted, "the process has not asked to use the tiles");
  require(tile < TILES && unit.shapes.rows[tile] > 0, "this thread has not configured the tile");
  return unit.shapes.rows[tile];
}

static void move(const instruction *at, bool stores) {
  for (int row = 0; row < rows_of(at->reg); row++) {
    void *held = unit.tiles[at->reg][row];
    void *memory = address(at->base + row * at->index);
    memcpy(stores ? memory : held, stores ? held : memory, unit.shapes.row_bytes[at->reg]);
  }
}

static float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// The first and second elements of the pairs are summed apart, with subnormal numbers as zeros.
static void multiply(int sums, int a, int b) {
  const uint16_t *bytes = unit.shapes.row_bytes;
  require(sums != a && sums != b && a != b && rows_of(sums) == rows_of(a) &&
              bytes[a] == 4 * rows_of(b) && bytes[sums] == bytes[b],
          "the tiles do not fit");
  _mm_setcsr(0x9fc0); // the return from the handler puts the program's back
  for (int row = 0; row < rows_of(sums); row++) {
    float firsts[WORDS] = {0};
    float seconds[WORDS] = {0};
    for (int k = 0; k < bytes[a] / 4; k++) {
      const uint32_t left = unit.tiles[a][row][k];
      for (int n = 0; n < WORDS; n++) {
        const uint32_t right = unit.tiles[b][k][n];
        firsts[n] = fmaf(float_of(left << 16), float_of(right << 16), firsts[n]);
        seconds[n] = fmaf(float_of(left & 0xffff0000), float_of(right & 0xffff0000), seconds[n]);
      }
    }
    for (int n = 0; n < bytes[sums] / 4; n++) {
      const float sum = float_of(unit.tiles[sums][row][n]) + (firsts[n] + seconds[n]);
      memcpy(&unit.tiles[sums][row][n], &sum, sizeof sum);
    }
  }
  amx_model_products++;
}

static void carry_out(int number, siginfo_t *details, void *context) {
  (void)number, (void)details;
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const instruction at = decode(address(registers[REG_RIP]), registers);
  if (at.opcode == 0x49 && at.prefix == 0) {
    configure(at.has_memory ? address(at.base + at.index) : NULL);
  } else if (at.opcode == 0x49 && at.prefix == 3) {
    memset(unit.tiles[at.reg], 0, rows_of(at.reg) * sizeof unit.tiles[0][0]);
  } else if (at.opcode == 0x4b && at.prefix != 0) {
    move(&at, at.prefix == 2);
  } else {
    require(at.opcode == 0x5c && at.prefix == 2, "an unknown instruction");
    multiply(at.reg, at.rm, at.third);
  }
  registers[REG_RIP] += at.length;
}

int arch_prctl(int code, unsigned long argument) {
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  if (code != REQUEST_PERMISSION || argument != TILE_DATA)
    return (int)syscall(SYS_arch_prctl, code, argument);
  is_permitted = true;
  return sigaction(SIGILL, &(struct sigaction){.sa_sigaction = carry_out, .sa_flags = SA_SIGINFO},
                   NULL);
}

// A trap on a thread that blocks the signal would end the process.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int pthread_sigmask(int how, const sigset_t *set, sigset_t *before) {
  int (*real)(int, const sigset_t *, sigset_t *) = dlsym(RTLD_NEXT, "pthread_sigmask");
  if (!set) return real(how, set, before);
  sigset_t others = *set;
  sigdelset(&others, SIGILL);
  return real(how, &others, before);
}
