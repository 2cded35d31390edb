#include "base/extents.h"

#include <string.h>

#include "base/sizes.h"

static zl_extent cut(zl_extents *extents, int64_t index, int64_t bytes) {
  zl_extent *range = &extents->ranges.items[index];
  const zl_extent taken = {range->start, bytes};
  *range = (zl_extent){range->start + bytes, range->bytes - bytes};
  if (range->bytes == 0)
    memmove(range, range + 1, (--extents->ranges.count - index) * sizeof *range);
  extents->bytes -= bytes;
  return taken;
}

bool zl_extents_add(zl_extents *extents, zl_extent range) {
  if (ZL_RESERVE(extents->ranges, 1) != ZL_OK) return false;
  zl_extent *ranges = extents->ranges.items;
  int64_t index = 0;
  while (index < extents->ranges.count && ranges[index].start + ranges[index].bytes < range.start)
    index++;
  while (index < extents->ranges.count && ranges[index].start <= range.start + range.bytes) {
    const zl_extent neighbour = cut(extents, index, ranges[index].bytes);
    range = (zl_extent){zl_min(range.start, neighbour.start), range.bytes + neighbour.bytes};
  }
  memmove(&ranges[index + 1], &ranges[index], (extents->ranges.count++ - index) * sizeof *ranges);
  ranges[index] = range;
  extents->bytes += range.bytes;
  return true;
}

zl_extent zl_extents_take(zl_extents *extents, int64_t least, int64_t most) {
  const zl_extent *ranges = extents->ranges.items;
  int64_t best = -1;
  for (int64_t i = 0; i < extents->ranges.count; i++) {
    if (ranges[i].bytes >= least && (best < 0 || ranges[i].bytes < ranges[best].bytes)) best = i;
  }
  return best < 0 ? (zl_extent){0} : cut(extents, best, zl_min(most, ranges[best].bytes));
}
