#include "io/inflow.h"

#include <string.h>
#include <zlib.h>
#define ZSTD_STATIC_LINKING_ONLY // for the estimate, which the shared library exports too
#include <zstd.h>

#include "base/allocate.h"
#include "base/library.h"
#include "base/sizes.h"

typedef struct output {
  char *bytes;
  int64_t count, size;
} output;

struct zl_inflow {
  zl_file *file;
  zl_memory *ram;
  const char *format; // NULL for plain bytes
  zl_status (*step)(zl_inflow *self, output *out);
  bool is_inside; // a frame or member, which must end before the file does
  int64_t cost;
  z_stream gzip;
  struct {
    ZSTD_DCtx *context;
    __typeof__(ZSTD_createDCtx) *open;
    __typeof__(ZSTD_freeDCtx) *close;
    __typeof__(ZSTD_DCtx_setParameter) *set;
    __typeof__(ZSTD_estimateDStreamSize_fromFrame) *estimate;
    __typeof__(ZSTD_decompressStream) *decompress;
    __typeof__(ZSTD_isError) *is_error;
    __typeof__(ZSTD_getErrorName) *describe;
  } zstd;
  int64_t offset, used, held; // input[used] to input[held] come just before that place in the file
  uint8_t input[1 << 15];
};

// Keeps a whole zstd header in the input, unless the file ends first.
static zl_status refill(zl_inflow *self) {
  const int64_t kept = self->held - self->used;
  const int64_t more = zl_min((int64_t)sizeof self->input - kept, self->file->size - self->offset);
  if (kept >= ZSTD_FRAMEHEADERSIZE_MAX || more == 0) return ZL_OK;
  memmove(self->input, self->input + self->used, kept);
  self->used = 0;
  self->held = kept;
  ZL_TRY(zl_file_read(self->file, self->offset, more, self->input + kept));
  self->offset += more;
  self->held += more;
  return ZL_OK;
}

static zl_status damaged(const zl_inflow *self, const char *reason) {
  return zl_fail(ZL_INVALID, "%s is damaged: %s says '%s'", self->file->path, self->format, reason);
}

static zl_status copy(zl_inflow *self, output *out) {
  const int64_t count = zl_min(self->held - self->used, out->size - out->count);
  memcpy(out->bytes + out->count, self->input + self->used, count);
  self->used += count;
  out->count += count;
  return ZL_OK;
}

static zl_status step_gzip(zl_inflow *self, output *out) {
  z_stream *gzip = &self->gzip;
  if (!self->is_inside && self->input[self->used] == 0) { // padding, which gzip also passes over
    self->used++;
    return ZL_OK;
  }
  if (!self->is_inside) inflateReset(gzip);
  gzip->next_in = self->input + self->used;
  gzip->avail_in = (uInt)(self->held - self->used);
  gzip->next_out = (Bytef *)out->bytes + out->count;
  gzip->avail_out = (uInt)(out->size - out->count);
  const int code = inflate(gzip, Z_NO_FLUSH);
  self->used = self->held - gzip->avail_in;
  out->count = out->size - gzip->avail_out;
  self->is_inside = code != Z_STREAM_END;
  if (code == Z_OK || code == Z_STREAM_END || code == Z_BUF_ERROR) return ZL_OK;
  return damaged(self, gzip->msg ? gzip->msg : zError(code));
}

// A frame says how large a window it needs. A bad header is left for the decoder to describe.
static zl_status make_way_for_frame(zl_inflow *self) {
  const size_t cost = self->zstd.estimate(self->input + self->used, self->held - self->used);
  if (self->zstd.is_error(cost) || (int64_t)cost <= self->cost) return ZL_OK;
  self->cost = (int64_t)cost;
  const zl_status status = zl_memory_make_way(self->ram, self->cost, self->cost + 8 * ZL_MIB);
  if (status == ZL_OK) return ZL_OK;
  return zl_fail(status, "%s, for zstd's window: %s", self->file->path, zl_message());
}

static zl_status step_zstd(zl_inflow *self, output *out) {
  if (!self->is_inside) ZL_TRY(make_way_for_frame(self));
  ZSTD_inBuffer from = {self->input, self->held, self->used};
  ZSTD_outBuffer to = {out->bytes, out->size, out->count};
  const size_t code = self->zstd.decompress(self->zstd.context, &to, &from);
  if (self->zstd.is_error(code)) return damaged(self, self->zstd.describe(code));
  self->used = (int64_t)from.pos;
  out->count = (int64_t)to.pos;
  self->is_inside = code != 0;
  return ZL_OK;
}

static zl_status start_gzip(zl_inflow *self) {
  self->format = "gzip";
  self->step = step_gzip;
  if (inflateInit2(&self->gzip, 16 + MAX_WBITS) == Z_OK) return ZL_OK;
  return zl_fail(ZL_NO_MEMORY, "out of memory for gzip");
}

static zl_status start_zstd(zl_inflow *self) {
  const zl_symbol symbols[] = {{"ZSTD_createDCtx", &self->zstd.open},
                               {"ZSTD_freeDCtx", &self->zstd.close},
                               {"ZSTD_DCtx_setParameter", &self->zstd.set},
                               {"ZSTD_estimateDStreamSize_fromFrame", &self->zstd.estimate},
                               {"ZSTD_decompressStream", &self->zstd.decompress},
                               {"ZSTD_isError", &self->zstd.is_error},
                               {"ZSTD_getErrorName", &self->zstd.describe},
                               {0}};
  if (zl_library_load("libzstd.so.1", symbols) != ZL_OK)
    return zl_fail(ZL_INVALID, "%s needs libzstd: %s", self->file->path, zl_message());
  self->format = "zstd";
  self->step = step_zstd;
  self->zstd.context = self->zstd.open();
  if (!self->zstd.context) return zl_fail(ZL_NO_MEMORY, "out of memory for zstd");
  self->zstd.set(self->zstd.context, ZSTD_d_windowLogMax, ZSTD_WINDOWLOG_MAX); // the budget decides
  return ZL_OK;
}

static zl_status start(zl_inflow *self, const char *path) {
  ZL_TRY(zl_file_open(path, &self->file));
  ZL_TRY(refill(self));
  uint32_t magic;
  memcpy(&magic, self->input, sizeof magic);
  if (memcmp(self->input, "\x1F\x8B\x08", 3) == 0) return start_gzip(self);
  if (magic == ZSTD_MAGICNUMBER ||
      (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START)
    return start_zstd(self);
  return ZL_OK;
}

zl_status zl_inflow_open(const char *path, zl_memory *ram, zl_inflow **inflow) {
  zl_inflow *self = zl_allocate(1, sizeof *self);
  if (!self) return ZL_NO_MEMORY;
  self->ram = ram;
  self->step = copy;
  const zl_status status = start(self, path);
  if (status != ZL_OK) zl_inflow_close(self);
  *inflow = status == ZL_OK ? self : NULL;
  return status;
}

void zl_inflow_close(zl_inflow *self) {
  if (!self) return;
  if (self->step == step_gzip) inflateEnd(&self->gzip);
  if (self->step == step_zstd) self->zstd.close(self->zstd.context);
  zl_file_release(self->file);
  free(self);
}

zl_status zl_inflow_read(zl_inflow *self, char *bytes, int64_t size, int64_t *count) {
  output out = {bytes, 0, size};
  while (out.count < size) {
    ZL_TRY(refill(self));
    const bool has_input = self->used < self->held;
    if (!has_input && !self->is_inside) break;
    const int64_t before = out.count;
    ZL_TRY(self->step(self, &out));
    if (!has_input && out.count == before && self->is_inside) {
      return zl_fail(ZL_INVALID, "%s is truncated: its %s data stops before its end",
                     self->file->path, self->format);
    }
  }
  *count = out.count;
  return ZL_OK;
}

int64_t zl_inflow_size(const zl_inflow *self) {
  return self->format ? -1 : self->file->size;
}

int64_t zl_inflow_cost(const zl_inflow *self) {
  return self->cost;
}
