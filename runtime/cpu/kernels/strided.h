// Walks the views of a pointwise kernel in tiles. Where a view's tile is not contiguous (it is
// broadcast, strided or transposed) it passes through scratch, so the arithmetic sees no strides.
#pragma once

#include "cpu/kernels/pointwise.h"
#include "cpu/kernels/spread.h"
#include "cpu/kernels/transpose.h"

enum { WALK_VIEWS = 4, TILE_ELEMENTS = 2048, LONG_ROW = 256, TRANSPOSED_COLUMNS = 64 };

typedef struct walk_dim {
  int64_t size, stride[WALK_VIEWS];
} walk_dim;

typedef struct walk {
  const zl_launch *launch;
  int views, rank;            // the rank is 2 or more
  walk_dim dims[ZL_MAX_DIMS]; // innermost first: a tile's columns, then its rows
  int64_t tile[2];            // columns, rows
} walk;

// Orders the dims by the output's strides, and joins those that are one run in every view.
static void order_dims(walk *plan) {
  const zl_view *views = plan->launch->views;
  int count = 0;
  for (int dim = views[0].shape.rank - 1; dim >= 0; dim--) {
    walk_dim next = {.size = views[0].shape.size[dim]};
    if (next.size == 1) continue;
    for (int view = 0; view < plan->views; view++) next.stride[view] = views[view].stride[dim];
    int place = count++;
    for (; place > 0 && plan->dims[place - 1].stride[0] > next.stride[0]; place--) {
      plan->dims[place] = plan->dims[place - 1];
    }
    plan->dims[place] = next;
  }
  plan->rank = count > 0;
  for (int dim = 1; dim < count; dim++) {
    walk_dim *inner = &plan->dims[plan->rank - 1];
    bool joins = true;
    for (int view = 0; view < plan->views; view++) {
      joins = joins && plan->dims[dim].stride[view] == inner->stride[view] * inner->size;
    }
    if (joins) {
      inner->size *= plan->dims[dim].size;
    } else {
      plan->dims[plan->rank++] = plan->dims[dim];
    }
  }
  while (plan->rank < 2) plan->dims[plan->rank++] = (walk_dim){1, {1, 1, 1, 1}};
}

// If an input is contiguous along an outer dim, makes that dim the tile's rows.
static bool face_transposed(walk *plan) {
  for (int view = 1; view < plan->views; view++) {
    for (int dim = 1; dim < plan->rank; dim++) {
      walk_dim found = plan->dims[dim];
      if (plan->dims[0].stride[view] > 1 && found.stride[view] == 1 && found.size > 1) {
        plan->dims[dim] = plan->dims[1];
        plan->dims[1] = found;
        return true;
      }
    }
  }
  return false;
}

// Elements with their strides: along a row, then between rows.
typedef struct tile_place {
  char *data;
  int64_t step, stride;
} tile_place;

INLINE void move_sized(int64_t size, tile_place to, tile_place from, int64_t rows,
                       int64_t columns) {
  for (int64_t row = 0; row < rows; row++) {
    char *restrict target = to.data + row * to.stride * size;
    const char *restrict source = from.data + row * from.stride * size;
    if (to.step == 1 && from.step == 1) {
      memcpy(target, source, (size_t)(columns * size));
    } else if (to.step == 1 && from.step == 0) {
      for (int64_t i = 0; i < columns; i++) memcpy(target + i * size, source, (size_t)size);
    } else {
      for (int64_t i = 0; i < columns; i++) {
        memcpy(target + i * to.step * size, source + i * from.step * size, (size_t)size);
      }
    }
  }
}

static void move_tile(int64_t size, tile_place to, tile_place from, int64_t rows, int64_t columns) {
  if (size == 4 && to.step == 1 && from.step > 1 && from.stride == 1 && rows > 1) {
    int64_t source_rows = columns, source_columns = rows;
    transpose((float *)to.data, to.stride, from.data, ZL_FLOAT32, from.step, source_rows,
              source_columns);
  } else if (size == 4) {
    move_sized(4, to, from, rows, columns);
  } else if (size == 8) {
    move_sized(8, to, from, rows, columns);
  } else if (size == 2) {
    move_sized(2, to, from, rows, columns);
  } else {
    move_sized(1, to, from, rows, columns);
  }
}

// Scratch for one view, and which tile it holds: a broadcast tile is fetched only once.
typedef struct stage {
  ALIGNED char bytes[TILE_ELEMENTS * sizeof(int64_t)];
  const char *source;
  int64_t rows, columns;
} stage;

static void compute_tile(const walk *plan, const int64_t *position, stage *stages) {
  int64_t columns = least(plan->tile[0], plan->dims[0].size - position[0]);
  int64_t rows = least(plan->tile[1], plan->dims[1].size - position[1]);
  void *data[WALK_VIEWS] = {0};
  tile_place out = {0};
  for (int view = 0; view < plan->views; view++) {
    int64_t size = zl_dtype_size(plan->launch->views[view].dtype), offset = 0;
    for (int dim = 0; dim < plan->rank; dim++)
      offset += position[dim] * plan->dims[dim].stride[view];
    tile_place place = {(char *)plan->launch->views[view].data + offset * size,
                        plan->dims[0].stride[view], plan->dims[1].stride[view]};
    bool contiguous = place.step == 1 && (rows == 1 || place.stride == columns);
    stage *staged = &stages[view];
    data[view] = contiguous ? place.data : staged->bytes;
    if (view == 0) out = place;
    if (view == 0 || contiguous) continue;
    if (staged->source == place.data && staged->rows == rows && staged->columns == columns)
      continue;
    move_tile(size, (tile_place){staged->bytes, 1, columns}, place, rows, columns);
    staged->source = place.data;
    staged->rows = rows;
    staged->columns = columns;
  }
  compute_pointwise(plan->launch, data, rows * columns);
  if (data[0] != out.data) {
    int64_t size = zl_dtype_size(plan->launch->views[0].dtype);
    move_tile(size, out, (tile_place){data[0], 1, columns}, rows, columns);
  }
}

static int64_t walk_step(const walk *plan, int dim) {
  return dim < 2 ? plan->tile[dim] : 1;
}

static void walk_tiles(const void *job, int64_t first, int64_t end) {
  const walk *plan = job;
  stage stages[WALK_VIEWS];
  for (int view = 0; view < WALK_VIEWS; view++) stages[view].source = NULL;
  int64_t position[ZL_MAX_DIMS] = {0}, rest = first;
  for (int dim = 0; dim < plan->rank; dim++) {
    int64_t tiles = divide_up(plan->dims[dim].size, walk_step(plan, dim));
    position[dim] = rest % tiles * walk_step(plan, dim);
    rest /= tiles;
  }
  for (int64_t tile = first; tile < end; tile++) {
    compute_tile(plan, position, stages);
    for (int dim = 0; dim < plan->rank; dim++) {
      position[dim] += walk_step(plan, dim);
      if (position[dim] < plan->dims[dim].size) break;
      position[dim] = 0;
    }
  }
}

static void run_pointwise(const zl_launch *launch, zl_team *team) {
  walk plan = {.launch = launch, .views = pointwise_views(launch->kernel)};
  order_dims(&plan);
  int64_t columns =
      least(plan.dims[0].size, face_transposed(&plan) ? TRANSPOSED_COLUMNS : TILE_ELEMENTS);
  plan.tile[0] = columns;
  plan.tile[1] = columns >= LONG_ROW ? 1 : least(plan.dims[1].size, TILE_ELEMENTS / columns);
  int64_t tiles = 1;
  for (int dim = 0; dim < plan.rank; dim++) {
    tiles *= divide_up(plan.dims[dim].size, walk_step(&plan, dim));
  }
  bool costly = (launch->kernel >= ZL_KERNEL_EXP && launch->kernel < ZL_KERNEL_ADD) ||
                launch->kernel == ZL_KERNEL_POW;
  spread(walk_tiles, &plan, tiles, plan.tile[0] * plan.tile[1] * (costly ? 4 : 1), team);
}

typedef struct fill_job {
  const zl_launch *launch;
  void *element;
} fill_job;

static void make_fill_element(const void *job, int64_t first, int64_t end) {
  const fill_job *fill = job;
  zl_dtype dtype = fill->launch->views[0].dtype;
  double value = fill->launch->settings.value;
  float single = dtype == ZL_BOOL ? (float)(value != 0) : (float)value;
  int64_t whole = to_int64(value);
  if (dtype == ZL_INT64) {
    convert(fill->element, dtype, &whole, ZL_INT64, end - first);
  } else {
    convert(fill->element, dtype, &single, ZL_FLOAT32, end - first);
  }
}

// A copy of one element, broadcast.
static void run_fill(const zl_launch *launch, zl_team *team) {
  union {
    int64_t whole;
    float single;
    uint16_t half;
  } element;
  run_range(make_fill_element, &(fill_job){launch, &element}, 0, 1);
  const zl_view *out = &launch->views[0];
  zl_launch copy = {.kernel = ZL_KERNEL_COPY,
                    .views = {*out, {.data = &element, .dtype = out->dtype, .shape = out->shape}}};
  run_pointwise(&copy, team);
}
