// Recomputation. A segment's ops are recorded as usual, but the tensors that they make and save are
// dropped. When backward first needs one, the segment is run again to refill them all. The tape is
// the same with and without it, and so are the order of every sum and the bits.
#pragma once

#include "tensor/tape.h"

typedef struct zl_segment zl_segment;

// A new context, whose ops are a new segment. That takes over `replay`, which must run them again.
zl_context *zl_segment_begin(zl_scope *scope, zl_callback *replay);
// For any context that is being left.
void zl_segment_end(const zl_runtime *runtime, const zl_context *context);
// NULL is harmless.
void zl_segment_release(zl_segment *segment);

// Notes a draw for a replay, or in one gives what the first run drew instead.
zl_draw zl_segment_draw(zl_scope *scope, zl_draw draw);

// Returns whether the running segment, if any, has taken charge of a tensor being saved.
bool zl_segment_save(zl_scope *scope, zl_tensor *tensor, zl_saved *saved);
void zl_segment_restore(zl_scope *scope, zl_saved *saved);
void zl_segment_forget(zl_saved *saved);

// Refuses a replay that reads a tensor which has been written since the first run.
void zl_segment_check_read(zl_scope *scope, const zl_tensor *tensor);

// Refuses a replay whose op is given a result that did not exist when the first run began.
void zl_segment_check_input(zl_scope *scope, const zl_node *maker);

// Whether this is a replay's write to a tensor from outside, which the first run has already made.
bool zl_segment_has_written(const zl_runtime *runtime, const zl_tensor *tensor);
