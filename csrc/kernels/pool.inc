// Max and average pooling, channels last, with a stage before it.
//
// The border of `same` holds no values. Explicit padding holds zeros, which count like any value.

constexpr Index kPoolPixels = 16, kPoolChannels = 64;

struct Pool {
  const Array x;
  const Shape volumes;
  const ImageShape input;
  const Window deep, down, across;
  const Shape output_volumes;
  const ImageShape output;
  const Stage in;
  const bool is_max, skips_border;
  // What a window of NaN gives. If that is a number, a maximum starts from it and skips every NaN.
  const double of_nan;
  const int threads;

  explicit Pool(Call& call)
      : x(checked_input(call)),
        volumes(as_volumes(x.shape)),
        input(as_images(volumes)),
        deep(x.shape.size() == 5 ? Window(call, "slice", volumes[1], call.integer("slice_taps", 1, 1 << 11))
                                 : Window()),
        down(call, "row", input.rows, call.integer("row_taps", 1, 1 << 11)),
        across(call, "column", input.columns, call.integer("column_taps", 1, 1 << 11)),
        output_volumes{volumes[0], deep.outputs, down.outputs, across.outputs, input.channels},
        output(as_images(output_volumes)),
        in(call, "in_", x.dtype, input.channels),
        is_max(call.flag("max")),
        skips_border(call.flag("same")),
        of_nan(call.number("of_nan")),
        threads(threads_worth_waking(x.size(), call.threads())) {}

  // The pixels that one tap reads for a run of the output.
  Run read_by(const Run& run, Index tap) const {
    const Index line = tap / across.taps;
    const Index slice = run.image % deep.outputs * deep.stride - deep.before + line / down.taps;
    const Index image = slice < 0 || slice >= deep.size ? -1 : run.image / deep.outputs * deep.size + slice;
    return {image, run.row * down.stride - down.before + line % down.taps,
            run.column * across.stride - across.before + tap % across.taps, across.stride,
            run.count};
  }

  Index taps() const { return deep.taps * down.taps * across.taps; }
  Shape output_shape() const { return with_rank(output_volumes, x.shape.size()); }

  Index values_in_window(Index image, Index row, Index column) const {
    const auto inside = [](const Window& window, Index position) {
      const Index first = position * window.stride - window.before;
      return std::min(first + window.taps, window.size) - std::max<Index>(first, 0);
    };
    if (!skips_border) return taps();
    return inside(deep, image % deep.outputs) * inside(down, row) * inside(across, column);
  }

 private:
  static Array checked_input(Call& call) {
    const Array x = call.input("x");
    require((x.shape.size() == 4 || x.shape.size() == 5) && x.shape.back() > 0 && x.dtype == x.real(),
            "`x` must be float32 or float64, of rank 4 or 5, and have a channel.");
    return x;
  }
};

// The windows of a run of the output.
template <class R>
struct Windows {
  alignas(64) R results[kPoolPixels][kPoolChannels];
  alignas(64) R winners[kPoolPixels][kPoolChannels];  // The first tap that reads the maximum.

  void pool(const Pool& p, const Source<R>& source, const Run& run, Channels channels) {
    alignas(64) R values[kPoolPixels][kPoolChannels];
    const bool is_max = p.is_max, keeps_nan = std::isnan(p.of_nan);
    const R start = !is_max ? 0 : keeps_nan ? -kInfinity : p.of_nan;
    each(0, run.count, channels, [&](Index i, Index j) FUSEDNORM_INLINE {
      store(results[i] + j, splat(start));
      store(winners[i] + j, splat(R{-1}));
    });
    for (Index tap = 0; tap < p.taps(); ++tap) {
      const Run read = p.read_by(run, tap);
      const auto [begin, end] = p.skips_border ? read.inside(p.input) : std::pair{Index{0}, run.count};
      source.read(read, channels, values[0], kPoolChannels);
      each(begin, end, channels, [&](Index i, Index j) FUSEDNORM_INLINE {
        const Vec<R> value = load(values[i] + j), best = load(results[i] + j);
        if (!is_max) return store(results[i] + j, best + value);
        const Vec<R> winner = load(winners[i] + j), own = splat(static_cast<R>(tap));
        // The first value wins, then any that is larger, or is a NaN that is kept.
        const Vec<R> largest = value > best ? value : best;
        Vec<R> next = value > best ? own : winner;
        next = winner < 0 ? own : next;
        store(winners[i] + j, keeps_nan ? (value != value ? own : next) : next);
        store(results[i] + j, keeps_nan ? (value != value ? value : largest) : largest);
      });
    }
    if (!p.is_max) divide(p, run, channels);
  }

  void divide(const Pool& p, const Run& run, Channels channels) {
    for (Index i = 0; i < run.count; ++i) {
      const R count = p.values_in_window(run.image, run.row, run.column + i);
      each(i, i + 1, channels, [&](Index, Index j) FUSEDNORM_INLINE {
        store(results[i] + j, load(results[i] + j) / count);
      });
    }
  }

  template <class Body>
  FUSEDNORM_INLINE static void each(Index begin, Index end, Channels channels, const Body& body) {
    for (Index i = begin; i < end; ++i) {
      for (Index j = 0; j < channels.count; j += kLanes<R>) body(i, j);
    }
  }
};

// Calls visit(first pixel and width, height, channels, tally) for each tile of a sink's images.
template <class R, class Visit>
void each_tile(Sink<R>& sink, Index height, Index width, int threads, const Visit& visit) {
  const ImageShape& s = sink.shape;
  const Index down = ceil_div(s.rows, height), across = ceil_div(s.columns, width);
  const Index tiles = s.images * down * across, tasks = std::min<Index>(tiles, kEnoughTasks);
  const auto all_channels = [&](Index) { return Channels{0, s.channels}; };
  sink.fill(tasks, threads, all_channels, [&](Index task, Tally<R>& tally) {
    const Share own(tiles, task, tasks);
    for (Index tile = own.begin; tile < own.end; ++tile) {
      const Index row = tile / across % down * height, column = tile % across * width;
      const Run first{tile / across / down, row, column, 1, std::min(width, s.columns - column)};
      for (Index c = 0; c < s.channels; c += kPoolChannels) {
        const Channels channels{c, std::min(kPoolChannels, s.channels - c)};
        visit(first, std::min(height, s.rows - row), channels, tally);
      }
      if (height > 1) tally.flush();
    }
  });
}

inline void pool_forward(Call& call) {
  const Pool p(call);
  require(call.wants("y"), "`y` is needed.");
  const Array y = call.output("y", p.x.dtype, p.output_shape());
  with_real(p.x.dtype, [&](auto r) {
    using R = decltype(r);
    const Source<R> source(p.x.as<R>(), p.input, &p.in);
    ResultSink<R> sink(p.output, {}, y.as<R>());
    each_tile(sink, 1, kPoolPixels, p.threads, [&](Run run, Index, Channels c, Tally<R>& tally) {
      Windows<R> windows;
      windows.pool(p, source, run, c);
      sink.write(run, c, windows.results[0], kPoolChannels, tally);
    });
  });
}

// The gradient of one tile of the input: a sum over each window that overlaps it.
template <class R>
struct PoolGradient {
  static constexpr Index kHeight = 6, kWidth = 24;
  alignas(64) R sums[kHeight][kWidth][kPoolChannels];

  void add_up(const Pool& p, const Source<R>& x, const Source<R>& dy, const Run& tile, Index height,
              Channels channels) {
    for (Index row = 0; row < height; ++row) {
      Windows<R>::each(0, tile.count, channels, [&](Index i, Index j) FUSEDNORM_INLINE {
        store(sums[row][i] + j, Vec<R>{});
      });
    }
    const auto [front, back] = overlapping(p.deep, tile.image % p.deep.size, 1);
    for (Index slice = front; slice < back; ++slice) {
      add_slice(p, x, dy, tile, height, channels, tile.image / p.deep.size * p.deep.outputs + slice);
    }
  }

  // The windows of one of the output's images.
  void add_slice(const Pool& p, const Source<R>& x, const Source<R>& dy, const Run& tile, Index height,
                 Channels channels, Index image) {
    const auto [top, bottom] = overlapping(p.down, tile.row, height);
    const auto [left, right] = overlapping(p.across, tile.column, tile.count);
    Windows<R> windows;
    for (Index row = top; row < bottom; ++row) {
      for (Index column = left; column < right; column += kPoolPixels) {
        const Run run{image, row, column, 1, std::min(kPoolPixels, right - column)};
        if (p.is_max) windows.pool(p, x, run, channels);
        dy.read(run, channels, windows.results[0], kPoolChannels);
        if (!p.is_max) windows.divide(p, run, channels);
        for (Index tap = 0; tap < p.taps(); ++tap) {
          Run read = p.read_by(run, tap);
          if (read.image != tile.image) continue;
          read.row -= tile.row, read.column -= tile.column;
          const auto [begin, end] = read.inside({1, height, tile.count, 0});
          const bool is_max = p.is_max;
          windows.each(begin, end, channels, [&](Index i, Index j) FUSEDNORM_INLINE {
            R* sum = sums[read.row][read.column + i * read.step] + j;
            Vec<R> share = load(windows.results[i] + j);
            if (is_max) share = load(windows.winners[i] + j) == R(tap) ? share : Vec<R>{};
            store(sum, load(sum) + share);
          });
        }
      }
    }
  }

  // The outputs whose windows reach any of these inputs.
  static std::pair<Index, Index> overlapping(const Window& window, Index first, Index count) {
    const Index lowest = std::max<Index>(first + window.before - window.reach(), 0);
    const Index end = (first + count - 1 + window.before) / window.stride + 1;
    return {ceil_div(lowest, window.stride), std::min(end, window.outputs)};
  }
};

inline void pool_backward(Call& call) {
  const Pool p(call);
  const Array dy = call.input("dy", p.x.dtype, p.output_shape());
  const bool measured = call.flag("in_measured");
  require(call.wants("dx") && (p.in.normalizes || !measured), "`dx` is needed.");
  const Array dx = call.output("dx", p.x.dtype, p.x.shape);
  with_real(p.x.dtype, [&](auto r) {
    using R = decltype(r);
    using Gradient = PoolGradient<R>;
    const Source<R> x(p.x.as<R>(), p.input, &p.in), upstream(dy.as<R>(), p.output);
    GradientSink<R> sink(p.input, p.in, measured, p.x.as<R>(), dx.as<R>());
    const auto visit = [&](Run tile, Index height, Channels channels, Tally<R>& tally) {
      Gradient gradient;
      gradient.add_up(p, x, upstream, tile, height, channels);
      for (Index row = 0; row < height; ++row, ++tile.row) {
        sink.write(tile, channels, gradient.sums[row][0], kPoolChannels, tally);
      }
    };
    each_tile(sink, Gradient::kHeight, Gradient::kWidth, p.threads, visit);
    sink.finish(call, p.x.dtype);
  });
}

constexpr Kernel kKernels[] = {
    {"pool_forward", pool_forward},
    {"pool_backward", pool_backward},
};
