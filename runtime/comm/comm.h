// Process groups and their checked collectives.
//
// For each collective, its ranks compare a signature: its number, group, kind and size, what it is
// for, and a running hash of the parameters that each has used. If two differ, the collectives
// stream fails with what each rank wanted, and stays failed. No rank starts a transfer that
// another would start differently.
#pragma once

#include "backend/backend.h"
#include "base/cores.h"
#include "comm/heartbeat.h"

typedef struct zl_comm zl_comm;

// Equal sets of ranks are one object, which the zl_comm owns.
typedef struct zl_group zl_group;

// Writes where the user's program is, as "train.lua:12".
typedef void zl_locator(void *context, char *text, int size);

// Collective. Sets the back end's transport and thread count. `communicator` is as for zl_mpi_open.
zl_status zl_comm_open(zl_backend *backend, const void *communicator, zl_comm **comm);
// Call after the back end has stopped.
void zl_comm_close(zl_comm *comm);

void zl_comm_set_locator(zl_comm *comm, zl_locator *locator, void *context);
zl_cores zl_comm_cores(const zl_comm *comm);
// NULL in a job of one rank.
zl_heartbeat *zl_comm_heartbeat(const zl_comm *comm);
zl_group *zl_comm_world(const zl_comm *comm);

// The group of `size` ranks, `stride` apart, that this rank falls in. Communicates nothing.
zl_status zl_comm_group(zl_comm *comm, int size, int stride, zl_group **group);

// Likewise, of a group's ranks. All the parts must make the same collectives, since those are
// checked over the whole group.
zl_status zl_group_part(zl_group *whole, int size, int stride, zl_group **part);

// Makes the world `size` imaginary ranks that always agree with this one, and whose collectives go
// to `backend`. NULL makes it the real one again, which cannot fail.
zl_status zl_comm_imagine(zl_comm *comm, zl_backend *backend, int size);

// A collective of its own, since a rank that has simply gone looks the same as a slow one.
zl_status zl_comm_leave(zl_comm *comm);

// As for zl_module_host.
zl_status zl_comm_is_unchecked(const zl_comm *comm, bool *unchecked);

typedef struct zl_check_counts {
  int64_t checks, messages; // that this rank has sent for them
  int64_t awaited;          // before a device's collective could start
} zl_check_counts;

zl_check_counts zl_comm_check_counts(const zl_comm *comm);

zl_ranks zl_group_ranks(const zl_group *group);

// Notes that this rank used a parameter, which `identity` stands for on every rank. Every so
// many uses make a collective.
zl_status zl_group_note_use(zl_group *group, uint64_t identity, const char *name);

// Submits a collective whose buffers are pinned on that back end's collectives stream. `purpose`
// completes "rank 0 wants to ...", and must be the same on all ranks.
zl_status zl_group_submit(zl_group *group, zl_backend *backend, const zl_collective *collective,
                          const char *purpose);

// Gives every rank the root's `count` bytes of host memory, and waits for them.
zl_status zl_group_share_values(zl_group *group, void *bytes, int64_t count, int root,
                                const char *purpose);

// Gathers `bytes` of host memory from each rank into `receive`, and waits for them.
zl_status zl_group_gather_values(zl_group *group, const void *send, void *receive, int64_t bytes,
                                 const char *purpose);
