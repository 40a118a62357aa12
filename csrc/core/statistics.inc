// A norm's statistics, and the per-channel constants that every pass over the data uses.

// A guess at a mean from three scattered values: seldom far off, and exact for a constant.
template <class R>
FUSEDNORM_INLINE inline R median(R a, R b, R c) {
  return std::max(std::min(a, b), std::min(std::max(a, b), c));
}

// A variance from squared distances to a guess cancels as far as the guess is off. Beyond four
// deviations it has to be measured again.
template <class R>
FUSEDNORM_INLINE inline bool too_far_off(R squared_miss, R variance) {
  return squared_miss > 16 * variance;
}

// With centered = x - center:
//   z  = centered * scale + shift
//   dx = g * scale + centered * slope + offset
// The mean is subtracted before scaling, since x * scale + shift would lose beta beside a large
// mean. What the mean loses by being rounded to R goes into the shift and the offset.
template <class R>
struct Standardizer {
  double mean, rstd;

  FUSEDNORM_INLINE R center() const { return static_cast<R>(mean); }
  FUSEDNORM_INLINE double lost() const { return mean - center(); }
  FUSEDNORM_INLINE R scale(double gamma) const { return static_cast<R>(gamma * rstd); }
  FUSEDNORM_INLINE R shift(double gamma, double beta) const {
    return static_cast<R>(beta - lost() * gamma * rstd);
  }
  FUSEDNORM_INLINE double sum_g_x_hat(double sum_g, double sum_g_centered) const {
    return (sum_g_centered - lost() * sum_g) * rstd;
  }
  // The arguments are the means of gamma * g and of gamma * g * x_hat.
  FUSEDNORM_INLINE R slope(double second) const { return static_cast<R>(-rstd * rstd * second); }
  FUSEDNORM_INLINE R offset(double first, double second) const {
    return static_cast<R>(rstd * (lost() * rstd * second - first));
  }
};

// As a tensor these are four rows: center, offset, variance and rstd, with mean = center + offset.
// Two float32 parts keep a large mean exact in frameworks that have no float64.
struct Statistics {
  Numbers mean, variance, rstd;

  static Shape shape_for(Shape groups) {
    groups.insert(groups.begin(), 4);
    return groups;
  }

  Statistics(Numbers means, Numbers variances)
      : mean(std::move(means)), variance(std::move(variances)), rstd(mean.size(), 1) {}

  // Without a tensor, those that change nothing.
  Statistics(const Array& tensor, Index count) : mean(count), variance(count), rstd(count, 1) {
    const Numbers rows = tensor.read(4 * count);
    for (Index i = 0; tensor && i < count; ++i) {
      mean[i] = rows[i] + rows[count + i];
      variance[i] = rows[2 * count + i];
      rstd[i] = rows[3 * count + i];
    }
  }

  // Rounds as the tensor will, so that the backward pass finds each z on the same side of a kink.
  template <class R>
  FUSEDNORM_INLINE static void settle(double& mean, double variance, double epsilon, double& rstd) {
    const double center = static_cast<R>(mean);
    mean = std::isfinite(center) ? center + static_cast<R>(mean - center) : center;
    rstd = static_cast<R>(1 / std::sqrt(variance + epsilon));
  }

  void settle(DType real, double epsilon) {
    with_real(real, [&](auto r) {
      for (std::size_t i = 0; i < mean.size(); ++i) {
        settle<decltype(r)>(mean[i], variance[i], epsilon, rstd[i]);
      }
    });
  }

  void write(const Array& tensor) const {
    with_real(tensor.dtype, [&](auto r) {
      using R = decltype(r);
      R* rows = tensor.as<R>();
      for (std::size_t i = 0, count = mean.size(); tensor && i < count; ++i) {
        rows[i] = static_cast<R>(mean[i]);
        rows[count + i] = std::isfinite(rows[i]) ? static_cast<R>(mean[i] - rows[i]) : 0;
        rows[2 * count + i] = static_cast<R>(variance[i]);
        rows[3 * count + i] = static_cast<R>(rstd[i]);
      }
    });
  }
};
