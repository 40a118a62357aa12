// The two ways to pass over a slab: map it element by element, or take two sums per channel.
// A pass is written once, as a function of (cursor, coefficients), and runs on
// either layout.

// The per-channel constants of a `Standardizer`.
enum Coefficient { kCenter, kScale, kShift, kSlope, kOffset, kCoefficients };

template <class R>
struct ColumnCoefficients {
  const R* column;
  Index pitch;
  FUSEDNORM_INLINE Vec<R> operator[](Coefficient which) const {
    return load(column + which * pitch);
  }
};

template <class R>
struct PlaneCoefficients {
  FUSEDNORM_INLINE PlaneCoefficients(const Scratch<R>& table, Index channel) {
    for (int which = 0; which < kCoefficients; ++which) values[which] = table[which][channel];
  }
  FUSEDNORM_INLINE Vec<R> operator[](Coefficient which) const { return splat(values[which]); }
  R values[kCoefficients];
};

// Where a pass is in its tensors, and how far ahead it will be by the time memory can answer.
// The processor's own prefetcher stops at every page, and loses the trail between short rows.
template <class Lanes>
struct Cursor {
  Index at, lead;
  Lanes lanes;

  template <class T>
  FUSEDNORM_INLINE Vec<T> read(const T* tensor) const {
    prefetch(tensor, at + lead);
    return load(tensor + at, lanes);
  }

  template <class T>
  FUSEDNORM_INLINE void write(T* tensor, Vec<T> v, bool stream = false) const {
    emit(tensor + at, v, lanes, lead, stream);
  }
};

template <class Lanes>
Cursor(Index, Index, Lanes) -> Cursor<Lanes>;

inline Index lead_for(const Block& block) {
  constexpr Index kLead = 1536;
  return block.stride > block.width ? ceil_div(kLead, block.width) * block.stride : kLead;
}

template <class R>
struct Terms {
  Vec<R> first, second;
};

// A float32 sum drifts as it grows. After this many terms it is moved into a float64 one.
constexpr Index kTermsPerSum = 64;

// The sums over a row of the two Terms that step(position, lane count) returns.
template <class R, class Step>
FUSEDNORM_INLINE inline std::pair<R, R> sum_row(Index width, const Step& step) {
  const auto run = [&](Index start, Index count) FUSEDNORM_INLINE {
    Vec<R> first{}, second{};
    each_vector<R>(count, [&](Index j, auto n) FUSEDNORM_INLINE {
      const Terms<R> terms = step(start + j, n);
      first += keep_first(terms.first, n);
      second += keep_first(terms.second, n);
    });
    return std::pair<R, R>{sum_lanes<R>(&first), sum_lanes<R>(&second)};
  };
  constexpr Index kRun = kTermsPerSum * kLanes<R>;
  if (width <= kRun) return run(0, width);
  double first = 0, second = 0;
  for (Index start = 0; start < width; start += kRun) {
    const auto [a, b] = run(start, std::min(kRun, width - start));
    first += a;
    second += b;
  }
  return {static_cast<R>(first), static_cast<R>(second)};
}

template <class R>
class Passes {
 public:
  Passes(const Tiling& tiling, int threads)
      : tiling_(tiling),
        threads_(threads),
        table_(kCoefficients, tiling.table_width()),
        sums_(2 * tiling.tiles, tiling.slab_channels) {}

  const NormShape& shape() const { return tiling_.shape; }
  const Slab& slab() const { return slab_; }
  void move_to(Index slab) { slab_ = tiling_.slab(slab); }

  // The caller writes one value per channel of the slab, then spreads them over the columns.
  R* coefficients(Coefficient which) { return table_[which]; }

  void spread(Coefficient first, Coefficient last) {
    if (tiling_.planes) return;
    const Index inner = tiling_.shape.inner, width = slab_.channels * inner;
    for (int which = first; which <= last; ++which) {
      R* row = table_[which];
      for (Index c = slab_.channels - 1; inner > 1 && c >= 0; --c) {
        std::fill_n(row + c * inner, inner, R{row[c]});
      }
      for (Index i = 1; i < tiling_.fold; ++i) copy(row, width, row + i * width);
    }
  }

  template <class Step>
  void map(const Step& step) const {
    parallel_for(tiling_.tiles, threads_, Order::kBackward, [&](Index tile) {
      tiling_.for_each_block(slab_, tile, [&](const Block& block) {
        tiling_.planes ? map_plane(block, step) : map_columns(block, step);
      });
    });
  }

  // Sums the two Terms that `step` returns, for each channel.
  template <class Step>
  void sum(const Step& step) {
    sums_.clear();
    parallel_for(tiling_.tiles, threads_, Order::kForward, [&](Index tile) {
      tiling_.planes ? sum_planes(tile, step) : sum_columns(tile, step);
    });
    for (Index row = 2; row < 2 * tiling_.tiles; ++row) {
      accumulate(sums_[row], slab_.channels, sums_[row % 2]);
    }
  }

  double* first_sums() const { return sums_[0]; }
  double* second_sums() const { return sums_[1]; }

 private:
  // The loops take their arguments by value, so that the compiler knows no store can change them.
  template <class Step>
  void map_plane(const Block block, const Step step) const {
    const PlaneCoefficients<R> k(table_, block.channel);
    const Index lead = lead_for(block);
    each_vector<R>(block.width, [&](Index j, auto n) FUSEDNORM_INLINE {
      step(Cursor{block.offset + j, lead, n}, k);
    });
  }

  template <class Step>
  void map_columns(const Block block, const Step step) const {
    const R* const table = table_[0];
    const Index pitch = table_.pitch(), lead = lead_for(block);
    for (Index row = 0; row < block.rows; ++row) {
      const Index offset = block.offset + row * block.stride;
      each_vector<R>(block.width, [&](Index j, auto n) FUSEDNORM_INLINE {
        step(Cursor{offset + j, lead, n}, ColumnCoefficients<R>{table + j, pitch});
      });
    }
  }

  template <class Step>
  void sum_planes(Index tile, const Step& step) const {
    tiling_.for_each_block(slab_, tile, [&](const Block& block) {
      sum_plane(block, step, sums_[2 * tile] + block.channel, sums_[2 * tile + 1] + block.channel);
    });
  }

  template <class Step>
  void sum_plane(const Block block, const Step step, double* first_sum, double* second_sum) const {
    const PlaneCoefficients<R> k(table_, block.channel);
    const Index lead = lead_for(block);
    constexpr Index kRun = kTermsPerSum * kLanes<R>;
    for (Index start = 0; start < block.width; start += kRun) {
      Vec<R> first{}, second{};
      const Index width = block.width - start < kRun ? block.width - start : kRun;
      each_vector<R>(width, [&](Index j, auto n) FUSEDNORM_INLINE {
        const Terms<R> terms = step(Cursor{block.offset + start + j, lead, n}, k);
        first += keep_first(terms.first, n);
        second += keep_first(terms.second, n);
      });
      *first_sum += sum_lanes<R>(&first);
      *second_sum += sum_lanes<R>(&second);
    }
  }

  template <class Step>
  void sum_columns(Index tile, const Step& step) const {
    Scratch<R> recent(2, tiling_.table_width());
    Scratch<double> totals(2, tiling_.table_width());
    tiling_.for_each_block(slab_, tile, [&](const Block& block) {
      for (Index row = 0; row < block.rows; row += kTermsPerSum) {
        const Index rows = std::min(kTermsPerSum, block.rows - row);
        const Block part{block.offset + row * block.stride, rows, block.stride, block.width, 0};
        sum_rows(part, step, recent[0], recent[1]);
        for (int i : {0, 1}) accumulate(recent[i], block.width, totals[i]);
        recent.clear();
      }
    });
    for (int i : {0, 1}) gather_channels(totals[i], sums_[2 * tile + i]);
  }

  template <class Step>
  void sum_rows(const Block block, const Step step, R* first, R* second) const {
    const R* const table = table_[0];
    const Index pitch = table_.pitch(), lead = lead_for(block);
    for (Index row = 0; row < block.rows; ++row) {
      const Index offset = block.offset + row * block.stride;
      each_vector<R>(block.width, [&](Index j, auto n) FUSEDNORM_INLINE {
        const Terms<R> terms =
            step(Cursor{offset + j, lead, n}, ColumnCoefficients<R>{table + j, pitch});
        store(first + j, load(first + j) + terms.first);
        store(second + j, load(second + j) + terms.second);
      });
    }
  }

  // The reverse of spread().
  void gather_channels(double* columns, double* channels) const {
    const Index inner = tiling_.shape.inner, width = slab_.channels * inner;
    for (Index i = 1; i < tiling_.fold; ++i) accumulate(columns + i * width, width, columns);
    if (inner == 1) return accumulate(columns, width, channels);
    for (Index i = 0; i < inner; ++i) {
      for (Index c = 0; c < slab_.channels; ++c) channels[c] += columns[c * inner + i];
    }
  }

  const Tiling& tiling_;
  const int threads_;
  Slab slab_{};
  Scratch<R> table_;
  Scratch<double> sums_;  // Two rows per tile. The totals end up in the first two.
};

// Calls visit(passes, bundle) at every slab. Threads take whole bundles where those share out
// evenly, since then no pass waits for another thread. Otherwise they share each slab's tiles.
template <class R, class Visit>
void for_each_slab(const Tiling& tiling, int threads, const Visit& visit) {
  const NormShape& shape = tiling.shape;
  threads = threads_worth_waking(shape.size(), threads);
  const bool by_bundle =
      tiling.bundles % threads == 0 || tiling.bundles >= 4 * threads || tiling.tiles < threads;
  const bool by_tile = !by_bundle || tiling.bundles == 1;
  parallel_for(tiling.bundles, by_tile ? 1 : threads, Order::kForward, [&](Index bundle) {
    Passes<R> passes(tiling, by_tile ? threads : 1);
    const Index end = tiling.slabs * (bundle + 1) / tiling.bundles;
    for (Index slab = tiling.slabs * bundle / tiling.bundles; slab < end; ++slab) {
      passes.move_to(slab);
      visit(passes, bundle);
    }
  });
}

// Calls visit(channel within the slab, group within the slab).
template <class Visit>
FUSEDNORM_INLINE inline void each_channel(const Slab& slab, const Visit& visit) {
  if (slab.channels == slab.groups) {  // Batch norm: a loop that the compiler can vectorize.
    for (Index c = 0; c < slab.channels; ++c) visit(c, c);
    return;
  }
  const Index size = slab.channels / slab.groups;
  for (Index group = 0; group < slab.groups; ++group) {
    for (Index c = group * size; c < (group + 1) * size; ++c) visit(c, group);
  }
}

// Turns per-channel sums into per-group ones, in place.
inline void sum_groups(const Slab& slab, double* sums) {
  const Index size = slab.channels / slab.groups;
  for (Index group = 0; size > 1 && group < slab.groups; ++group) {
    double total = 0;
    for (Index i = 0; i < size; ++i) total += sums[group * size + i];
    sums[group] = total;
  }
}

// Improves a guess at the slab's means, and gives its variances: in one pass, from the sums of
// d = x - guess and of d^2. Returns false if any guess was too far off.
template <class T, class R>
bool refine_moments(Passes<R>& passes, const T* x, double* means, double* variances) {
  const Slab slab = passes.slab();
  double *mean = means + slab.first_group, *variance = variances + slab.first_group;
  R* center = passes.coefficients(kCenter);
  each_channel(slab, [&](Index c, Index group) FUSEDNORM_INLINE {
    center[c] = static_cast<R>(mean[group]);
  });
  passes.spread(kCenter, kCenter);
  passes.sum([=](auto cursor, const auto& k) FUSEDNORM_INLINE {
    const Vec<R> d = cursor.read(x) - k[kCenter];
    return Terms<R>{d, d * d};
  });

  double *sum = passes.first_sums(), *sum_of_squares = passes.second_sums();
  sum_groups(slab, sum);
  sum_groups(slab, sum_of_squares);
  const double share = 1.0 / passes.shape().group_size();
  Index bad_guesses = 0;
  for (Index group = 0; group < slab.groups; ++group) {
    const double miss = sum[group] * share, spread = sum_of_squares[group] * share - miss * miss;
    mean[group] = static_cast<R>(mean[group]) + miss;
    variance[group] = spread < 0 ? 0 : spread;
    bad_guesses += too_far_off(miss * miss, spread);
  }
  return bad_guesses == 0;
}
