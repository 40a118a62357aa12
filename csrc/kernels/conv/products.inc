// Cuts a method's work into tasks, and runs its matrix products. The cuts depend on the shape alone.

// A thread's memory. It remembers whose weights it holds, so that its next task may find them there.
struct ThreadMemory {
  Workspace weights, operands;
  Index turn = -1, strip = -1;

  static ThreadMemory& get() {
    static thread_local ThreadMemory memory;
    return memory;
  }
};

// `count` channels, cut into nearly equal parts that begin on a multiple of `unit`.
struct ChannelCuts {
  Index count, size, parts;

  ChannelCuts(Index channels, Index widest, Index unit) : count(channels) {
    const Index units = ceil_div(count, unit), most = std::max<Index>(widest / unit, 1);
    size = std::min(ceil_div(units, ceil_div(units, most)) * unit, count);
    parts = ceil_div(count, size);
  }

  Channels operator[](Index part) const { return {part * size, std::min(size, count - part * size)}; }
};

// Rows of a left operand have room for a last vector that runs over.
inline Index left_pitch(Index points, Index depth) {
  return round_up(depth + (points == 1 ? kMaxLanes - 1 : 0), kMaxLanes) | (depth > 64) * kMaxLanes;
}

// A task takes a strip of the target's channels through some blocks of positions.
template <class R>
void correlate(const Method<R>& method, const Source<R>& source, const R* kernel, Sink<R>& sink,
               int threads) {
  constexpr Index kWeightsInCache = 1 << 19, kOperandsInCache = 3 << 15, kDepthAtOnce = 256;
  constexpr Index kBand = 64;
  static_assert(kBand % kPanel<R> == 0);
  const Correlation& c = method.problem;
  const Index positions = method.positions(), points = method.points;
  if (positions == 0) return;
  const Index depth = method.depth(c.sources);
  const Index panel_pitch = round_up(std::min(c.targets, kPanel<R>), kLanes<R>);
  // The products of a *band* of panels are written together, so that a pixel's write is long.
  const Index band = points == 1 ? kBand : kPanel<R>;
  const Index band_pitch = round_up(std::min(c.targets, band), kLanes<R>);
  // A plain source of a pointwise convolution is the left operand as it lies.
  const bool in_place = source.is_plain() && c.down.is_pointwise(source.shape.rows) &&
                        c.across.is_pointwise(source.shape.columns);
  const Index most_rows = std::clamp<Index>(
      kOperandsInCache / (points * (depth + panel_pitch)) / kTileRows, 4, 16) * kTileRows;
  const Index blocks = ceil_div(positions, most_rows), parts = std::min(blocks, kEnoughTasks);
  const Index for_threads = c.targets * parts * c.groups / (kEnoughTasks / 4);
  const ChannelCuts strips(c.targets, std::min(kWeightsInCache / (points * depth + 1), for_threads),
                           kPanel<R>);

  const auto channels_of = [&](Index task) {
    const Channels strip = strips[task / parts % strips.parts];
    return Channels{task / parts / strips.parts * c.targets + strip.first, strip.count};
  };
  const auto task = [&](Index index, Tally<R>& tally) {
    const Index group = index / parts / strips.parts;
    const Channels strip = strips[index / parts % strips.parts];
    const ChannelCuts panels(strip.count, kPanel<R>, kPanel<R>);
    ThreadMemory& memory = ThreadMemory::get();

    const Index panel_size = points * Stack<R>::of(depth, panel_pitch).point_pitch;
    R* packed = memory.weights.at_least<R>(ceil_div(strips.size, kPanel<R>) * panel_size);
    const auto weights_of = [&](Index panel) {
      Stack<R> weights = Stack<R>::of(depth, round_up(panels[panel].count, kLanes<R>));
      weights.data = packed + panel * panel_size;
      return weights;
    };
    if (memory.turn != current_turn() || memory.strip != index / parts) {
      for (Index panel = 0; panel < panels.parts; ++panel) {
        const Channels targets{strip.first + panels[panel].first, panels[panel].count};
        method.pack(kernel, {group, {0, c.sources}, targets}, weights_of(panel));
      }
      memory.turn = current_turn();
      memory.strip = index / parts;
    }

    Stack<R> left = Stack<R>::of(most_rows, left_pitch(points, depth));
    Stack<R> products = Stack<R>::of(most_rows, band_pitch);
    left.data = memory.operands.at_least<R>(points * (left.point_pitch + products.point_pitch));
    products.data = left.at(points, 0);
    const Index steps = std::max<Index>(ceil_div(depth, kDepthAtOnce), 1);
    const Share own(blocks, index % parts, parts);
    for (Index b = own.begin; b < own.end; ++b) {
      const Share block(positions, b, blocks);
      if (!in_place) method.gather(source, block, {group * c.sources, c.sources}, left);
      const auto left_of = [&](Index point) {
        if (in_place) return source.as_matrix().at(block.begin, group * c.sources);
        return Matrix<R>{left.at(point, 0), left.row_pitch, 1};
      };
      for (Index panel = 0; panel < panels.parts; ++panel) {
        const Stack<R> weights = weights_of(panel);
        for (Index i = 0; i < points * steps; ++i) {
          const Index point = i / steps;
          const Share some(depth, i % steps, steps);
          const Panel<R> right{weights.at(point, some.begin), some.end - some.begin,
                               panels[panel].count};
          right.multiply(left_of(point).at(0, some.begin), block.end - block.begin,
                         products.at(point, 0) + panels[panel].first % band, products.row_pitch,
                         i % steps > 0);
        }
        const Index first = panels[panel].first / band * band;
        const Index end = panels[panel].first + panels[panel].count;
        if (end - first == band || end == strip.count) {
          method.scatter(products, block, {tally.channels.first + first, end - first}, sink, tally);
        }
      }
      tally.flush();
    }
  };
  const Index work = positions * points * c.groups * (depth + 16) / 16 * c.targets;
  sink.fill(c.groups * strips.parts * parts, threads_worth_waking(work, threads), channels_of, task);
}

// A task sums a *piece* of the kernel over a *part* of the positions.
struct GradientCuts {
  ChannelCuts sources, targets;
  Index depth, width, most_rows, blocks, pieces, parts;

  template <class R>
  GradientCuts(const Method<R>& method, Index most_sources, Index most_targets)
      : sources(method.problem.sources, most_sources, kMaxLanes),
        targets(method.problem.targets, most_targets, kPanel<R>) {
    constexpr Index kOperandsInCache = 1 << 17;
    depth = method.depth(sources.size);
    width = round_up(targets.size, kLanes<R>);
    most_rows = std::clamp<Index>(kOperandsInCache / (method.points * (depth + width)), 32, 128);
    blocks = ceil_div(method.positions(), most_rows);
    pieces = method.problem.groups * sources.parts * targets.parts;
    // Each part costs a copy of the kernel, which a few blocks repay.
    const Index blocks_in_part = pieces * (blocks / 4) < kEnoughTasks / 4 ? 2 : 4;
    parts = std::clamp<Index>(blocks / blocks_in_part, 1, ceil_div(kEnoughTasks, pieces));
  }

  // The largest pieces that fit in the cache, and still make enough tasks.
  template <class R>
  static GradientCuts of(const Method<R>& method) {
    constexpr Index kSumsInCache = 150000;
    for (Index side = method.points == 1 ? 256 : 64;; side /= 2) {
      const Index width = round_up(std::min(side, method.problem.targets), kLanes<R>);
      const Index in_cache = kSumsInCache / (method.points * method.depth(1) * width);
      const GradientCuts cuts(method, std::min(in_cache, side), side);
      if (side == 64 || cuts.pieces * cuts.parts >= kEnoughTasks * 3 / 4) return cuts;
    }
  }
};

// The gradient of a correlation's kernel, given that of its target.
template <class R>
void kernel_gradient(const Method<R>& method, const Source<R>& source, const Source<R>& target,
                     R* dkernel, Index kernel_size, int threads) {
  const Correlation& c = method.problem;
  const Index positions = method.positions(), points = method.points;
  if (positions == 0) return void(std::fill_n(dkernel, kernel_size, 0));
  const GradientCuts cuts = GradientCuts::of(method);
  const ChannelCuts &sources = cuts.sources, &targets = cuts.targets;
  const Index depth = cuts.depth, width = cuts.width, most_rows = cuts.most_rows;
  const Index blocks = cuts.blocks, pieces = cuts.pieces, parts = cuts.parts;
  const Scratch<R> partial(parts - 1, kernel_size, Fill::kNothing);
  threads = threads_worth_waking(positions * points * pieces * depth * width / 16, threads);

  parallel_for(parts * pieces, threads, Order::kForward, [&](Index index) {
    const Index part = index / pieces, group = index % pieces / (sources.parts * targets.parts);
    const Channels from = sources[index % pieces / targets.parts % sources.parts];
    const Channels to = targets[index % targets.parts];
    const ChannelCuts panels(to.count, kPanel<R>, kPanel<R>);
    const Index panel_pitch = std::min(width, kPanel<R>), rows = method.depth(from.count);

    Stack<R> left = Stack<R>::of(most_rows, left_pitch(points, depth));
    const Index right_size = points * Stack<R>::of(most_rows, panel_pitch).point_pitch;
    const Stack<R> layout = Stack<R>::of(depth, panel_pitch);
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
      method.gather(source, block, {group * c.sources + from.first, from.count}, left);
      for (Index panel = 0; panel < panels.parts; ++panel) {
        const Channels some{group * c.targets + to.first + panels[panel].first, panels[panel].count};
        Stack<R> right = Stack<R>::of(most_rows, round_up(some.count, kLanes<R>));
        right.data = left.at(points, 0);
        method.unscatter(target, block, some, right);
        for (Index point = 0; point < points; ++point) {
          const Panel<R> operand{right.at(point, 0), block.end - block.begin, some.count};
          operand.multiply({left.at(point, 0), 1, left.row_pitch}, rows,
                           sums_of(panel).at(point, 0), panel_pitch, b > own.begin);
        }
      }
    }
    for (Index panel = 0; panel < panels.parts; ++panel) {
      const Piece piece{group, from, {to.first + panels[panel].first, panels[panel].count}};
      method.unpack(sums_of(panel), piece, part == 0 ? dkernel : partial[part - 1]);
    }
  });

  constexpr Index kRun = 1024;
  const int adders = threads_worth_waking(parts * kernel_size, threads);
  parallel_for(parts > 1 ? ceil_div(kernel_size, kRun) : 0, adders, Order::kForward, [&](Index run) {
    const Index first = run * kRun, count = std::min(kRun, kernel_size - first);
    double sums[kRun];
    std::copy_n(dkernel + first, count, sums);
    for (Index part = 1; part < parts; ++part) accumulate(partial[part - 1] + first, count, sums);
    std::copy_n(sums, count, dkernel + first);
  });
}
