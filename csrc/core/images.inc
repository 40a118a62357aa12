// Images, channels last, as a kernel reads and writes them: through a stage, some pixels at a time.

// Some channels, at some pixels of a tensor.
struct Pixels {
  Index at, step, count, channels, lead;

  // Calls body(pixel, vector, cursor, coefficients), in the order of memory.
  template <class R, class Body>
  FUSEDNORM_INLINE void each(const R* table, Index pitch, const Body body) const {
    const Pixels p = *this;
    for (Index i = 0; p.channels < kLanes<R> && i < p.count; ++i) {
      body(i, 0, Cursor{p.at + i * p.step, p.lead, p.channels},
           ColumnCoefficients<R>{table, pitch});
    }
    for (Index i = 0; p.channels >= kLanes<R> && i < p.count; ++i) {
      Index v = 0;
      each_vector<R>(p.channels, [&](Index j, auto n) FUSEDNORM_INLINE {
        body(i, v++, Cursor{p.at + i * p.step + j, p.lead, n},
             ColumnCoefficients<R>{table + j, pitch});
      });
    }
  }
};

struct ImageShape {
  Index images, rows, columns, channels;

  Index pixels() const { return images * rows * columns; }
};

// `count` pixels of one row, `step` apart. Each slice of a volume is an image, and -1 is one of padding.
struct Run {
  Index image, row, column, step, count;

  Pixels in(const ImageShape& shape, Channels channels) const {
    const Index pixel = (image * shape.rows + row) * shape.columns + column;
    const Index stride = step * shape.channels;
    const Index lead = ceil_div(1024, channels.count) * stride;
    return {pixel * shape.channels + channels.first, stride, count, channels.count, lead};
  }

  // Which of its pixels lie inside the image.
  std::pair<Index, Index> inside(const ImageShape& shape) const {
    if (image < 0 || row < 0 || row >= shape.rows || column >= shape.columns) return {0, 0};
    const Index begin = column >= 0 ? 0 : std::min(ceil_div(-column, step), count);
    const bool ends_inside = column + (count - 1) * step < shape.columns;
    return {begin, ends_inside ? count : ceil_div(shape.columns - column, step)};
  }

  Run part(Index begin, Index end) const {
    return {image, row, column + begin * step, step, end - begin};
  }
};

template <class R>
class Source {
 public:
  Source(const R* data, const ImageShape& shape, const Stage* stage = nullptr)
      : shape(shape),
        data_(data),
        stage_(stage && stage->exists() ? stage : nullptr),
        table_(stage_ ? stage_->table<R>() : Scratch<R>(0, 0)) {}

  bool is_plain() const { return !stage_; }

  // A row for each pixel. It leaves out the stage.
  Matrix<R> as_matrix() const { return {data_, shape.channels, 1}; }

  // Puts pixel i at to + i * pitch, in whole vectors. A pixel outside the image is zero, whatever
  // the stage is.
  __attribute__((noinline)) void read(const Run& run, Channels channels, R* to, Index pitch) const {
    const auto [begin, end] = run.inside(shape);
    clear(to, begin, channels.count, pitch);
    clear(to + end * pitch, run.count - end, channels.count, pitch);
    if (begin >= end) return;
    const Pixels pixels = run.part(begin, end).in(shape, channels);
    const R *from = data_, *table = table_[0] + channels.first;
    to += begin * pitch;
    if (!stage_) {
      return pixels.each(table, 0, [=](Index i, Index v, auto cursor, auto) FUSEDNORM_INLINE {
        store(to + i * pitch + v * kLanes<R>, cursor.read(from));
      });
    }
    with_activation<R>(stage_->activation, [&](auto activation) FUSEDNORM_INLINE {
      pixels.each(table, table_.pitch(), [=](Index i, Index v, auto at, auto k) FUSEDNORM_INLINE {
        store(to + i * pitch + v * kLanes<R>, through_stage(at.read(from), activation, k));
      });
    });
  }

  // As `read`, but it puts `width` whole pixels side by side in each place, and leaves out the
  // stage. That fills vectors even if an image has 1 or 3 channels.
  FUSEDNORM_INLINE void read_spans(const Run& run, Index width, R* to, Index pitch) const {
    const Index channels = shape.channels, columns = shape.columns, span = width * channels;
    if (run.image < 0 || run.row < 0 || run.row >= shape.rows) return clear(to, run.count, span, pitch);
    const R* row = data_ + (run.image * shape.rows + run.row) * columns * channels;
    const auto copy = [](const R* from, Index count, R* place) FUSEDNORM_INLINE {
      each_vector<R>(count, [=](Index j, auto n) FUSEDNORM_INLINE { store(place + j, load(from + j, n)); });
    };
    for (Index i = 0, column = run.column; i < run.count; ++i, column += run.step, to += pitch) {
      if (column >= 0 && column + width <= columns) {
        copy(row + column * channels, span, to);
        continue;
      }
      clear(to, 1, span, pitch);
      const Index first = std::max<Index>(column, 0), end = std::min(column + width, columns);
      if (first < end) copy(row + first * channels, (end - first) * channels, to + (first - column) * channels);
    }
  }

  const ImageShape shape;

 private:
  FUSEDNORM_INLINE static void clear(R* to, Index count, Index channels, Index pitch) {
    for (Index j = 0; count > 0 && j < channels; j += kLanes<R>) {
      for (Index i = 0; i < count; ++i) store(to + i * pitch + j, Vec<R>{});
    }
  }

  const R* const data_;
  const Stage* const stage_;
  const Scratch<R> table_;
};

// Two sums for each channel, over what one task has written. The rows are those of `Moments::Sum`.
template <class R>
struct Tally {
  // `totals` is null if no sums are needed. Its rows are `pitch` apart.
  Tally(Channels channels, double* totals, Index pitch)
      : channels(channels),
        is_needed(totals),
        recent(Moments::kSums, is_needed ? channels.count + kMaxLanes : 0),
        totals_(totals),
        pitch_(pitch) {
    if (is_needed) std::fill_n(totals, Moments::kSums * pitch, 0);
  }

  // Before the sums in R grow long enough to drift.
  void flush() {
    if (!is_needed) return;
    for (Index sum : {0, 1}) {
      accumulate(recent[sum], channels.count, totals_ + sum * pitch_);
      std::fill_n(recent[sum], recent.pitch(), 0);
    }
    std::copy_n(recent[Moments::kGuess], channels.count, totals_ + Moments::kGuess * pitch_);
  }

  const Channels channels;
  const bool is_needed;
  const Scratch<R> recent;
  Index pixels = 0;
  Index guessed = 0;  // How many of the channels have a guess.

 private:
  double* const totals_;
  const Index pitch_;
};

template <class R>
class Sink {
 public:
  Sink(const ImageShape& shape, bool needs_sums) : shape(shape), needs_sums_(needs_sums) {}
  virtual ~Sink() {}

  // Takes pixel i from from + i * pitch. All of the run must lie inside the image.
  virtual void write(const Run& run, Channels channels, const R* from, Index pitch,
                     Tally<R>& tally) const = 0;

  // The tensor that it writes. A caller may put its values there at once, and then `write` them
  // from there, if their channels are whole vectors. That saves a copy.
  virtual R* destination() const = 0;

  // Calls task(index, tally) for each index, with a tally for the channels that it names.
  template <class ChannelsOf, class Task>
  void fill(Index tasks, int threads, const ChannelsOf& channels_of, const Task& task) {
    Index widest = 0;
    for (Index index = 0; needs_sums_ && index < tasks; ++index) {
      widest = std::max(widest, channels_of(index).count);
    }
    const Scratch<double> totals(Moments::kSums * tasks, widest, Fill::kNothing);
    Numbers pixels(tasks);
    parallel_for(tasks, threads, Order::kForward, [&](Index index) {
      Tally<R> tally(channels_of(index), needs_sums_ ? totals[Moments::kSums * index] : nullptr,
                     totals.pitch());
      task(index, tally);
      pixels[index] = tally.pixels;
    });
    if (!needs_sums_) return;
    in_channel_parts(shape.channels, tasks * widest, threads, [&](Channels part) {
      for (Index index = 0; index < tasks; ++index) {
        const Channels own = channels_of(index), both = own.within(part);
        const double* sums = totals[Moments::kSums * index] + both.first - own.first;
        if (both.count > 0) collect(both, sums, totals.pitch(), pixels[index]);
      }
    });
  }

  const ImageShape shape;

 private:
  // Takes in one task's sums for some channels. Other threads may do so for others meanwhile.
  virtual void collect(Channels channels, const double* sums, Index pitch, double pixels) = 0;

  const bool needs_sums_;
};

// A forward pass writes its result plus a bias to `plain`, and that after a stage to `staged`.
// Either may be null. A `residual` is added between the stage's norm and its activation.
template <class R>
class ResultSink final : public Sink<R> {
 public:
  ResultSink(const ImageShape& shape, const Array& bias, R* plain, bool measures = false,
             const Stage* stage = nullptr, R* staged = nullptr, const R* residual = nullptr)
      : Sink<R>(shape, measures),
        moments(measures ? shape.channels : 0),
        bias_(channel_values<R>(bias, shape.channels, 0)),
        table_(staged ? stage->table<R>() : Scratch<R>(0, 0)),
        has_bias_(bias),
        stage_(stage),
        plain_(plain),
        staged_(staged),
        residual_(residual) {}

  void write(const Run& run, Channels channels, const R* from, Index pitch,
             Tally<R>& tally) const override {
    const Pixels pixels = run.in(this->shape, channels);
    const R *bias = bias_[0] + channels.first, *table = table_[0] + channels.first;
    const auto value = [=](Index i, Index v, auto cursor) FUSEDNORM_INLINE {
      return load(from + i * pitch + v * kLanes<R>) + load(bias + v * kLanes<R>, cursor.lanes);
    };
    if (tally.is_needed) measure(run.count, channels, from, pitch, tally);
    if (R* to = plain_; to && (has_bias_ || from != to + pixels.at)) {
      pixels.each(table, 0, [=](Index i, Index v, auto cursor, auto) FUSEDNORM_INLINE {
        cursor.write(to, value(i, v, cursor));
      });
    }
    if (R* to = staged_) {
      const R* residual = residual_;
      with_activation<R>(stage_->activation, [&](auto activation) FUSEDNORM_INLINE {
        pixels.each(table, table_.pitch(), [=](Index i, Index v, auto at, auto k) FUSEDNORM_INLINE {
          const Vec<R> z = normalized(value(i, v, at) - k[kCenter], k);
          at.write(to, activation.value(residual ? z + at.read(residual) : z));
        });
      });
    }
  }

  R* destination() const override { return staged_ ? staged_ : plain_; }

  Moments moments;

 private:
  // The guess is the mean of the task's first run. Every run then counts once for each channel.
  void measure(Index count, Channels channels, const R* from, Index pitch, Tally<R>& tally) const {
    const Index start = channels.first - tally.channels.first;
    if (start == 0) tally.pixels += count;
    R *first = tally.recent[Moments::kDeviations] + start;
    R *second = tally.recent[Moments::kSquares] + start;
    R* guesses = tally.recent[Moments::kGuess] + start;
    const bool guessing = tally.guessed < start + channels.count;
    if (guessing) tally.guessed = start + channels.count;
    each_vector<R>(channels.count, [&](Index j, auto n) FUSEDNORM_INLINE {
      const Vec<R> bias = load(bias_[0] + channels.first + j, n);
      if (guessing) {
        Vec<R> sum{};
        for (Index i = 0; i < count; ++i) sum += load(from + i * pitch + j) - load(from + j);
        store(guesses + j, load(from + j) + sum / static_cast<R>(count) + bias, n);
      }
      const Vec<R> guess = load(guesses + j);
      Vec<R> deviations{}, squares{};
      for (Index i = 0; i < count; ++i) {
        const Vec<R> d = load(from + i * pitch + j) + bias - guess;
        deviations += d;
        squares += d * d;
      }
      store(first + j, load(first + j) + deviations, n);
      store(second + j, load(second + j) + squares, n);
    });
  }

  void collect(Channels channels, const double* sums, Index pitch, double pixels) override {
    if (pixels > 0) moments.add(channels, sums, pitch, pixels);
  }

  const Scratch<R> bias_, table_;
  const bool has_bias_;
  const Stage* const stage_;
  R *const plain_, *const staged_;
  const R* const residual_;
};

// A backward pass takes the gradient at its input on through the stage before, to x.
template <class R>
class GradientSink final : public Sink<R> {
 public:
  GradientSink(const ImageShape& shape, const Stage& stage, bool measured, const R* x, R* dx)
      : Sink<R>(shape, stage.exists()),
        stage_(stage),
        table_(stage.exists() ? stage.table<R>() : Scratch<R>(0, 0)),
        measured_(measured),
        x_(x),
        dx_(dx),
        dgamma_(shape.channels),
        dbeta_(shape.channels) {}

  void write(const Run& run, Channels channels, const R* from, Index pitch,
             Tally<R>& tally) const override {
    const Pixels pixels = run.in(this->shape, channels);
    const R *table = table_[0] + channels.first, *x = x_;
    R* dx = dx_;
    if (!stage_.exists()) {
      if (from == dx + pixels.at) return;
      return pixels.each(table, 0, [=](Index i, Index v, auto cursor, auto) FUSEDNORM_INLINE {
        cursor.write(dx, load(from + i * pitch + v * kLanes<R>));
      });
    }
    const Index start = channels.first - tally.channels.first;
    R *first = tally.recent[0] + start, *second = tally.recent[1] + start;
    const bool scaled = !measured_;
    with_activation<R>(stage_.activation, [&](auto activation) FUSEDNORM_INLINE {
      pixels.each(table, table_.pitch(), [=](Index i, Index v, auto at, auto k) FUSEDNORM_INLINE {
        const Index j = v * kLanes<R>;
        const Vec<R> centered = at.read(x) - k[kCenter];
        const Vec<R> g = activation.gate(load(from + i * pitch + j), normalized(centered, k));
        at.write(dx, scaled ? g * k[kScale] : g);
        store(first + j, load(first + j) + keep_first(g, at.lanes));
        store(second + j, load(second + j) + keep_first(g * centered, at.lanes));
      });
    });
  }

  R* destination() const override { return dx_; }

  // Completes dx, and writes the outputs `in_dgamma` and `in_dbeta`.
  void finish(Call& call, DType real) {
    if (const Index pixels = this->shape.pixels()) {
      stage_.finish_backward(dgamma_, dbeta_, measured_, x_, dx_, pixels, call.threads());
    }
    call.output("in_dgamma", real, {this->shape.channels}).write(dgamma_);
    call.output("in_dbeta", real, {this->shape.channels}).write(dbeta_);
  }

 private:
  void collect(Channels channels, const double* sums, Index pitch, double) override {
    accumulate(sums, channels.count, &dbeta_[channels.first]);
    accumulate(sums + pitch, channels.count, &dgamma_[channels.first]);
  }

  const Stage& stage_;
  const Scratch<R> table_;
  const bool measured_;
  const R* const x_;
  R* const dx_;
  Numbers dgamma_, dbeta_;
};
