// What both passes of attention share: their operands, and how a tile of scores is made.

// One head of one sample.
struct Head {
  Index sample, index;
};

// A tensor of shape (samples, positions, heads, size).
template <class T>
struct Sequences {
  T* data;
  Index positions, heads, size;

  explicit Sequences(const Array& a) : Sequences(a.as<T>(), a.shape) {}
  Sequences(T* first, const Shape& shape)
      : data(first), positions(shape[1]), heads(shape[2]), size(shape[3]) {}

  Index pitch() const { return heads * size; }
  T* at(Head head, Index position) const {
    return data + (head.sample * positions + position) * pitch() + head.index * size;
  }
  Matrix<std::remove_const_t<T>> from(Head head, Index position) const {
    return {at(head, position), pitch(), 1};
  }
};

// A tensor that broadcasts to (samples, heads, queries, keys). It may be absent.
template <class T>
struct PerScore {
  T* data = nullptr;
  Index steps[4] = {};

  PerScore(const Array& array, const Shape& full) {
    if (!array) return;
    require(array.shape.size() == 4, "A mask or a bias must have rank 4.");
    data = array.as<T>();
    for (Index axis = 3, step = 1; axis >= 0; step *= array.shape[axis--]) {
      require(array.shape[axis] == full[axis] || array.shape[axis] == 1,
              "A mask or a bias must broadcast to (batch, heads, queries, keys).");
      steps[axis] = array.shape[axis] == full[axis] ? step : 0;
    }
  }

  bool varies_by_key() const { return steps[3] != 0; }
  T* at(Head head, Index query, Index key) const {
    return data + head.sample * steps[0] + head.index * steps[1] + query * steps[2] + key * steps[3];
  }
};

// Some queries, or some keys.
struct Span {
  Index begin, end;

  Index size() const { return std::max<Index>(end - begin, 0); }
};

// What one query attends to.
struct Reach {
  Span keys;     // From the first that it sees to the last.
  bool is_even;  // It sees none, and so takes the mean of all the values.
};

// A whole right operand, in memory that can be filled again with a smaller one.
template <class R>
class Operand {
 public:
  Operand(Index depth, Index width) : panels_(depth, width) {}

  void fill(Matrix<R> from, Index depth, Index width, R factor = 1) {
    for (Index i = 0; i * kPanel<R> < width; ++i) {
      const Panel<R> panel = part(i, depth, width);
      panel.fill(from.at(0, i * kPanel<R>));
      const Index size = factor == 1 ? 0 : depth * round_up(panel.width, kLanes<R>);
      for (Index j = 0; j < size; j += kLanes<R>) store(panel.data + j, load(panel.data + j) * factor);
    }
    width_ = width;
  }

  // product (+)= left @ this, over its first `depth` rows, for at least `columns` of its columns.
  void multiply(Matrix<R> left, Index rows, Index depth, Index columns, R* product, Index pitch,
                bool add) const {
    for (Index i = 0; i * kPanel<R> < columns; ++i) {
      part(i, depth, width_).multiply(left, rows, product + i * kPanel<R>, pitch, add);
    }
  }

 private:
  Panel<R> part(Index i, Index depth, Index width) const {
    return {panels_[i].data, depth, std::min(kPanel<R>, width - i * kPanel<R>)};
  }

  Panels<R> panels_;
  Index width_ = 0;
};

template <class R>
class Attention {
 public:
  static constexpr R kHidden = -std::numeric_limits<R>::infinity();

  Attention(Call& call, const Array& q, const Array& k, const Array& v)
      : samples(q.shape[0]),
        queries(q),
        keys(k),
        values(v),
        score_shape{samples, queries.heads, queries.positions, keys.positions},
        output_shape{samples, queries.positions, queries.heads, values.size},
        statistics_shape{samples, queries.heads, queries.positions, 2},
        scale(call.number("scale")),
        cap(call.number("cap")),
        boost(1 / (1 - call.number("rate"))),
        kept(call.optional("kept", DType::kBool, score_shape), score_shape),
        mask_(call.optional("mask", DType::kBool), score_shape),
        bias_(call.optional("bias", q.dtype), score_shape),
        is_causal_(call.flag("causal")),
        averages_(call.flag("averages")) {}

  Index group() const { return queries.heads / keys.heads; }
  Head of_keys(Head head) const { return {head.sample, head.index / group()}; }
  Index row(Head head, Index query) const {
    return (head.sample * queries.heads + head.index) * queries.positions + query;
  }

  int threads(const Call& call) const {
    const double scores = double(samples) * queries.heads * queries.positions * keys.positions;
    return threads_worth_waking(std::min(scores * (queries.size + 16) / 8, 1e15), call.threads());
  }

  Reach reach(Head head, Index query) const {
    Span seen{0, is_causal_ ? std::min(query + 1, keys.positions) : keys.positions};
    if (mask_.data && seen.size() > 0) {
      const Flag* flags = mask_.at(head, query, 0);
      if (mask_.varies_by_key()) seen = trimmed(flags, seen);
      else if (!*flags) seen.end = 0;
    }
    if (seen.size() == 0 && averages_) return {{0, keys.positions}, true};
    return {seen, false};
  }

  // How many of a block's keys these queries need: none, or all up to the last that one sees.
  static Index needed(const Reach* reaches, Index count, Span block) {
    Index most = 0;
    for (Index i = 0; i < count; ++i) {
      const Span seen = reaches[i].keys;
      if (seen.begin >= block.end) continue;
      most = std::max(most, std::min(seen.end, block.end) - block.begin);
    }
    return most;
  }

  // Caps a query's scaled products. `slopes` may be null.
  void soften(R* scores, Index count, R* slopes) const {
    for (Index j = 0; j < count; j += kLanes<R>) {
      const Vec<R> t = tanh(load(scores + j) / cap);
      store(scores + j, t * cap);
      if (slopes) store(slopes + j, 1 - t * t);
    }
  }

  // Adds the bias, and hides the keys that the query does not see, up to a whole vector.
  void mask(R* scores, Head head, Index query, const Reach& reach, Span block) const {
    const Index seen = Span{block.begin, std::min(reach.keys.end, block.end)}.size();
    if (reach.is_even) {
      std::fill_n(scores, seen, 0);
    } else {
      if (bias_.data) {
        const R* bias = bias_.at(head, query, block.begin);
        each_vector<R>(seen, [&](Index j, auto n) FUSEDNORM_INLINE {
          const Vec<R> added = bias_.varies_by_key() ? load(bias + j, n) : splat(*bias);
          store(scores + j, load(scores + j) + added);
        });
      }
      if (mask_.data && mask_.varies_by_key()) {
        const Flag* flags = mask_.at(head, query, block.begin);
        each_vector<R>(seen, [&](Index j, auto n) FUSEDNORM_INLINE {
          store(scores + j, load_flags<R>(flags + j, n) != 0 ? load(scores + j) : splat(kHidden));
        });
      }
    }
    std::fill(scores + seen, scores + round_up(block.size(), kLanes<R>), kHidden);
  }

  // exp(score - peak). One too small to count is zero, since subnormal numbers are slow.
  FUSEDNORM_INLINE static Vec<R> weight(Vec<R> score, R peak) {
    constexpr R kNegligible = sizeof(R) == 4 ? -50 : -500;
    const Vec<R> below = score - peak;
    return below < kNegligible ? Vec<R>{} : exp(below);
  }

  const Index samples;
  const Sequences<const R> queries, keys, values;
  const Shape score_shape, output_shape, statistics_shape;
  const R scale, cap, boost;  // `boost` makes up for what dropout drops.
  const PerScore<const Flag> kept;

 private:
  static Span trimmed(const Flag* flags, Span span) {
    const auto are_clear = [&](Index at) { return !load_bits<std::uint64_t>(flags + at, Full{}); };
    while (span.size() >= 8 && are_clear(span.end - 8)) span.end -= 8;
    while (span.size() > 0 && !flags[span.end - 1]) --span.end;
    while (span.size() >= 8 && are_clear(span.begin)) span.begin += 8;
    return span;
  }

  const PerScore<const Flag> mask_;
  const PerScore<const R> bias_;
  const bool is_causal_, averages_;
};
