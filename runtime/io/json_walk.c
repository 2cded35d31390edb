#include "io/json_walk.h"

#include "base/allocate.h"
#include "base/sizes.h"

// Any byte may be in the lexer's growing buffer, in jansson's string and in Lua's. A mark also
// brings a node of each tree, and a place in its parent. Counting those in strings too does no
// harm.
enum { BYTE_COST = 4, LARGEST_IN_SURVEY = 256 };
static const uint16_t mark_costs[UINT8_MAX + 1] = {
    ['{'] = 320, ['['] = 240, [':'] = 232, [','] = 80, ['"'] = 64};

int64_t zl_json_cost(const char *text, int64_t size) {
  int64_t cost = BYTE_COST * size;
  for (int64_t i = 0; i < size; i++) cost += mark_costs[(uint8_t)text[i]];
  return cost;
}

static bool in_window(const zl_json_walk *walk, int64_t at) {
  return at >= walk->window_start && at < walk->window_start + walk->window_size;
}

static bool move_window(zl_json_walk *walk, int64_t at) {
  if (at >= walk->end || walk->failure != ZL_OK) return false;
  const int64_t size = zl_min(sizeof walk->window, walk->end - at);
  walk->failure = zl_file_read(walk->file, at, size, walk->window);
  walk->window_start = at;
  walk->window_size = walk->failure == ZL_OK ? size : 0;
  return walk->failure == ZL_OK;
}

// -1 at the end, and after a failure to read.
static inline int byte_at(zl_json_walk *walk, int64_t at) {
  if (!in_window(walk, at) && !move_window(walk, at)) return -1;
  return (uint8_t)walk->window[at - walk->window_start];
}

static zl_status fail_here(zl_json_walk *walk, const char *problem, const char *detail) {
  long long line = 1;
  for (int64_t i = walk->start; i < walk->at; i++) line += byte_at(walk, i) == '\n';
  ZL_TRY(walk->failure);
  return zl_fail(ZL_INVALID, "line %lld: %s%s", line, problem, detail);
}

static bool is_space(int byte) {
  return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

int zl_json_peek(zl_json_walk *walk) {
  int byte;
  while (is_space(byte = byte_at(walk, walk->at))) walk->at++;
  return byte;
}

static bool accept(zl_json_walk *walk, char mark) {
  const bool found = zl_json_peek(walk) == mark;
  walk->at += found;
  return found;
}

static zl_status expect(zl_json_walk *walk, char mark) {
  if (accept(walk, mark)) return ZL_OK;
  return fail_here(walk, "the JSON needs ", (char[]){'\'', mark, '\'', 0});
}

// A number or a word ends before one of these.
static bool is_delimiter(int byte) {
  return byte == ',' || byte == '}' || byte == ']' || is_space(byte);
}

zl_status zl_json_skip(zl_json_walk *walk) {
  zl_json_peek(walk);
  int64_t size = 0, cost = 0, depth = 0;
  bool in_string = false, is_escaped = false;
  for (int byte; size <= walk->largest && (byte = byte_at(walk, walk->at + size)) >= 0;) {
    if (size > 0 && !in_string && depth == 0 && is_delimiter(byte)) break;
    size++;
    cost += BYTE_COST + mark_costs[byte];
    if (in_string) {
      in_string = is_escaped || byte != '"';
      is_escaped = !is_escaped && byte == '\\';
      if (!in_string && depth == 0) break;
    } else if (byte == '}' || byte == ']') {
      if (--depth <= 0) break;
    } else {
      in_string = byte == '"';
      depth += byte == '{' || byte == '[';
    }
  }
  if (size > walk->largest)
    return fail_here(walk, "a value is past the limit of ", zl_size_text(walk->largest).chars);
  walk->at += size;
  walk->last = (zl_json_extent){size, cost};
  return walk->failure;
}

// Most of a vocabulary is strings without escapes and small whole numbers, for which starting
// jansson's parser would take most of the time. NULL for anything else.
static json_t *parse_plain(const char *text, int64_t size) {
  enum { MOST_DIGITS = 18 };
  if (size >= 2 && text[0] == '"' && text[size - 1] == '"') {
    for (int64_t i = 1; i < size - 1; i++)
      if (text[i] == '\\' || text[i] == '"' || (uint8_t)text[i] < ' ') return NULL;
    return json_stringn(text + 1, size - 2);
  }
  if (size == 0 || size > MOST_DIGITS || text[0] == '0') return NULL;
  json_int_t number = 0;
  for (int64_t i = 0; i < size; i++) {
    if (text[i] < '0' || text[i] > '9') return NULL;
    number = 10 * number + (text[i] - '0');
  }
  return json_integer(number);
}

static zl_status parse(zl_json_walk *walk, const char *text, int64_t size, json_t **value) {
  json_error_t error;
  *value = parse_plain(text, size);
  if (!*value) *value = json_loadb(text, size, JSON_DECODE_ANY | walk->flags, &error);
  if (*value) return ZL_OK;
  walk->at += error.position - size;
  return fail_here(walk, "bad JSON: ", error.text);
}

zl_status zl_json_take(zl_json_walk *walk, json_t **value) {
  *value = json_null();
  ZL_TRY(zl_json_skip(walk));
  const int64_t size = walk->last.size, start = walk->at - size;
  if (walk->is_survey && size > LARGEST_IN_SURVEY) return ZL_OK;
  if (in_window(walk, start) && in_window(walk, walk->at - 1))
    return parse(walk, walk->window + (start - walk->window_start), size, value);
  char *text = zl_allocate(size, 1);
  if (!text) return ZL_NO_MEMORY;
  zl_status status = zl_file_read(walk->file, start, size, text);
  if (status == ZL_OK) status = parse(walk, text, size, value);
  free(text);
  return status;
}

zl_status zl_json_each(zl_json_walk *walk, const char *brackets, zl_json_visit *visit,
                       void *context) {
  ZL_TRY(expect(walk, brackets[0]));
  if (accept(walk, brackets[1])) return ZL_OK;
  do {
    json_t *key = NULL;
    zl_status status = ZL_OK;
    if (brackets[0] == '{') {
      const bool is_text = zl_json_peek(walk) == '"';
      ZL_TRY(zl_json_take(walk, &key));
      status = is_text ? expect(walk, ':') : fail_here(walk, "a key is not text", "");
    }
    if (status == ZL_OK) status = visit(context, walk, key);
    json_decref(key);
    ZL_TRY(status);
  } while (accept(walk, ','));
  return expect(walk, brackets[1]);
}

zl_status zl_json_end(zl_json_walk *walk) {
  return zl_json_peek(walk) < 0 ? walk->failure : fail_here(walk, "text follows the JSON", "");
}
