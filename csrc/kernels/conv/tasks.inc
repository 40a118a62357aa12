// What the tasks of all passes share. Positions are cut up by the shape alone, since sums run along
// them. Channels are cut finer where there are more threads.

// A thread's memory. It remembers whose weights it holds, so that its next task may find them there.
struct ThreadMemory {
  Workspace weights, operands;
  Workspace shared;  // The weights that it has rearranged for all the threads of its own call.
  Index turn = -1, strip = -1;

  static ThreadMemory& get() {
    static thread_local ThreadMemory memory;
    return memory;
  }

  // For the end of a task. Only a window of hundreds of taps needs more than a thread keeps.
  void trim() {
    constexpr Index kMostBytes = 16 << 20;  // With `shared`, as docs/engines.md says.
    if (weights.size() + operands.size() + shared.size() <= kMostBytes) return;
    weights = {};
    operands = {};
    turn = -1;
  }
};

// `count` channels, cut into nearly equal parts that begin on a multiple of `unit`.
struct ChannelCuts {
  Index count, unit, size, parts;

  ChannelCuts(Index channels, Index widest, Index unit) : count(channels), unit(unit) {
    const Index units = ceil_div(count, unit), most = std::max<Index>(widest / unit, 1);
    size = std::min(ceil_div(units, ceil_div(units, most)) * unit, count);
    parts = ceil_div(count, size);
  }

  Channels operator[](Index part) const { return {part * size, std::min(size, count - part * size)}; }
  ChannelCuts halved() const { return {count, round_up(size, unit) / 2, unit}; }
};

// Rows of a left operand have room for a last vector that runs over.
template <class R>
Index left_pitch(const Method<R>& method, Index depth) {
  const bool runs_over = method.is_exact() || method.problem.deep.size() > 1;
  return round_up(depth + (runs_over ? kMaxLanes - 1 : 0), kMaxLanes) | (depth > 64) * kMaxLanes;
}

// In multiply-adds of whole vectors. Reading or writing a vector counts as sixteen.
template <class R>
Index work_of(const Method<R>& method) {
  const Correlation& c = method.problem;
  const Index depth = method.depth(c.sources), vectors = ceil_div(c.targets, kMaxLanes);
  return method.positions() * method.points * c.groups * (depth * vectors + depth + 16 * vectors);
}
