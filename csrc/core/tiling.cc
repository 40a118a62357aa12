#include "core/tiling.h"

#include <numeric>

namespace fusednorm {
namespace {

constexpr Index kMaxTasks = 64;
constexpr Index kStripWidth = 512;  // Long enough for the prefetcher; its tables fit in L1.

// The fewest rows that make a long run of whole vectors, if there are rows enough to repay it.
Index rows_to_fold(Index rows, Index width) {
  const Index whole = kMaxLanes / std::gcd(width, kMaxLanes);
  const Index unit = whole * width <= 4 * kStripWidth ? whole : 1;
  const Index wanted = unit * ceil_div(128, unit * width);
  return std::clamp<Index>(rows / 16, 1, wanted);
}

}  // namespace

Tiling::Tiling(const NormShape& s) : shape(s) {
  const Index group_width = s.group_channels() * s.inner, width = s.channels * s.inner;
  planes = s.inner >= (s.rows < 16 ? kMaxLanes : 256);

  Index slab_groups = s.groups;
  if (planes) {
    slab_groups = kTileElements / 4 / s.group_size();
  } else if (width >= 2 * kStripWidth) {
    slab_groups = ceil_div(kStripWidth, group_width);
  }
  slab_groups = std::clamp<Index>(slab_groups, 1, s.groups);
  slab_channels = slab_groups * s.group_channels();
  slabs_per_sample_ = ceil_div(s.groups, slab_groups);
  slabs = s.samples * slabs_per_sample_;

  if (planes) {
    pieces_ = ceil_div(s.inner, kTileElements);
  } else if (slabs_per_sample_ == 1) {
    fold = rows_to_fold(s.rows, width);
  }
  lines_ = s.rows * pieces_ / fold;
  const Index slab_elements = slab_groups * s.group_size();
  const Index most_tiles = planes ? lines_ : ceil_div(lines_, 128);
  tiles = std::min({ceil_div(slab_elements, kTileElements), most_tiles, kMaxTasks});
  bundles = std::min({ceil_div(slabs * slab_elements, kTileElements), slabs, kMaxTasks});
}

Slab Tiling::slab(Index index) const {
  const Index sample = index / slabs_per_sample_;
  const Index first = index % slabs_per_sample_ * slab_channels;
  const Index channels = std::min(slab_channels, shape.channels - first);
  return {(sample * shape.rows * shape.channels + first) * shape.inner, first, channels,
          sample * shape.groups + first / shape.group_channels(),
          channels / shape.group_channels()};
}

Index Tiling::backward_workspace(Index real_bytes, int threads) const {
  const Index table = round_up(table_width(), kMaxLanes);
  const Index row_bytes = sizeof(double) * round_up(slab_channels, kMaxLanes);
  const Index coefficients = 5 * (real_bytes * table + row_bytes);
  const Index sums = 2 * (real_bytes + sizeof(double)) * table + 2 * tiles * row_bytes;
  const Index shared = 2 * bundles * sizeof(double) * round_up(shape.channels, kMaxLanes);
  return threads * (coefficients + sums) + shared;
}

}  // namespace fusednorm
