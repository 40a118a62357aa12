// One direction of an LSTM, a GRU or a simple RNN. ops/recurrent/formulas.py has the cells.
//
// The products with the inputs, and the weights' gradients, are left to the convolution's kernels.
// The product with the state goes step by step, in blocks of some sequences by one panel of units.

#include "kernels/recurrent/lstm_cell.inc"
#include "kernels/recurrent/gates.inc"

struct Recurrence {
  enum Mode { kLstm, kGru, kTanh, kRelu } mode;
  bool reverse;
  bool cudnn_layout;  // The matrices are transposed, and a GRU's gates go r, z, n, not z, r, n.
  Index batch, steps, units, threads;

  // `sequences` is any tensor of shape (batch, steps, something).
  Recurrence(const Call& call, const Array& sequences)
      : mode(static_cast<Mode>(call.integer("mode", 0, kRelu))),
        reverse(call.flag("reverse")),
        cudnn_layout(call.flag("cudnn_layout")),
        units(call.integer("units", 1, 1 << 24)),
        threads(call.threads()) {
    require(sequences.dtype == sequences.real(), "Expected float32 or float64.");
    require(sequences.shape.size() == 3, "Expected a shape (batch, steps, features).");
    batch = sequences.shape[0], steps = sequences.shape[1];
    require(product(sequences.shape, 0, 2) < Index{1} << 36, "There are too many steps.");
  }

  Index gates() const { return mode == kLstm ? 4 : mode == kGru ? 3 : 1; }
  Index width() const { return gates() * units; }
  // A GRU keeps the state's side of n as a fourth block, since the reset gate scales it.
  Index kept() const { return mode == kGru ? 4 * units : width(); }
  Index time(Index step) const { return reverse ? steps - 1 - step : step; }

  Shape state_shape() const { return {batch, units}; }
  Shape sequence_shape() const { return {batch, steps, units}; }
  Shape products_shape() const { return {batch, steps, width()}; }
  Shape gates_shape() const { return {batch, steps, kept()}; }
  Shape weight_shape() const { return cudnn_layout ? Shape{width(), units} : Shape{units, width()}; }
  Shape bias_shape() const { return mode == kGru ? Shape{2, width()} : Shape{width()}; }

  // Calls visit(turn, sequences, panel) so that each turn ends before the next one starts.
  //
  // Threads that take whole sequences never wait for each other, but each reads all the weights
  // at every turn. Where those are large and the sequences few, they share the panels instead.
  // Either way the panels go back and forth, to begin with those that are still in the cache.
  template <class R, class Visit>
  void for_each_block(Index turns, const Visit& visit) const {
    const Index panels = ceil_div(units, kPanel<R>), weights = units * width();
    const int workers = threads_worth_waking(batch * steps * (weights / 8 + 8 * width()), threads);
    const bool few = batch < workers || (batch < 8 * workers && weights * sizeof(R) > 1 << 19);
    const auto order = [](Index turn) { return turn % 2 ? Order::kBackward : Order::kForward; };
    if (few && panels > 1 && batch * weights >= 1 << 17) {
      for (Index turn = 0; turn < turns; ++turn) {
        parallel_for(panels, workers, order(turn),
                     [&](Index panel) { visit(turn, Share(batch, 0, 1), panel); });
      }
      return;
    }
    const Index groups = std::min(batch, round_up(ceil_div(batch, 48), workers));
    parallel_for(groups, workers, Order::kForward, [&](Index group) {
      for (Index turn = 0; turn < turns; ++turn) {
        parallel_for(panels, 1, order(turn),
                     [&](Index panel) { visit(turn, Share(batch, group, groups), panel); });
      }
    });
  }

  // `panels` of each gate in turn, or for the backward pass, of all of them transposed.
  template <class R>
  std::vector<Panels<R>> pack(const Array& recurrent_kernel, bool backward) const {
    const R* data = recurrent_kernel.as<R>();
    const Matrix<R> matrix = cudnn_layout ? Matrix<R>{data, 1, units} : Matrix<R>{data, width(), 1};
    std::vector<Panels<R>> packed;
    for (Index gate = 0; gate < (backward ? 1 : gates()); ++gate) {
      packed.emplace_back(backward ? width() : units, units);
    }
    const int workers = threads_worth_waking(units * width(), threads);
    parallel_for(packed[0].count(), workers, Order::kForward, [&](Index panel) {
      const Index first = panel * kPanel<R>;
      for (std::size_t gate = 0; gate < packed.size(); ++gate) {
        packed[gate][panel].fill(backward ? matrix.transposed().at(0, first)
                                          : matrix.at(0, gate * units + first));
      }
    });
    return packed;
  }
};

// Two copies of a state of shape (batch, units): a turn reads one, and writes the other.
template <class R>
class States {
 public:
  States(Index batch, Index width) : batch_(batch), width_(width), rows_(2 * batch, width + 1) {}

  R* at(Index turn, Index sequence) const { return rows_[turn % 2 * batch_ + sequence]; }
  Matrix<R> from(Index turn, Index sequence) const {
    return {at(turn, sequence), rows_.pitch(), 1};
  }

  void read(const Array& tensor) const {
    for (Index i = 0; tensor && i < batch_; ++i)
      copy(tensor.as<R>() + i * width_, width_, at(0, i));
  }
  void write(Index turn, const Array& tensor) const {
    for (Index i = 0; tensor && i < batch_; ++i) {
      copy(at(turn, i), width_, tensor.as<R>() + i * width_);
    }
  }

 private:
  Index batch_, width_;
  Scratch<R> rows_;  // A little wider, so that rows of 2^n bytes do not evict each other.
};

template <class R>
struct RecurrentForward {
  static constexpr Index kRows = 8 * kTileRows;
  const Recurrence r;
  const bool* mask;
  const R* bias;  // (2, width): the input's side, then the state's.
  const R* projected;
  R *gates, *y, *h_before, *c_before;
  const std::vector<Panels<R>>& weights;
  const States<R>&h, &c;

  void block(Index turn, Share sequences, Index panel) const {
    alignas(64) R products[kRows][4 * kPanel<R>];
    for (Index first = sequences.begin; first < sequences.end; first += kRows) {
      const Index count = std::min(kRows, sequences.end - first);
      for (Index gate = 0; gate < r.gates(); ++gate) {
        weights[gate][panel].multiply(h.from(turn, first), count, products[0] + gate * kPanel<R>,
                                      4 * kPanel<R>, false);
      }
      for (Index i = 0; i < count; ++i) step(*this, turn, first + i, panel, products[i]);
    }
  }

  // A masked step hands its states on unchanged.
  FUSEDNORM_INLINE static void step(const RecurrentForward p, Index turn, Index sequence,
                                    Index panel, const R* products) {
    const Recurrence& r = p.r;
    const Index units = r.units, first = panel * kPanel<R>;
    const Index at = sequence * r.steps + r.time(turn), ahead = r.reverse ? -1 : 1;
    const R* projected = p.projected + at * r.width();
    const R *h_old = p.h.at(turn, sequence), *c_old = p.c.at(turn, sequence);
    R *h_new = p.h.at(turn + 1, sequence), *c_new = p.c.at(turn + 1, sequence);
    const bool live = !p.mask || p.mask[at];
    each_vector<R>(std::min(kPanel<R>, units - first), [&](Index lane, auto n) FUSEDNORM_INLINE {
      const Index j = first + lane;
      const auto from_input = [&](Index gate) FUSEDNORM_INLINE {
        prefetch(projected, ahead * r.width() + gate * units + j);
        return load(projected + gate * units + j, n) + load(p.bias + gate * units + j, n);
      };
      const auto from_state = [&](Index gate) FUSEDNORM_INLINE {
        return load(products + gate * kPanel<R> + lane, n);
      };
      const auto keep = [&](Index gate, Vec<R> value) FUSEDNORM_INLINE {
        if (!p.gates) return value;
        prefetch(p.gates, (at + ahead) * r.kept() + gate * units + j);
        store(p.gates + at * r.kept() + gate * units + j, value, n);
        return value;
      };
      const auto record = [&](R* sequences, Vec<R> value) FUSEDNORM_INLINE {
        if (!sequences) return;
        prefetch(sequences, (at + ahead) * units + j);
        store(sequences + at * units + j, value, n);
      };
      Vec<R> h = load(h_old + j), c = load(c_old + j);
      record(p.h_before, h);
      record(p.c_before, c);
      if (live && r.mode == Recurrence::kLstm) {
        const auto cell = LstmCell<Vec<R>>::of([&](Index gate) FUSEDNORM_INLINE {
          return from_input(gate) + from_state(gate);
        });
        cell.save(keep);
        c = cell.next_c(c);
        h = cell.next_h(c);
      } else if (live && r.mode == Recurrence::kGru) {
        const auto biased = [&](Index gate) FUSEDNORM_INLINE {
          return from_state(gate) + load(p.bias + (3 + gate) * units + j, n);
        };
        const Index update = r.cudnn_layout, reset = 1 - update;
        const Vec<R> z = sigmoid(from_input(update) + biased(update));
        const Vec<R> gate = sigmoid(from_input(reset) + biased(reset));
        const Vec<R> candidate = tanh(from_input(2) + gate * keep(3, biased(2)));
        keep(reset, gate);
        h = keep(update, z) * h + (1 - z) * keep(2, candidate);
      } else if (live) {
        const Vec<R> z = from_input(0) + from_state(0);
        h = keep(0, r.mode == Recurrence::kTanh ? tanh(z) : z < 0 ? Vec<R>{} : z);
      }
      store(h_new + j, h);
      store(c_new + j, c);
      record(p.y, h);
    });
  }
};

// Each turn finishes dh with the product of the turn before, then takes it back through a step.
template <class R>
struct RecurrentBackward {
  static constexpr Index kRows = 8 * kTileRows;
  const Recurrence r;
  const bool* mask;
  const R *dy, *gates, *h_before, *c_before;
  R* dprojected;
  R* drecurrent;  // For a GRU, in which the state's product has another gradient. Else null.
  const Panels<R>& weights;
  const States<R>&dh, &dc;  // Only their first copies: a unit's values are its own.
  const States<R>& dz;      // The gradient of the product with the state.

  void block(Index turn, Share sequences, Index panel) const {
    if (turn > 0) {
      const Matrix<R> direct = dh.from(0, sequences.begin).at(0, panel * kPanel<R>);
      weights[panel].multiply(dz.from(turn, sequences.begin), sequences.end - sequences.begin,
                              const_cast<R*>(direct.data), direct.row, true);
    }
    for (Index i = sequences.begin; turn < r.steps && i < sequences.end; ++i) {
      step(*this, turn, i, panel);
    }
  }

  // A gate gets the gradient of the product that it is in, times its partner there, times its own
  // slope: s * (1 - s) for a sigmoid, and 1 - t^2 for a tanh.
  FUSEDNORM_INLINE static void step(const RecurrentBackward p, Index turn, Index sequence,
                                    Index panel) {
    const Recurrence& r = p.r;
    const Index units = r.units, first = panel * kPanel<R>;
    const Index at = sequence * r.steps + r.time(r.steps - 1 - turn), ahead = r.reverse ? 1 : -1;
    R *dh_row = p.dh.at(0, sequence), *dc_row = p.dc.at(0, sequence);
    R* dz = p.dz.at(turn + 1, sequence);
    const bool live = !p.mask || p.mask[at];
    each_vector<R>(std::min(kPanel<R>, units - first), [&](Index lane, auto n) FUSEDNORM_INLINE {
      const Index j = first + lane;
      const auto saved = [&](const R* tensor, Index width, Index gate = 0) FUSEDNORM_INLINE {
        prefetch(tensor, (at + ahead) * width + gate * units + j);
        return load(tensor + at * width + gate * units + j, n);
      };
      const auto gate = [&](Index which)
                            FUSEDNORM_INLINE { return saved(p.gates, r.kept(), which); };
      const auto put_both = [&](Index which, Vec<R> of_input, Vec<R> of_state) FUSEDNORM_INLINE {
        const Index place = at * r.width() + which * units + j;
        prefetch(p.dprojected, place + ahead * r.width());
        store(p.dprojected + place, of_input, n);
        if (p.drecurrent) store(p.drecurrent + place, of_state, n);
        store(dz + which * units + j, of_state, n);
      };
      const auto put = [&](Index which, Vec<R> both) FUSEDNORM_INLINE { put_both(which, both, both); };
      Vec<R> dh = load(dh_row + j, n);
      if (p.dy) dh += saved(p.dy, units);
      if (!live) {
        for (Index which = 0; which < r.gates(); ++which) put(which, Vec<R>{});
      } else if (r.mode == Recurrence::kLstm) {
        const LstmCell<Vec<R>> cell{gate(0), gate(1), gate(2), gate(3)};
        store(dc_row + j, cell.go_back(saved(p.c_before, units), dh, load(dc_row + j), put));
        dh = Vec<R>{};
      } else if (r.mode == Recurrence::kGru) {
        const Index update = r.cudnn_layout, reset = 1 - update;
        const Vec<R> z = gate(update), s = gate(reset), candidate = gate(2), from_state = gate(3);
        const Vec<R> dn = dh * (1 - z) * (1 - candidate * candidate);
        put(update, dh * (saved(p.h_before, units) - candidate) * z * (1 - z));
        put(reset, dn * from_state * s * (1 - s));
        put_both(2, dn, dn * s);
        dh *= z;
      } else {
        const Vec<R> h = gate(0);
        put(0, r.mode == Recurrence::kTanh ? dh * (1 - h * h) : h > 0 ? dh : Vec<R>{});
        dh = Vec<R>{};
      }
      store(dh_row + j, dh, n);
    });
  }
};

// `projected` is the inputs times the kernel. `gates` is what the backward pass needs.
inline void recurrent_forward(Call& call) {
  const Recurrence r(call, call.input("projected"));
  const DType real = call.input("projected").dtype;
  const Array projected = call.input("projected", real, r.products_shape());
  const Array recurrent_kernel = call.input("recurrent_kernel", real, r.weight_shape());
  const Array bias = call.optional("bias", real, r.bias_shape());
  const Array h0 = call.optional("h0", real, r.state_shape());
  const Array c0 = call.optional("c0", real, r.state_shape());
  const Array mask = call.optional("mask", DType::kBool, {r.batch, r.steps});
  const Array gates = call.output("gates", real, r.gates_shape(), {&projected});
  const Array y = call.output("y", real, r.sequence_shape());
  const Array h_before = call.output("h_before", real, r.sequence_shape());
  const Array c_before = call.output("c_before", real, r.sequence_shape());
  with_real(real, [&](auto t) {
    using R = decltype(t);
    const Scratch<R> biases(1, 2 * r.width());
    if (bias) copy(bias.as<R>(), bias.size(), biases[0]);
    const States<R> h(r.batch, r.units), c(r.batch, r.units);
    h.read(h0), c.read(c0);
    const std::vector<Panels<R>> weights = r.pack<R>(recurrent_kernel, false);
    const RecurrentForward<R> p{r, mask.as<bool>(), biases[0], projected.as<R>(), gates.as<R>(),
                                y.as<R>(), h_before.as<R>(), c_before.as<R>(), weights, h, c};
    r.for_each_block<R>(r.steps, [&](auto... block) { p.block(block...); });
    h.write(r.steps, call.output("h", real, r.state_shape()));
    c.write(r.steps, call.output("c", real, r.state_shape()));
  });
}

// Goes back through time. `drecurrent` is the gradient of the products with the state.
inline void recurrent_backward(Call& call) {
  const Array gates = call.input("gates");
  const Recurrence r(call, gates);
  const DType real = gates.dtype;
  call.input("gates", real, r.gates_shape());
  const Array recurrent_kernel = call.input("recurrent_kernel", real, r.weight_shape());
  const Array dy = call.optional("dy", real, r.sequence_shape());
  const Array dh_last = call.optional("dh", real, r.state_shape());
  const Array dc_last = call.optional("dc", real, r.state_shape());
  const Array mask = call.optional("mask", DType::kBool, {r.batch, r.steps});
  const Array before =
      call.input(r.mode == Recurrence::kLstm ? "c_before" : "h_before", real, r.sequence_shape());
  require(call.wants("dprojected"), "`dprojected` is needed.");
  const Array dprojected = call.output("dprojected", real, r.products_shape(), {&gates});
  const Array drecurrent = call.output("drecurrent", real, r.products_shape());
  with_real(real, [&](auto t) {
    using R = decltype(t);
    const States<R> dh(r.batch, r.units), dc(r.batch, r.units), dz(r.batch, r.width());
    dh.read(dh_last), dc.read(dc_last);
    const std::vector<Panels<R>> weights = r.pack<R>(recurrent_kernel, true);
    const RecurrentBackward<R> p{r, mask.as<bool>(), dy.as<R>(), gates.as<R>(), before.as<R>(),
                                 before.as<R>(), dprojected.as<R>(), drecurrent.as<R>(), weights[0],
                                 dh, dc, dz};
    r.for_each_block<R>(r.steps + 1, [&](auto... block) { p.block(block...); });
    dh.write(0, call.output("dh0", real, r.state_shape()));
    dc.write(0, call.output("dc0", real, r.state_shape()));
  });
}

constexpr Kernel kKernels[] = {
    {"recurrent_forward", recurrent_forward},
    {"recurrent_backward", recurrent_backward},
    {"lstm_gates_forward", lstm_gates_forward},
    {"lstm_gates_backward", lstm_gates_backward},
};
