// Winograd's minimal filtering (Lavin and Gray, 2015). A position is a tile of the target.
//
// Along one axis, m outputs of r taps take m + r - 1 multiplications:
//   y = output * ((weights * g) . (input * d))
// The three matrices come from evaluating polynomials at that many points, the last at infinity.
// In a volume it works along the rows and the columns. The slices of a window pass for more channels.

template <int kRowCount, int kColumnCount>
struct Constants {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  double at[kRows][kColumns] = {};

  constexpr Constants<kColumns, kRows> transposed() const {
    Constants<kColumns, kRows> result;
    for (int i = 0; i < kRows * kColumns; ++i) {
      result.at[i % kColumns][i / kColumns] = at[i / kColumns][i % kColumns];
    }
    return result;
  }
};

// Six points round several times less with these than with the usual 0, 1, -1, 2 and -2.
constexpr double point(int size, int index) {
  constexpr double kFew[] = {0, 1, -1, 0.5}, kSix[] = {0, 0.625, -0.625, 1.5, -1.5};
  return size == 6 ? kSix[index] : kFew[index];
}

// Row i holds the coefficients of the product of x - p, over each finite point p but the i-th.
template <int kSize>
constexpr Constants<kSize, kSize> vanishing_polynomials() {
  Constants<kSize, kSize> result;
  for (int i = 0; i < kSize; ++i) {
    double* row = result.at[i];
    row[0] = 1;
    for (int other = 0; other < kSize - 1; ++other) {
      for (int j = kSize - 1; other != i && j >= 0; --j) {
        row[j] = (j > 0 ? row[j - 1] : 0) - point(kSize, other) * row[j];
      }
    }
  }
  return result;
}

// Row i holds the powers of point i. If `scaled`, they are divided by the value that the i-th
// polynomial above has there.
template <int kSize, int kCount>
constexpr Constants<kSize, kCount> powers(bool scaled) {
  Constants<kSize, kCount> result;
  for (int i = 0; i < kSize - 1; ++i) {
    double power = 1;
    for (int other = 0; scaled && other < kSize - 1; ++other) {
      if (other != i) power /= point(kSize, i) - point(kSize, other);
    }
    for (int j = 0; j < kCount; ++j, power *= point(kSize, i)) result.at[i][j] = power;
  }
  result.at[kSize - 1][kCount - 1] = 1;
  return result;
}

template <int kOutputCount, int kTapCount>
struct Filter {
  static constexpr int kOutputs = kOutputCount, kTaps = kTapCount, kSize = kOutputs + kTaps - 1;
  static constexpr auto kInput = vanishing_polynomials<kSize>();
  static constexpr auto kWeights = powers<kSize, kTaps>(true);
  static constexpr auto kWeightsBack = kWeights.transposed();
  static constexpr auto kOutputBack = powers<kSize, kOutputs>(false);
  static constexpr auto kOutput = kOutputBack.transposed();
};

// Calls put(i, row i of the matrix times the values). Unrolled, its zeros and ones cost nothing.
template <class R, const auto& kMatrix, class Put>
FUSEDNORM_INLINE inline void combine(const Vec<R>* values, const Put& put) {
#pragma GCC unroll 6
  for (int i = 0; i < kMatrix.kRows; ++i) {
    Vec<R> sum{};
    bool is_first = true;
#pragma GCC unroll 6
    for (int j = kMatrix.kColumns - 1; j >= 0; --j) {
      const R factor = static_cast<R>(kMatrix.at[i][j]);
      if (factor == 0) continue;
      sum = is_first ? factor * values[j] : sum + factor * values[j];
      is_first = false;
    }
    put(i, sum);
  }
}

// A grid of vectors.
template <class R>
struct Grid {
  R* data;
  Index row_pitch, column_pitch;
};

// to = down * from * across transposed, for each of `width` channels.
template <class R, const auto& kDown, const auto& kAcross>
__attribute__((noinline)) void transform(const Grid<R> from, const Grid<R> to, Index width) {
  for (Index c = 0; c < width; c += kLanes<R>) {
    Vec<R> halfway[kDown.kRows][kAcross.kColumns];
#pragma GCC unroll 6
    for (int j = 0; j < kAcross.kColumns; ++j) {
      Vec<R> column[kDown.kColumns];
#pragma GCC unroll 6
      for (int i = 0; i < kDown.kColumns; ++i) {
        column[i] = load(from.data + i * from.row_pitch + j * from.column_pitch + c);
      }
      combine<R, kDown>(column, [&](int i, Vec<R> v) FUSEDNORM_INLINE { halfway[i][j] = v; });
    }
#pragma GCC unroll 6
    for (int i = 0; i < kDown.kRows; ++i) {
      combine<R, kAcross>(halfway[i], [&](int j, Vec<R> v) FUSEDNORM_INLINE {
        store(to.data + i * to.row_pitch + j * to.column_pitch + c, v);
      });
    }
  }
}

template <class R, class Down, class Across>
class Winograd final : public Method<R> {
  using Method<R>::problem;
  using typename Method<R>::Stretch;

 public:
  explicit Winograd(const Correlation& c)
      : Method<R>(c, Down::kSize * Across::kSize, ceil_div(c.down.count, Down::kOutputs),
                  ceil_div(c.across.count, Across::kOutputs)) {}

  Index depth(Index channels) const override { return problem.deep.size() * channels; }

  void gather(const Source<R>& source, Share block, Channels channels, Stack<R> to,
              RoughOutputs* rough) const override {
    const Index top = problem.down.taps[0].offset, left = problem.across.taps[0].offset;
    for (const Tap& slice : problem.deep.taps) {
      const auto image_of = [&](Index image) { return problem.source_image(image, slice); };
      read_tiles<Down::kInput, Across::kInput>(source, image_of, block, channels, top, left, to, rough);
      to.data += channels.count;
    }
  }

  void unscatter(const Source<R>& target, Share block, Channels channels,
                 Stack<R> to) const override {
    const auto image_of = [&](Index image) { return problem.target_image(image); };
    read_tiles<Down::kOutputBack, Across::kOutputBack>(target, image_of, block, channels, 0, 0, to,
                                                       nullptr);
  }

  void scatter(Stack<R> from, Share block, Channels channels, const RoughOutputs* rough,
               const Sink<R>& sink, Tally<R>& tally) const override {
    alignas(64) R patch[kPatch];
    // Sums follow the stretches, so their length must not depend on how the channels are cut.
    const Index pitch = panel_pitch<R>(problem);
    const Index longest = kPatch / (Down::kOutputs * Across::kOutputs * pitch);
    this->each_stretch(block, longest, [&](auto s) {
      const Index line = s.count * Across::kOutputs * pitch;
      for (Index tile = 0; tile < s.count; ++tile) {
        transform<R, Down::kOutput, Across::kOutput>(
            points_of(from, s.first + tile), {patch + tile * Across::kOutputs * pitch, line, pitch},
            channels.count);
      }
      const Index image = problem.target_image(s.image);
      each_run(s, rough + s.first, false, [&](Run run) FUSEDNORM_INLINE {
        run.image = image;
        const Index row = run.row % Down::kOutputs, column = run.column - s.column * Across::kOutputs;
        sink.write(run, channels, patch + row * line + column * pitch, pitch, tally);
      });
    });
  }

  std::vector<Index> rough_pixels(const RoughOutputs* rough) const override {
    std::vector<Index> pixels;
    const Index tiles = this->positions();
    if (!has_any(rough, tiles)) return pixels;
    this->each_stretch(Share(tiles, 0, 1), tiles, [&](auto s) {
      each_run(s, rough + s.first, true, [&](const Run& run) {
        const Index line = run.image * problem.down.count + run.row;
        for (Index i = 0; i < run.count; ++i) {
          pixels.push_back(line * problem.across.count + run.column + i);
        }
      });
    });
    return pixels;
  }

  void pack(const R* kernel, const Piece& piece, Stack<R> to) const override {
    constexpr Index kRows = kLanes<R>, kTapPitch = kRows * kPanel<R> + kMaxLanes;
    alignas(64) R taps[kTaps * kTapPitch];
    const Index width = piece.targets.count;
    for (Index slice = 0; slice < problem.deep.size(); ++slice) {
      for (Index first = 0; first < piece.sources.count; first += kRows) {
        const Index rows = std::min(kRows, piece.sources.count - first);
        for (Index tap = 0; tap < kTaps; ++tap) {
          const Panel<R> panel{taps + tap * kTapPitch, rows, width};
          panel.fill(this->matrix_of(kernel, slice * kTaps + tap, piece).at(first, 0));
        }
        // The rows of a panel follow each other, so they pass for more channels.
        transform<R, Down::kWeights, Across::kWeights>(
            {taps, Across::kTaps * kTapPitch, kTapPitch},
            points_of(to, slice * piece.sources.count + first), rows * to.row_pitch);
      }
    }
  }

  void unpack(Stack<R> from, const Piece& piece, R* kernel, SumPeaks& peaks) const override {
    alignas(64) R taps[kTaps][kPanel<R>];
    for (Index row = 0; row < depth(piece.sources.count); ++row) {
      const Index c = row % piece.sources.count, first_tap = row / piece.sources.count * kTaps;
      Ints peak{};
      for (Index point = 0; point < this->points; ++point) {
        peak = larger(peak, largest_magnitudes(from.at(point, row), piece.targets.count));
      }
      peaks.raise(piece.group * problem.sources + piece.sources.first + c,
                  max_lanes<Magnitude>(&peak));
      transform<R, Down::kWeightsBack, Across::kWeightsBack>(
          points_of(from, row), {taps[0], Across::kTaps * kPanel<R>, kPanel<R>}, piece.targets.count);
      for (Index tap = 0; tap < kTaps; ++tap) this->write_row(taps[tap], kernel, first_tap + tap, piece, c);
    }
  }

 private:
  static constexpr Index kTaps = Down::kTaps * Across::kTaps;
  static constexpr Index kPatch = 5120;  // Values that wait in the first-level cache.
  static constexpr Index kMostPixels = kPatch / kLanes<R>;

  static Grid<R> points_of(Stack<R> stack, Index row) {
    return {stack.at(0, row), Across::kSize * stack.point_pitch, stack.point_pitch};
  }

  static bool has_any(const RoughOutputs* rough, Index tiles) {
    RoughOutputs all = 0;
    for (Index tile = 0; tile < tiles; ++tile) all |= rough[tile];
    return all != 0;
  }

  // Calls visit(run) for the rough outputs of a stretch, or for the others.
  template <class Visit>
  FUSEDNORM_INLINE void each_run(const Stretch& s, const RoughOutputs* rough, bool wants_rough,
                                 const Visit& visit) const {
    const bool is_mixed = has_any(rough, s.count);
    if (wants_rough && !is_mixed) return;
    const Index top = s.row * Down::kOutputs, left = s.column * Across::kOutputs;
    const Index count = std::min(s.count * Across::kOutputs, problem.across.count - left);
    for (Index i = 0; i < Down::kOutputs && top + i < problem.down.count; ++i) {
      const auto is_wanted = [&](Index j) {
        const Index bit = i * Across::kOutputs + j % Across::kOutputs;
        return bool(rough[j / Across::kOutputs] >> bit & 1) == wants_rough;
      };
      for (Index begin = 0, end; begin < count; begin = end + 1) {
        end = is_mixed ? begin : count;
        while (end < count && is_wanted(end)) ++end;
        if (begin < end) visit(Run{s.image, top + i, left + begin, 1, end - begin});
      }
    }
  }

  // `peaks` has the largest magnitude of each pixel that the stretch reads, in rows of `columns`.
  __attribute__((noinline)) void mark(const Stretch& s, const Magnitude* peaks, Index columns,
                                      RoughOutputs* rough) const {
    const WindowPeaks<Down, Across, kMostPixels / Down::kSize> windows(peaks, columns);
    const Index rows_left = problem.down.count - s.row * Down::kOutputs;
    for (Index tile = 0; tile < s.count; ++tile) {
      const Index columns_left = problem.across.count - (s.column + tile) * Across::kOutputs;
      rough[tile] |= windows.rough_in(tile, rows_left, columns_left);
    }
  }

  // Tiles side by side share the pixels in which they overlap.
  template <const auto& kDown, const auto& kAcross, class ImageOf>
  void read_tiles(const Source<R>& image, const ImageOf& image_of, Share block, Channels channels,
                  Index top, Index left, Stack<R> to, RoughOutputs* rough) const {
    constexpr Index kWidest = 64, kOverlap = kAcross.kColumns - Across::kOutputs;
    alignas(64) R patch[kPatch];
    alignas(64) Magnitude peaks[kMostPixels + 2 * kMaxLanes];
    const Index pitch = std::min(kWidest, round_up(channels.count, kLanes<R>));
    const Index longest = (kPatch / (kDown.kColumns * pitch) - kOverlap) / Across::kOutputs;
    this->each_stretch(block, longest, [&](auto s) {
      const Index count = s.count * Across::kOutputs + kOverlap, line = count * pitch;
      const Index pixels = kDown.kColumns * count, index = image_of(s.image);
      if (rough) std::fill_n(peaks, pixels + 2 * kMaxLanes, 0);
      for (Index first = 0; first < channels.count; first += kWidest) {
        const Channels some{channels.first + first, std::min(kWidest, channels.count - first)};
        for (Index i = 0; i < kDown.kColumns; ++i) {
          const Run run{index, top + s.row * Down::kOutputs + i,
                        left + s.column * Across::kOutputs, 1, count};
          image.read(run, some, patch + i * line, pitch);
        }
        if (rough) raise_peaks(patch, pixels, pitch, some.count, peaks);
        for (Index tile = 0; tile < s.count; ++tile) {
          Grid<R> points = points_of(to, s.first + tile);
          points.data += first;
          transform<R, kDown, kAcross>({patch + tile * Across::kOutputs * pitch, line, pitch},
                                       points, some.count);
        }
      }
      if (rough) mark(s, peaks, count, rough + s.first);
    });
  }
};

// The cycles that a correlation takes, roughly, if a vector's multiply-add takes one.
inline double cost_of(const Correlation& c, Index tile_rows, Index tile_columns) {
  const bool is_direct = tile_rows * tile_columns == 1;
  const double points = (tile_rows + c.down.size() - 1) * (tile_columns + c.across.size() - 1);
  const double tiles =
      c.images() * ceil_div(c.down.count, tile_rows) * ceil_div(c.across.count, tile_columns);
  const double sources = c.deep.size() * ceil_div(c.sources, kMaxLanes);
  const double targets = ceil_div(c.targets, kMaxLanes), product = c.deep.size() * c.sources * targets;
  // What it takes to make one vector of an operand, or to use one of the result.
  const double per_value = is_direct ? 2 : 10, per_weight = is_direct ? 4 : 12;
  const double values = sources + (is_direct ? 0 : targets);
  return points * (tiles * (product + per_value * values) + per_weight * product);
}

inline bool is_dense_window(const Axis& axis, Index taps) {
  return axis.step == 1 && axis.stride == 1 && axis.size() == taps && axis.is_unbroken();
}

// The choice goes by the shape alone, so that a result never depends on timing.
template <class R>
std::unique_ptr<Method<R>> choose_method(const Correlation& c, bool allows_winograd) {
  std::unique_ptr<Method<R>> best(new Direct<R>(c));
  if constexpr (std::is_same_v<R, float>) {
    double least = cost_of(c, 1, 1);
    const auto consider = [&](auto down, auto across) {
      if (!is_dense_window(c.down, down.kTaps) || !is_dense_window(c.across, across.kTaps)) return;
      const double cost = cost_of(c, down.kOutputs, across.kOutputs);
      if (cost >= least) return;
      least = cost;
      best.reset(new Winograd<R, decltype(down), decltype(across)>(c));
    };
    if (allows_winograd && c.taps() > 0) {
      consider(Filter<2, 3>{}, Filter<2, 3>{});
      consider(Filter<3, 3>{}, Filter<3, 3>{});
      consider(Filter<4, 3>{}, Filter<4, 3>{});
      consider(Filter<2, 5>{}, Filter<2, 5>{});
      consider(Filter<1, 1>{}, Filter<4, 3>{});
      consider(Filter<1, 1>{}, Filter<2, 5>{});
    }
  }
  return best;
}
