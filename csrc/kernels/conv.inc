// Dense convolution and its transpose, channels last, with a stage on either side.
//
// A transposed convolution is the gradient of an ordinary one from its output to its input. So both
// are told here by the *wide* image that the window moves over, and the *narrow* one that it gives.
// With a kernel of rank 2 it is a dense layer: each row of x, of any rank, is an image of one pixel.

#include "kernels/conv/roughness.inc"
#include "kernels/conv/method.inc"
#include "kernels/conv/winograd.inc"
#include "kernels/conv/tasks.inc"
#include "kernels/conv/correlate.inc"
#include "kernels/conv/kernel_gradient.inc"
#include "kernels/conv/few_rows.inc"

class Conv {
 public:
  explicit Conv(Call& call)
      : x(call.input("x")),
        kernel(checked_kernel(call, x)),
        is_transposed(call.flag("transposed")),
        volumes_(is_dense() ? Shape{product(x.shape, 0, x.shape.size() - 1), 1, 1, 1, x.shape.back()}
                            : as_volumes(x.shape)),
        taps_(with_five_axes(kernel.shape)),
        groups_(call.integer("groups", 1, 1 << 24)),
        deep_(kernel.shape.size() == 5 ? window(call, "slice", volumes_[1], taps_[0]) : Window()),
        down_(window(call, "row", volumes_[2], taps_[1])),
        across_(window(call, "column", volumes_[3], taps_[2])),
        allows_winograd_(call.flag("winograd")),
        threads_(call.threads()),
        samples_(volumes_[0]) {
    const Shape wide{samples_, deep_.size, down_.size, across_.size, taps_[3] * groups_};
    const Shape narrow{samples_, deep_.outputs, down_.outputs, across_.outputs, taps_[4]};
    require(taps_[4] % groups_ == 0 && (is_transposed ? narrow : wide) == volumes_,
            "The channels of `x` and of `kernel` do not fit each other, or `groups`.");
    wide_ = as_images(wide), narrow_ = as_images(narrow);
    output_shape = is_dense() ? x.shape : with_rank(is_transposed ? wide : narrow, x.shape.size());
    output_shape.back() = output().channels;
    // Where each pixel stands by itself, all of them are one long row.
    const auto is_pointwise = [](const Window& w) { return Axis::forward(w).is_pointwise(w.size); };
    is_one_row_ = is_pointwise(deep_) && is_pointwise(down_) && is_pointwise(across_) && x.size() > 0;
    require(!is_dense() || is_one_row_ || x.size() == 0, "A dense layer has no window.");
    if (is_one_row_) {
      across_.size = across_.outputs = wide_.columns = narrow_.columns = wide_.pixels();
      deep_ = down_ = Window();
      samples_ = wide_.rows = narrow_.rows = wide_.images = narrow_.images = 1;
    }
  }

  const ImageShape& input() const { return is_transposed ? narrow_ : wide_; }
  const ImageShape& output() const { return is_transposed ? wide_ : narrow_; }

  // From the input to the output, or `backward`.
  template <class R>
  void run(const Source<R>& source, Sink<R>& sink, bool backward,
           const KeptWeights& find_kept = {}) const {
    const bool may_mix = allows_winograd_ && !is_one_row_ && !is_masked<R>() && !is_causal<R>();
    const auto run_one = [&](const Correlation& c) {
      correlate(*choose_method<R>(c, may_mix), source, kernel.as<const R>(), find_kept, sink, threads_);
    };
    if (backward == is_transposed) {
      if (!is_one_row_ || groups_ > 1 || wide_.pixels() > kFewRows) return run_one(narrowing());
      return multiply_few_rows(source, kernel.as<const R>(), sink, threads_);
    }
    const auto phases = [](const Window& window) { return std::min(window.stride, window.size); };
    for (Index slice = 0; slice < phases(deep_); ++slice) {
      for (Index row = 0; row < phases(down_); ++row) {
        for (Index column = 0; column < phases(across_); ++column) run_one(widening(slice, row, column));
      }
    }
  }

  template <class R>
  void run_kernel_gradient(const Source<R>& x, const Source<R>& dy, R* dkernel) const {
    const Correlation c = narrowing();
    kernel_gradient(*choose_method<R>(c, allows_winograd_), is_transposed ? dy : x,
                    is_transposed ? x : dy, dkernel, kernel.size(), threads_);
  }

  const Array x, kernel;
  const bool is_transposed;
  Shape output_shape;

 private:
  static Array checked_kernel(Call& call, const Array& x) {
    const Array kernel = call.input("kernel");
    const Index rank = kernel.shape.size();
    require((rank == 2 && !x.shape.empty()) || ((rank == 4 || rank == 5) && Index(x.shape.size()) == rank),
            "`x` and `kernel` must both have rank 4 or 5, or `kernel` rank 2.");
    require(kernel.size() > 0, "`kernel` must not be empty.");
    require(x.dtype == x.real(), "`x` must be float32 or float64.");
    return call.input("kernel", x.dtype, kernel.shape);
  }

  static Shape with_five_axes(Shape kernel) {
    kernel.insert(kernel.begin(), 5 - kernel.size(), 1);
    return kernel;
  }

  bool is_dense() const { return kernel.shape.size() == 2; }

  // Winograd's method would let a later pixel change how an earlier output is rounded. A masked or
  // a causal convolution must not, since a decoder counts on the very same bits without that pixel.
  template <class R>
  bool is_masked() const {
    const Index taps = product(taps_, 0, 3), size = product(taps_, 3, 5);
    for (Index tap = 0; tap < taps; ++tap) {
      if (are_zeros(kernel.as<R>() + tap * size, size)) return true;
    }
    return false;
  }

  // Its zeros may be its own padding, or may have been put into x beforehand.
  template <class R>
  bool is_causal() const {
    const auto is_causal_along = [&](const Window& window, Index lines, Index step) {
      if (window.taps == 1) return false;
      if (window.before > 0 || window.size < window.reach()) return window.before >= window.reach();
      for (Index line = 0; line < lines; ++line) {
        if (!are_zeros(x.as<R>() + line * window.size * step, window.reach() * step)) return false;
      }
      return true;
    };
    return !is_transposed &&
           (is_causal_along(down_, wide_.images, wide_.columns * wide_.channels) ||
            is_causal_along(across_, wide_.images * wide_.rows, wide_.channels));
  }

  template <class R>
  static bool are_zeros(const R* values, Index count) {
    return std::all_of(values, values + count, [](R value) { return value == 0; });
  }

  Window window(const Call& call, const std::string& axis, Index size, Index taps) const {
    if (!is_transposed) return Window(call, axis, size, taps);
    require(size < 1 << 24 && taps < 1 << 24, "A size is out of range.");
    const Index stride = call.integer(axis + "_stride", 1, 1 << 16);
    const Index span = (taps - 1) * call.integer(axis + "_dilation", 1, 1 << 16) + 1;
    const Index overhang = call.flag("same") ? 0 : std::max<Index>(span - stride, 0);
    return Window(call, axis, size * stride + overhang, taps);
  }

  Correlation narrowing() const {
    const Index sources = taps_[3], filters = taps_[4], targets = filters / groups_;
    return {samples_, Axis::forward(deep_), Axis::forward(down_), Axis::forward(across_), deep_.size,
            deep_.outputs, groups_, sources, targets, product(taps_, 1, 5), product(taps_, 2, 5),
            sources * filters, targets, filters, 1};
  }

  Correlation widening(Index slice_phase, Index row_phase, Index column_phase) const {
    Correlation c = narrowing();
    c.deep = Axis::backward(deep_, slice_phase);
    c.down = Axis::backward(down_, row_phase);
    c.across = Axis::backward(across_, column_phase);
    std::swap(c.source_slices, c.target_slices);
    std::swap(c.sources, c.targets);
    std::swap(c.source_pitch, c.target_pitch);
    return c;
  }

  const Shape volumes_, taps_;  // The shapes of x and of the kernel, with five axes.
  const Index groups_;
  Window deep_, down_, across_;
  const bool allows_winograd_;
  const int threads_;
  Index samples_;
  ImageShape wide_, narrow_;
  bool is_one_row_;
};

// `convolved` is the convolution plus the bias, and `y` is that after the `out_` stage.
// `mean`, `offset` and `variance` are measured on `convolved`.
inline void conv_forward(Call& call) {
  const Conv p(call);
  const DType real = p.x.dtype;
  const Index filters = p.output().channels;
  const Stage in(call, "in_", real, p.input().channels), out(call, "out_", real, filters);
  const Array bias = call.optional("bias", real, {filters});
  const Array residual = call.optional("out_residual", real, p.output_shape);
  const Array convolved = call.output("convolved", real, p.output_shape);
  const Array y = call.output("y", real, p.output_shape);
  const bool measures = call.wants("mean");
  require(convolved || (y && !measures), "Ask for `convolved`, or for `y` alone.");
  with_real(real, [&](auto r) {
    using R = decltype(r);
    ResultSink<R> sink(p.output(), bias, convolved.as<R>(), measures, &out, y.as<R>(),
                       residual.as<R>());
    p.run(Source<R>(p.x.as<R>(), p.input(), &in), sink, false, [&] { return call.kept(p.kernel); });
    if (measures) sink.moments.template write<R>(call, convolved);
  });
}

// In both gradients, `dy` is that of `convolved`.
inline void conv_input_gradient(Call& call) {
  const Conv p(call);
  const DType real = p.x.dtype;
  const Stage in(call, "in_", real, p.input().channels);
  const Array dy = call.input("dy", real, p.output_shape);
  const bool measured = call.flag("in_measured");
  require(call.wants("dx") && (in.normalizes || !measured), "`dx` is needed.");
  const Array dx = call.output("dx", real, p.x.shape);
  with_real(real, [&](auto r) {
    using R = decltype(r);
    GradientSink<R> sink(p.input(), in, measured, p.x.as<R>(), dx.as<R>());
    p.run(Source<R>(dy.as<R>(), p.output()), sink, true);
    sink.finish(call, real);
  });
}

inline void conv_kernel_gradient(Call& call) {
  const Conv p(call);
  const DType real = p.x.dtype;
  const Stage in(call, "in_", real, p.input().channels);
  const Array dy = call.input("dy", real, p.output_shape);
  require(call.wants("dkernel"), "`dkernel` is needed.");
  const Array dkernel = call.output("dkernel", real, p.kernel.shape);
  with_real(real, [&](auto r) {
    using R = decltype(r);
    p.run_kernel_gradient(Source<R>(p.x.as<R>(), p.input(), &in), Source<R>(dy.as<R>(), p.output()),
                          dkernel.as<R>());
  });
}

constexpr Kernel kKernels[] = {
    {"conv_forward", conv_forward},
    {"conv_input_gradient", conv_input_gradient},
    {"conv_kernel_gradient", conv_kernel_gradient},
};
