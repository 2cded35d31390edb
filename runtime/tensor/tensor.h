// A tensor is a strided view on a counted storage. Nothing here is recorded on the tape.
#pragma once

#include "tensor/scope.h"
#include "tensor/spec.h"

// Where an acquired slab's first element is.
typedef struct zl_place {
  zl_buffer *buffer;
  int64_t offset; // in bytes
} zl_place;

// Elements that live elsewhere, in slabs: how the dispatcher and the tape reach the fetcher.
typedef struct zl_source zl_source;
typedef struct zl_source_methods {
  // The place is good until the release, which follows every acquire that succeeded. Only a
  // parameter's own source has more than `acquire` and `detach`.
  zl_place (*acquire)(zl_source *source, zl_scope *scope, int64_t slab, zl_access access);
  void (*release)(zl_source *source, zl_scope *scope, int64_t slab, zl_access access);
  // A backward pass calls these for each parameter that it will reach. The first returns the
  // tensor into which the pass writes the gradient. The last is called once all the
  // passes of a wave are over, even after a failure.
  zl_tensor *(*gradient_begin)(zl_source *source, zl_scope *scope);
  void (*gradient_done)(zl_source *source, zl_scope *scope, int64_t slab, bool written);
  void (*gradient_end)(zl_source *source, zl_scope *scope);
  // Follows a write of float32 values, which are contiguous, to all of its halves.
  void (*keep_exact)(zl_source *source, zl_scope *scope, zl_tensor *values);
  // The slowest tier that any of this rank's share is in.
  zl_tier (*tier)(const zl_source *source);
  // The storage is gone.
  void (*detach)(zl_source *source);
} zl_source_methods;

struct zl_source {
  const zl_source_methods *methods;
  int64_t slab_elements;
};

// Elements that can be produced, in any range, when they are needed.
typedef struct zl_initializer zl_initializer;
struct zl_initializer {
  int64_t references;
  zl_initializer *base; // what it is built on, or NULL
  int depth;            // of those
  // Writes the elements from `first` on into a contiguous vector.
  void (*fill)(const zl_initializer *initializer, zl_scope *scope, zl_tensor *vector,
               int64_t first);
  void (*destroy)(zl_initializer *initializer);
};

// The elements are in the source if there is one; else in the buffer; else the storage is meta.
typedef struct zl_storage {
  int64_t references;
  zl_runtime *runtime;
  zl_dtype dtype;
  int64_t count;
  uint64_t born, version; // on the runtime's clock; the version is the time of the last write
  uint64_t counts_up_at;  // a version at which it held 0, 1, 2, ...
  uint64_t bounded_at;    // and one at which all its elements were from 0 to below `bound`
  int64_t bound;
  uint64_t written_by; // of a module's buffer: the birth of the last micro-batch that wrote it
  char *name;          // for messages, or NULL
  // A frozen parameter may be kept narrower than its views: as halves in its chunk, or encoded (see
  // encoded.h). `dtype` is then that half or encoding, and each use widens what it reads.
  bool narrowed;
  zl_dtype narrow_dtype; // of its chunk
  zl_blocks blocks;      // of an encoding
  zl_source *source;
  zl_buffer *buffer;
  zl_initializer *initializer;
} zl_storage;

typedef enum zl_role { ZL_PLAIN, ZL_PARAMETER, ZL_MODULE_BUFFER } zl_role;

struct zl_tensor {
  int64_t references;
  zl_storage *storage;
  zl_dtype dtype;
  zl_shape shape;
  int64_t stride[ZL_MAX_DIMS], offset;
  zl_spec spec; // with a cut dim, `shape` is the tile's; views made here have none
  zl_role role; // a parameter or module buffer is the whole of its storage
  bool requires_grad;
  zl_node *node; // what made it, unless it is a leaf
  int output;    // which of the node's results it is
  zl_tensor *grad;
  zl_callback *gradient_hook;
  int64_t users;        // those references through which backward may reach it: handles and tapes
  struct zl_sink *sink; // of a leaf, in the newest backward pass that has reached it
};

// NULL is harmless to these two.
zl_tensor *zl_tensor_retain(zl_tensor *tensor);
void zl_tensor_release(zl_tensor *tensor);
// Likewise, for a reference that counts among its users.
zl_tensor *zl_tensor_add_user(zl_tensor *tensor);
void zl_tensor_drop_user(zl_tensor *tensor);

static inline int64_t zl_tensor_count(const zl_tensor *tensor) {
  return zl_shape_count(&tensor->shape);
}

static inline bool zl_tensor_is_meta(const zl_tensor *tensor) {
  return !tensor->storage->source && !tensor->storage->buffer;
}

static inline bool zl_tensor_is_sharded(const zl_tensor *tensor) {
  return tensor->role == ZL_PARAMETER && tensor->storage->source;
}

// Whether it shows all of a sharded parameter's halves, in their order.
bool zl_tensor_is_whole_halves(const zl_tensor *tensor);

static inline bool zl_tensor_is_tiled(const zl_tensor *tensor) {
  return tensor && tensor->spec.count > 0;
}

static inline const zl_shape *zl_whole_shape(const zl_tensor *tensor) {
  return tensor->spec.count > 0 ? &tensor->spec.whole : &tensor->shape;
}

// Gives a leaf the storage, layout and spec of another, which gets the leaf's.
void zl_tensor_swap_values(zl_tensor *leaf, zl_tensor *other);

// Refuses a narrowed parameter, to which new values would be rounded.
zl_status zl_require_wide(const zl_tensor *tensor);

bool zl_tensor_is_contiguous(const zl_tensor *tensor);

// Its storage's name, or else words such as "a [2, 3] tensor".
zl_text zl_tensor_label(const zl_tensor *tensor);
zl_status zl_tensor_set_name(zl_tensor *tensor, const char *name);

// Refuses a meta tensor, and returns whether the scope is still sound.
bool zl_require_values(zl_scope *scope, const zl_tensor *tensor);

// A contiguous tensor whose storage has no elements yet.
zl_tensor *zl_hollow(zl_scope *scope, zl_dtype dtype, zl_shape shape);
// A contiguous tensor with undefined values.
zl_tensor *zl_empty(zl_scope *scope, zl_dtype dtype, zl_shape shape);
zl_tensor *zl_empty_like(zl_scope *scope, const zl_tensor *tensor);

// Views. The caller has checked the arguments. Each is new, so the caller may adjust it further.
zl_tensor *zl_alias(zl_scope *scope, const zl_tensor *tensor);
zl_tensor *zl_slice(zl_scope *scope, const zl_tensor *tensor, int dim, int64_t start,
                    int64_t length);
zl_tensor *zl_swap_dims(zl_scope *scope, const zl_tensor *tensor, int a, int b);
zl_tensor *zl_broadcast(zl_scope *scope, const zl_tensor *tensor, zl_shape shape);
// NULL, without failing, if the strides do not allow it. They do if the tensor is contiguous.
zl_tensor *zl_view_as(zl_scope *scope, const zl_tensor *tensor, zl_shape shape);
// Elements [first, first + count) of the storage.
zl_tensor *zl_storage_range(zl_scope *scope, const zl_tensor *tensor, int64_t first, int64_t count);

// A tensor's rows in ranges that depend on its shape alone. All but the largest tensors have one.
typedef struct zl_slabs {
  int64_t count, rows, elements; // the last slab may be shorter
} zl_slabs;

zl_slabs zl_slabs_of(const zl_runtime *runtime, const zl_shape *shape);
zl_tensor *zl_slab(zl_scope *scope, const zl_tensor *tensor, int64_t slab);
