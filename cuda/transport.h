// Collectives over NCCL.
#pragma once

#include "stream.h"

// The transport submits to `stream`. Both arguments must outlive it. An error of NCCL's fails the
// device, and so does a call or a collective that outlasts the host's timeout.
zl_status zl_cuda_transport_open(const zl_module_host *host, zl_cuda_stream *stream,
                                 zl_transport **transport);

// Ends the collectives in flight without waiting for other ranks. NULL may be closed.
void zl_cuda_transport_close(zl_transport *transport);
