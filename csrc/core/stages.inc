// What a kernel applies as it reads and as it writes: a norm and an activation, channel by channel.
// `k` holds a vector of each `Coefficient`, and `centered` is x - k[kCenter].

template <class V, class Coefficients>
FUSEDNORM_INLINE inline V normalized(V centered, const Coefficients& k) {
  return centered * k[kScale] + k[kShift];
}

template <class V, class Gate, class Coefficients>
FUSEDNORM_INLINE inline V through_stage(V x, Gate activation, const Coefficients& k) {
  return activation.value(normalized(x - k[kCenter], k));
}

// Takes g, the gradient at a norm's output, on to x. If x has moved its own statistics, it is
// `corrected` for that.
template <class V, class Coefficients>
FUSEDNORM_INLINE inline V back_through_norm(V g, V centered, const Coefficients& k,
                                            bool corrected) {
  return g * k[kScale] + (corrected ? centered * k[kSlope] + k[kOffset] : V{});
}

struct Channels {
  Index first, count;

  Channels within(Channels other) const {
    const Index begin = std::max(first, other.first);
    return {begin, std::min(first + count, other.first + other.count) - begin};
  }
};

// Adds up the tasks' sums, of which there are so many in all. Each thread takes some channels, so
// the order of a channel's sum stays the same.
template <class Visit>
void in_channel_parts(Index channels, Index sums, int threads, const Visit& visit) {
  const Index vectors = ceil_div(channels, kMaxLanes);
  const Index parts = std::min<Index>(threads_worth_waking(16 * sums, threads), vectors);
  parallel_for(parts, parts, Order::kForward, [&](Index part) {
    const Share own(vectors, part, parts);
    visit(Channels{own.begin * kMaxLanes, (own.end - own.begin) * kMaxLanes}.within({0, channels}));
  });
}

// One value per channel, with a default where the tensor is absent.
template <class R>
Scratch<R> channel_values(const Array& tensor, Index width, R otherwise) {
  Scratch<R> row(1, width);
  if (tensor) copy(tensor.as<R>(), width, row[0]);
  else std::fill_n(row[0], width, otherwise);
  return row;
}

// A batch norm and an activation on one side of a kernel, channels last. Either may be absent.
struct Stage {
  Activation activation;
  bool normalizes;
  Numbers gamma, beta;
  Statistics statistics;

  Stage(Call& call, const std::string& prefix, DType real, Index channels)
      : Stage(activation_of(call, prefix),
              call.optional(prefix + "statistics", real, {4, channels}),
              call.optional(prefix + "gamma", real, {channels}),
              call.optional(prefix + "beta", real, {channels}), channels) {
    // A norm that no backward pass follows gives its moving moments as they are.
    const Array mean = call.optional(prefix + "mean", real, {channels});
    if (!mean) return;
    const Array variance = call.input(prefix + "variance", real, {channels});
    statistics = Statistics(mean.read(channels), variance.read(channels));
    statistics.settle(real, call.number(prefix + "epsilon"));
    normalizes = true;
  }

  bool exists() const { return normalizes || activation.kind != Activation::kLinear; }

  // The rows are those of `Coefficient`.
  template <class R>
  Scratch<R> table() const {
    Scratch<R> k(kCoefficients, gamma.size());
    for (std::size_t c = 0; c < gamma.size(); ++c) {
      k[kCenter][c] = norm<R>(c).center();
      k[kScale][c] = norm<R>(c).scale(gamma[c]);
      k[kShift][c] = norm<R>(c).shift(gamma[c], beta[c]);
    }
    return k;
  }

  // With the correction, which takes the norm's own gradients over this many pixels.
  template <class R>
  Scratch<R> table(const Numbers& dgamma, const Numbers& dbeta,
                   Index pixels) const {
    Scratch<R> k = table<R>();
    for (std::size_t c = 0; c < gamma.size(); ++c) {
      const double first = gamma[c] * (dbeta[c] / pixels), second = gamma[c] * (dgamma[c] / pixels);
      k[kSlope][c] = norm<R>(c).slope(second);
      k[kOffset][c] = norm<R>(c).offset(first, second);
    }
    return k;
  }

  // For a kernel that has gone back through this stage's activation, and has summed g and
  // g * centered. It turns the second sum into dgamma. If the norm has `measured` x, the kernel has
  // left g in dx, and one more pass takes that on to x.
  template <class T>
  void finish_backward(Numbers& dgamma, const Numbers& dbeta, bool measured,
                       const T* x, T* dx, Index pixels, int threads) const {
    using R = Real<T>;
    const Index channels = gamma.size();
    for (Index c = 0; c < channels; ++c) dgamma[c] = norm<R>(c).sum_g_x_hat(dbeta[c], dgamma[c]);
    if (!measured) return;
    const Scratch<R> constants = table<R>(dgamma, dbeta, pixels);
    const Tiling tiling({1, pixels, channels, 1, channels});
    for_each_slab<R>(tiling, threads, [&](Passes<R>& passes, Index) {
      const Slab slab = passes.slab();
      for (Coefficient which : {kCenter, kScale, kSlope, kOffset}) {
        copy(constants[which] + slab.first_channel, slab.channels, passes.coefficients(which));
      }
      passes.spread(kCenter, kOffset);
      passes.map([=](auto cursor, const auto& k) FUSEDNORM_INLINE {
        cursor.write(dx, back_through_norm(cursor.read(dx), cursor.read(x) - k[kCenter], k, true));
      });
    });
  }

 private:
  Stage(Activation fused, const Array& saved, const Array& gammas, const Array& betas, Index count)
      : activation(fused), normalizes(saved), gamma(gammas.read(count, 1)), beta(betas.read(count)),
        statistics(saved, count) {}

  template <class R>
  Standardizer<R> norm(Index channel) const {
    return {statistics.mean[channel], statistics.rstd[channel]};
  }
};

// The moments that a kernel takes as it writes, for the batch norm after it. Each task sums
// d = value - guess and d^2, about a guess of its own.
class Moments {
 public:
  enum Sum { kDeviations, kSquares, kGuess, kSums };

  explicit Moments(Index channels) : channels_(channels), totals_(kTotals, channels) {}

  // Takes in a task's sums over `count` values. They are a row for each `Sum`, `pitch` apart.
  void add(Channels channels, const double* sums, Index pitch, double count) {
    const double share = 1 / count;
    each_vector<double>(channels.count, [&](Index j, auto n) FUSEDNORM_INLINE {
      const auto place = [&](Total which) { return totals_[which] + channels.first + j; };
      const auto grow = [&](Total which, Doubles by) FUSEDNORM_INLINE {
        store(place(which), load(place(which), n) + by, n);
      };
      const Doubles guess = load(sums + kGuess * pitch + j, n);
      const Doubles origin = load(place(kCount), n) == 0 ? guess : load(place(kOrigin), n);
      const Doubles d = load(sums + kDeviations * pitch + j, n), apart = guess - origin;
      store(place(kOrigin), origin, n);
      grow(kCount, splat(count));
      grow(kFirst, d + count * apart);
      grow(kSecond, load(sums + kSquares * pitch + j, n) + apart * (2 * d + count * apart));
      grow(kMisses, d * d * share);
    });
  }

  // Writes the outputs `mean`, `offset` and `variance`. If the guesses were too far off, it
  // measures `written` again.
  template <class T>
  void write(Call& call, const Array& written) const {
    using R = Real<T>;
    const Index count = channels_;
    Numbers mean(count), variance(count), lost(count);
    bool accurate = true;
    const double share = 1 / std::max(totals_[kCount][0], 1.0);  // Every channel has the same count.
    for (Index c = 0; c < count; ++c) {
      const double offset = totals_[kFirst][c] * share;
      mean[c] = totals_[kOrigin][c] + offset;
      variance[c] = std::max(totals_[kSecond][c] * share - offset * offset, 0.0);
      accurate &= !too_far_off(totals_[kMisses][c] * share, variance[c]);
    }
    if (!accurate) {
      const Tiling tiling({1, written.size() / count, count, 1, count});
      for_each_slab<R>(tiling, call.threads(), [&](Passes<R>& passes, Index) {
        refine_moments(passes, written.as<const T>(), mean.data(), variance.data());
      });
    }
    for (Index c = 0; c < count; ++c) lost[c] = Standardizer<R>{mean[c], 0}.lost();
    call.output("mean", written.real(), {count}).write(mean);
    call.output("offset", written.real(), {count}).write(lost);
    call.output("variance", written.real(), {count}).write(variance);
  }

 private:
  // The first guess is the origin, about which the first and the second powers are summed.
  enum Total { kCount, kOrigin, kFirst, kSecond, kMisses, kTotals };

  const Index channels_;
  const Scratch<double> totals_;
};
