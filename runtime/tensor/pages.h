// Long vectors whose elements lie in several buffers, so that work on one page needs room for that
// page alone. A view across pages still works anywhere, through a copy.
#pragma once

#include "tensor/tensor.h"

// `copies` float32 vectors of `length` elements, end to end, each starting on a page. Those that
// are one page long share an ordinary buffer. `name` is for policies and reports.
zl_tensor *zl_paged(zl_scope *scope, int64_t length, int copies, zl_kind kind, const char *name);

bool zl_is_paged(const zl_tensor *vector);

// Goes through a range of any vector, which may be NULL, by the parts that lie in one buffer.
// `page` starts as zeros.
bool zl_next_page(const zl_tensor *vector, zl_range range, zl_range *page);

// The buffer that has that element, of a vector that is paged or has a buffer of its own.
zl_buffer *zl_buffer_at(const zl_tensor *vector, int64_t element);

// Copies a page at a time, of whichever is paged.
void zl_store_pages(zl_scope *scope, zl_tensor *vector, zl_tensor *values);
