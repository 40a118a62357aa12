// Where Winograd's method is safe.
//
// It rounds relative to the largest value in a *tile*, and a direct sum relative to the output's own
// *window*. An output is *rough* if its window is far smaller than its tile, or if the tile holds a
// value that the transforms could overflow on. The direct method computes those outputs instead.

// A float's bits without its sign. These order as the sizes do, with infinity and NaN on top.
using Magnitude = std::int32_t;

constexpr Magnitude kDoubling = 1 << 23;
constexpr Magnitude kHuge = (127 + 100) * kDoubling;  // 2^100

// A window is rough if it is over 2^4 times smaller than its tile. docs/accelerate.md has the bound
// that follows.
constexpr int kWindowHalvings = 4;

// The least magnitude that still counts beside this one. Nothing counts beside a huge one.
inline std::uint32_t least_beside(Magnitude peak, int halvings) {
  if (peak >= kHuge) return std::numeric_limits<std::uint32_t>::max();
  return peak == 0 ? 0 : std::max(peak - halvings * kDoubling, 1);
}

FUSEDNORM_INLINE inline Ints magnitudes(Floats v) { return (Ints)v & 0x7fffffff; }
FUSEDNORM_INLINE inline Ints larger(Ints a, Ints b) { return a > b ? a : b; }

// Over a run that is padded to whole vectors, lane by lane.
FUSEDNORM_INLINE inline Ints largest_magnitudes(const float* values, Index count) {
  Ints peak{};
  each_vector<float>(count, [&](Index j, auto n) FUSEDNORM_INLINE {
    peak = larger(peak, magnitudes(keep_first(load(values + j), n)));
  });
  return peak;
}

// Lane i of the result is the largest lane of vector i, of the kCount that `vector_at` gives from
// `first` on. With fewer vectors than lanes, each has several lanes of the result.
template <Index kCount, class VectorAt, std::size_t... kLane>
FUSEDNORM_INLINE inline Ints largest_of_each(Index first, const VectorAt& vector_at,
                                             std::index_sequence<kLane...> lanes) {
  if constexpr (kCount == 1) {
    return vector_at(first);
  } else {
    const Ints a = largest_of_each<kCount / 2>(first, vector_at, lanes);
    const Ints b = largest_of_each<kCount / 2>(first + kCount / 2, vector_at, lanes);
    return larger(shuffle<(2 * kLane)...>(a, b), shuffle<(2 * kLane + 1)...>(a, b));
  }
}

// Raises each pixel's peak to its largest magnitude in these channels.
__attribute__((noinline)) inline void raise_peaks(const float* pixels, Index count, Index pitch,
                                                  Index channels, Magnitude* peaks) {
  constexpr Index kCount = kLanes<float>;
  const auto raise = [&](const auto& measure) FUSEDNORM_INLINE {
    const auto vector_at = [&](Index i) FUSEDNORM_INLINE {
      return measure(pixels + std::min(i, count - 1) * pitch);
    };
    for (Index i = 0; i < count; i += kCount) {
      const Ints found = largest_of_each<kCount>(i, vector_at, std::make_index_sequence<kCount>{});
      store_bits(peaks + i, larger(load_bits<Ints>(peaks + i, Full{}), found), Full{});
    }
  };
  // With few channels the products are short too, so a loop over the channels would show.
  const auto of_count = [&](auto known) FUSEDNORM_INLINE {
    raise([&](const float* pixel) FUSEDNORM_INLINE { return largest_magnitudes(pixel, known); });
  };
  if (channels == 16) of_count(std::integral_constant<Index, 16>{});
  else if (channels == 32) of_count(std::integral_constant<Index, 32>{});
  else if (channels == 64) of_count(std::integral_constant<Index, 64>{});
  else of_count(channels);
}

// A bit for each rough output of a tile, row by row.
using RoughOutputs = std::uint16_t;

// The largest magnitude in each window of some tiles that lie side by side.
template <class Down, class Across, Index kMostColumns>
class WindowPeaks {
 public:
  // `pixels` has a row of `columns` peaks for each row of a tile.
  FUSEDNORM_INLINE WindowPeaks(const Magnitude* pixels, Index columns) {
    for (Index j = 0; j + Across::kTaps <= columns; j += kLanes<float>) {
      Ints across[Down::kSize] = {};
      for (int i = 0; i < Down::kSize; ++i) {
        for (int k = 0; k < Across::kTaps; ++k) {
          across[i] = larger(across[i], load_bits<Ints>(pixels + i * columns + j + k, Full{}));
        }
      }
      for (int i = 0; i < Down::kOutputs; ++i) {
        Ints window = across[i];
        for (int k = 1; k < Down::kTaps; ++k) window = larger(window, across[i + k]);
        store_bits(peaks_[i] + j, window, Full{});
      }
    }
  }

  // Of a tile's outputs, only the first `rows` and `columns` lie inside the image.
  FUSEDNORM_INLINE RoughOutputs rough_in(Index tile, Index rows, Index columns) const {
    const auto at = [&](int i, int j) { return peaks_[i][tile * Across::kOutputs + j]; };
    Magnitude highest = 0, lowest = kHuge;
    for (int i = 0; i < Down::kOutputs; ++i) {
      for (int j = 0; j < Across::kOutputs; ++j) {
        highest = std::max(highest, at(i, j));
        lowest = std::min(lowest, at(i, j));
      }
    }
    const std::uint32_t least = least_beside(highest, kWindowHalvings);
    if (std::uint32_t(lowest) >= least) return 0;
    RoughOutputs rough = 0;
    for (int i = 0; i < Down::kOutputs && i < rows; ++i) {
      for (int j = 0; j < Across::kOutputs && j < columns; ++j) {
        if (std::uint32_t(at(i, j)) < least) rough |= 1 << (i * Across::kOutputs + j);
      }
    }
    return rough;
  }

 private:
  Magnitude peaks_[Down::kOutputs][kMostColumns + kMaxLanes];
};

// A kernel's gradient sums over all the tiles before it is transformed back, so its rounding is
// relative to those sums. For each channel of the source, this keeps the largest of them.
class SumPeaks {
 public:
  explicit SumPeaks(Index channels) : peaks_(channels) {}

  void raise(Index channel, Magnitude to) {
    Magnitude seen = peaks_[channel].load(std::memory_order_relaxed);
    while (seen < to && !peaks_[channel].compare_exchange_weak(seen, to)) {}
  }

  // Whether a tap's gradients, for all filters, are what is left after far larger sums cancelled.
  template <class R>
  bool dwarf(Index channel, const R* gradients, Index filters) const {
    constexpr int kHalvings = 9;
    const std::uint32_t least = least_beside(peaks_[channel], kHalvings);
    return std::none_of(gradients, gradients + filters, [&](float value) {
      return (load_bits<std::uint32_t>(&value, Full{}) & 0x7fffffff) >= least;
    });
  }

 private:
  std::vector<std::atomic<Magnitude>> peaks_;
};
