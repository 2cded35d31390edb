#include "dist/collectives.h"

#include <stdio.h>

#include "ops/rules.h"

static void submit(zl_scope *scope, zl_group *group, zl_collective collective, zl_tensor *send,
                   zl_tensor *receive, const char *purpose) {
  zl_operand operands[] = {{.tensor = send, .access = ZL_READ},
                           {.tensor = receive, .access = ZL_WRITE}};
  zl_pin pins[2];
  if (!zl_acquire(scope, ZL_LANE_COLLECTIVES, operands, pins, 2)) return;
  const zl_ranks ranks = zl_group_ranks(group);
  const zl_collective_kind kind = collective.kind;
  const int pieces = kind == ZL_ALL_GATHER || kind == ZL_ALL_TO_ALL ? ranks.size
                     : kind == ZL_ALL_TO_OTHERS                     ? ranks.size - 1
                                                                    : 1;
  collective.send = pins[0].address;
  collective.receive = pins[1].address;
  collective.dtype = receive->dtype;
  collective.bytes = zl_tensor_count(receive) / pieces * zl_dtype_size(receive->dtype);
  if (kind != ZL_BROADCAST || ranks.rank == collective.root)
    scope->runtime->traffic.bytes_sent += collective.bytes * (ranks.size - 1);
  zl_check(scope, zl_group_submit(group, scope->runtime->backend, &collective, purpose));
  zl_release(scope, ZL_LANE_COLLECTIVES, operands, pins, 2);
}

void zl_collect(zl_scope *scope, zl_group *group, zl_collective_kind kind, zl_tensor *send,
                zl_tensor *receive, int root, const char *purpose) {
  submit(scope, group, (zl_collective){.kind = kind, .root = root}, send, receive, purpose);
}

void zl_deal_shares(zl_scope *scope, zl_group *group, int replicas, zl_tensor *send,
                    zl_tensor *receive, const char *purpose) {
  submit(scope, group, (zl_collective){.kind = ZL_ALL_TO_OTHERS, .replicas = replicas}, send,
         receive, purpose);
}

// The shape is part of it, so that ranks must agree on that and not just on the bytes.
static zl_text purpose_of(const char *verb, const zl_tensor *tensor) {
  zl_text text;
  snprintf(text.chars, sizeof text.chars, "%s %s %.128s", verb, zl_dtype_name(tensor->dtype),
           zl_shape_text(&tensor->shape).chars);
  return text;
}

zl_tensor *zl_all_gather(zl_scope *scope, zl_group *group, zl_tensor *tensor) {
  if (!zl_ok(scope)) return NULL;
  zl_shape shape = ZL_SHAPE(zl_group_ranks(group).size);
  for (int dim = 0; dim < tensor->shape.rank; dim++)
    shape = zl_shape_with(scope, shape, tensor->shape.size[dim]);
  scope->runtime->traffic.all_gathers++;
  zl_tensor *all = zl_empty(scope, tensor->dtype, shape);
  zl_collect(scope, group, ZL_ALL_GATHER, zl_packed(scope, tensor), all, 0,
             purpose_of("all_gather", tensor).chars);
  return all;
}

// Each rank combines one piece, and then the pieces are gathered.
zl_tensor *zl_all_reduce(zl_scope *scope, zl_group *group, zl_tensor *tensor, zl_kernel kernel) {
  if (!zl_ok(scope)) return NULL;
  const char *verb = kernel == ZL_KERNEL_ADD       ? "all_reduce (sum)"
                     : kernel == ZL_KERNEL_MAXIMUM ? "all_reduce (max)"
                                                   : "all_reduce (min)";
  const zl_text purpose = purpose_of(verb, tensor);
  const zl_dtype dtype = zl_arithmetic_dtype(tensor->dtype, tensor->dtype);
  scope->runtime->traffic.all_reduces++;
  const int ranks = zl_group_ranks(group).size;
  const int64_t count = zl_tensor_count(tensor);
  const int64_t piece = zl_divide_up(count, ranks);
  zl_tensor *padded = zl_filled(scope, dtype, ZL_SHAPE(piece * ranks), 0);
  zl_tensor *pieces = zl_empty_like(scope, padded);
  zl_tensor *result = zl_view_as(scope, zl_slice(scope, padded, 0, 0, count), tensor->shape);
  zl_store(scope, result, tensor, false);
  zl_collect(scope, group, ZL_ALL_TO_ALL, padded, pieces, 0, purpose.chars);
  zl_tensor *total = zl_slice(scope, pieces, 0, 0, piece);
  for (int rank = 1; rank < ranks; rank++)
    ZL_RUN(scope, kernel, NULL, total, total, zl_slice(scope, pieces, 0, rank * piece, piece));
  zl_collect(scope, group, ZL_ALL_GATHER, total, padded, 0, purpose.chars);
  return result;
}

zl_tensor *zl_all_reduce_unordered(zl_scope *scope, zl_group *group, zl_tensor *tensor) {
  zl_require_dtype(scope, tensor, ZL_FLOAT32, "with ordered = false, the value");
  if (!scope->runtime->backend->transport->sums)
    return zl_all_reduce(scope, group, tensor, ZL_KERNEL_ADD);
  zl_tensor *sum = zl_copy(scope, tensor);
  zl_collect(scope, group, ZL_ALL_REDUCE, sum, sum, 0,
             purpose_of("all_reduce (unordered)", tensor).chars);
  return sum;
}

zl_tensor *zl_broadcast_from(zl_scope *scope, zl_group *group, zl_tensor *tensor, int root) {
  char verb[48];
  snprintf(verb, sizeof verb, "broadcast from rank %d", root);
  zl_tensor *copy = zl_copy(scope, tensor);
  zl_collect(scope, group, ZL_BROADCAST, NULL, copy, root, purpose_of(verb, tensor).chars);
  return copy;
}
