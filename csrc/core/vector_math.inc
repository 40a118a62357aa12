// Transcendental functions on vectors. In float32 they are good to a few units in the last place.
// float64 is for checking gradients, and calls the C library lane by lane. NaN gives NaN.

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// e^x = 2^n * e^r, with n the integer nearest x / ln 2 and e^r by its Taylor series.
FUSEDNORM_INLINE inline Floats exp(Floats x) {
  x = -88.0f > x ? splat(-88.0f) : x;  // n = -127 gives zero below,
  x = 89.0f < x ? splat(89.0f) : x;    // and n = 128 gives infinity.
  constexpr float kRounder = 0x1.8p23f + 127;  // Leaves n + 127 in the low bits of a sum.
  const Floats biased = x * 1.44269504f + kRounder, n = biased - kRounder;
  const Floats r = (x - n * 0x1.62ep-1f) - n * 3.19461849e-5f;  // ln 2, in two parts.
  Floats series = r * (1.0f / 720) + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  return (series * r + 1.0f) * (Floats)((Words)biased << 23);
}

// ln x = n ln 2 + 2 atanh((m - 1) / (m + 1)), for x = 2^n * m with m near one, and x >= 0.
FUSEDNORM_INLINE inline Floats log(Floats x) {
  constexpr std::uint32_t kRootHalf = 0x3f3504f3;
  const Ints n = (Ints)((Words)x - kRootHalf) >> 23;
  const Floats m = (Floats)((Words)x - ((Words)n << 23));
  const Floats s = (m - 1.0f) / (m + 1.0f), s2 = s * s;
  const Floats series = ((s2 * (2.0f / 7) + 2.0f / 5) * s2 + 2.0f / 3) * s2 + 2.0f;
  const Floats result = __builtin_convertvector(n, Floats) * 0.693147181f + s * series;
  const Floats finite = x == 0.0f ? splat(-kInfinity) : result;
  return x < kInfinity ? finite : x;
}

FUSEDNORM_INLINE inline Floats sqrt(Floats x) {
  for (int i = 0; i < kLanes<float>; ++i) x[i] = __builtin_sqrtf(x[i]);  // One instruction.
  return x;
}

FUSEDNORM_INLINE inline Floats pow(Floats x, float exponent) {
  if (exponent == -0.75f) return 1 / (sqrt(x) * sqrt(sqrt(x)));  // LRN's usual one.
  return exponent == 0 ? splat(1.0f) : exp(log(x) * exponent);
}

FUSEDNORM_INLINE inline Floats tanh(Floats x) {
  const Floats x2 = x * x;  // Near zero the closed form cancels, and the series takes over.
  Floats series = x2 * (62.0f / 2835) - 17.0f / 315;
  series = series * x2 + 2.0f / 15;
  series = series * x2 - 1.0f / 3;
  return x2 < 0.09f ? series * x2 * x + x : 1.0f - 2.0f / (exp(x + x) + 1.0f);
}

// The share of a standard normal distribution that lies below z, to within 1e-7, by formula 26.2.17
// of Abramowitz and Stegun. `density` is that distribution's at z.
FUSEDNORM_INLINE inline Floats normal_share(Floats z, Floats density) {
  const Floats t = 1.0f / (1.0f + 0.2316419f * (Floats)((Words)z & 0x7fffffff));
  Floats series = t * 1.330274429f - 1.821255978f;
  series = series * t + 1.781477937f;
  series = series * t - 0.356563782f;
  series = series * t + 0.319381530f;
  const Floats tail = series * t * density;
  return z < 0 ? tail : 1.0f - tail;
}

inline Doubles normal_share(Doubles z, Doubles) {
  for (int i = 0; i < kLanes<double>; ++i) z[i] = std::erfc(z[i] * -std::sqrt(0.5)) / 2;
  return z;
}

inline Doubles exp(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::exp(x[i]);
  return x;
}

inline Doubles pow(Doubles x, double exponent) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::pow(x[i], exponent);
  return x;
}

inline Doubles tanh(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::tanh(x[i]);
  return x;
}

template <class V>
FUSEDNORM_INLINE inline V sigmoid(V x) {
  return 1 / (1 + exp(-x));
}
