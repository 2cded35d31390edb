// Tokens that are cut out of the text before it is split into words.
#pragma once

#include "io/unicode.h"

enum { ZL_LONGEST_ADDED_TOKEN = 256 };

typedef struct zl_added_token {
  zl_bytes text;
  uint32_t id;
  bool single_word;    // it does not count beside a letter or digit
  bool lstrip, rstrip; // it swallows the white space on that side
} zl_added_token;

// All zeros is empty. Set `lead` before adding.
typedef struct zl_added_tokens {
  ZL_ARRAY(zl_added_token) sorted;
  int64_t lead;     // the size of a prefix that the normalizer gave them all
  bool starts[256]; // by the first byte after that
  int64_t longest;
  bool looks_around; // a token changes what is beside it, or depends on that, as with rstrip
} zl_added_tokens;

// Takes over the token's text, which is longer than the lead, even on failure. Finish before
// searching.
zl_status zl_added_tokens_add(zl_added_tokens *tokens, zl_added_token token);
zl_status zl_added_tokens_finish(zl_added_tokens *tokens);
void zl_added_tokens_clear(zl_added_tokens *tokens);

// A search through valid text. Set `text`, and leave the rest zero.
typedef struct zl_added_search {
  zl_string text;
  int64_t at, taken, spaces_end;
} zl_added_search;

// Returns the next token, or NULL at the end. `plain` is the text before either.
const zl_added_token *zl_added_tokens_next(const zl_added_tokens *tokens, zl_added_search *search,
                                           zl_string *plain);

// Whether cutting the text at `cut` could change what is found, whatever may follow the text.
// There is no white space just before the cut. A token's lead need not be in the text.
bool zl_added_tokens_straddle(const zl_added_tokens *tokens, zl_string text, int64_t cut);
