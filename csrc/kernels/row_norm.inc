// Layer norm and RMS norm. ops/row_norm/formulas.py derives the formulas.
//
// A row stays in the cache between its two passes, so forward reads x and writes y once, and
// backward reads x and dy and writes dx once. A row's statistics are center, offset and rstd.

struct RowNorm {
  enum Kind { kLayer, kRms, kScaled } kind;  // kScaled is x over its deviation, not centered.
  Index rows, width;
  Shape parameters, statistics;

  RowNorm(const Call& call, const Array& x)
      : kind(static_cast<Kind>(call.integer("kind", 0, kScaled))) {
    const Index rank = x.shape.size(), first = call.integer("first_axis", 0, rank - 1);
    rows = product(x.shape, 0, first);
    width = product(x.shape, first, rank);
    require(width > 0, "A row must have at least one value.");
    parameters = Shape(x.shape.begin() + first, x.shape.end());
    statistics = Shape(x.shape.begin(), x.shape.begin() + first);
    statistics.push_back(3);
  }

  Index tasks(Index least_rows) const {
    return std::clamp<Index>(std::min(rows / least_rows, rows * width >> 14), 1, kEnoughTasks);
  }
};

// Dropout on `pre_add`, if `kept` is there.
template <class R>
struct Dropout {
  const Flag* kept;
  R boost;

  Dropout(Call& call, const Array& x)
      : kept(call.optional("kept", DType::kBool, x.shape).as<Flag>()),
        boost(1 / (1 - call.number("rate"))) {}

  template <class Lanes>
  FUSEDNORM_INLINE Vec<R> operator()(Vec<R> v, Index at, Lanes lanes) const {
    if (!kept) return v;
    return load_flags<R>(kept + at, lanes) != 0 ? v * boost : Vec<R>{};
  }
};

template <class T>
struct RowNormForward {
  using R = Real<T>;
  RowNorm::Kind kind;
  Index width;
  R epsilon;
  const T *x, *pre_add;
  const R *gamma, *beta;
  T *y, *sum;
  R* statistics;
  bool stream;
  Dropout<R> dropout;

  // The loop takes its problem by value, so that the compiler knows no store can change it.
  static void run(const RowNormForward p, Share rows) {
    const Index width = p.width, lead = std::max<Index>(width, 1024);
    const R share = R{1} / width;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index at = row * width;
      if (p.pre_add) {
        each_vector<R>(width, [&](Index j, auto n) FUSEDNORM_INLINE {
          prefetch(p.pre_add, at + j + lead);
          prefetch(p.sum, at + j + lead);
          const Vec<R> added = p.dropout(load(p.pre_add + at + j, n), at + j, n);
          store(p.sum + at + j, load(p.x + at + j, n) + added, n);
        });
      }
      const T* x = (p.pre_add ? p.sum : p.x) + at;
      R center = 0, offset = 0, variance = 0;
      if (p.kind != RowNorm::kRms) {
        center = median(load_one(x + width / 5), load_one(x + width / 2), load_one(x + width - 1));
      }
      for (int attempt = 0; attempt < 2; ++attempt) {
        center += offset;
        const auto [first, second] = sum_row<R>(width, [&](Index j, auto n) FUSEDNORM_INLINE {
          const Vec<R> d = load(x + j, n) - center;
          return Terms<R>{d, d * d};
        });
        offset = p.kind == RowNorm::kRms ? 0 : first * share;
        variance = second * share - offset * offset;
        if (!too_far_off(offset * offset, variance)) break;
      }
      const R rstd = 1 / std::sqrt((variance < 0 ? 0 : variance) + p.epsilon);
      if (p.statistics) {
        R* saved = p.statistics + 3 * row;
        saved[0] = center, saved[1] = offset, saved[2] = rstd;
      }
      if (p.kind == RowNorm::kScaled) center = offset = 0;
      each_vector<R>(width, [&](Index j, auto n) FUSEDNORM_INLINE {
        prefetch(p.x, at + j + lead);
        const Vec<R> x_hat = (load(x + j, n) - center - offset) * rstd;
        emit(p.y + at + j, x_hat * load(p.gamma + j) + load(p.beta + j), n, lead, p.stream);
      });
    }
  }
};

template <class T>
struct RowNormBackward {
  using R = Real<T>;
  RowNorm::Kind kind;
  Index width;
  const T *dy, *dsum, *x;
  const R *gamma, *statistics;
  T *dx, *dpre_add;
  bool stream;
  Dropout<R> dropout;

  static void run(const RowNormBackward p, Share rows, double* dgamma, double* dbeta) {
    const Index width = p.width, lead = std::max<Index>(width, 1024);
    const R share = R{1} / width;
    Scratch<R> recent(2, width);
    R *const first = recent[0], *const second = recent[1];
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index at = row * width;
      const R* saved = p.statistics + 3 * row;
      const R center = saved[0], offset = saved[1], rstd = saved[2];
      const bool scaled = p.kind == RowNorm::kScaled;
      const R out_center = scaled ? 0 : center, out_offset = scaled ? 0 : offset;
      const auto [sum_g, sum_g_x_hat] = sum_row<R>(width, [&](Index j, auto n) FUSEDNORM_INLINE {
        prefetch(p.dy, at + j + lead);
        const Vec<R> dy = load(p.dy + at + j, n), gamma = load(p.gamma + j);
        const Vec<R> dy_x_hat = dy * ((load(p.x + at + j, n) - out_center - out_offset) * rstd);
        store(first + j, load(first + j) + dy_x_hat);
        store(second + j, load(second + j) + dy);
        return Terms<R>{dy * gamma, dy_x_hat * gamma};
      });
      const R mean_g = p.kind == RowNorm::kLayer ? sum_g * share : 0;
      const R slope = sum_g_x_hat * share * rstd;
      each_vector<R>(width, [&](Index j, auto n) FUSEDNORM_INLINE {
        prefetch(p.x, at + j + lead);
        const Vec<R> deviation = load(p.x + at + j, n) - center - offset;
        Vec<R> dx =
            (load(p.dy + at + j, n) * load(p.gamma + j) - mean_g - deviation * slope) * rstd;
        if (p.dsum) {
          prefetch(p.dsum, at + j + lead);
          dx += load(p.dsum + at + j, n);
        }
        emit(p.dx + at + j, dx, n, lead, p.stream);
        if (p.dpre_add) emit(p.dpre_add + at + j, p.dropout(dx, at + j, n), n, lead, p.stream);
      });
      if ((rows.end - 1 - row) % kTermsPerSum == 0) {
        accumulate(first, width, dgamma);
        accumulate(second, width, dbeta);
        recent.clear();
      }
    }
  }
};

// With `pre_add` it normalizes `sum`, which is x + pre_add as rounded to their dtype.
inline void row_norm_forward(Call& call) {
  const Array x = call.input("x"), pre_add = call.optional("pre_add", x.dtype, x.shape);
  const RowNorm norm(call, x);
  const Array gamma = call.optional("gamma", x.real(), norm.parameters);
  const Array beta = call.optional("beta", x.real(), norm.parameters);
  require(call.wants("y") && call.wants("sum") == bool(pre_add), "`sum` goes with `pre_add`.");
  const Array sum = call.output("sum", x.dtype, x.shape, {&pre_add});
  const Array y = call.output("y", x.dtype, x.shape, {&x});
  const Array statistics = call.output("statistics", x.real(), norm.statistics);
  if (x.size() == 0) return;
  with_dtype(x.dtype, [&](auto t) {
    using T = decltype(t);
    using R = Real<T>;
    const Scratch<R> gammas = channel_values<R>(gamma, norm.width, 1);
    const Scratch<R> betas = channel_values<R>(beta, norm.width, 0);
    const RowNormForward<T> p{norm.kind, norm.width, static_cast<R>(call.number("epsilon")),
                              x.as<T>(), pre_add.as<T>(), gammas[0], betas[0],
                              y.as<T>(), sum.as<T>(), statistics.as<R>(),
                              worth_streaming(y.data, y.size() * sizeof(T), {x.data}),
                              {call, x}};
    const Index tasks = norm.tasks(1);
    parallel_for(tasks, threads_worth_waking(x.size(), call.threads()), Order::kForward,
                 [&](Index task) { p.run(p, Share(norm.rows, task, tasks)); });
  });
}

// `x` is what was normalized. `dsum`, the gradient that reaches it by other ways, is added to dx.
inline void row_norm_backward(Call& call) {
  const Array x = call.input("x"), dy = call.input("dy", x.dtype, x.shape);
  const Array dsum = call.optional("dsum", x.dtype, x.shape);
  const RowNorm norm(call, x);
  const Array gamma = call.optional("gamma", x.real(), norm.parameters);
  const Array statistics = call.input("statistics", x.real(), norm.statistics);
  require(call.wants("dx"), "`dx` is needed.");
  const Array dx = call.output("dx", x.dtype, x.shape, {&dy, &dsum, &x});
  const Array dpre_add = call.output("dpre_add", x.dtype, x.shape);
  // Each task has sums of its own, as wide as a row, so it needs several rows to repay them.
  const Index tasks = norm.tasks(norm.rows < 128 ? 4 : 32);
  const Scratch<double> sums(2 * tasks, norm.width);
  with_dtype(x.dtype, [&](auto t) {
    using T = decltype(t);
    using R = Real<T>;
    const Scratch<R> gammas = channel_values<R>(gamma, norm.width, 1);
    const RowNormBackward<T> p{norm.kind, norm.width, dy.as<T>(), dsum.as<T>(), x.as<T>(),
                               gammas[0], statistics.as<R>(), dx.as<T>(), dpre_add.as<T>(),
        worth_streaming(dx.data, dx.size() * sizeof(T), {x.data, dy.data, dsum.data}), {call, x}};
    parallel_for(tasks, threads_worth_waking(x.size(), call.threads()), Order::kForward,
                 [&](Index task) {
                   p.run(p, Share(norm.rows, task, tasks), sums[2 * task], sums[2 * task + 1]);
                 });
  });
  for (Index row = 2; row < 2 * tasks; ++row) accumulate(sums[row], norm.width, sums[row % 2]);
  call.output("dgamma", x.real(), norm.parameters).write({sums[0], sums[0] + norm.width});
  call.output("dbeta", x.real(), norm.parameters).write({sums[1], sums[1] + norm.width});
}

constexpr Kernel kKernels[] = {
    {"row_norm_forward", row_norm_forward},
    {"row_norm_backward", row_norm_backward},
};
