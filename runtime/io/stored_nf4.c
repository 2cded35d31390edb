#include "io/stored_nf4.h"

#include <string.h>

#include "tensor/encoded.h"
#include "tensor/initializer.h"
#include "tensor/launch.h"

enum { CODE_BYTES = ZL_NF4_BLOCK / 2, NESTED_LEVELS = 256 };

typedef struct reader {
  zl_block_initializer blocks;
  struct {
    zl_watched_file watched;
    int64_t offset, bytes;
  } parts[ZL_NF4_PART_COUNT];
  int64_t repeats, nested_block; // our blocks in one of the file's, and those in a nested one
  float nested_offset;
} reader;

// What lies past the part's end is zeros.
static void *read_part(zl_scope *scope, const reader *self, zl_nf4_part part, int64_t first,
                       int64_t count, int64_t size) {
  const zl_watched_file *watched = &self->parts[part].watched;
  void *bytes = zl_scope_allocate(scope, count, size);
  if (bytes)
    zl_check(scope,
             zl_file_read(watched->file, self->parts[part].offset + first * size,
                          zl_min(count * size, self->parts[part].bytes - first * size), bytes));
  zl_require_unchanged(scope, watched);
  return bytes;
}

static float *read_absmax(zl_scope *scope, const reader *self, int64_t first, int64_t count) {
  if (!self->nested_block)
    return read_part(scope, self, ZL_NF4_ABSMAX, first, count, sizeof(float));
  const int64_t outer = first / self->nested_block;
  uint8_t *codes = read_part(scope, self, ZL_NF4_ABSMAX, first, count, 1);
  float *levels = read_part(scope, self, ZL_NF4_NESTED_MAP, 0, NESTED_LEVELS, sizeof *levels);
  float *scales =
      read_part(scope, self, ZL_NF4_NESTED_ABSMAX, outer,
                zl_divide_up(first + count, self->nested_block) - outer, sizeof *scales);
  float *absmax = zl_scope_allocate(scope, count, sizeof *absmax);
  for (int64_t i = 0; absmax && i < count; i++)
    absmax[i] =
        levels[codes[i]] * scales[(first + i) / self->nested_block - outer] + self->nested_offset;
  free(codes);
  free(levels);
  free(scales);
  return absmax;
}

static zl_tensor *read_blocks(const zl_block_initializer *initializer, zl_scope *scope,
                              zl_range blocks) {
  const reader *self = (const reader *)initializer;
  zl_tensor *words = zl_empty(scope, ZL_FLOAT32, ZL_SHAPE(blocks.count, initializer->words));
  if (scope->runtime->backend->dry) {
    zl_tensor_write(scope, words, "");
    return words;
  }
  const int64_t first = blocks.first / self->repeats, size = sizeof(float) + CODE_BYTES;
  float *absmax = read_absmax(scope, self, first,
                              zl_divide_up(blocks.first + blocks.count, self->repeats) - first);
  uint8_t *codes = read_part(scope, self, ZL_NF4_CODES, blocks.first, blocks.count, CODE_BYTES);
  uint8_t *bytes = zl_scope_allocate(scope, blocks.count, size);
  for (int64_t i = 0; bytes && i < blocks.count; i++) {
    memcpy(bytes + i * size, &absmax[(blocks.first + i) / self->repeats - first], sizeof(float));
    uint8_t *to = bytes + i * size + sizeof(float);
    const uint8_t *from = codes + i * CODE_BYTES;
    for (int j = 0; j < CODE_BYTES; j++)
      to[j] = (uint8_t)(from[j] << 4 | from[j] >> 4); // the file has the high half first
  }
  zl_tensor_write(scope, words, bytes);
  free(absmax);
  free(codes);
  free(bytes);
  return words;
}

static void destroy(zl_initializer *initializer) {
  for (int part = 0; part < ZL_NF4_PART_COUNT; part++)
    zl_file_release(((reader *)initializer)->parts[part].watched.file);
  free(initializer);
}

// Codes may be stored as any dtype, and padded to a whole element of it.
static void take_part(zl_scope *scope, reader *self, const zl_stored_nf4 *stored, zl_nf4_part part,
                      const char *type, int64_t bytes) {
  const zl_safetensors *archive = stored->parts[part].archive;
  const zl_safetensors_entry *entry = &archive->entries[stored->parts[part].index];
  if (type ? strcmp(entry->type, type) != 0 || entry->bytes != bytes
           : entry->bytes < bytes || entry->bytes > bytes + 3) {
    zl_refuse(scope, "%s: %s has %lld bytes of %s, but a matrix of %s needs %lld of %s",
              archive->file->path, entry->name, (long long)entry->bytes, entry->type,
              zl_shape_text(&stored->shape).chars, (long long)bytes, type ? type : "U8");
  }
  self->parts[part].watched = zl_watch_file(scope, archive->file);
  self->parts[part].offset = entry->offset;
  self->parts[part].bytes = entry->bytes;
}

static void check_levels(zl_scope *scope, const reader *self, zl_stored_part part) {
  static const float nf4[ZL_NF4_LEVEL_COUNT] = ZL_NF4_LEVELS;
  float *levels = read_part(scope, self, ZL_NF4_LEVEL_MAP, 0, ZL_NF4_LEVEL_COUNT, sizeof *levels);
  for (int i = 0; i < ZL_NF4_LEVEL_COUNT && zl_ok(scope); i++) {
    if (levels[i] == nf4[i]) continue;
    zl_refuse(scope, "%s: %s does not hold NF4's levels", part.archive->file->path,
              part.archive->entries[part.index].name);
  }
  free(levels);
}

zl_tensor *zl_stored_nf4_load(zl_scope *scope, const zl_stored_nf4 *stored) {
  const zl_blocks blocks = zl_blocks_of(ZL_NF4, 0);
  const bool is_nested =
      stored->parts[ZL_NF4_NESTED_MAP].archive && stored->parts[ZL_NF4_NESTED_ABSMAX].archive;
  reader *self = zl_scope_allocate(scope, 1, sizeof *self);
  if (!self) return NULL;
  *self = (reader){{{.references = 1, .fill = zl_fill_blocks, .destroy = destroy},
                    blocks.words,
                    zl_blocks_in_piece(scope->runtime, blocks.elements),
                    read_blocks},
                   .repeats = stored->block / blocks.elements,
                   .nested_block = is_nested ? stored->nested_block : 0,
                   .nested_offset = stored->nested_offset};
  const int64_t count = zl_shape_count(&stored->shape), scales = zl_divide_up(count, stored->block),
                size = sizeof(float);
  take_part(scope, self, stored, ZL_NF4_CODES, NULL, zl_divide_up(count, 2));
  take_part(scope, self, stored, ZL_NF4_LEVEL_MAP, "F32", ZL_NF4_LEVEL_COUNT * size);
  take_part(scope, self, stored, ZL_NF4_ABSMAX, is_nested ? "U8" : "F32",
            is_nested ? scales : scales * size);
  if (is_nested) {
    take_part(scope, self, stored, ZL_NF4_NESTED_MAP, "F32", NESTED_LEVELS * size);
    take_part(scope, self, stored, ZL_NF4_NESTED_ABSMAX, "F32",
              zl_divide_up(scales, stored->nested_block) * size);
  }
  check_levels(scope, self, stored->parts[ZL_NF4_LEVEL_MAP]);
  const zl_tensor *words = zl_meta_create(
      scope, ZL_FLOAT32, ZL_SHAPE(zl_divide_up(count, blocks.elements), blocks.words),
      &self->blocks.initializer);
  return zl_encoded(scope, words, ZL_NF4, ZL_FLOAT32, stored->shape);
}
