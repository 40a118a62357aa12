// The fused activations. value(z) keeps a NaN; gate(dy, z) is dy times the slope at z.

struct Activation {
  enum Kind { kLinear, kRelu, kLeakyRelu, kSilu, kHardSilu, kGelu } kind = kLinear;
  // ReLU's ceiling, leaky ReLU's slope, the scale inside SiLU's sigmoid, or 1 for GELU by tanh.
  double parameter = 0;
  bool open_at_zero = false;  // Whether leaky ReLU's slope is 1 there. Frameworks differ.
};

inline Activation activation_of(const Call& call, const std::string& prefix = "") {
  const Index kind = call.integer(prefix + "activation", 0, Activation::kGelu);
  return {static_cast<Activation::Kind>(kind), call.number(prefix + "parameter"),
          call.number(prefix + "open_at_zero") != 0};
}

template <class R>
struct Linear {
  FUSEDNORM_INLINE Vec<R> value(Vec<R> z) const { return z; }
  FUSEDNORM_INLINE Vec<R> gate(Vec<R> dy, Vec<R>) const { return dy; }
};

template <class R>
struct Relu {
  R ceiling;
  FUSEDNORM_INLINE Vec<R> value(Vec<R> z) const {
    const Vec<R> positive = z < 0 ? Vec<R>{} : z;
    return positive > ceiling ? splat(ceiling) : positive;
  }
  FUSEDNORM_INLINE Vec<R> gate(Vec<R> dy, Vec<R> z) const {
    const Vec<R> open = z > 0 ? dy : Vec<R>{};
    return z >= ceiling ? Vec<R>{} : open;
  }
};

template <class R>
struct LeakyRelu {
  R slope;
  R slope_at_zero;
  FUSEDNORM_INLINE Vec<R> value(Vec<R> z) const { return z < 0 ? z * slope : z; }
  FUSEDNORM_INLINE Vec<R> gate(Vec<R> dy, Vec<R> z) const {
    return z > 0 ? dy : dy * (z == 0 ? splat(slope_at_zero) : splat(slope));
  }
};

template <class R>
struct Silu {
  R scale;
  FUSEDNORM_INLINE Vec<R> value(Vec<R> z) const { return z * sigmoid(z * scale); }
  FUSEDNORM_INLINE Vec<R> gate(Vec<R> dy, Vec<R> z) const {
    const Vec<R> t = z * scale, s = sigmoid(t);
    return dy * s * (1 + t * (1 - s));
  }
};

template <class R>
struct HardSilu {
  FUSEDNORM_INLINE Vec<R> value(Vec<R> z) const {
    return z * Relu<R>{1}.value((z + 3) * R(1.0 / 6));
  }
  FUSEDNORM_INLINE Vec<R> gate(Vec<R> dy, Vec<R> z) const {
    const Vec<R> open = z >= 3 ? dy : dy * (z * R(1.0 / 3) + R(0.5));
    return z <= -3 ? Vec<R>{} : open;
  }
};

// It is long, and so not copied into each loop that may need it.
template <class R>
struct Gelu {
  bool by_tanh;  // Then it is z * sigmoid(kLinear * z + kCubic * z^3).
  static constexpr R kLinear = 1.5957691216057308, kCubic = 0.044715 * kLinear;

  __attribute__((noinline)) Vec<R> value(Vec<R> z) const {
    return z * (by_tanh ? sigmoid(z * (kLinear + kCubic * z * z)) : normal_share(z, density(z)));
  }
  __attribute__((noinline)) Vec<R> gate(Vec<R> dy, Vec<R> z) const {
    if (!by_tanh) return dy * (normal_share(z, density(z)) + z * density(z));
    const Vec<R> s = sigmoid(z * (kLinear + kCubic * z * z));
    return dy * (s + s * (1 - s) * z * (kLinear + 3 * kCubic * z * z));
  }
  FUSEDNORM_INLINE static Vec<R> density(Vec<R> z) {
    return exp(z * z * R(-0.5)) * R(0.3989422804014327);
  }
};

template <class R, class Body>
FUSEDNORM_INLINE inline void with_activation(const Activation& activation, const Body& body) {
  const R parameter = static_cast<R>(activation.parameter);
  switch (activation.kind) {
    case Activation::kLinear: return body(Linear<R>{});
    case Activation::kRelu: return body(Relu<R>{parameter});
    case Activation::kLeakyRelu:
      return body(LeakyRelu<R>{parameter, activation.open_at_zero ? R(1) : parameter});
    case Activation::kSilu: return body(Silu<R>{parameter});
    case Activation::kHardSilu: return body(HardSilu<R>{});
    case Activation::kGelu: return body(Gelu<R>{parameter != 0});
  }
}
