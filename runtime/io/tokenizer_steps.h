// The steps that a tokenizer.json puts around its model. `top` is the file's object, and what is
// not supported is ZL_INVALID.
#pragma once

#include <jansson.h>

#include "io/tokenizer.h"

// The normalizer, the pre_tokenizer and the decoder, which show whether the model is byte-level.
zl_status zl_tokenizer_read_steps(zl_tokenizer *tokenizer, const json_t *top);

// Once the tokenizer has all its tokens.
zl_status zl_tokenizer_read_post_processor(zl_tokenizer *tokenizer, const json_t *top);
