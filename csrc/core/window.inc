// Where a kernel's window lies as it moves along one spatial axis.

struct Window {
  Index size, taps, stride, dilation, before, outputs;

  Window(const Call& call, const std::string& axis, Index inputs, Index kernel_size)
      : size(inputs), taps(kernel_size) {
    constexpr Index kLimit = 1 << 24;
    stride = call.integer(axis + "_stride", 1, kLimit);
    dilation = call.integer(axis + "_dilation", 1, kLimit);
    before = call.integer(axis + "_before", 0, kLimit);
    require(taps > 0 && taps < kLimit && size < Index{1} << 40, "A size is out of range.");
    const Index padded = before + size + call.integer(axis + "_after", 0, kLimit);
    if (call.flag("same")) {
      outputs = ceil_div(padded, stride);
      before += std::max<Index>((outputs - 1) * stride + reach() + 1 - padded, 0) / 2;
    } else {
      require(padded > reach(), "The input is smaller than the kernel.");
      outputs = (padded - reach() - 1) / stride + 1;
    }
    if (outputs == 1) stride = std::min(stride, before + size + 1);
  }

  // Along the slices of a tensor that has none.
  Window() : size(1), taps(1), stride(1), dilation(1), before(0), outputs(1) {}

  Index reach() const { return (taps - 1) * dilation; }
};

// A tensor's shape with five axes, of which the second has its slices.
inline Shape as_volumes(Shape shape) {
  if (shape.size() == 4) shape.insert(shape.begin() + 1, 1);
  return shape;
}

inline ImageShape as_images(const Shape& volumes) {
  return {product(volumes, 0, 2), volumes[2], volumes[3], volumes[4]};
}

// The reverse of `as_volumes`, for a result that has this rank.
inline Shape with_rank(Shape volumes, std::size_t rank) {
  if (rank == 4) volumes.erase(volumes.begin() + 1);
  return volumes;
}
