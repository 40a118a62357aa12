// Vectors, and how each dtype is loaded into them and stored from them.
// Half-precision types are widened in registers; all arithmetic is in Real<T>.

constexpr int kVectorBytes = FUSEDNORM_VECTOR_BYTES;
#if FUSEDNORM_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
typedef std::int32_t Ints __attribute__((vector_size(kVectorBytes)));
typedef std::uint32_t Words __attribute__((vector_size(kVectorBytes)));
typedef std::uint16_t Shorts __attribute__((vector_size(kVectorBytes / 2)));

enum class Half : std::uint16_t {};
enum class BFloat : std::uint16_t {};

template <class T> struct Arithmetic { using Real = float; using Vec = Floats; };
template <> struct Arithmetic<double> { using Real = double; using Vec = Doubles; };
template <class T> using Real = typename Arithmetic<T>::Real;
template <class T> using Vec = typename Arithmetic<T>::Vec;
template <class T> constexpr Index kLanes = kVectorBytes / sizeof(Real<T>);

FUSEDNORM_INLINE inline Floats splat(float value) { return value - Floats{}; }
FUSEDNORM_INLINE inline Doubles splat(double value) { return value - Doubles{}; }

// A lane count is either Full, known when compiling, or an Index for the end of a run.
struct Full {};

// Calls body(position, lane count) for each vector in a run.
template <class T, class Body>
FUSEDNORM_INLINE inline void each_vector(Index width, const Body& body) {
  Index j = 0;
  for (; j + kLanes<T> <= width; j += kLanes<T>) body(j, Full{});
  if (j < width) body(j, width - j);
}

// ---- Moving bits. A partial load fills the other lanes with zeros.

template <class V>
FUSEDNORM_INLINE inline V load_bits(const void* from, Full) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
FUSEDNORM_INLINE inline void store_bits(void* to, V v, Full) {
  std::memcpy(to, &v, sizeof v);
}

#if FUSEDNORM_VECTOR_BYTES == 32
FUSEDNORM_INLINE inline __m256i first_words(Index count) {
  return (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int>(count));
}
#endif

// Without masked moves it goes lane by lane. A copy through memory would stall the load after it.
template <class V>
FUSEDNORM_INLINE inline V load_bits(const void* from, Index lanes) {
  V v{};
  using Lane = std::decay_t<decltype(v[0])>;
  [[maybe_unused]] const Index bytes = lanes * sizeof(Lane);
#if FUSEDNORM_VECTOR_BYTES == 64
  if constexpr (sizeof v == 64) return (V)_mm512_maskz_loadu_epi8((1ull << bytes) - 1, from);
  else return (V)_mm256_maskz_loadu_epi8((1u << bytes) - 1, from);
#elif FUSEDNORM_VECTOR_BYTES == 32
  if constexpr (sizeof v == 32) {
    return (V)_mm256_maskload_ps(static_cast<const float*>(from), first_words(bytes / 4));
  }
#endif
#pragma GCC unroll 8
  for (Index i = 0; i < Index{sizeof v / sizeof(Lane)}; ++i) {
    if (i < lanes) v[i] = load_bits<Lane>(static_cast<const Lane*>(from) + i, Full{});
  }
  return v;
}

template <class V>
FUSEDNORM_INLINE inline void store_bits(void* to, V v, Index lanes) {
  using Lane = std::decay_t<decltype(v[0])>;
  [[maybe_unused]] const Index bytes = lanes * sizeof(Lane);
#if FUSEDNORM_VECTOR_BYTES == 64
  if constexpr (sizeof v == 64) return _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, (__m512i)v);
  else return _mm256_mask_storeu_epi8(to, (1u << bytes) - 1, (__m256i)v);
#elif FUSEDNORM_VECTOR_BYTES == 32
  if constexpr (sizeof v == 32) {
    return _mm256_maskstore_ps(static_cast<float*>(to), first_words(bytes / 4), (__m256)v);
  }
#endif
#pragma GCC unroll 8
  for (Index i = 0; i < Index{sizeof v / sizeof(Lane)}; ++i) {
    if (i < lanes) store_bits(static_cast<Lane*>(to) + i, Lane{v[i]}, Full{});
  }
}

// ---- Half precision. Narrowing rounds to the nearest, ties to even.

FUSEDNORM_INLINE inline Floats widen(Shorts bits, Half) {
#if FUSEDNORM_VECTOR_BYTES == 64
  return (Floats)_mm512_maskz_cvtph_ps(0xffff, (__m256i)bits);
#elif FUSEDNORM_VECTOR_BYTES == 32
  return (Floats)_mm256_cvtph_ps((__m128i)bits);
#elif defined(__aarch64__)
  return (Floats)vcvt_f32_f16((float16x4_t)bits);
#else
  const Words word = __builtin_convertvector(bits, Words);
  const Ints size = (Ints)(word & 0x7fff);
  const Ints normal = (size << 13) + ((127 - 15) << 23);
  const Ints tiny = (Ints)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  const Ints result = size < 0x400 ? tiny : size < 0x7c00 ? normal : normal | 0x7f800000;
  return (Floats)((Words)result | (word & 0x8000) << 16);
#endif
}

FUSEDNORM_INLINE inline Shorts narrow(Floats v, Half) {
#if FUSEDNORM_VECTOR_BYTES == 64
  return (Shorts)_mm512_maskz_cvtps_ph(0xffff, (__m512)v, _MM_FROUND_TO_NEAREST_INT);
#elif FUSEDNORM_VECTOR_BYTES == 32
  return (Shorts)_mm256_cvtps_ph((__m256)v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (Shorts)vcvt_f16_f32((float32x4_t)v);
#else
  const Words bits = (Words)v & 0x7fffffff;
  const Floats size = (Floats)bits;
  const Words normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words tiny = (Words)(size + 0.5f) & 0x7ff;  // The sum's last place is worth 2^-24.
  const Words beyond = size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words result = size < 0x1p-14f ? tiny : size < 0x1p16f ? normal : beyond;
  return __builtin_convertvector(result | ((Words)v >> 16 & 0x8000), Shorts);
#endif
}

FUSEDNORM_INLINE inline Floats widen(Shorts bits, BFloat) {
#if FUSEDNORM_VECTOR_BYTES == 64
  const Words word = (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)bits);
#elif FUSEDNORM_VECTOR_BYTES == 32
  const Words word = (Words)_mm256_cvtepu16_epi32((__m128i)bits);
#else
  const Words word = __builtin_convertvector(bits, Words);
#endif
  return (Floats)(word << 16);
}

FUSEDNORM_INLINE inline Shorts narrow(Floats v, BFloat) {
  const Words bits = (Words)v;
  const Words rounded = v == v ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  return __builtin_convertvector(rounded >> 16, Shorts);
}

// ---- What the kernels use.

template <class T, class Lanes = Full>
FUSEDNORM_INLINE inline Vec<T> load(const T* from, Lanes lanes = {}) {
  if constexpr (std::is_enum_v<T>) return widen(load_bits<Shorts>(from, lanes), T{});
  else return load_bits<Vec<T>>(from, lanes);
}

template <class T, class Lanes = Full>
FUSEDNORM_INLINE inline void store(T* to, Vec<T> v, Lanes lanes = {}) {
  if constexpr (std::is_enum_v<T>) store_bits(to, narrow(v, T{}), lanes);
  else store_bits(to, v, lanes);
}

template <class T>
FUSEDNORM_INLINE inline Real<T> load_one(const T* from) {
  if constexpr (std::is_enum_v<T>) return widen(Shorts{static_cast<std::uint16_t>(*from)}, T{})[0];
  else return *from;
}

// An element of a boolean tensor. Any value but zero is true.
using Flag = std::uint8_t;

// Zero in each lane whose flag is false.
template <class R, class Lanes>
FUSEDNORM_INLINE inline Vec<R> load_flags(const Flag* from, Lanes lanes) {
  if constexpr (!std::is_same_v<Lanes, Full> && kVectorBytes == 16) {
    Vec<R> flags{};
#pragma GCC unroll 4
    for (Index i = 0; i < kLanes<R>; ++i) flags[i] = i < lanes ? from[i] : 0;
    return flags;
  } else if constexpr (!std::is_same_v<Lanes, Full>) {
    Flag padded[kMaxLanes] = {};
    std::memcpy(padded, from, lanes);
    return load_flags<R>(padded, Full{});
  }
  if constexpr (std::is_same_v<R, float>) {
#if FUSEDNORM_VECTOR_BYTES == 64
    const __m512i words = _mm512_maskz_cvtepu8_epi32(0xffff, load_bits<__m128i>(from, Full{}));
    return __builtin_convertvector((Ints)words, Floats);
#elif FUSEDNORM_VECTOR_BYTES == 32
    const __m128i bytes = _mm_cvtsi64_si128(load_bits<std::int64_t>(from, Full{}));
    return __builtin_convertvector((Ints)_mm256_cvtepu8_epi32(bytes), Floats);
#endif
  }
  Vec<R> flags{};
  for (Index i = 0; i < kLanes<R>; ++i) flags[i] = from[i];
  return flags;
}

// The value that a store would keep.
template <class T>
FUSEDNORM_INLINE inline Vec<T> rounded(Vec<T> v) {
  if constexpr (std::is_enum_v<T>) return widen(narrow(v, T{}), T{});
  else return v;
}

// Calls body(a value of the C++ type).
template <class Body>
void with_real(DType dtype, const Body& body) {
  dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

template <class Body>
void with_dtype(DType dtype, const Body& body) {
  if (dtype == DType::kFloat16) return body(Half{});
  if (dtype == DType::kBFloat16) return body(BFloat{});
  with_real(dtype, body);
}

// The element may lie past the end of the tensor.
template <class T>
FUSEDNORM_INLINE inline void prefetch(const T* tensor, Index element) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(tensor) + element * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// An ordinary store first reads its line from memory. For a tensor that the cache could not keep
// anyway, and that is not in it already, a streaming store saves that traffic.
inline bool worth_streaming(const void* to, Index bytes, std::initializer_list<const void*> read) {
  return bytes >= 8 << 20 && std::find(read.begin(), read.end(), to) == read.end();
}

// Writes a vector of an output. `lead` is how far ahead the pass will be when memory can answer.
template <class T, class Lanes>
FUSEDNORM_INLINE inline void emit(T* to, Vec<T> v, Lanes lanes, Index lead,
                                  [[maybe_unused]] bool stream) {
#if FUSEDNORM_VECTOR_BYTES >= 32
  if constexpr (std::is_same_v<T, float> && std::is_same_v<Lanes, Full>) {
    if (stream && reinterpret_cast<std::uintptr_t>(to) % kVectorBytes == 0) {
#if FUSEDNORM_VECTOR_BYTES == 64
      return _mm512_stream_ps(to, (__m512)v);
#else
      return _mm256_stream_ps(to, (__m256)v);
#endif
    }
  }
#endif
  prefetch(to, lead);
  store(to, v, lanes);
}

template <class From, class To>
FUSEDNORM_INLINE inline void copy(const From* from, Index width, To* to) {
  each_vector<From>(width, [&](Index j, auto n) FUSEDNORM_INLINE {
    store(to + j, load(from + j, n), n);
  });
}

template <class From>
inline void accumulate(const From* __restrict from, Index count, double* __restrict to) {
  for (Index i = 0; i < count; ++i) to[i] += from[i];
}

template <class V>
FUSEDNORM_INLINE inline V keep_first(V v, Full) { return v; }

template <class V>
FUSEDNORM_INLINE inline V keep_first(V v, Index lanes) {
  using R = std::decay_t<decltype(v[0])>;
  static constexpr R kPositions[kMaxLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kPositions) < static_cast<R>(lanes) ? v : V{};
}

// Folds a vector in half, again and again.
template <class R, bool kTakesMax, int kBytes = kVectorBytes>
FUSEDNORM_INLINE inline R fold_lanes(const void* lanes) {
  if constexpr (kBytes == sizeof(R)) {
    return load_bits<R>(lanes, Full{});
  } else {
    typedef R Part __attribute__((vector_size(kBytes / 2)));
    Part halves[2];
    std::memcpy(halves, lanes, kBytes);
    const Part larger = halves[0] > halves[1] ? halves[0] : halves[1];
    const Part folded = kTakesMax ? larger : halves[0] + halves[1];
    return fold_lanes<R, kTakesMax, kBytes / 2>(&folded);
  }
}

template <class R>
FUSEDNORM_INLINE inline R sum_lanes(const void* lanes) { return fold_lanes<R, false>(lanes); }

template <class R>
FUSEDNORM_INLINE inline R max_lanes(const void* lanes) { return fold_lanes<R, true>(lanes); }

// Lane i of the result is lane kLane[i] of a and b laid end to end.
template <std::size_t... kLane, class V>
FUSEDNORM_INLINE inline V shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kLane...});
#endif
}
