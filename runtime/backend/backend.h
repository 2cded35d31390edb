// A back end: a table of memory, streams, kernels and collectives for one kind of processor.
#pragma once

#include <stddef.h>

#include "backend/grain.h"
#include "backend/kernel.h"
#include "backend/stream.h"

// From fastest to slowest.
typedef enum zl_tier { ZL_TIER_GPU, ZL_TIER_RAM, ZL_TIER_DISK, ZL_TIER_COUNT } zl_tier;

typedef enum zl_collective_kind {
  ZL_ALL_GATHER, // send: one piece, which may be this rank's place in receive; receive: one a rank
  ZL_ALL_TO_ALL, // send and receive: one piece a rank
  ZL_ALL_TO_OTHERS, // likewise, but the rank's own piece stays, and has no place in receive
  ZL_BROADCAST,     // receive: one piece, which the root sends
  // Only for a transport that `sums`, in an order of its own.
  ZL_REDUCE_SCATTER, // send: one piece a rank; receive: one piece
  ZL_ALL_REDUCE,     // send and receive, which may be the same: one piece
} zl_collective_kind;

// The ranks first, first + stride, ... of the job. `rank` is this process's place among them.
typedef struct zl_ranks {
  int first, stride, size, rank;
} zl_ranks;

static inline int zl_rank_in_job(zl_ranks ranks, int rank) {
  return ranks.first + rank * ranks.stride;
}

// Which of a chunk's shares is a rank's, when `ranks` form so many replicas. Ranks that have the
// same place in their replicas own neighbouring shares.
static inline int zl_share_of_rank(int rank, int ranks, int replicas) {
  return rank % (ranks / replicas) * replicas + rank / (ranks / replicas);
}

// By default collectives only move bytes. Sums are kernels, so that their order is ours.
typedef struct zl_collective {
  zl_collective_kind kind;
  const void *send;
  void *receive;
  int64_t bytes;  // of one piece
  zl_dtype dtype; // that a sum takes them for: float32 or bfloat16
  int root;
  int replicas; // above 1, the pieces that are sent to all lie in the order of zl_share_of_rank
} zl_collective;

// Where an all-to-all has its piece for a peer, and where it puts the peer's.
static inline const char *zl_piece_for(const zl_collective *collective, zl_ranks ranks, int peer) {
  const int piece =
      collective->replicas > 1 ? zl_share_of_rank(peer, ranks.size, collective->replicas) : peer;
  return (const char *)collective->send + piece * collective->bytes;
}

static inline char *zl_piece_from(const zl_collective *collective, zl_ranks ranks, int peer) {
  const int piece = peer - (collective->kind == ZL_ALL_TO_OTHERS && peer > ranks.rank);
  return (char *)collective->receive + piece * collective->bytes;
}

typedef struct zl_transport zl_transport;
struct zl_transport {
  zl_status (*submit)(zl_transport *transport, zl_ranks ranks, const zl_collective *collective);
  bool sums;
};

// Freed memory is kept for reuse, but never so that more than `limit` bytes are held in all.
typedef struct zl_allocator zl_allocator;
struct zl_allocator {
  zl_status (*allocate)(zl_allocator *allocator, int64_t bytes, int64_t limit, void **address);
  void (*free)(zl_allocator *allocator, void *address, int64_t bytes);
  // Gives kept memory back until at most `limit` bytes are held, if it can. Returns how many are.
  int64_t (*trim)(zl_allocator *allocator, int64_t limit);
  bool is_hollow; // its addresses stand for room, and have no bytes behind them
};

static inline char *zl_address_at(const zl_allocator *allocator, void *address, int64_t offset) {
  return allocator->is_hollow ? NULL : (char *)address + offset;
}

typedef struct zl_backend zl_backend;
struct zl_backend {
  const char *name;
  const char *variant; // the instruction set or card
  zl_tier tier;        // where its kernels find their operands
  zl_grain grain;
  int threads;
  struct zl_team *team;     // the CPU's, which the calling thread may also give work to
  bool takes_halves;        // its kernels compute on float16 and bfloat16: see backend/kernel.h
  bool multiplies_bfloat16; // it takes that where the table says ZL_PAIRED, at least
  int64_t sequels; // how many launches have run inside the product before them: see cpu/sequel.h
  bool dry;        // it holds no bytes and runs nothing: see dry/machine.h
  struct zl_profile *profile; // set by the runtime
  zl_allocator *memory;
  zl_stream *compute, *collectives;
  zl_transport *transport; // runs on `collectives`

  // Only for a back end whose tier is not RAM:
  zl_allocator
      *host_memory; // for the RAM tier: pinned, and page-aligned from ZL_HEAP_SMALL bytes up
  zl_stream *uploads, *downloads;
  int index; // of its device, as the driver counts them
  // Bytes of its tier that a budget must cover besides `memory`'s: its workspaces and, if the host
  // `owns_process`, all that the driver holds for the process, with an allowance. It only grows.
  int64_t reserve;
  int64_t available;   // bytes of its tier that were free when it opened, or were its own
  int64_t host_growth; // of the resident size while it opened; set by the runtime
  // Brings `reserve` up to date. Most calls do nothing, and none waits. It may be NULL.
  void (*measure)(zl_backend *backend);
  // Submits a copy to one of those two streams, between `memory` and `host_memory`.
  zl_status (*copy)(zl_backend *backend, zl_stream *stream, void *to, const void *from,
                    int64_t bytes);

  // Submits to `compute`. A kernel that the back end lacks is an error.
  zl_status (*launch)(zl_backend *backend, const zl_launch *launch);
  // Abandons the work on its streams that has not begun. Only freeing and `close` may follow.
  void (*stop)(zl_backend *backend);
  void (*close)(zl_backend *backend);
};

// A device's libraries load more code as new kernels are used. If they took `opened` bytes of a
// tier when the back end opened, a budget allows from the start for this many more.
static inline int64_t zl_late_allowance(int64_t opened) {
  return opened / 5;
}

// They may use that up until this much is left, and then the reserve grows.
static inline int64_t zl_late_margin(int64_t opened) {
  return opened / 20;
}
