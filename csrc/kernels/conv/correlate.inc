// The matrix products of a correlation: a forward pass, or the gradient of its input.

// Finds the copies of the kernel that earlier calls have made. It may be empty, or give null.
using KeptWeights = std::function<std::shared_ptr<Kept>()>;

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

  // No panel lies across two strips.
  Index panel_width() const {
    return strips.parts > 1 && strips.size % kPanel<R> != 0 ? strips.unit : kPanel<R>;
  }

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

// All of a correlation's weights, rearranged for every task, in the order in which they are used.
template <class R>
class SharedWeights {
 public:
  SharedWeights(const Method<R>& method, const CorrelationCuts<R>& cuts)
      : method_(method),
        chunks_(cuts.chunks),
        panels_(method.problem.targets, cuts.panel_width(), cuts.panel_width()),
        panel_size_(method.points * layout_of(0).point_pitch) {}

  explicit operator bool() const { return data_; }
  bool is_kept() const { return copy_ != nullptr; }

  // A copy that was made for an earlier call, if that is possible, or else one for this call.
  void prepare(const CorrelationCuts<R>& cuts, const R* kernel, const KeptWeights& find_kept,
               int threads) {
    // With more positions than this, rearranging takes no time beside the products.
    constexpr Index kMostPositions = 1024, kMostSharedBytes = 8 << 20;
    const auto fill = [&](void* memory) { pack(kernel, static_cast<R*>(memory), threads); };
    if (find_kept && method_.positions() <= kMostPositions) {
      if (const auto kept = find_kept()) copy_ = kept->copy(layout(), size() * sizeof(R), fill);
      if (copy_) return void(data_ = reinterpret_cast<R*>((*copy_)[0]));
    }
    // Where each thread has strips of its own, it does better to rearrange them into its cache.
    const bool share_strips = threads > 2 * method_.problem.groups * cuts.strips.parts;
    if (share_strips && cuts.parts > 1 && size() * Index{sizeof(R)} <= kMostSharedBytes) {
      fill(ThreadMemory::get().shared.at_least<R>(size()));
    }
  }

  // `group` counts from the correlation's first, and `target` is the panel's first channel.
  Stack<R> at(Index group, Index chunk, Index target) const {
    const Index panel = target / panels_.size;
    Stack<R> weights = layout_of(panel);
    weights.data = data_ + ((group * chunks_.parts + chunk) * panels_.parts + panel) * panel_size_;
    return weights;
  }

 private:
  Index count() const { return method_.problem.groups * chunks_.parts * panels_.parts; }
  Index size() const { return count() * panel_size_; }

  Stack<R> layout_of(Index panel) const {
    return Stack<R>::of(method_.depth(chunks_.size), round_up(panels_[panel].count, kLanes<R>));
  }

  Kept::Layout layout() const {
    const Correlation& c = method_.problem;
    Kept::Layout numbers{kLanes<R>, sizeof(R), method_.points, chunks_.size, panels_.size, c.first_group,
                         c.groups, c.sources, c.targets, c.group_pitch, c.source_pitch, c.down.size(),
                         c.across.size()};
    for (Index tap = 0; tap < c.taps(); ++tap) numbers.push_back(c.weight(tap, 0));
    return numbers;
  }

  void pack(const R* kernel, R* memory, int threads) {
    data_ = memory;
    parallel_for(count(), threads_worth_waking(8 * size(), threads), Order::kForward, [&](Index i) {
      const Index chunk = i / panels_.parts % chunks_.parts, group = i / panels_.parts / chunks_.parts;
      const Piece piece{method_.problem.first_group + group, chunks_[chunk], panels_[i % panels_.parts]};
      method_.pack(kernel, piece, at(group, chunk, piece.targets.first));
    });
  }

  const Method<R>& method_;
  const ChannelCuts chunks_, panels_;
  const Index panel_size_;
  Kept::Copy copy_;
  R* data_ = nullptr;
};

template <class R>
class CorrelationTask {
 public:
  CorrelationTask(const Method<R>& method, const CorrelationCuts<R>& cuts, const Source<R>& source,
                  const R* kernel, const SharedWeights<R>& shared, Index index)
      : method_(method),
        cuts_(cuts),
        source_(source),
        kernel_(kernel),
        shared_(shared),
        index_(index),
        group_(cuts.group_of(index)),
        strip_(cuts.strip_of(index)),
        panels_(strip_.count, cuts.panel_width(), cuts.panel_width()),
        band_(method.points == 1 ? kBand : kPanel<R>),
        depth_(method.depth(cuts.chunks.size)),
        left_(Stack<R>::of(cuts.most_rows, left_pitch(method, depth_))),
        products_(Stack<R>::of(cuts.most_rows, panel_pitch<R>(method.problem, band_))),
        panel_size_(method.points * Stack<R>::of(depth_, panel_pitch<R>(method.problem)).point_pitch) {
    const Index panels = shared ? 0 : cuts.streams ? 1 : ceil_div(cuts.strips.size, cuts.panel_width());
    const Index bands = cuts.streams ? ceil_div(strip_.count, band_) : 1;
    packed_ = memory_.weights.at_least<R>(panels * panel_size_);
    const Index per_point = left_.point_pitch + bands * products_.point_pitch;
    left_.data = memory_.operands.at_least<R>(method.points * per_point);
    products_.data = left_.at(method.points, 0);
  }

  // It writes the rough outputs of its positions into `all_rough`, unless that is null.
  void run(const Sink<R>& sink, Tally<R>& tally, RoughOutputs* all_rough) {
    if (!shared_ && !cuts_.streams) pack_strip();
    const Share own(cuts_.blocks, index_ % cuts_.parts, cuts_.parts);
    for (Index b = own.begin; b < own.end; ++b) {
      const Share block(method_.positions(), b, cuts_.blocks);
      const Index rows = block.end - block.begin;
      std::fill_n(rough_, rows, 0);
      if (is_in_place(sink)) place_products(block, sink, tally);
      for (Index chunk = 0; chunk < cuts_.chunks.parts; ++chunk) {
        const Channels sources = cuts_.chunks[chunk];
        const Stack<const R> left = left_of(block, sources);
        for (Index panel = 0; panel < panels_.parts; ++panel) {
          if (!shared_ && cuts_.streams) pack(sources, panel);
          multiply(left, rows, chunk, panel);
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

  // Where the positions are the sink's pixels in their order, the products go straight there. Their
  // wait for that memory then overlaps with the arithmetic.
  bool is_in_place(const Sink<R>& sink) const {
    const bool is_whole = method_.problem.targets % kLanes<R> == 0 && !cuts_.streams;
    return is_whole && method_.is_exact() && method_.positions() == sink.shape.pixels();
  }

  void place_products(Share block, const Sink<R>& sink, const Tally<R>& tally) {
    products_.row_pitch = sink.shape.channels;
    products_.data = sink.destination() + block.begin * products_.row_pitch + tally.channels.first;
    is_placed_ = true;
  }

  // Those of the band in which this panel lies.
  Stack<R> products_of(Index panel) const {
    if (is_placed_) return {products_.data + panels_[panel].first / band_ * band_, 0, products_.row_pitch};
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
    if (source_.is_plain() && c.deep.is_pointwise(c.source_slices) &&
        c.down.is_pointwise(source_.shape.rows) && c.across.is_pointwise(source_.shape.columns)) {
      const Matrix<R> pixels = source_.as_matrix().at(block.begin, channels.first);
      return {pixels.data, 0, pixels.row};
    }
    method_.gather(source_, block, channels, left_, rough_);
    return {left_.data, left_.point_pitch, left_.row_pitch};
  }

  void multiply(Stack<const R> left, Index rows, Index chunk, Index panel) const {
    const Index group = group_ - cuts_.first_group, target = strip_.first + panels_[panel].first;
    const Stack<R> weights = shared_ ? shared_.at(group, chunk, target) : weights_of(panel);
    const Stack<R> products = products_of(panel);
    const Channels sources = cuts_.chunks[chunk];
    const Index depth = method_.depth(sources.count), column = panels_[panel].first % band_;
    const Index steps = std::max<Index>(ceil_div(depth, cuts_.kDepthAtOnce), 1);
    for (Index point = 0; point < method_.points; ++point) {
      for (Index step = 0; step < steps; ++step) {
        const Share some(depth, step, steps);
        const Panel<R> right{weights.at(point, some.begin), some.end - some.begin,
                             panels_[panel].count};
        const bool adds = sources.first > 0 || step > 0;
        // Kept weights come from main memory, and those that are needed next lie right after.
        const R* next = shared_.is_kept() ? weights.at(point, some.end) : nullptr;
        right.multiply({left.at(point, 0) + some.begin, left.row_pitch, 1}, rows,
                       products.at(point, 0) + column, products.row_pitch, adds, next);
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
  const SharedWeights<R>& shared_;
  const Index index_, group_;
  const Channels strip_;
  const ChannelCuts panels_;
  const Index band_, depth_;
  Stack<R> left_, products_;
  const Index panel_size_;
  ThreadMemory& memory_ = ThreadMemory::get();
  R* packed_;
  bool is_placed_ = false;
  RoughOutputs rough_[CorrelationCuts<R>::kFewPositions];  // No block has more positions.
};

template <class R>
void correlate(const Method<R>& method, const Source<R>& source, const R* kernel,
               const KeptWeights& find_kept, Sink<R>& sink, int threads) {
  const Correlation& c = method.problem;
  if (method.positions() == 0) return;
  const int workers = threads_worth_waking(work_of(method), threads);
  const auto cuts = CorrelationCuts<R>::of(method, workers);
  SharedWeights<R> shared(method, cuts);
  shared.prepare(cuts, kernel, find_kept, workers);
  const auto channels_of = [&](Index task) {
    const Channels strip = cuts.strip_of(task);
    return Channels{cuts.group_of(task) * c.targets + strip.first, strip.count};
  };
  // Every strip finds the same rough outputs, and the first reports them.
  const Scratch<RoughOutputs> rough(method.is_exact() ? 0 : c.groups, method.positions());
  const auto task = [&](Index index, Tally<R>& tally) {
    const bool reports = !method.is_exact() && cuts.strip_of(index).first == 0;
    CorrelationTask<R>(method, cuts, source, kernel, shared, index)
        .run(sink, tally, reports ? rough[cuts.group_of(index)] : nullptr);
  };
  sink.fill(c.groups * cuts.strips.parts * cuts.parts, workers, channels_of, task);

  for (Index group = 0; !method.is_exact() && group < c.groups; ++group) {
    const std::vector<Index> pixels = method.rough_pixels(rough[group]);
    if (pixels.empty()) continue;
    Correlation one = c;
    one.first_group = group, one.groups = 1;
    correlate(Direct<R>(one, &pixels), source, kernel, {}, sink, threads);
  }
}
