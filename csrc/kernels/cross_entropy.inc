// A softmax and its cross-entropy, row by row. ops/cross_entropy/formulas.py derives them.
//
// A row stays in the cache, so forward reads the logits once, and backward reads and writes once.

template <class R>
class CrossEntropy {
 public:
  CrossEntropy(Call& call, const Array& logits)
      : classes(logits.shape.back()),
        row_shape(logits.shape.begin(), logits.shape.end() - 1),
        rows(product(row_shape, 0, row_shape.size())),
        logits_(logits.as<R>()),
        labels_(call.optional("labels", logits.dtype, row_shape).template as<R>()),
        targets_(call.optional("targets", logits.dtype, logits.shape).template as<R>()),
        share_(1 - call.number("smoothing")),
        even_(call.number("smoothing") / classes),
        clips_(call.flag("clip")),
        has_whole_targets_(targets_ && call.flag("whole_targets")),
        lowest_(clips_ ? std::log(R(call.number("clip"))) : -kInfinity),
        highest_(clips_ ? std::log(R(1 - call.number("clip"))) : kInfinity),
        ignored_(call.number("ignored")),
        threads_(threads_worth_waking(4 * logits.size(), call.threads())) {
    require(call.has("labels") != call.has("targets"), "Pass `labels` or `targets`.");
    const R unlabelled = call.number("unlabelled");
    for (Index row = 0; labels_ && call.flag("checks") && row < rows; ++row) {
      require(label_of(row) >= 0 || labels_[row] == unlabelled || is_ignored(row),
              "A label is not the number of a class. Labels must be at least 0, and below the count "
              "of classes. Pass `ignore_class` for a label that marks padding.");
    }
  }

  template <class Visit>
  void each_row(const Visit& visit) const {
    const Index tasks = std::min(rows, kEnoughTasks);
    parallel_for(tasks, threads_, Order::kForward, [&](Index task) {
      const Share own(rows, task, tasks);
      for (Index row = own.begin; row < own.end; ++row) visit(row);
    });
  }

  // `saved` gets the row's peak, the logarithm of its sum, and the weight of its unclipped targets.
  R forward(Index row, R* saved) const {
    saved[0] = saved[1] = saved[2] = 0;
    if (is_ignored(row)) return 0;
    const R* z = logits_ + row * classes;
    Vec<R> peaks = splat(z[0]);
    each_vector<R>(classes, [&](Index j, auto n) FUSEDNORM_INLINE {
      prefetch(z, j + 1024);
      const Vec<R> value = keep_first(splat(R{1}), n) != 0 ? load(z + j, n) : peaks;
      peaks = value > peaks ? value : peaks;
    });
    const R peak = saved[0] = max_lanes<R>(&peaks);
    const R total = sum_row<R>(classes, [&](Index j, auto n) FUSEDNORM_INLINE {
                      return Terms<R>{exp(load(z + j, n) - peak), {}};
                    }).first;
    const R log_total = saved[1] = std::log(total);

    const auto terms = [&](Vec<R> logit, Vec<R> target) FUSEDNORM_INLINE {
      const Vec<R> log_p = logit - peak - log_total;
      const Vec<R> clipped = log_p < lowest_ ? splat(lowest_) : log_p > highest_ ? splat(highest_) : log_p;
      return Terms<R>{-target * clipped, unless_clipped(target, log_p)};
    };
    std::pair<R, R> sums{0, 0};
    if (targets_ || even_ != 0) {
      sums = sum_row<R>(classes, [&](Index j, auto n) FUSEDNORM_INLINE {
        return terms(load(z + j, n), target_at(row, j, n));
      });
    }
    if (const Index label = label_of(row); label >= 0) {
      const Terms<R> own = terms(splat(z[label]), splat(share_));
      sums.first += own.first[0], sums.second += own.second[0];
    }
    saved[2] = has_whole_targets_ ? 1 : sums.second;
    return sums.first;
  }

  // `dz` may be the logits' own memory.
  void backward(Index row, const R* saved, R dloss, R* dz) const {
    if (is_ignored(row)) return void(std::fill_n(dz, classes, 0));
    const R *z = logits_ + row * classes, peak = saved[0], log_total = saved[1], weight = saved[2];
    const Index label = label_of(row);
    const R own = label < 0 ? 0 : unless_clipped(splat(share_), splat(z[label] - peak - log_total))[0];
    each_vector<R>(classes, [&](Index j, auto n) FUSEDNORM_INLINE {
      const Cursor at{j, 1024, n};
      const Vec<R> log_p = at.read(z) - peak - log_total;
      at.write(dz, (exp(log_p) * weight - unless_clipped(target_at(row, j, n), log_p)) * dloss);
    });
    if (label >= 0) dz[label] -= own * dloss;
  }

  const Index classes;
  const Shape row_shape;
  const Index rows;

 private:
  bool is_ignored(Index row) const { return labels_ && labels_[row] == ignored_; }

  // Negative for a row without one. Like a cast, it drops a fraction.
  Index label_of(Index row) const {
    return labels_ && labels_[row] > -1 && labels_[row] < classes ? static_cast<Index>(labels_[row]) : -1;
  }

  // All of the smoothed target, but for a label's own share.
  template <class Lanes>
  FUSEDNORM_INLINE Vec<R> target_at(Index row, Index j, Lanes n) const {
    return targets_ ? load(targets_ + row * classes + j, n) * share_ + even_ : splat(even_);
  }

  FUSEDNORM_INLINE Vec<R> unless_clipped(Vec<R> target, Vec<R> log_p) const {
    return clips_ ? (log_p < lowest_ ? Vec<R>{} : log_p > highest_ ? Vec<R>{} : target) : target;
  }

  const R *const logits_, *const labels_, *const targets_;
  const R share_, even_;
  const bool clips_, has_whole_targets_;
  const R lowest_, highest_, ignored_;
  const int threads_;
};

// Calls body(the problem, the logits, the shape of what is saved).
template <class Body>
void with_cross_entropy(Call& call, const Body& body) {
  const Array logits = call.input("logits");
  require(logits.dtype == logits.real() && !logits.shape.empty() && logits.shape.back() > 0,
          "`logits` must be float32 or float64, and have a class.");
  Shape saved = logits.shape;
  saved.back() = 3;
  with_real(logits.dtype, [&](auto r) { body(CrossEntropy<decltype(r)>(call, logits), r, logits, saved); });
}

inline void cross_entropy_forward(Call& call) {
  with_cross_entropy(call, [&](const auto& p, auto r, const Array& logits, const Shape& shape) {
    using R = decltype(r);
    require(call.wants("y") && call.wants("statistics"), "`y` and `statistics` are needed.");
    R* losses = call.output("y", logits.dtype, p.row_shape).template as<R>();
    R* saved = call.output("statistics", logits.dtype, shape).template as<R>();
    p.each_row([&](Index row) { losses[row] = p.forward(row, saved + 3 * row); });
  });
}

inline void cross_entropy_backward(Call& call) {
  with_cross_entropy(call, [&](const auto& p, auto r, const Array& logits, const Shape& shape) {
    using R = decltype(r);
    const R* saved = call.input("statistics", logits.dtype, shape).template as<R>();
    const R* dy = call.input("dy", logits.dtype, p.row_shape).template as<R>();
    require(call.wants("dlogits"), "`dlogits` is needed.");
    R* dz = call.output("dlogits", logits.dtype, logits.shape, {&logits}).template as<R>();
    p.each_row([&](Index row) { p.backward(row, saved + 3 * row, dy[row], dz + row * p.classes); });
  });
}

constexpr Kernel kKernels[] = {
    {"cross_entropy_forward", cross_entropy_forward},
    {"cross_entropy_backward", cross_entropy_backward},
};
