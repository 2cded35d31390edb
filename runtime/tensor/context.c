#include "tensor/context.h"

#include "tensor/recompute.h"

enum { DEEPEST_CONTEXT = 200 };

void zl_context_init(zl_context *context) {
  *context = (zl_context){.references = 1,
                          .recording = true,
                          .random = &context->own.random,
                          .micro_batch = &context->own.micro_batch};
}

zl_status zl_context_create(zl_context *outer, zl_context **context) {
  if (outer->depth == DEEPEST_CONTEXT) {
    return zl_fail(ZL_INVALID,
                   "hooks, z.no_grad, z.recompute and their like are nested more than %d deep",
                   DEEPEST_CONTEXT);
  }
  *context = zl_allocate(1, sizeof **context);
  if (!*context) return ZL_NO_MEMORY;
  **context = (zl_context){.references = 1,
                           .outer = zl_context_retain(outer),
                           .depth = outer->depth + 1,
                           .recording = outer->recording,
                           .mode = outer->mode,
                           .span = zl_span_retain(outer->span),
                           .random = outer->random,
                           .micro_batch = outer->micro_batch,
                           .segment_run = outer->segment_run};
  return ZL_OK;
}

zl_context *zl_context_retain(zl_context *context) {
  context->references++;
  return context;
}

void zl_context_release(zl_context *context) {
  while (context && --context->references == 0) {
    zl_context *outer = context->outer;
    zl_span_release(context->span);
    zl_segment_release(context->own.segment_run.segment);
    free(context);
    context = outer;
  }
}
