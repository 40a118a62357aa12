// One step of a convolutional LSTM, after its two convolutions. The last axis has the channels.

// Calls body(where a vector of units is, where its first gate is, its count of lanes).
template <class R, class Body>
void each_vector_of_units(const Array& c, int threads, const Body& body) {
  const Index units = c.shape.back(), pixels = c.size() / units, tasks = std::min(pixels, kEnoughTasks);
  parallel_for(tasks, threads_worth_waking(16 * c.size(), threads), Order::kForward, [&](Index task) {
    const Share own(pixels, task, tasks);
    for (Index pixel = own.begin; pixel < own.end; ++pixel) {
      each_vector<R>(units, [&](Index j, auto n) FUSEDNORM_INLINE {
        body(pixel * units + j, 4 * pixel * units + j, n);
      });
    }
  });
}

inline Shape gates_shape_for(const Array& c) {
  require(c.dtype == c.real() && !c.shape.empty() && c.shape.back() > 0,
          "`c` must be float32 or float64, and have a unit.");
  Shape shape = c.shape;
  shape.back() *= 4;
  return shape;
}

inline void lstm_gates_forward(Call& call) {
  const Array c = call.input("c");
  const Shape shape = gates_shape_for(c);
  const Array x = call.input("x", c.dtype, shape), recurrent = call.input("recurrent", c.dtype, shape);
  require(call.wants("y") && call.wants("next_c"), "`y` and `next_c` are needed.");
  const Array y = call.output("y", c.dtype, c.shape), next_c = call.output("next_c", c.dtype, c.shape);
  const Array gates = call.output("gates", c.dtype, shape, {&x, &recurrent});
  with_real(c.dtype, [&](auto r) {
    using R = decltype(r);
    const R *a = x.as<R>(), *b = recurrent.as<R>(), *before = c.as<R>();
    R *h = y.as<R>(), *after = next_c.as<R>(), *saved = gates.as<R>();
    const Index units = c.shape.back();
    each_vector_of_units<R>(c, call.threads(), [=](Index at, Index first, auto n) FUSEDNORM_INLINE {
      const auto gate = [=](Index k) FUSEDNORM_INLINE { return Cursor{first + k * units, 1024, n}; };
      const auto cell = LstmCell<Vec<R>>::of([=](Index k) FUSEDNORM_INLINE {
        return gate(k).read(a) + gate(k).read(b);
      });
      if (saved) cell.save([=](Index k, Vec<R> value) FUSEDNORM_INLINE { gate(k).write(saved, value); });
      const Vec<R> state = cell.next_c(load(before + at, n));
      store(after + at, state, n);
      store(h + at, cell.next_h(state), n);
    });
  });
}

// `dx` is the gradient of both convolutions.
inline void lstm_gates_backward(Call& call) {
  const Array c = call.input("c");
  const Array gates = call.input("gates", c.dtype, gates_shape_for(c));
  const Array dy = call.input("dy", c.dtype, c.shape), dnext_c = call.input("dnext_c", c.dtype, c.shape);
  require(call.wants("dx") && call.wants("dc"), "`dx` and `dc` are needed.");
  const Array dx = call.output("dx", c.dtype, gates.shape, {&gates});
  const Array dc = call.output("dc", c.dtype, c.shape, {&dnext_c});
  with_real(c.dtype, [&](auto r) {
    using R = decltype(r);
    const R *saved = gates.as<R>(), *before = c.as<R>(), *dh = dy.as<R>(), *dafter = dnext_c.as<R>();
    R *dgates = dx.as<R>(), *dbefore = dc.as<R>();
    const Index units = c.shape.back();
    each_vector_of_units<R>(c, call.threads(), [=](Index at, Index first, auto n) FUSEDNORM_INLINE {
      const auto gate = [=](Index k) FUSEDNORM_INLINE { return Cursor{first + k * units, 1024, n}; };
      const LstmCell<Vec<R>> cell{gate(0).read(saved), gate(1).read(saved), gate(2).read(saved),
                                  gate(3).read(saved)};
      const auto put = [=](Index k, Vec<R> value) FUSEDNORM_INLINE { gate(k).write(dgates, value); };
      store(dbefore + at, cell.go_back(load(before + at, n), load(dh + at, n), load(dafter + at, n), put), n);
    });
  });
}
