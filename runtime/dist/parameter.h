// Parameters under a spec. Nothing here is recorded on the tape.
#pragma once

#include "dist/spec.h"
#include "tensor/function.h"

// Converts a parameter in place, so that whatever refers to it still does: to a dtype, and from
// whole to this rank's tile. A meta one stays meta. It communicates nothing.
void zl_parameter_convert(zl_scope *scope, zl_tensor *parameter, zl_dtype dtype, zl_spec spec);

// A read-only tensor of the whole, which is put together from the ranks' tiles a slab at a time as
// it is read. Reading it is collective.
zl_tensor *zl_whole_of(zl_scope *scope, zl_tensor *tile, const zl_spec *spec);

// The meta tensor that has these meta ones as its tiles, under a spec that needs no group.
zl_tensor *zl_joined_tiles(zl_scope *scope, zl_tensor_list tiles, const zl_spec *spec);

// Freezes a parameter that is in no chunk, and gives it its tile of a whole encoded matrix.
void zl_parameter_encode(zl_scope *scope, zl_tensor *parameter, zl_tensor *encoded);

// Why an encoded parameter cannot be cut under a spec that fits its shape, or NULL.
const char *zl_encoded_misfit(const zl_tensor *parameter, const zl_spec *spec);
