// Depthwise convolution, channels last, with the norm and the activation on either side of it.
//
// A task takes a strip of channels through some tiles of the images, row by row. Each row is
// staged once into a ring that stays in the cache: widened, normalized, activated, and only then
// padded with zeros. There each vector of channels has a plane of its own, and columns are sorted
// by their phase in the stride. So any size, stride or dilation is just a list of taps, each a
// weight and the start of a contiguous run.

struct Convolution {
  const Array x, kernel;
  const Index images, multiplier, channels;  // Channels are counted after the multiplier.
  const Window down, across;
  const Stage in, out;
  const int threads;

  explicit Convolution(Call& call)
      : x(call.input("x")),
        kernel(checked_kernel(call, x)),
        images(x.shape[0]),
        multiplier(kernel.shape[3]),
        channels(x.shape[3] * multiplier),
        down(call, "row", x.shape[1], kernel.shape[0]),
        across(call, "column", x.shape[2], kernel.shape[1]),
        in(call, "in_", x.real(), channels),
        out(call, "out_", x.real(), channels),
        threads(threads_worth_waking(std::min<Index>(x.size(), 1 << 30) * 3, call.threads())) {
    require(multiplier == 1 || !in.exists(), "A depth multiplier takes no norm before it.");
  }

  Shape output_shape() const { return {images, down.outputs, across.outputs, channels}; }
  Index taps() const { return down.taps * across.taps; }
  Index pixels() const { return images * down.size * across.size; }
  Index output_pixels() const { return images * down.outputs * across.outputs; }

  // x, with each channel once for each of its filters.
  template <class T>
  const T* repeated(std::vector<T>& memory) const {
    if (multiplier == 1) return x.as<T>();
    memory.resize(x.size() * multiplier);
    parallel_for(multiplier, 1, Order::kForward, [&](Index copy) {
      const T* from = x.as<T>();
      for (Index i = 0, n = x.size(), m = multiplier; i < n; ++i) memory[i * m + copy] = from[i];
    });
    return memory.data();
  }

 private:
  static Array checked_kernel(Call& call, const Array& x) {
    const Array kernel = call.input("kernel");
    require(x.shape.size() == 4 && kernel.shape.size() == 4 && kernel.size() > 0,
            "`x` and `kernel` must have rank 4, and `kernel` must not be empty.");
    const Shape& k = kernel.shape;
    return call.input("kernel", x.real(), {k[0], k[1], x.shape[3], k[3]});
  }
};

// How a grid of (images, rows, columns, channels) is cut up. Its pixels are cut by its shape alone,
// so that every sum is taken in the same order on every run.
struct ConvolutionCuts {
  Index channels, rows, columns, strip, strips, width, tiles_across, bands, tiles, parts;

  ConvolutionCuts(const Convolution& p, Index height, Index length)
      : channels(p.channels), rows(height), columns(length) {
    tiles_across = ceil_div(columns, std::max<Index>(128, 2 * p.across.reach()));
    width = ceil_div(columns, tiles_across);
    const Index ring = std::min(p.down.reach() + 1, p.down.size + 1) *
                       (width * p.across.stride + p.across.reach());
    const Index widest = std::clamp<Index>((1 << 16) / ring / kMaxLanes, 1, 16) * kMaxLanes;
    cut_channels(ceil_div(channels, widest));
    bands = std::clamp<Index>(8 / (p.images * tiles_across * strips), 1, ceil_div(rows, 8));
    tiles = p.images * tiles_across * bands;
    parts = std::clamp<Index>(p.images * rows * columns * strip >> 16, 1,
                              std::min(tiles, ceil_div(32, strips)));
    // A narrow strip is slower, so there is one only for a thread that would else be idle.
    const Index for_threads = std::min(ceil_div(2 * p.threads, parts), channels / kNarrowest);
    cut_channels(std::max(strips, for_threads));
  }

  Channels channels_of(Index task) const {
    const Index first = task % strips * strip;
    return {first, std::min(strip, channels - first)};
  }

  struct Tile {
    Index image;
    Share rows;
    Index column, columns;
  };

  Tile tile(Index index) const {
    const Index column = index / bands % tiles_across * width;
    return {index / bands / tiles_across, Share(rows, index % bands, bands), column,
            std::min(width, columns - column)};
  }

 private:
  static constexpr Index kNarrowest = 32;

  void cut_channels(Index wanted) {
    strip = round_up(ceil_div(channels, wanted), kMaxLanes);
    strips = ceil_div(channels, strip);
  }
};

struct Tap {
  Index start, weight;  // In a plane, and among a vector's weights. Both count vectors.
};

// Outputs that share a turn of the loop over the taps.
constexpr Index kRunLength = kRegisters == 32 ? 8 : 6;

// results[i] = the sum over the taps of weight * plane[start + i].
// For a gradient, it also adds the sum over i of old results[i] * plane[start + i] to `dweights`.
template <bool kGradient, Index kCount = kRunLength, class V>
FUSEDNORM_INLINE inline void convolve_run(const V* plane, const Tap* taps, Index tap_count,
                                          const V* weights, Index count, V* results, V* dweights) {
  if constexpr (kCount > 1) {
    if (count < kCount) {
      return convolve_run<kGradient, kCount - 1>(plane, taps, tap_count, weights, count, results,
                                                 dweights);
    }
  }
  V sums[kCount] = {}, held[kCount];
#pragma GCC unroll 8
  for (Index i = 0; i < kCount; ++i) held[i] = kGradient ? results[i] : V{};
  for (const Tap* tap = taps; tap < taps + tap_count; ++tap) {
    const V *run = plane + tap->start, weight = weights[tap->weight];
    V dweight{};
#pragma GCC unroll 8
    for (Index i = 0; i < kCount; ++i) {
      const V value = run[i];
      sums[i] += weight * value;
      if constexpr (kGradient) dweight += held[i] * value;
    }
    if constexpr (kGradient) dweights[tap->weight] += dweight;
  }
#pragma GCC unroll 8
  for (Index i = 0; i < kCount; ++i) results[i] = sums[i];
}

// A run of vectors for each vector of channels.
template <class R>
struct Planes {
  Vec<R>* data;
  Index pitch;

  explicit Planes(const Scratch<R>& memory, Index start = 0)
      : data(reinterpret_cast<Vec<R>*>(memory[0]) + start), pitch(memory.pitch() / kLanes<R>) {}
  FUSEDNORM_INLINE Vec<R>* operator[](Index vector) const { return data + vector * pitch; }
};

// What both passes keep for one task: its weights, its ring, and sums for each of its vectors.
// `totals` has a row for each of those sums, and one more.
template <class R>
class ConvolutionTask {
 public:
  ConvolutionTask(const Convolution& p, const ConvolutionCuts& cuts, Index task, Index ring_rows,
                  Index row_length, Index sums, double* totals)
      : first(cuts.channels_of(task).first),
        channels(cuts.channels_of(task).count),
        vectors(ceil_div(channels, kLanes<R>)),
        tiles(cuts.tiles, task / cuts.strips, cuts.parts),
        ring_rows_(ring_rows),
        row_length_(row_length),
        sums_(sums),
        totals_(totals),
        pitch_(cuts.strip),
        weights_(vectors, p.taps() * kLanes<R>),
        ring_(vectors, (ring_rows * row_length + 1) * kLanes<R>),
        recent_(vectors, sums * kLanes<R>),
        results_(vectors, (cuts.width | 1) * kLanes<R>, Fill::kNothing) {
    std::fill_n(totals, (sums + 1) * pitch_, 0);
    for (Index tap = 0; tap < p.taps(); ++tap) {
      each_vector<R>(channels, [&](Index j, auto n) FUSEDNORM_INLINE {
        store(weights_[j / kLanes<R>] + tap * kLanes<R>,
              load(p.kernel.as<R>() + tap * p.channels + first + j, n));
      });
    }
  }

  Planes<R> ring(Index start) const { return Planes<R>(ring_, start); }
  Planes<R> sums(Index start = 0) const { return Planes<R>(recent_, start); }
  Planes<R> results() const { return Planes<R>(results_); }
  Index slot(Index row) const { return row % ring_rows_ * row_length_; }

  // Fills the results. For a gradient, they hold the convolution's input beforehand.
  template <bool kGradient>
  __attribute__((noinline)) void convolve(const std::vector<Tap>& taps, Index count) const {
    const Planes<R> planes = ring(0), weights(weights_), rows = results(), dweights = sums();
    for (Index v = 0; v < vectors; ++v) {
      for (Index i = 0; i < count; i += kRunLength) {
        convolve_run<kGradient>(planes[v] + i, taps.data(), taps.size(), weights[v], count - i,
                                rows[v] + i, dweights[v]);
      }
    }
  }

  // The padding stays zero for as long as the tiles begin in the same column.
  void begin(const ConvolutionCuts::Tile& tile) {
    if (column_ >= 0 && column_ != tile.column) ring_.clear();
    column_ = tile.column;
  }

  void end_row() {
    if (++rows_ % 32 == 0) flush();
  }

  void flush() {
    for (Index vector = 0; vector < vectors; ++vector) {
      for (Index sum = 0; sum < sums_; ++sum) {
        accumulate(recent_[vector] + sum * kLanes<R>, kLanes<R>,
                   totals_ + sum * pitch_ + vector * kLanes<R>);
      }
    }
    recent_.clear();
  }

  const Index first, channels, vectors;
  const Share tiles;

 private:
  const Index ring_rows_, row_length_, sums_;
  double* const totals_;
  const Index pitch_;
  Scratch<R> weights_, ring_, recent_, results_;
  Index column_ = -1, rows_ = 0;
};

// How far ahead to prefetch: whole rows, or in a single row, the next tile.
inline Index rows_ahead(const Window& down, Index rows, Index length, Index tile, Index channels) {
  if (down.size == 1) return tile * channels;
  return rows * ceil_div(1024, rows * length * channels + 1) * length * channels;
}

template <class T>
struct DepthwiseForward {
  using R = Real<T>;
  using V = Vec<R>;

  const Convolution& p;
  const ConvolutionCuts& cuts;
  const T* x;
  const R* bias;
  const Scratch<R>&in, &out;
  T *convolved, *y;
  bool measure, streams;

  void run(Index index, double* totals) const {
    const Window &down = p.down, &across = p.across;
    const Index length = cuts.width + across.reach() / across.stride;
    const Index ring_rows = std::min(down.reach() + 1, std::max<Index>(down.size, 1));
    ConvolutionTask<R> task(p, cuts, index, ring_rows, across.stride * length, Moments::kGuess,
                            totals);
    const Scratch<R> guesses(1, cuts.strip);
    std::vector<Tap> taps, columns;
    std::vector<Pixels> reads;
    std::vector<Index> starts;
    for (Index k = 0; k < across.taps; ++k) {
      const Index j = k * across.dilation;
      columns.push_back({j % across.stride * length + j / across.stride, k});
    }
    const Index read_lead = rows_ahead(down, down.stride, across.size, cuts.width * across.stride,
                                       p.channels);
    const Index write_lead = rows_ahead(down, 1, across.outputs, cuts.width, p.channels);

    bool guessed = false;
    for (Index t = task.tiles.begin; t < task.tiles.end; ++t) {
      const auto tile = cuts.tile(t);
      task.begin(tile);
      const Index left = tile.column * across.stride - across.before;
      const Index span = (tile.columns - 1) * across.stride + across.reach() + 1;
      const Index begin = std::max<Index>(left, 0), end = std::min(left + span, across.size);
      reads.clear(), starts.clear();
      for (Index column = begin; column < std::min(begin + across.stride, end); ++column) {
        reads.push_back({column * p.channels + task.first, across.stride * p.channels,
                         ceil_div(end - column, across.stride), task.channels, read_lead});
        starts.push_back((column - left) % across.stride * length +
                         (column - left) / across.stride);
      }

      Index staged = 0;
      for (Index oy = tile.rows.begin; oy < tile.rows.end; ++oy) {
        const Index top = oy * down.stride - down.before;
        const Index from = std::max(staged, top);
        staged = std::clamp<Index>(top + down.reach() + 1, 0, down.size);
        taps.clear();
        for (Index k = 0; k < down.taps; ++k) {
          const Index iy = top + k * down.dilation;
          if (iy < 0 || iy >= down.size) continue;
          const Index slot = task.slot(iy);
          for (const Tap& tap : columns)
            taps.push_back({slot + tap.start, k * across.taps + tap.weight});
        }
        const Index at =
            ((tile.image * down.outputs + oy) * across.outputs + tile.column) * p.channels;
        for (Index iy = from; iy < staged; ++iy) {
          const Index source = (tile.image * down.size + iy) * across.size * p.channels;
          const Index slot = task.slot(iy);
          for (std::size_t phase = 0; phase < reads.size(); ++phase) {
            Pixels pixels = reads[phase];
            pixels.at += source;
            stage(pixels, task.first, task.ring(slot + starts[phase]));
          }
        }
        task.template convolve<false>(taps, tile.columns);
        if (measure && !std::exchange(guessed, true)) guess_means(task, tile.columns, guesses[0]);
        finish({at + task.first, p.channels, tile.columns, task.channels, write_lead}, task,
               guesses[0]);
        if (measure) task.end_row();
      }
    }
    task.flush();
    accumulate(guesses[0], cuts.strip, totals + Moments::kGuess * cuts.strip);
  }

  void stage(const Pixels& pixels, Index first, const Planes<R> to) const {
    const T* from = x;
    with_activation<R>(p.in.activation, [&](auto activation) FUSEDNORM_INLINE {
      pixels.each(
          in[0] + first, in.pitch(), [=](Index i, Index v, auto cursor, auto k) FUSEDNORM_INLINE {
            to[v][i] = through_stage(cursor.read(from), activation, k);
          });
    });
  }

  void guess_means(const ConvolutionTask<R>& task, Index count, R* guesses) const {
    for (Index v = 0; v < task.vectors; ++v) {
      const V* results = task.results()[v];
      V sum{};
      for (Index i = 0; i < count; ++i) sum += results[i] - results[0];
      const V mean = results[0] + sum / static_cast<R>(count);
      store(guesses + v * kLanes<R>, rounded<T>(mean + load(bias + task.first + v * kLanes<R>)));
    }
  }

  void finish(const Pixels& pixels, const ConvolutionTask<R>& task, const R* guesses) const {
    const Planes<R> results = task.results(), sums = task.sums();
    const R *offsets = bias + task.first, *table = out[0] + task.first;
    const bool stream = streams;
    if (T* to = convolved) {
      pixels.each(table, out.pitch(), [=](Index i, Index v, auto cursor, auto) FUSEDNORM_INLINE {
        const V value = results[v][i] + load(offsets + v * kLanes<R>);
        const V d = rounded<T>(value) - load(guesses + v * kLanes<R>);
        cursor.write(to, value, stream);
        sums[v][Moments::kDeviations] += d;
        sums[v][Moments::kSquares] += d * d;
      });
    }
    if (T* to = y) {
      with_activation<R>(p.out.activation, [&](auto activation) FUSEDNORM_INLINE {
        pixels.each(
            table, out.pitch(), [=](Index i, Index v, auto cursor, auto k) FUSEDNORM_INLINE {
              const V value = rounded<T>(results[v][i] + load(offsets + v * kLanes<R>));
              cursor.write(to, through_stage(value, activation, k), stream);
            });
      });
    }
  }

  void merge(const Scratch<double>& totals, Moments& moments) const {
    for (Index part = 0; part < cuts.parts; ++part) {
      const Share tiles(cuts.tiles, part, cuts.parts);
      double count = 0;
      for (Index t = tiles.begin; t < tiles.end; ++t) {
        const auto tile = cuts.tile(t);
        count += (tile.rows.end - tile.rows.begin) * tile.columns;
      }
      for (Index task = part * cuts.strips; task < (part + 1) * cuts.strips; ++task) {
        moments.add(cuts.channels_of(task), totals[task], cuts.strip, count);
      }
    }
  }
};

// Goes over the input's rows, with dy in the ring. The taps that give a pixel its gradient are
// the ones whose weights that pixel gives theirs, so one loop does both.
template <class T>
struct DepthwiseBackward {
  using R = Real<T>;
  using V = Vec<R>;

  const Convolution& p;
  const ConvolutionCuts& cuts;
  const T *x, *dy, *convolved;
  const Scratch<R>&in, &out;
  bool in_measured, out_measured, streams;
  T* dx;  // While the norm before is `in_measured`, this gets its g.

  // After a sum for each weight come those of g and of g * centered, for the norm before.
  static Index sums(const Convolution& p) { return p.taps() + 2; }

  void run(Index index, double* totals) const {
    const Window &down = p.down, &across = p.across;
    const Index halo = ceil_div(across.reach(), across.stride);
    const Index length = ceil_div(cuts.width, across.stride) + halo + 1;
    const Index ring_rows = std::min(down.reach() / down.stride + 1, down.outputs);
    ConvolutionTask<R> task(p, cuts, index, ring_rows, length, sums(p), totals);
    const Scratch<R> slopes(task.vectors, (cuts.width | 1) * kLanes<R>, Fill::kNothing);
    const Index phases = std::min(across.stride, cuts.width);
    std::vector<std::vector<Tap>> columns(phases), taps(phases);
    const Index x_lead = rows_ahead(down, 1, across.size, cuts.width, p.channels);
    const Index dy_lead = rows_ahead(down, 1, across.outputs, length, p.channels);

    for (Index t = task.tiles.begin; t < task.tiles.end; ++t) {
      const auto tile = cuts.tile(t);
      task.begin(tile);
      const Index left = (tile.column + across.before) / across.stride - halo;
      const Index begin = std::max<Index>(left, 0), end = std::min(left + length, across.outputs);
      for (Index phase = 0; phase < phases; ++phase) {
        columns[phase].clear();
        for (Index k = 0; k < across.taps; ++k) {
          const Index j = tile.column + phase + across.before - k * across.dilation;
          if (j % across.stride == 0) columns[phase].push_back({j / across.stride - left, k});
        }
      }

      Index staged = 0;
      for (Index iy = tile.rows.begin; iy < tile.rows.end; ++iy) {
        const Index bottom = iy + down.before;
        const Index from = std::max(staged, ceil_div(bottom - down.reach(), down.stride));
        staged = std::min(bottom / down.stride + 1, down.outputs);
        for (Index oy = from; oy < staged; ++oy) {
          const Index at = ((tile.image * down.outputs + oy) * across.outputs + begin) * p.channels;
          stage({at + task.first, p.channels, end - begin, task.channels, dy_lead}, task.first,
                task.ring(task.slot(oy) + begin - left));
        }
        for (auto& list : taps) list.clear();
        for (Index k = 0; k < down.taps; ++k) {
          const Index i = bottom - k * down.dilation, oy = i / down.stride;
          if (i < 0 || i % down.stride != 0 || oy >= down.outputs) continue;
          const Index slot = task.slot(oy);
          for (Index phase = 0; phase < phases; ++phase) {
            for (const Tap& tap : columns[phase]) {
              taps[phase].push_back({slot + tap.start, k * across.taps + tap.weight});
            }
          }
        }
        const Index at = ((tile.image * down.size + iy) * across.size + tile.column) * p.channels;
        for (Index phase = 0; phase < std::min(phases, tile.columns); ++phase) {
          const Index count = ceil_div(tile.columns - phase, across.stride);
          go_back({at + phase * p.channels + task.first, across.stride * p.channels, count,
                   task.channels, x_lead},
                  task, taps[phase], Planes<R>(slopes));
        }
        task.end_row();
      }
    }
    task.flush();
  }

  // Takes dy back through the activation and the norm after the convolution.
  void stage(const Pixels& pixels, Index first, const Planes<R> to) const {
    const T *upstream = dy, *saved = convolved;
    const bool corrected = out_measured;
    with_activation<R>(p.out.activation, [&](auto activation) FUSEDNORM_INLINE {
      pixels.each(
          out[0] + first, out.pitch(), [=](Index i, Index v, auto cursor, auto k) FUSEDNORM_INLINE {
            const V centered = saved ? cursor.read(saved) - k[kCenter] : V{};
            const V g = activation.gate(cursor.read(upstream), normalized(centered, k));
            to[v][i] = back_through_norm(g, centered, k, corrected);
          });
    });
  }

  // Computes the convolution's input again, and takes its gradient on to x.
  void go_back(const Pixels& pixels, const ConvolutionTask<R>& task, const std::vector<Tap>& taps,
               const Planes<R> slopes) const {
    const Planes<R> results = task.results(), sums = task.sums(p.taps());
    const R* table = in[0] + task.first;
    const T* from = x;
    T* to = dx;
    const bool scaled = !in_measured, stream = streams;
    with_activation<R>(p.in.activation, [&](auto activation) FUSEDNORM_INLINE {
      constexpr bool kCostly = std::is_same_v<decltype(activation), Silu<R>>;
      pixels.each(table, in.pitch(), [=](Index i, Index v, auto cursor, auto k) FUSEDNORM_INLINE {
        const V z = normalized(cursor.read(from) - k[kCenter], k);
        results[v][i] = activation.value(z);
        if constexpr (kCostly) slopes[v][i] = activation.gate(splat(R{1}), z);
      });
      task.template convolve<true>(taps, pixels.count);
      pixels.each(table, in.pitch(), [=](Index i, Index v, auto cursor, auto k) FUSEDNORM_INLINE {
        const V centered = load(from + cursor.at, cursor.lanes) - k[kCenter];
        const V g = kCostly ? results[v][i] * slopes[v][i]
                            : activation.gate(results[v][i], normalized(centered, k));
        cursor.write(to, scaled ? g * k[kScale] : g, stream);
        sums[v][0] += g;
        sums[v][1] += g * centered;
      });
    });
  }
};

// `convolved` is the convolution plus the bias, and `y` is that after the `out_` stage.
// `mean`, `offset` and `variance` are measured on `convolved`.
inline void depthwise_forward(Call& call) {
  const Convolution p(call);
  const DType real = p.x.real();
  const Array bias = call.optional("bias", real, {p.channels});
  const Array convolved = call.output("convolved", p.x.dtype, p.output_shape());
  const Array y = call.output("y", p.x.dtype, p.output_shape());
  const bool measure = call.wants("mean");
  require(convolved || (y && !measure), "Ask for `convolved`, or for `y` alone.");
  with_dtype(p.x.dtype, [&](auto t) {
    using T = decltype(t);
    using R = Real<T>;
    Moments moments(p.channels);
    if (p.output_pixels() > 0) {
      std::vector<T> memory;
      const ConvolutionCuts cuts(p, p.down.outputs, p.across.outputs);
      const Scratch<R> biases = channel_values<R>(bias, p.channels, 0);
      const Scratch<R> in = p.in.table<R>(), out = p.out.table<R>();
      const bool streams = worth_streaming(y.data, p.output_pixels() * p.channels * sizeof(T), {});
      const DepthwiseForward<T> pass{p, cuts, p.repeated(memory), biases[0], in, out,
                                     convolved.as<T>(), y.as<T>(), measure, streams};
      const Scratch<double> totals(cuts.parts * cuts.strips, Moments::kSums * cuts.strip,
                                   Fill::kNothing);
      parallel_for(cuts.parts * cuts.strips, p.threads, Order::kForward,
                   [&](Index task) { pass.run(task, totals[task]); });
      if (measure) pass.merge(totals, moments);
    }
    if (measure) moments.write<T>(call, convolved);
  });
}

// If the norm after measured its statistics, `out_dgamma` and `out_dbeta` are its gradients.
inline void depthwise_backward(Call& call) {
  const Convolution p(call);
  const DType real = p.x.real();
  const Index channels = p.channels;
  const Array dy = call.input("dy", p.x.dtype, p.output_shape());
  const Array convolved = call.optional("convolved", p.x.dtype, p.output_shape());
  const Array out_dgamma = call.optional("out_dgamma", real, {channels});
  const Array out_dbeta = call.optional("out_dbeta", real, {channels});
  const bool in_measured = call.flag("in_measured");
  require(convolved || (!out_dgamma && p.out.activation.kind == Activation::kLinear),
          "`convolved` is needed.");
  require(call.wants("dx") && (p.in.normalizes || !in_measured), "`dx` is needed.");
  const Array dx = in_measured ? call.output("dx", p.x.dtype, p.x.shape)
                               : call.output("dx", p.x.dtype, p.x.shape, {&p.x});

  Numbers dkernel(p.kernel.size()), dgamma(channels), dbeta(channels);
  with_dtype(p.x.dtype, [&](auto t) {
    using T = decltype(t);
    using R = Real<T>;
    if (dx.size() == 0) return;
    std::vector<T> memory;
    const T* x = p.repeated(memory);
    const ConvolutionCuts cuts(p, p.down.size, p.across.size);
    const Scratch<R> in = p.in.table<R>();
    const Scratch<R> out =
        p.out.table<R>(out_dgamma.read(channels), out_dbeta.read(channels), p.output_pixels());
    const DepthwiseBackward<T> pass{p,
                                    cuts,
                                    x,
                                    dy.as<T>(),
                                    convolved.as<T>(),
                                    in,
                                    out,
                                    in_measured,
                                    bool(out_dgamma),
                                    worth_streaming(dx.data, dx.size() * sizeof(T), {x}),
                                    memory.empty() ? dx.as<T>() : memory.data()};
    const Scratch<double> totals(cuts.parts * cuts.strips, (pass.sums(p) + 1) * cuts.strip,
                                 Fill::kNothing);
    parallel_for(cuts.parts * cuts.strips, p.threads, Order::kForward,
                 [&](Index task) { pass.run(task, totals[task]); });

    const Index tasks = cuts.parts * cuts.strips;
    in_channel_parts(channels, tasks * totals.pitch() / 4, p.threads, [&](Channels part) {
      for (Index task = 0; task < tasks; ++task) {
        const Channels own = cuts.channels_of(task), both = own.within(part);
        for (Index sum = 0; sum < pass.sums(p); ++sum) {
          double* to = sum < p.taps() ? &dkernel[sum * channels]
                                      : (sum == p.taps() ? dbeta : dgamma).data();
          accumulate(totals[task] + sum * cuts.strip + both.first - own.first, both.count,
                     to + both.first);
        }
      }
    });
    p.in.finish_backward(dgamma, dbeta, in_measured, x, dx.as<T>(), p.pixels(), p.threads);
    each_vector<R>(memory.empty() ? 0 : dx.size(), [&](Index i, auto n) {
      Vec<R> sum{};
      for (Index lane = 0; lane < std::min(kLanes<R>, Index(memory.size()) / p.multiplier - i);
           ++lane) {
        const T* copies = &memory[(i + lane) * p.multiplier];
        for (Index copy = 0; copy < p.multiplier; ++copy) sum[lane] += load_one(copies + copy);
      }
      store(dx.as<T>() + i, sum, n);
    });
  });
  call.output("dkernel", real, p.kernel.shape).write(dkernel);
  call.output("in_dgamma", real, {channels}).write(dgamma);
  call.output("in_dbeta", real, {channels}).write(dbeta);
}

constexpr Kernel kKernels[] = {
    {"depthwise_forward", depthwise_forward},
    {"depthwise_backward", depthwise_backward},
};
