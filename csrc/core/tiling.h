// How a normalization is cut up. The cuts depend on the shape alone, never on the thread count,
// so every sum is taken in the same order on every run.
//
// A *slab* is some whole groups of one sample: all that their statistics depend on. Both passes
// finish with one slab before the next begins, so that the second finds it in the cache.
// A *tile* is one thread's piece of a slab, and a *block* is a loop nest within a tile.
// A *bundle* is a run of slabs that share their scratch memory.
#pragma once

#include <algorithm>

#include "core/scratch.h"

namespace fusednorm {

// A tensor seen as (samples, rows, channels, inner), with one mean per sample and group.
// Batch norm is the case of one sample, and of one channel per group.
struct NormShape {
  Index samples, rows, channels, inner, groups;

  Index size() const { return samples * rows * channels * inner; }
  Index group_channels() const { return channels / groups; }
  Index group_size() const { return rows * group_channels() * inner; }
};

struct Slab {
  Index offset;  // Of its first element in the tensor.
  Index first_channel, channels;
  Index first_group, groups;  // Counted over all samples, as the statistics are.
};

// `rows` runs of `width` elements, `stride` apart.
struct Block {
  Index offset, rows, stride, width;
  Index channel;  // Within the slab. For planes only.
};

class Tiling {
 public:
  explicit Tiling(const NormShape& shape);

  Slab slab(Index index) const;

  // Elements of scratch memory for each per-channel coefficient.
  Index table_width() const { return planes ? slab_channels : fold * slab_channels * shape.inner; }

  // An upper bound on the bytes that the backward kernel allocates.
  Index backward_workspace(Index real_bytes, int threads) const;

  template <class Visit>
  void for_each_block(const Slab& slab, Index tile, const Visit& visit) const {
    const Index begin = lines_ * tile / tiles, end = lines_ * (tile + 1) / tiles;
    const Index stride = shape.channels * shape.inner;
    if (planes) {
      for (Index line = begin; line < end; ++line) {
        const Index start = line % pieces_ * kTileElements;
        const Index offset = slab.offset + line / pieces_ * stride + start;
        const Index width = std::min(kTileElements, shape.inner - start);
        for (Index c = 0; c < slab.channels; ++c) {
          visit(Block{offset + c * shape.inner, 1, 0, width, c});
        }
      }
      return;
    }
    const Index width = slab.channels * shape.inner, spare_rows = shape.rows % fold;
    visit(Block{slab.offset + begin * fold * stride, end - begin, fold * stride, fold * width, 0});
    if (end == lines_ && spare_rows > 0) {
      visit(Block{slab.offset + end * fold * stride, 1, 0, spare_rows * width, 0});
    }
  }

  const NormShape shape;
  // Whether a vector holds one channel (planes), or a lane holds one (columns).
  bool planes;
  // Columns: this many narrow rows are laid end to end, to fill whole vectors.
  Index fold = 1;
  Index slab_channels, slabs, tiles, bundles;

 private:
  static constexpr Index kTileElements = 1 << 15;
  Index slabs_per_sample_;
  Index pieces_ = 1;  // Planes: a long plane is cut into this many lines.
  Index lines_;       // What the tiles share out: folded rows, or pieces of planes.
};

}  // namespace fusednorm
