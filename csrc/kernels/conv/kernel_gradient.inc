// The matrix products of a kernel's gradient.

// The *pieces* of a kernel's gradient: so many channels of a group's source, and of its target.
struct Pieces {
  ChannelCuts sources, targets;
  Index depth, width, count;  // The first two are the sides of a piece's matrix at one point.

  template <class R>
  Pieces(const Method<R>& method, const ChannelCuts& sources, const ChannelCuts& targets)
      : sources(sources),
        targets(targets),
        depth(method.depth(sources.size)),
        width(round_up(targets.size, kLanes<R>)),
        count(method.problem.groups * sources.parts * targets.parts) {}

  // Each piece makes its own operands, so they are split only until there are `enough`.
  template <class R>
  Pieces split(const Method<R>& method, Index enough) const {
    const bool splits_targets = targets.size > kPanel<R> && targets.size >= sources.size;
    const Pieces smaller = splits_targets ? Pieces(method, sources, targets.halved())
                                          : Pieces(method, sources.halved(), targets);
    return count >= enough || smaller.count == count ? *this : smaller.split(method, enough);
  }
};

// A task sums a piece of the kernel over a *part* of the positions, a block at a time.
struct GradientCuts {
  Pieces pieces;
  Index most_rows, blocks, parts;

  template <class R>
  GradientCuts(const Method<R>& method, const Pieces& pieces) : pieces(pieces) {
    constexpr Index kOperandsInCache = 1 << 17;
    const Index row = method.points * (pieces.depth + pieces.width);
    most_rows = std::clamp<Index>(kOperandsInCache / row, 32, 128);
    blocks = ceil_div(method.positions(), most_rows);
    // Each part costs a copy of the kernel, which a few blocks repay.
    const Index blocks_in_part = pieces.count * (blocks / 4) < kEnoughTasks / 4 ? 2 : 4;
    const Index most_parts = std::min(blocks / blocks_in_part, ceil_div(kEnoughTasks, pieces.count));
    // A power of two of equal parts shares out evenly on the usual counts of cores.
    for (parts = 1; 2 * parts <= most_parts;) parts *= 2;
    blocks = round_up(blocks, parts);
  }

  // The largest pieces that fit in the cache, and still make enough tasks.
  template <class R>
  static GradientCuts of(const Method<R>& method, Index most_sources) {
    constexpr Index kSumsInCache = 150000;
    for (Index side = method.points == 1 ? 256 : 64;; side /= 2) {
      const Index width = panel_pitch<R>(method.problem, side);
      const Index in_cache = kSumsInCache / (method.points * method.depth(1) * width);
      const Index widest = std::min({in_cache, side, most_sources});
      const ChannelCuts sources(method.problem.sources, widest, kMaxLanes);
      const ChannelCuts targets(method.problem.targets, side, kPanel<R>);
      const GradientCuts cuts(method, Pieces(method, sources, targets));
      if (side == 64 || cuts.pieces.count * cuts.parts >= kEnoughTasks / 2) return cuts;
    }
  }
};

// Sums the gradient of a correlation's kernel, given that of its target. If some of the source's
// channels are `chosen`, the rows of the others may hold anything afterwards.
template <class R>
void sum_kernel_gradient(const Method<R>& method, const Source<R>& source, const Source<R>& target,
                         R* dkernel, Index kernel_size, int threads, SumPeaks& peaks,
                         const Flag* chosen = nullptr) {
  const Correlation& c = method.problem;
  const Index positions = method.positions(), points = method.points;
  threads = threads_worth_waking(work_of(method), threads);
  const GradientCuts cuts = GradientCuts::of(method, chosen ? kMaxLanes : c.sources + kMaxLanes);
  const Index most_rows = cuts.most_rows, blocks = cuts.blocks, parts = cuts.parts;
  const Pieces pieces = cuts.pieces.split(method, ceil_div(2 * threads, parts));
  const ChannelCuts &sources = pieces.sources, &targets = pieces.targets;
  const Index depth = pieces.depth, width = pieces.width;
  const Scratch<R> partial(parts - 1, kernel_size, Fill::kNothing);

  parallel_for(parts * pieces.count, threads, Order::kForward, [&](Index index) {
    const Index part = index / pieces.count;
    const Index group = index / (sources.parts * targets.parts) % c.groups;
    const Channels from = sources[index / targets.parts % sources.parts];
    const Channels to = targets[index % targets.parts];
    const Channels read{group * c.sources + from.first, from.count};
    if (chosen && std::count(chosen + read.first, chosen + read.first + read.count, 1) == 0) return;
    const ChannelCuts panels(to.count, kPanel<R>, kPanel<R>);
    const Index pitch = std::min(width, kPanel<R>), rows = method.depth(from.count);

    Stack<R> left = Stack<R>::of(most_rows, left_pitch(method, depth));
    const Index right_size = points * Stack<R>::of(most_rows, pitch).point_pitch;
    const Stack<R> layout = Stack<R>::of(depth, pitch);
    const Index sums_size = points * layout.point_pitch;
    left.data = ThreadMemory::get().operands.at_least<R>(points * left.point_pitch + right_size +
                                                         panels.parts * sums_size);
    const auto sums_of = [&](Index panel) {
      R* data = left.at(points, 0) + right_size + panel * sums_size;
      return Stack<R>{data, layout.point_pitch, layout.row_pitch};
    };

    const Share own(blocks, part, parts);
    for (Index b = own.begin; b < own.end; ++b) {
      const Share block(positions, b, blocks);
      method.gather(source, block, read, left, nullptr);
      for (Index panel = 0; panel < panels.parts; ++panel) {
        const Channels some{group * c.targets + to.first + panels[panel].first, panels[panel].count};
        Stack<R> right = Stack<R>::of(most_rows, round_up(some.count, kLanes<R>));
        right.data = left.at(points, 0);
        method.unscatter(target, block, some, right);
        for (Index point = 0; point < points; ++point) {
          const Panel<R> operand{right.at(point, 0), block.end - block.begin, some.count};
          operand.multiply({left.at(point, 0), 1, left.row_pitch}, rows,
                           sums_of(panel).at(point, 0), pitch, b > own.begin);
        }
      }
    }
    for (Index panel = 0; panel < panels.parts; ++panel) {
      const Piece piece{group, from, {to.first + panels[panel].first, panels[panel].count}};
      method.unpack(sums_of(panel), piece, part == 0 ? dkernel : partial[part - 1], peaks);
    }
    ThreadMemory::get().trim();
  });

  constexpr Index kRun = 256;
  const int adders = threads_worth_waking(4 * parts * kernel_size, threads);
  parallel_for(parts > 1 ? ceil_div(kernel_size, kRun) : 0, adders, Order::kForward, [&](Index run) {
    const Index first = run * kRun, count = std::min(kRun, kernel_size - first);
    double sums[kRun];
    std::copy_n(dkernel + first, count, sums);
    for (Index part = 1; part < parts; ++part) accumulate(partial[part - 1] + first, count, sums);
    std::copy_n(sums, count, dkernel + first);
  });
}

// The same, where the direct method takes over each channel for which the given one is rough.
template <class R>
void kernel_gradient(const Method<R>& method, const Source<R>& source, const Source<R>& target,
                     R* dkernel, Index kernel_size, int threads) {
  const Correlation& c = method.problem;
  if (method.positions() == 0) return void(std::fill_n(dkernel, kernel_size, 0));
  const Index channels = method.is_exact() ? 0 : c.groups * c.sources;
  SumPeaks peaks(channels);
  sum_kernel_gradient(method, source, target, dkernel, kernel_size, threads, peaks);

  const auto row_of = [&](Index channel, Index tap) {
    return c.weight(tap, channel / c.sources) + channel % c.sources * c.source_pitch;
  };
  std::vector<Flag> is_rough(channels);
  const int readers = threads_worth_waking(kernel_size / 4, threads);
  parallel_for(ceil_div(channels, kMaxLanes), readers, Order::kForward, [&](Index task) {
    const Index end = std::min((task + 1) * kMaxLanes, channels);
    for (Index channel = task * kMaxLanes; channel < end; ++channel) {
      for (Index tap = 0; tap < c.taps(); ++tap) {
        is_rough[channel] |= peaks.dwarf(channel, dkernel + row_of(channel, tap), c.targets);
      }
    }
  });
  if (std::count(is_rough.begin(), is_rough.end(), 1) == 0) return;

  const Scratch<R> exact(1, kernel_size, Fill::kNothing);
  sum_kernel_gradient(Direct<R>(c), source, target, exact[0], kernel_size, threads, peaks,
                      is_rough.data());
  for (Index channel = 0; channel < channels; ++channel) {
    for (Index tap = 0; is_rough[channel] && tap < c.taps(); ++tap) {
      copy(exact[0] + row_of(channel, tap), c.targets, dkernel + row_of(channel, tap));
    }
  }
}
