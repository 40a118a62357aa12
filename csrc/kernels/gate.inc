// The passes of a squeeze-and-excite block, over (samples, *pixels, channels). All else that they
// take and give has one value per sample and channel.

// y = x * scale + shift, and sums = the sum over the pixels of x * other. Each of these but x may
// be absent.
inline void gate(Call& call) {
  const Array x = call.input("x"), other = call.optional("other", x.dtype, x.shape);
  const Index rank = x.shape.size();
  require(rank >= 2, "`x` must have an axis of samples, and one of channels.");
  const Shape each{x.shape[0], x.shape[rank - 1]};
  const Array scale = call.optional("scale", x.real(), each);
  const Array shift = call.optional("shift", x.real(), each);
  const Array y = call.output("y", x.dtype, x.shape, {&x});
  const Array sums = call.output("sums", x.real(), each);
  if (x.size() == 0) return sums.write(Numbers(sums ? sums.size() : 0));

  const Tiling tiling({each[0], product(x.shape, 1, rank - 1), each[1], 1, each[1]});
  with_dtype(x.dtype, [&](auto t) {
    using T = decltype(t);
    using R = Real<T>;
    const T *from = x.as<T>(), *factors = other.as<T>();
    T* to = y.as<T>();
    const bool stream = worth_streaming(to, x.size() * sizeof(T), {from});
    const auto step = [=](auto cursor, const auto& k) FUSEDNORM_INLINE {
      const Vec<R> value = cursor.read(from);
      const Terms<R> terms{factors ? value * cursor.read(factors) : value, {}};
      if (to) cursor.write(to, value * k[kScale] + k[kShift], stream);
      return terms;
    };
    for_each_slab<R>(tiling, call.threads(), [&](Passes<R>& passes, Index) {
      const Index first = passes.slab().first_group, count = passes.slab().channels;
      if (scale) copy(scale.as<R>() + first, count, passes.coefficients(kScale));
      else std::fill_n(passes.coefficients(kScale), count, 1);
      if (shift) copy(shift.as<R>() + first, count, passes.coefficients(kShift));
      passes.spread(kScale, kShift);
      if (!sums) return passes.map(step);
      passes.sum(step);
      std::copy_n(passes.first_sums(), count, sums.as<R>() + first);
    });
  });
}

constexpr Kernel kKernels[] = {
    {"gate", gate},
};
