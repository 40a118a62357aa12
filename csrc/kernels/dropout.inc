// Dropout: choosing the values that the framework would keep, and dropping the others.
//
// TensorFlow and JAX count their random numbers (Salmon and others, 2011). So a vector's lanes, and
// any thread, can each begin anywhere.

constexpr Index kWords = kLanes<float>;

FUSEDNORM_INLINE inline Words counting_from(std::uint32_t first) {
  static constexpr std::uint32_t kSteps[kMaxLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_bits<Words>(kSteps, Full{}) + first;
}

// The number in [0, 1) that has these 23 bits.
FUSEDNORM_INLINE inline Floats uniform(Words bits) { return (Floats)(bits | 0x3f800000) - 1; }

// The upper half of each product.
FUSEDNORM_INLINE inline Words upper_product(Words a, std::uint32_t b) {
  typedef std::uint64_t Pairs __attribute__((vector_size(kVectorBytes)));
  const auto times = [&](Pairs words) FUSEDNORM_INLINE {
#if FUSEDNORM_VECTOR_BYTES == 64
    return (Pairs)_mm512_maskz_mul_epu32(0xff, (__m512i)words, _mm512_set1_epi32(b));
#elif FUSEDNORM_VECTOR_BYTES == 32
    return (Pairs)_mm256_mul_epu32((__m256i)words, _mm256_set1_epi32(b));
#else
    return (words & 0xffffffff) * b;
#endif
  };
  return (Words)(times((Pairs)a) >> 32 | (times((Pairs)a >> 32) & 0xffffffff00000000));
}

// TensorFlow's generator. Its state is a key of two words and a counter of four, and each count
// gives four values.
struct Philox {
  static constexpr Index kState = 6, kValues = 4 * kWords;
  const std::uint32_t* state;
  float rate;

  // The counter begins with a zero in its lowest word, so nothing is carried from there.
  FUSEDNORM_INLINE void choose(Index first, Flag* kept) const {
    Words c[4] = {counting_from(state[2] + first / 4), Words{} + state[3], Words{} + state[4],
                  Words{} + state[5]};
    std::uint32_t key[2] = {state[0], state[1]};
#pragma GCC unroll 10
    for (int round = 0; round < 10; ++round, key[0] += 0x9e3779b9, key[1] += 0xbb67ae85) {
      constexpr std::uint32_t kA = 0xd2511f53, kB = 0xcd9e8d57;
      const Words next[4] = {upper_product(c[2], kB) ^ c[1] ^ key[0], c[2] * kB,
                             upper_product(c[0], kA) ^ c[3] ^ key[1], c[0] * kA};
      std::memcpy(c, next, sizeof c);
    }
    Words flags{};
    for (int i = 0; i < 4; ++i) flags |= (Words)(uniform(c[i] & 0x7fffff) >= rate) & 1u << 8 * i;
    store_bits(kept, flags, Full{});
  }
};

// JAX's. Its state is a key of two words, and a value's count is its index.
struct Threefry {
  static constexpr Index kState = 2, kValues = 4 * kWords;
  const std::uint32_t* state;
  float share_kept;

  FUSEDNORM_INLINE void choose(Index first, Flag* kept) const {
    constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
    const std::uint32_t key[3] = {state[0], state[1], state[0] ^ state[1] ^ 0x1bd11bda};
    Words a[4], b[4];
    for (int i = 0; i < 4; ++i) {
      a[i] = Words{} + static_cast<std::uint32_t>(first >> 32) + key[0];
      b[i] = counting_from(0) * 4 + static_cast<std::uint32_t>(first + i) + key[1];
    }
#pragma GCC unroll 20
    for (int round = 0; round < 20; ++round) {
      const int group = round / 4, bits = kRotations[group % 2][round % 4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        a[i] += b[i];
        b[i] = (b[i] << bits | b[i] >> (32 - bits)) ^ a[i];
        if (round % 4 == 3) a[i] += key[(group + 1) % 3], b[i] += key[(group + 2) % 3] + group + 1;
      }
    }
    Words flags{};
    for (int i = 0; i < 4; ++i) flags |= (Words)(uniform((a[i] ^ b[i]) >> 9) < share_kept) & 1u << 8 * i;
    store_bits(kept, flags, Full{});
  }
};

template <class Generator>
void choose_all(const Generator generator, const Array& state, const Array& kept, int threads) {
  require(state.size() == Generator::kState, "`state` has the wrong size.");
  constexpr Index kRun = 1 << 14;
  const Index size = kept.size();
  parallel_for(ceil_div(size, kRun), threads_worth_waking(4 * size, threads), Order::kForward, [&](Index run) {
    for (Index first = run * kRun; first < std::min(size, (run + 1) * kRun); first += Generator::kValues) {
      Flag last[Generator::kValues], *to = kept.as<Flag>() + first;
      const bool is_whole = first + Generator::kValues <= size;
      generator.choose(first, is_whole ? to : last);
      if (!is_whole) std::copy_n(last, size - first, to);
    }
  });
}

inline void dropout_choice(Call& call) {
  const Array sizes = call.input("shape"), state = call.optional("state", DType::kInt32);
  require(state && call.wants("kept") && sizes.shape.size() == 1 && sizes.size() < 64,
          "`shape`, `state` and `kept` are needed.");
  Shape shape;
  for (Index axis = 0; axis < sizes.size(); ++axis) {
    require(shape.emplace_back(sizes.integer_at(axis)) >= 0, "A size must not be negative.");
  }
  const bool is_philox = call.flag("philox");
  require(!is_philox || product(shape, 0, shape.size()) < Index{1} << 34, "`shape` is too large.");
  const Array kept = call.output("kept", DType::kBool, shape);
  const auto* words = state.as<const std::uint32_t>();
  const double rate = call.number("rate");
  if (is_philox) choose_all(Philox{words, static_cast<float>(rate)}, state, kept, call.threads());
  else choose_all(Threefry{words, static_cast<float>(1 - rate)}, state, kept, call.threads());
}

// It is its own backward pass. If it `multiplies`, as PyTorch does, a dropped NaN stays one.
inline void dropout(Call& call) {
  const Array x = call.input("x"), kept = call.input("kept", DType::kBool, x.shape);
  require(call.wants("y") && x.dtype < DType::kBool, "`x` must hold floats, and `y` is needed.");
  const Array y = call.output("y", x.dtype, x.shape, {&x});
  const bool multiplies = call.flag("multiplies");
  with_dtype(x.dtype, [&](auto t) {
    using T = decltype(t);
    using R = Real<T>;
    constexpr Index kRun = 1 << 14;
    const R boost = 1 / (1 - call.number("rate"));
    const Index size = x.size();
    parallel_for(ceil_div(size, kRun), threads_worth_waking(size, call.threads()), Order::kForward, [&](Index run) {
      const T* from = x.as<T>();
      const Flag* flags = kept.as<Flag>();
      T* to = y.as<T>();
      each_vector<R>(std::min(kRun, size - run * kRun), [=](Index j, auto n) FUSEDNORM_INLINE {
        const Cursor at{run * kRun + j, 1024, n};
        const Vec<R> value = at.read(from), dropped = multiplies ? value * R{0} : Vec<R>{};
        at.write(to, load_flags<R>(flags + at.at, n) != 0 ? value * boost : dropped);
      });
    });
  });
}

constexpr Kernel kKernels[] = {
    {"dropout_choice", dropout_choice},
    {"dropout", dropout},
};
