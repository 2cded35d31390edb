// What reading a tokenizer.json will take, found without keeping any of it.
#pragma once

#include "io/bpe.h"
#include "io/json_walk.h"

typedef struct zl_tokenizer_survey {
  zl_bpe_sizes sizes;
  int64_t cost; // the most memory, in all
} zl_tokenizer_survey;

// A bad document is no failure: it is surveyed as far as it can be read.
// `listed` is the JSON that holds any more added tokens.
zl_status zl_tokenizer_survey_file(zl_json_walk walk, zl_string listed,
                                   zl_tokenizer_survey *survey);
