// Local response normalization. ops/lrn/formulas.py derives the formulas.
//
// A chunk of the tensor is copied into a flat buffer in which neighbouring channels lie a fixed
// step apart, with zeros wherever a window would run off the end. A window sum is then a few
// shifted loads, whatever the layout and however few the channels.

// x is (outer, channels, inner). Channel c's window is [c - before, c + after].
struct Lrn {
  Index outer, channels, inner, before, after;
  double k, alpha, beta;
  const void* x;
  const void* dy;  // Null for the forward pass.
  void* result;    // y or dx. May alias an input.
};

template <class T>
class LrnKernel {
  using R = Real<T>;

 public:
  static void run(const Lrn& p, int threads) {
    const Cuts cuts(p);
    const Index tasks = std::min<Index>(cuts.chunks, kEnoughTasks);
    threads = threads_worth_waking(4 * p.outer * p.channels * p.inner, threads);
    parallel_for(tasks, threads, Order::kForward, [&](Index task) {
      const Scratch<R> buffers(3, cuts.span + 2 * cuts.margin);
      const Index end = cuts.chunks * (task + 1) / tasks;
      for (Index chunk = cuts.chunks * task / tasks; chunk < end; ++chunk) {
        process(p, cuts, cuts.chunk(p, chunk), buffers);
      }
    });
  }

 private:
  static constexpr Index kChunkElements = 2048;  // Three buffers of these fit in L1.
  static constexpr Index kTogether = 4;

  // A chunk is either several whole (channels, inner) slices, or one strip of a slice.
  struct Cuts {
    bool strips;
    Index step, pitch;  // In the buffer: between channels, and between the block's rows.
    Index rows, per_slice, chunks, span, margin;

    explicit Cuts(const Lrn& p) {
      const Index reach = std::max(p.before, p.after);
      const Index strip = round_up(std::max<Index>(kChunkElements / p.channels, 64), kMaxLanes);
      strips = p.inner > strip;
      step = strips ? strip : p.inner;
      pitch = strips ? strip : (p.channels + reach) * step;
      rows = strips ? p.channels : std::clamp<Index>(kChunkElements / pitch, 1, p.outer);
      per_slice = ceil_div(p.inner, step);
      chunks = strips ? p.outer * per_slice : ceil_div(p.outer, rows);
      span = round_up(rows * pitch, kTogether * kLanes<R>);
      margin = round_up(reach * step, kMaxLanes);
    }

    // From a chunk's start to the element of the next one that will go to about position j.
    FUSEDNORM_INLINE Index into_next_chunk(const Block& block, Index j) const {
      return strips ? step + j / step * block.stride + j % step : block.rows * block.stride + j;
    }

    Block chunk(const Lrn& p, Index index) const {
      const Index slice = p.channels * p.inner;
      if (!strips) {
        return {index * rows * slice, std::min(rows, p.outer - index * rows), slice, slice, 0};
      }
      const Index start = index % per_slice * step;
      return {index / per_slice * slice + start, rows, p.inner, std::min(step, p.inner - start), 0};
    }
  };

  // Calls use(position, the sum of term over its window). Several vectors share a turn of the loop.
  template <class Term, class Use>
  FUSEDNORM_INLINE static void sum_windows(const Cuts& cuts, const R* values, Index before,
                                           Index after, const Term& term, const Use& use) {
    for (Index j = 0; j < cuts.span; j += kTogether * kLanes<R>) {
      Vec<R> sums[kTogether] = {};
      for (Index d = -before; d <= after; ++d) {
        const R* from = values + j + d * cuts.step;
        for (Index i = 0; i < kTogether; ++i) sums[i] += term(load(from + i * kLanes<R>));
      }
      for (Index i = 0; i < kTogether; ++i) use(j + i * kLanes<R>, sums[i]);
    }
  }

  static void process(const Lrn p, const Cuts cuts, const Block block, const Scratch<R>& buffers) {
    R *x = buffers[0] + cuts.margin, *result = buffers[1] + cuts.margin;
    R* shares = buffers[2] + cuts.margin;
    for (Index row = 0; row < block.rows; ++row) {
      const Index at = block.offset + row * block.stride;
      copy(static_cast<const T*>(p.x) + at, block.width, x + row * cuts.pitch);
      if (p.dy) copy(static_cast<const T*>(p.dy) + at, block.width, result + row * cuts.pitch);
    }

    const R k = p.k, alpha = p.alpha, beta = p.beta;
    const auto power = [&](Vec<R> base, Index j) FUSEDNORM_INLINE {
      // The arithmetic here is the time in which the next chunk can come from memory.
      const Index next = block.offset + cuts.into_next_chunk(block, j);
      prefetch(static_cast<const T*>(p.x), next);
      if (p.dy) prefetch(static_cast<const T*>(p.dy), next);
      prefetch(static_cast<const T*>(p.result), next);
      return pow(base, -beta);
    };
    // Short loops, so that the processor overlaps the long chains of neighbouring vectors.
    sum_windows(
        cuts, x, p.before, p.after, [&](Vec<R> v) FUSEDNORM_INLINE { return v * v; },
        [&](Index j, Vec<R> sum) FUSEDNORM_INLINE { store(shares + j, sum * alpha + k); });
    if (!p.dy) {
      for (Index j = 0; j < cuts.span; j += kLanes<R>) {
        store(result + j, load(x + j) * power(load(shares + j), j));
      }
    } else {
      for (Index j = 0; j < cuts.span; j += kLanes<R>) {
        const Vec<R> base = load(shares + j), value = load(x + j);
        const Vec<R> direct = load(result + j) * power(base, j);
        store(result + j, direct);
        // The zeros between slices must stay zeros beside a NaN.
        store(shares + j, value == 0 ? Vec<R>{} : direct * value / base);
      }
      sum_windows(
          cuts, shares, p.after, p.before, [&](Vec<R> v) FUSEDNORM_INLINE { return v; },
          [&](Index j, Vec<R> sum) FUSEDNORM_INLINE {
            store(result + j, load(result + j) - 2 * alpha * beta * load(x + j) * sum);
          });
    }

    for (Index row = 0; row < block.rows; ++row) {
      T* to = static_cast<T*>(p.result) + block.offset + row * block.stride;
      copy(result + row * cuts.pitch, block.width, to);
    }
  }
};

// Given dy, the result is dx instead of y.
inline void lrn(Call& call) {
  const Array x = call.input("x"), dy = call.optional("dy", x.dtype, x.shape);
  const Index rank = x.shape.size(), axis = call.integer("axis", 0, rank - 1);
  const Index channels = x.shape[axis], size = call.integer("size", 1, Index{1} << 62);
  x.real();
  const Array result = call.output("result", x.dtype, x.shape, {&dy, &x});
  if (!result || x.size() == 0) return;
  const Lrn p{product(x.shape, 0, axis), channels, product(x.shape, axis + 1, rank),
              std::min((size - 1) / 2, channels - 1), std::min(size / 2, channels - 1),
              call.number("k"), call.number("alpha"), call.number("beta"),
              x.data, dy.data, result.data};
  with_dtype(x.dtype, [&](auto t) { LrnKernel<decltype(t)>::run(p, call.threads()); });
}

constexpr Kernel kKernels[] = {
    {"lrn", lrn},
};
