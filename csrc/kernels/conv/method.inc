// What the direct method and Winograd's have in common.
//
// Every pass of a convolution, but for its kernel's gradient, is one or more *correlations*: each
// pixel of a target is a sum over some taps, of a pixel of a source times that tap's matrix.
// A method turns a block of *positions* in the target into a few matrix products, one for each of
// its *points*. The operands are made in the cache, and never for a whole tensor.

struct Tap {
  Index offset;  // In the source.
  Index index;   // In the kernel.
};

// Position i is pixel start + i * step of the target. It reads pixels i * stride + offset.
struct Axis {
  Index count, start, step, stride;
  std::vector<Tap> taps;  // By rising offset.

  Index size() const { return taps.size(); }
  bool is_unbroken() const { return taps.back().offset - taps.front().offset == size() - 1; }

  // Whether position i reads pixel i alone, of a source with this many.
  bool is_pointwise(Index pixels) const {
    return size() == 1 && taps[0].offset == 0 && stride == 1 && count == pixels;
  }

  static Axis forward(const Window& window) {
    Axis axis{window.outputs, 0, 1, window.stride, {}};
    for (Index k = 0; k < window.taps; ++k) {
      axis.taps.push_back({k * window.dilation - window.before, k});
    }
    return axis;
  }

  // From outputs to inputs. Inputs that lie a stride apart share their taps, and may have none.
  static Axis backward(const Window& window, Index phase) {
    Axis axis{ceil_div(window.size - phase, window.stride), phase, window.stride, 1, {}};
    for (Index k = window.taps - 1; k >= 0; --k) {
      const Index distance = phase + window.before - k * window.dilation;
      if (distance % window.stride == 0) axis.taps.push_back({distance / window.stride, k});
    }
    return axis;
  }
};

// The images of its positions are the samples, each with the positions along `deep`.
struct Correlation {
  Index samples;
  Axis deep, down, across;
  Index source_slices, target_slices;
  Index groups, sources, targets;  // The last two count the channels of one group.
  // In the kernel: the distance between its slices, rows, columns, groups, and the channels.
  Index slice_pitch, row_pitch, column_pitch, group_pitch, source_pitch, target_pitch;
  Index first_group = 0;

  Index images() const { return samples * deep.count; }
  Index taps() const { return deep.size() * down.size() * across.size(); }

  Index source_image(Index image, const Tap& tap) const {
    if (source_slices == 1 && deep.count == 1) return tap.offset == 0 ? image : -1;
    const Index slice = image % deep.count * deep.stride + tap.offset;
    return slice < 0 || slice >= source_slices ? -1 : image / deep.count * source_slices + slice;
  }

  Index target_image(Index image) const {
    if (target_slices == 1) return image;
    return image / deep.count * target_slices + deep.start + image % deep.count * deep.step;
  }

  // Where a tap's weight for the first channels of a group is. Taps are counted row by row.
  Index weight(Index tap, Index group) const {
    const Index line = tap / across.size();
    return deep.taps[line / down.size()].index * slice_pitch +
           down.taps[line % down.size()].index * row_pitch +
           across.taps[tap % across.size()].index * column_pitch + group * group_pitch;
  }
};

// The room that a row takes in the widest panel of the target's channels.
template <class R>
Index panel_pitch(const Correlation& c, Index widest = kPanel<R>) {
  return round_up(std::min(c.targets, widest), kLanes<R>);
}

// A matrix for each point.
template <class R>
struct Stack {
  R* data;
  Index point_pitch, row_pitch;

  // Matrices an odd number of cache lines apart do not evict each other.
  static Stack of(Index rows, Index row_pitch) {
    return {nullptr, round_up(rows * row_pitch, kMaxLanes) | kMaxLanes, row_pitch};
  }

  FUSEDNORM_INLINE R* at(Index point, Index row) const {
    return data + point * point_pitch + row * row_pitch;
  }
};

// The weights between some channels of a group's source and some of its target.
struct Piece {
  Index group;
  Channels sources, targets;  // Counted within the group.
};

template <class R>
class Method {
 public:
  // The positions are a grid of (images, rows, columns), or only those of it that are `chosen`.
  Method(const Correlation& problem, Index points, Index rows, Index columns,
         const std::vector<Index>* chosen = nullptr)
      : problem(problem), points(points), rows_(rows), columns_(columns), chosen_(chosen) {}
  virtual ~Method() {}

  Index positions() const { return chosen_ ? chosen_->size() : problem.images() * rows_ * columns_; }
  bool is_exact() const { return points == 1; }  // Whether it can have no rough outputs.

  // How many values a position has at each point, for this many channels of the source.
  virtual Index depth(Index channels) const = 0;

  // The left operands: a row for each position. It adds to their `rough` outputs, if that is given.
  virtual void gather(const Source<R>& source, Share block, Channels channels, Stack<R> to,
                      RoughOutputs* rough) const = 0;
  // The right operands, as panels.
  virtual void pack(const R* kernel, const Piece& piece, Stack<R> to) const = 0;
  // Makes pixels of the products, but for the rough ones.
  virtual void scatter(Stack<R> from, Share block, Channels channels, const RoughOutputs* rough,
                       const Sink<R>& sink, Tally<R>& tally) const = 0;
  // Those that it has left out, given the rough outputs of all positions.
  virtual std::vector<Index> rough_pixels(const RoughOutputs*) const { return {}; }

  // For the kernel's gradient, the transposes of `scatter` and `pack`.
  virtual void unscatter(const Source<R>& target, Share block, Channels channels,
                         Stack<R> to) const = 0;
  virtual void unpack(Stack<R> from, const Piece& piece, R* kernel, SumPeaks& peaks) const = 0;

  const Correlation& problem;
  const Index points;

 protected:
  // Positions side by side. `first` counts from the beginning of their block.
  struct Stretch {
    Index first, image, row, column, count;
  };

  template <class Visit>
  FUSEDNORM_INLINE void each_stretch(Share block, Index longest, const Visit& visit) const {
    for (Index position = block.begin; position < block.end;) {
      const Index place = chosen_ ? (*chosen_)[position] : position;
      const Index line = place / columns_, column = place % columns_;
      Index count = std::min({block.end - position, columns_ - column, longest});
      for (Index i = 1; chosen_ && i < count; ++i) {
        if ((*chosen_)[position + i] != place + i) count = i;
      }
      visit(Stretch{position - block.begin, line / rows_, line % rows_, column, count});
      position += count;
    }
  }

  Matrix<R> matrix_of(const R* kernel, Index tap, const Piece& piece) const {
    const Matrix<R> whole{kernel + problem.weight(tap, piece.group), problem.source_pitch,
                          problem.target_pitch};
    return whole.at(piece.sources.first, piece.targets.first);
  }

  // Writes a row of that matrix, in a kernel whose target channels lie side by side.
  void write_row(const R* from, R* kernel, Index tap, const Piece& piece, Index source) const {
    R* to = kernel + (matrix_of(kernel, tap, piece).at(source, 0).data - kernel);
    const Index lead = 4 * problem.source_pitch;
    each_vector<R>(piece.targets.count, [&](Index j, auto n) FUSEDNORM_INLINE {
      emit(to + j, load(from + j, n), n, lead, false);
    });
  }

 private:
  const Index rows_, columns_;
  const std::vector<Index>* const chosen_;
};

// A position is one pixel, and its one row holds what each tap reads.
template <class R>
class Direct final : public Method<R> {
  using Method<R>::problem;

 public:
  explicit Direct(const Correlation& c, const std::vector<Index>* chosen = nullptr)
      : Method<R>(c, 1, c.down.count, c.across.count, chosen) {}

  Index depth(Index channels) const override { return problem.taps() * channels; }

  // A tap's last vector runs over into the place of the next tap, which is read after it.
  void gather(const Source<R>& source, Share block, Channels channels, Stack<R> to,
              RoughOutputs*) const override {
    const Axis &down = problem.down, &across = problem.across;
    const Index span = across.size() * channels.count;
    const bool has_spans = source.is_plain() && channels.count == source.shape.channels &&
                           across.size() > 1 && across.is_unbroken();
    this->each_stretch(block, block.end, [&](auto s) {
      R* place = to.at(0, s.first);
      for (Index line = 0; line < problem.deep.size() * down.size(); ++line) {
        const bool is_first_slice = line < down.size();
        const Tap& row = down.taps[is_first_slice ? line : line % down.size()];
        const Index image =
            problem.source_image(s.image, problem.deep.taps[is_first_slice ? 0 : line / down.size()]);
        const auto run_of = [&](const Tap& column) {
          return Run{image, s.row * down.stride + row.offset,
                     s.column * across.stride + column.offset, across.stride, s.count};
        };
        if (has_spans) source.read_spans(run_of(across.taps.front()), across.size(), place, to.row_pitch);
        for (Index k = 0; !has_spans && k < across.size(); ++k) {
          source.read(run_of(across.taps[k]), channels, place + k * channels.count, to.row_pitch);
        }
        place += span;
      }
    });
  }

  void pack(const R* kernel, const Piece& piece, Stack<R> to) const override {
    for (Index tap = 0; tap < problem.taps(); ++tap) {
      const Panel<R> panel{to.at(0, tap * piece.sources.count), piece.sources.count,
                           piece.targets.count};
      panel.fill(this->matrix_of(kernel, tap, piece));
    }
  }

  void scatter(Stack<R> from, Share block, Channels channels, const RoughOutputs*,
               const Sink<R>& sink, Tally<R>& tally) const override {
    this->each_stretch(block, block.end, [&](auto s) {
      sink.write(pixels_of(s), channels, from.at(0, s.first), from.row_pitch, tally);
    });
  }

  void unscatter(const Source<R>& target, Share block, Channels channels,
                 Stack<R> to) const override {
    this->each_stretch(block, block.end, [&](auto s) {
      target.read(pixels_of(s), channels, to.at(0, s.first), to.row_pitch);
    });
  }

  void unpack(Stack<R> from, const Piece& piece, R* kernel, SumPeaks&) const override {
    for (Index tap = 0; tap < problem.taps(); ++tap) {
      for (Index c = 0; c < piece.sources.count; ++c) {
        this->write_row(from.at(0, tap * piece.sources.count + c), kernel, tap, piece, c);
      }
    }
  }

 private:
  Run pixels_of(const typename Method<R>::Stretch& s) const {
    const Axis &down = problem.down, &across = problem.across;
    return {problem.target_image(s.image), down.start + s.row * down.step,
            across.start + s.column * across.step, across.step, s.count};
  }
};
