#include "io/safetensors.h"

#include <string.h>

#include "io/json_walk.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are little-endian");

enum { LENGTH_BYTES = 8, LARGEST_HEADER = 100000000, COMPARED_BYTES = 1 << 14 };

#define OTHER ZL_DTYPE_COUNT

// A file may hold any of these, as long as we are not asked to load the others.
static const struct {
  const char *name;
  int bits;
  zl_dtype dtype;
} types[] = {
    {"F32", 32, ZL_FLOAT32}, {"F16", 16, ZL_FLOAT16},   {"BF16", 16, ZL_BFLOAT16},
    {"I64", 64, ZL_INT64},   {"F4", 4, OTHER},          {"F6_E2M3", 6, OTHER},
    {"F6_E3M2", 6, OTHER},   {"BOOL", 8, OTHER},        {"U8", 8, OTHER},
    {"I8", 8, OTHER},        {"F8_E5M2", 8, OTHER},     {"F8_E4M3", 8, OTHER},
    {"F8_E8M0", 8, OTHER},   {"F8_E4M3FNUZ", 8, OTHER}, {"F8_E5M2FNUZ", 8, OTHER},
    {"I16", 16, OTHER},      {"U16", 16, OTHER},        {"I32", 32, OTHER},
    {"U32", 32, OTHER},      {"C64", 64, OTHER},        {"F64", 64, OTHER},
    {"U64", 64, OTHER},
};

static zl_status find_data(const zl_file *file, int64_t *data_offset) {
  static const char lfs_pointer[] = "version "; // how its first line starts
  uint64_t length;
  if (file->size < LENGTH_BYTES) return zl_fail(ZL_INVALID, "it is too short to have a header");
  ZL_TRY(zl_file_read(file, 0, LENGTH_BYTES, &length));
  if (!memcmp(&length, lfs_pointer, LENGTH_BYTES))
    return zl_fail(ZL_INVALID, "it is a Git LFS pointer; `git lfs pull` fetches the weights");
  if (length > LARGEST_HEADER) {
    return zl_fail(ZL_INVALID, "its header would be %llu bytes, and the limit is %d",
                   (unsigned long long)length, LARGEST_HEADER);
  }
  *data_offset = LENGTH_BYTES + (int64_t)length;
  if (*data_offset > file->size) return zl_fail(ZL_INVALID, "it is cut short inside its header");
  return ZL_OK;
}

static zl_status parse_shape(const json_t *sizes, zl_shape *shape) {
  if (!json_is_array(sizes) || json_array_size(sizes) > ZL_MAX_DIMS)
    return zl_fail(ZL_INVALID, "the shape must be a list of at most %d sizes", ZL_MAX_DIMS);
  shape->rank = (int)json_array_size(sizes);
  for (int dim = 0; dim < shape->rank; dim++) {
    const json_t *size = json_array_get(sizes, dim);
    if (!json_is_integer(size)) return zl_fail(ZL_INVALID, "a size is not a whole number");
    shape->size[dim] = json_integer_value(size);
  }
  return zl_shape_check(shape);
}

static zl_status parse_entry(json_t *fields, int64_t data_offset, zl_safetensors_entry *entry) {
  const char *type_name;
  json_t *sizes;
  json_int_t begin, end;
  json_error_t error;
  if (json_unpack_ex(fields, &error, 0, "{s:s, s:o, s:[II!]}", "dtype", &type_name, "shape", &sizes,
                     "data_offsets", &begin, &end) != 0)
    return zl_fail(ZL_INVALID, "%s", error.text);
  int type = 0;
  while (type < ZL_COUNT(types) && strcmp(types[type].name, type_name) != 0) type++;
  if (type == ZL_COUNT(types)) return zl_fail(ZL_INVALID, "%s is not a dtype", type_name);
  ZL_TRY(parse_shape(sizes, &entry->shape));
  if (begin < 0 || end < begin || end > ZL_MAX_SIZE)
    return zl_fail(ZL_INVALID, "%lld to %lld is not a range of bytes", begin, end);
  if (zl_shape_count(&entry->shape) * types[type].bits != (end - begin) * 8) {
    return zl_fail(ZL_INVALID, "%lld bytes are the wrong size for %s of shape %s", end - begin,
                   type_name, zl_shape_text(&entry->shape).chars);
  }
  entry->type = types[type].name;
  entry->dtype = types[type].dtype;
  entry->offset = data_offset + begin;
  entry->bytes = end - begin;
  return ZL_OK;
}

static zl_status add_entry(zl_safetensors *archive, const char *name, json_t *fields,
                           int64_t data_offset) {
  zl_safetensors_entry *entry = &archive->entries[archive->count++];
  entry->name = zl_copy_string(name);
  if (!entry->name) return ZL_NO_MEMORY;
  if (parse_entry(fields, data_offset, entry) == ZL_OK) return ZL_OK;
  return zl_fail(ZL_INVALID, "tensor %s: %s", name, zl_message());
}

static const char metadata_key[] = "__metadata__";

typedef struct header_reader {
  zl_safetensors *archive;
  int64_t count, cost; // of the entries, as surveyed
  int64_t dearest;     // of the keys and values that are parsed and dropped
  bool is_bad_json;    // if the walk fails
} header_reader;

static zl_status refuse_metadata(header_reader *self) {
  self->is_bad_json = false;
  return zl_fail(ZL_INVALID, "%s must map strings to strings", metadata_key);
}

static zl_status pass_metadata(void *context, zl_json_walk *walk, const json_t *key) {
  (void)key;
  header_reader *self = context;
  self->dearest = zl_max(self->dearest, walk->last.cost);
  return zl_json_peek(walk) == '"' ? zl_json_skip(walk) : refuse_metadata(self);
}

static zl_status visit_member(void *context, zl_json_walk *walk, const json_t *key) {
  enum { ENTRY_COST = 1024 }; // here, and in the Lua tables that list it
  header_reader *self = context;
  const bool is_metadata = zl_json_is_text(key, metadata_key);
  if (is_metadata && zl_json_peek(walk) == '{')
    return zl_json_each(walk, "{}", pass_metadata, self);
  if (walk->is_survey) {
    self->count++;
    self->cost += ENTRY_COST + walk->last.cost;
    ZL_TRY(zl_json_skip(walk));
    self->dearest = zl_max(self->dearest, walk->last.cost);
    return ZL_OK;
  }
  json_t *fields;
  ZL_TRY(zl_json_take(walk, &fields));
  zl_status status = ZL_OK;
  if (is_metadata) {
    if (!json_is_null(fields)) status = refuse_metadata(self);
  } else if (self->archive->count == self->count) {
    status = zl_fail(ZL_IO, "%s changed while it was being read", walk->file->path);
  } else {
    status = add_entry(self->archive, json_string_value(key), fields, walk->end);
  }
  json_decref(fields);
  self->is_bad_json = status == ZL_OK;
  return status;
}

static zl_status walk_header(header_reader *self, int64_t data_offset, bool is_survey) {
  zl_json_walk walk = {.file = self->archive->file,
                       .start = LENGTH_BYTES,
                       .end = data_offset,
                       .largest = LARGEST_HEADER,
                       .flags = JSON_REJECT_DUPLICATES,
                       .is_survey = is_survey,
                       .at = LENGTH_BYTES};
  self->is_bad_json = true;
  zl_status status = zl_json_each(&walk, "{}", visit_member, self);
  if (status == ZL_OK) return zl_json_end(&walk);
  self->dearest = zl_max(self->dearest, walk.last.cost);
  return status;
}

static int by_name(const void *left, const void *right) {
  return strcmp(((const zl_safetensors_entry *)left)->name,
                ((const zl_safetensors_entry *)right)->name);
}

static zl_status check_names(zl_safetensors *archive) {
  zl_safetensors_entry *entries = archive->entries;
  qsort(entries, archive->count, sizeof *entries, by_name);
  for (int64_t i = 1; i < archive->count; i++) {
    if (by_name(&entries[i - 1], &entries[i]) == 0)
      return zl_fail(ZL_INVALID, "its header has the duplicate object key %s", entries[i].name);
  }
  return ZL_OK;
}

static int by_position(const void *left, const void *right) {
  const zl_safetensors_entry *a = left;
  const zl_safetensors_entry *b = right;
  if (a->offset != b->offset) return a->offset < b->offset ? -1 : 1;
  return a->bytes != b->bytes ? (a->bytes < b->bytes ? -1 : 1) : strcmp(a->name, b->name);
}

static zl_status check_layout(zl_safetensors *archive, int64_t data_offset) {
  qsort(archive->entries, archive->count, sizeof *archive->entries, by_position);
  int64_t end = data_offset;
  for (int64_t i = 0; i < archive->count; i++) {
    const zl_safetensors_entry *entry = &archive->entries[i];
    if (entry->offset > end)
      return zl_fail(ZL_INVALID, "there is a gap before tensor %s", entry->name);
    if (entry->offset < end)
      return zl_fail(ZL_INVALID, "tensors %s and %s overlap", entry[-1].name, entry->name);
    end += entry->bytes;
  }
  const long long size = archive->file->size;
  if (end > size)
    return zl_fail(ZL_INVALID, "it is cut short, at %lld of %lld bytes", size, (long long)end);
  if (end < size) return zl_fail(ZL_INVALID, "%lld bytes follow the last tensor", size - end);
  return ZL_OK;
}

static zl_status blame_file(zl_status status, const char *path) {
  if (status == ZL_INVALID) zl_set_message("%s is not a safetensors file: %s", path, zl_message());
  return status;
}

static zl_status read_header(zl_safetensors *archive, zl_memory *ram) {
  const char *path = archive->file->path;
  int64_t data_offset = 0;
  ZL_TRY(blame_file(find_data(archive->file, &data_offset), path));
  header_reader self = {.archive = archive};
  zl_status status = walk_header(&self, data_offset, true);
  if (status != ZL_OK && status != ZL_INVALID) return status;
  const int64_t cost = self.cost + self.dearest;
  status = zl_memory_make_way(ram, cost, cost);
  if (status != ZL_OK) return zl_fail(status, "%s: %s", path, zl_message());
  archive->entries = zl_allocate(self.count + 1, sizeof *archive->entries);
  if (!archive->entries) return ZL_NO_MEMORY;
  status = walk_header(&self, data_offset, false);
  if (status == ZL_INVALID && self.is_bad_json)
    zl_set_message("its header is not a JSON object: %s", zl_message());
  if (status == ZL_OK) status = check_names(archive);
  if (status == ZL_OK) status = check_layout(archive, data_offset);
  return blame_file(status, path);
}

zl_status zl_safetensors_open(const char *path, zl_memory *ram, zl_safetensors **result) {
  zl_safetensors *archive = zl_allocate(1, sizeof *archive);
  if (!archive) return ZL_NO_MEMORY;
  zl_status status = zl_file_open(path, &archive->file);
  if (status == ZL_OK) status = read_header(archive, ram);
  if (status == ZL_OK) {
    *result = archive;
  } else {
    zl_safetensors_close(archive);
  }
  return status;
}

void zl_safetensors_close(zl_safetensors *archive) {
  if (!archive) return;
  for (int64_t i = 0; i < archive->count; i++) free(archive->entries[i].name);
  free(archive->entries);
  zl_file_release(archive->file);
  free(archive);
}

static zl_shape flipped(zl_scope *scope, zl_shape shape, bool transposed, const char *name) {
  if (!transposed) return shape;
  if (shape.rank != 2) zl_refuse(scope, "%s is not a matrix, so it has no transpose", name);
  return ZL_SHAPE(shape.size[1], shape.size[0]);
}

zl_tensor *zl_safetensors_load(zl_scope *scope, const zl_safetensors *archive, int64_t index,
                               bool transposed, zl_dtype dtype) {
  const zl_safetensors_entry *entry = &archive->entries[index];
  if (dtype == OTHER) dtype = entry->dtype;
  if (entry->dtype == OTHER || zl_dtype_is_floating(entry->dtype) != zl_dtype_is_floating(dtype)) {
    zl_refuse(scope, "%s: tensor %s is %s, and weights must be F32, F16 or BF16",
              archive->file->path, entry->name, entry->type);
  }
  const zl_stored stored = {archive->file, entry->offset, entry->dtype,
                            flipped(scope, entry->shape, transposed, entry->name), transposed};
  return zl_stored_load(scope, &stored, dtype);
}

zl_status zl_safetensors_compare(const zl_safetensors *archive, int64_t a,
                                 const zl_safetensors *other, int64_t b, bool *equal) {
  const zl_safetensors_entry *left = &archive->entries[a];
  const zl_safetensors_entry *right = &other->entries[b];
  *equal = left->type == right->type && zl_shape_equal(&left->shape, &right->shape);
  char bytes[2][COMPARED_BYTES];
  for (int64_t done = 0; done < left->bytes && *equal; done += COMPARED_BYTES) {
    const int64_t size = zl_min(COMPARED_BYTES, left->bytes - done);
    ZL_TRY(zl_file_read(archive->file, left->offset + done, size, bytes[0]));
    ZL_TRY(zl_file_read(other->file, right->offset + done, size, bytes[1]));
    *equal = !memcmp(bytes[0], bytes[1], size);
  }
  return ZL_OK;
}

static zl_status describe(json_t *header, const zl_safetensors_entry *entry, int64_t *end) {
  int type = 0;
  while (type < ZL_COUNT(types) && types[type].dtype != entry->dtype) type++;
  if (type == ZL_COUNT(types))
    return zl_fail(ZL_INVALID, "%s is %s, which cannot be saved", entry->name,
                   zl_dtype_name(entry->dtype));
  if (json_object_get(header, entry->name))
    return zl_fail(ZL_INVALID, "the name %s is taken", entry->name);
  ZL_TRY(zl_shape_check(&entry->shape));
  json_t *sizes = json_array();
  int failed = 0;
  for (int dim = 0; dim < entry->shape.rank; dim++)
    failed |= json_array_append_new(sizes, json_integer(entry->shape.size[dim]));
  const json_int_t begin = *end;
  *end = zl_min(begin + zl_shape_count(&entry->shape) * zl_dtype_size(entry->dtype), ZL_MAX_SIZE);
  json_t *fields = json_pack("{s:s, s:o, s:[II]}", "dtype", types[type].name, "shape", sizes,
                             "data_offsets", begin, (json_int_t)*end);
  if (json_object_set_new(header, entry->name, fields) != 0 || failed)
    return zl_fail(ZL_INVALID, "%s cannot go in a header: is the name UTF-8?", entry->name);
  return ZL_OK;
}

// Padded, so that the data is aligned.
static zl_status write_header(const zl_file *file, const json_t *header, int64_t *data_offset) {
  const int64_t length = zl_round_up((int64_t)json_dumpb(header, NULL, 0, JSON_COMPACT), 8);
  *data_offset = LENGTH_BYTES + length;
  char *bytes = zl_allocate(*data_offset, 1);
  if (!bytes) return ZL_NO_MEMORY;
  memset(bytes, ' ', *data_offset);
  memcpy(bytes, &length, LENGTH_BYTES);
  const zl_status status = json_dumpb(header, bytes + LENGTH_BYTES, length, JSON_COMPACT) > 0
                               ? zl_file_write(file, 0, *data_offset, bytes)
                               : zl_fail(ZL_NO_MEMORY, "no memory for a safetensors header");
  free(bytes);
  return status;
}

zl_status zl_safetensors_create(const char *path, const zl_safetensors_entry *entries,
                                int64_t count, zl_safetensors **result) {
  zl_safetensors *archive = zl_allocate(1, sizeof *archive);
  if (!archive) return ZL_NO_MEMORY;
  json_t *header = json_pack("{s:{s:s}}", metadata_key, "format", "pt");
  int64_t end = 0;
  int64_t data_offset = 0;
  archive->entries = zl_allocate(count + 1, sizeof *archive->entries);
  zl_status status = archive->entries ? ZL_OK : ZL_NO_MEMORY;
  for (int64_t i = 0; i < count && status == ZL_OK; i++)
    status = describe(header, &entries[i], &end);
  if (status == ZL_OK) status = zl_file_create(path, &archive->file);
  if (status == ZL_OK) status = write_header(archive->file, header, &data_offset);
  for (int64_t i = 0; i < count && status == ZL_OK; i++)
    status =
        add_entry(archive, entries[i].name, json_object_get(header, entries[i].name), data_offset);
  json_decref(header);
  if (status == ZL_OK) {
    *result = archive;
  } else {
    zl_safetensors_close(archive);
  }
  return status;
}

void zl_safetensors_write(zl_scope *scope, const zl_safetensors *archive, int64_t index,
                          bool transposed, zl_tensor *rows, int64_t first_row) {
  const zl_safetensors_entry *entry = &archive->entries[index];
  const zl_stored stored = {archive->file, entry->offset, entry->dtype,
                            flipped(scope, entry->shape, transposed, entry->name), transposed};
  const int64_t width = zl_shape_product(&stored.shape, 1, stored.shape.rank);
  const int64_t count = zl_tensor_count(rows);
  if (entry->dtype == OTHER || width == 0 || count % width != 0 ||
      first_row + count / width > zl_shape_count(&stored.shape) / width)
    zl_refuse(scope, "these are not rows of %s", entry->name);
  zl_stored_write(scope, &stored, rows, first_row);
}
