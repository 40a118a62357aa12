// Attention that never stores its scores, after FlashAttention (Dao, 2023).
//
// Forward keeps a running peak and sum for each query as blocks of keys pass by. It saves the peak
// and the sum's inverse, from which backward makes each tile's weights again.

#include "kernels/attention/scores.inc"

// Some queries of one head, through all the keys.
template <class R>
class ForwardTask {
 public:
  static constexpr Index kQueries = 192, kRows = 4 * kTileRows, kKeys = 256;

  ForwardTask(const Attention<R>& p, Head head, Span own)
      : p_(p),
        head_(head),
        own_(own),
        keys_(p.keys.size, kKeys),
        values_(kKeys, p.values.size),
        scores_(kRows, kKeys + kMaxLanes, Fill::kNothing),
        sums_(own.size(), p.values.size) {
    for (Index i = 0; i < own.size(); ++i) {
      reaches_[i] = p.reach(head, own.begin + i);
      peaks_[i] = Attention<R>::kHidden;
      totals_[i] = 0;
    }
  }

  void run(Sequences<R> y, R* statistics) {
    for (Index first = 0; first < p_.keys.positions; first += kKeys) {
      take_in({first, std::min(first + kKeys, p_.keys.positions)});
    }
    for (Index i = 0; i < own_.size(); ++i) {
      const bool is_empty = totals_[i] == 0;
      const R inverse = is_empty ? 0 : 1 / totals_[i];
      R* to = y.at(head_, own_.begin + i);
      each_vector<R>(y.size, [&](Index j, auto n) FUSEDNORM_INLINE {
        store(to + j, load(sums_[i] + j) * (inverse * p_.boost), n);
      });
      if (!statistics) continue;
      R* saved = statistics + 2 * p_.row(head_, own_.begin + i);
      saved[0] = is_empty ? 0 : peaks_[i];
      saved[1] = inverse;
    }
  }

 private:
  void take_in(Span block) {
    const Index widest = p_.needed(reaches_, own_.size(), block), size = p_.keys.size;
    if (widest == 0) return;
    const Head shared = p_.of_keys(head_);
    keys_.fill(p_.keys.from(shared, block.begin).transposed(), size, widest, p_.scale);
    values_.fill(p_.values.from(shared, block.begin), widest, p_.values.size);
    for (Index first = 0; first < own_.size(); first += kRows) {
      const Index rows = std::min(kRows, own_.size() - first);
      const Index count = p_.needed(reaches_ + first, rows, block);
      if (count == 0) continue;
      keys_.multiply(p_.queries.from(head_, own_.begin + first), rows, size, count, scores_[0],
                     scores_.pitch(), false);
      for (Index i = 0; i < rows; ++i) weigh(scores_[i], first + i, {block.begin, block.begin + count});
      values_.multiply({scores_[0], scores_.pitch(), 1}, rows, count, p_.values.size, sums_[first],
                       sums_.pitch(), true);
    }
  }

  // Turns a query's products into weights, and brings its sums to their new peak.
  void weigh(R* scores, Index i, Span block) {
    const Index count = block.size(), query = own_.begin + i;
    if (p_.cap != 0) p_.soften(scores, count, nullptr);
    p_.mask(scores, head_, query, reaches_[i], block);
    Vec<R> highest = splat(peaks_[i]);
    for (Index j = 0; j < count; j += kLanes<R>) {
      highest = load(scores + j) > highest ? load(scores + j) : highest;
    }
    const R peak = max_lanes<R>(&highest), origin = peak == Attention<R>::kHidden ? 0 : peak;
    Vec<R> total{};
    for (Index j = 0; j < count; j += kLanes<R>) {
      const Vec<R> weights = p_.weight(load(scores + j), origin);
      total += weights;
      store(scores + j, weights);
    }
    if (p_.kept.data) {
      const Flag* kept = p_.kept.at(head_, query, block.begin);
      each_vector<R>(count, [&](Index j, auto n) FUSEDNORM_INLINE {
        store(scores + j, load_flags<R>(kept + j, n) != 0 ? load(scores + j) : Vec<R>{});
      });
    }
    if (peak != peaks_[i] && totals_[i] != 0) {
      const Vec<R> shrink = p_.weight(splat(peaks_[i]), peak);
      totals_[i] *= shrink[0];
      for (Index j = 0; j < p_.values.size; j += kLanes<R>) {
        store(sums_[i] + j, load(sums_[i] + j) * shrink);
      }
    }
    peaks_[i] = peak;
    totals_[i] += sum_lanes<R>(&total);
  }

  const Attention<R>& p_;
  const Head head_;
  const Span own_;
  Operand<R> keys_, values_;
  const Scratch<R> scores_, sums_;
  Reach reaches_[kQueries];
  R peaks_[kQueries], totals_[kQueries];
};

template <class R>
struct Gradients {
  Sequences<const R> y, dy;
  const R* statistics;
  Sequences<R> dquery, dkey, dvalue;  // All or none are absent.
  PerScore<R> dscores;
};

// What the backward pass needs of each query, by its `Attention::row`.
template <class R>
struct QueryFacts {
  std::vector<Reach> reaches;
  std::vector<R> dots;  // y . dy
};

// Every `step`-th of some things, from the `first` on. Under a causal mask the work of a block
// depends on its place, and dealing the blocks out in turn evens that out.
struct Dealt {
  Index first, step;
};

// Some blocks of one head's keys, through some tiles of the queries that read that head.
// With w for the weights, dscore = w * (dw - the sum over the keys of w * dw). That sum is y . dy.
template <class R>
class BackwardTask {
 public:
  static constexpr Index kRows = 10 * kTileRows + 4, kKeys = 128;

  // The first task to come to a tile, or to a block, finds nothing there to add to.
  BackwardTask(const Attention<R>& p, const Gradients<R>& g, QueryFacts<R>& facts, Head shared,
               Dealt tiles, bool is_first)
      : p_(p),
        g_(g),
        facts_(facts),
        shared_(shared),
        tiles_(tiles),
        is_first_(is_first),
        keys_across_(p.keys.size, kKeys),
        values_across_(p.values.size, kKeys),
        keys_(kKeys, p.keys.size),
        queries_(kRows, p.keys.size),
        dys_(kRows, p.values.size),
        weights_(kRows, kKeys + kMaxLanes, Fill::kNothing),
        dscores_(kRows, kKeys + kMaxLanes, Fill::kNothing),
        slopes_(1, kKeys),
        dkey_(kKeys, p.keys.size, Fill::kNothing),
        dvalue_(kKeys, p.values.size, Fill::kNothing) {
    if (is_first) each_tile([&](Head head, Span rows) { prepare(head, rows); });
  }

  static Index tiles_of(const Attention<R>& p) {
    return p.group() * ceil_div(p.queries.positions, kRows);
  }

  void take_in(Span block) {
    const Index size = p_.keys.size;
    const Matrix<R> keys = p_.keys.from(shared_, block.begin);
    keys_across_.fill(keys.transposed(), size, block.size(), p_.scale);
    keys_.fill(keys, block.size(), size, p_.scale);
    values_across_.fill(p_.values.from(shared_, block.begin).transposed(), p_.values.size,
                        block.size());
    dkey_.clear();
    dvalue_.clear();
    each_tile([&](Head head, Span rows) {
      const Index count = p_.needed(&facts_.reaches[p_.row(head, rows.begin)], rows.size(), block);
      if (count > 0) run_tile(head, rows, {block.begin, block.begin + count});
    });
    for (Index i = 0; g_.dquery.data && i < block.size(); ++i) {
      add(dkey_[i], p_.scale, size, g_.dkey.at(shared_, block.begin + i));
      add(dvalue_[i], 1, p_.values.size, g_.dvalue.at(shared_, block.begin + i));
    }
  }

 private:
  template <class Visit>
  void each_tile(const Visit& visit) const {
    const Index length = p_.queries.positions, per_head = ceil_div(length, kRows);
    for (Index tile = tiles_.first; tile < tiles_of(p_); tile += tiles_.step) {
      const Head head{shared_.sample, shared_.index * p_.group() + tile / per_head};
      const Index first = tile % per_head * kRows;
      visit(head, Span{first, std::min(first + kRows, length)});
    }
  }

  void prepare(Head head, Span rows) const {
    for (Index query = rows.begin; query < rows.end; ++query) {
      const R *y = g_.y.at(head, query), *dy = g_.dy.at(head, query);
      Vec<R> dot{};
      each_vector<R>(g_.y.size, [&](Index j, auto n) FUSEDNORM_INLINE {
        dot += load(y + j, n) * load(dy + j, n);
      });
      facts_.dots[p_.row(head, query)] = sum_lanes<R>(&dot);
      facts_.reaches[p_.row(head, query)] = p_.reach(head, query);
      if (g_.dquery.data) std::fill_n(g_.dquery.at(head, query), g_.dquery.size, 0);
    }
  }

  void add(const R* from, R factor, Index size, R* to) const {
    each_vector<R>(size, [&](Index j, auto n) FUSEDNORM_INLINE {
      store(to + j, load(from + j) * factor + (is_first_ ? Vec<R>{} : load(to + j, n)), n);
    });
  }

  void run_tile(Head head, Span rows, Span block) {
    const Index height = rows.size(), count = block.size(), pitch = weights_.pitch();
    const Index size = p_.keys.size, value_size = p_.values.size;
    const Matrix<R> queries = p_.queries.from(head, rows.begin);
    const Matrix<R> dys = g_.dy.from(head, rows.begin);
    keys_across_.multiply(queries, height, size, count, weights_[0], pitch, false);
    values_across_.multiply(dys, height, value_size, count, dscores_[0], pitch, false);
    for (Index i = 0; i < height; ++i) {
      go_back(weights_[i], dscores_[i], head, rows.begin + i, block);
    }
    if (!g_.dquery.data) return;
    const Matrix<R> weights{weights_[0], pitch, 1}, dscores{dscores_[0], pitch, 1};
    dys_.fill(dys, height, value_size);
    dys_.multiply(weights.transposed(), count, height, value_size, dvalue_[0], dvalue_.pitch(), true);
    queries_.fill(queries, height, size);
    queries_.multiply(dscores.transposed(), count, height, size, dkey_[0], dkey_.pitch(), true);
    keys_.multiply(dscores, height, count, size, g_.dquery.at(head, rows.begin),
                   g_.dquery.pitch(), true);
  }

  // Turns a query's products into its weights, and the weights' gradients into the products'.
  void go_back(R* weights, R* dscores, Head head, Index query, Span block) const {
    const Index count = block.size(), row = p_.row(head, query);
    const Reach& reach = facts_.reaches[row];
    const R* saved = g_.statistics + 2 * row;
    const R peak = saved[0], inverse = saved[1], dot = facts_.dots[row], boost = p_.boost;
    if (p_.cap != 0) p_.soften(weights, count, slopes_[0]);
    p_.mask(weights, head, query, reach, block);
    const Flag* kept = p_.kept.data ? p_.kept.at(head, query, block.begin) : nullptr;
    each_vector<R>(count, [&](Index j, auto n) FUSEDNORM_INLINE {
      const Vec<R> whole = p_.weight(load(weights + j), peak) * inverse;
      Vec<R> used = whole;
      if (kept) used = load_flags<R>(kept + j, n) != 0 ? whole * boost : Vec<R>{};
      store(weights + j, used);
      store(dscores + j, used * load(dscores + j, n) - whole * dot);
    });
    if (reach.is_even) std::fill_n(dscores, count, 0);
    if (g_.dscores.data) copy(dscores, count, g_.dscores.at(head, query, block.begin));
    for (Index j = 0; p_.cap != 0 && j < count; j += kLanes<R>) {
      store(dscores + j, load(dscores + j) * load(slopes_[0] + j));
    }
  }

  const Attention<R>& p_;
  const Gradients<R>& g_;
  QueryFacts<R>& facts_;
  const Head shared_;
  const Dealt tiles_;
  const bool is_first_;
  Operand<R> keys_across_, values_across_, keys_, queries_, dys_;
  Scratch<R> weights_, dscores_, slopes_, dkey_, dvalue_;
};

// Calls body(the problem, the three inputs).
template <class Body>
void with_attention(Call& call, const Body& body) {
  const Array q = call.input("query"), k = call.input("key"), v = call.input("value");
  require(q.dtype == q.real() && k.dtype == q.dtype && v.dtype == q.dtype,
          "`query`, `key` and `value` must all be float32, or all float64.");
  require(q.shape.size() == 4 && k.shape.size() == 4 && v.shape.size() == 4,
          "`query`, `key` and `value` must have rank 4.");
  require(k.shape[0] == q.shape[0] && k.shape[3] == q.shape[3] && k.shape[2] > 0 &&
              q.shape[2] % k.shape[2] == 0 && std::equal(&k.shape[0], &k.shape[3], &v.shape[0]),
          "The shapes of `query`, `key` and `value` do not fit each other.");
  require(q.shape[2] > 0 && q.shape[3] > 0 && v.shape[3] > 0, "A head must not be empty.");
  with_real(q.dtype, [&](auto r) { body(Attention<decltype(r)>(call, q, k, v), q, k, v); });
}

template <class R>
void run_forward(Call& call, const Attention<R>& p, DType real) {
  require(call.wants("y"), "`y` is needed.");
  const Array y = call.output("y", real, p.output_shape);
  const Array statistics = call.output("statistics", real, p.statistics_shape);
  if (y.size() == 0) return;
  const Index heads = p.samples * p.queries.heads, length = p.queries.positions;
  const Index for_threads = std::min(ceil_div(kEnoughTasks, heads), length / 48);
  const Index parts = std::max(ceil_div(length, ForwardTask<R>::kQueries), for_threads);
  parallel_for(heads * parts, p.threads(call), Order::kForward, [&](Index task) {
    const Head head{task / parts / p.queries.heads, task / parts % p.queries.heads};
    const Share own(length, task % parts, parts);
    ForwardTask<R>(p, head, {own.begin, own.end}).run(Sequences<R>(y), statistics.as<R>());
  });
}

// Where heads are few, each one's keys and queries are both dealt into parts. In each round, every
// part of the keys meets another part of the queries. So no two tasks add to the same gradient at
// once, and the order of each sum goes by the shapes alone.
template <class R>
void run_backward(Call& call, const Attention<R>& p, const Array& q, const Array& k, const Array& v) {
  constexpr Index kKeys = BackwardTask<R>::kKeys;
  const DType real = q.dtype;
  const Array y = call.input("y", real, p.output_shape), dy = call.input("dy", real, y.shape);
  const Array statistics = call.input("statistics", real, p.statistics_shape);
  const Array dquery = call.output("dquery", real, q.shape);
  const Array dkey = call.output("dkey", real, k.shape);
  const Array dvalue = call.output("dvalue", real, v.shape);
  const Array dscores = call.output("dscores", real, p.score_shape);
  require(bool(dquery) == bool(dkey) && bool(dkey) == bool(dvalue),
          "`dquery`, `dkey` and `dvalue` go together.");
  for (const Array* cleared : {&dscores, &dquery, &dkey, &dvalue}) {
    const bool is_unreached = cleared == &dscores || q.size() == 0 || k.size() == 0;
    if (*cleared && is_unreached) std::fill_n(cleared->as<R>(), cleared->size(), 0);
  }
  if (q.size() == 0 || k.size() == 0) return;

  const Index heads = p.samples * p.keys.heads, blocks = ceil_div(p.keys.positions, kKeys);
  // A task rearranges each of its keys, which a few tiles of queries repay.
  const Index repaid = std::max<Index>(BackwardTask<R>::tiles_of(p) / 4, 1);
  const Index parts = std::min({ceil_div(kEnoughTasks, heads), blocks, repaid});
  const Gradients<R> g{Sequences<const R>(y), Sequences<const R>(dy), statistics.as<R>(),
                       {dquery.as<R>(), q.shape}, {dkey.as<R>(), k.shape}, {dvalue.as<R>(), v.shape},
                       {dscores, p.score_shape}};
  const Index rows = q.size() / p.queries.size;
  QueryFacts<R> facts{std::vector<Reach>(rows), std::vector<R>(rows)};
  for (Index round = 0; round < parts; ++round) {
    parallel_for(heads * parts, p.threads(call), Order::kForward, [&](Index task) {
      const Head head{task / parts / p.keys.heads, task / parts % p.keys.heads};
      const Index part = task % parts;
      BackwardTask<R> work(p, g, facts, head, {(part + round) % parts, parts}, round == 0);
      for (Index block = part; block < blocks; block += parts) {
        work.take_in({block * kKeys, std::min((block + 1) * kKeys, p.keys.positions)});
      }
    });
  }
}

inline void attention_forward(Call& call) {
  with_attention(call, [&](const auto& p, const Array& q, const Array&, const Array&) {
    run_forward(call, p, q.dtype);
  });
}

// `dscores` is the gradient at the bias, before it is summed over the axes that it broadcasts on.
inline void attention_backward(Call& call) {
  with_attention(call, [&](const auto& p, const auto&... inputs) { run_backward(call, p, inputs...); });
}

constexpr Kernel kKernels[] = {
    {"attention_forward", attention_forward},
    {"attention_backward", attention_backward},
};
