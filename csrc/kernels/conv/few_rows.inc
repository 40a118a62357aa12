// A matrix product with a row or a few, as in serving. Rearranging the weights would take longer
// than the product, so they are read as they lie, once, in the order of memory.

constexpr Index kFewRows = 4;

// sums += the next kDepth values of `row`, times the next kDepth rows of `weights`.
template <Index kDepth, class R>
FUSEDNORM_INLINE inline void add_weighted(const R* row, Matrix<R> weights, Index width, R* sums) {
  Vec<R> factors[kDepth];
  for (Index k = 0; k < kDepth; ++k) factors[k] = splat(row[k]);
  each_vector<R>(width, [&](Index j, auto n) FUSEDNORM_INLINE {
    Vec<R> sum{};
#pragma GCC unroll 8
    for (Index k = 0; k < kDepth; ++k) sum += factors[k] * load(weights.at(k, j).data, n);
    store(sums + j, load(sums + j) + sum);
  });
}

template <class R>
void multiply_few_rows(const Source<R>& source, const R* kernel, Sink<R>& sink, int threads) {
  constexpr Index kDepth = 8;
  const Index rows = source.shape.pixels(), depth = source.shape.channels;
  const Index width = sink.shape.channels;
  const Run all{0, 0, 0, 1, rows};
  const Scratch<R> left(rows, depth, Fill::kNothing);
  source.read(all, {0, depth}, left[0], left.pitch());

  // A wide strip suits the memory, and a narrow one makes more tasks.
  const ChannelCuts strips(width, std::clamp<Index>(width / 4, 128, 512), kMaxLanes);
  const auto channels_of = [&](Index task) { return strips[task]; };
  const auto task = [&](Index index, Tally<R>& tally) {
    const Channels strip = strips[index];
    const Matrix<R> weights{kernel + strip.first, width, 1};
    const Scratch<R> sums(rows, strip.count);
    for (Index k = 0; k < depth;) {
      const bool is_whole = k + kDepth <= depth;
      for (Index i = 0; i < rows; ++i) {
        if (is_whole) add_weighted<kDepth>(left[i] + k, weights.at(k, 0), strip.count, sums[i]);
        else add_weighted<1>(left[i] + k, weights.at(k, 0), strip.count, sums[i]);
      }
      k += is_whole ? kDepth : 1;
    }
    sink.write(all, strip, sums[0], sums.pitch(), tally);
    tally.flush();
  };
  sink.fill(strips.parts, threads_worth_waking(depth * width, threads), channels_of, task);
}
