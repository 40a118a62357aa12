// Matrix products. Each element's sum runs in one order, however the work is shared out.

// Element (i, j) is data[i * row + j * column].
template <class R>
struct Matrix {
  const R* data;
  Index row, column;

  Matrix at(Index i, Index j) const { return {data + i * row + j * column, row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

// kTileRows rows of a panel's vectors fill the registers.
constexpr Index kPanelVectors = kRegisters / 8, kTileRows = 6;
template <class R> constexpr Index kPanel = kPanelVectors * kLanes<R>;

// sums += row * factor
template <class R, Index kVectors>
FUSEDNORM_INLINE inline void add_times(Vec<R> (&sums)[kVectors], const Vec<R> (&row)[kVectors],
                                       R factor) {
#if defined(__aarch64__)
  // NEON multiplies by one lane, where a broadcast would take a vector unit's turn. The barrier keeps
  // the compiler from loading all of a tile's factors at once, for which no registers are left.
  if constexpr (std::is_same_v<R, float>) {
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v) {
      asm volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sums[v]) : "w"(row[v]), "w"(factor));
    }
    asm volatile("" : : : "memory");
    return;
  }
#endif
#pragma GCC unroll 4
  for (Index v = 0; v < kVectors; ++v) sums[v] += splat(factor) * row[v];
}

// Up to kPanel columns of a right operand, rearranged to lie row after row in whole vectors.
template <class R>
struct Panel {
  R* data;
  Index depth, width;

  void fill(Matrix<R> from) const {
    const Index pitch = round_up(width, kLanes<R>);
    if (from.column == 1) {
      for (Index k = 0; k < depth; ++k) {
        each_vector<R>(width, [&](Index j, auto n) FUSEDNORM_INLINE {
          prefetch(from.data, (k + 16) * from.row + j);
          store(data + k * pitch + j, load(from.data + k * from.row + j, n));
        });
      }
      return;
    }
    for (Index j = 0; j < width; j += kLanes<R>) {
      each_vector<R>(depth, [&](Index k, auto n) FUSEDNORM_INLINE {
        Vec<R> square[kLanes<R>];
        for (Index i = 0; i < kLanes<R>; ++i) {
          prefetch(from.at(k, j).data, (i + kLanes<R>) * from.column);
          square[i] = j + i < width ? load(from.at(k, j + i).data, n) : Vec<R>{};
        }
        transpose(square, std::make_index_sequence<kLanes<R>>{});
        for (Index i = 0; i < kLanes<R> && k + i < depth; ++i) {
          store(data + (k + i) * pitch + j, square[i]);
        }
      });
    }
  }

  // product (+)= left @ this. Meanwhile it fetches as much as its own size from `next`, if given.
  void multiply(Matrix<R> left, Index rows, R* product, Index pitch, bool add,
                const R* next = nullptr) const {
    constexpr Index kLine = 64 / sizeof(R);
    if (rows == 0) return;
    const Index tiles = ceil_div(rows, kTileRows);
    const Index lines_each = next ? ceil_div(depth * round_up(width, kLanes<R>), kLine * tiles) : 0;
    // The first tiles have one row more than the last ones.
    const Index shorter = rows / tiles, longer_tiles = rows % tiles;
    for (Index tile = 0, first = 0; tile < tiles; ++tile) {
      for (Index line = 0; line < lines_each; ++line) prefetch(next, (tile * lines_each + line) * kLine);
      const Index count = shorter + (tile < longer_tiles);
      multiply_tile<kTileRows, kPanelVectors>(left.at(first, 0), count, product + first * pitch, pitch,
                                              add);
      first += count;
    }
  }

 private:
  // Interleaving the two halves of a square, once per bit of its size, transposes it.
  template <std::size_t... kLane>
  FUSEDNORM_INLINE static void transpose(Vec<R>* square, std::index_sequence<kLane...>) {
    constexpr std::size_t kSize = sizeof...(kLane);
#pragma GCC unroll 4
    for (std::size_t bit = 1; bit < kSize; bit *= 2) {
      Vec<R> next[kSize];
#pragma GCC unroll 8
      for (std::size_t i = 0; i < kSize / 2; ++i) {
        const Vec<R> a = square[i], b = square[i + kSize / 2];
        next[2 * i] = shuffle<(kLane / 2 + kLane % 2 * kSize)...>(a, b);
        next[2 * i + 1] = shuffle<(kSize / 2 + kLane / 2 + kLane % 2 * kSize)...>(a, b);
      }
      std::memcpy(square, next, sizeof next);
    }
  }

  template <Index kRows, Index kVectors>
  FUSEDNORM_INLINE void multiply_tile(const Matrix<R>& left, Index rows, R* product, Index pitch,
                                      bool add) const {
    if constexpr (kRows > 1) {
      if (rows < kRows) return multiply_tile<kRows - 1, kVectors>(left, rows, product, pitch, add);
    }
    if constexpr (kVectors > 1) {
      if (width <= (kVectors - 1) * kLanes<R>) {
        return multiply_tile<kRows, kVectors - 1>(left, rows, product, pitch, add);
      }
    }
    fill_tile<kRows, kVectors>(left, product, pitch, add);
  }

  // Hides where a pointer came from. GCC would work out every address of the tile before the loop,
  // and keep them on the stack, which shows when the loop is short.
  FUSEDNORM_INLINE static R* opaque(R* pointer) {
    asm volatile("" : "+r"(pointer));
    return pointer;
  }

  template <Index kRows, Index kVectors>
  __attribute__((noinline)) void fill_tile(const Matrix<R>& operand, R* product, Index pitch,
                                           bool add) const {
    const Matrix<R> left = operand;
    R* line = product;
#pragma GCC unroll 8
    for (Index i = 0; i < kRows; ++i, line = opaque(line + pitch)) {
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) prefetch(line, v * kLanes<R>);
    }
    Vec<R> sums[kRows][kVectors] = {};
    const R* right = data;
    for (Index k = 0, count = depth; k < count; ++k, right += kVectors * kLanes<R>) {
      Vec<R> row[kVectors];
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) row[v] = load(right + v * kLanes<R>);
#pragma GCC unroll 8
      for (Index i = 0; i < kRows; ++i) {
        add_times(sums[i], row, left.data[i * left.row + k * left.column]);
      }
    }
    const Index last = width - (kVectors - 1) * kLanes<R>;
    line = opaque(product);
#pragma GCC unroll 8
    for (Index i = 0; i < kRows; ++i, line += pitch) {
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) {
        R* to = line + v * kLanes<R>;
        if (v < kVectors - 1 || last == kLanes<R>) {
          store(to, add ? sums[i][v] + load(to) : sums[i][v]);
        } else {
          store(to, add ? sums[i][v] + load(to, last) : sums[i][v], last);
        }
      }
    }
  }
};

// A whole right operand, as panels.
template <class R>
class Panels {
 public:
  Panels(Index depth, Index width)
      : width_(width), depth_(depth), memory_(count(), depth * kPanel<R>, Fill::kNothing) {}

  Index count() const { return ceil_div(width_, kPanel<R>); }
  Panel<R> operator[](Index i) const {
    return {memory_[i], depth_, std::min(kPanel<R>, width_ - i * kPanel<R>)};
  }

 private:
  Index width_, depth_;
  Scratch<R> memory_;
};
