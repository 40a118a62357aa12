// Batch and group normalization. ops/norm/formulas.py derives the formulas.

// y = activation(gamma * x_hat + beta + residual)
struct NormForward {
  NormShape shape;
  Activation activation;
  double epsilon;
  bool measure;                    // Whether mean and variance are outputs, or are given.
  const void *x, *residual;        // The residual may be null.
  const double *gamma, *beta;      // (channels)
  double *mean, *variance, *rstd;  // (samples, groups)
  void* y;                         // Null for the statistics alone. May alias x or the residual.
};

struct NormBackward {
  NormShape shape;
  Activation activation;
  bool measured;                  // Whether the statistics were measured on this very x.
  const void *dy, *x, *residual;  // x may be null if nothing below depends on it.
  const void* y;                  // If not null, a rectifier's gate is read from it.
  const double *gamma, *beta, *mean, *rstd;
  const double *mean_g, *mean_g_x_hat;  // (channels), taken over a larger batch; or null.
  void *dx, *dresidual;                 // Either may be null, and either may alias dy.
  double *dgamma, *dbeta;               // Zeroed by the caller. Null only if not `measured`.
};

template <class R, class Problem>
void set_affine(Passes<R>& passes, const Problem& p) {
  const Slab slab = passes.slab();
  R *center = passes.coefficients(kCenter), *scale = passes.coefficients(kScale);
  R* shift = passes.coefficients(kShift);
  const double *mean = p.mean + slab.first_group, *rstd = p.rstd + slab.first_group;
  const double *gamma = p.gamma + slab.first_channel, *beta = p.beta + slab.first_channel;
  each_channel(slab, [&](Index c, Index group) FUSEDNORM_INLINE {
    const Standardizer<R> norm{mean[group], rstd[group]};
    center[c] = norm.center();
    scale[c] = norm.scale(gamma[c]);
    shift[c] = norm.shift(gamma[c], beta[c]);
  });
  passes.spread(kCenter, kShift);
}

template <class T>
struct NormForwardKernel {
  using R = Real<T>;

  static void run(const NormForward& p, int threads) {
    for_each_slab<R>(Tiling(p.shape), threads, [&](Passes<R>& passes, Index) {
      const Slab slab = passes.slab();
      if (p.measure) {
        guess_means(slab, p);
        const T* x = static_cast<const T*>(p.x);
        if (!refine_moments(passes, x, p.mean, p.variance)) {
          refine_moments(passes, x, p.mean, p.variance);
        }
      }
      for (Index i = slab.first_group; i < slab.first_group + slab.groups; ++i) {
        Statistics::settle<R>(p.mean[i], p.variance[i], p.epsilon, p.rstd[i]);
      }
      if (p.y) normalize(passes, p);
    });
  }

  static void guess_means(const Slab& slab, const NormForward& p) {
    const NormShape& s = p.shape;
    const Index width = s.group_channels() * s.inner;
    const T* samples[3];
    for (int i = 0; i < 3; ++i) {
      const Index percent = 19 + 34 * i, row = s.rows * percent / 100;
      samples[i] = static_cast<const T*>(p.x) + slab.offset + row * s.channels * s.inner +
                   width * percent / 100;
    }
    for (Index group = 0; group < slab.groups; ++group) {
      const R a = load_one(samples[0] + group * width), b = load_one(samples[1] + group * width);
      p.mean[slab.first_group + group] = median(a, b, load_one(samples[2] + group * width));
    }
  }

  static void normalize(Passes<R>& passes, const NormForward& p) {
    set_affine(passes, p);
    const T *x = static_cast<const T*>(p.x), *residual = static_cast<const T*>(p.residual);
    T* y = static_cast<T*>(p.y);
    const bool stream = worth_streaming(y, p.shape.size() * sizeof(T), {x, residual});
    with_activation<R>(p.activation, [&](auto activation) {
      passes.map([=](auto cursor, const auto& k) FUSEDNORM_INLINE {
        Vec<R> z = normalized(cursor.read(x) - k[kCenter], k);
        if (residual) z += cursor.read(residual);
        cursor.write(y, activation.value(z), stream);
      });
    });
  }
};

template <class T>
struct NormBackwardKernel {
  using R = Real<T>;

  // Takes dy back through the activation, whose input is recomputed rather than saved.
  // kPlain promises x and dy alone, which spares the inner loop a test for each other tensor.
  template <class Gate, bool kPlain>
  struct Upstream {
    Gate activation;
    const T *dy, *x, *residual, *y;
    T* dresidual;

    Upstream(Gate gate, const NormBackward& p)
        : activation(gate),
          dy(static_cast<const T*>(p.dy)),
          x(static_cast<const T*>(p.x)),
          residual(static_cast<const T*>(p.residual)),
          y(static_cast<const T*>(p.y)),
          dresidual(static_cast<T*>(p.dresidual)) {}

    // Returns g and x - center.
    template <class Lanes, class Coefficients>
    FUSEDNORM_INLINE Terms<R> read(Cursor<Lanes> cursor, const Coefficients& k) const {
      const Vec<R> centered = kPlain || x ? cursor.read(x) - k[kCenter] : Vec<R>{};
      Vec<R> z = !kPlain && y ? cursor.read(y) : normalized(centered, k);
      if (!kPlain && residual) z += cursor.read(residual);
      const Vec<R> g = activation.gate(cursor.read(dy), z);
      if (!kPlain && dresidual) cursor.write(dresidual, g);
      return {g, centered};
    }
  };

  template <class Body>
  static void with_upstream(const NormBackward& p, const Body& body) {
    with_activation<R>(p.activation, [&](auto gate) {
      using Gate = decltype(gate);
      if constexpr (std::is_same_v<T, float>) {  // Each such variant lengthens the build.
        if (p.x && !p.y && !p.residual && !p.dresidual) return body(Upstream<Gate, true>(gate, p));
      }
      body(Upstream<Gate, false>(gate, p));
    });
  }

  static void run(NormBackward p, int threads) {
    // A sigmoid costs more than a store, so g waits in dx for the second pass if it fits there.
    const bool costly = p.activation.kind == Activation::kSilu && std::is_same_v<T, R>;
    if (costly && p.dgamma && !p.dresidual && p.dx != p.x) p.dresidual = p.dx;

    const Tiling tiling(p.shape);
    // Samples share their channels, so each bundle adds to its own copy of dgamma and dbeta.
    const Index copies = p.dgamma && p.shape.samples > 1 ? tiling.bundles : 0;
    const Scratch<double> partial(2 * copies, p.shape.channels);

    for_each_slab<R>(tiling, threads, [&](Passes<R>& passes, Index bundle) {
      NormBackward rest = p;
      set_affine(passes, p);
      if (p.dgamma) {
        sum_gradients(passes, p, copies ? partial[2 * bundle] : p.dgamma,
                      copies ? partial[2 * bundle + 1] : p.dbeta);
        if (p.dresidual) {  // That pass has stored g, so the next need not work it out again.
          rest.dy = p.dresidual;
          rest.y = rest.residual = rest.dresidual = nullptr;
          rest.activation.kind = Activation::kLinear;
        }
      }
      if (p.dx) input_gradient(passes, rest);
    });

    for (Index bundle = 0; bundle < copies; ++bundle) {
      for (Index c = 0; c < p.shape.channels; ++c) {
        p.dgamma[c] += partial[2 * bundle][c];
        p.dbeta[c] += partial[2 * bundle + 1][c];
      }
    }
  }

  // Adds to dgamma and dbeta. Leaves each group's sums of gamma * g and of gamma * g * x_hat.
  static void sum_gradients(Passes<R>& passes, const NormBackward& p, double* dgamma,
                            double* dbeta) {
    with_upstream(p, [&](auto upstream) {
      passes.sum([=](auto cursor, const auto& k) FUSEDNORM_INLINE {
        const Terms<R> terms = upstream.read(cursor, k);
        return Terms<R>{terms.first, terms.first * terms.second};
      });
    });
    const Slab slab = passes.slab();
    double *first = passes.first_sums(), *second = passes.second_sums();
    const double *mean = p.mean + slab.first_group, *rstd = p.rstd + slab.first_group;
    const double* gamma = p.gamma + slab.first_channel;
    each_channel(slab, [&](Index c, Index group) FUSEDNORM_INLINE {
      const double g = first[c];
      const double g_x_hat = Standardizer<R>{mean[group], rstd[group]}.sum_g_x_hat(g, second[c]);
      dbeta[slab.first_channel + c] += g;
      dgamma[slab.first_channel + c] += g_x_hat;
      first[c] = gamma[c] * g;
      second[c] = gamma[c] * g_x_hat;
    });
    sum_groups(slab, first);
    sum_groups(slab, second);
  }

  // The part of dx that comes from x moving its own statistics.
  static void set_correction(Passes<R>& passes, const NormBackward& p) {
    const Slab slab = passes.slab();
    double *first = passes.first_sums(), *second = passes.second_sums();
    for (Index c = 0; p.mean_g && c < slab.channels; ++c) {
      const Index channel = slab.first_channel + c;
      first[c] = p.gamma[channel] * p.mean_g[channel];
      second[c] = p.gamma[channel] * p.mean_g_x_hat[channel];
    }
    const double share = p.mean_g ? 1.0 : 1.0 / p.shape.group_size();
    const double *mean = p.mean + slab.first_group, *rstd = p.rstd + slab.first_group;
    R *slope = passes.coefficients(kSlope), *offset = passes.coefficients(kOffset);
    each_channel(slab, [&](Index c, Index group) FUSEDNORM_INLINE {
      const Standardizer<R> norm{mean[group], rstd[group]};
      slope[c] = norm.slope(second[group] * share);
      offset[c] = norm.offset(first[group] * share, second[group] * share);
    });
    passes.spread(kSlope, kOffset);
  }

  static void input_gradient(Passes<R>& passes, const NormBackward& p) {
    const bool corrected = p.measured || p.mean_g;
    if (corrected) set_correction(passes, p);
    T* dx = static_cast<T*>(p.dx);
    const bool stream = worth_streaming(dx, p.shape.size() * sizeof(T), {p.dy, p.x, p.y});
    with_upstream(p, [&](auto upstream) {
      passes.map([=](auto cursor, const auto& k) FUSEDNORM_INLINE {
        const Terms<R> terms = upstream.read(cursor, k);
        cursor.write(dx, back_through_norm(terms.first, terms.second, k, corrected), stream);
      });
    });
  }
};

// The setting `groups` is 0 for batch norm.
struct NormLayout {
  NormShape shape;
  Shape channels, groups, statistics;

  NormLayout(const Call& call, const Array& x) {
    const Index rank = x.shape.size(), count = call.integer("groups", 0, Index{1} << 52);
    const Index first = count ? 1 : 0, axis = call.integer("axis", first, rank - 1);
    const Index size = x.shape[axis];
    require(size > 0 && (count == 0 || size % count == 0),
            "There must be a channel, and `groups` must divide the channel count.");
    shape = {count ? x.shape[0] : 1, product(x.shape, first, axis), size,
             product(x.shape, axis + 1, rank), count ? count : size};
    channels = {size};
    groups = count ? Shape{shape.samples, count} : channels;
    statistics = Statistics::shape_for(groups);
  }
};

// The statistics are measured unless `mean` and `variance` (and the mean's `offset`) are given.
// An empty batch has zeros for its moments, and leaves the moving ones as they are.
inline void norm_forward(Call& call) {
  const Array x = call.input("x");
  const DType real = x.real();
  const NormLayout layout(call, x);
  const Index channels = layout.shape.channels;
  const Array residual = call.optional("residual", x.dtype, x.shape);
  const Array gamma = call.optional("gamma", real, layout.channels);
  const Array beta = call.optional("beta", real, layout.channels);
  const Array mean = call.optional("mean", real, layout.groups);
  const Array variance = call.optional("variance", real, layout.groups);
  const Array offset = call.optional("offset", real, layout.groups);
  const Array y = call.output("y", x.dtype, x.shape, {&x, &residual});
  const Array saved = call.output("statistics", real, layout.statistics);

  const Index count = product(layout.groups, 0, layout.groups.size());
  const Numbers gammas = gamma.read(channels, 1), betas = beta.read(channels);
  Statistics s(mean.read(count), variance.read(count));
  accumulate(offset.read(count).data(), count, s.mean.data());
  const NormForward p{layout.shape, activation_of(call), call.number("epsilon"), !mean, x.data,
                      residual.data, gammas.data(), betas.data(), s.mean.data(),
                      s.variance.data(), s.rstd.data(), y.data};
  if (x.size() == 0 || (mean && !y)) {
    s.settle(real, p.epsilon);
  } else {
    with_dtype(x.dtype, [&](auto t) { NormForwardKernel<decltype(t)>::run(p, call.threads()); });
  }
  s.write(saved);

  for (const auto& [name, batch] : {std::pair{"mean", &s.mean}, {"variance", &s.variance}}) {
    const Array next = call.output(std::string("next_") + name, real, layout.groups);
    if (!next) continue;
    const double momentum = call.number("momentum");
    Numbers values =
        call.input(std::string("moving_") + name, real, layout.groups).read(count);
    for (Index i = 0; i < count && x.size() > 0; ++i) {
      values[i] = values[i] * momentum + (*batch)[i] * (1 - momentum);
    }
    next.write(values);
  }
}

// With `measured`, the statistics are those of x. With `mean_g` and `mean_g_x_hat`, they are those
// of a larger batch. With neither they are constants, and if they are left out, x_hat is x.
inline void norm_backward(Call& call) {
  const Array dy = call.input("dy");
  const DType real = dy.real();
  const NormLayout layout(call, dy);
  const Index channels = layout.shape.channels;
  const Activation activation = activation_of(call);
  const Array x = call.optional("x", dy.dtype, dy.shape),
              y = call.optional("y", dy.dtype, dy.shape);
  const Array residual = call.optional("residual", dy.dtype, dy.shape);
  const Array gamma = call.optional("gamma", real, layout.channels);
  const Array beta = call.optional("beta", real, layout.channels);
  const Array saved = call.optional("statistics", real, layout.statistics);
  const Array mean_g = call.optional("mean_g", real, layout.channels);
  const Array mean_g_x_hat = call.optional("mean_g_x_hat", real, layout.channels);
  const bool measured = call.flag("measured");
  const bool sums = measured || call.wants("dgamma") || call.wants("dbeta");
  const bool gate_known = y || activation.kind == Activation::kLinear;
  require(x || (gate_known && !measured && !mean_g && !call.wants("dgamma")), "`x` is needed.");
  require(!(y && residual), "Pass `y` or `residual`, not both.");
  require(!(mean_g && (call.flag("groups") || sums)), "`mean_g` is for batch norm's dx alone.");
  require(call.wants("dx") || sums, "Ask for dx or for the parameters.");

  // The pass that writes an element has read it for the last time, so outputs may take the
  // inputs' memory.
  const Array dresidual = call.output("dresidual", dy.dtype, dy.shape, {&dy});
  const Array dx = dresidual ? call.output("dx", dy.dtype, dy.shape, {&x, &y})
                             : call.output("dx", dy.dtype, dy.shape, {&dy, &x});
  Numbers dgamma(channels), dbeta(channels);
  if (dy.size() > 0) {
    const Statistics s(saved, layout.shape.samples * layout.shape.groups);
    const Numbers gammas = gamma.read(channels, 1), betas = beta.read(channels);
    const Numbers first = mean_g.read(channels), second = mean_g_x_hat.read(channels);
    const NormBackward p{layout.shape, activation, measured, dy.data, x.data, residual.data, y.data,
                         gammas.data(), betas.data(), s.mean.data(), s.rstd.data(),
                         mean_g ? first.data() : nullptr, second.data(), dx.data, dresidual.data,
                         sums ? dgamma.data() : nullptr, dbeta.data()};
    with_dtype(dy.dtype, [&](auto t) { NormBackwardKernel<decltype(t)>::run(p, call.threads()); });
  }
  call.output("dgamma", real, layout.channels).write(dgamma);
  call.output("dbeta", real, layout.channels).write(dbeta);
}

constexpr Kernel kKernels[] = {
    {"norm_forward", norm_forward},
    {"norm_backward", norm_backward},
};
