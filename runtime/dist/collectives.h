// Checked collectives on tensors. They are not recorded on the tape.
#pragma once

#include "backend/kernel.h"
#include "tensor/tensor.h"

// Starts a collective on contiguous tensors; whatever next uses `receive` waits for it. `send` is
// NULL for a broadcast. `purpose` is as for zl_group_submit.
void zl_collect(zl_scope *scope, zl_group *group, zl_collective_kind kind, zl_tensor *send,
                zl_tensor *receive, int root, const char *purpose);

// ZL_ALL_TO_OTHERS, of pieces that lie as the shares of a chunk with so many replicas do.
void zl_deal_shares(zl_scope *scope, zl_group *group, int replicas, zl_tensor *send,
                    zl_tensor *receive, const char *purpose);

// Every rank's tensor, stacked along a new first dim.
zl_tensor *zl_all_gather(zl_scope *scope, zl_group *group, zl_tensor *tensor);

// Every rank's tensor, combined in order of rank by ZL_KERNEL_ADD, MAXIMUM or MINIMUM.
zl_tensor *zl_all_reduce(zl_scope *scope, zl_group *group, zl_tensor *tensor, zl_kernel kernel);

zl_tensor *zl_broadcast_from(zl_scope *scope, zl_group *group, zl_tensor *tensor, int root);

// A sum by the transport itself, in an order of its own, if it can make one.
zl_tensor *zl_all_reduce_unordered(zl_scope *scope, zl_group *group, zl_tensor *tensor);
