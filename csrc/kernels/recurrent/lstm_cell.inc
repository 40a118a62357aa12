// An LSTM's cell, on one vector of units.

template <class V>
struct LstmCell {
  V input, forget, candidate, output;  // Its gates, after their activations.

  // `before(k)` gives gate k before its activation.
  template <class Before>
  FUSEDNORM_INLINE static LstmCell of(const Before& before) {
    return {sigmoid(before(0)), sigmoid(before(1)), tanh(before(2)), sigmoid(before(3))};
  }

  template <class Put>
  FUSEDNORM_INLINE void save(const Put& put) const {
    put(0, input), put(1, forget), put(2, candidate), put(3, output);
  }

  FUSEDNORM_INLINE V next_c(V c) const { return forget * c + input * candidate; }
  FUSEDNORM_INLINE V next_h(V next_c) const { return output * tanh(next_c); }

  // Calls put(k, the gradient of gate k before its activation), and returns that of c.
  template <class Put>
  FUSEDNORM_INLINE V go_back(V c, V dh, V dc_after, const Put& put) const {
    const V squashed = tanh(next_c(c)), dc = dc_after + dh * output * (1 - squashed * squashed);
    put(0, dc * candidate * input * (1 - input));
    put(1, dc * c * forget * (1 - forget));
    put(2, dc * input * (1 - candidate * candidate));
    put(3, dh * squashed * output * (1 - output));
    return dc * forget;
  }
};
