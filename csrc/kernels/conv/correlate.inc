// The matrix products of a correlation: a forward pass, or the gradient of its input.

// A task takes a *strip* of the target's channels through a *part* of the positions, block by block.
//
// Usually the strip's weights are packed once, and wait in the cache while the blocks pass by. With
// few positions and many weights it is the other way around: the products wait, and the weights
// *stream* by, a *chunk* of the source's channels at a time. They also stream where even one panel
// of them would be too large to keep.
template <class R>
struct CorrelationCuts {
  static constexpr Index kDepthAtOnce = 256, kFewPositions = 128;

  bool streams;
  Index most_rows, blocks, parts;
  ChannelCuts chunks, strips;
  Index first_group;

  static CorrelationCuts of(const Method<R>& method, int threads) {
    const Correlation& c = method.problem;
    const Index depth = method.points * method.depth(c.sources);
    const bool has_few_positions = method.positions() <= kFewPositions;
    // Winograd's weights take longer to pack, so they wait up to a greater depth.
    const bool is_too_deep = depth > (method.is_exact() ? 1 << 13 : 40000);
    const bool streams = is_too_deep || (has_few_positions && depth >= 2048 && c.targets >= 256);
    return streams ? streaming(method, threads) : waiting(method, threads);
  }

  Index group_of(Index task) const { return first_group + task / parts / strips.parts; }
  Channels strip_of(Index task) const { return strips[task / parts % strips.parts]; }

 private:
  static CorrelationCuts waiting(const Method<R>& method, int threads) {
    constexpr Index kWeightsInCache = 1 << 19, kOperandsInCache = 3 << 15;
    const Correlation& c = method.problem;
    const Index depth = method.depth(c.sources);
    const Index row = method.points * (depth + panel_pitch<R>(c));
    const Index most_rows = std::clamp<Index>(kOperandsInCache / row / kTileRows, 4, 16) * kTileRows;
    const Index blocks = ceil_div(method.positions(), most_rows);
    const Index parts = std::min(blocks, kEnoughTasks);
    const Index in_cache = kWeightsInCache / (method.points * depth + 1);
    const ChannelCuts strips = strips_of(c, in_cache, parts, tasks_for(threads), threads);
    return {false, most_rows, blocks, parts, ChannelCuts(c.sources, c.sources, 1), strips,
            c.first_group};
  }

  static CorrelationCuts streaming(const Method<R>& method, int threads) {
    constexpr Index kProductsInCache = 1 << 17, kLeastChunk = 64, kMostTiles = 64;
    const Correlation& c = method.problem;
    const Index blocks = ceil_div(method.positions(), method.is_exact() ? kFewPositions : kMostTiles);
    const Index most_rows = ceil_div(method.positions(), blocks);
    const Index chunk = std::max(kDepthAtOnce / (method.points * method.depth(1)), kLeastChunk);
    const Index in_cache = kProductsInCache / (method.points * most_rows);
    // Each strip gathers the source again, and these tasks are equal, so there are fewer of them.
    const ChannelCuts strips = strips_of(c, in_cache, blocks, 2 * threads, threads);
    const ChannelCuts chunks(c.sources, chunk, kMaxLanes);
    return {true, most_rows, blocks, std::min(blocks, kEnoughTasks), chunks, strips, c.first_group};
  }

  // A strip that is narrower than a panel is slow, but better than an idle thread.
  static ChannelCuts strips_of(const Correlation& c, Index in_cache, Index parts, Index tasks,
                               int threads) {
    const Index columns = c.targets * parts * c.groups;
    const Index unit = columns / threads < kPanel<R> ? std::min<Index>(kPanel<R>, 32) : kPanel<R>;
    return {c.targets, std::min(in_cache, columns / tasks), unit};
  }
};

template <class R>
class CorrelationTask {
 public:
  CorrelationTask(const Method<R>& method, const CorrelationCuts<R>& cuts, const Source<R>& source,
                  const R* kernel, Index index)
      : method_(method),
        cuts_(cuts),
        source_(source),
        kernel_(kernel),
        index_(index),
        group_(cuts.group_of(index)),
        strip_(cuts.strip_of(index)),
        panels_(strip_.count, kPanel<R>, kPanel<R>),
        band_(method.points == 1 ? kBand : kPanel<R>),
        depth_(method.depth(cuts.chunks.size)),
        left_(Stack<R>::of(cuts.most_rows, left_pitch(method.points, depth_))),
        products_(Stack<R>::of(cuts.most_rows, panel_pitch<R>(method.problem, band_))),
        panel_size_(method.points * Stack<R>::of(depth_, panel_pitch<R>(method.problem)).point_pitch) {
    const Index panels = cuts.streams ? 1 : ceil_div(cuts.strips.size, kPanel<R>);
    const Index bands = cuts.streams ? ceil_div(strip_.count, band_) : 1;
    packed_ = memory_.weights.at_least<R>(panels * panel_size_);
    const Index per_point = left_.point_pitch + bands * products_.point_pitch;
    left_.data = memory_.operands.at_least<R>(method.points * per_point);
    products_.data = left_.at(method.points, 0);
  }

  // It writes the rough outputs of its positions into `all_rough`, unless that is null.
  void run(const Sink<R>& sink, Tally<R>& tally, RoughOutputs* all_rough) {
    if (!cuts_.streams) pack_strip();
    const Share own(cuts_.blocks, index_ % cuts_.parts, cuts_.parts);
    for (Index b = own.begin; b < own.end; ++b) {
      const Share block(method_.positions(), b, cuts_.blocks);
      const Index rows = block.end - block.begin;
      std::fill_n(rough_, rows, 0);
      for (Index chunk = 0; chunk < cuts_.chunks.parts; ++chunk) {
        const Channels sources = cuts_.chunks[chunk];
        const Stack<const R> left = left_of(block, sources);
        for (Index panel = 0; panel < panels_.parts; ++panel) {
          if (cuts_.streams) pack(sources, panel);
          multiply(left, rows, sources, panel);
          if (chunk == cuts_.chunks.parts - 1) write_if_band_ends(block, panel, sink, tally);
        }
      }
      if (all_rough) std::copy_n(rough_, rows, all_rough + block.begin);
      tally.flush();
    }
    memory_.trim();
  }

 private:
  // The products of a *band* of panels are written together, so that a pixel's write is long.
  static constexpr Index kBand = 64;
  static_assert(kBand % kPanel<R> == 0);

  Stack<R> weights_of(Index panel) const {
    Stack<R> weights = Stack<R>::of(depth_, round_up(panels_[panel].count, kLanes<R>));
    weights.data = packed_ + (cuts_.streams ? 0 : panel * panel_size_);
    return weights;
  }

  // Those of the band in which this panel lies.
  Stack<R> products_of(Index panel) const {
    const Index band = cuts_.streams ? panels_[panel].first / band_ : 0;
    return {products_.at(band * method_.points, 0), products_.point_pitch, products_.row_pitch};
  }

  void pack(Channels sources, Index panel) const {
    const Channels targets{strip_.first + panels_[panel].first, panels_[panel].count};
    method_.pack(kernel_, {group_, sources, targets}, weights_of(panel));
  }

  void pack_strip() const {
    const Index strip = index_ / cuts_.parts;
    if (memory_.turn == current_turn() && memory_.strip == strip) return;
    for (Index panel = 0; panel < panels_.parts; ++panel) pack(cuts_.chunks[0], panel);
    memory_.turn = current_turn();
    memory_.strip = strip;
  }

  // A plain source of a pointwise convolution is the left operand as it lies.
  Stack<const R> left_of(Share block, Channels sources) {
    const Correlation& c = method_.problem;
    const Channels channels{group_ * c.sources + sources.first, sources.count};
    if (source_.is_plain() && c.down.is_pointwise(source_.shape.rows) &&
        c.across.is_pointwise(source_.shape.columns)) {
      const Matrix<R> pixels = source_.as_matrix().at(block.begin, channels.first);
      return {pixels.data, 0, pixels.row};
    }
    method_.gather(source_, block, channels, left_, rough_);
    return {left_.data, left_.point_pitch, left_.row_pitch};
  }

  void multiply(Stack<const R> left, Index rows, Channels sources, Index panel) const {
    const Stack<R> weights = weights_of(panel), products = products_of(panel);
    const Index depth = method_.depth(sources.count), column = panels_[panel].first % band_;
    const Index steps = std::max<Index>(ceil_div(depth, cuts_.kDepthAtOnce), 1);
    for (Index point = 0; point < method_.points; ++point) {
      for (Index step = 0; step < steps; ++step) {
        const Share some(depth, step, steps);
        const Panel<R> right{weights.at(point, some.begin), some.end - some.begin,
                             panels_[panel].count};
        const bool adds = sources.first > 0 || step > 0;
        right.multiply({left.at(point, 0) + some.begin, left.row_pitch, 1}, rows,
                       products.at(point, 0) + column, products.row_pitch, adds);
      }
    }
  }

  void write_if_band_ends(Share block, Index panel, const Sink<R>& sink, Tally<R>& tally) const {
    const Index first = panels_[panel].first / band_ * band_;
    const Index end = panels_[panel].first + panels_[panel].count;
    if (end - first < band_ && end < strip_.count) return;
    const Channels band{tally.channels.first + first, end - first};
    method_.scatter(products_of(panel), block, band, rough_, sink, tally);
  }

  const Method<R>& method_;
  const CorrelationCuts<R>& cuts_;
  const Source<R>& source_;
  const R* const kernel_;
  const Index index_, group_;
  const Channels strip_;
  const ChannelCuts panels_;
  const Index band_, depth_;
  Stack<R> left_, products_;
  const Index panel_size_;
  ThreadMemory& memory_ = ThreadMemory::get();
  R* packed_;
  RoughOutputs rough_[CorrelationCuts<R>::kFewPositions];  // No block has more positions.
};

template <class R>
void correlate(const Method<R>& method, const Source<R>& source, const R* kernel, Sink<R>& sink,
               int threads) {
  const Correlation& c = method.problem;
  if (method.positions() == 0) return;
  const int workers = threads_worth_waking(work_of(method), threads);
  const auto cuts = CorrelationCuts<R>::of(method, workers);
  const auto channels_of = [&](Index task) {
    const Channels strip = cuts.strip_of(task);
    return Channels{cuts.group_of(task) * c.targets + strip.first, strip.count};
  };
  // Every strip finds the same rough outputs, and the first reports them.
  const Scratch<RoughOutputs> rough(method.is_exact() ? 0 : c.groups, method.positions());
  const auto task = [&](Index index, Tally<R>& tally) {
    const bool reports = !method.is_exact() && cuts.strip_of(index).first == 0;
    CorrelationTask<R>(method, cuts, source, kernel, index)
        .run(sink, tally, reports ? rough[cuts.group_of(index)] : nullptr);
  };
  sink.fill(c.groups * cuts.strips.parts * cuts.parts, workers, channels_of, task);

  for (Index group = 0; !method.is_exact() && group < c.groups; ++group) {
    const std::vector<Index> pixels = method.rough_pixels(rough[group]);
    if (pixels.empty()) continue;
    Correlation one = c;
    one.first_group = group, one.groups = 1;
    correlate(Direct<R>(one, &pixels), source, kernel, sink, threads);
  }
}
