// An optimizer's step on all of its variables, in one pass. ops/update/formulas.py has the rules.
//
// Variable i is `weight{i}`, with any of the slots `first{i}`, `second{i}` and `third{i}`. Its
// gradient is `gradient{i}`. With `rows{i}`, that has one row for each of those indices.

struct UpdateRule {
  enum Kind { kSgd, kAdam, kRmsProp } kind;
  // `momentum` is Adam's beta_1, and `decay` is its beta_2 or RMSprop's rho.
  float momentum, decay, rest_of_momentum, rest_of_decay, epsilon, rate, step_size;
  bool nesterov;

  explicit UpdateRule(Call& call)
      : kind(static_cast<Kind>(call.integer("kind", 0, kRmsProp))),
        momentum(call.number("momentum")),
        decay(call.number("decay")),
        rest_of_momentum(1 - call.number("momentum")),
        rest_of_decay(1 - call.number("decay")),
        epsilon(call.number("epsilon")),
        rate(*call.input("learning_rate", DType::kFloat32, {}).as<float>()),
        nesterov(call.flag("nesterov")) {
    const Array iterations = call.input("iterations");
    require(iterations.size() == 1, "`iterations` must be one number.");
    const float step = iterations.integer_at(0) + 1.0;
    step_size = rate * std::sqrt(1 - std::pow(decay, step)) / (1 - std::pow(momentum, step));
  }
};

// Some values of one variable, with the same values of its slots. An absent slot is null.
struct Stretch {
  float *weight, *first, *second, *third;
  const float *gradient, *squares;  // Without `squares`, they are the gradient's own.
  float weight_decay;
  Index count;
};

template <UpdateRule::Kind kKind>
void update_stretch(const UpdateRule r, const Stretch s) {
  each_vector<float>(s.count, [=](Index j, auto n) FUSEDNORM_INLINE {
    const Cursor at{j, 512, n};
    const auto change = [=](float* slot, auto rule) FUSEDNORM_INLINE {
      const Floats next = rule(at.read(slot));
      store(slot + j, next, n);
      return next;
    };
    const Floats g = at.read(s.gradient), g2 = s.squares ? load(s.squares + j, n) : g * g;
    Floats step;
    if constexpr (kKind == UpdateRule::kSgd) {
      step = g * r.rate;
      if (s.first) {
        const Floats m = change(s.first, [&](Floats m) FUSEDNORM_INLINE { return m * r.momentum - step; });
        step = r.nesterov ? step - m * r.momentum : -m;
      }
    } else if constexpr (kKind == UpdateRule::kAdam) {
      const Floats m = change(s.first, [&](Floats m) FUSEDNORM_INLINE {
        return m + (g - m) * r.rest_of_momentum;
      });
      Floats v = change(s.second, [&](Floats v) FUSEDNORM_INLINE { return v + (g2 - v) * r.rest_of_decay; });
      if (s.third) v = change(s.third, [&](Floats most) FUSEDNORM_INLINE { return most > v ? most : v; });
      step = m * r.step_size / (sqrt(v) + r.epsilon);
    } else {
      const auto average_of = [&](Floats value) FUSEDNORM_INLINE {
        return [=](Floats old) FUSEDNORM_INLINE { return old * r.decay + value * r.rest_of_decay; };
      };
      Floats variance = change(s.second, average_of(g2));
      if (s.third) {
        const Floats mean = change(s.third, average_of(g));
        variance -= mean * mean;
      }
      step = g * r.rate / sqrt(variance + r.epsilon);
      if (s.first) step = change(s.first, [&](Floats m) FUSEDNORM_INLINE { return m * r.momentum + step; });
    }
    change(s.weight, [&](Floats w) FUSEDNORM_INLINE {
      return (s.weight_decay != 0 ? w - w * s.weight_decay * r.rate : w) - step;
    });
  });
}

// A variable, cut into stretches. Where its gradient comes as rows, a stretch is some whole rows.
class Trained {
 public:
  Trained(Call& call, const UpdateRule& rule, const std::string& number)
      : weight_(call.variable("weight" + number, DType::kFloat32)),
        gradient_(call.optional("gradient" + number, DType::kFloat32)),
        weight_decay_(call.number("weight_decay" + number)),
        squares_each_row_(call.flag("squares_each_row")) {
    require(weight_ && gradient_, "Each variable needs its weight and its gradient.");
    int index = 0;
    for (const char* name : {"first", "second", "third"}) {
      const Array slot = call.variable(name + number, DType::kFloat32);
      require(!slot || slot.shape == weight_.shape, "A slot must have its variable's shape.");
      slots_[index++] = slot.as<float>();
    }
    require((slots_[0] || rule.kind != UpdateRule::kAdam) && (slots_[1] || rule.kind == UpdateRule::kSgd),
            "A slot is missing.");
    if (call.has("rows" + number)) sort_rows(call.input("rows" + number));
    else require(gradient_.shape == weight_.shape, "A gradient must have its variable's shape.");
  }

  Index size() const { return weight_.size(); }
  Index stretches() const { return ceil_div(size(), length_); }

  void update(const UpdateRule& rule, Index index) const {
    const Index begin = index * length_, count = std::min(length_, size() - begin);
    const auto slot = [&](int i) { return slots_[i] ? slots_[i] + begin : nullptr; };
    Stretch s{weight_.as<float>() + begin, slot(0), slot(1), slot(2), nullptr, nullptr, weight_decay_, count};
    const Scratch<float> sums(width_ ? 1 + squares_each_row_ : 0, count);
    s.gradient = width_ ? sums[0] : gradient_.as<float>() + begin;
    if (width_) add_rows(index, sums);
    if (width_ && squares_each_row_) s.squares = sums[1];
    if (rule.kind == UpdateRule::kSgd) update_stretch<UpdateRule::kSgd>(rule, s);
    else if (rule.kind == UpdateRule::kAdam) update_stretch<UpdateRule::kAdam>(rule, s);
    else update_stretch<UpdateRule::kRmsProp>(rule, s);
  }

 private:
  static constexpr Index kLength = 4096;

  // By the stretch that each belongs to, and else in their order. A negative index counts from the
  // end, and one out of range has no gradient, as in the lookup.
  void sort_rows(const Array& indices) {
    const Index count = indices.size();
    require(weight_.shape.size() == 2 && size() > 0 && gradient_.shape == Shape{count, weight_.shape[1]},
            "A gradient must have a row for each index.");
    const Index height = weight_.shape[0];
    width_ = weight_.shape[1];
    const Index rows_each = std::max<Index>(kLength / width_, 1);
    length_ = rows_each * width_;
    rows_.resize(count), starts_.resize(stretches() + 2), sorted_.resize(count);
    for (Index i = 0; i < count; ++i) {
      const Index row = indices.integer_at(i);
      rows_[i] = row < -height || row >= height ? -1 : row < 0 ? row + height : row;
      if (rows_[i] >= 0) ++starts_[rows_[i] / rows_each + 2];
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (Index i = 0; i < count; ++i) {
      if (rows_[i] >= 0) sorted_[starts_[rows_[i] / rows_each + 1]++] = i;
    }
  }

  void add_rows(Index index, const Scratch<float>& sums) const {
    for (Index i = starts_[index]; i < starts_[index + 1]; ++i) {
      const float* row = gradient_.as<float>() + sorted_[i] * width_;
      const Index place = rows_[sorted_[i]] * width_ - index * length_;
      each_vector<float>(width_, [&](Index j, auto n) FUSEDNORM_INLINE {
        const Floats g = load(row + j, n);
        store(sums[0] + place + j, load(sums[0] + place + j, n) + g, n);
        if (squares_each_row_) store(sums[1] + place + j, load(sums[1] + place + j, n) + g * g, n);
      });
    }
  }

  const Array weight_, gradient_;
  float* slots_[3];
  const float weight_decay_;
  const bool squares_each_row_;
  Index length_ = kLength, width_ = 0;  // It has a width only if its gradient comes as rows.
  std::vector<Index> rows_, starts_, sorted_;
};

// Everything is checked before the first value changes.
inline void update(Call& call) {
  const UpdateRule rule(call);
  std::vector<Trained> variables;
  std::vector<Index> ends;  // Of each one's stretches, counted over all.
  Index values = 0;
  for (Index i = 0, count = call.integer("count", 1, 1 << 24); i < count; ++i) {
    const Trained& variable = variables.emplace_back(call, rule, std::to_string(i));
    ends.push_back((i ? ends.back() : 0) + variable.stretches());
    values += variable.size();
  }
  const int threads = threads_worth_waking(2 * values, call.threads());
  parallel_for(ends.back(), threads, Order::kForward, [&](Index stretch) {
    const Index i = std::upper_bound(ends.begin(), ends.end(), stretch) - ends.begin();
    variables[i].update(rule, stretch - (i ? ends[i - 1] : 0));
  });
}

constexpr Kernel kKernels[] = {
    {"update", update},
};
